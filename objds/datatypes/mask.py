"""The type mask: an image file whose pixels are class numbers."""

import io
from typing import Any

import numpy as np

from objds.datatypes.arrays import to_array
from objds.datatypes.base import DataType
from objds.datatypes.casts import Refused, cast
from objds.datatypes.image import Image, is_pillow_image
from objds.datatypes.previews import Pixels, Preview

_MODES = ("1", "L", "P", "I", "I;16", "I;16L", "I;16B")
_LOSSY = ("JPEG", "MPO")
_HUE_STEP = 0.618034  # Neighbouring classes get colours far apart.
_IGNORED = 255


class Mask(Image):
    names = ("mask",)
    feature = "mask"
    holds_classes = True

    def require_valid(self, file: bytes, what: str) -> None:
        super().require_valid(file, what)
        with self.pillow.open(io.BytesIO(file)) as image:
            if cause := why_no_mask(image):
                raise Refused(f"{what} {cause}")

    def file_from(self, value: Any) -> bytes:
        if not is_pillow_image(value):
            value = to_array(value)
        elif cause := why_no_mask(value):
            raise Refused(f"it {cause}")
        return super().file_from(value)

    def image_of(self, pixels: np.ndarray) -> Any:
        if pixels.ndim != 2 or pixels.dtype.kind not in "biu" or not pixels.size:
            raise Refused(
                f"a mask is integers of shape (height, width), not {pixels.dtype} of shape {pixels.shape}"
            )
        low, high = int(pixels.min()), int(pixels.max())
        narrowest = "int32" if low < 0 or high >= 2**16 else "uint16" if high >= 2**8 else "uint8"
        return self.pillow.fromarray(cast(pixels, np.dtype(narrowest), False))

    def filler(self) -> bytes:
        return self.file_from(np.zeros((1, 1), np.uint8))

    def suits(self, inferred: DataType) -> bool:
        return inferred.is_binary or (len(inferred.shape) == 2 and inferred.dtype.kind in "biu")

    def pixels_of(self, image: Any) -> np.ndarray:
        if cause := why_no_mask(image):
            raise ValueError(f"it {cause}")
        # Pillow stretches grey of 2 and 4 bits to 8.
        stretch = (
            {"L;2": 85, "L;4": 17}.get(image.tile[0][3]) if image.format == "PNG" and image.tile else None
        )
        numbers = np.array(image)
        return (
            (numbers != 0).astype(np.uint8)
            if image.mode == "1"
            else numbers // stretch
            if stretch
            else numbers
        )

    def preview(self, raw: Any) -> Preview:
        numbers = self.decode(raw)
        classes, places = np.unique(numbers, return_inverse=True)
        angles = 2 * np.pi * (classes[:, None] * _HUE_STEP + np.arange(3) / 3)
        colours = (140 + 110 * np.cos(angles)).astype(np.uint8)
        colours[classes == 0], colours[(classes == _IGNORED) | (classes < 0)] = 16, 235
        return Pixels(colours[places.reshape(numbers.shape)], numbers.shape, is_flat=True)


def why_no_mask(image: Any) -> str | None:
    if image.mode not in _MODES:
        return f"has {image.mode} pixels, and a mask has a palette or whole numbers. Convert it, or use the type image"
    return "is a JPEG, which blurs class numbers. Use the type image" if image.format in _LOSSY else None
