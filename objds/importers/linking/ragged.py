"""Where the values of an attribute lie, if they differ in size or don't follow each other in their file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from objds.datatypes.sparse import entry_dtype
from objds.format.links.ranges import MAX_RANGE_BYTES, RangeSegment
from objds.format.links.segments import CHECKSUM, OFFSET, SIZE, PinnedFile, Segment, SparseField
from objds.importers.surveying.addresses import Address
from objds.schema import DataAttribute


class RaggedValues(ABC):
    """One attribute's values in all rows of a part."""

    @abstractmethod
    def byte_bounds(self, attribute: DataAttribute) -> np.ndarray:
        """Where each row would start if all lay end to end, and where the last ends."""

    @abstractmethod
    def pieces(self, start: int, stop: int, source: PinnedFile, name: str) -> Iterator[Segment | bytes]:
        """What these rows are made of: linked segments, and bytes that are copied."""

    def shapes(self, start: int, stop: int) -> np.ndarray | None:
        """The rows' shapes, for arrays of several dimensions of which some vary. Otherwise None."""
        return None


class RaggedAddress(NamedTuple):
    """For `Array.addresses`. The values are listed only when their part is cut, so that memory stays flat."""

    load: Callable[[], RaggedValues]
    converts: bool = False
    """Whether readers can give the values another type of number, as they can for `ArraySlices`."""


@dataclass
class ArraySlices(RaggedValues):
    """Row i is `values[bounds[i]:bounds[i + 1]]`, of an array of one dimension."""

    values: Address
    bounds: np.ndarray

    def byte_bounds(self, attribute: DataAttribute) -> np.ndarray:
        return self.bounds.astype(np.int64) * attribute.dtype.itemsize

    def pieces(self, start: int, stop: int, source: PinnedFile, name: str) -> Iterator[Segment]:
        first, last = int(self.bounds[start]), int(self.bounds[stop])
        if first < last:
            yield replace(self.values.part((first,), (last - first,)), source=source)


@dataclass
class SparseRows(RaggedValues):
    """A CSR matrix. `places` are those of its columns in the attribute."""

    indices: Address
    data: Address
    bounds: np.ndarray
    value_type: str
    places: np.ndarray | None

    def byte_bounds(self, attribute: DataAttribute) -> np.ndarray:
        return np.asarray(self.bounds * entry_dtype(self.value_type).itemsize)

    def pieces(self, start: int, stop: int, source: PinnedFile, name: str) -> Iterator[Segment]:
        for address, entries in zip((self.indices, self.data), self._entries, strict=True):
            for one in ArraySlices(address, self.bounds).pieces(start, stop, source, name):
                yield replace(one, encoding=one.encoding._replace(entries=entries))

    @cached_property
    def _entries(self) -> tuple[SparseField, SparseField]:
        places = () if self.places is None else tuple(self.places.tolist())
        return SparseField(True, self.value_type, places), SparseField(False, self.value_type)


@dataclass
class ByteRanges(RaggedValues):
    """Row i is `prefixes.get(i)`, which is copied, and then `sizes[i]` bytes from `starts[i]` of the file."""

    starts: np.ndarray
    sizes: np.ndarray
    prefixes: Mapping[int, bytes] = field(default_factory=dict)
    checksums: np.ndarray | None = None
    """Of each `MAX_RANGE_BYTES` of each row, where the survey has read them. They are then not read again."""
    row_shapes: np.ndarray | None = None

    def byte_bounds(self, attribute: DataAttribute) -> np.ndarray:
        sizes = self.sizes.astype(np.int64)
        sizes[self._prefixed] += np.array(
            [len(self.prefixes[row]) for row in self._prefixed.tolist()], np.int64
        )
        return np.append(0, sizes.cumsum())

    def pieces(self, start: int, stop: int, source: PinnedFile, name: str) -> Iterator[Segment | bytes]:
        prefixed = self._prefixed[slice(*self._prefixed.searchsorted([start + 1, stop]))]
        for first, last in pairwise([start, *prefixed.tolist(), stop]):
            yield self.prefixes.get(first, b"")
            if len(records := self._records[self._firsts[first] : self._firsts[last]]):
                yield RangeSegment.of(source, name, records.copy())

    def shapes(self, start: int, stop: int) -> np.ndarray | None:
        return None if self.row_shapes is None else self.row_shapes[start:stop]

    @cached_property
    def _prefixed(self) -> np.ndarray:
        return np.array(sorted(row for row, data in self.prefixes.items() if data), np.int64)

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The index of each row's first record."""
        return np.append(0, (-(-self.sizes.astype(np.int64) // MAX_RANGE_BYTES)).cumsum())

    @cached_property
    def _records(self) -> np.ndarray:
        rows = np.repeat(np.arange(len(self.sizes)), np.diff(self._firsts))
        inside = (np.arange(len(rows)) - self._firsts[rows]) * MAX_RANGE_BYTES
        records = np.zeros((len(rows), 4), np.uint64)
        records[:, OFFSET] = self.starts[rows] + inside
        records[:, SIZE] = np.minimum(self.sizes[rows] - inside, MAX_RANGE_BYTES)
        records[:, CHECKSUM] = 0 if self.checksums is None else self.checksums
        return records
