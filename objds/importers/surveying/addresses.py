"""Where an attribute's values lie in a source, in terms that all formats share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from objds.format.links.segments import OFFSET, OWN, SIZE, Encoding, Ints, Segment, grid_of

_CHECKED_TOGETHER = 64 * 1024
ROWS_CHECKED_TOGETHER = 8 * 1024
"""The bytes of small rows. A run of them ends anywhere, and so fetches about one stretch more than it needs."""


class Address(NamedTuple):
    """All values of one attribute in one array. The segment has no source yet."""

    whole: Segment
    locate: Callable[[Segment], np.ndarray] | None = None
    """Works out a segment's records, where those aren't listed."""

    @classmethod
    def unlisted(
        cls, name: str, encoding: Encoding, shape: Ints, locate: Callable[[Segment], np.ndarray] | None
    ) -> "Address":
        """An address whose chunks aren't listed, and so take no memory. Without `locate`, all are unwritten."""
        origin = (0,) * len(shape)
        records = np.broadcast_to(np.zeros(4, np.uint64), (*grid_of(origin, shape, encoding.chunk), 4))
        return cls(Segment(OWN, name, encoding, origin, shape, records), locate)

    @classmethod
    def contiguous(cls, name: str, encoding: Encoding, shape: Ints, start: int) -> "Address":
        """An array in C order from byte `start` on. Its encoding's chunk is a `stretch_shape`."""
        return cls.unlisted(name, encoding, shape, partial(_contiguous_records, start, shape))

    def part(self, corner: Ints, sizes: Ints) -> Segment:
        part = self.whole.part(corner, sizes)
        return _without_unpicked_chunks(replace(part, chunks=self.locate(part)) if self.locate else part)

    def between(self, start: int, stop: int) -> "Address":
        """The address of only these rows."""
        return self._replace(whole=self.whole.part((start,), (stop - start,)))

    def from_group(self) -> "Address":
        """For an array of a sparse matrix. In Zarr its source is then the metadata of the group above it."""
        if (layout := (whole := self.whole).encoding.zarr) is None:
            return self
        layout = layout._replace(prefix=f"{whole.name.rpartition('/')[2]}/{layout.prefix}")
        return self._replace(whole=replace(whole, encoding=whole.encoding._replace(zarr=layout)))

    def picking(self, picks: Mapping[int, np.ndarray]) -> "Address":
        """The address of only these indices along some axes. Along the rows' axis they must be consecutive."""
        whole = self.whole
        picks = {whole.encoding.axes[axis]: some for axis, some in picks.items()}
        spans = [picks.get(axis, np.array([0, whole.extent[axis] - 1])) for axis in whole.encoding.axes]
        box = whole.part([int(one.min()) for one in spans], [int(np.ptp(one)) + 1 for one in spans])
        inside = {axis: some - some.min() for axis, some in picks.items()}
        return self._replace(whole=_with_picks(box, inside))


def stretch_shape(shape: Ints, item_bytes: int) -> Ints:
    """A chunk whose values follow each other in the file."""
    chunk, room = [], max(1, _CHECKED_TOGETHER // item_bytes)
    for size in reversed(shape):
        chunk.append(min(size, room))
        room = max(1, room // size)
    return tuple(reversed(chunk))


def chunk_places(segment: Segment) -> list[np.ndarray]:
    """For each stored axis the numbers of the chunks that it touches, shaped to broadcast."""
    places: tuple[np.ndarray, ...] = np.indices(segment.chunks.shape[:-1], sparse=True)
    firsts = (start // step for start, step in zip(segment.origin, segment.encoding.chunk, strict=True))
    return [one + first for one, first in zip(places, firsts, strict=True)]


def _contiguous_records(start: int, shape: Ints, part: Segment) -> np.ndarray:
    encoding, records = part.encoding, np.zeros(part.chunks.shape, np.uint64)
    records[..., OFFSET], records[..., SIZE] = start, encoding.item_bytes
    for axis, places in enumerate(chunk_places(part)):
        step = encoding.chunk[axis]
        first = places * step
        records[..., OFFSET] += (first * math.prod(shape[axis + 1 :]) * encoding.item_bytes).astype("u8")
        records[..., SIZE] *= np.minimum(step, shape[axis] - first).astype("u8")
    return records


def _without_unpicked_chunks(segment: Segment) -> Segment:
    """The same values, as a box in an array that has only the chunks which hold them."""
    origin, extent, records, picks = list(segment.origin), list(segment.extent), segment.chunks, {}
    for axis, indices in segment.encoding.picks:
        step = segment.encoding.chunk[axis]
        places, inside = np.divmod(np.add(indices, origin[axis] % step), step)
        kept, places = np.unique(places, return_inverse=True)
        moved = places * step + inside
        origin[axis], extent[axis] = int(moved.min()), int(np.ptp(moved)) + 1
        records, picks[axis] = records.take(kept, axis), moved - origin[axis]
    if not picks:
        return segment
    return _with_picks(replace(segment, origin=tuple(origin), extent=tuple(extent), chunks=records), picks)


def _with_picks(box: Segment, picks: Mapping[int, Any]) -> Segment:
    scattered = ((axis, tuple(some.tolist())) for axis, some in picks.items() if (np.diff(some) != 1).any())
    return replace(box, encoding=box.encoding._replace(picks=tuple(scattered)))
