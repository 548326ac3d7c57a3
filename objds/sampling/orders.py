"""The orders of one epoch: functions from a position to a place.

Places number the units as grouped by shard, and `ends` is their running count, shard by shard.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.sampling.arrays import is_among
from objds.sampling.permutation import Ints, Permutations, random_keys

Mode: TypeAlias = Literal["none", "lanes", "global"]

_ALL = 3  # Keeps these keys apart from those of the lanes. Saved states depend on it.
_AT_ONCE = 2**16


class Open(NamedTuple):
    """The most pieces that some lanes have open, and the most places in them."""

    pieces: int
    places: int
    skew: float = 1.0
    """The size of the largest piece against the mean."""


class Visits(NamedTuple):
    """The places from `low[i]` up to `high[i]` are read from position `first[i]` to `last[i]`."""

    low: Ints
    high: Ints
    first: Ints
    last: Ints

    def chosen(self, key: Ints | slice) -> "Visits":
        return Visits(*(one[key] for one in self))

    def by_first(self) -> "Visits":
        return self.chosen(self.first.argsort(kind="stable"))

    def during(self, start: int, stop: int) -> "Visits":
        """Those that overlap these positions. They must be sorted by `first`."""
        return self.chosen(np.flatnonzero(self.last[: self.first.searchsorted(stop)] >= start))


class Order:
    """Index order."""

    lanes = 1

    def __init__(self, ends: Ints) -> None:
        self.ends = ends
        self.size = int(ends[-1]) if len(ends) else 0
        self._listed: tuple[range, Visits] | None = None

    def rows(self, positions: Ints) -> Ints:
        return positions

    def redrawn(self, positions: Ints, words: Ints, is_global: bool) -> Ints:
        """With replacement: a place for each random word, from all or from the piece that its position has open."""
        if is_global:
            return words % self.size
        low, sizes = self._open_piece(positions)
        places: Ints = low + words % sizes
        return places

    def positions_of(self, places: Ints) -> Ints:
        """Where these ascending places come, in ascending order."""
        return positions_where(lambda positions: is_among(self.rows(positions), places), self.size)

    def visits(self, band: range, start: int, stop: int) -> Visits:
        """What the lanes in `band` read at these positions, sorted by `first`."""
        listed = self._listed
        if listed is None or listed[0] != band:
            listed = self._listed = band, self._all_visits(band).by_first()
        return listed[1].during(start, stop)

    def open_at_once(self, band: range) -> Open:
        low, high, first, last = self.visits(band, 0, self.size)
        by_time = np.argsort(np.concatenate([first, last]), kind="stable")
        pieces, places = (
            int(np.concatenate([amounts, -amounts])[by_time].cumsum().max(initial=0))
            for amounts in (np.ones_like(low), high - low)
        )
        return Open(pieces, places, float((high - low).max() / (high - low).mean()) if places else 1.0)

    def _all_visits(self, band: range) -> Visits:
        starts = self.ends - np.diff(self.ends, prepend=0)
        return Visits(starts, self.ends, starts, self.ends - 1)

    def _open_piece(self, positions: Ints) -> tuple[Ints, Ints]:
        edges = np.append(0, self.ends)
        shard = self.ends.searchsorted(self.rows(positions), "right")
        return edges[shard], edges[shard + 1] - edges[shard]


class ScatteredOrder(Order):
    """Index order, of units that aren't stored in it. It may return to a shard many times."""

    # A shard that goes unread for this share of an epoch may be evicted meanwhile.
    _IDLE_SHARE = 1 / 32

    def __init__(self, ends: Ints, units: Ints) -> None:
        """`units` has the index of the unit at each place."""
        super().__init__(ends)
        self._units = units

    def _all_visits(self, band: range) -> Visits:
        sizes = np.diff(self.ends, prepend=0)
        shard = np.arange(len(sizes)).repeat(sizes)
        index = np.sort(self._units + shard * self.size) - shard * self.size
        breaks = (np.diff(shard) > 0) | (np.diff(index) > 1 + self.size * self._IDLE_SHARE)
        first, last = np.append(True, breaks), np.append(breaks, True)
        return Visits((self.ends - sizes)[shard[first]], self.ends[shard[first]], index[first], index[last])


class GlobalOrder(Order):
    """A permutation of all places."""

    def __init__(self, ends: Ints, seed: int, epoch: int) -> None:
        super().__init__(ends)
        self._permutation = Permutations(np.array([self.size]), random_keys(1, _ALL, seed, epoch))

    def rows(self, positions: Ints) -> Ints:
        return self._permutation.apply(np.zeros_like(positions), positions)

    def _all_visits(self, band: range) -> Visits:
        low, high, _, _ = super()._all_visits(band)
        return Visits(low, high, np.zeros_like(low), np.full_like(low, self.size - 1))


def positions_where(test: Callable[[Ints], np.ndarray], size: int) -> Ints:
    chunks = (np.arange(start, min(start + _AT_ONCE, size)) for start in range(0, size, _AT_ONCE))
    return np.concatenate([np.empty(0, np.int64), *(positions[test(positions)] for positions in chunks)])


@cache
def bit_reversal(lanes: int) -> Ints:
    """The lane drawn at each turn, and so the turn of each lane. Any run of turns is spread evenly."""
    table = np.zeros(1, np.int64)
    while len(table) < lanes:
        table = np.concatenate([2 * table, 2 * table + 1])
    table.flags.writeable = False
    return table
