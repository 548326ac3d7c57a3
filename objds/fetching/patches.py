"""The values that small updates gave to scattered rows. They are held in memory, and laid over what is read."""

from collections.abc import Callable, Sequence

import numpy as np

from objds.fetching.columns import sound_rows
from objds.format.arrays import Column, Ragged
from objds.format.columns import joined, taken
from objds.format.contents import Contents
from objds.format.digest import damaged
from objds.format.edits import PATCH_ROW, PATCH_VALUE, patch_schema
from objds.format.entries import Shard
from objds.format.shard_reader import decode_shard
from objds.locks import reading_lock
from objds.sampling.arrays import numbers_in
from objds.schema import DataAttribute
from objds.store import Store

_SIEVE_BITS = 16, 24


class Patch:
    def __init__(self, rows: np.ndarray, values: Column) -> None:
        """`rows` are stored rows, and ascend."""
        self.rows, self.values = rows, values
        self._sieves: dict[int, np.ndarray] = {}

    @classmethod
    def latest(cls, parts: Sequence[tuple[np.ndarray, Column]]) -> "Patch":
        """A patch from rows in any order. Where a row is given twice, its last value counts."""
        rows = np.concatenate([rows for rows, _ in parts])
        distinct, from_end = np.unique(rows[::-1], return_index=True)
        return cls(distinct, taken(joined([values for _, values in parts]), len(rows) - 1 - from_end))

    def find(self, stored: np.ndarray, length: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The places of the patched rows in a read, and their places in this patch.

        Each of `stored` begins a window of `length` rows, and places count through all windows end to end.
        """
        sieve = self._sieve(length)
        windows = sieve.take(stored & (len(sieve) - 1)).nonzero()[0]
        if not len(windows):
            return windows, windows
        firsts = self.rows.searchsorted(starts := stored[windows])
        counts = self.rows.searchsorted(starts + length) - firsts
        own = numbers_in(firsts, counts)
        return self.rows[own] + (windows * length - starts).repeat(counts), own

    def _sieve(self, length: int) -> np.ndarray:
        """Rules out most windows by the low bits of their first row, which is far quicker than a search."""
        if (sieve := self._sieves.get(length)) is None:
            least, most = _SIEVE_BITS
            sieve = np.zeros(2 ** min(max(least, (len(self.rows) * length).bit_length() + 5), most), bool)
            sieve[self.rows & (len(sieve) - 1)], covered = True, 1
            while covered < length:
                sieve |= np.roll(sieve, -(step := min(covered, length - covered)))
                covered += step
            self._sieves[length] = sieve
        return sieve


class Patches:
    """Fetches an attribute's patches when it is first read."""

    def __init__(self, contents: Contents, store: Store, fetch: Callable[[Shard], bytes]) -> None:
        self._contents, self._store, self._fetch = contents, store, fetch
        self._loaded: dict[str, Patch] = {}
        self._lock = reading_lock()

    def of(self, attribute: DataAttribute) -> Patch | None:
        if not (entries := self._contents.storage[attribute.name].patches):
            return None
        with self._lock:
            if attribute.name not in self._loaded:
                self._loaded[attribute.name] = Patch.latest([self.read(one, attribute) for one in entries])
            return self._loaded[attribute.name]

    def read(self, entry: Shard, attribute: DataAttribute) -> tuple[np.ndarray, Column]:
        where = self._store.url(entry.key)
        columns = decode_shard(self._fetch(entry), entry, patch_schema(attribute), where)
        rows, values = columns[PATCH_ROW], columns[PATCH_VALUE]
        assert isinstance(rows, np.ndarray)
        if rows.min() < 0 or rows.max() >= self._contents.stored_rows:
            raise damaged(where, "it updates rows that there aren't")
        if isinstance(values, Ragged):
            is_whole = not values.starts[0] and values.stops[-1] == len(values.data)
            if not (is_whole and sound_rows(values, attribute)):
                raise damaged(
                    where, f"a row of attribute {attribute.name!r} has an impossible place or shape"
                )
        return rows, values
