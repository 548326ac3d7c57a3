"""Where a shard's bytes are, and how they become the plain arrays that the cache holds and readers map.

All that differs between the kinds of shard is here, so a new kind is a new `Layout` and a feature flag.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from objds.format.arrays import StoredArray
from objds.format.digest import digest_of
from objds.format.entries import SEAL_BYTES, Shard
from objds.format.links.chunks import ChunkReader, boxes_of
from objds.format.links.index import LinkIndex, array_sizes
from objds.format.shard_reader import SEALED, check_with_driver, expand
from objds.format.table import BlockTable
from objds.store import Bytes, Range, Store

Table = BlockTable | LinkIndex
ReadCopy = Callable[[int, int], bytes]
"""Reads from a cached copy, given a size and an offset."""
GetOwnRanges = Callable[[Sequence[Range]], Sequence[Bytes]]

_NEAR_BYTES, _READ_BYTES = 64 * 1024, 2**22


class Fetcher(NamedTuple):
    download: Callable[[Shard], Iterator[Bytes]]
    """Streams a shard's own object. It raises before its end if the bytes are wrong."""
    chunks: ChunkReader

    def whole(self, shard: Shard) -> memoryview:
        stored = bytearray()
        for piece in self.download(shard):
            stored += piece
        return memoryview(stored)


class Layout(ABC):
    ending = ".values"

    def __init__(self, shard: Shard, arrays: Sequence[StoredArray], where: str) -> None:
        self.shard, self.arrays, self.where = shard, arrays, where

    @abstractmethod
    def table(self, raw: Bytes) -> Table:
        """The table that locates and checks the shard's blocks, from the last `table_size` bytes of its object."""

    @abstractmethod
    def cached_form(self, fetcher: Fetcher) -> Iterator[Bytes]:
        """The shard as it is cached, streamed, and ending with its table. Trust nothing until the stream has ended."""

    def download_memory(self, store: Store) -> int:
        """About the most bytes that `cached_form` holds."""
        return self.shard.download_size + self.shard.values_size * self.shard.linked

    @abstractmethod
    def cached_parts(self) -> list[tuple[int, str]]:
        """The size and digest of each consecutive section of the cached form."""

    @abstractmethod
    def locate(self, path: str, table: Bytes) -> tuple[list[int], list[int]]:
        """The offset and the size of each array in a cached form."""

    def offsets(self, table: Table) -> list[int]:
        """Where each array will lie in a cached form that is filled in parts."""
        return _end_to_end(table.sizes)[0]

    def frame(self, table: Table, read: ReadCopy, get: GetOwnRanges) -> Iterator[tuple[int, Bytes]]:
        """The bytes that a partial copy still lacks once it has its arrays and its table, each with its offset."""
        return iter(())


class Plain(Layout):
    """An uncompressed shard is cached as it is."""

    ending = ".h5"

    def table(self, raw: Bytes) -> BlockTable:
        return BlockTable(raw, self.shard, self.arrays, self.where)

    def cached_form(self, fetcher: Fetcher) -> Iterator[Bytes]:
        return fetcher.download(self.shard)

    def download_memory(self, store: Store) -> int:
        return min(self.shard.size, store.stream_memory)

    def cached_parts(self) -> list[tuple[int, str]]:
        return [(self.shard.size, self.shard.digest)]

    def locate(self, path: str, table: Bytes) -> tuple[list[int], list[int]]:
        blocks = self.table(table).blocks
        check_with_driver(path, blocks, self.arrays, self.where)
        return [one.offset for one in blocks], [one.size for one in blocks]

    def offsets(self, table: Table) -> list[int]:
        assert isinstance(table, BlockTable)
        return [one.offset for one in table.blocks]

    def frame(self, table: Table, read: ReadCopy, get: GetOwnRanges) -> Iterator[tuple[int, Bytes]]:
        """HDF5's own bytes. They have no checksum of their own, so no value is taken from these replies."""
        groups, end = list[list[range]](), 0
        for start, size in [
            *sorted(zip(self.offsets(table), table.sizes, strict=True)),
            (self.shard.table_offset, 0),
        ]:
            if start > end:
                if not groups or end - groups[-1][-1].stop > _NEAR_BYTES:
                    groups.append([])
                groups[-1].append(range(end, start))
            end = max(end, start + size)
        ranges = [Range(self.shard.key, gaps[0].start, gaps[-1].stop - gaps[0].start) for gaps in groups]
        for gaps, body in zip(groups, get(ranges), strict=True):
            yield from (
                (gap.start, body[gap.start - gaps[0].start : gap.stop - gaps[0].start]) for gap in gaps
            )


class Compressed(Layout):
    def table(self, raw: Bytes) -> BlockTable:
        return BlockTable(raw, self.shard, self.arrays, self.where)

    def cached_form(self, fetcher: Fetcher) -> Iterator[Bytes]:
        yield from expand(fetcher.whole(self.shard), self.shard, self.arrays, self.where)

    def cached_parts(self) -> list[tuple[int, str]]:
        shard = self.shard
        return [(shard.values_size, shard.values_digest), (shard.table_size, shard.table_digest)]

    def locate(self, path: str, table: Bytes) -> tuple[list[int], list[int]]:
        return _end_to_end(self.table(table).sizes)


class Linked(Layout):
    """A shard whose values lie in linked files. Linking decodes nothing, so the cached form carries its own digest."""

    def table(self, raw: Bytes) -> LinkIndex:
        return LinkIndex(raw, self.shard, self.arrays, self.where)

    def cached_form(self, fetcher: Fetcher) -> Iterator[Bytes]:
        table = bytes(fetcher.whole(self.shard)[self.shard.table_offset :])
        values = [flat.data for flat in self.values(self.table(table), fetcher.chunks)]
        yield from values
        yield digest_of([self.shard.digest.encode(), *values]).encode()
        yield table

    def cached_parts(self) -> list[tuple[int, str]]:
        shard = self.shard
        return [
            (shard.values_size + SEAL_BYTES, SEALED + shard.digest),
            (shard.table_size, shard.table_digest),
        ]

    def locate(self, path: str, table: Bytes) -> tuple[list[int], list[int]]:
        return _end_to_end(array_sizes(table, self.shard, self.arrays, self.where))

    def frame(self, table: Table, read: ReadCopy, get: GetOwnRanges) -> Iterator[tuple[int, Bytes]]:
        size = self.shard.values_size
        values = (read(min(_READ_BYTES, size - at), at) for at in range(0, size, _READ_BYTES))
        yield size, digest_of(chain([self.shard.digest.encode()], values)).encode()

    @staticmethod
    def values(index: LinkIndex, chunks: ChunkReader) -> list[np.ndarray]:
        """Each array as flat uint8."""
        data = [np.empty(size, np.uint8) for size in index.sizes]
        chunks.fill(box for array, flat in enumerate(data) for box in boxes_of(index, array, 0, flat))
        return data


def kind_of(shard: Shard) -> type[Layout]:
    return Linked if shard.linked else Compressed if shard.compressed else Plain


def rows_in_a_block(table: Table, number: int, array: StoredArray, rows: int) -> int:
    """How many of a shard's `rows` share a block or a chunk of this array. For values, on average."""
    row_bytes = table.sizes[number] / rows if array.role == "values" else array.entry_bytes
    return min(rows, max(1, int(table.block_bytes(number) / row_bytes))) if row_bytes else rows


def _end_to_end(sizes: list[int]) -> tuple[list[int], list[int]]:
    return list(accumulate(sizes[:-1], initial=0)), sizes
