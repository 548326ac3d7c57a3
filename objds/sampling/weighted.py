"""Drawing rows by weight. The rows lie along a line, each as long as its weight, with one unit for each draw."""

from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.format.digest import digest_of
from objds.sampling.arrays import Bins, numbers_in
from objds.sampling.orders import Open, Order, Visits
from objds.sampling.permutation import Ints, keys_at, random_keys, scrambled
from objds.sampling.state import State

# Saved states depend on these. The first two keep their keys apart from those of the other orders.
_WEIGHTS, _OFFSETS = 8, 9
_BITS = 22
DRAW = 1 << _BITS
"""The length of one draw on the line, which is in fixed point."""


class RowWeights:
    """Rows laid along the line of draws. `marks` has the end of each row on it."""

    def __init__(self, given: Any, rows: int, order: Ints | None) -> None:
        """`order` has the index of each row, as they are grouped by shard."""
        try:
            is_tensor = hasattr(given, "detach")  # NumPy has no bfloat16, so torch widens it.
            weights = np.asarray(given.detach().cpu().double() if is_tensor else given, np.float64)
        except (TypeError, ValueError):
            raise ConfigError(f"weights is an array with a number for each row, not {given!r:.80}.") from None
        if weights.shape not in ((rows,), (rows, 1)):
            raise ConfigError(
                f"weights needs a number for each of {rows:,} rows, and has shape {weights.shape}."
            )
        weights = weights.reshape(-1)
        if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
            raise ConfigError(f"A weight is finite and not negative, and row {bad[0]} has {weights[bad[0]]}.")
        if not weights.any():
            raise ConfigError("All weights are zero, so there is no row to draw.")
        totals = np.cumsum((weights if order is None else weights[order]) / weights.max())
        self.marks: Ints = (totals / totals[-1] * (rows << _BITS)).astype("<i8")
        self.bins = Bins(self.marks)
        self.digest = digest_of([self.marks.view(np.uint8).data])

    @property
    def lengths(self) -> Ints:
        """Each row's length on the line."""
        return np.diff(self.marks, prepend=0)


class WeightedOrder(Order):
    """Draws once at random from each unit of the line, and orders the draws by their shards.

    So a row's count is less than two off what its weight says, and the lanes still read each piece once.
    """

    def __init__(self, ends: Ints, weights: RowWeights, state: State) -> None:
        super().__init__(ends)
        self._bins, self._key = weights.bins, random_keys(1, _WEIGHTS, state.seed, state.epoch)
        borders = weights.marks[ends - 1]
        draws = (borders >> _BITS) + (self._points(borders >> _BITS) < borders)
        self._order = state.order(draws[np.diff(draws, prepend=0) > 0])
        self.lanes = self._order.lanes

    def rows(self, positions: Ints) -> Ints:
        return self._row_of(self._order.rows(positions))

    def redrawn(self, positions: Ints, words: Ints, is_global: bool) -> Ints:
        return self._row_of(self._order.redrawn(positions, words, is_global))

    def _row_of(self, draws: Ints) -> Ints:
        return self._bins.of(self._points(draws))

    def visits(self, band: range, start: int, stop: int) -> Visits:
        """A visit for each run of the rows that are drawn."""
        low, high, first, last = self._order.visits(band, start, stop)
        places, visit = self._row_of(numbers_in(low, high - low)), np.arange(len(low)).repeat(high - low)
        begins = (np.diff(places, prepend=0) > 1) | (np.diff(visit, prepend=-1) > 0)
        return Visits(
            places[begins], places[np.roll(begins, -1)] + 1, first[visit[begins]], last[visit[begins]]
        )

    def open_at_once(self, band: range) -> Open:
        return self._order.open_at_once(band)

    def _points(self, draws: Ints) -> Ints:
        within = scrambled(scrambled(draws.astype(np.uint64)) ^ self._key) >> np.uint64(64 - _BITS)
        points: Ints = (draws << _BITS) + within.astype(np.int64)
        return points


class Slots:
    """Systematic sampling within segments of a list of rows, for batches that are planned once for all epochs.

    A segment has as many slots as its weight rounds to, and at least one unless that is zero. A slot always draws
    from the same few neighbours, so a plan can bound what it will hold.
    """

    def __init__(self, lengths: Ints, segments: Ints) -> None:
        """`lengths` are the rows' lengths on the line of draws, and `segments` the edges of the segments among them."""
        self._marks = np.append(0, lengths.cumsum())
        self._starts, self._totals = self._marks[segments[:-1]], np.diff(self._marks[segments])
        self._counts = np.maximum((self._totals + DRAW // 2) >> _BITS, self._totals > 0)
        self.edges = np.append(0, self._counts.cumsum())
        """The edges of the segments among the slots."""

    def first_rows(self) -> Ints:
        """The first row that each slot can draw."""
        slots = np.arange(self.edges[-1])
        return self._row_at(self._start_of(slots, self._segment_of(slots)))

    def draw(self, slots: Ints, seed: int, epoch: int) -> Ints:
        segment = self._segment_of(slots)
        starts, stops = self._start_of(slots, segment), self._start_of(slots + 1, segment)
        offsets = (keys_at(segment, _OFFSETS, seed, epoch) >> np.uint64(64 - _BITS)).astype(np.int64)
        return self._row_at(starts + ((stops - starts) * offsets >> _BITS))

    def _segment_of(self, slots: Ints) -> Ints:
        return self.edges.searchsorted(slots, "right") - 1

    def _start_of(self, slots: Ints, segment: Ints) -> Ints:
        nth, counts = slots - self.edges[segment], self._counts[segment]
        each, rest = np.divmod(self._totals[segment], counts)
        starts: Ints = self._starts[segment] + nth * each + nth * rest // counts
        return starts

    def _row_at(self, points: Ints) -> Ints:
        return self._marks.searchsorted(points, "right") - 1
