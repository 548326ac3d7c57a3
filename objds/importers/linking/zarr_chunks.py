"""Looks up a shard's Zarr chunks. Nothing lists them, so a store of any size is linked in flat memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from objds.errors import DataError, NotFoundError
from objds.format.digest import block_checksum
from objds.format.links.filters import most_filtered_bytes
from objds.format.links.segments import CHECKSUM, FILE, OFFSET, SIZE, Segment
from objds.format.links.sources import LOOKS_AT_ONCE, Sources, pin_of
from objds.format.links.zarr import ZarrChunks, codec_text, decoded_chunk
from objds.store import Range, Store
from objds.store.base import ObjectInfo
from objds.threads import each

_BYTES_AT_ONCE = 32 * 2**20
_FILES_AT_ONCE = 256
_UNWRITTEN = 2**64 - 1
_ENTRY_BYTES = 16


def find_chunks(segment: Segment, sources: Sources, quick: bool) -> bool:
    """Completes its records, which come with each chunk's file, and as their offset its number in a shard.

    Returns whether they have their checksums, or with `quick` their files' pins.
    """
    layout, records = segment.encoding.zarr, segment.chunks.reshape(-1, 4)
    assert layout is not None
    by_file: defaultdict[int, list[int]] = defaultdict(list)
    for place, number in enumerate(records[:, FILE].tolist()):
        by_file[number].append(place)
    opened = [sources.open(segment.file_url(number)) for number in by_file]
    store, keys = opened[0][0], [key for _, key in opened]
    if not layout.per_shard and not quick:
        for place, body in enumerate(_bodies(store, keys, segment.encoding.chunk_bytes)):
            if body is not None:
                records[place, SIZE] = _size(len(body), store, keys[place])
                records[place, CHECKSUM] = block_checksum(body)
        return True

    def look_up(key: str) -> tuple[ObjectInfo, np.ndarray] | None:
        if (info := store.stat(key)) is None:
            return None
        whole = np.array([[0, _size(info.size, store, key)]], np.uint64)
        return info, _shard_index(store, info, layout) if layout.per_shard else whole

    for places, found in zip(by_file.values(), each(look_up, keys, LOOKS_AT_ONCE), strict=True):
        if found is not None:
            records[places, :2] = found[1][records[places, OFFSET]]
            records[places, CHECKSUM] = pin_of(found[0].size, found[0].tag)
    return quick


def _size(size: int, store: Store, key: str) -> int:
    """In a record, no bytes would mean an unwritten chunk."""
    if not size:
        raise DataError(f"The chunk {store.url(key)} is empty. Check that the store is whole.")
    return size


def _bodies(store: Store, keys: Sequence[str], chunk_bytes: int) -> Iterator[bytes | None]:
    limit, step = most_filtered_bytes(chunk_bytes), min(max(1, _BYTES_AT_ONCE // chunk_bytes), _FILES_AT_ONCE)

    def if_written(key: str) -> bytes | None:
        with suppress(NotFoundError):
            return store.get(key, limit)
        return None

    for start in range(0, len(keys), step):
        some = keys[start : start + step]
        try:
            bodies: Sequence[bytes | None] = store.get_many(some, limit)
        except NotFoundError:
            bodies = list(each(if_written, some, LOOKS_AT_ONCE))
        yield from bodies


def _shard_index(store: Store, info: ObjectInfo, layout: ZarrChunks) -> np.ndarray:
    """The offset and size of each chunk."""
    size = layout.per_shard * _ENTRY_BYTES
    stored = size + 4 * layout.index_has_checksum
    try:
        if stored > info.size:
            raise ValueError("it is cut short")
        (raw,) = store.get_ranges(
            [Range(info.key, 0 if layout.index_at_start else info.size - stored, stored)]
        )
        codecs = (codec_text({"id": "crc32c"}),) * layout.index_has_checksum
        index = np.frombuffer(decoded_chunk(raw, codecs, size), "<u8").reshape(-1, 2)
        is_unwritten = (index == _UNWRITTEN).all(axis=1, keepdims=True)
        index = np.where(is_unwritten, np.uint64(0), index)
        if index.max() > info.size or index.sum(axis=1).max() > info.size:
            raise ValueError("it lists chunks past the file's end")
    except ValueError as error:
        raise DataError(
            f"The index of {store.url(info.key)} is damaged: {error}. Check that the store is whole."
        ) from None
    return index
