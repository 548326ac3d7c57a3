"""Units: what an order arranges. They are a source's items, or batches of them that a batcher has planned."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from objds.format.snapshot import Snapshot
from objds.sampling.arrays import numbers_in
from objds.sampling.permutation import Ints


class RowRuns(NamedTuple):
    """Runs of rows, each needed by one of several ranges of places."""

    starts: Ints
    stops: Ints
    owners: Ints
    """The index of each run's range. These ascend, and so do the runs of one range."""

    def cut_at(self, edges: Ints) -> tuple["RowRuns", Ints]:
        """The runs split at these ascending rows, and how many of those rows come at or before each run."""
        first = edges.searchsorted(self.starts, "right")
        counts = edges.searchsorted(self.stops) + 1 - first
        between, bounds = numbers_in(first, counts), np.concatenate([[0], edges, [2**62]])
        starts = np.maximum(self.starts.repeat(counts), bounds[between])
        stops = np.minimum(self.stops.repeat(counts), bounds[between + 1])
        kept = np.flatnonzero(starts < stops)
        return RowRuns(starts[kept], stops[kept], self.owners.repeat(counts)[kept]), between[kept]


class Grouped(NamedTuple):
    """Units, grouped by the shard that holds them."""

    shards: np.ndarray
    """The shards that hold any unit."""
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
    """The number of items at each position, or None for one each."""
    formers: np.ndarray | None = None
    """For each item None or, for a pack from before a takedown, its `Former` and its index among those packs."""


class Former(NamedTuple):
    """What a saved state says of the units that its epoch began with. The digests may be cut short."""

    version: int
    content: str
    view: str
    sketch: str


class StoredVersion(Protocol):
    """What a sampler knows of the version that its units lie in."""

    @property
    def snapshot(self) -> Snapshot: ...

    @property
    def values_sizes(self) -> np.ndarray:
        """The bytes of each shard's values."""

    @property
    def cached_sizes(self) -> np.ndarray:
        """The bytes that each shard takes when it is cached: none, where it is read in place."""

    @property
    def is_shared(self) -> bool:
        """Whether the ranks of a node share what they fetch, which they don't in index mode."""

    def chunk_rows(self, shard: int) -> int:
        """How many rows of this shard share a linked chunk."""


class Units(ABC):
    storage: StoredVersion
    most_items = 1
    """The most items that one unit holds."""
    fills_sections = False
    """Whether a unit draws on all of its section, so that a section can't be cut into pieces."""
    overlap = 0.0
    """How many of its neighbours' rows a unit reads too, counted in units."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def digest(self) -> str:
        """A digest that is equal for equal units in the same order."""

    @abstractmethod
    def grouped(self) -> Grouped: ...

    @abstractmethod
    def rows_in(self, low: Ints, high: Ints, order: Ints | None) -> RowRuns:
        """The global rows that the units at these ranges of places read. `order` is that of `grouped()`."""

    @abstractmethod
    def before(self, row: int) -> "Units":
        """The units as they were before the rows from this one on were appended."""

    @property
    def item_count(self) -> int:
        """How many items the units hold together."""
        return len(self)

    def bytes_each(self, in_shards: float) -> float:
        """The approximate bytes fetched for one unit, given its share of the bytes of the shards that hold units."""
        return in_shards

    def expand(self, units: Ints, seed: int, epoch: int) -> Drawn:
        """The items in these units."""
        return Drawn(units)

    def digests(self, version: int) -> list[str]:
        """Each digest that stands for these units in a state saved at that version."""
        return [self.digest]


class Survivors(Units):
    """The units of an earlier version. `expand` gives today's items, without those that were deleted, or -1."""

    @property
    @abstractmethod
    def content(self) -> str:
        """The content digest of the earlier version."""

    @abstractmethod
    def gone(self, seed: int, epoch: int) -> Ints:
        """The units that have no item left."""
