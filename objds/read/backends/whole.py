"""A scan's quickest way through a shard: one request, straight into memory that is used again."""

from collections import deque
from concurrent.futures import CancelledError
from contextlib import closing

import numpy as np

from objds.format.arrays import Column
from objds.format.digest import checked_stream
from objds.format.table import BlockTable
from objds.read.columns import Plan
from objds.read.shards import ShardSet
from objds.read.stats import BYTES, REQUESTS, Stats

_SMALLEST_BYTES = 2**20
_LARGEST_BYTES = 2**25
_LEAST_SHARE = 0.95


class WholeShards:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self._spare: deque[np.ndarray] = deque()
        self._scan = 0

    def suit(self, plan: Plan, number: int) -> bool:
        """Whether the plan's columns are nearly all of this shard's bytes, as they are stored."""
        shard = self._shards.entries[number]
        wanted = shard.rows * plan.row_bytes
        plain = not (plan.varies or shard.compressed)
        return plain and _SMALLEST_BYTES <= shard.size <= min(_LARGEST_BYTES, wanted / _LEAST_SHARE)

    def borrow(self, number: int) -> np.ndarray:
        """Memory for a shard. Fresh pages would cost more than the download that fills them."""
        size = self._shards.entries[number].size
        while self._spare:
            if len(memory := self._spare.pop()) >= size:
                return memory
        return np.empty(size, np.uint8)

    def give_back(self, memory: np.ndarray) -> None:
        self._spare.append(memory)

    def end_scan(self) -> None:
        """Free the spare memory, and stop the fetches under way."""
        self._scan += 1
        self._spare.clear()

    def fetch(self, plan: Plan, number: int, memory: np.ndarray) -> list[Column]:
        """The plan's columns, as views of `memory`."""
        shards, shard, scan = self._shards, self._shards.entries[number], self._scan
        stored = memory.data[: shard.size]
        self._stats.add(REQUESTS, 1)
        with closing(checked_stream(shards.store, shard.key, shard.size, shard.digest, stored)) as pieces:
            for piece in pieces:
                self._stats.add(BYTES, len(piece))
                if scan != self._scan:
                    raise CancelledError
        blocks = BlockTable(stored[shard.table_offset :], shard, shards.arrays, shards.where(number)).blocks
        return [
            np.ndarray((shard.rows, *shape), dtype, stored, blocks[entries.array].offset)
            for entries, (dtype, shape) in zip(plan.entries, plan.forms, strict=True)
        ]
