"""Video files: which packet shows which frame, and where decoding can start."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import IO, Any

import numpy as np
import xxhash

from objds.datatypes.casts import Refused
from objds.datatypes.frames.decoding import PacketDecoder, number_in, pyav, upright
from objds.datatypes.frames.groups import CODECS, ENTRY, HIDDEN, MAX_PACKETS, Codec, Group, PacketRanges
from objds.datatypes.frames.matroska import complete, is_matroska
from objds.datatypes.frames.units import starts_afresh, stray_parameters

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

# FFmpeg goes by contents, and some other formats are lists of further files and URLs to open.
_CONTAINERS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm"}
_PROBED_FRAMES = 8
_BLOCK_HEADER_BYTES = 16


class NeedsEncoding(Refused):
    """The frames are valid, but their packets can't be stored as they are."""


@dataclass(frozen=True)
class VideoTrack:
    """The video in a file. The arrays have an entry for each packet, in decoding order."""

    open: Opener
    codecs: dict[int, Codec]
    """Each codec, by the first packet that it applies to."""
    numbers: np.ndarray
    """The frame that it shows, or -1."""
    sizes: np.ndarray
    starts: np.ndarray
    """The packets at which groups begin."""
    times: np.ndarray
    """When its frame is shown, in seconds."""
    bits: int = 8

    @property
    def frames(self) -> int:
        return int((self.numbers >= 0).sum())

    def groups(self, with_addresses: bool = False) -> Iterator[Group]:
        """A group has an address only if the file holds its packets as they are."""
        with self.open() as file, opened(lambda: nullcontext(file)) as (_, demuxed):
            all_packets, shown, before = _filled(demuxed), 0, 0
            for start, stop in pairwise([*self.starts.tolist(), len(self.sizes)]):
                packets, numbers = list(islice(all_packets, stop - start)), self.numbers[start:stop]
                if (sizes := [one.size for one in packets]) != self.sizes[start:stop].tolist():
                    raise Refused("it changed while it was read")
                entries = np.empty(stop - start, ENTRY)
                entries["size"], entries["frame"] = sizes, np.where(numbers < 0, HIDDEN, numbers - shown)
                codec = self.codecs[max(first for first in self.codecs if first <= start)]
                leading = max(0, int(numbers[0]) - shown) if start else 0
                group = Group.of(codec, entries, b"".join(packets), leading, before)
                if with_addresses and min(starts := [_start_of(one, file) for one in packets]) >= 0:
                    group.address = PacketRanges(starts, sizes)
                shown, before = shown + group.frames, group.frames
                yield group


def _start_of(packet: Any, file: IO[bytes]) -> int:
    """A packet's offset in the file, or -1. Matroska reports the offset of a header before it."""
    if packet.pos is None:
        return -1
    position = file.tell()
    file.seek(packet.pos)
    found = file.read(_BLOCK_HEADER_BYTES + packet.size).find(packet)
    file.seek(position)
    return -1 if found < 0 else int(packet.pos + found)


@contextmanager
def opened(open_file: Opener) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The file's main video stream and its packets, the last of which is empty and flushes a decoder."""
    av = pyav()
    # Before version 19, PyAV refuses a file whose tags are not UTF-8.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    try:
        with (
            open_file() as file,
            av.open(_rewound(file), "r", container_options=_CONTAINERS, **lenient) as container,
        ):
            moving = [
                one
                for one in container.streams.video
                if not one.disposition & av.stream.Disposition.attached_pic
            ]
            if not moving or moving[0].codec_context is None:
                raise Refused("it holds no video that FFmpeg can decode")
            moving[0].codec_context.thread_count = 1
            packets = container.demux(moving[0])
            yield moving[0], complete(packets, file) if is_matroska(file) else packets
    except av.FFmpegError as error:
        raise Refused(f"it is damaged, or no MP4, MOV, MKV or WebM file ({error.strerror})") from None


def _rewound(file: IO[bytes]) -> IO[bytes]:
    if not file.read(1):
        raise Refused("it is empty")
    file.seek(0)
    return file


def _filled(packets: Iterator[Any]) -> Iterator[Any]:
    return (packet for packet in packets if packet.size)


def pixels_in(open_file: Opener) -> Iterator[np.ndarray]:
    """All frames of a file in any codec, upright."""
    with opened(open_file) as (_, packets):
        converter = pyav().video.reformatter.VideoReformatter()
        for frame in _undamaged(packets):
            yield upright(converter.reformat(frame, format="rgb24", threads=1), _orientation(frame))


def rate_of(open_file: Opener) -> float:
    with opened(open_file) as (stream, _):
        return float(stream.average_rate or 0)


def frame_times(open_file: Opener) -> np.ndarray:
    """The frames' times in seconds, found by decoding a file in any codec."""
    with opened(open_file) as (_, packets):
        return np.array([frame.time or 0 for frame in _undamaged(packets)])


def _undamaged(packets: Iterator[Any]) -> Iterator[Any]:
    """FFmpeg paints over damage, which nothing could find again once the frame is encoded anew."""
    for number, frame in enumerate(frame for packet in packets for frame in packet.decode()):
        if frame.is_corrupt:
            raise Refused(f"its frame {number:,} is damaged")
        yield frame


def read_track(open_file: Opener, check: bool = False) -> VideoTrack:
    """Index a file's packets. If their headers don't prove each keyframe a safe start, the file is decoded too."""
    with opened(open_file) as (stream, packets):
        track, is_plain = _listed(open_file, stream, packets)
    with opened(open_file) as (stream, packets):
        first = list(islice(_decoded(stream, packets), _PROBED_FRAMES))
    if not first:
        raise Refused("it has no frame that decodes")
    frame = first[0][1]
    codecs = {at: one._replace(orientation=_orientation(frame)) for at, one in track.codecs.items()}
    track = replace(track, codecs=codecs, bits=frame.format.components[0].bits)
    is_in_order = [track.numbers[packet] for packet, _ in first] == list(range(len(first)))
    return _grouped(track) if is_plain and is_in_order and not check else _verified(track)


