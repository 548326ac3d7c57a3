"""Index mode: ranged reads only, and reading ahead once the reads turn out to be a scan."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from objds.errors import ObjdsError, UnavailableError
from objds.format.arrays import Column, Ragged
from objds.read.columns import Buffers, Plan, copy_of, merge
from objds.read.remote import RemoteRows
from objds.read.shards import ShardSet
from objds.read.stats import HITS, WAITED, Stats
from objds.threads import DaemonPool

_SCAN_AFTER_BYTES = 128 * 1024
_PIECE_BYTES = 4 * 2**20
_MOST_PIECES = 16
_AHEAD_PER_BYTE_SCANNED = 128
_TABLES_AHEAD = 8


class _Piece(NamedTuple):
    rows: range
    columns: Future[list[Column]]


class IndexedRows:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self._remote = RemoteRows(shards, stats)
        self._pool = DaemonPool(_MOST_PIECES + 1, "scan")
        self._scanning = threading.Lock()
        self._pieces: deque[_Piece] = deque()
        self._plan: Plan | None = None
        self._next_row = self._scanned_rows = self._scanned_bytes = self._tables_up_to = 0

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        if not self._scanning.acquire(blocking=False):
            return self._remote.read(plan, rows)
        try:
            first, stop = int(rows[0]), int(rows[-1]) + 1
            in_order = stop - first == len(rows) and bool((rows[1:] > rows[:-1]).all())
            columns = None
            if not (in_order and first == self._next_row and plan is self._plan):
                self.close()
            elif self._scanned_bytes >= _SCAN_AFTER_BYTES:
                self._read_ahead(plan, range(first, stop))
                columns = self._from_pieces(range(first, stop))
            if columns is None:
                columns = self._remote.read(plan, rows)
            if in_order:
                self._scanned_rows += len(rows)
                self._scanned_bytes += sum((c.data if isinstance(c, Ragged) else c).nbytes for c in columns)
            self._plan, self._next_row = plan, stop
            return columns
        finally:
            self._scanning.release()

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        return self._remote.read(plan, rows)

    def close(self) -> None:
        while self._pieces:
            self._pieces.pop().columns.cancel()
        self._scanned_rows = self._scanned_bytes = self._tables_up_to = 0

    def _read_ahead(self, plan: Plan, wanted: range) -> None:
        """Ask for these rows and those that follow, in proportion to the scan so far."""
        while self._pieces and self._pieces[0].rows.stop <= wanted.start:
            self._pieces.popleft()
        row_bytes = self._scanned_bytes / self._scanned_rows
        # Pieces of whole reads, so that a read lies in one of them.
        rows_each = len(wanted) * max(1, int(_PIECE_BYTES / row_bytes / len(wanted)))
        ahead = min(_AHEAD_PER_BYTE_SCANNED * self._scanned_bytes, _MOST_PIECES * _PIECE_BYTES)
        end = min(self._shards.rows, max(wanted.stop, wanted.start + int(ahead / row_bytes)))
        start = self._pieces[-1].rows.stop if self._pieces else wanted.start
        while start < end:
            rows = range(start, min(start + rows_each, self._shards.rows))
            self._pieces.append(_Piece(rows, self._pool.submit(self._fetch, plan, rows)))
            start = rows.stop
            following = int(self._shards.ends.searchsorted(start)) + 1
            if following + _TABLES_AHEAD // 2 > self._tables_up_to:  # Spares later pieces a round trip.
                self._tables_up_to = following + _TABLES_AHEAD
                numbers = range(len(self._shards.entries))[following : self._tables_up_to]
                self._pool.submit(self._fetch_tables, numbers)

    def _from_pieces(self, wanted: range) -> list[Column] | None:
        began, parts = time.monotonic(), []
        for rows, future in list(self._pieces):
            start, stop = max(wanted.start, rows.start), min(wanted.stop, rows.stop)
            if start >= stop:
                break
            try:
                columns = future.result()  # It ends by itself, within the timeout of its last progress.
            except UnavailableError:
                self.close()
                raise
            except ObjdsError:
                return None  # It may concern other rows. A read that needs those bytes meets it itself.
            if (start, stop) != (rows.start, rows.stop):  # Or one kept row would hold on to all the others.
                columns = [copy_of(column, start - rows.start, stop - rows.start) for column in columns]
            parts.append((np.arange(start, stop), columns))
        self._stats.add(WAITED, time.monotonic() - began)
        self._stats.add(HITS, len(wanted))
        return parts[0][1] if len(parts) == 1 else merge(parts)

    def _fetch(self, plan: Plan, wanted: range) -> list[Column]:
        self._remote.blocks.caller.ahead = True
        rows = np.arange(wanted.start, wanted.stop)
        return plan.gather(self._remote, self._shards.locate(rows), rows)

    def _fetch_tables(self, numbers: range) -> None:
        self._remote.blocks.caller.ahead = True
        with suppress(ObjdsError):  # The piece that needs a table reports what is wrong with it.
            self._remote.blocks.tables(numbers)
