"""From pixels to packets."""

import io
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from fractions import Fraction
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from objds.datatypes.arrays import to_array
from objds.datatypes.casts import Refused
from objds.datatypes.frames.decoding import pyav
from objds.datatypes.frames.files import read_track
from objds.datatypes.frames.groups import ENTRY, Codec, Frame, Group, frames_of

DEFAULT_GOP, DEFAULT_CRF, DEFAULT_RATE = 16, 18, 30
_FRAMES_PER_FILE = 1024


def encoded_frames(
    pictures: Iterable[Any], gop: int = DEFAULT_GOP, crf: int = DEFAULT_CRF, rate: float = DEFAULT_RATE
) -> Iterator[Frame]:
    """Encode pictures as H.264, in bounded memory. Their size may change on the way."""
    for _, alike in groupby(map(_checked, pictures), np.shape):
        for first in alike:
            some = chain([first], islice(alike, max(1, _FRAMES_PER_FILE // gop) * gop - 1))  # noqa: B031
            file = mp4_of(some, gop, crf, rate)
            yield from frames_of(read_track(lambda: nullcontext(io.BytesIO(file))).groups())  # noqa: B023


def mp4_of(pictures: Iterator[np.ndarray], gop: int, crf: int, rate: float) -> bytes:
    """An MP4 file of one or more pictures of one size. With `crf=0` it is lossless."""
    av, file, first = pyav(), io.BytesIO(), next(pictures)
    height, width, _ = first.shape
    converter = av.video.reformatter.VideoReformatter()
    try:
        with av.open(file, "w", "mp4") as container:
            options = {"crf": str(crf), "g": str(gop), "preset": "veryfast"}
            stream = container.add_stream(
                "libx264" if crf else "libx264rgb",
                Fraction(rate or DEFAULT_RATE).limit_denominator(1001),
                options,
            )
            encoder = stream.codec_context
            encoder.width, encoder.height, encoder.thread_count = width, height, 1
            encoder.pix_fmt = "rgb24" if not crf else "yuv444p" if width % 2 or height % 2 else "yuv420p"
            for pixels in chain([first], pictures):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                container.mux(stream.encode(converter.reformat(frame, format=encoder.pix_fmt, threads=1)))
            container.mux(stream.encode(None))
    except av.FFmpegError as error:
        raise Refused(f"frames of shape {first.shape} can't be encoded as H.264 ({error.strerror})") from None
    return file.getvalue()


def png_of(pixels: np.ndarray) -> bytes:
    av = pyav()
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, _ = pixels.shape
    encoder.pix_fmt, encoder.thread_count, encoder.options = "rgb24", 1, {"pred": "paeth"}
    return b"".join([*encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")), *encoder.encode(None)])


def still_of(pixels: np.ndarray) -> Frame:
    """A frame with exactly these pixels, which needs no other."""
    data = png_of(pixels)
    return Frame((Group.of(Codec("png", colorspace=0), np.array([(len(data), 0)], ENTRY), data),), 0)


def _checked(picture: Any) -> np.ndarray:
    pixels = to_array(picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise Refused(
            f"a frame is uint8 of shape (height, width, 3), not {pixels.dtype} of shape {pixels.shape}"
        )
    return np.ascontiguousarray(pixels)
