"""The block table at the end of a shard: where each block lies, and its checksum."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from objds.format.arrays import StoredArray
from objds.format.codecs import NONE, decode_block
from objds.format.digest import block_checksum, damaged, digest_of
from objds.format.entries import Shard
from objds.store import Bytes

_MAGIC = b"OBJDSBT1"
_HEADER = struct.Struct("<8sQ")
_ARRAY = struct.Struct("<QQ")
_BLOCK_RECORD_BYTES = 24
_MAX_BLOCK_BYTES = 2**20  # unless it is one entry
SMALL_SHARE = 1 / 128
"""An array with at most this share of its shard's values is small. It lies beside the table, and is fetched whole."""
_BETWEEN_ARRAYS_BYTES = 512


class ArrayBlocks(NamedTuple):
    size: int
    """Decoded bytes of the whole array."""
    block_size: int
    """Decoded bytes of a block. The last may hold fewer; compressed, it is padded with zeros."""
    records: np.ndarray
    """One (offset, stored bytes, checksum) for each block, as uint64."""

    @property
    def offset(self) -> int:
        """Where an uncompressed array starts."""
        return int(self.records[0, 0]) if self.size else 0


def encode_table(blocks: Sequence[ArrayBlocks]) -> bytes:
    sizes = (_ARRAY.pack(array.size, array.block_size) for array in blocks)
    records = (array.records.astype("<u8").tobytes() for array in blocks)
    return b"".join([_HEADER.pack(_MAGIC, len(blocks)), *sizes, *records])


def small_arrays_bytes(shard: Shard, arrays: Sequence[StoredArray]) -> int:
    """About what a shard's small arrays of known size take before its table."""
    most = 0 if shard.compressed else int(SMALL_SHARE * shard.values_size)
    sizes = (array.size_for(shard.rows) for array in arrays)
    return min(sum(size + _BETWEEN_ARRAYS_BYTES for size in sizes if size and size <= most), 2 * most)


class BlockTable:
    """A shard's table, checked against its commit and its schema before any number in it is used."""

    def __init__(self, raw: Bytes, shard: Shard, arrays: Sequence[StoredArray], where: str) -> None:
        self._shard, self._arrays, self._where = shard, arrays, where
        if digest_of([raw]) != shard.table_digest:
            raise damaged(where, "its block table does not match its commit")
        try:
            self.raw = bytes(raw)
            self.blocks = _parse(self.raw, shard, arrays)
        except ValueError as error:
            raise damaged(where, f"its block table {error}") from None
        self.sizes = [one.size for one in self.blocks]
        self.memory, self.small_bytes = len(raw), SMALL_SHARE * shard.values_size

    def block_bytes(self, array: int) -> int:
        return self.blocks[array].block_size

    def decode(self, array: int, block: int, stored: Bytes, count: int = 1) -> Bytes:
        """The values of a block, given its stored bytes. Of an uncompressed array, those of `count` blocks."""
        size, block_size, records = self.blocks[array]
        if count > 1:
            view = memoryview(stored)
            blocks = [view[start : start + block_size] for start in range(0, len(view), block_size)]
            if list(map(block_checksum, blocks)) != records[block : block + count, 2].tolist():
                for number, one in enumerate(blocks, block):
                    self.decode(array, number, one)
            return stored
        try:
            if block_checksum(stored) != records.item(block, 2):
                raise ValueError("its checksum is wrong")
            decoded = decode_block(stored, block_size, self._arrays[array].shuffle_bytes, self._shard.codec)
        except ValueError as error:
            name = self._arrays[array].attribute.name
            raise damaged(self._where, f"block {block} of attribute {name!r}: {error}") from None
        remaining = size - block * block_size
        return decoded if len(decoded) <= remaining else decoded[:remaining]


def _parse(raw: bytes, shard: Shard, arrays: Sequence[StoredArray]) -> list[ArrayBlocks]:
    position = _HEADER.size + _ARRAY.size * len(arrays)
    if len(raw) < position or _HEADER.unpack_from(raw) != (_MAGIC, len(arrays)):
        raise ValueError("does not list the schema's arrays")
    parsed = []
    for array, (size, block_size) in zip(
        arrays, _ARRAY.iter_unpack(raw[_HEADER.size : position]), strict=True
    ):
        if size % array.entry_bytes or array.size_for(shard.rows) not in (None, size):
            raise ValueError(f"gives {array.path} {size:,} bytes, which is not {shard.rows:,} rows")
        is_split = shard.split_rows and block_size < array.entry_bytes and block_size in array.slabs
        is_aligned = is_split or block_size % array.entry_bytes == 0
        if not 0 < block_size <= max(_MAX_BLOCK_BYTES, array.entry_bytes) or not is_aligned:
            raise ValueError(f"gives {array.path} blocks of {block_size:,} bytes")
        count = -(-size // block_size)
        if position + count * _BLOCK_RECORD_BYTES > len(raw):
            raise ValueError("is cut short")
        blocks = ArrayBlocks(size, block_size, np.frombuffer(raw, "<u8", count * 3, position).reshape(-1, 3))
        if count and not _placed_properly(blocks, shard):
            raise ValueError(f"puts a block of {array.path} where it can't be")
        parsed.append(blocks)
        position += count * _BLOCK_RECORD_BYTES
    if position != len(raw) or sum(blocks.size for blocks in parsed) != shard.values_size:
        raise ValueError("does not add up to the size in its commit")
    return parsed


def _placed_properly(blocks: ArrayBlocks, shard: Shard) -> bool:
    places = blocks.records[:, :2]
    if int(places.max()) > shard.table_offset:
        return False
    offsets, sizes = places.astype(np.int64).T
    if (offsets + sizes).max() > shard.table_offset or sizes.min() == 0:
        return False
    if shard.codec != NONE:
        return bool(sizes.max() <= 2 * blocks.block_size + 1024)
    starts = np.arange(len(offsets)) * blocks.block_size
    expected_sizes = np.minimum(blocks.block_size, blocks.size - starts)
    return bool((offsets == offsets[0] + starts).all() and (sizes == expected_sizes).all())
