"""A segment: a box in one array of a source, whose values are consecutive rows of a shard's array."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from objds.datatypes.casts import Refused, cast
from objds.datatypes.sparse import COLUMN, entry_dtype
from objds.format.entries import LINKED_PICKS, LINKED_RANGES, LINKED_ZARR
from objds.format.links.decoding import Unpacking
from objds.format.links.filters import Filter, unfiltered
from objds.format.links.zarr import ZarrChunks, decoded_chunk
from objds.store import Bytes

Ints = tuple[int, ...]
Slices = tuple[slice, ...]
OFFSET, SIZE, SKIPPED, CHECKSUM = range(4)
FILE = SKIPPED
"""A Zarr chunk skips no filter, so there this column numbers its file."""
UNSIZED = -1
"""The size of a Zarr chunk's file, whose tag is then the `pin_of` both."""


class PinnedFile(NamedTuple):
    """A file as it was when it was linked. Without a URL it is the shard's own object."""

    url: str
    size: int
    tag: str
    """Its ETag, version or time of change."""


OWN = PinnedFile("", 0, "")


class SparseField(NamedTuple):
    """A segment gives one field of sparse entries. That of their columns is listed just before that of their values."""

    is_column: bool
    value_type: str
    places: Ints = ()
    """For each column of the source, the attribute's, where those differ."""

    def field_of(self, data: np.ndarray) -> np.ndarray:
        return data.view(entry_dtype(self.value_type))["column" if self.is_column else "value"]

    def moved(self, columns: np.ndarray) -> np.ndarray:
        if columns.size and not 0 <= columns.min() <= columns.max() < len(self.places):
            raise Refused("a column lies outside the matrix")
        return np.array(self.places, COLUMN).take(columns)


