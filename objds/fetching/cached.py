"""Gathers rows from the copies at hand, and the rest by range. Reads that no planner foresaw start downloads here."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from objds.cache.lease import Outcome
from objds.errors import CacheError
from objds.fetching.backend import Backend, closed
from objds.fetching.bar import DownloadBar
from objds.fetching.columns import Buffers, Plan, merge
from objds.fetching.copies import Copies
from objds.fetching.downloads import NOW, Download, Downloads
from objds.fetching.mapped import MAX_MAPS
from objds.fetching.on_disk import DiskCopies
from objds.fetching.options import Options
from objds.fetching.parts import Part, all_rows_of, no_rows_of, parts_of, whole_part
from objds.fetching.scans import Scan, Scans, is_ascending
from objds.fetching.stats import HITS, MISSES, WAITED, Stats
from objds.fetching.waiting import Waiting
from objds.format.arrays import Column
from objds.format.layout import Table
from objds.locks import reading_lock
from objds.prefetch import shielded
from objds.progress import progress_bar

_OFFLINE_ATTEMPTS = 5
_PREFETCHED_AT_ONCE = 1024


class CachedRows(Backend):
    def __init__(self, copies: Copies, stats: Stats, options: Options, name: str) -> None:
        self.copies, self.mapped, self._shards = copies, copies.mapped, copies.shards
        self._blocks, self._stats, self._options = copies.blocks, stats, options
        self.downloads = Downloads(copies, self._shards.store.traffic.downloads(options.workers))
        self._label = f"Fetching {name}"
        self.bar = DownloadBar(self._label, False if options.index else options.progress, stats)
        self._waiting = (
            Waiting(copies, self.downloads, stats, options, self.bar)
            if isinstance(copies, DiskCopies)
            else None
        )
        self._scans = Scans(self.downloads, by_shards=self._waiting is not None)
        self._pins: dict[object, Mapping[int, int]] = {}
        self._planning, self._closed = reading_lock(), False

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None, download: bool = True) -> list[Column]:
        shards, mapped, columns = self._shards.locate(rows), self.mapped, None
        with mapped.gathering.lock:
            if (lacking := mapped.lacking(plan, shards, rows)) is None:
                self._stats.add(HITS, len(rows))
                columns = plan.gather(mapped, shards, rows, out)
        download, scan = download or self._options.offline, None
        if (
            download
            and plan.scope is None
            and (columns is None or (self._scans.running and not mapped.has_everything))
        ):
            if self._closed:
                raise closed(self._shards)
            scan = (
                None if self._options.offline else self._scans.follow(plan, rows, may_begin=columns is None)
            )
            if scan is not None and scan.next_row >= scan.due:
                shielded(partial(self._scans.read_ahead, scan))
        if lacking is None:
            assert columns is not None
            return columns
        if self._closed:
            raise closed(self._shards)
        return self._read_slowly(plan, rows, shards, lacking, download, scan)

    def table(self, number: int) -> Table:
        if not self._options.offline:
            return self._blocks.tables([number])[number]
        assert self._waiting is not None
        shielded(partial(self._waiting.wait, [no_rows_of(number)], True))
        if (raw := self.mapped.tail(number, self._shards.entries[number].table_size)) is None:
            return self.table(number)  # It was evicted just now.
        return self._blocks.table_from(number, lambda: raw)

    def pin(self, owner: object, sizes: Mapping[int, int], left: Iterable[int] = ()) -> None:
        """Replace `owner`'s pins with these shards, soonest needed first. Unmap those in `left`."""
        with self._planning:
            self._pins = {one: held for one, held in (self._pins | {owner: sizes}).items() if held}
            wanted = dict.fromkeys(chain.from_iterable(zip_longest(*self._pins.values())), 0)
            wanted.pop(None, None)
            for held in self._pins.values():
                for shard, size in held.items():
                    wanted[shard] += size
            for shard in set(left) - wanted.keys() if self._waiting else ():
                self.mapped.drop(shard)
            self.copies.pin(wanted)

    def prefetch(self, shards: Sequence[int]) -> None:
        copies = self.copies
        assert isinstance(copies, DiskCopies)
        size = int(self._shards.cached_sizes[shards].sum())
        too_small = CacheError(
            f"prefetch() needs {size:,} bytes, which don't fit the {(room := copies.room(size)):,} that the cache may "
            f"take, beside what is in use. {copies.lease.advice_for_room()} Or let objds.torch.DataLoader download as "
            "it reads."
        )
        if size > room:
            raise too_small
        absent = sum(self._shards.entries[shard].download_size for shard in copies.absent(shards))
        parts, pending = (whole_part(self._shards, shard) for shard in shards), list[Download]()
        with progress_bar(self._label, absent, self._options.progress) as copies.bar:
            try:
                self.pin(self, {shard: int(self._shards.cached_sizes[shard]) for shard in shards})
                for part in chain(parts, [None]):
                    pending += self.downloads.begin([(part, NOW)], True) if part else []
                    while len(pending) > (_PREFETCHED_AT_ONCE if part else 0):
                        self._see_through(pending.pop(0), too_small)
            finally:
                copies.bar = None
                for one in pending:
                    one.cancel()
                self.pin(self, {})

    def close(self) -> None:
        self._closed = True
        self.downloads.abandon()
        self.copies.close()

    def _see_through(self, download: Download, too_small: CacheError) -> None:
        assert isinstance(self.copies, DiskCopies)
        while not download.poll(hurried=True):
            if download.result is Outcome.NO_ROOM:
                raise closed(self._shards) if self._closed else too_small
            if download.held_up_for(Outcome.BUSY) > self._options.timeout:
                raise self.copies.held_up(self._shards.where(download.part.shard))
            download.wait(0.5)  # Every download ends by itself, within the timeout of its last progress.
        if isinstance(download.result, BaseException):
            raise download.result

    def _read_slowly(
        self,
        plan: Plan,
        rows: np.ndarray,
        shards: np.ndarray,
        lacking: np.ndarray,
        download: bool,
        scan: Scan | None = None,
        attempt: int = 1,
    ) -> list[Column]:
        touched = np.unique(shards)
        if len(touched) > MAX_MAPS // 2:
            lower = shards < touched[len(touched) // 2]
            halves = np.flatnonzero(lower), np.flatnonzero(~lower)
            return merge(
                [(half, self.read(plan.of_rows(half), rows[half], None, download)) for half in halves]
            )
        began, later, waited_for = time.monotonic(), list[Part](), 0
        if self._waiting is not None:
            later, waited_for = shielded(partial(self._map, plan, rows[lacking], shards[lacking], download))
        elif scan is not None:
            shielded(partial(self._scans.wait, scan, shards, rows - self._shards.starts[shards]))
            self._stats.add(WAITED, time.monotonic() - began)
        with self.mapped.gathering.lock:
            gone = self.mapped.lacking(plan, shards, rows)
            here = np.ones(len(rows), bool) if gone is None else ~gone
            mapped = plan.of_rows(here).gather(self.mapped, shards[here], rows[here]) if here.any() else []
        waited_for = max(0, waited_for - int((~here).sum()))
        self._stats.add(HITS, int(here.sum()) - waited_for)
        self._stats.add(MISSES, waited_for)
        if gone is None:
            if download and self._waiting is not None:
                self._waiting.note_warm_batch()
            return mapped
        if not self._options.offline:
            rest = self._blocks.read(plan.of_rows(gone), rows[gone], waited=time.monotonic() - began)
            if later and self._waiting:  # Not sooner: small requests queue behind large transfers.
                shielded(partial(self._waiting.begin, later, self._is_urgent(rows, shards)))
        elif attempt < _OFFLINE_ATTEMPTS:  # Unmapped or evicted between the wait and the read.
            rest = self._read_slowly(
                plan.of_rows(gone), rows[gone], shards[gone], gone[gone], True, None, attempt + 1
            )
        else:
            assert isinstance(self.copies, DiskCopies)
            raise self.copies.not_cached(self._shards.entries[int(shards[gone][0])].key)
        return merge([(np.flatnonzero(here), mapped), (np.flatnonzero(gone), rest)]) if here.any() else rest

    def _map(
        self, plan: Plan, rows: np.ndarray, shards: np.ndarray, download: bool
    ) -> tuple[list[Part], int]:
        """Map the shards that are cached or arrive in time.

        Returns the parts to download after the read, and the number of rows waited for.
        """
        assert self._waiting is not None
        for number in np.unique(shards).tolist():
            self.copies.open(number)
        with self.mapped.gathering.lock:
            lacking = self.mapped.lacking(plan, shards, rows) if download else None
        if lacking is None:
            return [], 0
        numbers = np.unique(shards[lacking])
        if self._options.offline:  # Their copies need only be checked, and may be partial.
            parts = [no_rows_of(number) for number in numbers.tolist()]
        else:
            parts = self._parts_in(plan, numbers)
        if self._waiting.goes_first(parts, len(parts) + len(rows) * len(plan.entries)):
            return parts, 0
        self._waiting.wait(parts, self._is_urgent(rows, shards))
        return [], int(lacking.sum())

    def _parts_in(self, plan: Plan, numbers: np.ndarray) -> list[Part]:
        """All that later reads with this plan may need of these shards."""
        chosen = {
            part.shard: part
            for arrays, runs in (
                plan.scope.stored_runs(plan.attributes, numbers) if plan.scope is not None else ()
            )
            for _, part in parts_of(self._shards, arrays, runs)
        }
        everything = parts_of(self._shards, plan.arrays, all_rows_of(self._shards, numbers))
        return [chosen.get(part.shard, part) for _, part in everything]

    def _is_urgent(self, rows: np.ndarray, shards: np.ndarray) -> bool:
        """Only a scan may evict what is in use. A random sampler would download a shard for every row."""
        return bool(rows[0] == self._shards.starts[shards[0]]) if len(rows) == 1 else is_ascending(rows)
