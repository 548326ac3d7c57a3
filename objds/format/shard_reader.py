"""Opens a whole shard that is at hand: checks it with HDF5, and finds or decodes its arrays."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash

from objds.format.arrays import Column, StoredArray, columns_of, stored_arrays
from objds.format.codecs import preload_codecs
from objds.format.digest import damaged
from objds.format.entries import SEAL_BYTES, Shard
from objds.format.table import ArrayBlocks, BlockTable
from objds.locks import reading_lock
from objds.process import forks_delayed, preload
from objds.schema import Schema
from objds.store import Bytes

# On Windows, HDF5's windows driver is its default, and h5py has no name for it.
_DRIVER = None if os.name == "nt" else "sec2"
_READ_BYTES = 2**18
SEALED = "sealed:"
"""The prefix of a digest that stands for a self-checked section.

Such a section ends with its own digest, of the text after this prefix and of its other bytes.
"""

# Beside a thread that runs Python, downloads that queue for h5py's own lock would get through a few a second.
_checking = reading_lock(crowded=True)


def expand(stored: Bytes, shard: Shard, arrays: Sequence[StoredArray], where: str) -> Iterator[Bytes]:
    """The cached form of a compressed shard, in pieces. Trust none until the last has come."""
    view = memoryview(stored)
    table = BlockTable(view[shard.table_offset :], shard, arrays, where)
    hasher = xxhash.xxh3_128()
    for array, blocks in enumerate(table.blocks):
        for block, (offset, size, _) in enumerate(blocks.records.tolist()):
            values = table.decode(array, block, view[offset : offset + size])
            hasher.update(values)
            yield values
    if hasher.hexdigest() != shard.values_digest:
        raise damaged(where, "its decoded values do not match its commit")
    yield view[shard.table_offset :]


def decode_shard(stored: Bytes, shard: Shard, schema: Schema, where: str) -> dict[str, Column]:
    """All columns of a shard that is in memory."""
    view = memoryview(stored)
    table = BlockTable(view[shard.table_offset :], shard, stored_arrays(schema), where)
    data = []
    for array, blocks in enumerate(table.blocks):
        places = enumerate(blocks.records.tolist())
        values = b"".join(table.decode(array, block, view[at : at + size]) for block, (at, size, _) in places)
        data.append(np.frombuffer(values, np.uint8))
    return columns_of(data, shard.rows, schema)


def file_matches(file: BinaryIO, parts: Sequence[tuple[int, str]]) -> bool:
    """Whether a file begins with these stretches, each given by size and digest."""
    for remaining, digest in parts:
        hasher, is_sealed = xxhash.xxh3_128(), digest.startswith(SEALED)
        if is_sealed:
            hasher.update(digest.removeprefix(SEALED).encode())
            remaining -= SEAL_BYTES
        while remaining and (piece := file.read(min(remaining, _READ_BYTES))):
            hasher.update(piece)
            remaining -= len(piece)
        if hasher.hexdigest().encode() != (file.read(SEAL_BYTES) if is_sealed else digest.encode()):
            return False
    return True


def preload_readers(shards: Iterable[Shard]) -> None:
    preload("h5py")
    preload("numpy.ma")  # `np.unique` imports it.
    preload_codecs({shard.codec for shard in shards})


def check_with_driver(
    path: str, blocks: list[ArrayBlocks], arrays: Sequence[StoredArray], where: str
) -> None:
    """Check that HDF5 finds the arrays at the bytes that the table names. It reads no value and no attribute."""
    # h5py, because PyTables unpickles the attributes of a file that it opens.
    h5py = preload("h5py")
    with forks_delayed(), _checking:
        try:
            file = _open(h5py, path)
        except OSError as error:
            if error.errno is not None:
                raise
            raise damaged(where, "it is not an HDF5 file") from error
        try:
            for array, array_blocks in zip(arrays, blocks, strict=True):
                if not _agrees(h5py, file.id, array, array_blocks):
                    raise damaged(where, f"{array.path} is not stored in the file itself as its schema says")
        finally:
            file.close()


def _open(h5py: Any, path: str) -> Any:
    try:
        return h5py.File(path, "r", driver=_DRIVER, locking=False)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
    # The user has it open too, and HDF5 wants the same flags each time.
    return h5py.File(path, "r", driver=_DRIVER)


def declared_dataset(h5py: Any, file: Any, array: StoredArray, blocks: ArrayBlocks) -> Any:
    """An array's low-level HDF5 dataset, or None unless it lies in this file with its declared shape and type."""
    path = b""
    for part in array.path.encode().split(b"/")[1:]:
        path += b"/" + part
        # Any other link could lead out of this file.
        if file.links.get_info(path).type != h5py.h5l.TYPE_HARD:
            return None
    dataset = h5py.h5d.open(file, path)
    settings = dataset.get_create_plist()
    if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
        return None
    shape = (blocks.size // array.entry_bytes, *array.entry_shape)
    return dataset if dataset.shape == shape and dataset.dtype == array.dtype else None


def _agrees(h5py: Any, file: Any, array: StoredArray, blocks: ArrayBlocks) -> bool:
    try:
        dataset = declared_dataset(h5py, file, array, blocks)
        return dataset is not None and (not blocks.size or dataset.get_offset() == blocks.offset)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError):
        return False
