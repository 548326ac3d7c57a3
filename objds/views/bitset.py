"""Ascending rows as a bit for each row of the dataset, and a quarter more to find the n-th quickly."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

# Listed rows are quicker to look up, so bits take their place only from here on.
_MOST_LISTED = 2**20
_WORDS_A_BLOCK = 4
_ONES = np.uint64(0x0101010101010101)
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_COUNTS = _BITS.sum(axis=1).astype(np.uint8)
_NTH_BIT = np.argsort(1 - _BITS, axis=1, kind="stable").ravel()


class Bitset:
    """Stands in for an array of the rows: it has its `len`, `take`, `searchsorted`, and slices of step 1."""

    def __init__(self, bits: np.ndarray) -> None:
        """`bits` are bytes, the lowest bit first, that fill whole blocks and end with an unset one."""
        self._words = bits.view("<u8")
        counts = _COUNTS[bits].reshape(-1, _WORDS_A_BLOCK, 8).sum(axis=2, dtype=np.uint8)
        self._in_block = (counts.cumsum(axis=1, dtype=np.uint8) - counts).ravel()
        totals = counts.sum(axis=1, dtype=np.int64)
        self._before = (totals.cumsum() - totals).astype(np.min_scalar_type(int(totals.sum())))
        self._range = range(int(totals.sum()))

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, key: slice) -> "Bitset":
        other: Bitset = copy.copy(self)
        other._range = self._range[key]
        return other

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.between(0, len(self))

    def between(self, start: int, stop: int) -> np.ndarray:
        """The rows at the indices from `start` to `stop`, as an array."""
        if start >= stop:
            return np.empty(0, np.int64)
        first, last = self.take(np.array([start, stop - 1])).tolist()
        bits = np.unpackbits(self._words.view(np.uint8)[first // 8 : last // 8 + 1], bitorder="little")
        rows: np.ndarray = np.flatnonzero(bits[first % 8 : last - first // 8 * 8 + 1]) + first
        return rows

    def take(self, indices: np.ndarray) -> np.ndarray:
        wanted = (indices + self._range.start).astype(self._before.dtype)
        block = self._before.searchsorted(wanted, "right") - 1
        left, word = (wanted - self._before.take(block)).astype(np.uint8), block * _WORDS_A_BLOCK
        word += 2 * (self._in_block.take(word + 2) <= left)
        word += self._in_block.take(word + 1) <= left
        rest = (left - self._in_block.take(word)).astype(np.uint64)
        # Each byte of `running` counts the bits up to its own. Those that `rest` reaches come before the one.
        words, high = self._words.take(word), _ONES << np.uint64(7)
        running = _COUNTS.take(words.view(np.uint8)).view("<u8") * _ONES
        shift = (
            (((rest * _ONES | high) - running & high) >> np.uint64(7)) * _ONES >> np.uint64(56)
        ) << np.uint64(3)
        rest -= running << np.uint64(8) >> shift & np.uint64(255)
        byte = words >> shift & np.uint64(255)
        rows: np.ndarray = (
            word * 64 + shift.view(np.int64) + _NTH_BIT.take((byte << np.uint64(3) | rest).view(np.int64))
        )
        return rows

    def searchsorted(self, rows: np.ndarray) -> np.ndarray:
        """How many of the set's rows come before each of `rows`."""
        word, bit = np.divmod(np.clip(rows, 0, 64 * len(self._words) - 1), 64)
        below = self._words.take(word) & (np.uint64(1) << bit.astype(np.uint64)) - np.uint64(1)
        counts = _COUNTS.take(below.view(np.uint8)).reshape(-1, 8).sum(axis=1, dtype=np.int64)
        counts += self._before.take(word // _WORDS_A_BLOCK).astype(np.int64) + self._in_block.take(word)
        places: np.ndarray = np.clip(counts - self._range.start, 0, len(self))
        return places


def ascending_rows(chunks: Iterable[np.ndarray], total: int) -> np.ndarray | Bitset:
    """Ascending rows as an array or a bitset, whichever is smaller. `total` is the dataset's number of rows."""
    listed, count, bits = [np.empty(0, np.int64)], 0, None
    for chunk in chunks:
        listed.append(chunk)
        count += len(chunk)
        if count > max(_MOST_LISTED, total // 64):
            if bits is None:
                bits = np.zeros((total // (64 * _WORDS_A_BLOCK) + 1) * 8 * _WORDS_A_BLOCK, np.uint8)
            while listed:
                _set(bits, listed.pop())
    return np.concatenate(listed) if bits is None else Bitset(bits)


def _set(bits: np.ndarray, rows: np.ndarray) -> None:
    if len(rows):
        places = rows >> 3
        firsts = np.flatnonzero(np.append(True, places[1:] != places[:-1]))
        bits[places[firsts]] |= np.bitwise_or.reduceat(
            np.uint8(1) << (rows.astype(np.uint8) & np.uint8(7)), firsts
        )