class Encoding(NamedTuple):
    """How the values of one attribute lie in a dataset's chunks."""

    chunk: Ints
    filters: tuple[Filter, ...]
    contiguous: bool
    """The chunks are only stretches that are checked together, and those at an edge are not padded."""
    item_bytes: int
    field_offset: int
    """Where the attribute lies within an item of a compound type."""
    dtype: np.dtype[Any]
    field_shape: Ints
    axes: Ints
    """The dataset's axes in the order of the array's. Rows run along the first."""
    fill: bytes = b""
    """The item that unwritten chunks are full of."""
    decoding: Unpacking | None = None
    zarr: ZarrChunks | None = None
    picks: tuple[tuple[int, Ints], ...] = ()
    """For some stored axes, the indices within the box that are taken, in their order."""
    ranges: bool = False
    """Whether its segments are `RangeSegment`s."""
    entries: SparseField | None = None

    @property
    def is_as_stored(self) -> bool:
        """Whether `converted` only casts."""
        return not (self.decoding or self.picks or (self.entries and self.entries.places))

    @property
    def features(self) -> list[str]:
        """What a reader must know, besides links."""
        return (
            [LINKED_ZARR] * bool(self.zarr)
            + [LINKED_PICKS] * bool(self.picks)
            + [LINKED_RANGES] * self.ranges
        )

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.item_bytes

    def decoded(self, stored: Bytes, skipped: int) -> Bytes:
        """A whole chunk's items, or a ValueError."""
        size = self.chunk_bytes
        if self.contiguous:
            return stored if self.ranges or len(stored) >= size else bytes(stored).ljust(size, b"\0")
        if self.zarr:
            return decoded_chunk(stored, self.zarr.codecs, size)
        return unfiltered(stored, self.filters, skipped, size)

    def values_in(self, chunk: Any, shape: Ints) -> np.ndarray:
        if self.item_bytes == self.dtype.itemsize and not self.field_shape:
            return np.ndarray(shape, self.dtype, chunk)
        values: np.ndarray = np.ndarray(shape, self._item(), chunk)["field"]
        return values

    def _item(self) -> np.dtype[Any]:
        field = (self.dtype, self.field_shape) if self.field_shape else self.dtype
        return np.dtype(
            {
                "names": ["field"],
                "formats": [field],
                "offsets": [self.field_offset],
                "itemsize": self.item_bytes,
            }
        )

    def keeps_values(self, dtype: np.dtype[Any]) -> bool:
        """Whether every value that can be stored has that type too."""
        found = self.decoding.dtype if self.decoding else self.dtype
        if found == dtype:
            return True
        is_rounded = found.kind in "iu" and found.itemsize == 8 and dtype.kind in "fc"
        return found.kind == dtype.kind == "S" or (np.can_cast(found, dtype) and not is_rounded)

    def converted(self, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        """The rows, from the stored values of a box."""
        for axis, indices in self.picks:
            values = values.take(indices, self.axes.index(axis))
        values = self.entries.moved(values) if self.entries and self.entries.places else values
        values = self.decoding(values) if self.decoding else values
        return values if dtype.kind == "S" else cast(values, dtype, False)


@dataclass(frozen=True, eq=False)
class Segment:
    source: PinnedFile
    name: str
    """The dataset's path in its file."""
    encoding: Encoding
    origin: Ints
    extent: Ints
    chunks: np.ndarray
    """For each chunk that the box touches, by its place: offset, stored bytes, skipped filters and checksum.

    An unwritten chunk has no bytes.
    """

    @property
    def rows(self) -> int:
        return self.extent[self.encoding.axes[0]]

    @cached_property
    def row_shape(self) -> Ints:
        sizes = dict(enumerate(self.extent)) | {axis: len(some) for axis, some in self.encoding.picks}
        return (*(sizes[axis] for axis in self.encoding.axes[1:]), *self.encoding.field_shape)

    @property
    def box_shape(self) -> Ints:
        """The shape of its rows before `picks` are applied."""
        return (*(self.extent[axis] for axis in self.encoding.axes), *self.encoding.field_shape)

    @property
    def holds_bytes(self) -> bool:
        """Whether its items are the bytes of its array, whatever their type. Copied values are."""
        return not self.source.url or self.encoding.ranges

    def chunk_values(self, decoded: Any) -> np.ndarray:
        return self.encoding.values_in(decoded, self.encoding.chunk)

    def file_url(self, number: int) -> str:
        """One of the files of a Zarr array, whose metadata is the source."""
        assert self.encoding.zarr is not None
        url = self.source.url
        return url[: max(url.rfind("/"), url.rfind(os.sep)) + 1] + self.encoding.zarr.key(number)

    def source_of(self, record: Sequence[int], checked: bool) -> PinnedFile:
        """The file that holds a chunk."""
        if self.encoding.zarr is None:
            return self.source
        return PinnedFile(self.file_url(record[FILE]), UNSIZED, "" if checked else str(record[CHECKSUM]))

    def part(self, corner: Sequence[int], sizes: Sequence[int]) -> "Segment":
        """A smaller box, given for the first few of the array's axes."""
        origin, extent = list(self.origin), list(self.extent)
        for axis, start, size in zip(self.encoding.axes, corner, sizes, strict=False):
            origin[axis] += start
            extent[axis] = size
        touched = tuple(
            slice(start // step - whole // step, (start + size - 1) // step + 1 - whole // step)
            for whole, start, size, step in zip(self.origin, origin, extent, self.encoding.chunk, strict=True)
        )
        return replace(self, origin=tuple(origin), extent=tuple(extent), chunks=self.chunks[touched])

    def overlaps(self) -> Iterator[tuple[list[int], Slices, Slices]]:
        """Each chunk's record, and where the chunk and the box overlap: within the one, and within the other."""
        in_chunks, in_box = [], []
        for start, size, step in zip(self.origin, self.extent, self.encoding.chunk, strict=True):
            corners = range(start - start % step, start + size, step)
            bounds = [(at, max(at, start), min(at + step, start + size)) for at in corners]
            in_chunks.append([slice(low - at, high - at) for at, low, high in bounds])
            in_box.append([slice(low - start, high - start) for _, low, high in bounds])
        return zip(self.chunks.reshape(-1, 4).tolist(), product(*in_chunks), product(*in_box), strict=True)


def grid_of(origin: Ints, extent: Ints, chunk: Ints) -> Ints:
    """How many chunks a box touches along each axis."""
    return tuple(
        (start + size - 1) // step + 1 - start // step
        for start, size, step in zip(origin, extent, chunk, strict=True)
    )


def segment_bytes(segment: Segment, dtype: np.dtype[Any]) -> int:
    """The bytes that a segment takes in an array of that type."""
    count = segment.rows * math.prod(segment.row_shape)
    if entries := segment.encoding.entries:
        return 0 if entries.is_column else count * entry_dtype(entries.value_type).itemsize
    return count if segment.holds_bytes else count * dtype.itemsize