def _listed(open_file: Opener, stream: Any, packets: Iterator[Any]) -> tuple[VideoTrack, bool]:
    context = stream.codec_context
    if (name := context.codec.canonical_name) not in CODECS:
        raise NeedsEncoding(f"its codec is {name}, not H.264, HEVC, VP9 or AV1")
    rate = float(stream.average_rate or 0)
    codec = Codec(name, False, 0, context.colorspace, context.color_range, rate, context.extradata or b"")
    codecs, times, sizes, starts = {0: codec}, [], list[int](), [0]
    is_regular = has_times = True
    for at, packet in enumerate(_filled(packets)):
        if packet.is_corrupt:
            raise Refused("it is cut short or damaged")
        if packet.has_sidedata("new_extradata"):
            codecs[at] = codec = codec._replace(extradata=bytes(packet.get_sidedata("new_extradata")))
        data = memoryview(packet)
        is_regular &= not stray_parameters(codec, data)
        if packet.is_keyframe or not at:
            is_regular &= packet.is_keyframe and starts_afresh(codec, data)
            starts += [at] * (at > 0)
        has_times &= packet.pts is not None
        times.append(None if packet.is_discard else packet.pts or 0)
        sizes.append(packet.size)
    if "mp4" in stream.container.format.name and len(stream.index_entries) > len(sizes):
        raise Refused(f"it is cut short: it has {len(sizes):,} of its {len(stream.index_entries):,} frames")
    shown = sorted((time, at) for at, time in enumerate(times) if time is not None)
    is_plain = is_regular and has_times and len(dict(shown)) == len(shown) and len(codecs) == 1
    codecs = {at: one._replace(is_irregular=not is_regular) for at, one in codecs.items()}
    numbers = _numbers([at for _, at in shown], len(sizes))
    seconds = np.array([time or 0 for time in times]) * float(stream.time_base)
    return VideoTrack(
        open_file, codecs, numbers, np.array(sizes, np.int64), np.array(starts), seconds
    ), is_plain


def _numbers(shown: list[int], packets: int) -> np.ndarray:
    numbers = np.full(packets, -1)
    numbers[shown] = np.arange(len(shown))
    return numbers


def _grouped(track: VideoTrack) -> VideoTrack:
    """Keep only the group starts that divide the frames: all earlier packets are shown before all later ones."""
    numbers = track.numbers
    shown_before = np.cumsum(numbers >= 0)
    is_clean = np.maximum.accumulate(numbers) + 1 == shown_before
    later = track.starts[1:]
    starts = np.append(0, later[is_clean[later - 1] & (numbers[later] >= 0)])
    if (longest := np.diff(starts, append=len(numbers)).max()) > MAX_PACKETS:
        raise NeedsEncoding(f"it has {longest:,} frames without a keyframe, and the limit is {MAX_PACKETS:,}")
    return replace(track, starts=starts)


def _decoded(stream: Any, packets: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    """A decode from the start: each frame with the number of its packet."""
    context = stream.codec_context
    for at, packet in enumerate(_filled(packets)):
        packet.pts = at
        yield from ((frame.pts, frame) for frame in context.decode(packet))
    yield from ((frame.pts, frame) for frame in context.decode(None))


def _verified(track: VideoTrack) -> VideoTrack:
    """Decode the whole file, and keep only the group starts from which decoding gives the same frames."""
    with opened(track.open) as (stream, packets):
        converter = pyav().video.reformatter.VideoReformatter()
        found = [(packet, _digest(converter, frame)) for packet, frame in _decoded(stream, packets)]
    if len(dict(found)) < len(found):
        raise NeedsEncoding("some of its packets hold several frames")
    digests = [digest for _, digest in found]
    track = _grouped(replace(track, numbers=_numbers([packet for packet, _ in found], len(track.sizes))))
    if unsound := list(_unsound_groups(track, digests)):
        track = _grouped(replace(track, starts=np.delete(track.starts, [one for one in unsound if one])))
        if list(_unsound_groups(track, digests)):
            raise NeedsEncoding(
                "it is damaged, or its frames come out right only when decoded from the start"
            )
    return track


def _unsound_groups(track: VideoTrack, digests: list[int]) -> Iterator[int]:
    converter, shown, before = pyav().video.reformatter.VideoReformatter(), 0, list[Group]()

    def is_sound(run: list[Group], frames: range) -> bool:
        expected = {number_in(len(run) - 1, at): digests[shown + at] for at in frames}
        try:
            decoded = PacketDecoder(run[0].codec).frames(run, expected)
            return {one.pts: _digest(converter, one) for one in decoded if not one.is_corrupt} == expected
        except pyav().FFmpegError:
            return False

    for place, group in enumerate(track.groups()):
        leads_well = not group.leading or is_sound([*before, group], range(group.frames))
        if not (leads_well and is_sound([group], range(group.leading, group.frames))):
            yield place
        shown, before = shown + group.frames, [group]


def _digest(converter: Any, frame: Any) -> int:
    pixels = upright(converter.reformat(frame, format="rgb24", threads=1), 0)
    return xxhash.xxh3_64_intdigest(pixels.data)


def _orientation(frame: Any) -> int:
    """A frame's orientation, from the display matrix that phones write instead of rotating their pictures."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 0
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return int(1 | 2 * (b < 0) | 4 * (c < 0) if abs(b) > abs(a) else 2 * (d < 0) | 4 * (a < 0))
