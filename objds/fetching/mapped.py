"""Gathers rows from mapped shards, in one step however many shards a batch touches.

The address space is treated as one array, indexed by address. That is safe because every address comes from
a row number and an array's place, both checked before, and because a map is closed only once the gathers that
may have found it have ended.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count, islice
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from objds.cache.mapping import map_budget
from objds.fetching.cells import Cells
from objds.fetching.columns import Buffers, Entries, Plan, Spans
from objds.fetching.crops import CropPlan, Cut
from objds.fetching.paging import SLOW_SECONDS, Paging
from objds.fetching.shards import ShardSet
from objds.locks import reading_lock
from objds.process import PerProcess, after_fork, no_fork

MAX_MAPS = map_budget()  # For all readers of the process together.
_BASE = 4096  # NumPy takes no array at address 0.
_ADDRESSES = 2**48
_WIDE = 2**15  # From here on, the array of all entries would overflow NumPy's sizes.
_NARROWEST_PART = 4096

_readers: "weakref.WeakSet[MappedShards]" = weakref.WeakSet()
_ticks = count()
after_fork(_readers.clear)


class Gathering:
    """Keeps maps open under the gathers of a process."""

    def __init__(self) -> None:
        self._locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        self._joining = reading_lock()
        self._own = threading.local()

    @property
    def lock(self) -> "threading.RLock":
        """This thread's lock, held from `lacking` to the end of its gather. Threads don't wait for each other."""
        try:
            lock: threading.RLock = self._own.lock
        except AttributeError:
            lock = reading_lock()
            with self._joining:
                self._locks.add(lock)
            self._own.lock = lock
        return lock

    def wait(self) -> None:
        """Wait for the gathers that are under way."""
        with self._joining:
            locks = list(self._locks)
        for lock in locks:
            with lock:
                pass


_gathering: PerProcess[Gathering] = PerProcess()


class MappedShards:
    """A reader's mapped shards. A map has an `address` and a `close`, and also `Cells` while its copy is partial."""

    last_drop = 0
    """The tick at which the process last lost a map."""

    def __init__(self, shards: ShardSet) -> None:
        self._changing, count = reading_lock(crowded=True), len(shards.entries)
        self.gathering = _gathering.get(Gathering)
        self.is_mapped, self.present = np.zeros(count, bool), np.zeros(count, bool)
        """Which shards have a map, and which of those maps are of whole copies."""
        self.complete = np.zeros((len(shards.arrays), count), bool)
        """For each array and shard, whether all of it is mapped."""
        self.dropped_at = np.zeros(count, np.int64)
        self.paging, self.cells = Paging(), dict[int, Cells]()
        self._shards, self._maps = shards, dict[int, Any]()
        # Where each array would start if it began with the dataset's first row, and where its cells' flags do.
        self._origins, self._sizes, self._flag_origins, self._cell_rows = (
            [np.zeros(count, np.int64) for _ in shards.arrays] for _ in range(4)
        )
        self.last_used = next(_ticks)
        with no_fork:
            _readers.add(self)

    @property
    def has_everything(self) -> bool:
        return len(self._maps) == len(self.present) and not self.cells

    def lacking(self, plan: Plan, shards: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        """Which of these rows can't be gathered; None if all can. Hold `gathering.lock` until they have been."""
        if self.has_everything or self.present[shards].all():
            return None
        # Indexing keeps the GIL for a small batch. `take` gives it up each time, and then waits behind the transfers.
        lacking: np.ndarray = ~self.is_mapped[shards]
        last = max(plan.length - 1, 0)
        for array in plan.arrays:
            if len(doubtful := (~(self.complete[array][shards] | lacking)).nonzero()[0]):
                some = shards[doubtful]
                each, origins = self._cell_rows[array][some], self._flag_origins[array][some]
                local = rows[doubtful] - self._shards.starts[some]
                for after in (*range(0, last, int(each.min())), last) if last else (0,):
                    lacking[doubtful] |= _gather_of(1)(origins + (local + after) // each).view(np.uint8) == 0
        return lacking if lacking.any() else None

    def map_of(self, number: int) -> tuple[Any, Cells | None]:
        with self._changing:
            return self._maps.get(number), self.cells.get(number)

    def add(
        self, number: int, mapping: Any, offsets: Sequence[int], sizes: Sequence[int], cells: Cells | None
    ) -> None:
        with self._changing:
            if self.present[number] and cells is not None:
                return
            self._close(number)
            self.last_used = next(_ticks)
            self._make_room()
            first_row = int(self._shards.starts[number])
            for index, place in self._shards.run_of(number).places.items():
                array = self._shards.arrays[index]
                before = 0 if array.role == "values" else first_row * array.entry_bytes
                self._origins[index][number] = mapping.address - _BASE + offsets[place] - before
                self._sizes[index][number] = sizes[place]
                if cells is not None:
                    self._flag_origins[index][number] = (
                        np.frombuffer(cells.flags[place], np.uint8).ctypes.data - _BASE
                    )
                    self._cell_rows[index][number] = cells.rows_each[place]
            if cells is not None:
                self.cells[number] = cells
            self._maps[number] = mapping
            self.complete[:, number] = cells is None
            if cells is not None:
                self.note_complete(number, cells)
            self.is_mapped[number], self.present[number] = True, cells is None

    def note_complete(self, number: int, cells: Cells) -> None:
        with self._changing:
            if self.cells.get(number) is cells:
                for index, place in self._shards.run_of(number).places.items():
                    self.complete[index, number] = cells.is_complete(place)

    def drop(self, number: int) -> None:
        with self._changing:
            if self._close(number):
                MappedShards.last_drop = self.dropped_at[number] = next(_ticks)

    def drop_where(self, unwanted: Callable[[Any], bool]) -> None:
        for number, mapping in self._maps.copy().items():
            if unwanted(mapping):
                self.drop(number)

    def _close(self, number: int) -> bool:
        self.is_mapped[number] = self.present[number] = False
        if (mapping := self._maps.pop(number, None)) is not None:
            self.gathering.wait()
            self.complete[:, number] = (
                False  # No sooner, or a gather would look for flags that a whole copy lacks.
            )
            self.cells.pop(number, None)
            mapping.close()
        return mapping is not None

    def entries(
        self, wanted: Sequence[Entries], shards: np.ndarray, rows: np.ndarray, out: Buffers
    ) -> list[np.ndarray]:
        return self._copy(wanted, self._addresses(wanted, shards, rows), out)

    def _addresses(self, wanted: Sequence[Entries], shards: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        self.last_used = next(_ticks)
        found = []
        for array, width, after, _ in wanted:
            found.append(addresses := (rows + after if after else rows) * width)
            addresses += self._origins[array][shards]
        return found

    def _copy(
        self, wanted: Sequence[Entries], addresses: Sequence[np.ndarray], out: Buffers = None
    ) -> list[np.ndarray]:
        gathered, began = [], perf_counter()
        if self.paging.is_on:
            self._fetch(wanted, addresses)
        for place, (_, width, _, length) in enumerate(wanted):
            if out and width >= _WIDE:
                gathered.append(_copy_each(width, addresses[place], out[place]))
            else:
                gathered.append(_gather_of(width * length)(addresses[place]))
        if self.paging.is_on or perf_counter() - began > SLOW_SECONDS:
            self.paging.review()
        return gathered

    def _fetch(self, wanted: Sequence[Entries], addresses: Sequence[np.ndarray]) -> None:
        """Start reading these entries from the disk."""
        for (_, width, _, length), some in zip(wanted, addresses, strict=True):
            self.paging.fetch(some + _BASE, some + (_BASE + width * length))

    def spans(self, wanted: Sequence[Spans], shards: np.ndarray) -> list[np.ndarray]:
        memory, gathered, began = _all_bytes(), [], perf_counter()
        for array, starts, stops in wanted:
            origins = self._origins[array][shards]
            if self.paging.is_on:
                self.paging.fetch(origins + starts + _BASE, origins + stops + _BASE)
            bounds = zip((origins + starts).tolist(), (origins + stops).tolist(), strict=True)
            gathered.append(np.frombuffer(bytearray().join([memory[a:b] for a, b in bounds]), np.uint8))
        if perf_counter() - began > SLOW_SECONDS:
            self.paging.review()
        return gathered

    def tail(self, shard: int, size: int) -> bytes | None:
        """The last bytes of a shard's copy, if it is mapped."""
        with self.gathering.lock:
            mapping = self._maps.get(shard)
            return None if mapping is None else bytes(mapping.tail(size))

    def stretch(self, array: int, shard: int, first: int, stop: int) -> np.ndarray:
        """The bytes of consecutive entries of one shard's array."""
        width = self._shards.arrays[array].entry_bytes
        origin = int(self._origins[array][shard] + self._shards.starts[shard] * width)
        return np.array(_all_bytes()[origin + first * width : origin + stop * width])

    def crops(
        self,
        plan: CropPlan,
        shards: np.ndarray,
        rows: np.ndarray,
        corners: list[list[int]],
        out: list[np.ndarray],
    ) -> None:
        memory = _all_bytes()
        for place, addresses in enumerate(self._addresses(plan.entries, shards, rows)):
            for crop, at, corner in zip(out[place], addresses.tolist(), corners, strict=True):
                crop[...] = plan.box_of(place, memory[at : at + plan.entries[place].width], corner)

    def cut(self, cuts: Sequence[Cut]) -> None:
        for row, box, out in cuts:
            at = int(self._origins[row.array][row.shard]) + row.start
            stored = _all_bytes()[at : at + math.prod(row.shape) * out.itemsize]
            out[...] = np.ndarray(row.shape, out.dtype, stored)[box]

    def array_sizes(self, array: int, shards: np.ndarray) -> np.ndarray:
        return self._sizes[array].take(shards)

    def _make_room(self) -> None:
        """Keep the process within its budget, at the cost of the reader that has been idle longest."""
        with no_fork:
            readers = list(_readers)
        excess = sum(reader.map_count for reader in readers) + 1 - MAX_MAPS
        if excess <= 0:
            return
        for reader in sorted(readers, key=lambda reader: reader.last_used):
            excess -= reader.drop_oldest(excess)

    @property
    def map_count(self) -> int:
        return len(self._maps)

    def drop_oldest(self, most: int) -> int:
        """Close up to `most` maps, and return how many. A busy reader closes none, since waiting could deadlock."""
        if not self._changing.acquire(blocking=False):
            return 0
        try:
            numbers = list(islice(self._maps, most))
            for number in numbers:
                self.drop(number)
            return len(numbers)
        finally:
            self._changing.release()


@cache
def _gather_of(width: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function that copies `width` bytes from each address, end to end."""
    if width < _WIDE:
        return _entries_at(width)
    # One gather of equal parts is a fifth quicker than a call for each entry. They are small, because NumPy
    # releases the GIL only for more than 500.
    part = next((size for size in range(_NARROWEST_PART, _WIDE) if not width % size), None)
    if part is None:
        return partial(_copy_each, width)
    gather, offsets = _entries_at(part), np.arange(0, width, part)
    return lambda addresses: gather((addresses[:, None] + offsets).ravel())


def _copy_each(width: int, addresses: np.ndarray, buffer: np.ndarray | None = None) -> np.ndarray:
    buffer = np.empty(len(addresses) * width, np.uint8) if buffer is None else buffer
    target = buffer.ctypes.data
    for address in addresses.tolist():
        ctypes.memmove(target, address + _BASE, width)
        target += width
    return buffer


def _address_space(typestr: str) -> np.ndarray:
    interface = {
        "data": (_BASE, True),
        "shape": (_ADDRESSES,),
        "strides": (1,),
        "typestr": typestr,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


# These two hide the array itself, because printing it, as a debugger might, would read unmapped memory.
def _entries_at(width: int) -> Callable[[np.ndarray], np.ndarray]:
    return _address_space(f"|V{width}").__getitem__


@cache
def _all_bytes() -> memoryview:
    return _address_space("|u1").data
