"""Arrays that look like pictures, as thumbnails inside the page."""

import base64
import io
from xml.etree.ElementTree import Element

import numpy as np

from objds.errors import import_extra
from objds.schema import DataAttribute
from objds.summaries.markup import tag
from objds.summaries.plots import unit_range

_LEAST_SIDE = 8
_THUMBNAIL_SIDE = 224
_LOSSLESS_SIDE = 96
_CHANNELS = (1, 3, 4)


def is_picture(attribute: DataAttribute) -> bool:
    """Images, and real numbers whose last dimensions are a height and a width, with or without channels."""
    if attribute.type == "image":
        return True
    shape = attribute.shape[:-1] if _has_channels_last(attribute.shape) else attribute.shape
    if attribute.dtype.kind in "cS" or len(shape) < 2:
        return False
    # (None, 80) is a sequence of vectors, and its plot as a picture is a spectrogram.
    return all(size is None or size >= _LEAST_SIDE for size in shape[-2:])


def pixels_of(array: np.ndarray, attribute: DataAttribute) -> np.ndarray:
    """Height, width and channels. Of a video or a volume, the middle frame."""
    if not _has_channels_last(attribute.shape):
        channels_first = array.ndim > 2 and attribute.shape[-3] in _CHANNELS
        array = np.moveaxis(array, -3, -1) if channels_first else array[..., None]
    return array[(*(size // 2 for size in array.shape[:-3]), ...)]


def picture(pixels: np.ndarray, label: str) -> Element:
    """Always encoded anew: stored bytes never reach the browser."""
    pillow = import_extra("PIL.Image", "image", "Showing pictures")
    step = max(1, max(pixels.shape[:2]) // (4 * _THUMBNAIL_SIDE))
    pixels = _as_bytes(np.atleast_3d(pixels)[::step, ::step])
    image = pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    is_small = max(image.size) <= _LOSSLESS_SIDE
    kind = "png" if is_small or "A" in image.mode else "jpeg"
    image.save(encoded := io.BytesIO(), kind, quality=85)
    source = f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return tag("img.pixelated" if is_small else "img", src=source, alt=label, title=label)


def _has_channels_last(shape: tuple[int | None, ...]) -> bool:
    return len(shape) > 2 and shape[-1] in _CHANNELS


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Bytes and floats from 0 to 1 keep their brightness. The rest, masks included, is stretched."""
    if pixels.dtype == np.uint8 and (pixels.shape[2] > 1 or pixels.max() >= 32):
        return pixels
    values = pixels.astype(float)
    if pixels.dtype.kind in "iu" or not ((values >= 0) & (values <= 1)).all():
        values = unit_range(values)
    return np.asarray(np.rint(np.nan_to_num(values) * 255), np.uint8)
