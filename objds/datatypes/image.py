"""The type image: a file that Pillow can open."""

import io
import sys
from typing import Any

import numpy as np

from objds.datatypes.base import DataType
from objds.datatypes.binary import MediaFile
from objds.datatypes.casts import Refused
from objds.datatypes.previews import Pixels, Preview
from objds.errors import import_extra

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
ORIENTATION = 274
_UNDO_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


class Image(MediaFile):
    names = ("image",)
    has_pixels = True
    varying_axes = (0, 1)
    hugging_face = "Image"

    @property
    def pillow(self) -> Any:
        return import_extra("PIL.Image", "image", f"The type {self.name}")

    def require_valid(self, file: bytes, what: str) -> None:
        try:
            self.pillow.open(io.BytesIO(file)).close()  # Reads the header only.
        except (OSError, ValueError, self.pillow.DecompressionBombError):
            raise Refused(f"{what} is not an image that Pillow can open") from None

    def file_from(self, value: Any) -> bytes:
        image = self.image_of(value) if isinstance(value, np.ndarray) else value
        if not is_pillow_image(image):
            raise Refused(
                f"expected a path, encoded bytes, a PIL image or its pixels, got {type(value).__name__}"
            )
        try:
            image.save(file := io.BytesIO(), "PNG" if image.mode in _PNG_MODES else "TIFF")
        except (OSError, ValueError) as error:
            raise Refused(f"Pillow can't encode it: {error}") from None
        return file.getvalue()

    def image_of(self, pixels: np.ndarray) -> Any:
        """A Pillow image of an array, which is shaped as reading an image gives it."""
        is_gray = pixels.ndim == 2 and pixels.dtype in ("uint8", "uint16", "int32", "float32")
        has_channels = pixels.ndim == 3 and pixels.dtype == "uint8" and pixels.shape[2] in (2, 3, 4)
        if not (is_gray or has_channels) or not pixels.size:
            raise Refused(
                "an image's pixels are uint8 of shape (height, width, 2 to 4 channels), or (height, width) of uint8, "
                f"uint16, int32 or float32, not {pixels.dtype} of shape {pixels.shape}"
            )
        return self.pillow.fromarray(pixels)

    def filler(self) -> bytes:
        return self.file_from(np.zeros((1, 1, 3), np.uint8))

    def suits(self, inferred: DataType) -> bool:
        return super().suits(inferred) or len(inferred.shape) > 1

    def decode(self, stored: memoryview) -> Any:
        pillow = self.pillow
        with pillow.open(io.BytesIO(stored)) as opened:
            pixels = self.pixels_of(_as_stored(pillow, opened))
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)

    def pixels_of(self, image: Any) -> np.ndarray:
        if image.mode in ("P", "PA", "CMYK", "YCbCr"):
            return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        return np.array(image.convert("L") if image.mode == "1" else image)

    def preview(self, raw: Any) -> Preview:
        pixels = self.decode(raw)
        return Pixels(pixels, pixels.shape)


def is_pillow_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _as_stored(pillow: Any, image: Any) -> Any:
    """Pillow applies the EXIF orientation of a TIFF, and of no other format."""
    undo = _UNDO_ORIENTATION.get(image.tag_v2.get(ORIENTATION)) if image.format == "TIFF" else None
    return image if undo is None else image.transpose(pillow.Transpose[undo])
