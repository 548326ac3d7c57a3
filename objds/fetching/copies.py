"""The copies of shards that a process reads from, whole or in part, and how a part gets into one."""

import itertools
import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from objds.cache.lease import Outcome
from objds.cache.partial import Gone, Record
from objds.fetching.blocks import Blocks
from objds.fetching.cells import Cells, Copy, Rows
from objds.fetching.mapped import MappedShards
from objds.fetching.parts import Part
from objds.fetching.shards import ShardSet
from objds.format.arrays import OFFSET, arrays_of
from objds.format.digest import damaged

# After this time a claim lapses, and others fetch the same cells themselves.
_CLAIM_SECONDS = 5
_ROUND_BYTES = 16 * 2**20
_MOST_EARLIER_ROWS = 1024

_claims = itertools.count()


T = TypeVar("T")


class Request(NamedTuple):
    """A request for some (array, start, stop) byte ranges of a shard, or with no ranges for its block table."""

    shard: int
    stretches: Sequence[tuple[int, int, int]] = ()


Steps: TypeAlias = Generator[Request, Any, T]
"""Work that yields what it needs from the store, so that one thread can fetch for several parts at once."""


class Copies(ABC):
    """A process's copies of shards, on disk or in memory. Threads may share it."""

    most_ahead: int
    """The bytes that are worth fetching ahead where not everything fits."""
    makes_whole = False
    """Whether a copy that has all of its values becomes the shard's own file."""

    def __init__(self, shards: ShardSet, blocks: Blocks) -> None:
        self.shards, self.mapped, self.blocks = shards, MappedShards(shards), blocks
        self.has_margins = any(array.attribute.datatype.needs_earlier_rows for array in shards.arrays)

    @abstractmethod
    def bring(self, part: Part, urgent: bool) -> Steps[Outcome]:
        """Fetch and map what is missing of a part. Never waits for another process."""

    @abstractmethod
    def open(self, number: int) -> None:
        """Map what other processes have fetched of a shard."""

    @abstractmethod
    def pin(self, sizes: Mapping[int, int]) -> None:
        """Protect these shards from eviction. `sizes` has the bytes wanted of each, soonest needed first."""

    @abstractmethod
    def room(self, wanted: int) -> int:
        """The bytes that all copies may take. It needs to be exact only if that is less than `wanted`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _room_for(self, number: int, size: int, urgent: bool) -> AbstractContextManager[Outcome | None]:
        """Reserve `size` bytes for the block's duration. Yields None on success, or else the outcome."""

    def goes_alone(self, part: Part) -> bool:
        """Whether fetching this part blocks on the store itself, and so can't share a transfer."""
        return False

    def size_of(self, part: Part) -> int:
        """The bytes that a part takes in the cache."""
        return part.size

    def memory_for(self, part: Part) -> int:
        """About how much memory it takes to fetch a part."""
        return min(part.size, _ROUND_BYTES)

    def has(self, part: Part) -> bool:
        cells = self.mapped.cells.get(part.shard)
        return bool(self.mapped.present[part.shard]) or (cells is not None and cells.has(part))

    def margin_of(self, part: Part) -> Steps[Part | None]:
        """The earlier rows of its shard that a part's values refer to, as a video's frames do."""
        stored, places = self.shards.run_of(part.shard)[1:]
        arrays, runs = list[int](), list[tuple[int, int]]()
        for number in part.arrays:
            array = self.shards.arrays[number]
            if array.role == "values" and array.attribute.datatype.needs_earlier_rows:
                arrays += [one for one in part.arrays if self.shards.arrays[one].attribute == array.attribute]
                own = stored.index(arrays_of(stored[places[number]].attribute)[0])
                before = [
                    Rows(own, max(0, first - _MOST_EARLIER_ROWS), first + 1)
                    for first, _ in part.runs
                    if first
                ]
                fetched = (yield from self._offsets(part.shard, before)) if before else []
                for rows, raw in zip(before, fetched, strict=True):
                    needed = array.attribute.datatype.first_needed(np.diff(raw.view(OFFSET)))[-1]
                    runs.append((rows.first + max(0, int(needed)), rows.stop))
        return part._replace(arrays=tuple(arrays), runs=tuple(sorted(runs))) if runs else None

    def _fill(self, part: Part, cells: Cells, copy: Copy, urgent: bool) -> Steps[Outcome]:
        """Claim and fetch a part's missing cells.

        Claims only avoid duplicate downloads: correctness doesn't need them.
        """
        claim = os.getpid() << 32 | next(_claims) % 2**32
        self._catch_up(part.shard, cells, copy)
        known = cells.known
        if wanted := cells.unclaimed(part, claim):
            lapse = int((time.time() + _CLAIM_SECONDS) * 1000)
            copy.append([Record(*rows, checksum=lapse, claim=claim) for rows in wanted])
            outcome: Outcome | None = Outcome.BUSY
            try:
                self._catch_up(part.shard, cells, copy)
                if cells.known > known + len(wanted):  # Another claim may have come first.
                    wanted = cells.unclaimed(part, claim)
                outcome = yield from self._fetch(part.shard, wanted, cells, copy, urgent)
            finally:
                if outcome is not None:
                    with suppress(OSError, Gone):
                        copy.append([Record(0, 0, 0, claim=claim)])
            if outcome is not None:
                return outcome
        return Outcome.READY if cells.has(part) else Outcome.ARRIVING

    def _catch_up(self, number: int, cells: Cells, copy: Copy) -> None:
        if cells.catch_up(copy):
            self.mapped.note_complete(number, cells)

    def _fetch(
        self, number: int, wanted: list[Rows], cells: Cells, copy: Copy, urgent: bool
    ) -> Steps[Outcome | None]:
        """Variable-length values come last, since their offsets say where they lie."""
        arrays, kinds = self.shards.run_of(number).arrays, defaultdict[bool, list[Rows]](list)
        for rows in wanted:
            kinds[arrays[rows.array].role == "values"].append(rows)
        for are_values, some in sorted(kinds.items()):
            for batch in _in_rounds(some, cells, self.shards.entries[number].rows):
                bounds = (
                    (yield from self._values_in(number, batch, cells.table.sizes))
                    if are_values
                    else self._entries_in(number, batch)
                )
                with self._room_for(number, sum(stop - start for start, stop in bounds), urgent) as refusal:
                    if refusal is not None:
                        return refusal
                    fetched = yield self._request(number, [rows.array for rows in batch], bounds)
                    offsets = [
                        cells.offsets[rows.array] + at for rows, (at, _) in zip(batch, bounds, strict=True)
                    ]
                    copy.append(
                        [
                            Record(*rows, offset, len(values), copy.write(offset, values.data))
                            for rows, offset, values in zip(batch, offsets, fetched, strict=True)
                        ]
                    )
                self._catch_up(number, cells, copy)
        return None

    def _entries_in(self, number: int, wanted: Sequence[Rows]) -> list[tuple[int, int]]:
        arrays = [self.shards.run_of(number).arrays[rows.array] for rows in wanted]
        return [
            (rows.first * array.entry_bytes, (rows.stop + (array.role == "offsets")) * array.entry_bytes)
            for rows, array in zip(wanted, arrays, strict=True)
        ]

    def _values_in(
        self, number: int, wanted: Sequence[Rows], sizes: Sequence[int]
    ) -> Steps[list[tuple[int, int]]]:
        stored, bounds = self.shards.run_of(number).arrays, []
        of_offsets = [
            one._replace(array=stored.index(arrays_of(stored[one.array].attribute)[0])) for one in wanted
        ]
        for rows, raw in zip(wanted, (yield from self._offsets(number, of_offsets)), strict=True):
            array, offsets = stored[rows.array], raw.view(OFFSET)
            start, stop = int(offsets.min()) * array.entry_bytes, int(offsets.max()) * array.entry_bytes
            if start < 0 or stop > sizes[rows.array]:
                cause = f"a row of attribute {array.attribute.name!r} has an impossible place"
                raise damaged(self.shards.where(number), cause)
            bounds.append((start, stop))
        return bounds

    def _offsets(self, number: int, wanted: Sequence[Rows]) -> Steps[list[np.ndarray]]:
        """Read offsets from the copy, which usually has them by now, or else from the store."""
        own, in_dataset = [rows.array for rows in wanted], self._in_dataset(number)
        arrays, runs = tuple({in_dataset[one] for one in own}), tuple(sorted(rows[1:] for rows in wanted))
        with self.mapped.gathering.lock:
            if self.mapped.is_mapped[number] and self.has(Part(number, arrays, runs, 0, False)):
                return [
                    self.mapped.stretch(in_dataset[array], number, first, stop + 1)
                    for array, first, stop in wanted
                ]
        fetched: list[np.ndarray] = yield self._request(number, own, self._entries_in(number, wanted))
        return fetched

    def _request(self, number: int, arrays: Sequence[int], bounds: Sequence[tuple[int, int]]) -> Request:
        in_dataset = self._in_dataset(number)
        return Request(number, [(in_dataset[own], *pair) for own, pair in zip(arrays, bounds, strict=True)])

    def _in_dataset(self, number: int) -> dict[int, int]:
        """A map from the arrays' numbers in this shard to their numbers in the dataset."""
        return {own: array for array, own in self.shards.run_of(number).places.items()}


def _in_rounds(wanted: list[Rows], cells: Cells, rows: int) -> Iterator[list[Rows]]:
    """Split the wanted rows into groups of at most about `_ROUND_BYTES`."""
    batch, total = list[Rows](), 0.0
    for array, first, stop in wanted:
        each, row_bytes = cells.rows_each[array], cells.table.sizes[array] / rows
        most = max(1, int(_ROUND_BYTES / max(each * row_bytes, 1))) * each
        for start in range(first, stop, most):
            if total >= _ROUND_BYTES:
                yield batch
                batch, total = [], 0.0
            batch.append(Rows(array, start, min(start + most, stop)))
            total += (batch[-1].stop - start) * row_bytes
    if batch:
        yield batch
