"""What an order needs to know of the things that it arranges."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from objds.fetching.storage import RowStorage
from objds.sampling.orders import Spans
from objds.views.intervals import numbers_in

# A shard that goes unread for this share of an epoch may be evicted meanwhile.
_IDLE_SHARE = 1 / 32


class Grouped(NamedTuple):
    """Items in the order of their shards."""

    shards: np.ndarray
    """The shards that hold some."""
    ends: np.ndarray
    """How many lie in those shards, up to and including each."""
    order: np.ndarray | None
    """The index of the item at each place; None where they are the same."""
    runs: np.ndarray | None = None
    """Where items draw on runs of small shards: all of these. `shards` then has the first of each run.

    An order takes a run for one shard.
    """

    def members(self, places: Any = slice(None)) -> np.ndarray:
        """All the shards that these entries of `shards` stand for."""
        if self.runs is None:
            return np.asarray(self.shards[places])
        firsts = self.runs.searchsorted(self.shards)
        return self.runs.take(numbers_in(firsts[places], np.diff(firsts, append=len(self.runs))[places]))

    def totals(self, of_shards: np.ndarray) -> np.ndarray:
        """For each entry of `shards`, the sum of these amounts, which are given for all shards."""
        if self.runs is None:
            return of_shards.take(self.shards)
        return np.add.reduceat(of_shards.take(self.runs), self.runs.searchsorted(self.shards))

    def items(self, places: np.ndarray) -> np.ndarray:
        return places if self.order is None else self.order.take(places)

    def spans_by_index(self) -> Spans:
        """When each shard is read, if the items are taken by index. A view may return to a shard many times."""
        sizes = np.diff(self.ends, prepend=0)
        if self.order is None:
            return Spans(np.arange(len(sizes)), self.ends - sizes, self.ends - 1)
        count, shard = len(self.order), np.repeat(np.arange(len(sizes)), sizes)
        index = np.sort(self.order + shard * count) - shard * count
        breaks = (np.diff(shard) > 0) | (np.diff(index) > 1 + count * _IDLE_SHARE)
        first, last = np.append(True, breaks), np.append(breaks, True)
        return Spans(shard[first], index[first], index[last])


class Numbered(Protocol):
    """Things to read, numbered from 0."""

    def __len__(self) -> int: ...

    def global_rows(self, key: Any) -> np.ndarray:
        """The row of each item that a user's key chooses."""


class Items(Numbered, Protocol):
    """Each lies in one shard of `source`: that of its row, or of its anchor."""

    storage: RowStorage

    @property
    def digest(self) -> str:
        """The same for the same items in the same order."""

    def grouped(self) -> Grouped: ...

    def before(self, row: int) -> "Items":
        """The items up to the first that needs this global row, or a later one."""
