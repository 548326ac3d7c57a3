"""Gathers a linked shard's values: fetches the chunks that some boxes touch, checks them and decodes them."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from objds.datatypes.casts import Refused
from objds.errors import DataError, IntegrityError
from objds.format.digest import block_checksum, damaged
from objds.format.links.filters import most_filtered_bytes
from objds.format.links.index import LinkIndex
from objds.format.links.segments import CHECKSUM, OFFSET, SIZE, SKIPPED, PinnedFile, Segment, Slices
from objds.format.links.sources import (
    GetRanges,
    Sources,
    Stretch,
    changed,
    fetch_stretches,
    plain_ranges,
    require_unchanged,
)
from objds.format.refetch import checked_replies
from objds.store import Bytes, Store

NEAR_BYTES = 8 * 1024
"""Enough to pass over one of HDF5's own nodes between two chunks."""
NEAR_BYTES_IN_BULK = 256 * 1024
_REQUEST_BYTES = 4 * 2**20
_ROUND_BYTES = 32 * 2**20


class Kept(Protocol):
    def get(self, key: Hashable) -> Any: ...

    def put(self, key: Hashable, value: Any, size: int) -> None: ...


class Box(NamedTuple):
    """Values to be read, and where they go."""

    segment: Segment
    out: np.ndarray
    """Shaped as the segment's rows, in the attribute's type."""
    shard_key: str = ""
    checked: bool = False


class _Chunk(NamedTuple):
    box: Box
    record: list[int]
    uses: list[tuple[Segment, Slices, np.ndarray]]


def boxes_of(index: LinkIndex, array: int, start: int, out: np.ndarray) -> Iterator[Box]:
    """What fills `out` with the bytes of an array from `start` on."""
    bounds, stop = index.bounds[array], start + len(out)
    number, first = bisect_right(bounds, start) - 1, start
    while start < stop:
        segment, end = index.segments[array][number], min(stop, bounds[number + 1])
        if end == start:  # The columns of sparse entries, which come with their values.
            number += 1
            continue
        row_bytes = (bounds[number + 1] - bounds[number]) // segment.rows
        row, inside = divmod(start - bounds[number], row_bytes)
        rows, beyond = divmod(end - start, row_bytes)
        if inside or beyond:
            raise damaged(index.where, f"the offsets of {index.arrays[array].path} cut through a linked row")
        data = out[start - first : end - first]
        for one in index.segments[array][number - bool(segment.encoding.entries) : number + 1]:
            if one.encoding.entries:
                target = one.encoding.entries.field_of(data)
            else:
                dtype = np.uint8 if one.holds_bytes else index.arrays[array].attribute.dtype
                target = data.view(dtype).reshape(rows, *one.row_shape)
            part = one if rows == one.rows else one.part([row], [rows])
            yield Box(part, target, index.shard.key, index.shard.checked)
        start, number = end, number + 1


def crop_of(index: LinkIndex, array: int, row: int, corner: Sequence[int], out: np.ndarray) -> Box | None:
    """What fills `out` with a box of one row. None if the row's axes are not its dataset's."""
    stored, bounds = index.arrays[array], index.bounds[array]
    number = bisect_right(bounds, start := row * stored.entry_bytes) - 1
    segment = index.segments[array][number]
    extra = len(segment.row_shape) - len(stored.entry_shape)  # The axis of logs, of which it has one.
    if (
        segment.holds_bytes
        or segment.encoding.picks
        or segment.row_shape != (*[1] * extra, *stored.entry_shape)
        or 1 + extra + len(corner) > len(segment.extent)
    ):
        return None
    first = (start - bounds[number]) // stored.entry_bytes
    part = segment.part([first, *[0] * extra, *corner], [1, *[1] * extra, *out.shape[1 : 1 + len(corner)]])
    return Box(part, out.reshape(1, *part.row_shape), index.shard.key, index.shard.checked)


def in_rounds(
    stretches: Iterable[Stretch], near: int, decoded_size: Callable[[Stretch], int] = lambda _: 0
) -> Iterator[list[tuple[Stretch, list[Stretch]]]]:
    """Joins stretches that lie near each other into requests, and those into rounds of bounded size.

    A request's chunks are decoded together, so their `decoded_size` is bounded too.
    """
    requests: list[list[Stretch]] = []
    source, start, end, total, decoded = None, 0, 0, 0, 0

    def joined(some: list[Stretch]) -> tuple[Stretch, list[Stretch]]:
        return Stretch(*some[0][:2], some[-1].offset + some[-1].length - some[0].offset), some

    for one in sorted(stretches):
        has_room = one.offset - start < _REQUEST_BYTES and decoded < _ROUND_BYTES
        if one.source == source and 0 <= one.offset - end <= near and has_room:
            requests[-1].append(one)
            total += one.offset - end
        else:
            if total >= _ROUND_BYTES:
                yield list(map(joined, requests))
                requests, total = [], 0
            requests.append([one])
            source, start, decoded = one.source, one.offset, 0
        decoded += decoded_size(one)
        end = one.offset + one.length
        total += one.length
    if requests:
        yield list(map(joined, requests))


