"""Gathers rows from mapped shards, in one step however many shards a batch touches.

The address space is treated as one array, indexed by address. That is safe because every address comes from
a row number and an array's place, both checked before, and because `lock` keeps maps open during a gather.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace

import numpy as np

from objds.cache.mapping import Mapping
from objds.read.columns import Buffers, Entries, Spans
from objds.read.shards import ShardSet

MAX_MAPS = 16_384  # Linux allows a process 65,530.
_BASE = 4096  # NumPy takes no array at address 0.
_ADDRESSES = 2**48
# From here on, the array of all entries would overflow NumPy's sizes, and a loop costs nothing.
_WIDE = 2**15


class MappedShards:
    def __init__(self, shards: ShardSet) -> None:
        self.lock = threading.RLock()
        self.present = np.zeros(len(shards.entries), bool)
        self._shards = shards
        self._maps: dict[int, Mapping] = {}
        # Where each array would start if it began with the dataset's first row.
        self._origins = [np.zeros(len(shards.entries), np.int64) for _ in shards.arrays]
        self._sizes = [np.zeros(len(shards.entries), np.int64) for _ in shards.arrays]

    def holds(self, shards: np.ndarray) -> bool:
        return len(self._maps) == len(self.present) or bool(self.present[shards].all())

    def add(self, number: int, mapping: Mapping, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        with self.lock:
            self.drop(number)
            if len(self._maps) >= MAX_MAPS:
                self.drop(next(iter(self._maps)))
            first_row = int(self._shards.starts[number])
            for index, array in enumerate(self._shards.arrays):
                before = 0 if array.role == "values" else first_row * array.entry_bytes
                self._origins[index][number] = mapping.address - _BASE + offsets[index] - before
                self._sizes[index][number] = sizes[index]
            self._maps[number] = mapping
            self.present[number] = True

    def drop(self, number: int) -> None:
        with self.lock:
            self.present[number] = False
            if mapping := self._maps.pop(number, None):
                mapping.close()

    def drop_where(self, unwanted: Callable[[Mapping], bool]) -> None:
        for number, mapping in self._maps.copy().items():
            if unwanted(mapping):
                self.drop(number)

    def entries(
        self, wanted: Sequence[Entries], shards: np.ndarray, rows: np.ndarray, out: Buffers
    ) -> list[np.ndarray]:
        gathered = []
        for place, (array, width, after) in enumerate(wanted):
            addresses = (rows + after if after else rows) * width
            addresses += self._origins[array][shards]
            if width < _WIDE:
                gathered.append(_entries_at(width)(addresses))
                continue
            buffer = out[place] if out else None
            buffer = np.empty(len(rows) * width, np.uint8) if buffer is None else buffer
            target = buffer.ctypes.data
            for address in addresses.tolist():
                ctypes.memmove(target, address + _BASE, width)
                target += width
            gathered.append(buffer)
        return gathered

    def runs(self, wanted: Entries, shards: np.ndarray, rows: np.ndarray, length: int) -> np.ndarray:
        """`length` entries from each row on, copied as one wide entry. They must lie in that row's shard."""
        starts, size = rows * wanted.width, length * wanted.width
        if size >= _WIDE:
            return self.spans([Spans(wanted.array, starts, starts + size)], shards)[0]
        starts += self._origins[wanted.array][shards]
        return _entries_at(size)(starts)

    def spans(self, wanted: Sequence[Spans], shards: np.ndarray) -> list[np.ndarray]:
        memory, gathered = _all_bytes(), []
        for array, starts, stops in wanted:
            origins = self._origins[array][shards]
            bounds = zip((origins + starts).tolist(), (origins + stops).tolist(), strict=True)
            gathered.append(np.frombuffer(bytearray().join([memory[a:b] for a, b in bounds]), np.uint8))
        return gathered

    def array_sizes(self, array: int, shards: np.ndarray) -> np.ndarray:
        return self._sizes[array].take(shards)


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
@cache
def _entries_at(width: int) -> Callable[[np.ndarray], np.ndarray]:
    return _address_space(f"|V{width}").__getitem__


@cache
def _all_bytes() -> memoryview:
    return _address_space("|u1").data
