"""One version of a dataset, open for reading in any process that it is passed to."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.util import Finalize

import numpy as np

from objds.cache import offline
from objds.cache.lease import Lease
from objds.config import DataConfig
from objds.config.data import require_config
from objds.errors import CacheError, ConfigError
from objds.fetching.backend import Backend, closed
from objds.fetching.blocks import Blocks
from objds.fetching.cached import CachedRows
from objds.fetching.columns import Buffers, Plan
from objds.fetching.edited import EditedRows
from objds.fetching.in_memory import MemoryCopies
from objds.fetching.on_disk import DiskCopies
from objds.fetching.options import Options
from objds.fetching.parts import all_rows_of
from objds.fetching.patches import Patches
from objds.fetching.placement import EditedShards, Placement
from objds.fetching.shards import ShardSet
from objds.fetching.stats import Stats
from objds.format.arrays import Column
from objds.format.commit import DATASET, RUN
from objds.format.digest import checked_bytes
from objds.format.entries import Shard, StoredFile
from objds.format.history import History
from objds.format.layout import rows_in_a_block
from objds.format.links.sources import Sources
from objds.format.numbering import RowIds
from objds.format.shard_reader import preload_readers
from objds.format.snapshot import Snapshot, require_declared, snapshot_of
from objds.locks import is_held_here
from objds.process import PerProcess, no_fork
from objds.schema import DataAttribute
from objds.store import Store

_CLOSE_WAIT_SECONDS = 2.0

# A caller may keep a file's path and drop the reader.
_with_paths_out: set["RowStorage"] = set()


def open_storage(config: DataConfig, version: int | str | None, options: Options) -> "RowStorage":
    require_config(config)
    if options.offline and options.index:
        raise ConfigError("offline=True reads from the cache, and index=True from the store. Choose one.")
    store = config.store(options.timeout)
    if store.in_place:  # A folder needs no server in the first place.
        options = replace(options, offline=False)
    history = offline.recall(options.cache, store) if options.offline else config.history(options.timeout)
    if options.offline and version is None:
        version = offline.kept_version(options.cache, history)
    snapshot = snapshot_of(history, version)
    if snapshot.kind == RUN:
        raise ConfigError(f"{store.url()} holds checkpoints, not rows. Open it with objds.torch.Checkpoints.")
    if snapshot.kind != DATASET:
        raise ConfigError(f"{store.url()} is a sample log, not a dataset. Open it with objds.SampleLog.")
    if config.attributes is not None:
        require_declared(tuple(config.attributes), history, snapshot)
    sources = config.sources(options.timeout)
    if not options.offline:
        sources.require_allowed(snapshot.shards)
    preload_readers(snapshot.shards)
    storage = RowStorage(history.store, snapshot, options, sources)
    if not options.index:
        storage.cache()  # The lease starts now, so that one job spans the workers of all epochs.
        if not (options.clear or options.offline or store.in_place):
            offline.remember(options.cache, history, snapshot)
    return storage


class RowStorage:
    """Pickles as its settings and its version. Each process opens its own maps, sockets and threads."""

    def __init__(self, store: Store, snapshot: Snapshot, options: Options, sources: Sources) -> None:
        self.store, self.snapshot, self.options, self._sources = store, snapshot, options, sources
        placement = Placement(store, snapshot.contents, sources) if snapshot.contents.is_edited else None
        self.stored = (
            placement.files if placement else ShardSet(store, snapshot.schema, snapshot.shards, sources)
        )
        """Every object that holds values, end to end."""
        self.stats = Stats()
        self._backend: PerProcess[Backend] = PerProcess()
        self._files: PerProcess[CachedRows] = PerProcess()
        self._cache: PerProcess[DiskCopies] = PerProcess()
        self._closed = False
        self.mask = snapshot.mask(store, self.side_table)
        self.shards = EditedShards(placement, self.mask) if placement else self.stored
        """The shards, in global rows."""

    @property
    def cached_sizes(self) -> np.ndarray:
        """The bytes that each shard takes in this reader's cache."""
        sizes: np.ndarray = self.shards.cached_sizes * (not self.options.index)
        return sizes

    @property
    def values_sizes(self) -> np.ndarray:
        return self.shards.values_sizes

    @property
    def is_shared(self) -> bool:
        return not self.options.index

    def chunk_rows(self, shard: int) -> int:
        if not (entry := self.stored.entries[shard]).linked:
            return 1
        table = self.files().table(shard)
        largest = int(np.argmax(table.sizes))
        return rows_in_a_block(table, largest, self.stored.run_of(shard).arrays[largest], entry.rows)

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None, planned: bool = False) -> list[Column]:
        """The columns of global rows, which must be in range. With `planned`, only a planner starts downloads."""
        if not len(rows):
            return plan.gather(Blocks(self.shards, self.stats), rows, rows)
        return self.backend().read(plan, rows, out, not planned)

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        """Read a few columns of many shards. Uncached rows are fetched by range, and not kept."""
        return self.read(plan, rows, planned=True)

    def snapshot_at(self, version: int) -> Snapshot:
        """An earlier version, though `gc` may have removed its shards."""
        options = self.options
        history = (
            offline.recall(options.cache, self.store) if options.offline else History(self.store).update()
        )
        return snapshot_of(history, version, even_retired=True)

    def with_snapshot(self, snapshot: Snapshot) -> "RowStorage":
        other = RowStorage(self.store, snapshot, self.options, self._sources)
        other.stats = self.stats
        return other

    def edits_of(self, attribute: DataAttribute) -> tuple[np.ndarray, np.ndarray]:
        """For each shard: whether it was written with this attribute, and whether an edit has given it values since."""
        contents = self.snapshot.contents
        kept, sizes = contents.storage[attribute.name], [shard.rows for shard in contents.shards]
        has, edited, ends = np.zeros(len(sizes), bool), np.zeros(len(sizes), bool), np.cumsum(sizes)
        for era in contents.eras:
            has[era.first :] = kept.identity in era.attributes
        for file in kept.files:
            edited[ends.searchsorted(file.first, "right") : ends.searchsorted(file.stop) + 1] = True
        if patch := Patches(contents, self.store, self.side_table).of(attribute):
            edited[ends.searchsorted(patch.rows, "right")] = True
        return has, edited

    def file_path(self, file: StoredFile) -> str:
        """A checked copy, which lasts until `close` or the end of the process."""
        _with_paths_out.add(self)
        return self.cache().file_path(file)

    def side_table(self, file: Shard | StoredFile) -> bytes:
        """A side table's or a patch's checked bytes. Cached mode keeps it like a file, so it opens offline too."""
        return _contents(self.store, self.options, None if self.options.index else self.cache(), file)

    def prefetch(self, shards: np.ndarray, attributes: Sequence[DataAttribute]) -> None:
        """Download and check all files, and each whole object that holds these attributes of these shards."""
        located = self.shards.located(attributes, all_rows_of(self.shards, shards))
        numbers = [shards[:0], *(runs.cut_at(self.stored.ends)[1] for _, runs in located)]
        self.files().prefetch(np.unique(np.concatenate(numbers)).tolist())
        for file in self.snapshot.contents.side_objects():
            self.cache().file_path(_as_file(file))

    @cached_property
    def row_ids(self) -> RowIds:
        return self.snapshot.row_ids(self.store, self.side_table)

    def ids_of(self, rows: np.ndarray) -> np.ndarray:
        return self.row_ids.of(self.mask.stored(rows))

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The global row of each id, or -1."""
        stored = self.row_ids.stored(ids)
        return np.where((stored < 0) | self.mask.holds(stored), -1, self.mask.rows_before(stored))

    @property
    def gaps(self) -> np.ndarray:
        """The global rows that were not written straight after the row before them, in order."""
        return np.union1d(self.mask.gaps, self.mask.rows_before(self.row_ids.breaks))

    def backend(self) -> Backend:
        if self._closed:
            raise closed(self.stored)
        return self._backend.value or self._backend.get(self._open_backend)

    def files(self) -> CachedRows:
        """The backend of the stored objects, before any edits."""
        if self._closed:
            raise closed(self.stored)
        return self._files.value or self._files.get(self._open_files)

    def cache(self) -> DiskCopies:
        """The cache on disk, which index mode uses too for the dataset's files."""
        if self._closed:
            raise closed(self.stored)
        return self._cache.value or self._cache.get(self._open_cache)

    def close(self) -> None:
        self._closed = True
        _with_paths_out.discard(self)
        for opened in (self._files.value, self._cache.value):
            if opened is not None:
                opened.close()

    def _open_backend(self) -> Backend:
        if not isinstance(self.shards, EditedShards):
            return self.files()
        # Not a method: the backend must not keep this alive.
        fetch = partial(_contents, self.store, self.options, None if self.options.index else self.cache())
        return EditedRows(self.files(), self.shards, Patches(self.snapshot.contents, self.store, fetch))

    def _open_files(self) -> CachedRows:
        copies = (
            MemoryCopies(self.stored, Blocks(self.stored, self.stats)) if self.options.index else self.cache()
        )
        files = CachedRows(copies, self.stats, self.options, self.snapshot.name)
        weakref.finalize(self, files.downloads.abandon).atexit = False
        return files

    def _open_cache(self) -> DiskCopies:
        options = self.options
        lease = Lease(options.cache, self.snapshot.dataset_id, options.cache_limit, keep=not options.clear)
        copies = DiskCopies(self.stored, Blocks(self.stored, self.stats), lease, self.stats, options.offline)
        # Unlike atexit, this runs in multiprocessing's children too, and after a loader's workers have ended.
        close = Finalize(None, copies.close, exitpriority=-1)
        weakref.finalize(self, _close_dropped, close, os.getpid()).atexit = False
        return copies


def _contents(store: Store, options: Options, cache: DiskCopies | None, entry: Shard | StoredFile) -> bytes:
    if cache is not None:
        try:
            with open(cache.file_path(_as_file(entry)), "rb") as copy:
                return copy.read()
        except CacheError:  # Anchors may be larger than a cache that is sized for a few shards.
            if options.offline:
                raise
    return bytes(checked_bytes(store, entry.key, entry.size, entry.digest))


def _as_file(entry: Shard | StoredFile) -> StoredFile:
    return (
        entry if isinstance(entry, StoredFile) else StoredFile("patch", entry.key, entry.size, entry.digest)
    )


def _close_dropped(close: Callable[[], object], pid: int) -> None:
    """Close on another thread: the collector may call this while the current thread holds the cache's lock."""
    if os.getpid() == pid:
        with suppress(RuntimeError):  # The interpreter is ending, and has closed it already.
            thread = threading.Thread(target=close, name="objds-close")
            thread.start()
            thread.join(0 if is_held_here(no_fork) else _CLOSE_WAIT_SECONDS)  # Closing needs that lock too.
