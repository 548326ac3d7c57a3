"""Reads consecutive rows ahead of their reader, into memory."""

import mmap
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from objds.errors import ObjdsError, UnavailableError
from objds.fetching.blocks import Blocks
from objds.fetching.columns import Plan
from objds.fetching.stats import BYTES, HITS, REQUESTS, WAITED, Stats
from objds.format.arrays import Column, Ragged
from objds.format.columns import joined, part_of
from objds.format.digest import checked_stream
from objds.format.table import BlockTable
from objds.prefetch import Prefetch

_SCAN_AFTER_BYTES = 128 * 1024
_PIECE_BYTES = 4 * 2**20
_AHEAD_PER_BYTE_SCANNED = 128
_THREADS = 16
_TABLES_AHEAD = 8
_WHOLE_BYTES = range(2**20, 2**25 + 1)
_LEAST_SHARE_OF_WHOLE = 0.95


class _Piece(NamedTuple):
    rows: range
    columns: list[Column] | None
    """None if they could not be read."""
    memory: np.ndarray | None = None
    """What holds the columns, to be used again."""


class Scan:
    """Follows one reader from row to row, up to `end`. The further it has come, the further it reads ahead."""

    def __init__(self, plan: Plan, blocks: Blocks, stats: Stats, end: int) -> None:
        self.end = end
        self.rows = self.bytes = 0
        self._plan, self._shards, self._blocks, self._stats = plan, plan.shards, blocks, stats
        self._pieces: Prefetch[_Piece] | None = None
        self._piece = _Piece(range(0), None)
        self._spare: deque[np.ndarray] = deque()
        self._stopped = False
        self._ahead = 0

    @property
    def is_reading_ahead(self) -> bool:
        return self._pieces is not None

    def read(self, wanted: range, most_ahead: int) -> list[Column] | None:
        """None where the reader has to fetch the rows itself."""
        if self.bytes < _SCAN_AFTER_BYTES:
            return None
        if self._pieces is None:
            self._pieces = Prefetch(self._tasks(wanted), _THREADS, 0, "scan")
        ahead = min(_AHEAD_PER_BYTE_SCANNED * self.bytes, most_ahead)
        if ahead != self._ahead or wanted.stop > self._piece.rows.stop:
            self._ahead, self._pieces.depth = ahead, max(ahead // self._piece_bytes(wanted) - 1, 0)
            self._pieces.ask(self._pieces.depth)
        began, start, parts, passed = time.monotonic(), wanted.start, [], []
        while start < wanted.stop:
            while start >= self._piece.rows.stop:
                passed.append(self._piece.memory)
                self._piece = next(self._pieces)
            rows, columns, _ = self._piece
            if columns is None:
                return None
            stop = min(wanted.stop, rows.stop)
            parts.append([part_of(column, start - rows.start, stop - rows.start) for column in columns])
            start = stop
        self._stats.add(WAITED, time.monotonic() - began)
        self._stats.add(HITS, len(wanted))
        # A copy: a piece's memory is used again, and one kept row would hold on to all the others.
        columns = list(map(joined, zip(*parts, strict=True)))
        self._spare.extend(memory for memory in passed if memory is not None)
        return columns

    def count(self, rows: int, columns: list[Column]) -> None:
        self.rows += rows
        self.bytes += sum((one.data if isinstance(one, Ragged) else one).nbytes for one in columns)

    def stop(self) -> None:
        self._stopped = True
        if self._pieces is not None:
            self._pieces.stop()
            self._pieces = None

    def _tasks(self, first: range) -> Iterator[Callable[[], _Piece]]:
        shards, start, tables_up_to = self._shards, first.start, 0
        while start < self.end:
            number = int(shards.locate(np.array(start)))
            shard_end = int(shards.ends[number])
            if start == shards.starts[number] and shard_end <= self.end and self._is_read_whole(number):
                stop, fetch = shard_end, partial(self._whole_shard, number)
            else:
                # Pieces of whole reads, so that a read lies in one of them.
                reads = max(1, _PIECE_BYTES * self.rows // self.bytes // len(first))
                stop, tables = min(start + reads * len(first), self.end), range(0)
                if shard_end < shards.rows and self._is_read_whole(number + 1):
                    stop = min(stop, shard_end)
                elif (
                    following := int(shards.ends.searchsorted(stop)) + 1
                ) + _TABLES_AHEAD // 2 > tables_up_to:
                    tables_up_to = following + _TABLES_AHEAD  # Spares later pieces a round trip.
                    tables = range(shards.run_of(number).stop)[number:tables_up_to]
                fetch = partial(self._by_blocks, tables)
            yield partial(_fetched, fetch, range(start, stop))
            start = stop

    def _piece_bytes(self, wanted: range) -> int:
        if self._is_read_whole(number := int(self._shards.locate(np.array(wanted.stop - 1)))):
            return self._shards.entries[number].size
        return max(_PIECE_BYTES, len(wanted) * self.bytes // self.rows)

    def _is_read_whole(self, number: int) -> bool:
        """Whether the plan's columns are nearly all of this shard's bytes, as they are stored."""
        shard, plan = self._shards.entries[number], self._plan
        wanted = shard.rows * plan.row_bytes >= _LEAST_SHARE_OF_WHOLE * shard.size
        return wanted and shard.size in _WHOLE_BYTES and not (plan.varies or shard.compressed)

    def _by_blocks(self, tables: range, wanted: range) -> _Piece:
        self._blocks.caller.ahead = True
        with suppress(ObjdsError):  # The piece that needs a table reports what is wrong with it.
            self._blocks.tables(tables)
        rows = np.arange(wanted.start, wanted.stop)
        return _Piece(wanted, self._plan.gather(self._blocks, self._shards.locate(rows), rows))

    def _whole_shard(self, number: int, rows: range) -> _Piece:
        """One request, into memory that was used before: fresh pages cost more than the download that fills them."""
        shards, shard, memory = self._shards, self._shards.entries[number], np.empty(0, np.uint8)
        with suppress(IndexError):
            memory = self._spare.pop()
        memory = memory if len(memory) >= shard.size else _own_pages(shard.size)
        stored = memory.data[: shard.size]
        self._stats.add(REQUESTS, 1)
        with closing(checked_stream(shards.store, shard.key, shard.size, shard.digest, stored)) as pieces:
            for piece in pieces:
                self._stats.add(BYTES, len(piece))
                if self._stopped:
                    raise CancelledError
        _, arrays, places = shards.run_of(number)
        blocks = BlockTable(stored[shard.table_offset :], shard, arrays, shards.where(number)).blocks
        columns: list[Column] = [
            np.ndarray((shard.rows, *shape), dtype, stored, blocks[places[entries.array]].offset)
            for entries, (dtype, shape) in zip(self._plan.entries, self._plan.forms, strict=True)
        ]
        return _Piece(rows, columns, memory)


def _own_pages(size: int) -> np.ndarray:
    """Memory that goes back to the system. malloc would keep a shard or two for every thread that ever ran."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _fetched(fetch: Callable[[range], _Piece], rows: range) -> _Piece:
    try:
        return fetch(rows)
    except UnavailableError:
        raise
    except ObjdsError:  # It may concern other rows. A read that needs those bytes meets it itself.
        return _Piece(rows, None)
