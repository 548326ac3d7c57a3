"""From packets to pixels. Frames are told apart by the numbers that their packets carry, never by time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from objds.datatypes.frames.groups import Codec, Frame, Group
from objds.errors import import_extra

_DECODERS = {"av1": "libdav1d"}
_IDLE_DECODERS = 16
_DEEPEST_REORDERING = 16
_NUMBERS_PER_GROUP = 2**16
_FRAMES_AT_ONCE = 64

_idle: list["PacketDecoder"] = []
"""Decoders to reuse, since opening one costs more than a small frame. List operations need no lock."""


@cache
def pyav() -> Any:
    av = import_extra("av", "video", "The type video")
    import_extra("av.video.reformatter", "video", "The type video")
    return av


class PacketDecoder:
    """Decodes packets, for one thread at a time. It starts no threads, so it is safe in a forked worker."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self._av = codec, pyav()
        self._context = context = self._av.CodecContext.create(_DECODERS.get(codec.name, codec.name), "r")
        context.thread_count = 1
        if not codec.is_irregular:
            context.options = {"err_detect": "explode"}  # Else damage is painted over.
        context.colorspace, context.color_range = codec.colorspace, codec.color_range
        if codec.extradata:
            context.extradata = codec.extradata
        if (
            codec.name == "h264"
        ):  # Where the stream doesn't tell, FFmpeg drops frames until it has learned it.
            context.reorder_depth = _DEEPEST_REORDERING
        self._converter = self._av.video.reformatter.VideoReformatter()

    def frames(self, run: Sequence[Group], wanted: Collection[int]) -> Iterator[Any]:
        """Decodes consecutive groups as far as need be. A frame's `pts` is its `number_in` the run."""
        packets = [
            (number_in(at, frame), data) for at, one in enumerate(run) for frame, data in one.packets()
        ]
        while packets and packets[-1][0] not in wanted:
            packets.pop()
        context, skips = self._context, self.codec.name == "h264"
        for number, data in packets:
            packet = self._av.Packet(len(data))  # With the padding that decoders read into.
            packet.update(data)
            packet.pts, packet.is_keyframe = number, self.codec.name == "png"
            if skips:
                context.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            yield from (one for one in context.decode(packet) if one.pts in wanted)
        yield from (one for one in context.decode(None) if one.pts in wanted)
        context.flush_buffers()

    def pixels(self, frame: Any) -> np.ndarray:
        if frame.is_corrupt:
            raise ValueError("its packets are damaged")
        return upright(self._converter.reformat(frame, format="rgb24", threads=1), self.codec.orientation)


def number_in(place: int, frame: int) -> int:
    """The number within a run of a frame, given its group's `place` there and its number in that group."""
    return place * _NUMBERS_PER_GROUP + frame


def upright(rgb: Any, orientation: int) -> np.ndarray:
    pixels: np.ndarray = rgb.to_ndarray()
    if orientation & 1:
        pixels = pixels.transpose(1, 0, 2)
    return np.ascontiguousarray(pixels[:: -1 if orientation & 2 else 1, :: -1 if orientation & 4 else 1])


@contextmanager
def _decoder_for(codec: Codec) -> Iterator[PacketDecoder]:
    """Borrow a decoder. One that failed, or wasn't run to its end, is not reused."""
    codec, decoder = codec._replace(rate=0), None
    for one in reversed(_idle.copy()):
        if one.codec == codec:
            with suppress(ValueError):  # Another thread took it.
                _idle.remove(one)
                decoder = one
                break
    decoder = decoder or PacketDecoder(codec)
    yield decoder
    if not codec.is_irregular:
        _idle.append(decoder)
        del _idle[:-_IDLE_DECODERS]


def decode_frames(frames: Sequence[Frame]) -> Iterator[tuple[int, np.ndarray | Exception]]:
    """Each frame's place with its pixels or its error, in any order. No packet is decoded twice."""
    places: dict[Group, dict[int, list[int]]] = {}
    following: dict[Group, Group] = {}
    for place, frame in enumerate(frames):
        if not frame.groups:
            yield place, ValueError("the row that should hold its packets doesn't")
            continue
        places.setdefault(frame.groups[-1], {}).setdefault(frame.index, []).append(place)
        if len(frame.groups) > 1:
            following[frame.groups[0]] = frame.groups[1]
    followers = set(following.values())
    for first in [one for one in {**following, **places} if one not in followers]:
        run = [first]
        while run[-1] in following:
            run.append(following.pop(run[-1]))
        wanted = {
            number_in(at, index): its
            for at, one in enumerate(run)
            for index, its in places.pop(one, {}).items()
        }
        yield from _decode_run(run, wanted)
    for left in places.values():  # Only references that were tampered with leave any.
        yield from (
            (place, ValueError("its groups are out of order")) for its in left.values() for place in its
        )


def _decode_run(
    run: list[Group], wanted: dict[int, list[int]]
) -> Iterator[tuple[int, np.ndarray | Exception]]:
    failure: Exception = ValueError("its packets give no frame")
    try:
        with _decoder_for(run[0].codec) as decoder:
            for frame in decoder.frames(run, set(wanted)):
                pixels = decoder.pixels(frame)
                for copy, place in enumerate(wanted.pop(frame.pts, ())):
                    yield place, pixels.copy() if copy else pixels
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        failure = error
    yield from ((place, failure) for places in wanted.values() for place in places)


def decoded_in_order(frames: Sequence[Frame]) -> Iterator[np.ndarray | Exception]:
    """Each frame's pixels or error, in order and in bounded memory."""
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        found = dict(decode_frames(frames[start : start + _FRAMES_AT_ONCE]))
        yield from map(found.pop, range(len(found)))
