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

import numpy as np

from objds.cache.mapping import Mapping, map_budget
from objds.fetching.columns import Buffers, Entries, Spans
from objds.fetching.crops import CropPlan, StoredRow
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
        """Each thread holds its own from `holds` to the end of its gather, so none waits for another."""
        try:
            lock: threading.RLock = self._own.lock
        except AttributeError:
            lock = reading_lock()
            with self._joining:
                self._locks.add(lock)
            self._own.lock = lock
        return lock

    def wait(self) -> None:
        """For the gathers under way."""
        with self._joining:
            locks = list(self._locks)
        for lock in locks:
            with lock:
                pass


_gathering: PerProcess[Gathering] = PerProcess()


class MappedShards:
    def __init__(self, shards: ShardSet) -> None:
        self._changing = reading_lock()
        self.gathering = _gathering.get(Gathering)
        self.present = np.zeros(len(shards.entries), bool)
        self.paging = Paging()
        self._shards = shards
        self._maps: dict[int, Mapping] = {}
        # Where each array would start if it began with the dataset's first row.
        self._origins = [np.zeros(len(shards.entries), np.int64) for _ in shards.arrays]
        self._sizes = [np.zeros(len(shards.entries), np.int64) for _ in shards.arrays]
        self.last_used = next(_ticks)
        with no_fork:
            _readers.add(self)

    def holds(self, shards: np.ndarray) -> bool:
        return len(self._maps) == len(self.present) or bool(self.present[shards].all())

    def add(self, number: int, mapping: Mapping, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        with self._changing:
            self.drop(number)
            self.last_used = next(_ticks)
            self._make_room()
            first_row = int(self._shards.starts[number])
            for index, place in self._shards.run_of(number).places.items():
                array = self._shards.arrays[index]
                before = 0 if array.role == "values" else first_row * array.entry_bytes
                self._origins[index][number] = mapping.address - _BASE + offsets[place] - before
                self._sizes[index][number] = sizes[place]
            self._maps[number] = mapping
            self.present[number] = True

    def drop(self, number: int) -> None:
        with self._changing:
            self.present[number] = False
            if mapping := self._maps.pop(number, None):
                self.gathering.wait()
                mapping.close()

    def drop_where(self, unwanted: Callable[[Mapping], bool]) -> None:
        for number, mapping in self._maps.copy().items():
            if unwanted(mapping):
                self.drop(number)

    def drop_files(self, names: set[str]) -> None:
        self.drop_where(lambda mapping: mapping.name in names)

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

    def cut(self, row: StoredRow, box: tuple[slice, ...], out: np.ndarray) -> None:
        at = int(self._origins[row.array][row.shard]) + row.start
        out[...] = np.ndarray(
            row.shape, out.dtype, _all_bytes()[at : at + math.prod(row.shape) * out.itemsize]
        )[box]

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
        """Gives how many maps it closed. None if the reader is busy, since waiting for its lock could deadlock."""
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
