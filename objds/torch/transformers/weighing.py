"""Gives each token, or each row, the same weight in a step whose batches differ in size."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from objds.labels import IGNORED, LABELS
from objds.torch.transformers.base import TrainerPart
from objds.torch.transformers.loader import TrainerBatch


class Weighing(TrainerPart):
    """A loss is either a sum that is divided by the step's `num_items_in_batch`, or its batch's own mean."""

    _mean_weight: float | None = None
    """The summed weight of a rank's batches in this step. None if their mean losses are averaged unweighted."""

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._mean_weight = None
        if (
            batches
            and isinstance(batches[0], TrainerBatch)
            and self._may_differ()
            and not self._sums_loss(items)
        ):
            own = sum(batch.weight(self._is_causal) for batch in batches)
            self._mean_weight = (
                self.accelerator.gather(torch.tensor([own], device=device)).float().mean().item()
            )
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        # The trainer divides each loss by one of these two numbers, so a batch that has no weight gets infinity.
        steps = self.current_gradient_accumulation_steps
        if self._mean_weight is not None:
            weight = inputs.weight(self._is_causal)
            self.current_gradient_accumulation_steps = self._mean_weight / weight if weight else math.inf
        elif isinstance(inputs, TrainerBatch) and inputs.is_repeat and num_items_in_batch is not None:
            num_items_in_batch = num_items_in_batch + math.inf
        try:
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            self.current_gradient_accumulation_steps = steps

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        return super()._get_num_items_in_batch(list(map(_unlabelled_if_repeat, batch_samples)), device)

    def _may_differ(self) -> bool:
        is_last_of_several = self.args.world_size > 1 and self.accelerator.gradient_state.end_of_dataloader
        return bool(is_last_of_several or self.loader_options.get("max_tokens") is not None)

    def _sums_loss(self, items: Any) -> bool:
        if self.loss_is_scaled_for_ga is not None:
            return bool(self.loss_is_scaled_for_ga)
        return (self.model_accepts_loss_kwargs and items is not None) or self.compute_loss_func is not None


def _unlabelled_if_repeat(batch: Any) -> Any:
    if not (isinstance(batch, TrainerBatch) and batch.is_repeat):
        return batch
    names = [name for name in (LABELS, "shift_labels") if isinstance(batch.get(name), torch.Tensor)]
    return batch | {name: torch.full_like(batch[name], IGNORED, dtype=torch.int64) for name in names}
