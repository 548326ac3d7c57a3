"""Cached mode: decides, for each read, between mapped shards, waiting for a download and ranged reads."""

import re
import time
from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from objds.cache.lease import Item, Lease, Outcome
from objds.errors import CacheError
from objds.fetching.backend import Backend, closed
from objds.fetching.blocks import Blocks
from objds.fetching.columns import Buffers, Plan, merge
from objds.fetching.downloads import Downloads
from objds.fetching.local import LocalShards
from objds.fetching.mapped import MAX_MAPS
from objds.fetching.options import Options
from objds.fetching.shards import ShardSet
from objds.fetching.stats import HITS, MISSES, Stats
from objds.fetching.waiting import Waiting
from objds.format.arrays import Column
from objds.format.entries import StoredFile
from objds.format.refetch import with_refetch
from objds.locks import reading_lock
from objds.prefetch import shielded
from objds.progress import progress_bar

_SCAN_STRIDE = 64
_SHARDS_AHEAD = 2
_OFFLINE_ATTEMPTS = 5
_EXTENSION = re.compile(r"\.(?!part$|evicted$)[A-Za-z0-9]{1,16}\Z")


class CachedRows(Backend):
    def __init__(self, shards: ShardSet, lease: Lease, stats: Stats, options: Options, name: str) -> None:
        self._shards, self._stats, self._options = shards, stats, options
        self.local = LocalShards(shards, lease, stats, options.offline)
        self.mapped = self.local.mapped
        self._blocks = Blocks(shards, stats)
        transfers = shards.store.traffic.downloads(options.workers)
        self._downloads = Downloads(self.local.ensure, self.local.download_memory, transfers, options.timeout)
        self._pins: dict[object, Sequence[int]] = {}
        self._planning = reading_lock()
        self._label = f"Fetching {name}"
        self._waiting = Waiting(shards, self.local, self._downloads, stats, options, self._label)
        self._closed = False

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None, download: bool = True) -> list[Column]:
        shards = self._shards.locate(rows)
        with self.mapped.gathering.lock:
            if self.mapped.holds(shards):
                self._stats.add(HITS, len(rows))
                return plan.gather(self.mapped, shards, rows, out)
        if self._closed:
            raise closed(self._shards)
        return self._read_slowly(plan, rows, shards, download)

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        return self.read(plan, rows, download=self._options.offline)

    def cache_limit(self) -> int | None:
        return self.local.lease.smallest_limit()

    def holds(self, shards: np.ndarray) -> bool:
        return self.mapped.holds(shards)

    def keep_ahead(self, owner: object, shards: Sequence[int], download: bool = True) -> None:
        with self._planning:
            before = set(self._pins.get(owner, ()))
            self._pins = {one: held for one, held in (self._pins | {owner: shards}).items() if len(held)}
            in_turn = chain.from_iterable(zip_longest(*self._pins.values()))
            wanted = dict.fromkeys(int(shard) for shard in in_turn if shard is not None)
            # Where room is needed, unmapped shards make it at once. Else the next epoch would map them again.
            if not before.issuperset(shards) and before and self.local.lease.smallest_limit() is not None:
                for shard in before - wanted.keys():
                    self.mapped.drop(shard)
            numbers = np.fromiter(wanted, np.int64)
            copies = numbers[self._shards.cached_sizes[numbers] > 0]
            self.local.lease.pin(map(self.local.name, copies.tolist()))
            if download:
                self._downloads.plan(numbers[~self.mapped.present[numbers]].tolist())

    def prefetch(self, shards: Sequence[int]) -> None:
        size, limit = int(self._shards.cached_sizes[shards].sum()), self.local.lease.smallest_limit()
        too_small = CacheError(
            f"prefetch() needs {size:,} bytes, which don't fit the cache's limit of {limit or 0:,} beside what is "
            "in use. Raise cache_limit, or let objds.torch.DataLoader download as it reads."
        )
        if limit is not None and size > limit:
            raise too_small
        absent = sum(self._shards.entries[shard].download_size for shard in self.local.absent(shards))
        with progress_bar(self._label, absent, self._options.progress) as self.local.bar:
            try:
                self.keep_ahead(self, shards if limit is not None else [])
                self._downloads.need(shards, urgent=True)
                for shard in shards:
                    while not (ended := self._downloads.wait([shard], 0.5)):
                        pass  # Every download ends by itself, within the timeout of its last progress.
                    if ended[shard] is not Outcome.READY:
                        raise (
                            too_small
                            if ended[shard] is Outcome.NO_ROOM
                            else self.local.held_up(self._shards.where(shard))
                        )
            finally:
                self.local.bar = None
                self.keep_ahead(self, [])

    def file_path(self, file: StoredFile) -> str:
        """Always a copy, so that a caller who changes it harms no store."""
        extension = _EXTENSION.search(file.name)  # Some libraries tell a file's format by it.
        item = Item(f"{file.digest}-file{extension[0] if extension else ''}", [(file.size, file.digest)])
        self.local.lease.hold(item.name)
        deadline = time.monotonic() + self._options.timeout
        ensure = partial(self.local.lease.ensure, item, partial(self.local.download, file), True)
        while (outcome := with_refetch(ensure)) in (Outcome.BUSY, Outcome.ARRIVING):
            if outcome is Outcome.ARRIVING:
                deadline = time.monotonic() + self._options.timeout
            elif time.monotonic() > deadline:
                raise self.local.held_up(f"the file {file.name!r}")
            time.sleep(0.02)
        if outcome is Outcome.NO_ROOM:
            raise CacheError(
                f"The file {file.name!r} ({file.size:,} bytes) doesn't fit the cache. Raise cache_limit."
            )
        return self.local.lease.path(item)

    def close(self) -> None:
        self._closed = True
        self._downloads.close()
        self.local.close()

    def _read_slowly(
        self, plan: Plan, rows: np.ndarray, shards: np.ndarray, download: bool, attempt: int = 1
    ) -> list[Column]:
        touched = np.unique(shards)
        if len(touched) > MAX_MAPS // 2:
            lower = shards < touched[len(touched) // 2]
            halves = np.flatnonzero(lower), np.flatnonzero(~lower)
            return merge(
                [
                    (half, self._read_slowly(plan.of_rows(half), rows[half], shards[half], download))
                    for half in halves
                ]
            )
        began = time.monotonic()
        scanning = download and self._is_scan(rows, shards)
        waiting, first = shielded(
            partial(self._map, touched, len(rows) * len(plan.entries), download, scanning)
        )
        with self.mapped.gathering.lock:
            here = self.mapped.present[shards]
            mapped = plan.of_rows(here).gather(self.mapped, shards[here], rows[here])
        waited_for = int(np.isin(shards[here], waiting).sum()) if waiting else 0
        self._stats.add(HITS, int(here.sum()) - waited_for)
        self._stats.add(MISSES, waited_for)
        if here.all():
            if download:
                self._waiting.note_warm_batch()
            return mapped
        if not self._options.offline:
            rest = self._blocks.read(plan.of_rows(~here), rows[~here], waited=time.monotonic() - began)
            if first:  # Not sooner: small requests queue behind large transfers.
                shielded(partial(self._downloads.need, waiting, scanning))
        elif attempt < _OFFLINE_ATTEMPTS:  # Unmapped or evicted between the wait and the read.
            rest = self._read_slowly(plan.of_rows(~here), rows[~here], shards[~here], download, attempt + 1)
        else:
            raise self.local.not_cached(self._shards.entries[int(shards[~here][0])].key)
        return merge([(np.flatnonzero(here), mapped), (np.flatnonzero(~here), rest)]) if here.any() else rest

    def _map(
        self, touched: np.ndarray, ranges: int, download: bool, scanning: bool
    ) -> tuple[list[int], bool]:
        """Map what is cached or arrives in time. Gives the shards that weren't cached, and `goes_first`."""
        waiting = [one for one in touched[~self.mapped.present[touched]].tolist() if not self.local.open(one)]
        first = download and self._waiting.goes_first(waiting, len(waiting) + ranges)
        if download and not first:
            self._waiting.wait(waiting, scanning)
            if scanning and touched[0] and self.mapped.present[touched[0] - 1] and not self._pins:
                following = range(self._shards.run_of(touched[-1]).stop)[touched[-1] + 1 :][:_SHARDS_AHEAD]
                self._downloads.need(following, urgent=False)
        return waiting, first

    def _is_scan(self, rows: np.ndarray, shards: np.ndarray) -> bool:
        if len(rows) == 1:
            return bool(rows[0] == self._shards.starts[shards[0]])
        steps = np.diff(rows)
        return bool(((steps > 0) & (steps <= _SCAN_STRIDE)).all())
