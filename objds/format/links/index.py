"""The index at the end of a linked shard: the segments of each array, and their chunks."""

import json
import math
import re
import struct
import zlib
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from objds.datatypes.sparse import VALUE_TYPES, Sparse
from objds.format.arrays import StoredArray, as_bytes
from objds.format.codecs import decode_block, encode_block
from objds.format.digest import damaged, digest_of
from objds.format.entries import MAX_TABLE_BYTES, Shard, count, matching, typed
from objds.format.links.decoding import Unpacking
from objds.format.links.ranges import RangeSegment
from objds.format.links.segments import (
    OFFSET,
    SIZE,
    Encoding,
    PinnedFile,
    Segment,
    SparseField,
    grid_of,
    segment_bytes,
)
from objds.format.links.zarr import ZarrChunks
from objds.store import Bytes

MAX_CHUNK_BYTES = 2**30
_MAGIC = b"OBJDSLX1"
_HEADER = struct.Struct("<8s4Q")
_RECORD_BYTES = 32
_MAX_AXES = 32
# Parsed, a JSON value takes up to 100 bytes. The most regular index has about 6 to a stored byte.
_FREE_VALUES, _VALUES_PER_BYTE = 2**19, 12
_MAX_NUMBER = 2**62
_DTYPE = re.compile(r"\|b1|\|[iu]1|[<>](?:[iuf][248]|c8|c16)|\|S[1-9][0-9]{0,8}")
_ZLIB = {"complib": "zlib", "complevel": 6}


def encode_index(arrays: Sequence[StoredArray], segments: Sequence[Sequence[Segment]]) -> bytes:
    sources: dict[PinnedFile, int] = {}
    encodings: dict[Encoding, int] = {}
    starts: dict[Hashable, int] = {}
    tables, total = [np.empty((0, 4), "<u8")], 0

    def listed(one: Segment) -> list[Any]:
        nonlocal total
        table = one.chunks.astype("<u8", copy=False).reshape(-1, 4)
        if (key := table.tobytes()) not in starts:  # The fields of a compound type share their chunks.
            starts[key], total = total, total + len(table)
            tables.append(table)
        source = sources.setdefault(one.source, len(sources))
        encoding = encodings.setdefault(one.encoding, len(encodings))
        extent = [len(table)] if one.encoding.ranges else one.extent
        return [source, one.name, encoding, one.origin, extent, starts[key]]

    document: dict[str, Any] = {"arrays": [list(map(listed, some)) for some in segments]}
    document |= {"sources": list(sources), "encodings": list(map(_encoding_to_dict, encodings))}
    text = json.dumps(document, separators=(",", ":")).encode()
    records = np.concatenate(tables).T.copy()
    records[OFFSET, 1:] -= (records[OFFSET] + records[SIZE])[:-1]  # Mostly zero then, which takes no room.
    sizes = [
        sum(segment_bytes(one, array.attribute.dtype) for one in some)
        for array, some in zip(arrays, segments, strict=True)
    ]
    packed = zlib.compress(text)
    header = _HEADER.pack(_MAGIC, len(arrays), len(text), len(packed), total)
    return b"".join([header, np.array(sizes, "<u8").data, packed, encode_block(as_bytes(records), 8, _ZLIB)])


def array_sizes(raw: Bytes, shard: Shard, arrays: Sequence[StoredArray], where: str) -> list[int]:
    """The decoded bytes of each array, checked against the commit and the schema."""
    if digest_of([raw]) != shard.table_digest:
        raise damaged(where, "its index does not match its commit")
    if len(raw) < _HEADER.size + 8 * len(arrays) or _HEADER.unpack_from(raw)[:2] != (_MAGIC, len(arrays)):
        raise damaged(where, "its index does not list the schema's arrays")
    sizes: list[int] = np.frombuffer(raw, "<u8", len(arrays), _HEADER.size).tolist()
    if sum(sizes) != shard.values_size or any(
        size % array.entry_bytes or array.size_for(shard.rows) not in (None, size)
        for array, size in zip(arrays, sizes, strict=True)
    ):
        raise damaged(where, f"its index does not add up to the {shard.rows:,} rows in its commit")
    return sizes


