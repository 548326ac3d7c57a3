"""An object in a store as a seekable file, for the libraries that read formats."""

import io
from collections import OrderedDict
from typing import Any

from objds.store import Store
from objds.store.base import Range

_BLOCK_BYTES = 2**17
_KEPT_BLOCKS = 256
_MOST_BLOCKS_AHEAD = 64
_REQUEST_BLOCKS = 16


class RangedFile(io.RawIOBase):
    """Keeps the latest 32 MiB. A read that continues an earlier one fetches further ahead each time."""

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._store, self._key, self._size = store, key, size
        self._position = 0
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()
        self._runs: OrderedDict[int, int] = OrderedDict()
        """By the block that follows a fetch, how many blocks that fetch took."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the file's start was asked for")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        first, stop = self._position, min(self._position + len(into), self._size)
        while self._position < stop:
            number, inside = divmod(self._position, _BLOCK_BYTES)
            if number not in self._blocks:
                self._fetch(number, (stop - 1) // _BLOCK_BYTES + 1)
            self._blocks.move_to_end(number)
            piece = self._blocks[number][inside : inside + stop - self._position]
            into[self._position - first :][: len(piece)] = piece
            self._position += len(piece)
        return self._position - first

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def _get(self, ranges: list[Range]) -> list[bytes]:
        return self._store.get_ranges(ranges)

    def _fetch(self, first: int, needed_until: int) -> None:
        ahead = min(2 * self._runs.pop(first, 0), _MOST_BLOCKS_AHEAD // (1 + len(self._runs) // 16))
        count = min(max(needed_until - first, ahead), _KEPT_BLOCKS // 2)
        stop = min(first + count, -(-self._size // _BLOCK_BYTES))
        stop = next((number for number in range(first, stop) if number in self._blocks), stop)
        end = min(stop * _BLOCK_BYTES, self._size)
        step = _REQUEST_BLOCKS * _BLOCK_BYTES
        ranges = [Range(self._key, at, min(step, end - at)) for at in range(first * _BLOCK_BYTES, end, step)]
        number = first
        for data in self._get(ranges):
            for at in range(0, len(data), _BLOCK_BYTES):
                # A copy, or one block in use would keep its whole request in memory.
                self._blocks[number] = memoryview(data[at : at + _BLOCK_BYTES])
                number += 1
        self._runs[stop] = stop - first
        while len(self._blocks) > _KEPT_BLOCKS:
            self._blocks.popitem(last=False)
        while len(self._runs) > _KEPT_BLOCKS:
            self._runs.popitem(last=False)
