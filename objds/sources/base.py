"""The base classes of sources: `batches()` for all of them, and what those that read one dataset share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, Literal

import numpy as np

from objds.errors import DataError
from objds.fetching.lookahead import Read
from objds.loading.batchers.batcher import Batcher, batcher_of
from objds.loading.source import Source
from objds.loading.stages.context import Context
from objds.loading.stages.functions import getitem_of
from objds.loading.stream import Mode, Stream, tail_of
from objds.ranks import RankFinder
from objds.sampling.sampler import Sampler
from objds.schema import DataAttribute
from objds.views.base import Items
from objds.views.classes import Classes, classes_by_attribute


class BaseSource(Source):
    def __iter__(self) -> Iterator[Any]:
        return map(getitem_of(self).whole, range(len(self)), repeat(Context()))

    def batches(
        self,
        batch_size: int | None = None,
        mode: Mode = "shuffle",
        superbatch: int | None = None,
        seed: int = 0,
        *,
        shuffle: Literal[True, "global"] = True,
        lanes: int | None = None,
        shuffle_shards: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
        batch_transform: Callable[..., Any] | None = None,
        num_threads: int | None = None,
        weights: Any = None,
        group_by: Any = None,
        max_tokens: float | None = None,
        length: Any = None,
        max_rows: int | None = None,
        multiple_of: int = 1,
    ) -> Stream:
        """An endless stream of `(batch, mask)`, read ahead in the background. The mask is false for padding.

        Args:
            batch_size: rows for each rank in a step.
            mode: "random" draws with replacement, and "shuffle" joins permutations end to end. "epochs" and
                "ordered" pad the last batch of each permutation, or of each pass in index order.
            superbatch: give this many batches at once, stacked.
            seed: the same on every rank.
            shuffle, lanes, shuffle_shards: as for `objds.torch.DataLoader`.
            rank, world_size, ranks_per_node: by default those of torchrun's variables, else one process.
            batch_transform: a function of each batch or superbatch, without its mask.
            num_threads: how many batches are decoded and transformed side by side.
            weights: a number for each row. Rows are then drawn in these proportions.
            group_by: an attribute's name, or a key for each row. Every batch holds one group.
            max_tokens: in place of a `batch_size`, make batches of similar lengths that stay within this budget
                once they are padded to their longest.
            length: with `max_tokens`, the attributes whose length or number counts, or a length for each row.
            max_rows: with `max_tokens`, the most rows in a batch.
            multiple_of: with `max_tokens`, the padded length is rounded up to a multiple of this.

        Example:
            >>> with reader.batches(256, seed=1) as stream:
            ...     batch, mask = next(stream)
        """
        batcher = batcher_of(
            batch_size,
            tail_of(mode),
            max_tokens=max_tokens,
            length=length,
            multiple_of=multiple_of,
            max_rows=max_rows,
            replacement=mode == "random",
            weights=weights,
            group_by=group_by,
        )
        cluster = RankFinder(rank, world_size, ranks_per_node, use_group=False).alone()
        order = {"seed": seed, "shuffle": shuffle, "lanes": lanes, "shuffle_shards": shuffle_shards}
        return Stream(self, batcher, mode, superbatch, cluster, batch_transform, num_threads, **order)


class DatasetSource(BaseSource):
    view: Items

    def __len__(self) -> int:
        return len(self.view)

    @property
    def reads(self) -> list[Read]:
        return [Read(self.view.storage, self._stored_attributes())]

    @property
    def classes_by_column(self) -> Classes:
        with suppress(DataError):  # A file of that name may be the user's own.
            stored = classes_by_attribute(self.view.storage)
            return {
                name: stored[its] for name in self.column_names if (its := self._attribute_of(name)) in stored
            }
        return {}

    def make_sampler(self, batcher: Batcher) -> Sampler:
        return batcher.sampler(self.view)

    def global_rows(self, items: np.ndarray, context: Context) -> np.ndarray:
        return self.view.global_rows(items)

    @abstractmethod
    def _stored_attributes(self) -> Sequence[DataAttribute]: ...

    def _attribute_of(self, column: str) -> str:
        return column