class LinkIndex:
    """A linked shard's index, checked before any number in it is used."""

    def __init__(self, raw: Bytes, shard: Shard, arrays: Sequence[StoredArray], where: str) -> None:
        self.shard, self.arrays, self.where, self.raw = shard, arrays, where, bytes(raw)
        self.sizes = array_sizes(raw, shard, arrays, where)
        try:
            self.segments, self.memory = _parse(memoryview(raw), len(arrays))
            self.bounds = [
                list(accumulate((segment_bytes(one, array.attribute.dtype) for one in some), initial=0))
                for array, some in zip(arrays, self.segments, strict=True)
            ]
            """Where each segment starts in its array, in bytes, and where the last one ends."""
            if [bounds[-1] for bounds in self.bounds] != self.sizes:
                raise ValueError("its segments don't add up to its arrays")
            for array, some in zip(arrays, self.segments, strict=True):
                for one in some:
                    _require_fitting(one, array)
                _require_paired(some, array)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, RecursionError) as error:
            raise damaged(where, f"its index is malformed ({error!s:.200})") from None

    def block_bytes(self, array: int) -> int:
        """The decoded bytes of the entries that share their chunks."""
        if not self.sizes[array]:
            return 1
        first = self.segments[array][0]
        if first.encoding.ranges:  # Each value is fetched and checked by itself.
            return 1
        together = min(first.encoding.chunk[first.encoding.axes[0]], first.rows)
        return together * self.bounds[array][1] // first.rows


def _parse(raw: memoryview, arrays: int) -> tuple[list[list[Segment]], int]:
    _, _, text_size, packed_size, chunks = _HEADER.unpack_from(raw)
    start = _HEADER.size + 8 * arrays
    text = decode_block(raw[start : start + packed_size], count(text_size, 1, MAX_TABLE_BYTES), 1, "zlib")
    size = count(chunks * _RECORD_BYTES, 0, MAX_TABLE_BYTES)
    columns = np.frombuffer(decode_block(raw[start + packed_size :], size, 8, "zlib"), "<u8").reshape(4, -1)
    records = columns.T.copy()
    records[:, OFFSET] = (columns[OFFSET] + columns[SIZE]).cumsum() - columns[SIZE]
    if chunks and (records[:, OFFSET].max() > _MAX_NUMBER or records[:, SIZE].max() > 2 * MAX_CHUNK_BYTES):
        raise ValueError("a chunk lies where it can't")
    text = bytes(text)
    if sum(map(text.count, b"[{,")) > _FREE_VALUES + _VALUES_PER_BYTE * packed_size:
        raise ValueError("it lists far more than an index of its size can")
    document = json.loads(text.decode("ascii"))
    sources = [
        PinnedFile(typed(url, str), count(size, 0, _MAX_NUMBER), typed(tag, str))
        for url, size, tag in document["sources"]
    ]
    encodings = list(map(_encoding_from_dict, document["encodings"]))

    def segment(source: Any, name: Any, number: Any, origin: Any, extent: Any, first: Any) -> Segment:
        encoding = encodings[count(number, 0, len(encodings))]
        origin, extent = _numbers(origin, 0), _numbers(extent, 1)
        if encoding.ranges:
            table = records[count(first, 0, chunks) : count(first + extent[0], 0, chunks)]
            return RangeSegment.of(sources[count(source, 0, len(sources))], typed(name, str), table)
        grid = grid_of(origin, extent, encoding.chunk)
        table = records[count(first, 0, chunks) : first + math.prod(grid)].reshape(*grid, 4)
        return Segment(
            sources[count(source, 0, len(sources))], typed(name, str), encoding, origin, extent, table
        )

    return [[segment(*one) for one in some] for some in document["arrays"]], size + 20 * text_size


