"""Units: what an order arranges. They are a source's items, or batches of them that a batcher has planned."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from objds.format.snapshot import Snapshot
from objds.sampling.arrays import numbers_in
from objds.sampling.orders import Spans
from objds.sampling.permutation import Ints

# A shard that goes unread for this share of an epoch may be evicted meanwhile.
_IDLE_SHARE = 1 / 32


class Grouped(NamedTuple):
    """Units, grouped by the shard that holds them."""

    shards: np.ndarray
    """The shards that hold any."""
    ends: np.ndarray
    """The running count of units over those shards."""
    order: np.ndarray | None
    """The unit at each place; None where they are in this order already."""
    sections: np.ndarray | None = None
    """All shards, where a unit draws on a section of several. `shards` then has the first of each section."""

    def members(self, places: Any = slice(None)) -> np.ndarray:
        """All the shards that these entries of `shards` stand for."""
        if self.sections is None:
            return np.asarray(self.shards[places])
        firsts = self.sections.searchsorted(self.shards)
        counts = np.diff(firsts, append=len(self.sections))
        return self.sections.take(numbers_in(firsts[places], counts[places]))

    def totals(self, of_shards: np.ndarray) -> np.ndarray:
        """For each entry of `shards`, the sum of these amounts, which are given for all shards."""
        if self.sections is None:
            return of_shards.take(self.shards)
        return np.add.reduceat(of_shards.take(self.sections), self.sections.searchsorted(self.shards))

    def units(self, places: np.ndarray) -> np.ndarray:
        return places if self.order is None else self.order.take(places)

    def spans_by_index(self) -> Spans:
        """When each shard is read, if the units are taken by index. A view may return to a shard many times."""
        sizes = np.diff(self.ends, prepend=0)
        if self.order is None:
            return Spans(np.arange(len(sizes)), self.ends - sizes, self.ends - 1)
        count, shard = len(self.order), np.repeat(np.arange(len(sizes)), sizes)
        index = np.sort(self.order + shard * count) - shard * count
        breaks = (np.diff(shard) > 0) | (np.diff(index) > 1 + count * _IDLE_SHARE)
        first, last = np.append(True, breaks), np.append(breaks, True)
        return Spans(shard[first], index[first], index[last])

    @classmethod
    def of_sections(cls, shards: np.ndarray, bounds: np.ndarray, edges: np.ndarray) -> "Grouped":
        """Section i is `shards[bounds[i]:bounds[i + 1]]`, and holds the units from `edges[i]` to `edges[i + 1]`."""
        used, shards = np.diff(edges) > 0, shards[: bounds[-1]]
        members = shards[used.repeat(np.diff(bounds))]
        return cls(
            shards[bounds[:-1][used]], edges[1:][used], None, members if len(members) > used.sum() else None
        )


class Drawn(NamedTuple):
    """The items at some positions of an order."""

    items: Ints
    counts: Ints | None = None
    """How many each position has; None for one each."""
    strays: np.ndarray | None = None
    """Which items lie outside the shards that are cached for their position."""


class Stored(Protocol):
    """What a sampler knows of the version that its units lie in."""

    @property
    def snapshot(self) -> Snapshot: ...

    @property
    def cached_sizes(self) -> np.ndarray:
        """The bytes that each shard takes in the cache."""

    @property
    def cache_limit(self) -> int | None:
        """The reader's own limit. Orders go by it, not by the cache's of the moment, so that all ranks agree."""


class Units(ABC):
    storage: Stored
    most_items = 1
    """The most that one unit holds."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def digest(self) -> str:
        """Equal for equal units in the same order."""

    @abstractmethod
    def grouped(self) -> Grouped: ...

    @abstractmethod
    def before(self, row: int) -> "Units":
        """The units as they were before the rows from this one on were appended."""

    @property
    def item_count(self) -> int:
        """How many items the units hold together."""
        return len(self)

    def expand(self, units: Ints, seed: int, epoch: int) -> Drawn:
        """The items in these units."""
        return Drawn(units)

    def digests(self, version: int) -> list[str]:
        """Each digest that stands for these units in a state saved at that version."""
        return [self.digest]
