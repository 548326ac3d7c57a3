"""The columns that an ImageDecoder cuts: images and frames, and the masks and boxes that go with them."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from objds.datatypes.numbers import Numbers
from objds.errors import ConfigError
from objds.loading.stages.context import Use, uniform
from objds.loading.stages.decode import blobs_in, collected, each_value, ragged_values
from objds.loading.stages.decoders import ColumnDecoder, StoredColumn
from objds.loading.stages.pixels import CHANNELS, DecodedPicture, ImageBox, Picture
from objds.schema import DataAttribute

DRAWS = 3 + 2 * 10
"""The random numbers that one box takes: for the flip, the place, and the area and shape of each of ten tries."""


class ViewBoxes(NamedTuple):
    """A box for each view, in an image of this size."""

    boxes: list[ImageBox]
    width: int
    height: int


class Settings(Protocol):
    """The settings of an `ImageDecoder`."""

    size: tuple[int, int] | None
    mode: Any
    antialias: bool
    views: int
    box_format: Any

    @property
    def is_random(self) -> bool: ...

    def placement(self, width: int, height: int, draws: list[float]) -> ViewBoxes: ...


def resized(picture: Picture, placement: ViewBoxes, settings: Settings, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        size = settings.size or (picture.height, picture.width)
        out = np.empty((*_views(settings), CHANNELS[settings.mode], *size), np.uint8)
    picture.resize(placement.boxes, list(out) if settings.views > 1 else [out], settings.antialias)
    return out


def _views(settings: Settings) -> tuple[int, ...]:
    return (settings.views,) if settings.views > 1 else ()


class _Placed(ColumnDecoder):
    def __init__(self, attribute: DataAttribute, settings: Settings, follows: str | None = None) -> None:
        super().__init__(attribute, follows)
        self._settings = settings

    def _followed(self, stored: StoredColumn, place: int) -> ViewBoxes | None:
        """The boxes of the followed image: in the same row of the window, or else in any row of it."""
        placements: dict[Any, ViewBoxes] = stored.shared.get(self.follows or "", {})
        slot = stored.slot(place)
        return placements.get(slot) or placements.get(slot[0])


class _Pixels(_Placed):
    is_heavy = True
    _type: str
    _channels: tuple[int, ...]

    @property
    def output(self) -> DataAttribute:
        if (size := self._settings.size) is None:
            return self.attribute
        return DataAttribute(
            self.attribute.name, self._type, (*_views(self._settings), *self._channels, *size)
        )

    @property
    def varying_axes(self) -> tuple[int, ...]:
        first = len(_views(self._settings)) + len(self._channels)
        return first, first + 1

    @property
    def is_random(self) -> bool:
        return self._settings.is_random

    def _draws(self, stored: StoredColumn) -> Any:
        if not self.is_random:
            return [[]] * len(stored.rows)
        return uniform(stored.context.keys_for(Use.DECODE), DRAWS * self._settings.views).tolist()

    def _batch(self, stored: StoredColumn) -> Any:
        """The output: one array for all rows, or a None for each row if their sizes differ."""
        if self._settings.size is None:
            return [None] * len(stored.rows)
        output = self.output
        shape = (len(stored.rows), *output.datatype.fixed_shape)
        in_bytes = stored.context.empty(output.name, (*shape[:-1], shape[-1] * output.dtype.itemsize))
        return in_bytes.view(output.dtype)


class Images(_Pixels):
    _type = "uint8"

    def __init__(self, attribute: DataAttribute, settings: Settings) -> None:
        super().__init__(attribute, settings)
        self._channels = (CHANNELS[settings.mode],)

    def decode(self, stored: StoredColumn) -> Any:
        settings, attribute, draws, out = (
            self._settings,
            self.attribute,
            self._draws(stored),
            self._batch(stored),
        )
        placements = stored.shared.setdefault(attribute.name, {})

        def cut(picture: Picture, place: int) -> np.ndarray:
            slot = stored.slot(place)
            placement = settings.placement(picture.width, picture.height, draws[place])
            placements[slot] = placements[slot[0]] = placement
            return resized(picture, placement, settings, out[place])

        if attribute.datatype.needs_earlier_rows:
            frames = (
                (place, one if isinstance(one, Exception) else cut(DecodedPicture(one, settings.mode), place))
                for place, one in attribute.datatype.decode_each(blobs_in(stored.column))
            )
            images = collected(frames, attribute, stored.rows)
        else:
            images = each_value(
                lambda data, place: cut(Picture(data, settings.mode), place),
                stored.column,
                attribute,
                stored.rows,
            )
        return out if settings.size else images


class Masks(_Pixels):
    _type, _channels = "int64", ()

    def decode(self, stored: StoredColumn) -> Any:
        settings, draws, out = self._settings, self._draws(stored), self._batch(stored)

        def cut(data: memoryview, place: int) -> np.ndarray:
            numbers = self.attribute.datatype.decode(data)
            height, width = numbers.shape
            image = self._followed(stored, place) or settings.placement(width, height, draws[place])
            if (height, width) == (image.width, image.height) != (width, height):
                raise ValueError(
                    f"it lies on its side against {self.follows!r}, which EXIF may have turned upright"
                )
            down, across = settings.size or (height, width)
            views = [
                numbers[_nearest(box.top, box.height, down, height / image.height, height)][
                    :, _nearest(box.left, box.width, across, width / image.width, width)
                ]
                for box in image.boxes
            ]
            mask: np.ndarray = (
                out[place] if settings.size else np.empty((*_views(settings), down, across), np.int64)
            )
            mask[...] = views if settings.views > 1 else views[0]
            return mask

        masks = each_value(cut, stored.column, self.attribute, stored.rows)
        return out if settings.size else masks


def _nearest(start: float, extent: float, count: int, scale: float, size: int) -> np.ndarray:
    """The pixels under the centres of `count` even steps over a stretch of an image that is `scale` times smaller."""
    centres = (start + (np.arange(count) + 0.5) * (extent / count)) * scale
    pixels: np.ndarray = centres.astype(np.int64).clip(0, size - 1)
    return pixels


class Boxes(_Placed):
    """Moves bounding boxes with their image's crop. One outside the crop keeps its place in the list, with no area."""

    is_heavy = False

    def __init__(self, attribute: DataAttribute, settings: Settings, image: str) -> None:
        if (
            attribute.type not in Numbers.names
            or attribute.dtype.kind not in "iuf"
            or attribute.shape[-1:] != (4,)
        ):
            raise ConfigError(
                f"boxes names an attribute of numbers shaped like (None, 4), not {attribute!r}."
            )
        super().__init__(attribute, settings, image)

    def require_among(self, names: Collection[str]) -> None:
        if self.follows not in names:
            raise ConfigError(
                f"The boxes {self.attribute.name!r} move with {self.follows!r}, which is not read. Read both, or "
                "leave boxes= out of its decoder."
            )

    @property
    def output(self) -> DataAttribute:
        return DataAttribute(self.attribute.name, "float32", (*_views(self._settings), *self.attribute.shape))

    @property
    def varying_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.output.shape) if size is None)

    def decode(self, stored: StoredColumn) -> Any:
        varies = self.attribute.varies
        rows = ragged_values(stored.column, self.attribute, stored.rows) if varies else stored.column
        moved = [self._moved(boxes, self._followed(stored, place)) for place, boxes in enumerate(rows)]
        return moved if varies else np.array(moved, np.float32).reshape(-1, *self.output.datatype.fixed_shape)

    def _moved(self, boxes: np.ndarray, image: ViewBoxes | None) -> np.ndarray:
        assert image is not None
        settings, corners = (
            self._settings,
            boxes.astype(np.float64).reshape(math.prod(boxes.shape[:-1]), 2, 2),
        )
        size = np.array(settings.size[::-1] if settings.size else (image.width, image.height))
        has_sides, views = settings.box_format == "xywh", []
        for box in image.boxes:
            moved = (corners.cumsum(axis=1) if has_sides else corners) - (box.left, box.top)
            moved = np.sort((moved * size / (box.width, box.height)).clip(0, size), axis=1)
            views.append(np.diff(moved, axis=1, prepend=0) if has_sides else moved)
        return np.array(views, np.float32).reshape(*_views(settings), *boxes.shape)
