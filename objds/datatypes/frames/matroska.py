"""The structure of MKV and WebM files. FFmpeg passes over what is damaged or missing in them, with no error."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from objds.datatypes.casts import Refused

_MAGIC = b"\x1a\x45\xdf\xa3"
_HEADER_BYTES = 24
_FILE, _SEGMENT, _CLUSTER, _GROUP, _SIMPLE_BLOCK, _BLOCK = 0, 0x18538067, 0x1F43B675, 0xA0, 0xA3, 0xA1
_TRACKS, _TRACK, _TRACK_NUMBER, _VOID, _CRC = 0x1654AE6B, 0xAE, 0xD7, 0xEC, 0xBF
_METADATA = (0x114D9B74, 0x1549A966, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367)
_CHILDREN = {
    _FILE: {int.from_bytes(_MAGIC), _SEGMENT},
    _SEGMENT: {_CLUSTER, _TRACKS, *_METADATA},
    _TRACKS: {_TRACK},
    _TRACK: {_TRACK_NUMBER},
    _CLUSTER: {_SIMPLE_BLOCK, _GROUP, 0xE7, 0xA7, 0xAB, 0x5854},
    _GROUP: {_BLOCK, 0xA2, 0x75A1, 0x9B, 0xFA, 0xFB, 0xFD, 0xA4, 0x75A2, 0x8E, 0xC8},
}
"""The elements that lead to blocks and track numbers, and the IDs that RFC 9559 allows in each."""
_WAY_OUT = (
    "To do without the frames that are lost, put the output of `ffmpeg -i FILE -c copy NEW.mkv` in its place"
)


def is_matroska(file: IO[bytes]) -> bool:
    return _peek(file, 0).startswith(_MAGIC)


def complete(packets: Iterator[Any], file: IO[bytes]) -> Iterator[Any]:
    """One track's packets, checked against its blocks.

    The walk keeps in step with the demuxer, so it reads only bytes that were just fetched.
    """
    blocks, counts, track, given, reached = _blocks(file), Counter[int](), None, 0, -1
    for packet in packets:
        while reached < (packet.pos or -1) and (block := next(blocks, None)):
            reached, number = block
            counts[number] += 1
            track = number if reached == packet.pos else track
        given += packet.size > 0
        yield packet
    counts.update(number for _, number in blocks)
    if track is not None and given < counts[track]:
        raise Refused(
            f"it is damaged: only {given:,} of its {counts[track]:,} frames can be read. {_WAY_OUT}"
        )


def _blocks(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """The offset and track number of each block that holds data."""
    position = file.tell()
    length = file.seek(0, os.SEEK_END)
    file.seek(position)
    at = 0
    inside: list[tuple[int, int | None]] = [(_FILE, None)]  # Each open element, and its end if it states one.
    has_segment, tracks = False, set[int]()
    while at < length:
        header = _peek(file, at)
        kind, size, width = _element(header)
        while len(inside) > 1 and _has_ended(*inside[-1], at, kind):
            inside.pop()
        parent = inside[-1][0]
        if parent == _FILE and has_segment and kind not in (*_CHILDREN[_FILE], _CLUSTER):
            return  # Padding may follow a segment that states its size.
        start, has_segment = at + width, has_segment or kind == _SEGMENT
        stop = start + (size or 0)
        if (
            not _is_allowed(kind, parent)
            or (size is None and kind not in (_SEGMENT, _CLUSTER))
            or any(end is not None and stop > end for _, end in inside)
        ):
            raise _damaged(at)
        if stop > length:
            raise Refused(f"it is cut short: it has {length:,} of its {stop:,} bytes. {_WAY_OUT}")
        if kind == _TRACK_NUMBER:
            tracks.add(int.from_bytes(header[width : stop - at]))
        elif kind in (_SIMPLE_BLOCK, _BLOCK):
            track, track_width = _integer(header[width:])
            if tracks and track not in tracks:
                raise _damaged(at)
            if stop > start + track_width + 3:  # A time and flags follow the track number.
                yield start, track
        if kind in _CHILDREN:
            inside.append((kind, None if size is None else stop))
        at = start if kind in _CHILDREN else stop


def _damaged(at: int) -> Refused:
    return Refused(f"it is damaged at byte {at:,}. {_WAY_OUT}")


def _is_allowed(kind: int, parent: int) -> bool:
    """A track's many settings are left to FFmpeg."""
    return parent == _TRACK or kind in _CHILDREN[parent] or kind in (_VOID, _CRC)


def _has_ended(element: int, end: int | None, at: int, following: int) -> bool:
    """In a live recording, an element ends where one of a higher level begins."""
    if end is not None:
        return at >= end
    return following in _CHILDREN[_FILE] or (element == _CLUSTER and following in _CHILDREN[_SEGMENT])


def _element(header: bytes) -> tuple[int, int | None, int]:
    """An element's ID (-1 if it has none), its size if it states one, and the length of these two."""
    _, id_width = _integer(header)
    size, size_width = _integer(header[id_width:])
    kind = int.from_bytes(header[:id_width]) if id_width <= 4 and size_width <= 8 else -1
    return kind, None if size == 2 ** (7 * size_width) - 1 else size, id_width + size_width


def _integer(data: bytes) -> tuple[int, int]:
    """A variable-length integer and its width, which its leading zeros give."""
    width = 9 - int.from_bytes(data[:1]).bit_length()
    return int.from_bytes(data[:width]) & (2 ** (7 * width) - 1), width


def _peek(file: IO[bytes], at: int) -> bytes:
    """The demuxer shares the file, and goes on from where it left it."""
    position = file.tell()
    file.seek(at)
    data = file.read(_HEADER_BYTES)
    file.seek(position)
    return data
