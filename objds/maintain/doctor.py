"""Tries a store and the cache as a job would, and says what to do about whatever fails."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from objds.amounts import size_text
from objds.cache.folder import CacheFolder
from objds.cache.locks import try_lock
from objds.cache.network import network_file_system
from objds.config import DataConfig
from objds.errors import AccessError, IntegrityError, NotFoundError, ObjdsError
from objds.format import keys
from objds.format.commit import DATASET
from objds.format.history import History
from objds.format.publish import require_create_if_absent
from objds.maintain.cold_read import COLD_SECONDS, time_cold_read
from objds.maintain.inventory import own_objects
from objds.sources.reader import Reader
from objds.store import ObjectInfo, Range, Store

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"

_TEST_BYTES = 16 * 2**20
_RANGE_BYTES = 2 * 2**20
_MOST_RANGES = 32
_FOLDERS_SEARCHED = 20
_LATENCY_SAMPLES = 9
_FAR_SECONDS = 0.1
_SLOW_BYTES_A_SECOND = 20e6
_LITTLE_ROOM = 2**30
_ANOTHER_CACHE = "Point OBJDS_CACHE or cache_folder_path at"


class Finding(NamedTuple):
    check: str
    status: str
    detail: str
    """What was seen and, unless all is well, the remedy."""


def examine_store(store: Store, write: bool) -> Iterator[Finding]:
    """Check a store, without making a bucket or folder. With `write`, it stores test objects and removes them."""
    shards: list[ObjectInfo] = []
    listed = _attempt("list", lambda: _list(store, shards))
    yield from (Finding(name, OK, value) for name, value in store.connection().items())
    yield listed
    if listed.status == FAILED:
        return
    if not write:
        yield from _read(store, shards)
        return
    # Named like a write's file, so that in a dataset `objds gc` removes it if this process is killed.
    test_key, data = keys.file_key(keys.new_id(), 0), os.urandom(_TEST_BYTES)
    try:
        yield (written := _attempt("write", lambda: _write(store, test_key, data), denial=WARNING))
        can_write = written.status == OK
        yield from _read(store, shards or [ObjectInfo(test_key, len(data), 0)] * can_write)
        if can_write:
            yield _attempt("racing create", lambda: _race(store))
            yield _attempt("delete", lambda: _delete(store, test_key))
    finally:
        with suppress(ObjdsError):
            store.delete([test_key])


def examine_dataset(config: DataConfig, folder: CacheFolder, timeout: float) -> Iterator[Finding]:
    """Time a cold read. It yields nothing unless there is a dataset that a job would download."""
    store = config.store(timeout)
    with suppress(ObjdsError):  # `examine_store` has said what is wrong with the store.
        if not store.in_place and History(store).update().kind == DATASET:
            yield _attempt("cold read", lambda: _cold_read(config, folder, timeout))


def examine_cache(folder: CacheFolder) -> Iterator[Finding]:
    yield (disk := _attempt("cache", lambda: _cache_disk(folder)))
    if disk.status != FAILED:
        yield _attempt("cache locks", lambda: _cache_locks(folder))


def _attempt(check: str, run: Callable[[], tuple[str, str]], denial: str = FAILED) -> Finding:
    try:
        return Finding(check, *run())
    except ObjdsError as error:  # Its message names the remedy.
        return Finding(check, denial if isinstance(error, AccessError) else FAILED, str(error))


def _list(store: Store, shards: list[ObjectInfo]) -> tuple[str, str]:
    """Adds some shards of a dataset at or just below the root to `shards`."""
    if store.in_place and not os.path.isdir(store.url()):
        raise NotFoundError(f"There is no folder {store.url()}. A bucket is written s3://bucket/prefix.")
    names = list(store.folders())
    for name in ["", *names[:_FOLDERS_SEARCHED]]:
        with suppress(ObjdsError):  # Such as a name that no dataset has, or one that others own.
            found = islice(own_objects(store.child(name), keys.SHARDS), _MOST_RANGES)
            shards += [one._replace(key=f"{name}/{one.key}".lstrip("/")) for one in found if one.size]
        if shards:
            break
    return OK, f"{store.url()} holds {len(names):,} folder{'s' * (len(names) != 1)}"


def _write(store: Store, key: str, data: bytes) -> tuple[str, str]:
    start = time.perf_counter()
    store.put(key, [data])
    seconds = time.perf_counter() - start
    if store.get(key, len(data)) != data:
        raise IntegrityError(f"{store.url(key)} came back changed. Look for a faulty proxy, network or disk.")
    return OK, f"{_speed(len(data), seconds)} in one upload, and it reads back the same"


def _read(store: Store, objects: list[ObjectInfo]) -> Iterator[Finding]:
    if not objects:
        yield Finding("read", SKIPPED, "There is nothing to read here. Name a dataset, or a prefix with one.")
        return
    yield (read := _attempt("read", lambda: _first_byte(store, objects[0].key)))
    if read.status == OK:
        yield _attempt("latency", lambda: _latency(store, objects[0]))
        yield _attempt("throughput", lambda: _throughput(store, objects))


def _first_byte(store: Store, key: str) -> tuple[str, str]:
    store.get_ranges([Range(key, 0, 1)])
    return OK, store.url(key)


def _latency(store: Store, one: ObjectInfo) -> tuple[str, str]:
    times = []
    for sample in range(_LATENCY_SAMPLES):
        start = time.perf_counter()
        store.get_ranges([Range(one.key, sample * one.size // _LATENCY_SAMPLES, 1)])
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    seen = f"{1000 * median:.1f} ms for a small read, the median of {_LATENCY_SAMPLES}"
    if median > _FAR_SECONDS:
        return WARNING, f"{seen}. Read through the cache, not with index=True, or copy the data nearer."
    return OK, seen


def _throughput(store: Store, objects: list[ObjectInfo]) -> tuple[str, str]:
    every = (
        Range(one.key, offset, min(_RANGE_BYTES, one.size - offset))
        for one in objects
        for offset in range(0, one.size, _RANGE_BYTES)
    )
    ranges, start = list(islice(every, _MOST_RANGES)), time.perf_counter()
    size = sum(map(len, store.get_ranges(ranges)))
    seconds = time.perf_counter() - start
    seen = f"{_speed(size, seconds)} in {len(ranges)} ranged read{'s' * (len(ranges) != 1)}"
    if size >= _TEST_BYTES and size / seconds < _SLOW_BYTES_A_SECOND:
        return WARNING, f"{seen}. Run `objds pull` before training, or copy the data nearer."
    return OK, seen


def _cold_read(config: DataConfig, folder: CacheFolder, timeout: float) -> tuple[str, str]:
    """Time a read through an empty cache on the cache's disk, which leaves other jobs' files alone."""
    with folder.clear_errors():
        folder.create()
        scratch = tempfile.TemporaryDirectory(dir=folder.path, ignore_cleanup_errors=True)
    with scratch, Reader(config, cache_folder_path=scratch.name, timeout=timeout, progress=False) as reader:
        if not len(reader):
            return SKIPPED, "The dataset has no rows."
        first, rate = time_cold_read(reader)
    seen = f"The first shuffled batch took {f'{first:.2f}' if first else f'over {COLD_SECONDS:g}'} s."
    if rate is None:
        return OK, f"{seen} The download was too short to tell a node's rate."
    seen += f" One node can expect about {size_text(rate)}/s, as this process got."
    if rate < _SLOW_BYTES_A_SECOND:
        return WARNING, f"{seen} Run `objds pull` before training, or copy the data nearer."
    return OK, seen


def _race(store: Store) -> tuple[str, str]:
    require_create_if_absent(store)
    if store.atomic_create:  # by means that its file system may lack
        key = keys.file_key(keys.new_id(), 0)
        store.create(key, b"")
        store.delete([key])
        return OK, "hard links keep writers apart"
    return OK, "only one won, which is evidence and no proof"


def _delete(store: Store, key: str) -> tuple[str, str]:
    store.delete([key])
    return OK, "the test object is removed"


def _cache_disk(folder: CacheFolder) -> tuple[str, str]:
    with folder.clear_errors():
        folder.create()
        with tempfile.TemporaryFile(dir=folder.path) as file:
            data, start = os.urandom(_TEST_BYTES), time.perf_counter()
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            seconds = time.perf_counter() - start
        free = shutil.disk_usage(folder.path).free
    seen = f"{folder.root} has {size_text(free)} free, and wrote {_speed(len(data), seconds)}"
    if kind := network_file_system(folder.root):
        return WARNING, f"{seen}. It is on a network file system ({kind}). {_ANOTHER_CACHE} a local disk."
    if free < _LITTLE_ROOM:
        return WARNING, f"{seen}. Run `objds cache clear`. Or: {_ANOTHER_CACHE} a larger disk."
    return OK, seen


def _cache_locks(folder: CacheFolder) -> tuple[str, str]:
    with folder.clear_errors(), tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        path = os.path.join(scratch, "lock")
        with open(path, "wb") as first, open(path, "r+b") as second:
            exclusive = try_lock(first.fileno()) and not try_lock(second.fileno())
    if exclusive:
        return OK, "a lock keeps out a second taker on this host"
    return WARNING, (
        "This file system has no working locks, so processes may download a shard twice and exceed cache_limit. "
        f"{_ANOTHER_CACHE} a local disk."
    )


def _speed(size: int, seconds: float) -> str:
    return f"{size_text(size)} at {size_text(size / seconds)}/s"
