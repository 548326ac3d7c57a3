"""Index mode: rows straight from the store, read ahead once the reads turn out to be a scan."""

import weakref

import numpy as np

from objds.fetching.backend import Backend, closed
from objds.fetching.blocks import Blocks
from objds.fetching.columns import Buffers, Plan
from objds.fetching.scan import Scan
from objds.fetching.shards import ShardSet
from objds.fetching.stats import Stats
from objds.format.arrays import Column

_MOST_AHEAD_BYTES = 128 * 2**20
_MOST_SCANS = 4


class RangedRows(Backend):
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats, self._blocks = shards, stats, Blocks(shards, stats)
        # By the row that each expects next. A read takes its scan out, so no two threads share one.
        self._scans: dict[tuple[Plan, int], Scan] = {}
        self._closed = False
        weakref.finalize(self, _keep_latest, self._scans, 0)  # A scan's threads would keep it alive.

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        if self._closed or plan.length or not _in_order(rows):
            return self.read_ranged(plan, rows)
        wanted = range(int(rows[0]), int(rows[-1]) + 1)
        scan = self._scans.pop((plan, wanted.start), None)
        if scan is None or wanted.stop > scan.end:
            if scan is not None:
                scan.stop()
            scan = Scan(plan, self._blocks, self._stats, self._shards.end_of_run(wanted.start))
        try:
            sharing = 1 + sum(other.is_reading_ahead for other in list(self._scans.values()))
            columns = scan.read(wanted, _MOST_AHEAD_BYTES // sharing) or self._blocks.read(plan, rows)
            scan.count(len(rows), columns)
            self._expect(plan, wanted.stop, scan)
        except BaseException:
            scan.stop()
            raise
        return columns

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        if self._closed:
            raise closed(self._shards)
        return self._blocks.read(plan, rows)

    def foresee(self, plan: Plan, rows: np.ndarray, end: int) -> None:
        if not plan.varies and _in_order(rows):
            scan = self._scans.get((plan, first := int(rows[0])))
            end = min(end, self._shards.end_of_run(first))
            if scan is None or scan.end != end:
                scan = Scan(plan, self._blocks, self._stats, end)
                scan.rows, scan.bytes = len(rows), len(rows) * plan.row_bytes
                self._expect(plan, first, scan)

    def close(self) -> None:
        """A read under way keeps its scan, and ends it itself."""
        self._closed = True
        _keep_latest(self._scans, 0)

    def _expect(self, plan: Plan, row: int, scan: Scan) -> None:
        if other := self._scans.pop((plan, row), None):
            other.stop()
        if row < scan.end:
            self._scans[plan, row] = scan
        else:
            scan.stop()
        _keep_latest(self._scans, 0 if self._closed else _MOST_SCANS * len(self._shards.runs))


def _keep_latest(scans: dict[tuple[Plan, int], Scan], count: int) -> None:
    for key in list(scans)[::-1][count:]:
        if scan := scans.pop(key, None):
            scan.stop()


def _in_order(rows: np.ndarray) -> bool:
    return len(rows) == 1 or bool(rows[-1] - rows[0] + 1 == len(rows) and (rows[1:] > rows[:-1]).all())
