"""Which source of a mix gives each position.

The sources are the leaves of a Huffman tree, and each fork sends its share of the positions left, as evenly as a
line is drawn on a grid. A fork is then never half an item off, and since weights at least double every two levels, a
source is never two off. Saved states depend on these exact numbers.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from objds.sampling.permutation import Ints

_ONE, _HALF = 2**64, np.uint64(32)
NEVER = 2**62
_MOST_OFFSETS = 2**31

Schedule = Sequence[tuple[int, Sequence[Fraction | int]]]
"""Pairs of a position and the sources' shares from there on. The first starts at 0, and shares sum to 1."""


class Draws(NamedTuple):
    """Those of some positions that one source gives."""

    places: Ints
    """Their indices among the positions."""
    given: Ints
    """How many items the source has given before each."""


class _Fork(NamedTuple):
    """A node of the tree. Of its first n positions, `(n * slope + offset) // 2**64` go left."""

    left: int
    right: int
    slope: int
    offset: int


class _Phase:
    """The tree for one list of shares. The sources are its first nodes; `owed` is how far each source is behind."""

    def __init__(
        self, start: int, shares: Sequence[Fraction | int], before: list[int], owed: list[Fraction]
    ) -> None:
        self.start, self.shares, self.before, self.owed = start, shares, before, owed
        self.forks: dict[int, _Fork] = {}
        self.parents: dict[int, int] = {}
        heap = [(Fraction(share), source, owed[source]) for source, share in enumerate(shares) if share]
        heapq.heapify(heap)
        while len(heap) > 1:
            (light, left, left_owed), (heavy, right, right_owed) = heapq.heappop(heap), heapq.heappop(heap)
            node, ratio = len(shares) + len(self.forks), light / (light + heavy)
            # The offset pays back what earlier phases owe, so that errors don't add up over a schedule.
            offset = Fraction(1, 2) + left_owed * (1 - ratio) - right_owed * ratio
            self.forks[node] = _Fork(
                left, right, int(ratio * _ONE), min(max(int(offset * _ONE), 0), _ONE - 1)
            )
            self.parents[left] = self.parents[right] = node
            heapq.heappush(heap, (light + heavy, node, left_owed + right_owed))
        self.root = heap[0][1]

    def counts(self, position: int) -> list[int]:
        counts, pending = list(self.before), [(self.root, position - self.start)]
        for node, count in pending:
            if (fork := self.forks.get(node)) is None:
                counts[node] += count
            else:
                left = (count * fork.slope + fork.offset) // _ONE
                pending += (fork.left, left), (fork.right, count - left)
        return counts

    def split(self, first: int, offsets: Ints, places: Ints) -> Iterator[tuple[int, Draws]]:
        """Each source that gives some of the positions `first + offsets`. Offsets are below `_MOST_OFFSETS`."""
        pending = [(self.root, first - self.start, offsets.view(np.uint64), places)]
        while pending:
            node, count, ahead, places = pending.pop()
            if (fork := self.forks.get(node)) is None:
                yield node, Draws(places, ahead.view(np.int64) + (self.before[node] + count))
                continue
            left, rest = divmod(count * fork.slope + fork.offset, _ONE)
            went_left, fractions = _divided(ahead, fork.slope, rest)
            # A position goes left where adding the slope once more would overflow.
            is_left = fractions > np.uint64(_ONE - 1 - fork.slope)
            if len(some := is_left.nonzero()[0]):
                pending.append((fork.left, left, went_left[some], places[some]))
            if len(some := (~is_left).nonzero()[0]):
                pending.append((fork.right, count - left, (ahead - went_left)[some], places[some]))

    def position_of(self, source: int, draw: int) -> int:
        node, needed = source, draw - self.before[source] + 1
        while node != self.root:
            if node not in self.parents:
                return NEVER
            left, _, slope, offset = self.forks[self.parents[node]]
            if node == left:
                needed = -((offset - needed * _ONE) // slope) if slope else NEVER
            else:
                needed = ((needed - 1) * _ONE + offset) // (_ONE - slope) + 1
            node = self.parents[node]
        return min(self.start + needed - 1, NEVER)


class Blend:
    """The schedule from position `origin` on, where every source has given nothing yet."""

    def __init__(self, schedule: Schedule, origin: int = 0) -> None:
        self._schedule = schedule[bisect_right([start for start, _ in schedule], origin) - 1 :]
        self._starts = [max(start, origin) for start, _ in self._schedule] + [NEVER]
        shares = self._schedule[0][1]
        self._phases = {0: _Phase(origin, shares, [0] * len(shares), [Fraction()] * len(shares))}

    def counts(self, position: int) -> list[int]:
        """How many items each source has given before this position."""
        return self._phase(position)[0].counts(position)

    def shares(self, position: int) -> Sequence[Fraction | int]:
        return self._phase(position)[0].shares

    def phase_end(self, position: int) -> int:
        return self._starts[bisect_right(self._starts, position)]

    def draws(self, positions: Ints) -> dict[int, Draws]:
        """The draws of each source at these positions, which may come in any order."""
        found: dict[int, list[Draws]] = {}
        places = np.arange(len(positions))
        while len(places):
            phase, end = self._phase(first := int(positions.min()))
            is_later = positions >= min(end, first + _MOST_OFFSETS)
            now = ~is_later if is_later.any() else slice(None)
            for source, draws in phase.split(first, positions[now] - first, places[now]):
                found.setdefault(source, []).append(draws)
            positions, places = positions[is_later], places[is_later]
        return {
            source: Draws(*map(np.concatenate, zip(*some, strict=True))) for source, some in found.items()
        }

    def position_of(self, source: int, draw: int, near: int) -> int:
        """The position of a source's `draw`-th item, or the end of the phase at `near` if that comes first."""
        phase, end = self._phase(near)
        return min(phase.position_of(source, draw), end)

    def _phase(self, position: int) -> tuple[_Phase, int]:
        """The phase of a position, and its end."""
        wanted = bisect_right(self._starts, position) - 1
        for number in range(len(self._phases), wanted + 1):
            last, start = self._phases[number - 1], self._starts[number]
            counts = last.counts(start)
            owed = [
                # Rounded, or the fractions would grow with every phase.
                Fraction(round((owed + share * (start - last.start) - (count - before)) * 2**32), 2**32)
                if share
                else owed
                for owed, share, count, before in zip(
                    last.owed, last.shares, counts, last.before, strict=True
                )
            ]
            self._phases[number] = _Phase(start, self._schedule[number][1], counts, owed)
        return self._phases[wanted], self._starts[wanted + 1]


def _divided(counts: np.ndarray, slope: int, rest: int) -> tuple[np.ndarray, np.ndarray]:
    """`divmod(counts * slope + rest, 2**64)`, worked out in halves of 32 bits."""
    (slope_high, slope_low), (rest_high, rest_low) = (
        map(np.uint64, divmod(one, 2**32)) for one in (slope, rest)
    )
    quotients = counts * slope_low + rest_low
    quotients >>= _HALF
    quotients += counts * slope_high + rest_high
    quotients >>= _HALF
    return quotients, counts * np.uint64(slope) + np.uint64(rest)
