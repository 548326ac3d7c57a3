"""Cached mode's copies: files in the node's cache, which all its processes share."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import Any

from objds.cache import evictions
from objds.cache.lease import Item, Lease, Outcome
from objds.cache.mapping import Mapping as FileMap
from objds.cache.partial import Gone, PartialCopy
from objds.errors import CacheError, IntegrityError, NotFoundError
from objds.fetching.blocks import Blocks
from objds.fetching.cells import Cells
from objds.fetching.copies import Copies, Request, Steps
from objds.fetching.parts import Part
from objds.fetching.shards import ShardSet
from objds.fetching.stats import BYTES, REQUESTS, Stats
from objds.format.digest import checked_stream, damaged
from objds.format.entries import Shard, StoredFile
from objds.format.layout import Fetcher, kind_of
from objds.format.links.chunks import ChunkReader
from objds.format.refetch import with_refetch
from objds.store import Bytes, Range, Store

_EXTENSION = re.compile(r"\.(?!(part|partial|evicted|credit)$)[A-Za-z0-9]{1,16}\Z")


class DiskCopies(Copies):
    most_ahead, makes_whole = 2**30, True

    def __init__(self, shards: ShardSet, blocks: Blocks, lease: Lease, stats: Stats, offline: bool) -> None:
        super().__init__(shards, blocks)
        self.lease, self._stats, self._offline = lease, stats, offline
        self.bar: Any = None
        self._places: dict[int, tuple[list[int], list[int]]] = {}
        self._watching = False

    def name(self, number: int) -> str:
        shard = self.shards.entries[number]
        return shard.digest + kind_of(shard).ending

    def item(self, number: int) -> Item:
        shard = self.shards.entries[number]
        path = None if shard.compressed else self.shards.store.local_path(shard.key)
        return Item(
            self.name(number), self.shards.layout(number).cached_parts(), None if path is None else str(path)
        )

    def size_of(self, part: Part) -> int:
        whole = int(self.shards.cached_sizes[part.shard])
        return min(part.size, whole) if self.lease.takes_parts else whole

    def memory_for(self, part: Part) -> int:
        if part.is_whole:
            return self.shards.layout(part.shard).download_memory(self.shards.store)
        return super().memory_for(part)

    def has(self, part: Part) -> bool:
        return bool(self.mapped.present[part.shard]) if part.is_whole else super().has(part)

    def goes_alone(self, part: Part) -> bool:
        return part.is_whole or not (self.shards.cached_sizes[part.shard] and self.lease.takes_parts)

    def bring(self, part: Part, urgent: bool) -> Steps[Outcome]:
        number = part.shard
        if not self.mapped.is_mapped[number]:
            if (outcome := (yield from self._ensure(part, urgent))) is not Outcome.READY:
                return outcome
            self.open(number)
        mapping, cells = self.mapped.map_of(number)
        if cells is None:
            return Outcome.READY if mapping else Outcome.BUSY
        if self.has(part):
            return Outcome.READY
        with self.lease.folder.clear_errors(), suppress(Gone), self._partial(number, mapping) as copy:
            if self._offline:
                self._catch_up(number, cells, copy)
                if cells.missing(part):
                    raise self.not_cached(self.shards.entries[number].key)
                return Outcome.READY
            outcome = yield from self._fill(part, cells, copy, urgent)
            if part.is_whole and cells.is_full:
                return self._finish(number, cells, copy)
            return outcome
        self.open(number)
        return Outcome.READY if self.has(part) else Outcome.BUSY

    def margin_of(self, part: Part) -> Steps[Part | None]:
        return None if self._offline else (yield from super().margin_of(part))

    def open(self, number: int) -> None:
        mapping, cells = self.mapped.map_of(number)
        if cells is not None:
            with self.lease.folder.clear_errors(), suppress(Gone), self._partial(number, mapping) as copy:
                return self._catch_up(number, cells, copy)
        elif mapping is not None:
            return
        if not (self._map_whole(number) or self._map_partial(number)) and mapping is not None:
            self.mapped.drop(number)

    def pin(self, sizes: Mapping[int, int]) -> None:
        cached = self.shards.cached_sizes
        self.lease.pin({self.name(number): size for number, size in sizes.items() if cached[number]})

    def room(self, wanted: int) -> int:
        return self.lease.room(wanted)

    def file_path(self, file: StoredFile) -> str:
        """The path of a cached file. It is always a copy, so a caller who changes it harms no store."""
        extension = _EXTENSION.search(file.name)  # Some libraries tell a file's format by it.
        item = Item(f"{file.digest}-file{extension[0] if extension else ''}", [(file.size, file.digest)])
        self.lease.hold(item.name)
        deadline = time.monotonic() + self.lease.folder.timeout
        ensure = partial(self.lease.ensure, item, partial(self._download, file), True)
        while (outcome := with_refetch(ensure)) in (Outcome.BUSY, Outcome.ARRIVING):
            if outcome is Outcome.ARRIVING:
                deadline = time.monotonic() + self.lease.folder.timeout
            elif time.monotonic() > deadline:
                raise self.held_up(f"the file {file.name!r}")
            time.sleep(0.02)
        if outcome is Outcome.NO_ROOM:
            raise CacheError(
                f"The file {file.name!r} ({file.size:,} bytes) doesn't fit the cache. {self.lease.advice_for_room()}"
            )
        return self.lease.path(item)

    def absent(self, numbers: Iterable[int]) -> list[int]:
        """The shards that have no whole copy, checked or not."""
        items = ((number, self.item(number)) for number in numbers)
        return [
            number for number, item in items if item.in_place or not os.path.exists(self.lease.path(item))
        ]

    def held_up(self, what: str) -> CacheError:
        return CacheError(
            f"Another process has kept {what} from the cache for {self.lease.folder.timeout:g} s; it may be "
            "suspended. Resume or end it, or raise timeout."
        )

    def not_cached(self, key: str) -> NotFoundError:
        return NotFoundError(
            f"{self.shards.store.url(key)} is not in the cache at {self.lease.folder.root}, or is damaged there, and "
            "offline=True. Run `objds pull` while the store can be reached."
        )

    def close(self) -> None:
        self._watching = True  # For good.
        evictions.unwatch(self.lease.folder, self._drop_evicted_maps)
        self.mapped.drop_where(lambda _: True)
        self.lease.release()

    def _room_for(self, number: int, size: int, urgent: bool) -> AbstractContextManager[Outcome | None]:
        return self.lease.room_for(self.name(number), size, urgent)

    def _ensure(self, part: Part, urgent: bool) -> Steps[Outcome]:
        """Make sure that the shard has a copy, whole or partial."""
        number, shards, lease = part.shard, self.shards, self.lease
        item = self.item(number)
        if self.goes_alone(part):
            fetcher = Fetcher(self._download, ChunkReader(shards.store, shards.sources, self._get))
            fetch = partial(shards.layout(number).cached_form, fetcher)
            return with_refetch(lambda: lease.ensure(item, fetch, urgent, or_partial=True))
        with lease.unless_cleared():
            if lease.is_ready(item, or_partial=True):
                return Outcome.READY
            with lease.claim_on(item) as refusal:
                if outcome := refusal or lease.take_over(item, or_partial=True):
                    return outcome
                if self._offline:
                    raise self.not_cached(shards.entries[number].key)
                return lease.begin_partial(item, (yield Request(number)).raw, urgent)
        return Outcome.BUSY

    def _partial(self, number: int, mapping: FileMap) -> PartialCopy:
        try:
            return PartialCopy(mapping.path, mapping.size, mapping.status)
        except FileNotFoundError:
            raise Gone from None

    def _map_whole(self, number: int) -> bool:
        item = self.item(number)
        if (mapping := self._map(item, is_partial=False)) is None:
            return False
        if number not in self._places:
            try:
                self._locate(number, mapping.path, mapping.tail(self.shards.entries[number].table_size))
            except OSError:
                if mapping.was_removed():  # HDF5 looks the file up by name more than once.
                    return False
                raise
        self._add(number, mapping, *self._places[number], None)
        return True

    def _map_partial(self, number: int) -> bool:
        item, shard, layout = self.item(number), self.shards.entries[number], self.shards.layout(number)
        if item.in_place or (mapping := self._map(item, is_partial=True)) is None:
            return False
        try:
            table = self.blocks.table_from(number, partial(mapping.tail, shard.table_size))
        except IntegrityError:
            self.lease.discard_partial(item)
            return False
        cells = Cells(table, self.shards.run_of(number), shard.rows, layout.offsets(table))
        with self.lease.folder.clear_errors(), suppress(Gone), self._partial(number, mapping) as copy:
            cells.catch_up(copy)
            self._add(number, mapping, cells.offsets, table.sizes, cells)
            return True
        return self._map_whole(number)

    def _map(self, item: Item, is_partial: bool) -> FileMap | None:
        if not (item.in_place or self._watching):
            self._watching = True
            evictions.watch(self.lease.folder, self._drop_evicted_maps)
        return self.lease.map(item, is_partial)

    def _add(
        self, number: int, mapping: FileMap, offsets: Sequence[int], sizes: Sequence[int], cells: Cells | None
    ) -> None:
        self.mapped.add(number, mapping, offsets, sizes, cells)
        if mapping.was_removed():  # The watcher may have looked before this map was listed.
            self.mapped.drop(number)

    def _locate(self, number: int, path: str, table: Bytes) -> None:
        with self.lease.folder.clear_errors():
            self._places[number] = self.shards.layout(number).locate(path, table)

    def _finish(self, number: int, cells: Cells, copy: PartialCopy) -> Outcome:
        """Add what lies around the arrays, which makes a partial copy the same as a downloaded one."""

        item, layout = self.item(number), self.shards.layout(number)

        def complete() -> None:
            for offset, values in layout.frame(cells.table, copy.read, partial(self._get, self.shards.store)):
                copy.write(offset, values)
            if not copy.matches(item.parts):
                raise damaged(self.shards.where(number), "its parts don't add up to its digest")

        try:
            outcome = self.lease.finish(item, copy, partial(with_refetch, complete))
        except IntegrityError:  # Either the copy or the shard is damaged. A whole download will tell which.
            self.lease.discard_partial(item)
            outcome = Outcome.BUSY
        self.open(number)
        return outcome

    def _download(self, entry: Shard | StoredFile) -> Iterator[Bytes]:
        if self._offline:
            raise self.not_cached(entry.key)
        self._stats.add(REQUESTS, 1)
        with closing(checked_stream(self.shards.store, entry.key, entry.size, entry.digest)) as pieces:
            for piece in pieces:
                self._count(len(piece))
                yield piece

    def _get(self, store: Store, ranges: Sequence[Range]) -> Sequence[Bytes]:
        self._stats.add(REQUESTS, len(ranges))
        bodies = store.get_large_ranges(ranges)
        self._count(sum(map(len, bodies)))
        return bodies

    def _count(self, size: int) -> None:
        self._stats.add(BYTES, size)
        if (bar := self.bar) is not None:
            bar.update(size)

    def _drop_evicted_maps(self, names: set[str] | None) -> None:
        """Unmap evicted copies. An idle worker must do so too, or its maps would hold the disk space."""
        self.mapped.drop_where(FileMap.was_removed if names is None else lambda one: one.is_among(names))
