"""Rows read straight from the store, block by block."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from objds.format.arrays import Column
from objds.read.backends.blocks import Block, Blocks, Stretch
from objds.read.columns import Buffers, Entries, Plan, Spans
from objds.read.shards import ShardSet
from objds.read.stats import HITS, MISSES, Stats

_FEW_ROWS = 8
_LONG_BYTES = 2**19


class RemoteRows:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self.blocks = Blocks(shards, stats)

    def read(self, plan: Plan, rows: np.ndarray, waited: float = 0.0) -> list[Column]:
        """`waited` is how much of the timeout the caller has spent on these rows."""
        self.blocks.caller.requests, self.blocks.caller.waited = 0, waited
        columns = plan.gather(self, self._shards.locate(rows), rows)
        self._stats.add(MISSES if self.blocks.caller.requests else HITS, len(rows))
        return columns

    def entries(
        self, wanted: Sequence[Entries], shards: np.ndarray, rows: np.ndarray, out: Buffers
    ) -> list[np.ndarray]:
        local = rows - self._shards.starts[shards]
        spans = [
            Spans(array, (local + after) * width, (local + after + 1) * width)
            for array, width, after in wanted
        ]
        return self.spans(spans, shards)

    def spans(self, wanted: Sequence[Spans], shards: np.ndarray) -> list[np.ndarray]:
        runs = [list(_runs(shards, starts, stops)) for _, starts, stops in wanted]
        tables = self.blocks.tables({run[0] for some in runs for run in some})
        copies: defaultdict[Block, list[tuple[memoryview, int, int, int]]] = defaultdict(list)
        results, stretches = [], []
        for (array, _, _), some in zip(wanted, runs, strict=True):
            results.append(np.empty(sum(stop - start for _, start, stop in some), np.uint8))
            target, filled = results[-1].data, 0
            for shard, start, stop in some:
                block_size = tables[shard].blocks[array].block_size
                if (
                    stop - start >= max(_LONG_BYTES, 8 * block_size)
                    and not self._shards.entries[shard].compressed
                ):
                    stretches.append(Stretch(shard, array, start, target[filled : filled + stop - start]))
                    filled += stop - start
                    continue
                while start < stop:
                    block, within = divmod(start, block_size)
                    size = min(stop - start, block_size - within)
                    copies[shard, array, block].append((target, filled, within, size))
                    start += size
                    filled += size
        self.blocks.fill(stretches, tables)
        for key, values in self.blocks.read(copies, tables):
            view = memoryview(values)
            for target, filled, within, size in copies[key]:
                target[filled : filled + size] = view[within : within + size]
        return results

    def array_sizes(self, array: int, shards: np.ndarray) -> np.ndarray:
        numbers, places = np.unique(shards, return_inverse=True)
        tables = self.blocks.tables(numbers.tolist())
        return np.array([table.blocks[array].size for table in tables.values()], np.int64).take(places)


def _runs(shards: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """(shard, start, stop), with stretches that follow each other joined."""
    if len(shards) > _FEW_ROWS:
        breaks = (shards[1:] != shards[:-1]) | (starts[1:] != stops[:-1])
        first, last = np.append(True, breaks), np.append(breaks, True)
        shards, starts, stops = shards[first], starts[first], stops[last]
    return zip(shards.tolist(), starts.tolist(), stops.tolist(), strict=True)
