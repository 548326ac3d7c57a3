"""What one process knows of a partial copy: which of its cells are there, and which someone is fetching.

A *cell* is the neighbouring rows of one array that a block holds.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from objds.cache.partial import Record
from objds.fetching.parts import Part
from objds.fetching.shards import Run
from objds.format.layout import Table, rows_in_a_block
from objds.format.table import SMALL_SHARE
from objds.locks import reading_lock
from objds.store import Bytes


class Copy(Protocol):
    """A partial copy, open for one thread."""

    def records(self, skipped: int = 0) -> list[Record]: ...

    def append(self, records: Sequence[Record]) -> None: ...

    def write(self, offset: int, values: Bytes) -> int: ...


class Rows(NamedTuple):
    """A range of rows of one array, which is given by its number in the shard."""

    array: int
    first: int
    stop: int


class Cells:
    def __init__(self, table: Table, run: Run, rows: int, offsets: Sequence[int]) -> None:
        self.table, self.offsets, self._run, self._rows = table, offsets, run, rows
        small = SMALL_SHARE * sum(table.sizes)
        self.rows_each = [
            rows if size <= small else rows_in_a_block(table, number, array, rows)
            for number, (array, size) in enumerate(zip(run.arrays, table.sizes, strict=True))
        ]
        self.flags = [bytearray(-(-rows // each)) for each in self.rows_each]
        """For each array and cell, 1 once it is there."""
        self._claims: dict[int, list[Record]] = {}
        self.known, self._lock = 0, reading_lock(crowded=True)
        """How many of the journal's records have been seen."""

    def is_complete(self, array: int) -> bool:
        return 0 not in self.flags[array]

    @property
    def is_full(self) -> bool:
        return 0 not in b"".join(self.flags)

    def has(self, part: Part) -> bool:
        for number in part.arrays:
            array = self._run.places[number]
            each, flags = self.rows_each[array], self.flags[array]
            for start, stop in part.runs:
                if flags.find(0, start // each, -(-stop // each)) >= 0:
                    return False
        return True

    def catch_up(self, copy: Copy) -> bool:
        """Apply the journal's new records, and return whether they completed an array."""
        known, has_completed = self.known, False
        records = copy.records(known)
        with self._lock:
            for record in records[self.known - known :]:
                self.known += 1
                if not record.claim:
                    each, flags = self.rows_each[record.array], self.flags[record.array]
                    first = -(-record.first // each)
                    stop = len(flags) if record.stop == self._rows else record.stop // each
                    flags[first:stop] = b"\1" * (stop - first)
                    has_completed |= 0 not in flags
                elif record.checksum:
                    self._claims.setdefault(record.claim, []).append(record)
                else:
                    self._claims.pop(record.claim, None)
        return has_completed

    def missing(self, part: Part) -> list[Rows]:
        return self._unmarked(part, self.flags)

    def unclaimed(self, part: Part, claim: int) -> list[Rows]:
        """The rows of a part that are missing, and not covered by a live claim made before `claim`."""
        if not part.runs:
            return []
        now, flags, first_row, end = time.time() * 1000, self.flags.copy(), part.runs[0][0], part.runs[-1][1]
        with self._lock:
            for one, records in list(self._claims.items()):
                if one == claim:
                    break
                if records[0].checksum <= now:
                    del self._claims[one]
                    continue
                for record in records:
                    if record.first < end and first_row < record.stop:
                        each, marked = self.rows_each[record.array], flags[record.array].copy()
                        first, stop = record.first // each, -(-record.stop // each)
                        marked[first:stop] = b"\1" * (stop - first)
                        flags[record.array] = marked
        return self._unmarked(part, flags)

    def _unmarked(self, part: Part, marks: list[bytearray]) -> list[Rows]:
        found: list[Rows] = []
        for number in part.arrays:
            array, done = self._run.places[number], 0
            each, flags = self.rows_each[array], marks[array]
            for start, stop in part.runs:
                done, end = max(done, start // each), -(-stop // each)
                while (first := flags.find(0, done, end)) >= 0:
                    done = end if (following := flags.find(1, first, end)) < 0 else following
                    goes_on = found and found[-1].array == array and found[-1].stop == first * each
                    row = found.pop().first if goes_on else first * each
                    found.append(Rows(array, row, min(done * each, self._rows)))
        return found
