"""What one process knows of a partial copy: which of its cells are there, and which someone is fetching.

A *cell* is the neighbouring rows of one array that a block holds.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from objds.cache.partial import Record
from objds.fetching.parts import Part
from objds.fetching.shards import Run
from objds.format.layout import Table, rows_in_a_block
from objds.locks import reading_lock
from objds.store import Bytes

# A smaller array comes whole with the first part that needs any of it.
_SMALL_SHARE = 1 / 128


class Copy(Protocol):
    """A partial copy, open for one thread."""

    def records(self, skipped: int = 0) -> list[Record]: ...

    def append(self, records: Sequence[Record]) -> None: ...

    def write(self, offset: int, values: Bytes) -> int: ...


class Rows(NamedTuple):
    """Of an array, which goes by its number in the shard."""

    array: int
    first: int
    stop: int


class Cells:
    def __init__(self, table: Table, run: Run, rows: int, offsets: Sequence[int]) -> None:
        self.table, self.offsets, self._run, self._rows = table, offsets, run, rows
        small = _SMALL_SHARE * sum(table.sizes)
        self.rows_each = [
            rows if size <= small else rows_in_a_block(table, number, array, rows)
            for number, (array, size) in enumerate(zip(run.arrays, table.sizes, strict=True))
        ]
        self.flags = [bytearray(-(-rows // each)) for each in self.rows_each]
        """For each array and cell, 1 once it is there."""
        self._claims: dict[int, list[Record]] = {}
        self._known, self._lock = 0, reading_lock(crowded=True)

    def is_complete(self, array: int) -> bool:
        return 0 not in self.flags[array]

    @property
    def is_full(self) -> bool:
        return all(map(self.is_complete, range(len(self.flags))))

    def catch_up(self, copy: Copy) -> None:
        known = self._known
        records = copy.records(known)
        with self._lock:
            for record in records[self._known - known :]:
                self._known += 1
                if not record.claim:
                    each, flags = self.rows_each[record.array], self.flags[record.array]
                    first = -(-record.first // each)
                    stop = len(flags) if record.stop == self._rows else record.stop // each
                    flags[first:stop] = b"\1" * (stop - first)
                elif record.checksum:
                    self._claims.setdefault(record.claim, []).append(record)
                else:
                    self._claims.pop(record.claim, None)

    def missing(self, part: Part) -> list[Rows]:
        return [one for array in part.arrays for one in self._unmarked(part, self._run.places[array], [])]

    def unclaimed(self, part: Part, claim: int) -> list[Rows]:
        """What is missing, and in no live claim that was made before this one."""
        now, earlier = time.time() * 1000, list[Record]()
        with self._lock:
            self._claims = {one: its for one, its in self._claims.items() if its[0].checksum > now}
            for one, its in self._claims.items():
                if one == claim:
                    break
                earlier += its
        return [
            one for array in part.arrays for one in self._unmarked(part, self._run.places[array], earlier)
        ]

    def _unmarked(self, part: Part, array: int, claims: list[Record]) -> Iterator[Rows]:
        each, flags, done = self.rows_each[array], self.flags[array], 0
        if claims := [one for one in claims if one.array == array]:
            flags = flags.copy()
            for one in claims:
                first, stop = one.first // each, -(-one.stop // each)
                flags[first:stop] = b"\1" * (stop - first)
        found: list[list[int]] = []
        for start, stop in part.runs:
            done, end = max(done, start // each), -(-stop // each)
            while (first := flags.find(0, done, end)) >= 0:
                done = end if (following := flags.find(1, first, end)) < 0 else following
                if found and found[-1][1] == first:
                    found[-1][1] = done
                else:
                    found.append([first, done])
        return (Rows(array, first * each, min(stop * each, self._rows)) for first, stop in found)
