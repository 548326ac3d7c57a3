"""How frames are stored. A group of pictures lies in the first row that needs it, and later rows refer back."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

CODECS = ("h264", "hevc", "vp9", "av1", "png")
HIDDEN = 0xFFFF
"""In place of a frame's number, for a packet that shows none."""
MAX_PACKETS = 2**15 - 1
ENTRY = np.dtype([("size", "<u4"), ("frame", "<u2")])

_CODEC = struct.Struct("<B?BBBf")
_GROUP = struct.Struct("<IIHHHH")
_ROW, _REFERENCE, _SIZE = struct.Struct("<HB"), struct.Struct("<HI"), struct.Struct("<I")
_FARTHEST = 2**16 - 1
REFERENCE_BYTES = (_ROW.size + _REFERENCE.size, _ROW.size + 2 * _REFERENCE.size)
"""The size of a row that only refers to one group, and to two."""


class Codec(NamedTuple):
    """What a decoder needs besides the packets."""

    name: str
    is_irregular: bool = False
    """Packets replace parameters in `extradata`, or keyframes are mere recovery points. Each run then gets a decoder
    of its own, which bears with references to frames that it never saw. Such a file was decoded when it was saved."""
    orientation: int = 0
    """Bits that turn a frame upright: 1 transposes it; then 2 flips its rows, and 4 its columns."""
    colorspace: int = 2
    color_range: int = 0
    rate: float = 0
    """Mean frames a second, only for playing."""
    extradata: bytes = b""

    def to_bytes(self) -> bytes:
        return _CODEC.pack(CODECS.index(self.name), *self[1:-1]) + self.extradata


@lru_cache(maxsize=256)
def _codec(data: bytes) -> Codec:
    number, *settings = _CODEC.unpack_from(data)
    return Codec._make([CODECS[number], *settings, data[_CODEC.size :]])


class PacketRanges(NamedTuple):
    """Where a group's packets lie in a file, for a link."""

    starts: list[int]
    sizes: list[int]


class Group:
    """The packets from one keyframe to the next, in decoding order. Its frames are numbered as they are shown."""

    __slots__ = ("_codec_size", "_entries", "address", "body", "frames", "frames_before", "leading", "tag")

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.address: PacketRanges | None = None
        self.tag: int
        self.frames: int
        self.leading: int
        """The number of frames that are shown before the keyframe, and need the previous group too."""
        self.frames_before: int
        """The number of frames in the previous group, if any frames are leading."""
        self.tag, self._codec_size, self._entries, self.frames, self.leading, self.frames_before = (
            _GROUP.unpack_from(body)
        )

    @classmethod
    def of(cls, codec: Codec, entries: np.ndarray, data: bytes, leading: int = 0, before: int = 0) -> "Group":
        settings, frames = codec.to_bytes(), int((entries["frame"] != HIDDEN).sum())
        header = _GROUP.pack(
            xxhash.xxh3_64_intdigest(data) % 2**32,
            len(settings),
            len(entries),
            frames,
            leading,
            before * (leading > 0),
        )
        return cls(b"".join([header, settings, entries.tobytes(), data]))

    @property
    def codec(self) -> Codec:
        return _codec(self.body[_GROUP.size : _GROUP.size + self._codec_size])

    def packets(self) -> list[tuple[int, memoryview]]:
        """The packets, each with the number of the frame that it shows."""
        start, view, packets = _GROUP.size + self._codec_size, memoryview(self.body), []
        entries = np.frombuffer(view, ENTRY, self._entries, start)
        start += entries.nbytes
        for size, frame in entries.tolist():
            packets.append((frame, view[start : start + size]))
            start += size
        if start != len(view):
            raise ValueError("its packets don't add up to their stored size")
        return packets


@dataclass(slots=True, eq=False, repr=False)
class Frame:
    """One frame of a video, still compressed. A saver stores it without decoding it."""

    groups: tuple[Group, ...]
    """The groups that it needs, its own last. Empty if the stored row was invalid."""
    index: int
    holds_deleted: bool = False
    """Its groups also show rows that were deleted, so they must not be stored anywhere else."""

    def __repr__(self) -> str:
        if not self.groups:
            return "<damaged frame>"
        return f"<{self.groups[-1].codec.name} frame {self.index} in a group of {self.groups[-1].frames}>"


def frames_of(groups: Iterable[Group]) -> Iterator[Frame]:
    """All frames of consecutive groups."""
    before: tuple[Group, ...] = ()
    for group in groups:
        yield from (
            Frame((*before, group) if at < group.leading else (group,), at) for at in range(group.frames)
        )
        before = (group,)


class RowWriter:
    """Gives the stored bytes of consecutive rows."""

    def __init__(self) -> None:
        self._row = 0
        self._recent: dict[bytes, int] = {}
        """The row that holds each group which the last row needed."""

    def write(self, frame: Frame) -> bytes:
        row, recent, references, held = self._row, {}, [], []
        for group in frame.groups:
            first = self._recent.get(group.body, row)
            recent[group.body] = first = first if row - first <= _FARTHEST else row
            references.append(_REFERENCE.pack(row - first, group.tag))
            if first == row:
                held += [_SIZE.pack(len(group.body)), group.body]
        self._row, self._recent = row + 1, recent
        return b"".join([_ROW.pack(frame.index, len(references)), *references, *held])


class FrameRow(NamedTuple):
    """A stored row."""

    frame: int
    references: Sequence[tuple[int, int]]
    """For each group that it needs: how many stored rows back that lies, and its tag."""
    held: dict[int, Group]
    """The groups that lie in this row, by their tags."""


def parse_row(data: memoryview) -> FrameRow:
    try:
        index, count = _ROW.unpack_from(data)
        start = _ROW.size + count * _REFERENCE.size
        references, held = list(_REFERENCE.iter_unpack(data[_ROW.size : start])), {}
        while start < len(data):
            (size,) = _SIZE.unpack_from(data, start)
            start += _SIZE.size + size
            group = Group(bytes(data[start - size : start]))
            held[group.tag] = group
    except struct.error:
        return FrameRow(0, (), {})
    return FrameRow(index, references, held)


def frame_at(number: int, rows: dict[int, FrameRow]) -> Frame:
    """The frame of stored row `number`. The tags ensure that it never gets another video's pixels."""
    row = rows[number]
    try:
        return Frame(tuple(rows[number - back].held[tag] for back, tag in row.references), row.frame)
    except KeyError:
        return Frame((), row.frame)


class RowReader:
    """Gives the frames of the consecutive rows that a `RowWriter` made."""

    def __init__(self) -> None:
        self._number = -1
        self._rows: dict[int, FrameRow] = {}

    def read(self, data: bytes) -> Frame:
        self._number = number = self._number + 1
        self._rows[number] = row = parse_row(memoryview(data))
        frame, needed = frame_at(number, self._rows), {number - back for back, _ in row.references}
        self._rows = {its: one for its, one in self._rows.items() if its in needed}
        return frame
