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
from objds.read.backends.ranged import RemoteRows
from objds.read.backends.whole import WholeShards
from objds.read.columns import Buffers, Plan, joined, part_of
from objds.read.shards import ShardSet
from objds.read.stats import HITS, WAITED, Stats
from objds.threads import DaemonPool

_SCAN_AFTER_BYTES = 128 * 1024
_PIECE_BYTES = 4 * 2**20
_MOST_AHEAD_BYTES = 128 * 2**20
_AHEAD_PER_BYTE_SCANNED = 128
_THREADS = 16
_TABLES_AHEAD = 8
_MOST_LOADERS = 16


class _Piece(NamedTuple):
    rows: range
    columns: Future[list[Column]]
    memory: np.ndarray | None = None
    """What holds the columns, if it is borrowed."""


class IndexedRows:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self._remote, self._whole = RemoteRows(shards, stats), WholeShards(shards, stats)
        self._pool = DaemonPool(_THREADS, "scan")
        self._scanning = threading.Lock()
        self._pieces: deque[_Piece] = deque()
        self._plan: Plan | None = None
        self._end = shards.rows
        self._foreseen_stops: deque[int] = deque(maxlen=_MOST_LOADERS)
        self._closed = False
        self._next_row = self._scanned_rows = self._scanned_bytes = self._tables_up_to = 0

    def foresee(self, plan: Plan, rows: np.ndarray, end: int) -> None:
        """These rows of fixed size come next. If they are a scan, read ahead at once, but not past `end`."""
        if _in_order(rows) and self._scanning.acquire(blocking=False):
            try:
                first = int(rows[0])
                goes_on = first in self._foreseen_stops
                self._foreseen_stops.append(first + len(rows))
                if first != self._next_row or plan is not self._plan:
                    if goes_on:  # Other reads came between its batches, and would discard what is read ahead.
                        return
                    self._end_scan()
                    self._plan, self._next_row, self._scanned_rows = plan, first, len(rows)
                    self._scanned_bytes = len(rows) * plan.row_bytes
                self._end = end
            finally:
                self._scanning.release()

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        if not self._scanning.acquire(blocking=False):
            return self._remote.read(plan, rows)
        try:
            first, stop = int(rows[0]), int(rows[-1]) + 1
            in_order = _in_order(rows)
            columns = None
            if not (in_order and first == self._next_row and plan is self._plan):
                self._end_scan()
            elif self._scanned_bytes >= _SCAN_AFTER_BYTES and stop <= self._end:
                self._read_ahead(plan, range(first, stop))
                columns = self._from_pieces(range(first, stop))
            if columns is None:
                columns = self._remote.read(plan, rows)
            if in_order:
                self._scanned_rows += len(rows)
                self._scanned_bytes += sum((c.data if isinstance(c, Ragged) else c).nbytes for c in columns)
            self._plan, self._next_row = plan, stop
            if stop >= self._end or self._closed:
                self._end_scan()
            return columns
        finally:
            self._scanning.release()

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        return self._remote.read(plan, rows)

    def close(self) -> None:
        """A read under way keeps its pieces, and ends the scan itself."""
        self._closed = True
        if self._scanning.acquire(blocking=False):
            try:
                self._end_scan()
            finally:
                self._scanning.release()

    def _end_scan(self) -> None:
        while self._pieces:
            self._pieces.pop().columns.cancel()
        self._whole.end_scan()
        self._end = self._shards.rows
        self._scanned_rows = self._scanned_bytes = self._tables_up_to = 0

    def _read_ahead(self, plan: Plan, wanted: range) -> None:
        """Ask for these rows and those that follow, in proportion to the scan so far."""
        while self._pieces and self._pieces[0].rows.stop <= wanted.start:
            _, future, memory = self._pieces.popleft()
            if memory is not None and future.done():
                self._whole.give_back(memory)
        row_bytes = self._scanned_bytes / self._scanned_rows
        ahead = min(_AHEAD_PER_BYTE_SCANNED * self._scanned_bytes, _MOST_AHEAD_BYTES)
        passed = self._pieces[0].rows.start if self._pieces else wanted.start
        end = min(self._end, max(wanted.stop, passed + int(ahead / row_bytes)))
        start = self._pieces[-1].rows.stop if self._pieces else wanted.start
        while start < end:
            # Pieces of whole reads, so that a read lies in one of them.
            length = len(wanted) * max(1, int(_PIECE_BYTES / row_bytes / len(wanted)))
            self._pieces.append(self._ask_for(plan, start, length))
            start = self._pieces[-1].rows.stop

    def _ask_for(self, plan: Plan, start: int, length: int) -> _Piece:
        shards = self._shards
        number = int(shards.locate(np.array(start)))
        shard_end, stop = int(shards.ends[number]), min(start + length, self._end)
        if start == shards.starts[number] and shard_end <= self._end and self._whole.suit(plan, number):
            memory = self._whole.borrow(number)
            return _Piece(
                range(start, shard_end), self._pool.submit(self._whole.fetch, plan, number, memory), memory
            )
        if shard_end < shards.rows and self._whole.suit(plan, number + 1):
            stop = min(stop, shard_end)
        elif (following := int(shards.ends.searchsorted(stop)) + 1) + _TABLES_AHEAD // 2 > self._tables_up_to:
            self._tables_up_to = following + _TABLES_AHEAD  # Spares later pieces a round trip.
            self._pool.submit(self._fetch_tables, range(len(shards.entries))[following : self._tables_up_to])
        return _Piece(range(start, stop), self._pool.submit(self._fetch, plan, range(start, stop)))

    def _from_pieces(self, wanted: range) -> list[Column] | None:
        began, parts = time.monotonic(), []
        for rows, future, _ in list(self._pieces):
            start, stop = max(wanted.start, rows.start), min(wanted.stop, rows.stop)
            if start >= stop:
                break
            try:
                columns = future.result()  # It ends by itself, within the timeout of its last progress.
            except UnavailableError:
                self._end_scan()
                raise
            except ObjdsError:
                return None  # It may concern other rows. A read that needs those bytes meets it itself.
            parts.append([part_of(column, start - rows.start, stop - rows.start) for column in columns])
        self._stats.add(WAITED, time.monotonic() - began)
        self._stats.add(HITS, len(wanted))
        # A copy: a piece's memory may be used again, and one kept row would hold on to all the others.
        return list(map(joined, zip(*parts, strict=True)))

    def _fetch(self, plan: Plan, wanted: range) -> list[Column]:
        self._remote.blocks.caller.ahead = True
        rows = np.arange(wanted.start, wanted.stop)
        return plan.gather(self._remote, self._shards.locate(rows), rows)

    def _fetch_tables(self, numbers: range) -> None:
        self._remote.blocks.caller.ahead = True
        with suppress(ObjdsError):  # The piece that needs a table reports what is wrong with it.
            self._remote.blocks.tables(numbers)


def _in_order(rows: np.ndarray) -> bool:
    return bool(rows[-1] - rows[0] + 1 == len(rows) and (rows[1:] > rows[:-1]).all())
