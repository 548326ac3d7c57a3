"""The type video: each row is a frame, stored as the packets that its file had."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.datatypes.base import Blob, DataType, base64_text
from objds.datatypes.binary import as_files
from objds.datatypes.casts import Refused
from objds.datatypes.frames.decoding import decode_frames, decoded_in_order
from objds.datatypes.frames.encoding import DEFAULT_CRF, DEFAULT_GOP, encoded_frames, png_of, still_of
from objds.datatypes.frames.files import NeedsEncoding, Opener, pixels_in, rate_of, read_track
from objds.datatypes.frames.groups import MAX_PACKETS, REFERENCE_BYTES, Frame, RowWriter, frames_of
from objds.datatypes.previews import Pixels, Preview
from objds.datatypes.rows import each_row
from objds.errors import DataError

_FILES = (str, os.PathLike, bytes, bytearray)
_WORST_CRF = 51


class Video(Blob):
    """Its raw values are `Frame`s."""

    names = ("video",)
    feature = "video"
    is_media = has_pixels = needs_earlier_rows = takes_file_as_column = True
    varying_axes = (0, 1)
    hugging_face = "Image"

    def encode(self, value: Any) -> bytes:
        (stored,) = self.encode_rows([value], False)
        return bytes(stored)

    def encode_rows(self, given: Any, unsafe: bool) -> Any:
        frames = (
            _frames(given, None, None) if isinstance(given, _FILES) else _stored_as(each_row(_row, given))
        )
        return list(map(RowWriter().write, frames))

    def suits(self, inferred: DataType) -> bool:
        return inferred.takes_lists or len(inferred.shape) == 3

    def first_needed(self, sizes: np.ndarray) -> np.ndarray:
        holders = np.append([-1, -1], np.flatnonzero(holds := sizes > REFERENCE_BYTES[1]))
        # A group's first frames may be leading ones, and that doesn't show in the size of its own row.
        first: np.ndarray = holders[np.cumsum(holds) + (sizes == REFERENCE_BYTES[0])]
        return first

    def decode_each(self, raws: Any) -> Iterator[tuple[int, Any]]:
        return decode_frames(raws)

    def raw(self, stored: Any) -> Any:
        return stored

    def preview(self, raw: Any) -> Preview:
        (pixels,) = _pixels([raw])
        return Pixels(pixels, pixels.shape)

    def brief(self, raw: Any) -> str:
        return repr(raw)

    # Rows of a table can be taken apart, so there each frame is a PNG.

    def plain(self, raw: Any) -> Any:
        return base64_text(png_of(*_pixels([raw])))

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        return (f'"{base64_text(png_of(one))}"' for one in _pixels(raws))

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        return as_files(pa, pa.array(list(map(png_of, _pixels(values))), pa.binary()))


def video_frames(source: Any, *, gop: int | None = None, crf: int | None = None) -> list[Frame]:
    """The values of a `video` attribute, one for each frame, still compressed.

    Args:
        source: a path, a file's bytes, or `uint8` frames of shape `(height, width, 3)`.
        gop: the most frames from one keyframe to the next, by default 16. With this or `crf`, a file is encoded anew.
        crf: H.264's quality, from 0, which loses nothing, to 51. By default 18.

    Example:
        >>> saver.append_log("walk", {"video": video_frames("walk.mp4")[:100], "speed": speeds[:100]})
    """
    gop = None if gop is None else whole_number("gop", gop, 1, MAX_PACKETS)
    crf = None if crf is None else whole_number("crf", crf, 0, _WORST_CRF)
    try:
        return list(_frames(source, gop, crf))
    except Refused as refused:
        raise DataError(f"These are no video frames: {refused.cause}.") from None


def _frames(source: Any, gop: int | None, crf: int | None) -> Iterator[Frame]:
    settings = gop or DEFAULT_GOP, DEFAULT_CRF if crf is None else crf
    if not isinstance(source, _FILES):
        if not isinstance(source, Iterable):
            raise Refused(f"expected a path, a file's bytes or frames, got {type(source).__name__}")
        yield from encoded_frames(source, *settings)
        return
    open_file: Opener
    if isinstance(source, bytes | bytearray):
        open_file, what = (lambda: nullcontext(io.BytesIO(source))), "the file"
    else:
        open_file, what = (lambda: open(source, "rb")), repr(os.fspath(source))  # noqa: SIM115
    try:
        is_kept = gop is None and crf is None
        yield from (
            frames_of(read_track(open_file).groups())
            if is_kept
            else encoded_frames(pixels_in(open_file), *settings, rate_of(open_file))
        )
    except OSError as error:
        raise Refused(f"the video can't be read: {error}") from None
    except Refused as refused:
        advice = ". To encode it anew, save objds.video_frames(file, gop=16)" * isinstance(
            refused, NeedsEncoding
        )
        raise Refused(f"{what} can't be stored: {refused.cause}{advice}") from None


def _row(value: Any) -> Any:
    if isinstance(value, _FILES):
        raise Refused(
            "a row is one frame. Give a file in place of the whole list, as in append_log(name, {...})"
        )
    if isinstance(value, Frame) and not value.groups:
        raise Refused("this frame is damaged. Delete its row")
    return value


def _stored_as(values: list[Any]) -> Iterator[Frame]:
    """Frames keep their packets, unless those would take deleted frames along."""
    for (is_frame, holds_deleted), some in groupby(
        values, lambda one: (isinstance(one, Frame), getattr(one, "holds_deleted", False))
    ):
        alike = list(some)
        if not is_frame:
            yield from encoded_frames(alike)
        else:
            yield from map(still_of, _pixels(alike)) if holds_deleted else alike


def _pixels(frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    for one in decoded_in_order(frames):
        if isinstance(one, Exception):
            raise DataError(f"A frame can't be decoded: {one}. Delete its row, or leave it out.") from one
        yield one
