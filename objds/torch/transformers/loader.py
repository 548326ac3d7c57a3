"""Our loader as a trainer reads it: dicts that know how many rows they hold, and whether those are repeats."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from objds.errors import ConfigError
from objds.labels import IGNORED, LABELS
from objds.sampling.cursor import Tail
from objds.torch.loader import DataLoader
from objds.torch.transformers.collation import Collation


class TrainerBatch(dict[str, Any]):
    rows = 0
    is_repeat = False
    """Whether it only keeps this rank in step with the others."""

    def weight(self, shifts_labels: bool) -> int:
        """The number that the batch's mean loss is divided by: its labels, or else its rows."""
        labels = self.get("shift_labels", self.get(LABELS))
        if self.is_repeat or not isinstance(labels, torch.Tensor):
            return 0 if self.is_repeat else self.rows
        if shifts_labels and "shift_labels" not in self:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())


class BatchLoader(DataLoader):
    def __init__(self, collation: Collation, **options: Any) -> None:
        # With a generator of its own, starting a pass draws nothing from that of dropout.
        options = {"generator": torch.Generator()} | options
        super().__init__(collation.source, collate_fn=collation, with_mask=True, **options)
        self._order._epochs.counts_repeats = False

    def end_with(self, tail: Tail) -> None:
        self._order._end_with(tail)

    def __iter__(self) -> Any:
        state, rank = self._order._epochs.state, self._order._placement.rank
        seed = np.random.SeedSequence([state.seed, state.epoch, state.position, rank])
        self.generator.manual_seed(int(seed.generate_state(1)[0]))
        return map(self._marked, super().__iter__())

    def _marked(self, masked: Any) -> TrainerBatch:
        values, mask = masked
        if not isinstance(values, Mapping):
            raise ConfigError(
                f"A trainer's batches are dicts, and these are of type {type(values).__name__}."
            )
        collation: Any = self.collate_fn
        batch = TrainerBatch(collation.used(values))
        batch.rows, batch.is_repeat = len(mask), not mask.any()
        return batch
