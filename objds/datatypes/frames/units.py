"""What the headers of H.264's and HEVC's NAL units tell without a decoder."""

from collections.abc import Iterator
from typing import NamedTuple

from objds.datatypes.frames.groups import Codec


class _Syntax(NamedTuple):
    length_size_at: int
    """The byte of the extradata that says how many bytes a unit's length takes."""
    type_shift: int
    type_mask: int
    fresh_starts: range
    parameter_sets: range


_SYNTAXES = {
    "h264": _Syntax(4, 0, 31, range(5, 6), range(7, 9)),
    "hevc": _Syntax(21, 1, 63, range(16, 22), range(32, 35)),
}


def starts_afresh(codec: Codec, keyframe: memoryview) -> bool:
    """Whether the codec promises that later frames need nothing before it. H.264's recovery points don't."""
    syntax = _SYNTAXES.get(codec.name)
    return syntax is None or any(kind in syntax.fresh_starts for kind, _ in _units(syntax, codec, keyframe))


def stray_parameters(codec: Codec, packet: memoryview) -> bool:
    """Whether it may hold parameters that the extradata lacks."""
    if (syntax := _SYNTAXES.get(codec.name)) is None:
        return False
    if not _has_lengths(syntax, codec):
        return True
    units = _units(syntax, codec, packet)
    return any(kind in syntax.parameter_sets and bytes(unit) not in codec.extradata for kind, unit in units)


def _has_lengths(syntax: _Syntax, codec: Codec) -> bool:
    return len(codec.extradata) > syntax.length_size_at and codec.extradata[0] == 1


def _units(syntax: _Syntax, codec: Codec, packet: memoryview) -> Iterator[tuple[int, memoryview]]:
    if not _has_lengths(syntax, codec):
        return
    width, at = codec.extradata[syntax.length_size_at] % 4 + 1, 0
    while at + width < len(packet):
        start = at + width
        at = start + int.from_bytes(packet[at:start])
        yield packet[start] >> syntax.type_shift & syntax.type_mask, packet[start:at]
