"""ImageDecoder: decodes, crops and resizes images into one batch."""

import math
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from numbers import Real
from typing import Any, Literal

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError, ObjdsError
from objds.loading.stages.decoders import ColumnDecoder, FunctionDecoder, require_type
from objds.loading.stages.pixels import CHANNELS, ImageBox, Picture, libraries
from objds.loading.stages.placed import DRAWS, Boxes, Images, Masks, ViewBoxes, resized
from objds.names import chosen
from objds.schema import DataAttribute

MAX_SIDE = 2**14
_MOST_VIEWS = 64


class ImageDecoder:
    """Decodes the images of an attribute to `uint8`, channels first, upright and all in one mode.

    Video frames are treated alike. A mask gives `int64` of shape `(H, W)`, cut by its image's box.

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
        views: the number of crops of each image, from one decoding. A row is then `(views, C, H, W)`.
        boxes: attributes of shape `(n, 4)`, in the image's pixels, that are moved with the crop and clipped to it.
        box_format: whether those hold two corners, or as COCO's do a corner, a width and a height.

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
        views: int = 1,
        boxes: str | Sequence[str] = (),
        box_format: Literal["xyxy", "xywh"] = "xyxy",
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
        self.views = whole_number("views", views, 1, _MOST_VIEWS)
        if self.views > 1 and not self.is_random:
            raise ConfigError('The views would all be the same. Pass crop="random" or flip=True.')
        if box_format not in ("xyxy", "xywh"):
            raise ConfigError(f'box_format is "xyxy" or "xywh", not {box_format!r:.80}.')
        if not isinstance(boxes, str | list | tuple):
            raise ConfigError(f"boxes names an attribute, or several, not {boxes!r:.80}.")
        self.boxes, self.box_format = [boxes] if isinstance(boxes, str) else list(boxes), box_format
        libraries()

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def __call__(self, data: bytes, rng: np.random.Generator | None = None) -> np.ndarray:
        """One image file as `(C, H, W)`, or its views. `rng` chooses the box and the flip."""
        draws = np.random.default_rng(rng).random(DRAWS * self.views).tolist() if self.is_random else []
        try:
            picture = Picture(data, self.mode)
            return resized(picture, self.placement(picture.width, picture.height, draws), self, None)
        except (ObjdsError, MemoryError):
            raise
        except Exception as error:
            raise DataError(f"This is no valid image: {error}.") from error

    def column_decoders(
        self, attribute: DataAttribute, schema: Mapping[str, DataAttribute], decode: Mapping[str, Any]
    ) -> list[ColumnDecoder]:
        require_type(attribute, ("image", "video", "mask", "bytes"))
        is_own_code, is_mask = (
            type(self).__call__ is not ImageDecoder.__call__,
            attribute.datatype.holds_classes,
        )
        if self.boxes and (is_own_code or is_mask):
            raise ConfigError("boxes= belongs to the plain ImageDecoder of an image or a video.")
        if is_own_code:
            return [FunctionDecoder(attribute, self)]
        if is_mask:
            return [Masks(attribute, self, self._image_of(attribute, schema, decode))]
        boxes = [
            Boxes(schema[name], self, attribute.name) for name in chosen("boxes", self.boxes, list(schema))
        ]
        return [Images(attribute, self), *boxes]

    def _image_of(
        self, mask: DataAttribute, schema: Mapping[str, DataAttribute], decode: Mapping[str, Any]
    ) -> str | None:
        """The image whose crop box a mask follows: of those with the same crop settings, the closest by name."""
        images = {
            name: one
            for name, one in decode.items()
            if type(one).__call__ is ImageDecoder.__call__ and not schema[name].datatype.holds_classes
        }
        alike = [name for name, one in images.items() if one.cut == self.cut]
        if images and not alike:
            raise ConfigError(
                f"The mask {mask.name!r} would be cut elsewhere than {next(iter(images))!r}. Give both decoders the "
                "same crop, flip, scale, ratio and views; the size may differ."
            )
        return max(alike, key=lambda name: SequenceMatcher(None, name, mask.name).ratio(), default=None)

    @property
    def cut(self) -> tuple[Any, ...]:
        """The settings that determine a crop box."""
        shape = self.size[0] / self.size[1] if self.size and self.crop == "center" else None
        return self.crop, self.flip, self.scale, self.ratio, self.views, shape

    def __repr__(self) -> str:
        options = [
            "size",
            "crop",
            "flip",
            *{"random": ["scale", "ratio"], "center": ["scale"], None: []}[self.crop],
        ]
        extras = ["views"] * (self.views > 1) + ["boxes", "box_format"] * bool(self.boxes)
        shown = (f"{name}={getattr(self, name)!r}" for name in [*options, "mode", "antialias", *extras])
        return f"ImageDecoder({', '.join(shown)})"

    def placement(self, width: int, height: int, draws: list[float]) -> ViewBoxes:
        """Where the views lie in an image of this size."""
        boxes = [
            self._box(width, height, draws[view * DRAWS : (view + 1) * DRAWS]) for view in range(self.views)
        ]
        return ViewBoxes(boxes, width, height)

    def _box(self, width: int, height: int, draws: list[float]) -> ImageBox:
        if self.crop == "random":
            box = self._random_box(width, height, draws)
        elif self.crop == "center" and self.size:
            zoom = min(height / self.size[0], width / self.size[1]) * math.sqrt(self.scale[0])
            box = _middle(width, height, zoom * self.size[1], zoom * self.size[0])
        else:
            box = ImageBox(0, 0, width, height)
        if self.flip and draws[0] < 0.5:
            box = ImageBox(box.left + box.width, box.top, -box.width, box.height)
        return box

    def _random_box(self, width: int, height: int, draws: list[float]) -> ImageBox:
        """The usual recipe of ImageNet training: a uniform area, a log-uniform shape, and ten tries to fit."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for at in range(3, DRAWS, 2):
            area = width * height * (least + (most - least) * draws[at])
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                return ImageBox(
                    int(draws[1] * (width - across + 1)), int(draws[2] * (height - down + 1)), across, down
                )
        return _middle(width, height, min(width, height * widest), min(height, width / narrowest))


def _middle(width: int, height: int, across: float, down: float) -> ImageBox:
    return ImageBox((width - across) / 2, (height - down) / 2, across, down)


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
