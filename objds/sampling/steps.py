"""Cuts an epoch's positions into steps, and each step over nodes and ranks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from objds.ranks import Cluster
from objds.sampling.orders import bit_reversal
from objds.sampling.permutation import Ints

# Enough rows to spread NumPy's cost per call, few enough to stay in the processor's cache.
_ROWS_AT_ONCE = 16384
_MOST_DATASETS_AT_ONCE = 4  # Each dataset of a blend has calls of its own, and so gets as many rows.
_MOST_PHASES = 256
MOST_POSITIONS = 2**19
"""The most positions of all ranks in one block of steps, since a blend works out every one of them."""


class Lines(NamedTuple):
    """One rank's positions, with a row for each step. Past the first `real` of a row, they are repeats."""

    positions: Ints
    real: int


class Steps:
    """The steps that take `size` positions from `start` on.

    A step is the next `batch_size * world_size` positions, whatever the shape of the cluster. It is sorted
    by lane and cut into a slice for each node, so that a node stays on its own band of lanes.
    """

    def __init__(
        self,
        size: int,
        start: int,
        batch_size: int,
        cluster: Cluster,
        lanes: int,
        drop_last: bool,
        fill: bool = False,
    ) -> None:
        """With `fill`, the last batch is full on every rank, and the step's real positions come first."""
        self._fill = fill
        self.start = start
        self.stride = batch_size * cluster.world_size
        self.batch_size = batch_size
        self.cluster = cluster
        self.lanes = lanes
        self._lane_of_turn = bit_reversal(lanes)
        self._full, left = divmod(size - start, self.stride)
        self._left = 0 if drop_last else left
        self._shares: dict[int, Ints] = {}

    def __len__(self) -> int:
        return self._full + bool(self._left)

    def blocks(self, pad: bool = False, datasets: int = 1) -> Iterator[Lines]:
        """This rank's positions. With `pad`, the last batch is equally long on every rank."""
        rows = _ROWS_AT_ONCE * min(datasets, _MOST_DATASETS_AT_ONCE)
        at_once = max(1, min(rows // self.batch_size, MOST_POSITIONS // self.stride))
        for first in range(0, self._full, at_once):
            starts = self.start + np.arange(first, min(first + at_once, self._full)) * self.stride
            yield Lines(starts[:, None] + self._offsets(starts), self.batch_size)
        if self._left:
            yield self._last(pad)

    def last_batch(self, pad: bool) -> tuple[int, int]:
        """The length of this rank's last batch, and how many of its rows are no repeats."""
        if not self._left:
            return self.batch_size, self.batch_size
        positions, real = self._last(pad)
        return positions.size, real

    def bands(self) -> list[range]:
        """The lanes that each node draws from in full steps."""
        edges = np.cumsum((0, *self.cluster.nodes)) * self.batch_size
        low, high = np.full(len(edges) - 1, self.lanes), np.zeros(len(edges) - 1, np.int64)
        rounds, spare = divmod(self.stride, self.lanes)
        for step in range(min(self.lanes // math.gcd(self.stride, self.lanes), _MOST_PHASES)):
            turns_late = (self._lane_of_turn - (self.start + step * self.stride)) % self.lanes
            drawn = np.cumsum(rounds + (turns_late < spare))
            low = np.minimum(low, np.searchsorted(drawn, edges[:-1], "right"))
            high = np.maximum(high, np.searchsorted(drawn, edges[1:] - 1, "right"))
        return [range(first, last + 1) for first, last in zip(low.tolist(), high.tolist(), strict=True)]

    def _by_lane(self, start: int, count: int) -> Ints:
        lanes = self._lane_of_turn[(start + np.arange(count)) % self.lanes]
        return np.argsort(lanes.astype(np.uint16), kind="stable")

    def _offsets(self, starts: Ints) -> Ints:
        if self.lanes == 1:
            return self.cluster.rank * self.batch_size + np.arange(self.batch_size)
        ranks = self.cluster.node_ranks
        phases, which = np.unique(starts % self.lanes, return_inverse=True)
        shares = np.stack([self._node_share(phase, ranks) for phase in phases.tolist()])
        # The deal moves on by one rank each round, so that every rank gets to see all of its node's lanes.
        hands = (self.cluster.rank + starts // max(self.stride, self.lanes)) % len(ranks)
        offsets: Ints = shares[which, hands]
        return offsets

    def _node_share(self, phase: int, ranks: range) -> Ints:
        """Each of the node's ranks' offsets in a step. They depend only on the lane that the step starts at."""
        share = self._shares.get(phase)
        if share is None:
            offsets = self._by_lane(phase, self.stride).reshape(-1, self.batch_size)
            share = offsets[ranks.start : ranks.stop].reshape(self.batch_size, len(ranks)).T.copy()
            if len(self._shares) < _MOST_PHASES:
                self._shares[phase] = share
        return share

    def _last(self, pad: bool) -> Lines:
        start = self.start + self._full * self.stride
        if self._fill:
            places = self.cluster.rank * self.batch_size + np.arange(self.batch_size)
            return Lines(start + places[None] % self._left, int((places < self._left).sum()))
        positions = start + self._by_lane(start, self._left)
        rank, world_size = self.cluster.rank, self.cluster.world_size
        ranks = self.cluster.node_ranks if self.lanes > 1 else range(rank, rank + 1)
        first, stop = (-(-edge * self._left // world_size) for edge in (ranks.start, ranks.stop))
        own = positions[first:stop][rank - ranks.start :: len(ranks)]
        length = -(-self._left // world_size) if pad else max(len(own), 1)
        repeats = np.full(length - len(own), positions[min(first, self._left - 1)])
        return Lines(np.concatenate([own, repeats])[None], len(own))
