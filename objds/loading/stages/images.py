"""ImageDecoder: decodes, crops and resizes images into one batch."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError, ObjdsError
from objds.loading.stages.context import Use, uniform
from objds.loading.stages.decode import each_value
from objds.loading.stages.decoders import ColumnDecoder, FunctionDecoder, Stored, require_type
from objds.loading.stages.pixels import CHANNELS, Box, Picture, libraries
from objds.schema import DataAttribute

MAX_SIDE = 2**14
_TRIES = 10
DRAWS = 3 + 2 * _TRIES
"""The random numbers that one image takes: for the flip, the place, and each try's area and shape."""


class ImageDecoder:
    """Decodes the images of an attribute to `uint8`, channels first, upright and all in one mode.

    Args:
        size: `(height, width)`, or one number for a square. A batch is then one array, `(B, C, H, W)`. Without
            it, images keep their sizes and come as a list.
        crop: `"random"` resizes a random box; `"center"` the middle box in the shape of `size`; `None` the
            whole image, whatever its shape.
        flip: mirror half of the images, left to right.
        scale: for a random box, the range of its share of the image's area, by default `(0.08, 1)`. For the
            middle one, its share of the largest such box's area, by default 1.
        ratio: the range of a random box's width over its height, by default `(3 / 4, 4 / 3)`.
        mode: `"RGB"`, `"L"` for grey, or `"RGBA"`.
        antialias: filter before shrinking, as Pillow does.

    Example:
        >>> decoder = ImageDecoder(size=(224, 224), crop="random", flip=True)
        >>> dataset = objds.torch.Dataset(config, decode={"image": decoder})
    """

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        crop: Literal["random", "center"] | None = None,
        flip: bool = False,
        *,
        scale: float | tuple[float, float] | None = None,
        ratio: float | tuple[float, float] | None = None,
        mode: Literal["RGB", "L", "RGBA"] = "RGB",
        antialias: bool = True,
    ) -> None:
        if crop not in ("random", "center", None):
            raise ConfigError(f'crop is "random", "center" or None, not {crop!r:.80}.')
        if mode not in tuple(CHANNELS):
            raise ConfigError(f"mode is one of {tuple(CHANNELS)}, not {mode!r:.80}.")
        if flip not in (True, False):
            raise ConfigError(f"flip is True, which mirrors half of the images, or False, not {flip!r:.80}.")
        if crop and size is None:
            raise ConfigError(f"crop={crop!r} needs a size, such as size=(224, 224).")
        if (ratio is not None and crop != "random") or (scale is not None and crop is None):
            raise ConfigError(f"{'scale' if ratio is None else 'ratio'} has no effect with crop={crop!r}.")
        self.size = None if size is None else _checked_size(size)
        self.crop, self.flip, self.mode, self.antialias = crop, bool(flip), mode, bool(antialias)
        usual = (0.08, 1.0) if crop == "random" else 1.0
        self.scale = _checked_range("scale", usual if scale is None else scale, 1)
        self.ratio = _checked_range("ratio", (3 / 4, 4 / 3) if ratio is None else ratio, MAX_SIDE)
        if crop == "center" and self.scale[0] != self.scale[1]:
            raise ConfigError(f'With crop="center", scale is one number, not {scale!r:.80}.')
        libraries()

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    @property
    def output_shape(self) -> tuple[int, int, int] | None:
        return None if self.size is None else (CHANNELS[self.mode], *self.size)

    def __call__(self, data: bytes, rng: np.random.Generator | None = None) -> np.ndarray:
        """One image file as `(C, H, W)`. `rng` chooses the box and the flip."""
        draws = np.random.default_rng(rng).random(DRAWS).tolist() if self.is_random else []
        try:
            return self.decode_into(data, draws, None)
        except (ObjdsError, MemoryError):
            raise
        except Exception as error:
            raise DataError(f"This is no valid image: {error}.") from error

    def column_decoders(
        self, attribute: DataAttribute, schema: Mapping[str, DataAttribute], decode: Mapping[str, Any]
    ) -> list[ColumnDecoder]:
        require_type(attribute, ("image", "bytes"))
        if type(self).__call__ is not ImageDecoder.__call__:
            return [FunctionDecoder(attribute, self)]
        return [_Images(attribute, self)]

    def __repr__(self) -> str:
        options = [
            "size",
            "crop",
            "flip",
            *{"random": ["scale", "ratio"], "center": ["scale"], None: []}[self.crop],
        ]
        shown = (f"{name}={getattr(self, name)!r}" for name in [*options, "mode", "antialias"])
        return f"ImageDecoder({', '.join(shown)})"

    def decode_into(self, data: bytes | memoryview, draws: list[float], out: np.ndarray | None) -> np.ndarray:
        picture = Picture(data, self.mode)
        width, height = picture.width, picture.height
        if self.crop == "random":
            box = self._random_box(width, height, draws)
        elif self.crop == "center" and self.size:
            zoom = min(height / self.size[0], width / self.size[1]) * math.sqrt(self.scale[0])
            box = _middle(width, height, zoom * self.size[1], zoom * self.size[0])
        else:
            box = Box(0, 0, width, height)
        if self.flip and draws[0] < 0.5:
            box = Box(box.left + box.width, box.top, -box.width, box.height)
        if out is None:
            out = np.empty(self.output_shape or (CHANNELS[self.mode], height, width), np.uint8)
        picture.resize(box, out, self.antialias)
        return out

    def _random_box(self, width: int, height: int, draws: list[float]) -> Box:
        """The usual recipe of ImageNet training: a uniform area, a log-uniform shape, and ten tries to fit."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for at in range(3, DRAWS, 2):
            area = width * height * (least + (most - least) * draws[at])
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                return Box(
                    int(draws[1] * (width - across + 1)), int(draws[2] * (height - down + 1)), across, down
                )
        return _middle(width, height, min(width, height * widest), min(height, width / narrowest))


class _Images(ColumnDecoder):
    varying_axes, is_heavy = (1, 2), True

    def __init__(self, attribute: DataAttribute, decoder: ImageDecoder) -> None:
        super().__init__(attribute)
        self._decoder = decoder

    @property
    def output(self) -> DataAttribute:
        shape = self._decoder.output_shape
        return self.attribute if shape is None else DataAttribute(self.attribute.name, "uint8", shape)

    @property
    def is_random(self) -> bool:
        return self._decoder.is_random

    def decode(self, stored: Stored) -> Any:
        (column, rows, context), decoder, count = stored, self._decoder, len(stored.rows)
        draws = uniform(context.keys_for(Use.DECODE), DRAWS).tolist() if self.is_random else [[]] * count
        out: Any = (
            context.empty(self.attribute.name, (count, *decoder.output_shape))
            if decoder.output_shape
            else [None] * count
        )
        images = each_value(
            lambda data, at: decoder.decode_into(data, draws[at], out[at]), column, self.attribute, rows
        )
        return out if decoder.output_shape else images


def _middle(width: int, height: int, across: float, down: float) -> Box:
    return Box((width - across) / 2, (height - down) / 2, across, down)


def _checked_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ConfigError(f"size is (height, width), or one number for a square, not {size!r:.80}.")
    return whole_number("size", sides[0], 1, MAX_SIDE), whole_number("size", sides[1], 1, MAX_SIDE)


def _checked_range(name: str, given: Any, most: float) -> tuple[float, float]:
    ends: Any = given if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not 0 < ends[0] <= ends[1] <= most:
        raise ConfigError(
            f"{name} is a number or (low, high), above 0 and at most {most:,}, not {given!r:.80}."
        )
    return float(ends[0]), float(ends[1])
