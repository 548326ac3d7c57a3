"""Plans that take long to work out. Each is a file of 32-bit words, which ends with their checksum."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from objds.cache.folder import PART, CacheFolder
from objds.cache.locks import LockedFile, owned_name, remove_if_unlocked
from objds.format.keys import ID

_MOST_A_DATASET = 16
_MAPPED_FROM = 16 * 2**20  # A map holds a file descriptor, and a mix may have a thousand plans.
_CHECKSUM_BYTES = 16
_CHUNK_BYTES = 4 * 2**20
_POLL_SECONDS = 0.05


class CachedPlan:
    """Of the processes that need a plan at once, one makes it. A missing or damaged one is made again."""

    def __init__(
        self, folder: CacheFolder, dataset_id: str, key: str, make: Callable[[], Iterable[np.ndarray]]
    ) -> None:
        self._folder, self._dataset_id, self._key, self._make = folder, dataset_id, key, make
        self._path = os.path.join(plans_folder(folder), f"{dataset_id}-{key}")
        with folder.clear_errors():
            folder.create()
            os.makedirs(plans_folder(folder), exist_ok=True)
            self.words = self._obtain()

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedPlan, (self._folder, self._dataset_id, self._key, self._make)

    def _obtain(self) -> np.ndarray:
        part, seen, deadline = self._path + PART, None, 0.0
        while (words := self._load(self._path)) is None:
            if (file := LockedFile.try_open(part)) is not None:
                return self._write(file)
            with suppress(FileNotFoundError):
                if (size := os.stat(part).st_size) != seen:
                    seen, deadline = size, time.monotonic() + self._folder.timeout
            if seen is not None and time.monotonic() > deadline:  # Its maker may be suspended.
                part = f"{self._path}.{owned_name()}{PART}"
            time.sleep(_POLL_SECONDS)
        with suppress(OSError):
            os.utime(self._path)
        return words

    def _write(self, file: LockedFile) -> np.ndarray:
        try:
            if (words := self._load(self._path)) is not None:  # Made between the look and the lock.
                return words
            # Where locks don't reach, two may write this file at once, so what counts is the check of it.
            hasher = xxhash.xxh3_128(self._key.encode())
            with open(file.descriptor, "wb", closefd=False) as target:
                for some in self._make():
                    hasher.update(some.data)
                    target.write(some.data)
                    target.flush()
                target.write(hasher.digest())
                target.truncate()
            if (words := self._load(file.path)) is None:
                raise OSError(f"{file.path} changed while it was written")
            file.rename(self._path)
        finally:
            if file.is_open:
                file.remove()
        self._remove_oldest()
        return words

    def _load(self, path: str) -> np.ndarray | None:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            size, hasher = (
                os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES,
                xxhash.xxh3_128(self._key.encode()),
            )
            for done in range(0, size, _CHUNK_BYTES):
                hasher.update(file.read(min(_CHUNK_BYTES, size - done)))
            if file.read() == hasher.digest():
                file.seek(0)
                if size < _MAPPED_FROM:
                    return np.frombuffer(file.read(size), "<u4")
                return np.asarray(np.memmap(file, "<u4", "r", shape=size // 4))
        return None

    def _remove_oldest(self) -> None:
        paths = plans_of(self._folder).get(self._dataset_id, [])
        with suppress(OSError):
            for path in sorted(paths, key=os.path.getmtime)[:-_MOST_A_DATASET]:
                remove_if_unlocked(path)


def plans_folder(folder: CacheFolder) -> str:
    return os.path.join(folder.user_path, "plans")


def plans_of(folder: CacheFolder) -> dict[str, list[str]]:
    """The paths of each dataset's plans, by its id."""
    found: dict[str, list[str]] = {}
    with suppress(FileNotFoundError), os.scandir(plans_folder(folder)) as entries:
        for entry in entries:
            if ID.fullmatch(dataset_id := entry.name.partition("-")[0]):
                found.setdefault(dataset_id, []).append(entry.path)
    return found
