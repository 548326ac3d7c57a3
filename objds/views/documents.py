"""A view's rows in stored order, with their lengths, which are read a few shards at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from objds.fetching.columns import Plan
from objds.fetching.slices import SequencePlan
from objds.format.digest import digest_of
from objds.schema import DataAttribute
from objds.views.intervals import numbers_in
from objds.views.view import View

_ROWS_AT_ONCE = 2**20
_SHARDS_AT_ONCE = 256


class Documents:
    """A *part* is those that lie in one shard. `shards` and `edges` have the shard and the bounds of each."""

    def __init__(self, view: View, lengths: DataAttribute | np.ndarray) -> None:
        """`lengths` are those of an attribute, or given in the view's order."""
        grouped = view.grouped()
        self.storage, self.shards, self.edges = view.storage, grouped.shards, np.append(0, grouped.ends)
        self.order = grouped.order
        """The index in the given view of each; None where they are the same."""
        self.view = view if self.order is None else view.select(self.order)
        self._lengths = (
            lengths if self.order is None or isinstance(lengths, DataAttribute) else lengths[self.order]
        )

    def __len__(self) -> int:
        return int(self.edges[-1])

    def lengths(self, parts: Sequence[int]) -> Iterator[np.ndarray]:
        """Those of each of these parts in turn."""
        parts = np.asarray(parts, np.int64).tolist()
        sizes = np.diff(self.edges)[parts]
        while len(sizes):
            count = max(1, int(sizes[:_SHARDS_AT_ONCE].cumsum().searchsorted(_ROWS_AT_ONCE, "right")))
            lengths = self._read(numbers_in(self.edges[parts[:count]], sizes[:count]))
            yield from np.split(lengths, sizes[: count - 1].cumsum())
            parts, sizes = parts[count:], sizes[count:]

    @property
    def measure(self) -> str:
        """Names what the lengths are of."""
        given = self._lengths
        return repr(given.name) if isinstance(given, DataAttribute) else digest_of([given.astype("<i8").data])

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        attribute = self._lengths
        if isinstance(attribute, np.ndarray):
            return attribute.take(numbers)
        return lengths_of(self.view, attribute, self.view.global_rows(numbers))


def lengths_of(view: View, attribute: DataAttribute, rows: np.ndarray) -> np.ndarray:
    """The size of global rows along the first dimension that varies, or in bytes. Downloads no shard."""
    storage = view.storage
    if attribute.shape == (None,):
        return np.asarray(storage.read_ranged(SequencePlan(storage.shards, [attribute]), rows)[0])
    ((_, starts, stops, shapes),) = storage.read_ranged(Plan(storage.shards, [attribute], values=False), rows)
    lengths: np.ndarray = stops - starts if shapes is None else shapes[:, attribute.shape.index(None)]
    return lengths
