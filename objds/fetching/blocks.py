"""Gathers rows by ranged reads of checked blocks, and keeps those in bounded memory."""

import copy
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from objds.errors import IntegrityError, NotFoundError
from objds.fetching.columns import Buffers, Entries, Plan, Spans
from objds.fetching.crops import CropPlan, Cut, StoredRow, cut_by_spans
from objds.fetching.shards import ShardSet
from objds.fetching.stats import BYTES, HITS, MISSES, RANGED, REQUESTS, WAITED, Stats
from objds.format.arrays import Column
from objds.format.digest import missing
from objds.format.layout import Table
from objds.format.links.chunks import NEAR_BYTES, NEAR_BYTES_IN_BULK, Box, ChunkReader, boxes_of, crop_of
from objds.format.refetch import checked_replies
from objds.format.table import BlockTable, small_arrays_bytes
from objds.locks import reading_lock
from objds.store import Bytes, MissingObject, Range, Store
from objds.store.buffers import transient_buffer

_BLOCK_MEMORY = 64 * 2**20
_TABLE_MEMORY = 64 * 2**20
_BOOKKEEPING_BYTES = 512
_NEAR_BYTES = 16 * 1024
_REQUEST_BYTES = 4 * 2**20
_ROUND_BYTES = 32 * 2**20
_FEW_ROWS = 8
_LONG_BYTES, _LONG_BLOCKS, _LONG_BLOCKS_OF_A_PART = 2**19, 8, 3

Block = tuple[int, int, int, int]
"""Shard, array, the number of a block in it, and how many blocks are taken as one."""
_Placed = tuple[int, int, int, Block]  # shard, offset, stored size


class _Recent:
    """A least-recently-used cache with a limit in bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = reading_lock(crowded=True)

    def get(self, key: Hashable) -> Any:
        with self._lock:
            item = self._items.get(key)
            if item:
                self._items.move_to_end(key)
        return item and item[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if key not in self._items:
                self._items[key] = value, size + _BOOKKEEPING_BYTES
                self._used += size + _BOOKKEEPING_BYTES
            while self._used > self._limit:
                self._used -= self._items.popitem(last=False)[1][1]


class _Caller(threading.local):
    """The state of one thread's read."""

    requests = 0
    is_filling = False
    """Whether the read fills a copy. No batch waits for it then, and its blocks are seldom worth keeping here."""
    waited = 0.0
    """The seconds of the timeout that were spent before this read."""


