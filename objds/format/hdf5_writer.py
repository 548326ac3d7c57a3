"""Has PyTables lay out a shard's blocks as an HDF5 file."""

import io
import itertools
import keyword
import mmap
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from objds.errors import CacheError
from objds.format.arrays import StoredArray
from objds.format.codecs import NONE, codec_of, preload_codecs
from objds.format.digest import digest_of
from objds.format.keys import new_id
from objds.process import no_fork, preload
from objds.store import Bytes

_FILE_DRIVER = "H5FD_WINDOWS" if os.name == "nt" else "H5FD_SEC2"
_PYTABLES_OPTIONS = {"pytables_sys_attrs": False, "max_group_width": 2**20, "buffer_times": 2**30}
_FRAMES_KEPT = 8


class Blocked(NamedTuple):
    array: StoredArray
    data: np.ndarray
    block_size: int
    blocks: list[Bytes]


class _Frame(NamedTuple):
    """An uncompressed file without its values."""

    parts: list[bytes | int]
    """HDF5's own bytes, and between them the numbers of the arrays."""
    offsets: list[Sequence[int]]


_frames: dict[tuple[tuple[StoredArray, int], ...], _Frame] = {}


def preload_writers(compressor: dict[str, Any]) -> None:
    preload("tables")
    preload("h5py")
    preload_codecs([codec_of(compressor)])


def write_hdf5(
    blocked: list[Blocked], compressor: dict[str, Any], inmemory: bool
) -> tuple[list[Bytes], list[Sequence[int]]]:
    """The file in parts, which may be the arrays' own memory, and the offset of each array's blocks.

    Uncompressed files of the same sizes differ only in their values. So what PyTables wrote around the first
    one's serves the others, and their values are never copied.
    """
    write = _write_in_memory if inmemory else _write_on_disk
    if codec_of(compressor) != NONE:
        image, offsets = write(blocked, compressor)
        return [image], offsets
    sizes = tuple((one.array, len(one.data)) for one in blocked)
    frame = _frames.get(sizes)
    if frame is None:
        with no_fork:
            frame = _frames[sizes] = _frames.get(sizes) or _frame_of(blocked, *write(blocked, compressor))
            if len(_frames) > _FRAMES_KEPT:
                del _frames[next(iter(_frames))]
    return [blocked[part].data.data if isinstance(part, int) else part for part in frame.parts], frame.offsets


def _frame_of(blocked: list[Blocked], image: Bytes, offsets: list[Sequence[int]]) -> _Frame:
    parts: list[bytes | int] = []
    end = 0
    for start, number in sorted((places[0], number) for number, places in enumerate(offsets) if places):
        parts += [bytes(image[end:start]), number]
        end = start + len(blocked[number].data)
    return _Frame([*parts, bytes(image[end:])], offsets)


def _write_in_memory(blocked: list[Blocked], compressor: dict[str, Any]) -> tuple[Bytes, list[Sequence[int]]]:
    tables = preload("tables")
    room = sum(len(block) for one in blocked for block in one.blocks) + 2**18
    options = {"driver": "H5FD_CORE", "driver_core_backing_store": 0, "driver_core_increment": room}
    with no_fork:
        # In-memory files of one name would share their contents.
        with tables.open_file(f"{new_id()}.h5", "w", **options, **_PYTABLES_OPTIONS) as file:
            _write_arrays(file, blocked, compressor)
            image = io.BytesIO(file.get_file_image())
        _restore_names(image, blocked)
        return image.getvalue(), _block_offsets(image, blocked)


def _write_on_disk(blocked: list[Blocked], compressor: dict[str, Any]) -> tuple[Bytes, list[Sequence[int]]]:
    tables = preload("tables")
    with no_fork:
        path = os.path.join(tempfile.gettempdir(), f"objds-{new_id()}.h5")
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            with tables.open_file(path, "w", driver=_FILE_DRIVER, **_PYTABLES_OPTIONS) as file:
                _write_arrays(file, blocked, compressor)
            _restore_names(path, blocked)
            offsets = _block_offsets(path, blocked)
            with open(path, "rb") as written:
                if os.name == "nt":  # Windows can't delete a mapped file.
                    return written.read(), offsets
                return memoryview(mmap.mmap(written.fileno(), 0, access=mmap.ACCESS_READ)), offsets
        except (OSError, tables.HDF5ExtError) as error:
            if "unable to lock" in str(error).lower():  # PyTables can't be told to do without locks.
                return _write_in_memory(blocked, compressor)
            raise CacheError(
                f"Could not write a shard in {tempfile.gettempdir()}: {_cause(error)}. Point TMPDIR at a "
                "folder with room, or save with inmemory=True."
            ) from error
        finally:
            with suppress(OSError):
                os.unlink(path)


def _cause(error: Exception) -> str:
    """The system's error, which HDF5 gives only inside a long trace."""
    quoted = re.search(r"error message = '(.*?)'", str(error))
    return quoted[1] if quoted else getattr(error, "strerror", None) or "its disk may be full"


def _write_arrays(file: Any, blocked: list[Blocked], compressor: dict[str, Any]) -> None:
    tables = preload("tables")
    # Small arrays come last, so that one request brings them with the block table.
    for array, data, block_size, blocks in sorted(blocked, key=lambda one: -len(one.data)):
        values = data.view(array.dtype).reshape(-1, *array.entry_shape)
        group, _, name = _natural(array.path).rpartition("/")
        if codec_of(compressor) == NONE or not blocks:
            node = file.create_array(group or "/", name, obj=values, createparents=True, track_times=False)
        else:
            chunk: Any = array.chunk_shape(block_size)
            # blosc shuffles inside its own filter, whatever HDF5 is told.
            filters = tables.Filters(**compressor, shuffle=array.shuffle_bytes > 1)
            node = file.create_carray(
                group or "/",
                name,
                atom=tables.Atom.from_dtype(array.dtype),
                shape=values.shape,
                filters=filters,
                chunkshape=chunk,
                createparents=True,
                track_times=False,
            )
            axes = (range(0, size, step) for size, step in zip(values.shape, chunk, strict=True))
            for corner, block in zip(itertools.product(*axes), blocks, strict=True):
                node.write_chunk(corner, block)
        node.attrs.objds_type = np.bytes_(array.attribute.type)
        node.close()


def _natural(path: str) -> str:
    """An HDF5 path with stand-ins for the names that aren't Python identifiers, which PyTables would warn of."""
    return "/".join(
        name
        if not name or (name.isascii() and name.isidentifier() and not keyword.iskeyword(name))
        else f"n{digest_of([name.encode()])}"
        for name in path.split("/")
    )


def _restore_names(source: str | io.BytesIO, blocked: list[Blocked]) -> None:
    paths = [one.array.path for one in blocked if _natural(one.array.path) != one.array.path]
    if not paths:
        return
    with preload("h5py").File(source, "r+", locking=False) as file:
        for path in paths:
            group = file
            for name in path.split("/")[1:]:
                if name not in group:
                    group.move(_natural(name), name)
                group = group[name]


def _block_offsets(source: str | io.BytesIO, blocked: list[Blocked]) -> list[Sequence[int]]:
    h5py = preload("h5py")
    offsets: list[Sequence[int]] = []
    with h5py.File(source, "r", locking=False) as file:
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
