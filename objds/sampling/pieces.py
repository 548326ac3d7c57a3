"""Order version 3: lanes take turns, and each reads one piece of neighbouring places at a time.

It is arithmetic on counts alone. So it needs no array of pieces, and no shard has a say in it.

The seed deals the places to the lanes for good, in stretches of several pieces: each group of `lanes` neighbouring
stretches gives one to every lane. What is left over for a lane is one short stretch, and those lie evenly between the
others. The epoch orders each lane's pieces, such that those which are open together lie evenly over the stored order.
A lane begins in the middle of its first piece and ends with that piece's start, so lanes move on at different times.
"""

import numpy as np

from objds.sampling.arrays import is_among, numbers_in
from objds.sampling.orders import Open, Order, Visits, bit_reversal
from objds.sampling.permutation import Ints, Permutations, keys_at, random_keys

# Saved states depend on these. The first ones keep the keys of each use apart.
_ZONES, _DEAL, _TIMES, _SHIFTS, _PHASES, _PLACES = range(16, 22)
_ROUNDS_IN_STEP = 4
_MOST_PIECES_A_STRETCH, _FEWEST_STRETCHES = 16, 4
_VISITS_AT_ONCE, _POSITIONS_AT_ONCE = 2**16, 2**20


class PieceOrder(Order):
    """A lane's *segments* are its pieces in the order of time. Its tables go by turn, not by lane."""

    def __init__(self, size: int, seed: int, epoch: int, lanes: int, piece: int) -> None:
        super().__init__(np.array([size]))
        self.lanes, self._piece, self._words = lanes, piece, (seed, epoch)
        self._lengths = size // lanes + (np.arange(lanes) < size % lanes)
        self._whole = whole = size // lanes // piece
        """The pieces of full size in each lane. One more holds the rest."""
        self._stretch = min(max(whole // _FEWEST_STRETCHES, 1), _MOST_PIECES_A_STRETCH)
        self._groups = whole // self._stretch

        self._zones = _spread(lanes, _ZONES, seed).take(bit_reversal(lanes))
        self._rotations = _below(lanes, self._groups + 1, _DEAL, seed)
        short_sizes = np.empty(lanes, np.int64)
        short_sizes[self._zones] = self._lengths - self._groups * self._stretch * piece
        self._short_before = np.append(0, short_sizes.cumsum())

        # Neighbouring pieces come at times far apart, also where they lie in neighbouring stretches.
        spread = _spread(1 << max(whole - 1, 0).bit_length(), _TIMES, seed, epoch)
        self._times = np.append(spread[:whole].argsort(), 0)
        self._shifts = self._shifts_of_zones().take(self._zones)
        self._phases = _below(piece if whole else 1, lanes, _PHASES, seed, epoch)

    def rows(self, positions: Ints) -> Ints:
        turns, steps = positions & (self.lanes - 1), positions >> (self.lanes.bit_length() - 1)
        segments = self._segment_at(turns, steps)
        lowest, highest = int(segments.min(initial=self._whole + 1)), int(segments.max(initial=0))
        # Where many positions share a segment, each is worked out once.
        if 0 < (count := (highest + 1 - lowest) * self.lanes) < len(positions):
            which = (segments - lowest) * self.lanes + turns
            segments, turns = np.divmod(np.arange(count) + lowest * self.lanes, self.lanes)
        else:
            which = np.arange(len(positions))
        low, begins, sizes = self._segments(turns, segments)
        within = Permutations(sizes, keys_at(segments * self.lanes + turns, _PLACES, *self._words))
        places = within.apply(which, steps - begins.take(which))
        places += low.take(which)
        return places

    def visits(self, band: range, start: int, stop: int) -> Visits:
        turns = bit_reversal(self.lanes)[band.start : band.stop]
        first, end = (-((turns - min(edge, self.size)) // self.lanes) for edge in (max(start, 0), stop))
        # A segment counts if it spans these positions, though none of them is its lane's turn.
        lowest = self._segment_at(turns, np.minimum(first, self._lengths[turns] - 1))
        counts = np.maximum(self._segment_at(turns, np.maximum(end - 1, 0)) + 1 - lowest, 0)
        turns = turns.repeat(counts)
        low, begins, sizes = self._segments(turns, numbers_in(lowest, counts))
        first = begins * self.lanes + turns
        visits = Visits(low, low + sizes, first, first + (sizes - 1) * self.lanes)
        return visits.chosen(np.flatnonzero(sizes)).by_first().during(start, stop)

    def positions_of(self, places: Ints) -> Ints:
        """Only the pieces that hold any are gone through."""
        found, span = [np.empty(0, np.int64)], self._piece * max(self.lanes, _VISITS_AT_ONCE)
        for start in range(0, self.size, span):
            low, high, first, _ = self.visits(range(self.lanes), start, start + span)
            hit = np.flatnonzero((places.searchsorted(low) < places.searchsorted(high)) & (first >= start))
            for some in np.array_split(hit, 1 + len(hit) * self._piece // _POSITIONS_AT_ONCE):
                sizes = high[some] - low[some]
                positions = first[some].repeat(sizes) + numbers_in(np.zeros_like(sizes), sizes) * self.lanes
                found.append(positions[is_among(self.rows(positions), places)])
        return np.sort(np.concatenate(found))

    def open_at_once(self, band: range) -> Open:
        return Open(len(band), len(band) * min(self._piece, int(self._lengths[0])))

    def _open_piece(self, positions: Ints) -> tuple[Ints, Ints]:
        steps, turns = np.divmod(positions, self.lanes)
        low, _, sizes = self._segments(turns, self._segment_at(turns, steps))
        return low, sizes

    def _shifts_of_zones(self) -> Ints:
        """By how many pieces each lane is behind, such that the next stretch in stored order goes on where one ends."""
        zones, whole = np.arange(self.lanes), max(self._whole, 1)
        together = -(-_ROUNDS_IN_STEP * whole // self._stretch)
        if self.lanes < together:  # Too few to go around that way.
            return (zones * whole + _below(whole, self.lanes, _SHIFTS, *self._words)) // self.lanes
        return (
            _below(whole, self.lanes, _SHIFTS, *self._words).take(zones // together) - zones * self._stretch
        )

    def _segment_at(self, turns: Ints, steps: Ints) -> Ints:
        """The segment from which a lane gives its place number `steps`."""
        along = steps + self._phases.take(turns)
        segments: Ints = along // self._piece
        segments[along >= self._lengths.take(turns)] = self._whole + 1
        return segments

    def _segments(self, turns: Ints, segments: Ints) -> tuple[Ints, Ints, Ints]:
        """Each one's lowest place, the step of its lane at which it begins, and its size."""
        piece, whole = self._piece, self._whole
        phases, lengths = self._phases.take(turns), self._lengths.take(turns)
        is_last, skipped = segments > whole, phases * (segments == 0)
        begins = np.where(is_last, lengths, segments * piece + skipped) - phases
        sizes = np.where(is_last, phases, np.minimum(lengths - segments * piece, piece) - skipped)
        times = np.where(is_last, 0, segments)
        pieces = np.where(
            times == whole, whole, (self._times.take(times) + self._shifts.take(turns)) % max(whole, 1)
        )
        return self._start_of(turns, pieces) + skipped, begins, sizes

    def _start_of(self, turns: Ints, pieces: Ints) -> Ints:
        """The lowest place of each lane's piece of this number, counted in stored order."""
        groups, within = np.divmod(pieces, self._stretch)
        zones, is_short = self._zones.take(turns), groups == self._groups
        stretches = groups * self.lanes + ((zones + self._rotations.take(groups)) & (self.lanes - 1))
        zones = np.where(is_short, zones, stretches // max(self._groups, 1))
        stretches = np.where(is_short, (zones + 1) * self._groups, stretches)
        starts: Ints = (stretches * self._stretch + within) * self._piece + self._short_before.take(zones)
        return starts


def _below(limit: int, count: int, *words: int) -> Ints:
    return (random_keys(count, *words) >> np.uint64(1)).astype(np.int64) % limit


def _spread(size: int, *words: int) -> Ints:
    """A random permutation of a power of two, under which any run of neighbours is spread evenly."""
    table = np.zeros(1, np.int64)
    while (count := len(table)) < size:
        flips = _below(2, count, count, *words)
        table = np.stack([table + count * flips, table + count * (1 - flips)], 1).ravel()
    return table
