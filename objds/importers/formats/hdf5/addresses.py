"""Finds where an HDF5 dataset's values lie in its file, or why they have no such place."""

import io
import math
import operator
from array import array as Numbers
from functools import cache
from typing import Any

import h5py
import numpy as np

from objds.format.links.decoding import Unpacking
from objds.format.links.index import MAX_CHUNK_BYTES
from objds.format.links.segments import OFFSET, OWN, SIZE, SKIPPED, Encoding, Ints, Segment, grid_of
from objds.importers.surveying.addresses import Address, stretch_shape
from objds.importers.surveying.fields import AsType, FieldPath
from objds.importers.surveying.survey import Array, Unreadable

_AS_STORED = (h5py.h5t.BITFIELD, h5py.h5t.OPAQUE, h5py.h5t.ENUM, getattr(h5py.h5t, "COMPLEX", None))
_ALL_FILTERS = 2**32 - 1


def find_addresses(array: Array, dataset: Any, file: Any) -> dict[str, Address | str]:
    """For each attribute its address, or the reason why it is copied."""
    if dataset.is_virtual or dataset.id.fileno != file.id.fileno:
        kind = "is virtual" if dataset.is_virtual else "is a link to another file"
        raise Unreadable(f"{kind}: link the files that hold its values, or import it")
    settings, dtype, shape = dataset.id.get_create_plist(), dataset.dtype, dataset.shape
    names = [attribute.name for attribute in array.schema]
    if dtype.hasobject:
        return dict.fromkeys(names, "variable-length")
    if settings.get_layout() == h5py.h5d.COMPACT:
        return dict.fromkeys(names, "compact")
    if not array.rows or not array.leaves:
        return dict.fromkeys(names, "converted")
    stored = dataset.id.get_type()
    fields = {
        name: _field(stored, dtype, path, array.complex_pairs) for name, (path, _) in array.leaves.items()
    }
    if stored.get_size() != dtype.itemsize:
        raise Unreadable("has a type that HDF5 converts as it reads: import it")
    if not any(fields.values()):
        return dict.fromkeys(names, "converted")
    filters = tuple(
        (code, tuple(values))
        for code, _, values, _ in map(settings.get_filter, range(settings.get_nfilters()))
    )
    chunk = dataset.chunks or stretch_shape(shape, dtype.itemsize)
    if math.prod(chunk) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise Unreadable(f"has chunks of over {MAX_CHUNK_BYTES:,} bytes: repack it with smaller ones")
    origin, records, fill = (0,) * len(shape), None, b""
    if dataset.chunks:
        records = _chunk_records(dataset, bool(filters))
        if not (sizes := records[..., SIZE]).all():
            fill = _item_at(dataset, np.multiply(np.unravel_index(sizes.argmin(), sizes.shape), chunk))
    elif not dataset.id.get_storage_size():
        fill = _item_at(dataset, origin)
    opaque = {attribute.name for attribute in array.schema if attribute.type == "bytes"}
    found: dict[str, Address | str] = dict.fromkeys(names, "converted")
    for name, (_, convert) in array.leaves.items():
        field = fields[name]
        if field and (isinstance(convert, AsType | Unpacking) or name in opaque):
            axes, decoding = (
                array.axes or tuple(range(len(shape))),
                convert if isinstance(convert, Unpacking) else None,
            )
            encoding = Encoding(
                chunk, filters, not dataset.chunks, dtype.itemsize, *field, axes, fill, decoding
            )
            if records is not None:
                found[name] = Address(Segment(OWN, dataset.name, encoding, origin, shape, records))
            elif fill:
                found[name] = Address.unlisted(dataset.name, encoding, shape, None)
            else:
                found[name] = Address.contiguous(dataset.name, encoding, shape, dataset.id.get_offset())
    return found


def _field(stored: Any, dtype: Any, path: FieldPath, pairs: bool) -> tuple[int, np.dtype[Any], Ints] | None:
    """A field's offset in an item, its type and its shape. None for text that HDF5 pads anew as it reads."""
    offset, shape, left = 0, tuple[int, ...](), list(path)
    while dtype.shape or left:
        if dtype.shape:
            stored, dtype, shape = stored.get_super(), dtype.base, shape + dtype.shape
        elif shape:
            raise Unreadable("has records inside the arrays of its records: import it")
        else:
            name = left.pop(0)
            stored = stored.get_member_type(stored.get_member_index(name.encode()))
            dtype, offset = dtype.fields[name][0], offset + dtype.fields[name][1]
    if dtype.kind == "S":
        return (offset, np.dtype(dtype.str), shape) if stored.get_strpad() == h5py.h5t.STR_NULLPAD else None
    if pairs and dtype.names:
        part = dtype["real"]
        if dtype != np.dtype([("real", part), ("imag", part)]):
            return None
        return offset, np.dtype(f"{part.str[0]}c{dtype.itemsize}"), shape
    is_plain = stored.get_class() in _AS_STORED or stored == h5py.h5t.py_create(dtype, logical=True)
    if stored.get_size() != dtype.itemsize or not (is_plain or _is_one_plain_byte(stored)):
        raise Unreadable("has numbers of an unusual precision, which HDF5 converts as it reads: import it")
    if dtype.kind == "V":
        return offset, np.dtype("u1"), (*shape, dtype.itemsize)
    return offset, np.dtype(f"{dtype.str[0]}i8" if dtype.kind in "mM" else dtype.str), shape


