"""Turns a shard's arrays into an HDF5 file, with PyTables."""

import io
import keyword
import mmap
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from objds.errors import CacheError
from objds.format.arrays import StoredArray
from objds.format.codecs import NONE, codec_of, encode_block
from objds.format.digest import block_checksum, digest_of
from objds.format.entries import Shard
from objds.format.keys import new_id
from objds.format.table import ArrayBlocks, encode_table
from objds.process import no_fork
from objds.store import Bytes

_PLAIN_BLOCK_BYTES = 16 * 1024
_CHUNK_BYTES = 64 * 1024
_FILE_DRIVER = "H5FD_WINDOWS" if os.name == "nt" else "H5FD_SEC2"
_PYTABLES_OPTIONS = {"pytables_sys_attrs": False, "max_group_width": 2**20, "buffer_times": 2**30}


class _Blocked(NamedTuple):
    array: StoredArray
    data: np.ndarray
    block_size: int
    blocks: list[Bytes]


def encode_shard(
    key: str,
    rows: int,
    arrays: Sequence[StoredArray],
    data: Sequence[np.ndarray],
    compressor: dict[str, Any],
    inmemory: bool,
) -> tuple[Shard, list[Bytes]]:
    """The entry and the bytes of a shard. `data` is each array as flat uint8, and is not kept."""
    codec = codec_of(compressor)
    # Compressing and hashing run here, outside the lock that HDF5 needs, so that threads share them.
    blocked = [_cut(array, flat, compressor) for array, flat in zip(arrays, data, strict=True)]
    write = _write_in_memory if inmemory else _write_on_disk
    image, offsets = write(blocked, compressor)
    table = encode_table([_describe(*pair) for pair in zip(blocked, offsets, strict=True)])
    shard = Shard(
        rows=rows,
        key=key,
        size=len(image) + len(table),
        digest=digest_of([image, table]),
        codec=codec,
        values_size=sum(map(len, data)),
        values_digest=digest_of(flat.data for flat in data),
        table_offset=len(image),
        table_digest=digest_of([table]),
    )
    return shard, [image, table]


def _cut(array: StoredArray, data: np.ndarray, compressor: dict[str, Any]) -> _Blocked:
    plain = codec_of(compressor) == NONE
    wanted = min(_PLAIN_BLOCK_BYTES if plain else _CHUNK_BYTES, len(data))
    size = max(1, wanted // array.entry_bytes) * array.entry_bytes
    starts = range(0, len(data), size)
    if plain:
        view = data.data
        return _Blocked(array, data, size, [view[start : start + size] for start in starts])
    chunks = [data[start : start + size] for start in starts]
    if chunks and len(chunks[-1]) < size:
        chunks[-1] = np.pad(chunks[-1], (0, size - len(chunks[-1])))
    return _Blocked(
        array, data, size, [encode_block(chunk, array.shuffle_bytes, compressor) for chunk in chunks]
    )


def _describe(blocked: _Blocked, offsets: Sequence[int]) -> ArrayBlocks:
    records = np.array(
        [offsets, list(map(len, blocked.blocks)), list(map(block_checksum, blocked.blocks))], "u8"
    )
    return ArrayBlocks(len(blocked.data), blocked.block_size, records.T)


def _write_in_memory(
    blocked: list[_Blocked], compressor: dict[str, Any]
) -> tuple[Bytes, list[Sequence[int]]]:
    import tables

    room = sum(len(block) for one in blocked for block in one.blocks) + 2**18
    options = {"driver": "H5FD_CORE", "driver_core_backing_store": 0, "driver_core_increment": room}
    with no_fork:
        # In-memory files of one name would share their contents.
        with tables.open_file(f"{new_id()}.h5", "w", **options, **_PYTABLES_OPTIONS) as file:
            _write_arrays(file, blocked, compressor)
            image = file.get_file_image()
        return image, _block_offsets(io.BytesIO(image), blocked)


def _write_on_disk(blocked: list[_Blocked], compressor: dict[str, Any]) -> tuple[Bytes, list[Sequence[int]]]:
    import tables

    with no_fork:
        path = os.path.join(tempfile.gettempdir(), f"objds-{new_id()}.h5")
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            with tables.open_file(path, "w", driver=_FILE_DRIVER, **_PYTABLES_OPTIONS) as file:
                _write_arrays(file, blocked, compressor)
            offsets = _block_offsets(path, blocked)
            with open(path, "rb") as written:
                if os.name == "nt":  # Windows can't delete a mapped file.
                    return written.read(), offsets
                return memoryview(mmap.mmap(written.fileno(), 0, access=mmap.ACCESS_READ)), offsets
        except (OSError, tables.HDF5ExtError) as error:
            raise CacheError(
                f"Could not write a shard in {tempfile.gettempdir()}, whose disk may be full. Point TMPDIR "
                "at a folder with room, or save with inmemory=True."
            ) from error
        finally:
            with suppress(OSError):
                os.unlink(path)


def _write_arrays(file: Any, blocked: list[_Blocked], compressor: dict[str, Any]) -> None:
    import tables

    for array, data, block_size, blocks in blocked:
        values = data.view(array.dtype).reshape(-1, *array.entry_shape)
        group, _, name = array.path.rpartition("/")
        with _any_name(array.path):
            if codec_of(compressor) == NONE or not blocks:
                node = file.create_array(
                    group or "/", name, obj=values, createparents=True, track_times=False
                )
            else:
                entries = block_size // array.entry_bytes
                # blosc shuffles inside its own filter, whatever HDF5 is told.
                filters = tables.Filters(**compressor, shuffle=array.shuffle_bytes > 1)
                node = file.create_carray(
                    group or "/",
                    name,
                    atom=tables.Atom.from_dtype(array.dtype),
                    shape=values.shape,
                    filters=filters,
                    chunkshape=(entries, *array.entry_shape),
                    createparents=True,
                    track_times=False,
                )
                for number, block in enumerate(blocks):
                    node.write_chunk((number * entries, *(0 for _ in array.entry_shape)), block)
        node.attrs.objds_type = np.bytes_(array.attribute.type)
        node.close()


@contextmanager
def _any_name(path: str) -> Iterator[None]:
    """Keeps PyTables quiet about names that aren't Python identifiers."""
    import tables

    if all(
        part.isascii() and part.isidentifier() and not keyword.iskeyword(part) for part in path.split("/")[1:]
    ):
        yield  # Warning filters are shared by all threads, so they are touched only when needed.
        return
    with warnings.catch_warnings(action="ignore", category=tables.NaturalNameWarning):
        yield


def _block_offsets(source: str | io.BytesIO, blocked: list[_Blocked]) -> list[Sequence[int]]:
    import h5py

    offsets: list[Sequence[int]] = []
    with h5py.File(source, "r") as file:
        for array, data, block_size, blocks in blocked:
            dataset = file[array.path]
            if dataset.chunks:
                chunks: list[Any] = []
                dataset.id.chunk_iter(chunks.append)
                offsets.append([chunk.byte_offset for chunk in sorted(chunks, key=lambda c: c.chunk_offset)])
            else:
                start = dataset.id.get_offset() if blocks else 0
                offsets.append(range(start, start + len(data), block_size))
    return offsets
