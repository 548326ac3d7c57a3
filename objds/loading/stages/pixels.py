"""From an image file to a resized box of its pixels. Every heavy call here releases the GIL."""

import io
import math
import os
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from objds.datatypes.image import ORIENTATION
from objds.errors import import_extra
from objds.loading.stages.jpeg import may_have_exif, top_of
from objds.process import is_worker

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}
_COLOUR_SPACES = {"RGB": "RGB", "L": "GRAY", "RGBA": "RGBA"}
_MIRRORED_X, _MIRRORED_Y, _TRANSPOSED = (2, 3, 6, 7), (3, 4, 7, 8), (5, 6, 7, 8)
_FILTER_STEPS = 16  # The number of cached filters between one whole scale and the next.
_REDUCING_GAP = 3


class ImageBox(NamedTuple):
    """Part of the upright image. A negative width mirrors it."""

    left: float
    top: float
    width: float
    height: float


class _Axis(NamedTuple):
    """Where the result begins along an axis of the stored image, and how far one of its pixels goes."""

    start: float
    step: float
    pixels: int


@cache
def libraries() -> tuple[Any, Any, Any]:
    pillow, jpeg, opencv = (
        import_extra(name, "image", "ImageDecoder") for name in ("PIL.Image", "simplejpeg", "cv2")
    )
    pillow.init()  # Else its formats would be imported on our threads.
    return pillow, jpeg, opencv


@cache
def _libraries_of(process: int) -> tuple[Any, Any, Any]:
    if is_worker():  # Workers decode side by side already, and OpenCV's own threads can hang a forked one.
        libraries()[2].setNumThreads(0)
    return libraries()


