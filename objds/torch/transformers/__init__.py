"""Transformers' `Trainer`, and its subclasses, on objds sources."""

from objds.torch.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
