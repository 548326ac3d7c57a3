"""Checks that a shard is what its commit says, to our readers and to any HDF5 library."""

import io
from typing import Any

from objds.format.arrays import StoredArray, stored_arrays
from objds.format.digest import damaged
from objds.format.entries import Shard
from objds.format.layout import Linked
from objds.format.links.chunks import ChunkReader
from objds.format.links.sources import Sources, require_unchanged
from objds.format.shard_reader import declared_dataset, expand
from objds.format.table import ArrayBlocks, BlockTable
from objds.process import no_fork, preload
from objds.schema import Schema
from objds.store import Bytes, Store

_FILTERS = {"none": set(), "zlib": {1}, "bzip2": {307}, "blosc": {32001}}
_SHUFFLE_FILTER = 2


def check_shard(stored: Bytes, shard: Shard, schema: Schema, where: str) -> None:
    """Check a shard's table, blocks, decoded values and HDF5 structure. HDF5 reads no value or attribute."""
    h5py = preload("h5py")
    arrays = stored_arrays(schema)
    for _ in expand(stored, shard, arrays, where):
        pass
    table = BlockTable(memoryview(stored)[shard.table_offset :], shard, arrays, where)
    with no_fork:
        try:
            file = h5py.File(io.BytesIO(stored), "r")
        except (OSError, OverflowError, ValueError) as error:
            raise damaged(where, "it is not an HDF5 file") from error
        with file:
            for array, blocks in zip(arrays, table.blocks, strict=True):
                try:
                    agrees = _agrees(h5py, file, array, blocks, shard.codec)
                except (KeyError, OSError, OverflowError, RuntimeError, TypeError, ValueError):
                    agrees = False
                if not agrees:
                    raise damaged(where, f"HDF5 doesn't find {array.path} where and as its block table says")


def check_linked_shard(stored: Bytes, shard: Shard, schema: Schema, store: Store, sources: Sources) -> None:
    """Check a linked shard's index, and fetch and decode each of its chunks."""
    index = Linked(shard, stored_arrays(schema), store.url(shard.key)).table(stored[shard.table_offset :])
    Linked.values(index, ChunkReader(store, sources))
    # A file that has only grown still gives the rows that were linked, but no longer means them.
    require_unchanged((one.source for some in index.segments for one in some), sources, by_tag=False)


def _agrees(h5py: Any, file: Any, array: StoredArray, blocks: ArrayBlocks, codec: str) -> bool:
    if (dataset := declared_dataset(h5py, file.id, array, blocks)) is None:
        return False
    if not blocks.size:
        return True
    if not _FILTERS[codec]:
        return bool(dataset.get_offset() == blocks.offset)
    settings, chunks = dataset.get_create_plist(), list[Any]()
    filters = {settings.get_filter(number)[0] for number in range(settings.get_nfilters())}
    dataset.chunk_iter(chunks.append)
    places = [[chunk.byte_offset, chunk.size] for chunk in sorted(chunks, key=lambda one: one.chunk_offset)]
    return bool(
        filters - {_SHUFFLE_FILTER} == _FILTERS[codec]
        and settings.get_chunk() == array.chunk_shape(blocks.block_size)
        and places == blocks.records[:, :2].tolist()
    )