class Picture:
    """A file whose header has been read. `width` and `height` are those of the upright image."""

    def __init__(self, data: bytes | memoryview, mode: str) -> None:
        self._data, self._mode = data, mode
        self._pillow, self._jpeg, self._opencv = _libraries_of(os.getpid())
        self._stored = self._plain_jpeg_size()
        self._opened: Any = None
        self._orientation = 1
        if self._stored is None:
            self._opened = self._decoded_by_pillow()
            self._orientation = _orientation_of(self._opened)
        elif may_have_exif(data):
            self._orientation = _orientation_of(self._open())
        size: tuple[int, int] = self._stored or self._opened.size
        self.width, self.height = size[::-1] if self._orientation in _TRANSPOSED else size

    def resize(self, boxes: Sequence[ImageBox], outs: Sequence[np.ndarray], antialias: bool) -> None:
        """Fill each of `outs`, which are `(channels, height, width)`, from one decoding."""
        axes = list(map(self._axes, boxes, outs))
        shrink = min(abs(axis.step) for pair in axes for axis in pair)
        pixels, factor = self._pixels(shrink, [y for _, y in axes], antialias)
        for (x, y), out in zip(axes, outs, strict=True):
            self._warp(pixels, factor, x, y, out, antialias)

    def _axes(self, box: ImageBox, out: np.ndarray) -> tuple[_Axis, _Axis]:
        across = _Axis(box.left, box.width / out.shape[2], out.shape[2])
        down = _Axis(box.top, box.height / out.shape[1], out.shape[1])
        if self._orientation in _MIRRORED_X:
            across = _Axis(self.width - across.start, -across.step, across.pixels)
        if self._orientation in _MIRRORED_Y:
            down = _Axis(self.height - down.start, -down.step, down.pixels)
        return (down, across) if self._orientation in _TRANSPOSED else (across, down)

    def _warp(
        self, pixels: np.ndarray, factor: int, x: _Axis, y: _Axis, out: np.ndarray, antialias: bool
    ) -> None:
        if (x, y) == ((0, 1, pixels.shape[1]), (0, 1, pixels.shape[0])) and self._orientation == 1:
            self._opencv.split(pixels, list(out))
            return
        (columns, x_start, x_step), (lines, y_start, y_step) = _reach(x, factor), _reach(y, factor)

        opencv, pixels = self._opencv, pixels[lines, columns]
        if has_alpha := self._mode == "RGBA" and (abs(x.step), abs(y.step)) != (1, 1):
            pixels = opencv.cvtColor(pixels, opencv.COLOR_RGBA2mRGBA)  # Or hidden colours would bleed out.
        filters = [_filter(round(abs(step) * _FILTER_STEPS)) for step in (x_step, y_step)]
        if antialias and max(map(len, filters)) > 1:
            pixels = opencv.sepFilter2D(pixels, -1, *filters, borderType=opencv.BORDER_REPLICATE)
        if self._orientation in _TRANSPOSED:
            matrix = [[0, x_step, x_start], [y_step, 0, y_start]]
        else:
            matrix = [[x_step, 0, x_start], [0, y_step, y_start]]
        resized = opencv.warpAffine(
            pixels,
            np.array(matrix),
            (out.shape[2], out.shape[1]),
            flags=opencv.INTER_LINEAR | opencv.WARP_INVERSE_MAP,
            borderMode=opencv.BORDER_REPLICATE,
        )
        if has_alpha:
            resized = opencv.cvtColor(resized, opencv.COLOR_mRGBA2RGBA)
        opencv.split(resized, list(out))

    def _plain_jpeg_size(self) -> tuple[int, int] | None:
        """The size of a plain JPEG.

        None for what Pillow must decode: other formats, CMYK, and sizes that it warns of.
        """
        try:
            height, width, colours, _ = self._jpeg.decode_jpeg_header(self._data)
        except (ValueError, KeyError):  # The latter for a rare kind of subsampling.
            return None
        too_large = height * width > (self._pillow.MAX_IMAGE_PIXELS or math.inf)
        return None if colours in ("CMYK", "YCCK") or too_large else (width, height)

    def _pixels(self, shrink: float, ys: Sequence[_Axis], antialias: bool) -> tuple[np.ndarray, int]:
        """The stored image, at least as far down as `ys` reach, and by what factor, at most `shrink`, it shrank."""
        if self._stored is not None:
            # libjpeg-turbo has other scales too, but they are slower than decoding in full.
            factor = 8 if shrink >= 8 else 4 if shrink >= 4 else 2 if shrink >= 2 else 1
            width, height = (-(-size // factor) for size in self._stored)
            least = {"min_width": width, "min_height": height} if factor > 1 else {}
            decode = partial(self._jpeg.decode_jpeg, colorspace=_COLOUR_SPACES[self._mode])
            try:
                shape = max(_reach(y, factor)[0].stop for y in ys), width, CHANNELS[self._mode]
                top = top_of(self._data, decode, shape, factor)
                return decode(self._data, **least) if top is None else top, factor
            except ValueError:  # Stray bytes, say, which many cameras write. Pillow tells those from damage.
                self._opened = self._decoded_by_pillow()
        image = _converted(self._opened, self._mode)
        factor = max(1, int(shrink / _REDUCING_GAP)) if antialias else 1
        return np.asarray(image.reduce(factor) if factor > 1 else image), factor

    def _open(self) -> Any:
        try:
            return self._pillow.open(io.BytesIO(self._data))
        except self._pillow.UnidentifiedImageError:
            raise ValueError(f"its {len(self._data):,} bytes are in no format that Pillow knows") from None

    def _decoded_by_pillow(self) -> Any:
        image = self._open()
        image.load()  # Which turns a TIFF upright, and finds a PNG's EXIF.
        return image


class DecodedPicture(Picture):
    """An upright RGB frame."""

    def __init__(self, pixels: np.ndarray, mode: str) -> None:
        self._frame, self._mode, self._opencv, self._orientation = pixels, mode, libraries()[2], 1
        self.height, self.width, _ = pixels.shape

    def _pixels(self, shrink: float, ys: Sequence[_Axis], antialias: bool) -> tuple[np.ndarray, int]:
        if self._mode == "RGB":
            return self._frame, 1
        return self._opencv.cvtColor(
            self._frame, getattr(self._opencv, f"COLOR_RGB2{_COLOUR_SPACES[self._mode]}")
        ), 1


def _orientation_of(image: Any) -> Any:
    try:
        return image.getexif().get(ORIENTATION, 1)
    except Exception:  # Pillow raises all kinds for a broken EXIF block, which viewers ignore.
        return 1


def _converted(image: Any, mode: str) -> Any:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = libraries()[0].fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip.
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, whose range is unknown")
    elif image.mode in ("P", "LAB"):
        # Pillow warns if a palette's alpha is dropped at once, and can't turn LAB grey.
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _reach(axis: _Axis, factor: int) -> tuple[slice, float, float]:
    """The decoded pixels that the result depends on, its first pixel's centre among them, and its step."""
    start, step = axis.start / factor, axis.step / factor
    low, high = sorted((start, start + step * axis.pixels))
    margin = abs(step) + 1
    first = max(0, int(low - margin))
    return slice(first, math.ceil(high + margin)), start + step / 2 - 0.5 - first, step


@lru_cache(maxsize=256)
def _filter(steps: int) -> np.ndarray:
    """The blur that widens bilinear interpolation to Pillow's filter at this shrink factor.

    That is a triangle for a whole scale, and between two, the mix of theirs that has the right variance.
    """
    scale = max(1, steps / _FILTER_STEPS)
    whole, offsets = int(scale), np.abs(np.arange(1 - math.ceil(scale), math.ceil(scale)))
    share = (scale**2 - whole**2) / (2 * whole + 1)
    narrow, wide = ((width - offsets) / width**2 for width in (whole, whole + 1))
    weights: np.ndarray = (1 - share) * narrow + share * wide
    return weights.astype(np.float32)