class Blocks:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self._tables, self._blocks = _Recent(_TABLE_MEMORY), _Recent(_BLOCK_MEMORY)
        self.caller = _Caller()

    def read(self, plan: Plan, rows: np.ndarray, waited: float = 0.0) -> list[Column]:
        """`waited` is how much of the timeout the caller has spent on these rows."""
        self.caller.requests, self.caller.waited = 0, waited
        columns = plan.gather(self, self._shards.locate(rows), rows)
        self._stats.add(MISSES if self.caller.requests else HITS, len(rows))
        return columns

    @contextmanager
    def filling(self) -> Iterator[None]:
        self.caller.is_filling, self.caller.waited = True, 0.0
        try:
            yield
        finally:
            self.caller.is_filling = False

    def entries(
        self, wanted: Sequence[Entries], shards: np.ndarray, rows: np.ndarray, out: Buffers
    ) -> list[np.ndarray]:
        local = rows - self._shards.starts[shards]
        spans = [
            Spans(array, (local + after) * width, (local + after + count) * width)
            for array, width, after, count in wanted
        ]
        return self.spans(spans, shards)

    def spans(self, wanted: Sequence[Spans], shards: np.ndarray) -> list[np.ndarray]:
        return self.stretches(
            [(array, list(_runs(shards, starts, stops))) for array, starts, stops in wanted]
        )

    def stretches(self, wanted: Sequence[tuple[int, Sequence[tuple[int, int, int]]]]) -> list[np.ndarray]:
        """For each array, the bytes of some (shard, start, stop), end to end."""
        tables = self.tables({run[0] for _, some in wanted for run in some})
        copies: defaultdict[Block, list[tuple[int, int, int, int]]] = defaultdict(list)
        results = []
        boxes: list[Box] = []
        places, is_filling = self._places(tables), self.caller.is_filling
        for number, some in wanted:
            size = sum(stop - start for _, start, stop in some)
            results.append(transient_buffer(size) if is_filling else np.empty(size, np.uint8))
            target, filled = len(results) - 1, 0
            for shard, start, stop in some:
                array = places[shard][number]
                if not isinstance(table := tables[shard], BlockTable):
                    boxes += boxes_of(table, array, start, results[-1][filled : filled + stop - start])
                    filled += stop - start
                    continue
                block_size, count = table.blocks[array].block_size, 1
                # A long stretch takes little work for each block, and isn't kept: it would push out all else.
                fewest = _LONG_BLOCKS_OF_A_PART * block_size
                if not is_filling or table.sizes[array] <= table.small_bytes:
                    fewest = max(_LONG_BYTES, _LONG_BLOCKS * block_size)
                long = stop - start >= fewest
                while start < stop:
                    block, within = divmod(start, block_size)
                    if long and not self._shards.entries[shard].compressed:
                        count = -(-min(within + stop - start, _REQUEST_BYTES) // block_size)
                    size = min(stop - start, count * block_size - within)
                    copies[shard, array, block, count].append((target, filled, within, size))
                    start += size
                    filled += size
        for key, values in self._values(copies, tables):
            flat = np.frombuffer(values, np.uint8)
            for target, filled, within, size in copies[key]:
                if is_filling and size == len(results[target]):  # It is only written out, so needs no copy.
                    results[target] = flat[within : within + size]
                else:
                    results[target].data[filled : filled + size] = flat.data[within : within + size]
        if boxes:
            self._fill(boxes)
        return results

    def crops(
        self,
        plan: CropPlan,
        shards: np.ndarray,
        rows: np.ndarray,
        corners: list[list[int]],
        out: list[np.ndarray],
    ) -> None:
        """Fetches only the blocks, or the linked chunks, that each box touches."""
        tables, local = self.tables(set(shards.tolist())), (rows - self._shards.starts[shards]).tolist()
        boxes, places = [], self._places(tables)
        for (array, width, *_), (_, shape), crops in zip(plan.entries, plan.forms, out, strict=True):
            cuts = []
            for at, (number, row) in enumerate(zip(shards.tolist(), local, strict=True)):
                if not isinstance(table := tables[number], BlockTable) and (
                    box := crop_of(table, places[number][array], row, corners[at], crops[at : at + 1])
                ):
                    boxes.append(box)
                else:
                    stored = StoredRow(array, number, row * width, shape[1:])
                    cuts.append(Cut(stored, plan.box_at(corners[at]), crops[at]))
            self.cut(cuts)
        self._fill(boxes)

    def cut(self, cuts: Sequence[Cut]) -> None:
        cut_by_spans(self, cuts)

    def array_sizes(self, array: int, shards: np.ndarray) -> np.ndarray:
        numbers, places = np.unique(shards, return_inverse=True)
        tables = self.tables(numbers.tolist())
        sizes = [tables[number].sizes[own[array]] for number, own in self._places(tables).items()]
        return np.array(sizes, np.int64).take(places)

    def tables(self, numbers: Iterable[int]) -> dict[int, Table]:
        tables = {number: self._tables.get(number) for number in numbers}
        if absent := [number for number, table in tables.items() if table is None]:

            def fetch(some: Sequence[int]) -> Sequence[Bytes]:
                return self._fetch([self._tail_of(number) for number in some])

            tables.update(zip(absent, checked_replies(absent, fetch, self._from_tail), strict=True))
        return tables

    def _tail_of(self, number: int) -> Range:
        """The byte range of a shard's block table, and of the small arrays that the writer puts just before it."""
        shard = self._shards.entries[number]
        start = max(0, shard.table_offset - small_arrays_bytes(shard, self._shards.run_of(number).arrays))
        return Range(shard.key, start, shard.size - start)

    def _from_tail(self, number: int, tail: Bytes) -> Table:
        """Parse the block table from a shard's tail, and keep the blocks that came with it."""
        shard = self._shards.entries[number]
        table, start = self._parsed(number, bytes(tail[-shard.table_size :])), shard.size - len(tail)
        if isinstance(table, BlockTable):
            for array, blocks in enumerate(table.blocks):
                is_among = blocks.size <= table.small_bytes and blocks.offset >= start
                for index, (at, size, _) in enumerate(blocks.records.tolist() if is_among else ()):
                    with suppress(IntegrityError):  # The read that needs this block raises the error.
                        values = table.decode(array, index, bytes(tail[at - start : at - start + size]))
                        self._blocks.put((number, array, index, 1), values, len(values))
        return table

    def table_from(self, number: int, read: Callable[[], bytes]) -> Table:
        """A shard's block table, from bytes that need no request."""
        table: Table = self._tables.get(number) or self._parsed(number, read())
        return table

    def _parsed(self, number: int, raw: bytes) -> Table:
        table = self._shards.layout(number).table(raw)
        self._tables.put(number, table, table.memory)
        return table

    def _places(self, numbers: Iterable[int]) -> dict[int, dict[int, int]]:
        return {number: self._shards.run_of(number).places for number in numbers}

    def _fill(self, boxes: list[Box]) -> None:
        shards = self._shards
        near, kept = (NEAR_BYTES_IN_BULK, None) if self.caller.is_filling else (NEAR_BYTES, self._blocks)
        ChunkReader(shards.store, shards.sources, self._get_ranges, near, kept).fill(boxes)

    def _values(self, wanted: Iterable[Block], tables: dict[int, Any]) -> Iterator[tuple[Block, Bytes]]:
        """The values of each block, in any order."""
        absent = []
        for block in wanted:
            values = self._blocks.get(block) if block[3] == 1 else None
            if values is None:
                number, array, index, count = block
                records, last = tables[number].blocks[array].records, index + count - 1
                offset = records.item(index, 0)
                absent.append((number, offset, records.item(last, 0) + records.item(last, 1) - offset, block))
            else:
                yield block, values

        def fetch(requests: Sequence[list[_Placed]]) -> Sequence[Bytes]:
            entries = self._shards.entries
            return self._fetch([Range(entries[r[0][0]].key, r[0][1], _length(r)) for r in requests])

        def decode(request: list[_Placed], body: Bytes) -> list[tuple[Block, Bytes]]:
            start, decoded = request[0][1], []
            for number, at, size, block in request:
                _, array, index, count = block
                stored = body[at - start : at - start + size]
                # A lone block is cached, and a view would keep the whole reply alive.
                values = tables[number].decode(array, index, bytes(stored) if count == 1 else stored, count)
                decoded.append((block, values))
            return decoded

        for requests in _in_rounds(sorted(absent)):
            for decoded in checked_replies(requests, fetch, decode):
                for block, values in decoded:
                    if block[3] == 1:
                        self._blocks.put(block, values, len(values))
                    yield block, values

    def _fetch(self, ranges: Sequence[Range]) -> Sequence[Bytes]:
        store = self._shards.store
        try:
            return self._get_ranges(store, ranges)
        except NotFoundError as error:
            url = error.url if isinstance(error, MissingObject) else store.url(ranges[0].key)
            raise missing(url) from error

    def _get_ranges(self, store: Store, ranges: Sequence[Range]) -> Sequence[Bytes]:
        began = time.monotonic()
        if self.caller.waited:
            store = copy.copy(store)
            store.timeout = max(store.timeout - self.caller.waited, store.timeout / 2)
        bodies = (store.get_large_ranges if self.caller.is_filling else store.get_ranges)(ranges)
        self.caller.requests += len(ranges)
        self._stats.add(REQUESTS, len(ranges))
        self._stats.add(BYTES, size := sum(map(len, bodies)))
        if not self.caller.is_filling:
            self._stats.add(RANGED, size)
            self._stats.add(WAITED, time.monotonic() - began)
        return bodies


def _runs(shards: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The (shard, start, stop) of each byte range, with adjacent ranges joined."""
    if len(shards) > _FEW_ROWS:
        breaks = (shards[1:] != shards[:-1]) | (starts[1:] != stops[:-1])
        first, last = np.append(True, breaks), np.append(breaks, True)
        shards, starts, stops = shards[first], starts[first], stops[last]
    return zip(shards.tolist(), starts.tolist(), stops.tolist(), strict=True)


def _length(request: list[_Placed]) -> int:
    return request[-1][1] + request[-1][2] - request[0][1]


def _in_rounds(placed: list[_Placed]) -> Iterator[list[list[_Placed]]]:
    """Merges blocks that lie near each other into requests, and those into rounds of bounded size."""
    requests: list[list[_Placed]] = []
    shard, start, end, total = -1, 0, 0, 0
    for item in placed:
        number, offset, size, block = item
        near = number == shard and 0 <= offset - end <= _NEAR_BYTES and offset - start < _REQUEST_BYTES
        # A long range gets a request of its own, so its reply needs no copy.
        if near and block[3] == requests[-1][-1][3][3] == 1:
            requests[-1].append(item)
            total += offset - end
        else:
            if total >= _ROUND_BYTES:
                yield requests
                requests, total = [], 0
            requests.append([item])
            shard, start = number, offset
        end = offset + size
        total += size
    if requests:
        yield requests
