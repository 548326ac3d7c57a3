"""A video's rows as pieces: their headers are copied, and their packets stay in the file."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from objds.datatypes.frames.groups import REFERENCE_BYTES, Frame, RowWriter
from objds.format.links.segments import PinnedFile, Segment
from objds.importers.linking.ragged import ByteRanges, RaggedValues
from objds.schema import DataAttribute

_Piece = bytes | tuple[int, int]
"""Bytes, or the start and size of a packet."""


class LinkedFrames(RaggedValues):
    def __init__(self, frames: Iterable[Frame]) -> None:
        writer, self._sizes, self._rows = RowWriter(), [0], list[list[_Piece]]()
        for frame in frames:
            self._sizes.append(len(stored := writer.write(frame)))
            self._rows.append(list(_pieces_of(stored, frame)))

    def byte_bounds(self, attribute: DataAttribute) -> np.ndarray:
        return np.cumsum(self._sizes)

    def pieces(self, start: int, stop: int, source: PinnedFile, name: str) -> Iterator[Segment | bytes]:
        every = (piece for row in self._rows[start:stop] for piece in row)
        for is_copied, some in groupby(every, lambda piece: isinstance(piece, bytes)):
            alike = list(some)
            if is_copied:
                yield b"".join(piece for piece in alike if isinstance(piece, bytes))
            else:
                starts, sizes = np.array(alike, np.int64).T
                yield from ByteRanges(starts, sizes).pieces(0, len(sizes), source, name)


def _pieces_of(stored: bytes, frame: Frame) -> Iterator[_Piece]:
    done = 0
    for group in frame.groups if len(stored) > REFERENCE_BYTES[1] else ():
        if group.address and (start := stored.find(group.body, done)) >= 0:
            stop = start + len(group.body)
            yield stored[done : stop - sum(group.address.sizes)]
            yield from zip(*group.address, strict=True)
            done = stop
    yield stored[done:]
