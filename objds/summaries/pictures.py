"""Arrays that look like pictures, as thumbnails inside the page."""

import base64
import io
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from objds.errors import import_extra
from objds.summaries.markup import tag
from objds.summaries.plots import unit_range

_THUMBNAIL_SIDE = 224
_LOSSLESS_SIDE = 96


def picture(pixels: np.ndarray, label: str, is_flat: bool = False, side: int = _THUMBNAIL_SIDE) -> Element:
    """A thumbnail. It is always encoded anew, so stored bytes never reach the browser."""
    image = thumbnail(pixels, side, is_flat)
    is_small = max(pixels.shape[:2]) <= _LOSSLESS_SIDE
    kind = "png" if is_small or is_flat or "A" in image.mode else "jpeg"
    image.save(encoded := io.BytesIO(), kind, quality=85)
    source = data_url(f"image/{kind}", encoded.getvalue())
    return tag("img.pixelated" if is_small or is_flat else "img", src=source, alt=label, title=label)


def thumbnail(pixels: np.ndarray, side: int = _THUMBNAIL_SIDE, is_flat: bool = False) -> Any:
    pillow = import_extra("PIL.Image", "image", "Showing pictures")
    step = max(1, max(pixels.shape[:2]) // (4 * side))
    pixels = _as_bytes(np.atleast_3d(pixels)[::step, ::step])
    image = pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((side, side), pillow.Resampling.NEAREST if is_flat else pillow.Resampling.BICUBIC)
    return image


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Pixels as uint8. Bytes and floats from 0 to 1 keep their brightness; all else, masks included, is rescaled."""
    if pixels.dtype == np.uint8 and (pixels.shape[2] > 1 or pixels.max() >= 32):
        return pixels
    values = pixels.astype(float)
    if pixels.dtype.kind in "iu" or not ((values >= 0) & (values <= 1)).all():
        values = unit_range(values)
    return np.asarray(np.rint(np.nan_to_num(values) * 255), np.uint8)
