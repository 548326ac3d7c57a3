"""Evaluation that counts each row once, and gives the same loss for any batch size and number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate.utils import gather_object, recursively_apply

from objds.sampling.cursor import Tail
from objds.torch.accelerate import EpochEnd
from objds.torch.transformers.base import TrainerPart
from objds.torch.transformers.collation import Collation
from objds.torch.transformers.loader import BatchLoader, TrainerBatch

_IN_PROCESS = {"num_workers": 0, "multiprocessing_context": None, "prefetch_factor": None, "timeout": 0}


class EvaluationLoader:
    """The rows in order, in batches that are equally long on all ranks, and either all real or all repeats.

    After the whole batches comes a shorter one, and then a step of single rows for as many ranks as have one left.
    """

    def __init__(self, collation: Collation, batch_size: int, options: dict[str, Any]) -> None:
        self.dataset, self.batch_size, self.collate_fn = collation.source, batch_size, collation
        self._options = options
        self.ranks = BatchLoader(collation, **options)._order._placement.world_size
        self.real_ranks = self.ranks
        """How many ranks have real rows in the current step. They are the lowest ones."""

    def __len__(self) -> int:
        return sum(steps for _, _, steps in self._parts())

    def __iter__(self) -> Iterator[TrainerBatch]:
        end, left, position = EpochEnd(self), len(self), 0
        try:
            for size, tail, steps in self._parts():
                if tail == "fill":
                    self.real_ranks = end.remainder = len(self.dataset) - position
                for batch in self._read(position, size, tail) if steps else ():
                    left -= 1
                    end.end_of_dataloader = not left
                    yield batch
                position += steps * size * self.ranks
        finally:
            self.real_ranks = self.ranks
            end.close()

    def _parts(self) -> list[tuple[int, Tail, int]]:
        """The batch size, tail and number of steps of each phase of the pass."""
        whole, rest = divmod(len(self.dataset), self.batch_size * self.ranks)
        shorter, single = divmod(rest, self.ranks)
        return [
            (self.batch_size, "drop", whole),
            (shorter, "drop", min(shorter, 1)),
            (1, "fill", min(single, 1)),
        ]

    def _read(self, position: int, size: int, tail: Tail) -> BatchLoader:
        options = self._options | _IN_PROCESS if position else self._options
        loader = BatchLoader(self.collate_fn, batch_size=size, shuffle=False, **options)
        loader.end_with(tail)
        epochs = loader._order._epochs
        epochs.jump_to(replace(epochs.upcoming, position=position))
        return loader


class Evaluating(TrainerPart):
    _is_tallying = False

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loop = partial(
            super().evaluation_loop,
            dataloader,
            description,
            prediction_loss_only,
            ignore_keys,
            metric_key_prefix,
        )
        if not isinstance(dataloader, EvaluationLoader):
            return loop()
        # Set on this object, since a subclass's own prediction_step need not call ours.
        tally, gather = _Tally(self, dataloader), self.gather_function
        self.prediction_step, self.gather_function, self._is_tallying = tally.step, tally.gather, True
        try:
            output = loop()
        finally:
            del self.prediction_step, self._is_tallying
            self.gather_function = gather
        loss, weight = map(sum, zip(*gather_object([(tally.loss, tally.weight)]), strict=True))
        if weight:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / weight
        return output

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """In evaluation, whatever makes a loss the mean of its own batch."""
        if not self._is_tallying:
            return super()._get_num_items_in_batch(batch_samples, device)
        if self.compute_loss_func is None and self.get_cp_size() == 1:
            return None
        batch = TrainerBatch(batch_samples[0])
        scale = self.args.world_size // self.get_tp_size() if self.args.average_tokens_across_devices else 1
        return max(1, batch.weight(self._is_causal)) * scale / self.get_cp_size()


class _Tally:
    def __init__(self, trainer: Any, loader: EvaluationLoader) -> None:
        self._trainer, self._loader = trainer, loader
        self._step: Callable[..., Any] = trainer.prediction_step
        self._gather: Callable[[Any], Any] = trainer.gather_function
        self.loss, self.weight = 0.0, 0
        self._rows_of_loss: int | None = None

    def step(self, model: Any, inputs: TrainerBatch, *args: Any, **kwargs: Any) -> Any:
        weight = inputs.weight(self._trainer._is_causal)
        loss, *rest = self._step(model, inputs, *args, **kwargs)
        if loss is not None:
            self._rows_of_loss = inputs.rows
            if weight:
                self.loss, self.weight = self.loss + float(loss) * weight, self.weight + weight
        return loss, *rest

    def gather(self, values: Any) -> Any:
        if self._rows_of_loss is not None:  # The loss comes first, repeated for a whole batch.
            values, self._rows_of_loss = values[: self._rows_of_loss], None
        if self._trainer.args.eval_use_gather_object:
            return self._gather(values)
        return recursively_apply(self._real, self._trainer.accelerator.gather(values))

    def _real(self, gathered: Any) -> Any:
        """Gathered values without the repeats, and without the copies from processes that hold parts of one model."""
        ranks = self._loader.ranks
        by_rank = gathered.unflatten(0, (ranks, self._trainer.args.world_size // ranks, -1))
        return by_rank[: self._loader.real_ranks, 0].flatten(0, 1)
