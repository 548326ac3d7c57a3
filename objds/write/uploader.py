"""Uploads the shards and files of one attempt to write. Publishes nothing."""

import itertools
import mmap
import os
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from objds.errors import DataError, NotFoundError
from objds.format import keys
from objds.format.arrays import StoredArray
from objds.format.digest import digest_of
from objds.format.entries import Shard, StoredFile
from objds.format.hdf5_writer import preload_writers
from objds.format.shard_writer import encode_shard
from objds.store import Bytes, Store
from objds.write.packer import FilledShard


class Uploader:
    """Encodes and uploads shards as transfers. `submit` waits until there is room for one more."""

    def __init__(
        self,
        store: Store,
        compressor: dict[str, Any],
        *,
        workers: int | None = None,
        inmemory: bool = True,
        part_size: int | None = None,
        bar: Any = None,
        attempt: str | None = None,
    ) -> None:
        """Uploaders that share an `attempt` number their objects at random, to keep out of each other's way."""
        if compressor:  # Without one it uploads only files and tables.
            preload_writers(compressor)
        self.attempt = attempt or keys.new_id()
        self._store, self._compressor, self._inmemory, self._part_size = (
            store,
            compressor,
            inmemory,
            part_size,
        )
        self._bar = bar
        self._transfers = store.traffic.uploads(workers)
        self._numbers = iter(keys.random_number, None) if attempt else itertools.count()
        self._shards: list[Future[Shard]] = []
        self._running: set[Future[Shard]] = set()

    def submit(self, arrays: Sequence[StoredArray], packed: FilledShard) -> None:
        memory = sum(array.nbytes for array in packed.data)
        self._wait_until_at_most(self._transfers.at_once(memory) - 1)
        key = keys.shard_key(self.attempt, next(self._numbers))
        future = self._transfers.submit(partial(self._upload, key, arrays, packed), memory)
        self._shards.append(future)
        self._running.add(future)

    def raise_errors(self) -> None:
        """Raise what went wrong in a worker, if anything has."""
        for future in [future for future in self._running if future.done()]:
            future.result()
            self._running.remove(future)

    def finish(self) -> list[Shard]:
        """Wait for all uploads, and give their entries in the order submitted."""
        self._wait_until_at_most(0)
        return [future.result() for future in self._shards]

    def put_bytes(self, name: str, data: Bytes, extra: dict[str, Any] | None = None) -> StoredFile:
        """Upload a file's contents or a side table now."""
        file = StoredFile(
            name, keys.file_key(self.attempt, next(self._numbers)), len(data), digest_of([data]), extra
        )
        self._store.put(file.key, [data], self._part_size)
        self._count(file.size)
        return file

    def put_file(self, name: str, path: str | os.PathLike[str]) -> StoredFile:
        with _contents(name, path) as data:
            file = self.put_bytes(name, data)
            if digest_of([data]) != file.digest:
                raise DataError(
                    f"File {name!r}: {os.fspath(path)!r} changed while it was uploaded. Save it again."
                )
        return file

    def _wait_until_at_most(self, running: int) -> None:
        # Each upload ends by itself, within the store's timeout of its last progress.
        self.raise_errors()
        while len(self._running) > running:
            wait(self._running, timeout=0.5, return_when=FIRST_COMPLETED)
            self.raise_errors()

    def _upload(self, key: str, arrays: Sequence[StoredArray], packed: FilledShard) -> Shard:
        shard, parts = encode_shard(key, packed.rows, arrays, packed.data, self._compressor, self._inmemory)
        packed.data.clear()  # So that a worker holds one copy of its shard while it uploads.
        self._store.put(key, parts, self._part_size)
        self._count(shard.size)
        return shard

    def _count(self, size: int) -> None:
        if self._bar is not None:
            self._bar.update(size)


@contextmanager
def _contents(name: str, path: Any) -> Iterator[Bytes]:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise DataError(f"File {name!r}: expected a path, got {path!r:.80}.")
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise DataError(
                f"File {name!r}: {os.fspath(path)!r} is not a regular file. Save its files one by one."
            )
        with open(path, "rb") as file:
            empty = not os.fstat(file.fileno()).st_size
            data: Bytes = b"" if empty else memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        raise NotFoundError(f"File {name!r}: there is no {os.fspath(path)!r}.") from None
    except OSError as error:
        raise DataError(f"File {name!r} can't be read: {error}.") from None
    yield data
