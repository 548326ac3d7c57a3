"""The lane order: who reads which shards, and the way from a position to a row."""

from typing import NamedTuple

import numpy as np

from objds.sampling.orders import Order, Visits, bit_reversal
from objds.sampling.permutation import Ints, Permutations, random_keys
from objds.sampling.released.rounds import Rounds, mixed_rounds, single_rounds, spread_times

# Saved states depend on these, which keep the keys of each use apart.
_SHARDS, _PIECES, _ROWS, _DEAL, _STRIDES = 0, 1, 2, 4, 7
_LONGEST_STRIDE = 2**24


class _Pieces(NamedTuple):
    """The parts of the shards that lie in each lane."""

    lane: Ints
    shard: Ints
    first_row: Ints
    size: Ints


class LaneOrder(Order):
    """Draws in turn from `lanes` streams of equal length.

    The seed alone lays the shards end to end and cuts that line into lanes, so a lane keeps its shards for good.
    The epoch orders each lane's pieces, and shares their rows out over rounds, each of which is permuted.
    `shuffle_shards` pieces are open at once. Without it this is order version 1: random shards, one a lane.
    """

    def __init__(self, ends: Ints, seed: int, epoch: int, lanes: int, shuffle_shards: int | None) -> None:
        super().__init__(ends)
        self.lanes = lanes
        self._turns = turn_of_lane = bit_reversal(lanes)
        lane_sizes = self.size // lanes + (turn_of_lane < self.size % lanes)
        lane_ends = np.cumsum(lane_sizes)
        self._lane_starts = lane_ends - lane_sizes
        self._turn_starts = self._lane_starts[turn_of_lane]

        if shuffle_shards is None:
            pieces = _cut(ends, np.argsort(random_keys(len(ends), _SHARDS, seed)), lane_ends)
            times = random_keys(len(pieces.lane), _PIECES, seed, epoch)
        else:
            pieces = _cut(ends, _dealt(len(ends), lanes, seed), lane_ends)
            times = spread_times(len(ends), seed, epoch)[pieces.shard]
        by_time = np.lexsort((times, pieces.lane))
        self._pieces = pieces = _Pieces(*(part[by_time] for part in pieces))

        counts = np.bincount(pieces.lane, minlength=lanes)
        if shuffle_shards is None:
            rounds = single_rounds(pieces.size)
        else:
            share = shuffle_shards // lanes + (turn_of_lane < shuffle_shards % lanes)
            width = counts if shuffle_shards >= len(ends) else np.minimum(counts, share)
            rounds = mixed_rounds(pieces.size, counts, width, seed, epoch)
        self._first_round, self._last_round = rounds.first, rounds.last
        self._rounds, self._slices = _Runs(rounds.sizes), _Runs(rounds.slice_sizes)
        self._permutations = Permutations(rounds.sizes, random_keys(len(rounds.sizes), _ROWS, seed, epoch))
        self._is_one_slice_a_round = len(rounds.sizes) == len(rounds.slice_sizes) == len(pieces.size)
        self._piece_of_slice, self._shifts = rounds.piece, rounds.offset - self._slices.starts
        self._strides = _strides(pieces.size, rounds, seed, epoch)
        if self._strides is None:
            self._shifts += pieces.first_row[rounds.piece]

    def rows(self, positions: Ints) -> Ints:
        places = self._turn_starts.take(positions & (self.lanes - 1))
        places += positions >> (self.lanes.bit_length() - 1)
        which = self._rounds.find(places)
        starts = self._rounds.starts.take(which)
        places = self._permutations.apply(which, places - starts) + starts
        if not self._is_one_slice_a_round:
            which = self._slices.find(places)
        places += self._shifts.take(which)
        if self._strides is not None:
            piece = self._piece_of_slice.take(which)
            stride, offset = (part.take(piece) for part in self._strides)
            places = (places * stride + offset) % self._pieces.size.take(piece)
            places += self._pieces.first_row.take(piece)
        return places

    def _all_visits(self, band: range) -> Visits:
        some = slice(*np.searchsorted(self._pieces.lane, [band.start, band.stop]))
        lane, rounds = self._pieces.lane[some], self._rounds
        first, last = (
            (place - self._lane_starts[lane]) * self.lanes + self._turns[lane]
            for place in (rounds.starts[self._first_round[some]], rounds.stops[self._last_round[some]] - 1)
        )
        low = self._pieces.first_row[some]
        return Visits(low, low + self._pieces.size[some], first, last)


class _Runs:
    """Runs of the given sizes, end to end. A table of guesses spares most places a binary search."""

    def __init__(self, sizes: Ints) -> None:
        self.stops = np.cumsum(sizes)
        self.starts = self.stops - sizes
        self._shift = max(0, (int(self.stops[-1]) // len(sizes)).bit_length() - 2)
        self._guesses = self.stops.searchsorted(np.arange(0, self.stops[-1], 1 << self._shift), "right")

    def find(self, places: Ints) -> Ints:
        runs: Ints = self._guesses.take(places >> self._shift)
        runs += places >= self.stops.take(runs)
        later = np.flatnonzero(places >= self.stops.take(runs))
        runs[later] = self.stops.searchsorted(places[later], "right")
        return runs


def _dealt(shards: int, lanes: int, seed: int) -> Ints:
    """The shards, lane by lane. Each run of `lanes` neighbours gives one to every lane, so each spans the dataset."""
    keys = random_keys(shards + -shards % lanes, _DEAL, seed).reshape(-1, lanes)
    return np.argsort(np.argsort(keys, axis=1).ravel()[:shards], kind="stable")


def _cut(ends: Ints, line: Ints, lane_ends: Ints) -> _Pieces:
    line_ends = np.cumsum(np.diff(ends, prepend=0)[line])
    cuts = np.sort(np.append(line_ends, lane_ends), kind="stable")  # union1d hashes, many times slower.
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]
    sizes = np.diff(cuts, prepend=0)
    place = np.searchsorted(line_ends, cuts)
    first_rows = ends[line[place]] - (line_ends[place] - cuts) - sizes
    return _Pieces(np.searchsorted(lane_ends, cuts), line[place], first_rows, sizes)


def _strides(sizes: Ints, rounds: Rounds, seed: int, epoch: int) -> tuple[Ints, Ints] | None:
    """A stride and a start for each piece, so that a slice samples all of it. None if no piece is sliced."""
    if (rounds.first == rounds.last).all():
        return None
    strides = np.clip(sizes * 618 // 1000, 1, _LONGEST_STRIDE)
    while (repeating := np.gcd(strides, sizes) > 1).any():
        strides += repeating
    return strides, (random_keys(len(sizes), _STRIDES, seed, epoch) >> np.uint64(1)).astype(np.int64) % sizes
