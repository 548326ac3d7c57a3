"""Index mode's copies: parts of shards in this process's own memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from objds.cache.lease import Outcome
from objds.cache.partial import Record
from objds.fetching.blocks import Blocks
from objds.fetching.cells import Cells
from objds.fetching.copies import Copies, Request, Steps
from objds.fetching.parts import Part
from objds.fetching.shards import ShardSet
from objds.locks import reading_lock
from objds.store import Bytes
from objds.store.buffers import own_pages

MOST_BYTES = 2**30
"""The memory limit for the pieces that a shuffle keeps open."""
_USUAL_BYTES = 128 * 2**20


class _MemoryCopy:
    """Only the pages that are written take memory."""

    def __init__(self, size: int) -> None:
        self._pages = own_pages(size, huge=False)
        self.address, self.used = self._pages.ctypes.data, 0
        self._journal: list[Record] = []

    def records(self, skipped: int = 0) -> list[Record]:
        return self._journal[skipped:]

    def append(self, records: Sequence[Record]) -> None:
        self._journal += records

    def write(self, offset: int, values: Bytes) -> int:
        self._pages[offset : offset + len(values)] = np.frombuffer(values, np.uint8)
        return 0

    def close(self) -> None:
        """Drop the pages without unmapping them, since a transfer may still be writing."""


class MemoryCopies(Copies):
    most_ahead = 96 * 2**20

    def __init__(self, shards: ShardSet, blocks: Blocks) -> None:
        super().__init__(shards, blocks)
        self._copies: dict[int, tuple[_MemoryCopy, Cells]] = {}
        self._pins: Mapping[int, int] = {}
        self._lock, self._closed = reading_lock(crowded=True), False

    def bring(self, part: Part, urgent: bool) -> Steps[Outcome]:
        number = part.shard
        known = self.mapped.cells.get(number)
        table = known.table if known else (yield Request(number))
        with self._lock:
            if self._closed:
                return Outcome.NO_ROOM
            if not self.mapped.is_mapped[number]:
                shard, offsets = self.shards.entries[number], self.shards.layout(number).offsets(table)
                cells = Cells(table, self.shards.run_of(number), shard.rows, offsets)
                self._copies[number] = copy, _ = _MemoryCopy(shard.cached_size), cells
                self.mapped.add(number, copy, offsets, table.sizes, cells)
            copy, cells = self._copies[number]
        return (yield from self._fill(part, cells, copy, urgent))

    def open(self, number: int) -> None:
        return

    def pin(self, sizes: Mapping[int, int]) -> None:
        with self._lock:
            self._pins = sizes
            self._trim()

    def room(self, wanted: int) -> int:
        return MOST_BYTES

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop(list(self._copies))

    @contextmanager
    def _room_for(self, number: int, size: int, urgent: bool) -> Iterator[Outcome | None]:
        with self._lock:
            if number in self._copies:
                self._copies[number][0].used += size
            self._trim()
        yield None

    def _trim(self) -> None:
        """Limit unpinned memory: drop unpinned copies first, then pinned ones whose parts were mostly read."""
        spare = {one: copy.used - self._pins.get(one, 0) for one, (copy, _) in self._copies.items()}
        unpinned = [one for one in spare if one not in self._pins]
        excess = sum(spare[one] for one in unpinned) + sum(self._pins.values()) - _USUAL_BYTES
        while excess > 0 and unpinned:
            excess -= spare[unpinned[0]]
            self._drop([unpinned.pop(0)])
        stale = {one: size for one, size in spare.items() if size > 0 and one in self._pins}
        if sum(stale.values()) > max(sum(self._pins.values()), self.most_ahead):
            self._drop([max(stale, key=stale.__getitem__)])

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self.mapped.drop(number)
            del self._copies[number]
