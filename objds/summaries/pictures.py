"""Arrays that look like pictures, as thumbnails inside the page."""

import base64
import io
from xml.etree.ElementTree import Element

import numpy as np

from objds.errors import import_extra
from objds.summaries.markup import tag
from objds.summaries.plots import unit_range

_THUMBNAIL_SIDE = 224
_LOSSLESS_SIDE = 96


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


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Bytes and floats from 0 to 1 keep their brightness. The rest, masks included, is stretched."""
    if pixels.dtype == np.uint8 and (pixels.shape[2] > 1 or pixels.max() >= 32):
        return pixels
    values = pixels.astype(float)
    if pixels.dtype.kind in "iu" or not ((values >= 0) & (values <= 1)).all():
        values = unit_range(values)
    return np.asarray(np.rint(np.nan_to_num(values) * 255), np.uint8)
