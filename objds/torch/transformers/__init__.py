"""Transformers' `Trainer`, and its subclasses, on objds sources."""

from objds.errors import import_extra

import_extra("transformers", "transformers", "objds.torch.transformers")
import_extra("accelerate", "transformers", "objds.torch.transformers")

from objds.torch.transformers.trainer import Trainer, TrainerMixin  # noqa: E402

__all__ = ["Trainer", "TrainerMixin"]
