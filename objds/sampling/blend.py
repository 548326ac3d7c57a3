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

_ONE = 2**64
NEVER = 2**62

Schedule = Sequence[tuple[int, Sequence[Fraction | int]]]
"""Pairs of a position and the sources' shares from there on. The first starts at 0, and shares sum to 1."""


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

    def split(self, position: int, places: Ints) -> Iterator[tuple[int, int, Ints]]:
        pending = [(self.root, position - self.start, places)]
        while pending:
            node, count, places = pending.pop()
            if (fork := self.forks.get(node)) is None:
                yield node, self.before[node] + count, places
                continue
            left, rest = divmod(count * fork.slope + fork.offset, _ONE)
            # A position goes left where adding the slope once more would overflow.
            sums = np.arange(len(places), dtype=np.uint64) * np.uint64(fork.slope) + np.uint64(rest)
            is_left = sums > np.uint64(_ONE - 1 - fork.slope)
            sides = (fork.left, left, places[is_left]), (fork.right, count - left, places[~is_left])
            pending += [side for side in sides if len(side[2])]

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

    def draws(self, start: int, count: int) -> tuple[Ints, Ints]:
        """The source of each of `count` positions, and how many items that source has given before it."""
        sources, draws, done = np.empty(count, np.int64), np.empty(count, np.int64), 0
        while done < count:
            phase, end = self._phase(start + done)
            some = np.arange(done, min(count, end - start))
            for source, first, places in phase.split(start + done, some):
                sources[places], draws[places] = source, np.arange(first, first + len(places))
            done += len(some)
        return sources, draws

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
