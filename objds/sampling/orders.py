"""The orders of one epoch: functions from a position to a row.

Rows are numbered as grouped by shard, and `ends` is their running count, shard by shard.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.sampling.permutation import Ints, Permutations, random_keys

Mode: TypeAlias = Literal["none", "lanes", "global"]

_ALL = 3  # Keeps these keys apart from those of the lanes. Saved states depend on it.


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

    def redrawn(self, positions: Ints, words: Ints, is_global: bool) -> Ints:
        """With replacement: a row for each random word, from all or from the shard that its position has open."""
        if is_global:
            return words % self.size
        edges = np.append(0, self.ends)
        shard = self.ends.searchsorted(self.rows(positions), "right")
        rows: Ints = edges[shard] + words % (edges[shard + 1] - edges[shard])
        return rows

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


def bit_reversal(lanes: int) -> Ints:
    """The lane drawn at each turn, and so the turn of each lane. Any run of turns is spread evenly."""
    table = np.zeros(1, np.int64)
    while len(table) < lanes:
        table = np.concatenate([2 * table, 2 * table + 1])
    return table