def _require_fitting(segment: Segment, array: StoredArray) -> None:
    encoding, dtype = segment.encoding, array.attribute.dtype
    if segment.holds_bytes:
        fits = encoding.dtype == np.uint8 and not segment.row_shape and not encoding.decoding
    elif array.role == "rows":
        fits = math.prod(segment.row_shape) * dtype.itemsize == array.entry_bytes
    else:
        fits = array.role == "values"
    if not segment.holds_bytes and "S" in (encoding.dtype.kind, dtype.kind):
        fits &= encoding.dtype.kind == dtype.kind and encoding.dtype.itemsize <= dtype.itemsize
    for axis, indices in encoding.picks:
        fits &= bool(segment.source.url) and axis in encoding.axes[1:] and max(indices) < segment.extent[axis]
    if not fits or (encoding.decoding and encoding.dtype.kind not in "iuf"):
        raise ValueError(f"{segment.name!r} can't give rows of {array.path}")


def _require_paired(segments: Sequence[Segment], array: StoredArray) -> None:
    sparse, columns = array.attribute.datatype, None
    for one in segments:
        if (entries := one.encoding.entries) is None:
            fits = columns is None
        else:
            fits = isinstance(sparse, Sparse) and entries.value_type == sparse.value_type
            fits &= not one.holds_bytes and not one.row_shape and one.encoding.dtype.kind in "biuf"
            if entries.is_column:
                fits &= columns is None and one.encoding.dtype.kind in "iu"
            else:
                fits &= columns is not None and columns.rows == one.rows and not entries.places
        if not fits:
            raise ValueError(f"{one.name!r} can't give the sparse entries of {array.path}")
        columns = one if entries and entries.is_column else None


def _encoding_to_dict(encoding: Encoding) -> dict[str, Any]:
    decoding = encoding.decoding and encoding.decoding.to_dict()
    return {
        **encoding._asdict(),
        "dtype": encoding.dtype.str,
        "fill": encoding.fill.hex(),
        "decoding": decoding,
        "zarr": encoding.zarr and encoding.zarr._asdict(),
    }


def _encoding_from_dict(entry: Any) -> Encoding:
    encoding = Encoding(
        _numbers(entry["chunk"], 1),
        tuple(
            (count(code, 1, 2**16 - 1), tuple(count(one, 0, 2**32 - 1) for one in parameters))
            for code, parameters in entry["filters"]
        ),
        typed(entry["contiguous"], bool),
        count(entry["item_bytes"], 1, MAX_CHUNK_BYTES),
        count(entry["field_offset"], 0, MAX_CHUNK_BYTES),
        np.dtype(matching(entry["dtype"], _DTYPE)),
        _numbers(entry["field_shape"], 1),
        _numbers(entry["axes"], 0),
        bytes.fromhex(entry["fill"]),
        None if entry["decoding"] is None else Unpacking.from_dict(entry["decoding"]),
        ZarrChunks.from_dict(entry["zarr"]) if entry.get("zarr") else None,
        tuple(
            {
                count(axis, 0, _MAX_AXES): tuple(count(one, 0, _MAX_NUMBER) for one in indices)
                for axis, indices in entry.get("picks", ())
            }.items()
        ),
        typed(entry.get("ranges", False), bool),
        _entries_from_list(*entry["entries"]) if entry.get("entries") else None,
    )
    field_end = encoding.field_offset + encoding.dtype.itemsize * math.prod(encoding.field_shape)
    if (
        not encoding.chunk
        or sorted(encoding.axes) != list(range(len(encoding.chunk)))
        or encoding.chunk_bytes > MAX_CHUNK_BYTES
        or field_end > encoding.item_bytes
        or len(encoding.fill) not in (0, encoding.item_bytes)
        or len(encoding.filters) > 32
    ):
        raise ValueError("it describes chunks that can't be")
    return encoding


def _entries_from_list(is_column: Any, value_type: Any, places: Any) -> SparseField:
    if set(map(type, typed(places, list))) - {int} or (
        places and not 0 <= min(places) <= max(places) < 2**31
    ):
        raise ValueError("it moves columns to places that can't be")
    return SparseField(typed(is_column, bool), VALUE_TYPES[VALUE_TYPES.index(value_type)], tuple(places))


def _numbers(values: Any, least: int) -> tuple[int, ...]:
    count(len(typed(values, list)), 0, _MAX_AXES)
    return tuple(count(value, least, _MAX_NUMBER) for value in values)
