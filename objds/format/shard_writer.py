"""Turns a shard's arrays into its bytes and its entry: blocks, HDF5 file, block table and digests."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from objds.format.arrays import StoredArray
from objds.format.codecs import NONE, codec_of, encode_block
from objds.format.digest import block_checksum, digest_of
from objds.format.entries import Shard
from objds.format.hdf5_writer import Blocked, write_hdf5
from objds.format.table import ArrayBlocks, encode_table
from objds.store import Bytes

# The bounds of a block's size in bytes. Within them, a block is small beside a piece, which is a sixteenth of a shard.
_PLAIN_BLOCK_BYTES = 1024, 16 * 1024
_CHUNK_BYTES = 4096, 64 * 1024
_BLOCKS_A_SHARD = 128
_WHOLE_ROW_BYTES = 2**19
"""Larger rows of a fixed shape get several blocks each, so that a crop needn't fetch the whole row."""


def encode_shard(
    key: str,
    rows: int,
    arrays: Sequence[StoredArray],
    data: Sequence[np.ndarray],
    compressor: dict[str, Any],
    inmemory: bool,
) -> tuple[Shard, list[Bytes]]:
    """The entry and the bytes of a shard. `data` is each array as flat uint8, and may be among those bytes."""
    codec = codec_of(compressor)
    # Compressing and hashing run here, outside the lock that HDF5 needs, so that threads share them.
    fewest, most = _PLAIN_BLOCK_BYTES if codec == NONE else _CHUNK_BYTES
    wanted = min(sum(map(len, data)) // _BLOCKS_A_SHARD, most)
    blocked = [
        _cut(array, flat, max(wanted, fewest), compressor) for array, flat in zip(arrays, data, strict=True)
    ]
    image, offsets = write_hdf5(blocked, compressor, inmemory)
    image_size = sum(map(len, image))
    table = encode_table([_describe(*pair) for pair in zip(blocked, offsets, strict=True)])
    shard = Shard(
        rows=rows,
        key=key,
        size=image_size + len(table),
        digest=digest_of([*image, table]),
        codec=codec,
        values_size=sum(map(len, data)),
        values_digest=digest_of(flat.data for flat in data),
        table_offset=image_size,
        table_digest=digest_of([table]),
        split_rows=any(one.block_size < one.array.entry_bytes for one in blocked),
    )
    return shard, [*image, table]


def _cut(array: StoredArray, data: np.ndarray, wanted: int, compressor: dict[str, Any]) -> Blocked:
    plain = codec_of(compressor) == NONE
    size = max(1, min(wanted, len(data)) // array.entry_bytes) * array.entry_bytes
    if array.entry_bytes > _WHOLE_ROW_BYTES:
        target = (_PLAIN_BLOCK_BYTES if plain else _CHUNK_BYTES)[1]
        slabs = [one for one in array.slabs if one >= _PLAIN_BLOCK_BYTES[1]]
        size = min(slabs, key=lambda one: abs(math.log(one / target)), default=size)
    starts = range(0, len(data), size)
    if plain:
        view = data.data
        return Blocked(array, data, size, [view[start : start + size] for start in starts])
    chunks = [data[start : start + size] for start in starts]
    if chunks and len(chunks[-1]) < size:
        chunks[-1] = np.pad(chunks[-1], (0, size - len(chunks[-1])))
    return Blocked(
        array, data, size, [encode_block(chunk, array.shuffle_bytes, compressor) for chunk in chunks]
    )


def _describe(blocked: Blocked, offsets: Sequence[int]) -> ArrayBlocks:
    records = np.array(
        [offsets, list(map(len, blocked.blocks)), list(map(block_checksum, blocked.blocks))], "u8"
    )
    return ArrayBlocks(len(blocked.data), blocked.block_size, records.T)
