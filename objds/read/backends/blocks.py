"""Checked blocks of shards, fetched by ranged reads and kept in bounded memory."""

import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from objds.errors import NotFoundError
from objds.format.digest import missing
from objds.format.refetch import checked_replies
from objds.format.table import BlockTable
from objds.read.shards import ShardSet
from objds.read.stats import BYTES, REQUESTS, WAITED, Stats
from objds.store import Bytes, MissingObject, Range

_BLOCK_MEMORY = 64 * 2**20
_TABLE_MEMORY = 64 * 2**20
_BOOKKEEPING_BYTES = 512
_NEAR_BYTES = 16 * 1024
_REQUEST_BYTES = 4 * 2**20
_ROUND_BYTES = 32 * 2**20

Block = tuple[int, int, int]
"""Shard, array, and the block's number in it."""


class Stretch(NamedTuple):
    """Bytes of an uncompressed array from `start` on, which are to fill `target`."""

    shard: int
    array: int
    start: int
    target: memoryview


class _Recent:
    """What was used last, up to so many bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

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
    """What concerns one thread's read."""

    requests = 0
    ahead = False
    """Nobody is waiting for it."""
    waited = 0.0
    """How much of the timeout it has spent before."""


class Blocks:
    def __init__(self, shards: ShardSet, stats: Stats) -> None:
        self._shards, self._stats = shards, stats
        self._tables, self._blocks = _Recent(_TABLE_MEMORY), _Recent(_BLOCK_MEMORY)
        self.caller = _Caller()

    def tables(self, numbers: Iterable[int]) -> dict[int, BlockTable]:
        tables = {number: self._tables.get(number) for number in numbers}
        if absent := [number for number, table in tables.items() if table is None]:

            def fetch(some: Sequence[int]) -> list[bytes]:
                entries = (self._shards.entries[number] for number in some)
                return self._fetch([Range(one.key, one.table_offset, one.table_size) for one in entries])

            def check(number: int, raw: bytes) -> BlockTable:
                shards = self._shards
                table = BlockTable(raw, shards.entries[number], shards.arrays, shards.where(number))
                self._tables.put(number, table, len(raw))
                return table

            tables.update(zip(absent, checked_replies(absent, fetch, check), strict=True))
        return tables

    def read(self, wanted: Iterable[Block], tables: dict[int, BlockTable]) -> Iterator[tuple[Block, Bytes]]:
        """The values of each block, in any order."""
        absent = []
        for block in wanted:
            values = self._blocks.get(block)
            if values is None:
                number, array, index = block
                records = tables[number].blocks[array].records
                absent.append((number, records.item(index, 0), records.item(index, 1), block))
            else:
                yield block, values

        def fetch(requests: Sequence[list[_Placed]]) -> list[bytes]:
            entries = self._shards.entries
            return self._fetch([Range(entries[r[0][0]].key, r[0][1], _length(r)) for r in requests])

        def decode(request: list[_Placed], body: bytes) -> list[tuple[Block, Bytes]]:
            start = request[0][1]
            # Slices are copies, so that one kept block doesn't hold on to the whole reply.
            return [
                (block, tables[number].decode(block[1], block[2], body[at - start : at - start + size]))
                for number, at, size, block in request
            ]

        for requests in _in_rounds(sorted(absent)):
            for decoded in checked_replies(requests, fetch, decode):
                for block, values in decoded:
                    self._blocks.put(block, values, len(values))
                    yield block, values

    def fill(self, stretches: list[Stretch], tables: dict[int, BlockTable]) -> None:
        """Read long stretches with little work for each block, and keep none: they would push out all else."""
        pieces = [
            Stretch(shard, array, start + done, target[done : done + _REQUEST_BYTES])
            for shard, array, start, target in stretches
            for done in range(0, len(target), _REQUEST_BYTES)
        ]

        def fetch(some: Sequence[Stretch]) -> list[bytes]:
            ranges = []
            for shard, array, start, target in some:
                blocks = tables[shard].blocks[array]
                begin, stop = start - start % blocks.block_size, start + len(target)
                end = min(stop + -stop % blocks.block_size, blocks.size)
                ranges.append(Range(self._shards.entries[shard].key, blocks.offset + begin, end - begin))
            return self._fetch(ranges)

        def check(piece: Stretch, body: bytes) -> memoryview:
            first, within = divmod(piece.start, tables[piece.shard].blocks[piece.array].block_size)
            tables[piece.shard].check_plain(piece.array, first, body)
            return memoryview(body)[within : within + len(piece.target)]

        at_once = _ROUND_BYTES // _REQUEST_BYTES
        for some in (pieces[first : first + at_once] for first in range(0, len(pieces), at_once)):
            for piece, values in zip(some, checked_replies(some, fetch, check), strict=True):
                piece.target[:] = values

    def _fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        store, began = self._shards.store, time.monotonic()
        if self.caller.waited:
            store = copy.copy(store)
            store.timeout = max(store.timeout - self.caller.waited, store.timeout / 2)
        try:
            bodies = store.get_ranges(ranges)
        except NotFoundError as error:
            url = error.url if isinstance(error, MissingObject) else store.url(ranges[0].key)
            raise missing(url) from error
        self.caller.requests += len(ranges)
        self._stats.add(REQUESTS, len(ranges))
        self._stats.add(BYTES, sum(map(len, bodies)))
        if not self.caller.ahead:
            self._stats.add(WAITED, time.monotonic() - began)
        return bodies


_Placed = tuple[int, int, int, Block]  # shard, offset, stored size


def _length(request: list[_Placed]) -> int:
    return request[-1][1] + request[-1][2] - request[0][1]


def _in_rounds(placed: list[_Placed]) -> Iterator[list[list[_Placed]]]:
    """Merges blocks that lie near each other into requests, and those into rounds of bounded size."""
    requests: list[list[_Placed]] = []
    shard, start, end, total = -1, 0, 0, 0
    for item in placed:
        number, offset, size, _ = item
        if number == shard and 0 <= offset - end <= _NEAR_BYTES and offset - start < _REQUEST_BYTES:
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
