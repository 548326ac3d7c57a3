"""The orders of one epoch: functions from a position to a row.

Rows are numbered as grouped by shard, and `ends` is their running count, shard by shard.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.order.permutation import Ints, Permutations, random_keys

Mode: TypeAlias = Literal["none", "lanes", "global"]

# With fewer, an epoch would have almost nothing to reorder.
_FEWEST_ROWS_PER_LANE = 8
_SHARDS, _PIECES, _ROWS, _ALL = range(4)


class Spans(NamedTuple):
    """When shards are read: `shard[i]` from position `first[i]` to `last[i]`. A shard may recur."""

    shard: Ints
    first: Ints
    last: Ints


class Order:
    """Index order."""

    lanes = 1

    def __init__(self, ends: Ints) -> None:
        self.ends = ends
        self.size = int(ends[-1]) if len(ends) else 0

    def rows(self, positions: Ints) -> Ints:
        return positions

    def spans(self, band: range) -> Spans:
        """The shards read by the lanes in `band`."""
        return Spans(np.arange(len(self.ends)), self.ends - np.diff(self.ends, prepend=0), self.ends - 1)


class GlobalOrder(Order):
    """A permutation of all rows."""

    def __init__(self, ends: Ints, seed: int, epoch: int) -> None:
        super().__init__(ends)
        self._permutation = Permutations(np.array([self.size]), random_keys(1, _ALL, seed, epoch))

    def rows(self, positions: Ints) -> Ints:
        return self._permutation.apply(np.zeros_like(positions), positions)

    def spans(self, band: range) -> Spans:
        shard = np.arange(len(self.ends))
        return Spans(shard, np.zeros_like(shard), np.full_like(shard, self.size - 1))


class LaneOrder(Order):
    """Draws in turn from `lanes` streams, each of which reads one shard at a time.

    The seed alone lays the shards end to end and cuts that line into lanes, so a lane keeps its shards
    for good. A piece is the part of a shard that lies in one lane. The epoch orders the pieces of each
    lane, and the rows of each piece.
    """

    def __init__(self, ends: Ints, seed: int, epoch: int, lanes: int) -> None:
        super().__init__(ends)
        self.lanes = lanes
        self._turns = turn_of_lane = bit_reversal(lanes)
        lane_sizes = self.size // lanes + (turn_of_lane < self.size % lanes)
        lane_ends = np.cumsum(lane_sizes)
        self._lane_starts = lane_ends - lane_sizes
        self._turn_starts = self._lane_starts[turn_of_lane]

        line = np.argsort(random_keys(len(ends), _SHARDS, seed))
        line_ends = np.cumsum(np.diff(ends, prepend=0)[line])
        cuts = np.union1d(line_ends, lane_ends)
        sizes = np.diff(cuts, prepend=0)
        place = np.searchsorted(line_ends, cuts)
        first_rows = ends[line[place]] - (line_ends[place] - cuts) - sizes

        self._lane = np.searchsorted(lane_ends, cuts)
        pieces = np.lexsort((random_keys(len(cuts), _PIECES, seed, epoch), self._lane))
        self._shard = line[place][pieces]
        self._first_row = first_rows[pieces]
        self._stops = np.cumsum(sizes[pieces])
        self._starts = self._stops - sizes[pieces]
        self._permutations = Permutations(sizes[pieces], random_keys(len(cuts), _ROWS, seed, epoch))

    def rows(self, positions: Ints) -> Ints:
        turn = positions & (self.lanes - 1)
        depth = positions >> (self.lanes.bit_length() - 1)
        places = self._turn_starts.take(turn) + depth
        # Nearby positions mostly share their lane's piece: search once a lane, then for the exceptions.
        piece = np.searchsorted(self._stops, self._turn_starts + depth.min(), "right").take(turn)
        later = np.flatnonzero(places >= self._stops.take(piece))
        piece[later] = np.searchsorted(self._stops, places[later], "right")
        places -= self._starts.take(piece)
        rows: Ints = self._first_row.take(piece) + self._permutations.apply(piece, places)
        return rows

    def spans(self, band: range) -> Spans:
        pieces = slice(*np.searchsorted(self._lane, [band.start, band.stop]))
        lane = self._lane[pieces]
        first, last = (
            (place - self._lane_starts[lane]) * self.lanes + self._turns[lane]
            for place in (self._starts[pieces], self._stops[pieces] - 1)
        )
        return Spans(self._shard[pieces], first, last)


def bit_reversal(lanes: int) -> Ints:
    """The lane drawn at each turn, and so the turn of each lane. Any run of turns is spread evenly."""
    table = np.zeros(1, np.int64)
    while len(table) < lanes:
        table = np.concatenate([2 * table, 2 * table + 1])
    return table


def make_order(ends: Ints, mode: Mode, seed: int, epoch: int, lanes: int) -> Order:
    if mode == "none" or not len(ends):
        return Order(ends)
    if mode == "global" or ends[-1] < _FEWEST_ROWS_PER_LANE * lanes:
        return GlobalOrder(ends, seed, epoch)
    return LaneOrder(ends, seed, epoch, lanes)
