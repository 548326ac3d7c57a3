"""A view's rows in stored order, with their lengths, which are read a few shards at a time."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from objds.format.digest import digest_of
from objds.read.columns import Plan
from objds.read.items.base import Grouped
from objds.read.items.intervals import numbers_in
from objds.read.items.view import View
from objds.read.slices import SequencePlan
from objds.schema import DataAttribute

_ROWS_AT_ONCE = 2**20
_SHARDS_AT_ONCE = 256
# A run of shards is cached as one, so it must stay small even where a view has few rows in each.
_LONGEST_RUN_BYTES = 64 * 2**20


class Documents:
    """A *part* is those that lie in one shard. `shards` and `edges` have the shard and the bounds of each."""

    def __init__(self, view: View, lengths: DataAttribute | np.ndarray) -> None:
        """`lengths` are those of an attribute, or given in the view's order."""
        grouped = view.grouped()
        self.source, self.shards, self.edges = view.source, grouped.shards, np.append(0, grouped.ends)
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

    def is_longest_run(self, first: int, stop: int) -> bool:
        """Whether the shards of these parts are as many as should be cached as one."""
        entries = self.source.shards.entries
        return sum(entries[one].cached_size for one in self.shards[first:stop].tolist()) >= _LONGEST_RUN_BYTES

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        attribute = self._lengths
        if isinstance(attribute, np.ndarray):
            return attribute.take(numbers)
        return lengths_of(self.view, attribute, self.view.global_rows(numbers))


def lengths_of(view: View, attribute: DataAttribute, rows: np.ndarray) -> np.ndarray:
    """The size of global rows along the first dimension that varies, or in bytes. Downloads no shard."""
    source = view.source
    if attribute.shape == (None,):
        return np.asarray(source.read_ranged(SequencePlan(source.shards, [attribute]), rows)[0])
    ((_, starts, stops, shapes),) = source.read_ranged(Plan(source.shards, [attribute], values=False), rows)
    lengths: np.ndarray = stops - starts if shapes is None else shapes[:, attribute.shape.index(None)]
    return lengths


class Runs:
    """Items that were each made from the documents of one run of shards. They are numbered run by run."""

    def __init__(self, documents: Documents, stops: np.ndarray, counts: np.ndarray, form: str) -> None:
        """Each run has the parts up to its stop, and so many items. `form` names the way they were made."""
        self.documents, self.source, self._form = documents, documents.source, form
        self.parts, self.edges = np.append(0, stops), np.append(0, counts.cumsum())
        self.firsts = documents.edges[self.parts]
        """The first document of each run, and the one after the last."""
        self._view = documents.view

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def digest(self) -> str:
        return digest_of(
            [
                f"{self._view.digest} {self._form}".encode(),
                np.stack([self.firsts, self.edges]).astype("<i8").tobytes(),
            ]
        )

    def grouped(self) -> Grouped:
        used, shards = np.diff(self.edges) > 0, self.documents.shards[: self.parts[-1]]
        runs = shards[used.repeat(np.diff(self.parts))]
        return Grouped(
            shards[self.parts[:-1][used]],
            self.edges[1:][used],
            None,
            runs if len(runs) > used.sum() else None,
        )

    def before(self, row: int) -> Self:
        """Only whole runs, so rows that were appended to the last one give another digest."""
        other = copy.copy(self)
        stop = int(self.firsts.searchsorted(len(self._view.before(row)), "right"))
        other.parts, other.edges, other.firsts = self.parts[:stop], self.edges[:stop], self.firsts[:stop]
        other._view = self._view.select(slice(int(other.firsts[-1])))
        return other

    def run_of(self, items: np.ndarray) -> np.ndarray:
        return self.edges[1:].searchsorted(items, "right")
