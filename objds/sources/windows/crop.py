"""A crop: one box of a grid, which is cut from every attribute that lies on that grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError
from objds.schema import DataAttribute


class Crop(NamedTuple):
    sizes: tuple[int, ...]
    grid: tuple[int, ...]
    axes: dict[str, int]
    """For each attribute that is cropped, the dimension at which the grid begins."""

    @classmethod
    def of(cls, given: Any, attributes: Sequence[DataAttribute]) -> "Crop":
        """The grid is the first dimensions of the attributes that are large enough, or after `...` their last."""
        is_last = isinstance(given, tuple | list) and bool(given) and given[0] is ...
        sizes = tuple(given[is_last:]) if isinstance(given, tuple | list) else ()
        if not sizes or not all(type(one) is int and one > 0 for one in sizes):
            raise ConfigError(
                f"crop is a size for each dimension after time, such as (64, 64), or for the last ones, such as "
                f"(..., 64, 64), not {given!r:.80}."
            )
        places = {one.name: _places(one.shape, sizes) for one in attributes}
        preferred = {one.name: len(one.shape) - len(sizes) if is_last else 0 for one in attributes}
        grids = {its[preferred[name]] for name, its in places.items() if preferred[name] in its}
        grid, axes = min(grids, key=repr, default=()), {}
        for name, its in places.items():
            matching = [axis for axis, dimensions in its.items() if dimensions == grid]
            if preferred[name] in matching or len(matching) == 1:
                axes[name] = preferred[name] if preferred[name] in matching else matching[0]
        is_left_out = (
            (one.name not in axes or one.varies) and (places[one.name] or one.datatype.has_pixels)
            for one in attributes
        )
        if len(grids) != 1 or any(is_left_out):
            shapes = {one.name: one.type if one.datatype.has_pixels else one.shape for one in attributes}
            raise ConfigError(
                f"crop={tuple(given)} needs attributes whose {'last' if is_last else 'first'} dimensions are fixed, "
                f"at least as large, and the same in all that could hold the box. The spans have {shapes}. For the "
                "last dimensions, begin it with `...`; else take attributes of one grid, or crop in a transform."
            )
        return cls(sizes, tuple(size or 0 for size in grid), axes)

    def corners(self, uniform: np.ndarray) -> np.ndarray:
        """From numbers in [0, 1), one for each window and dimension."""
        corners: np.ndarray = (uniform * (np.subtract(self.grid, self.sizes) + 1)).astype(np.int64)
        return corners

    def leading(self, attribute: DataAttribute) -> tuple[int, ...] | None:
        """The dimensions before its grid, which stay whole. None if it isn't cropped."""
        axis = self.axes.get(attribute.name)
        return None if axis is None else tuple(size or 0 for size in attribute.shape[:axis])

    def shape_of(self, attribute: DataAttribute) -> tuple[int | None, ...]:
        if (axis := self.axes.get(attribute.name)) is None:
            return attribute.shape
        return (*attribute.shape[:axis], *self.sizes, *attribute.shape[axis + len(self.sizes) :])


def _places(shape: tuple[int | None, ...], sizes: tuple[int, ...]) -> dict[int, tuple[int | None, ...]]:
    """By axis, the runs of dimensions that could hold the box."""
    runs = {axis: shape[axis : axis + len(sizes)] for axis in range(len(shape) - len(sizes) + 1)}
    return {
        axis: run
        for axis, run in runs.items()
        if all(size is None or size >= least for size, least in zip(run, sizes, strict=True))
    }
