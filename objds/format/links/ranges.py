"""Variable-length values at any addresses of a file, such as a tar's members."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from objds.format.links.segments import SIZE, Encoding, PinnedFile, Segment, Slices

MAX_RANGE_BYTES = 2**20
"""A longer value is listed, checked and fetched as several ranges."""
_ENCODING = Encoding((MAX_RANGE_BYTES,), (), True, 1, 0, np.dtype("u1"), (), (0,), ranges=True)


@dataclass(frozen=True, eq=False)
class RangeSegment(Segment):
    """A stretch of an array that is the bytes of its chunks end to end. Each chunk has a size of its own."""

    @classmethod
    def of(cls, source: PinnedFile, name: str, records: np.ndarray) -> "RangeSegment":
        """A segment of these records. Raises ValueError if one is empty or too long."""
        sizes = records[:, SIZE]
        if not source.url or not len(sizes) or sizes.min() < 1 or sizes.max() > MAX_RANGE_BYTES:
            raise ValueError(f"{name!r} has ranges that can't be")
        return cls(source, name, _ENCODING, (0,), (int(sizes.sum()),), records)

    def part(self, corner: Sequence[int], sizes: Sequence[int]) -> "RangeSegment":
        start = self.origin[0] + corner[0]
        first, last = (self._bounds.searchsorted([start, start + sizes[0] - 1], "right") - 1).tolist()
        inside = start - int(self._bounds[first])
        return replace(self, origin=(inside,), extent=(sizes[0],), chunks=self.chunks[first : last + 1])

    def overlaps(self) -> Iterator[tuple[list[int], Slices, Slices]]:
        at = -self.origin[0]
        for record in self.chunks.tolist():
            low, high = max(at, 0), min(at + record[SIZE], self.extent[0])
            yield record, (slice(low - at, high - at),), (slice(low, high),)
            at += record[SIZE]

    def chunk_values(self, decoded: Any) -> np.ndarray:
        return np.frombuffer(decoded, np.uint8)

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.append(0, self.chunks[:, SIZE].astype(np.int64).cumsum())
