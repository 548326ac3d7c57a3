"""Index mode: ranged reads only, and reading ahead once the reads turn out to be a scan."""

import threading
import time
from collections import deque
from concurrent.futures import Future

import numpy as np

from objds.errors import ObjdsError, UnavailableError
from objds.format.arrays import Column, Ragged
from objds.read.blocks import BLOCK_MEMORY
from objds.read.columns import Buffers, Plan
from objds.read.remote import RemoteRows
from objds.read.shards import ShardSet
from objds.read.stats import WAITED, Stats
from objds.threads import DaemonPool

_SCAN_AFTER_BYTES = 256 * 1024
_PIECE_BYTES = 4 * 2**20
_MOST_AHEAD_BYTES = BLOCK_MEMORY // 2


class IndexedRows:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self._remote = RemoteRows(shards, stats)
        self._pool = DaemonPool(_MOST_AHEAD_BYTES // _PIECE_BYTES, "scan")
        self._scanning = threading.Lock()
        self._pieces: deque[tuple[int, Future[None]]] = deque()
        self._next_row = self._asked_up_to = self._scanned_rows = self._scanned_bytes = 0

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        if not self._scanning.acquire(blocking=False):
            return self._remote.read(plan, rows)
        try:
            first, stop = int(rows[0]), int(rows[-1]) + 1
            in_order = stop - first == len(rows) and bool((rows[1:] > rows[:-1]).all())
            if in_order and first == self._next_row:
                self._read_ahead(plan, stop)
            else:
                self.close()
            columns = self._remote.read(plan, rows)
            if in_order:
                self._scanned_rows += len(rows)
                self._scanned_bytes += sum((c.data if isinstance(c, Ragged) else c).nbytes for c in columns)
            self._next_row = stop
            return columns
        finally:
            self._scanning.release()

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        return self._remote.read(plan, rows)

    def close(self) -> None:
        while self._pieces:
            self._pieces.pop()[1].cancel()
        self._asked_up_to = self._scanned_rows = self._scanned_bytes = 0

    def _read_ahead(self, plan: Plan, stop: int) -> None:
        """Ask for what follows row `stop`, in proportion to the scan so far, and wait for what precedes it."""
        if self._scanned_bytes < _SCAN_AFTER_BYTES:
            return
        row_bytes = self._scanned_bytes / self._scanned_rows
        ahead = min(8 * self._scanned_bytes, _MOST_AHEAD_BYTES)
        piece = max(1, int(min(_PIECE_BYTES, ahead) / row_bytes))
        start = max(self._asked_up_to, stop)
        while start < self._shards.rows and start + piece <= stop + ahead / row_bytes:
            self._asked_up_to = min(start + piece, self._shards.rows)
            self._pieces.append((start, self._pool.submit(self._warm, plan, start, self._asked_up_to)))
            start = self._asked_up_to
        began = time.monotonic()
        while self._pieces and self._pieces[0][0] < stop:
            try:
                self._pieces.popleft()[1].result()
            except UnavailableError:
                self.close()
                raise
            except ObjdsError:
                pass  # It may concern later rows. The read that needs those bytes meets the error itself.
        self._stats.add(WAITED, time.monotonic() - began)

    def _warm(self, plan: Plan, start: int, stop: int) -> None:
        self._remote.blocks.caller.ahead = True
        rows = np.arange(start, stop)
        plan.gather(self._remote, self._shards.locate(rows), rows)