class ChunkReader:
    """`store` is the dataset's. With `kept`, decoded chunks are used again."""

    def __init__(
        self,
        store: Store,
        sources: Sources,
        get: GetRanges = plain_ranges,
        near: int = NEAR_BYTES_IN_BULK,
        kept: Kept | None = None,
    ) -> None:
        self._store, self._sources, self._get, self._near, self._kept = store, sources, get, near, kept

    def fill(self, boxes: Iterable[Box]) -> None:
        chunks: dict[Stretch, _Chunk] = {}
        to_convert = []
        for box in boxes:
            segment, values = box.segment, box.out
            encoding = segment.encoding
            if not encoding.is_as_stored or not encoding.keeps_values(values.dtype):
                values = np.empty(segment.box_shape, encoding.dtype)
                to_convert.append((box, values))
            back = sorted(range(len(encoding.axes)), key=encoding.axes.__getitem__)
            values = values.transpose(*back, *range(len(back), values.ndim))
            # Copied values are told apart by their shard, which stands where a source has its tag.
            own = None if segment.source.url else PinnedFile("", 0, box.shard_key)
            for record, in_chunk, in_box in segment.overlaps():
                if not record[SIZE]:
                    values[in_box] = encoding.values_in(encoding.fill or bytes(encoding.item_bytes), ())
                    continue
                stretch = Stretch(own or segment.source_of(record, box.checked), record[OFFSET], record[SIZE])
                if stretch not in chunks:
                    if stretch.length > most_filtered_bytes(encoding.chunk_bytes):
                        raise self._unreadable(stretch, segment, "it takes far more bytes than it holds")
                    chunks[stretch] = _Chunk(box, record, [])
                chunks[stretch].uses.append((segment, in_chunk, values[in_box]))
        for stretch, decoded in self._decoded(chunks):
            for segment, in_chunk, target in chunks[stretch].uses:
                try:
                    target[...] = segment.chunk_values(decoded)[in_chunk]
                except TypeError:
                    raise self._unreadable(stretch, segment, "the index gives it two sizes") from None
        for box, values in to_convert:
            try:
                box.out[...] = box.segment.encoding.converted(values, box.out.dtype)
            except Refused as refused:
                raise DataError(
                    f"{box.segment.name!r} in {box.segment.source.url}: {refused.cause.partition('. ')[0]}. "
                    "Link it with a --type that holds it."
                ) from None

    def _decoded(self, chunks: dict[Stretch, _Chunk]) -> Iterator[tuple[Stretch, Bytes]]:
        absent, kept = [], self._kept
        for stretch, chunk in chunks.items():
            if kept is not None and (decoded := kept.get((stretch, *chunk.record))) is not None:
                yield stretch, decoded
            else:
                absent.append(stretch)

        def fetch(requests: Sequence[tuple[Stretch, list[Stretch]]]) -> list[Bytes]:
            bodies = self._fetch([whole for whole, _ in requests])
            # Asked afterwards: a file that is still the same was so when it was read.
            unchecked = (whole.source for whole, parts in requests if not chunks[parts[0]].box.checked)
            require_unchanged(unchecked, self._sources)
            return bodies

        def decode(request: tuple[Stretch, list[Stretch]], body: Bytes) -> list[tuple[Stretch, Bytes]]:
            # Slices of bytes are copies, so that one kept chunk doesn't hold on to the whole reply.
            start, view = request[0].offset, memoryview(body) if kept is None else body
            return [
                (
                    one,
                    self._decode(
                        one, chunks[one], view[one.offset - start : one.offset - start + one.length]
                    ),
                )
                for one in request[1]
            ]

        for requests in in_rounds(
            absent, self._near, lambda one: chunks[one].box.segment.encoding.chunk_bytes
        ):
            for some in checked_replies(requests, fetch, decode):
                for stretch, decoded in some:
                    if kept is not None:
                        kept.put((stretch, *chunks[stretch].record), decoded, len(decoded))
                    yield stretch, decoded

    def _fetch(self, stretches: Sequence[Stretch]) -> list[Bytes]:
        def locate(source: PinnedFile) -> tuple[Store, str]:
            return self._sources.open(source.url) if source.url else (self._store, source.tag)

        return fetch_stretches(stretches, locate, self._get)

    def _decode(self, stretch: Stretch, chunk: _Chunk, stored: Bytes) -> Bytes:
        segment, source = chunk.box.segment, stretch.source
        if (chunk.box.checked or not source.url) and block_checksum(stored) != chunk.record[CHECKSUM]:
            if source.url:
                raise changed(
                    source.url, f"the chunk of {segment.name!r} at byte {stretch.offset:,} is another"
                )
            raise self._unreadable(stretch, segment, "its checksum is wrong")
        try:
            return segment.encoding.decoded(stored, chunk.record[SKIPPED])
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise self._unreadable(stretch, segment, str(error)) from None

    def _unreadable(self, stretch: Stretch, segment: Segment, cause: str) -> IntegrityError:
        where = stretch.source.url or self._store.url(stretch.source.tag)
        return damaged(where, f"the chunk of {segment.name!r} at byte {stretch.offset:,}: {cause}")
