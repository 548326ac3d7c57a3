"""This process's way to the cached copies of a version's shards and files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from objds.cache import evictions
from objds.cache.lease import Item, Lease, Outcome
from objds.cache.mapping import Mapping
from objds.errors import CacheError, NotFoundError
from objds.fetching.mapped import MappedShards
from objds.fetching.shards import ShardSet
from objds.fetching.stats import BYTES, REQUESTS, Stats
from objds.format.digest import checked_stream
from objds.format.entries import Shard, StoredFile
from objds.format.layout import Fetcher, kind_of
from objds.format.links.chunks import ChunkReader
from objds.format.refetch import with_refetch
from objds.store import Bytes, Range, Store


class LocalShards:
    def __init__(self, shards: ShardSet, lease: Lease, stats: Stats, offline: bool) -> None:
        self.lease, self.mapped = lease, MappedShards(shards)
        self.bar: Any = None
        self._shards, self._stats, self._offline = shards, stats, offline
        self._places: dict[int, tuple[list[int], list[int]]] = {}
        self._watching = False

    def name(self, number: int) -> str:
        shard = self._shards.entries[number]
        return shard.digest + kind_of(shard).ending

    def item(self, number: int) -> Item:
        shard = self._shards.entries[number]
        path = None if shard.compressed else self._shards.store.local_path(shard.key)
        return Item(
            self.name(number), self._shards.layout(number).cached_parts(), None if path is None else str(path)
        )

    def ensure(self, number: int, urgent: bool) -> Outcome:
        """Bring a shard into the cache, or check the copy that is there."""
        item, shards = self.item(number), self._shards
        fetcher = Fetcher(self.download, ChunkReader(shards.store, shards.sources, self._get_ranges))
        fetch = partial(shards.layout(number).cached_form, fetcher)
        return with_refetch(lambda: self.lease.ensure(item, fetch, urgent))

    def download_memory(self, number: int) -> int:
        return self._shards.layout(number).download_memory(self._shards.store)

    def open(self, number: int) -> bool:
        """Map a shard, if it is cached and checked."""
        item, shard = self.item(number), self._shards.entries[number]
        if not (item.in_place or self._watching):
            self._watching = True
            evictions.watch(self.lease.folder, self._drop_evicted_maps)
        mapping = self.lease.map(item)
        if mapping is None:
            return False
        if number not in self._places:
            table = mapping.tail(shard.table_size)
            try:
                with self.lease.folder.clear_errors():
                    places = self._shards.layout(number).locate(mapping.path, table)
            except OSError:
                if mapping.was_removed():  # HDF5 looks the file up by name more than once.
                    return False
                raise
            self._places[number] = places
        self.mapped.add(number, mapping, *self._places[number])
        if mapping.was_removed():  # The watcher may have looked before this map was listed.
            self.mapped.drop(number)
        return bool(self.mapped.present[number])

    def download(self, entry: Shard | StoredFile) -> Iterator[Bytes]:
        store = self._shards.store
        if self._offline:
            raise self.not_cached(entry.key)
        self._stats.add(REQUESTS, 1)
        with closing(checked_stream(store, entry.key, entry.size, entry.digest)) as pieces:
            for piece in pieces:
                self._count(len(piece))
                yield piece

    def absent(self, numbers: Iterable[int]) -> list[int]:
        """Those that have no copy, checked or not."""
        items = ((number, self.item(number)) for number in numbers)
        return [
            number for number, item in items if item.in_place or not os.path.exists(self.lease.path(item))
        ]

    def missing_pins(self) -> int | None:
        """The stored bytes of the shards that the node's loaders will read and lack. None without such pins."""
        if not (pins := self.lease.all_pins()):
            return None if self._shards.cached_sizes.any() else 0
        pinned = (number for number in range(len(self._shards.entries)) if self.name(number) in pins)
        return sum(self._shards.entries[number].download_size for number in self.absent(pinned))

    def held_up(self, what: str) -> CacheError:
        return CacheError(
            f"Another process has kept {what} from the cache for {self.lease.folder.timeout:g} s; it may be "
            "suspended. Resume or end it, or raise timeout."
        )

    def not_cached(self, key: str) -> NotFoundError:
        return NotFoundError(
            f"{self._shards.store.url(key)} is not in the cache at {self.lease.folder.root}, or is damaged there, and "
            "offline=True. Run `objds pull` while the store can be reached."
        )

    def close(self) -> None:
        self._watching = True  # For good.
        evictions.unwatch(self.lease.folder, self._drop_evicted_maps)
        self.mapped.drop_where(lambda _: True)
        self.lease.release()

    def _get_ranges(self, store: Store, ranges: Sequence[Range]) -> Sequence[Bytes]:
        self._stats.add(REQUESTS, len(ranges))
        bodies = store.get_large_ranges(ranges)
        self._count(sum(map(len, bodies)))
        return bodies

    def _count(self, size: int) -> None:
        self._stats.add(BYTES, size)
        if (bar := self.bar) is not None:
            bar.update(size)

    def _drop_evicted_maps(self, names: set[str] | None) -> None:
        """An idle worker must let go too, or its maps would hold the disk space."""
        if names is None:
            self.mapped.drop_where(Mapping.was_removed)
        else:
            self.mapped.drop_files(names)