def _is_one_plain_byte(stored: Any) -> bool:
    """HDF5 gives even those a byte order, and NumPy doesn't."""
    return bool(
        stored.get_class() == h5py.h5t.INTEGER and stored.get_precision() == 8 * stored.get_size() == 8
    )


def _chunk_records(dataset: Any, is_filtered: bool) -> np.ndarray:
    shape, chunk, listed = dataset.shape, dataset.chunks, Numbers("Q")
    dataset.id.chunk_iter(lambda one: listed.extend((one.byte_offset, one.size, one.filter_mask, *one[0])))
    found = np.frombuffer(listed, np.uint64).reshape(-1, 3 + len(shape))
    found[:, 3:] = _true_corners(dataset, found[:, 3:])
    found = found[(found[:, 3:] < np.array(shape, np.uint64)).all(axis=1)]
    corners = found[:, 3:].astype(np.int64)
    if dataset.file.userblock_size and not _offsets_count_user_block():
        found[:, OFFSET] += np.uint64(dataset.file.userblock_size)
    at_edge = (corners + chunk > shape).any(axis=1)
    unshrunk = (found[:, SIZE] == math.prod(chunk) * dataset.dtype.itemsize) & (found[:, SKIPPED] == 0)
    if is_filtered and at_edge.any() and unshrunk[at_edge].all() and _are_raw(dataset, corners[at_edge]):
        found[at_edge, SKIPPED] = _ALL_FILTERS
    records = np.zeros((*grid_of((0,) * len(shape), shape, chunk), 4), np.uint64)
    records[(*(corners // chunk).T, slice(3))] = found[:, :3]
    return records


def _true_corners(dataset: Any, listed: np.ndarray) -> np.ndarray:
    """HDF5's newer index numbers chunks with the one unlimited axis first, and its listing forgets that.

    The places along the earlier axes are then folded into that axis. No call tells the kind of index, but
    the last chunk of a folded listing is never where it is said to be.
    """
    limits, chunk = dataset.maxshape, dataset.chunks
    if limits.count(None) != 1 or not len(listed):
        return listed
    axis = limits.index(None)
    grid, last = grid_of((0,) * axis, limits[:axis], chunk[:axis]), listed[:, axis].argmax()
    if math.prod(grid) == 1 or listed[:, :axis].any() or _has_chunk(dataset, listed[last].tolist()):
        return listed
    corners = listed.astype(np.int64)
    along, folded = np.divmod(corners[:, axis] // chunk[axis], math.prod(grid))
    corners[:, : axis + 1] = np.stack([*np.unravel_index(folded, grid), along], 1) * chunk[: axis + 1]
    if not _has_chunk(dataset, corners[last].tolist()):
        raise Unreadable("has chunks that HDF5 lists at the wrong places: import it")
    return corners


def _has_chunk(dataset: Any, corner: list[int]) -> bool:
    """Whether a chunk exists, by the lookup that HDF5's reads use. `get_chunk_info_by_coord` uses the listing."""
    try:
        return all(map(operator.lt, corner, dataset.shape)) and bool(dataset.id.read_direct_chunk(corner)[1])
    except RuntimeError:
        return False


def _are_raw(dataset: Any, corners: np.ndarray) -> bool:
    """A writer may leave the chunks at the edges unfiltered, and h5py can't ask whether it did."""
    for corner in corners.tolist():
        values = dataset[tuple(slice(at, at + size) for at, size in zip(corner, dataset.chunks, strict=True))]
        raw = np.ndarray(
            dataset.chunks, f"V{dataset.dtype.itemsize}", dataset.id.read_direct_chunk(corner)[1]
        )
        inside = np.ascontiguousarray(raw[tuple(map(slice, values.shape[: raw.ndim]))])
        if np.ndarray(inside.shape, dataset.dtype, inside).tobytes() != values.tobytes():
            return False
    return True


def _item_at(dataset: Any, place: Any) -> bytes:
    """Asked of HDF5, since what unwritten values read as depends on several settings."""
    return bytes(dataset[tuple(slice(int(at), int(at) + 1) for at in place)].tobytes())


@cache
def _offsets_count_user_block() -> bool:
    """Older releases of HDF5 leave it out of a chunk's offset."""
    memory, mark, offsets = io.BytesIO(), b"objds probe", list[int]()
    with h5py.File(memory, "w", userblock_size=512) as file:
        dataset = file.create_dataset("probe", data=np.frombuffer(mark, np.uint8), chunks=(len(mark),))
        file.flush()
        dataset.id.chunk_iter(lambda one: offsets.append(one.byte_offset))
    return memory.getvalue().index(mark) == offsets[0]
