"""Reader: rows as NumPy arrays, without torch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from objds.ranks import Placement
from objds.read.items.indices import is_one_index
from objds.read.loading.stream import Mode, Stream
from objds.read.rows import Rows, transformed


class Reader(Rows):
    """A version of a dataset. An index gives a dict of arrays; a slice or a list of indices, a batch of them."""

    def __getitem__(self, key: Any) -> Any:
        if is_one_index(key):
            rows = self.view.global_rows(key)
            return self._row(self._values(self._read(rows), rows), 0)
        return self.take(key)

    def __iter__(self) -> Iterator[Any]:
        return map(partial(transformed, self.__getitem__), range(len(self)))

    def take(self, indices: Any, *, decode: bool = True) -> Any:
        """These rows as one batch, or with a `transform` as a list. `decode=False` leaves json and images bytes."""
        rows = self.view.global_rows(indices)
        values = self._values(self._read(rows), rows, decode)
        if self.transform is not None:
            return [self._row(values, place) for place in range(len(rows))]
        return dict(zip(self._names, values, strict=True)) if self._as_dict else values

    def batches(
        self,
        batch_size: int,
        mode: Mode = "shuffle",
        superbatch: int | None = None,
        seed: int = 0,
        *,
        lanes: int | None = None,
        shuffle_shards: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
    ) -> Stream:
        """An endless stream of `(batch, mask)`, read ahead in the background."""
        cluster = Placement(rank, world_size, ranks_per_node, use_group=False).alone()
        return Stream(self, batch_size, mode, superbatch, seed, lanes, shuffle_shards, cluster)

    def _row(self, values: list[Any], place: int) -> Any:
        items = [column[place] if isinstance(column, list) else column[place, ...] for column in values]
        row = dict(zip(self._names, items, strict=True)) if self._as_dict else items
        return row if self.transform is None else transformed(self.transform, row)
