"""A crop's box: one part of a grid, which is cut from every attribute that lies on that grid."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError, UnknownNameError
from objds.fetching.crops import CropPlan
from objds.fetching.shards import ShardSet
from objds.schema import DataAttribute
from objds.sources.rows import Rows

_Axes = dict[str, tuple[int | None, ...]]


class CropBox(NamedTuple):
    sizes: tuple[int, ...]
    grid: tuple[int | None, ...]
    """The grid's size in each of the box's dimensions; None where it differs by row."""
    axes: _Axes
    """For each attribute that is cropped, its axis for each of the box's dimensions, or None if it lacks that one."""

    @classmethod
    def of(cls, option: str, given: Any, attributes: Sequence[DataAttribute], dataset: Rows) -> "CropBox":
        """Parse the argument `option`: sizes for the first dimensions, after `...` for the last, or by their names."""
        is_listed = isinstance(given, tuple | list)
        is_last = is_listed and bool(given) and given[0] is ...
        sizes = given[is_last:] if is_listed else list(given.values()) if isinstance(given, Mapping) else ()
        if not sizes or not all(
            type(one) is not bool and isinstance(one, int | np.integer) and one > 0 for one in sizes
        ):
            raise ConfigError(
                f"{option} has a size for each of a row's first dimensions, such as (64, 64), for its last ones, such "
                f"as (..., 64, 64), or by name, such as {{'lat': 64}}, and is not {given!r:.80}."
            )
        sizes = tuple(map(int, sizes))
        axes = (
            _by_place(sizes, is_last, attributes)
            if is_listed
            else _by_name(list(given), attributes, dataset.dims)
        )
        cropped = [one for one in attributes if one.name in axes]
        grids = [
            {one.shape[axis] for one in cropped if (axis := axes[one.name][place]) is not None}
            for place in range(len(sizes))
        ]
        box = cls(sizes, tuple(min(one, key=repr, default=0) for one in grids), axes)
        if (
            any(len(one) != 1 for one in grids)
            or not _holds(box.grid, sizes)
            or any(None in box.shape_of(one) or one.datatype.is_blob for one in cropped)
            or any(one.datatype.has_pixels for one in attributes)
        ):
            shapes = {one.name: one.type if one.datatype.has_pixels else one.shape for one in attributes}
            which = "last" if is_last else "first" if is_listed else "named"
            raise ConfigError(
                f"{option}={given!r:.200} needs arrays whose {which} dimensions are at least as large, the same in all "
                f"that could hold the box, and the only ones that vary. These have {shapes}. For the last dimensions, "
                "begin it with `...`; else take attributes of one grid, or crop in a transform or a decoder."
            )
        return box

    def corners(self, uniform: np.ndarray, grids: Any = None) -> np.ndarray:
        """Each item's corner, from one number in [0, 1) per dimension. `grids` are the items' sizes, if they differ."""
        room = np.array(self.grid if grids is None else grids) - self.sizes
        corners: np.ndarray = (uniform * (room + 1)).astype(np.int64)
        return corners

    def shape_of(self, attribute: DataAttribute) -> tuple[int | None, ...]:
        sizes = dict(zip(self.axes.get(attribute.name, ()), self.sizes, strict=False))
        return tuple(sizes.get(axis, size) for axis, size in enumerate(attribute.shape))

    def plan(self, shards: ShardSet, attributes: Sequence[DataAttribute], corners: np.ndarray) -> CropPlan:
        """The plan that reads the boxes of attributes with equal `axes`, and equal sizes up to the last of them."""
        axes = {axis: place for place, axis in enumerate(self.axes[attributes[0].name]) if axis is not None}
        own = np.zeros((len(corners), max(axes) + 1), np.int64)
        own[:, list(axes)] = corners[:, list(axes.values())]
        sizes = self.shape_of(attributes[0])[: max(axes) + 1]
        return CropPlan(shards, attributes, own, tuple(size or 0 for size in sizes))


def _by_place(sizes: tuple[int, ...], is_last: bool, attributes: Sequence[DataAttribute]) -> _Axes:
    """Each attribute's axes for a box given by position. The grid comes from those whose first (or last) axes fit it.

    Empty if there is no one grid, or an attribute could hold the box and has no one place for it.
    """
    places = {one.name: _places(one.shape, sizes) for one in attributes}
    preferred = {one.name: len(one.shape) - len(sizes) if is_last else 0 for one in attributes}
    grids = {its[preferred[name]] for name, its in places.items() if preferred[name] in its}
    axes: _Axes = {}
    for name, its in places.items():
        matching = [axis for axis, dimensions in its.items() if {dimensions} == grids]
        if preferred[name] in matching or len(matching) == 1:
            first = preferred[name] if preferred[name] in matching else matching[0]
            axes[name] = tuple(range(first, first + len(sizes)))
        elif its:
            return {}
    return axes


def _by_name(
    wanted: list[Any], attributes: Sequence[DataAttribute], names: Mapping[str, Sequence[str | None]]
) -> _Axes:
    own = {one.name: list(names.get(one.name, ())) for one in attributes}
    known = list(dict.fromkeys(name for its in own.values() for name in its if name is not None))
    if unknown := [name for name in wanted if name not in known]:
        raise UnknownNameError(
            f"None of {list(own)} has a dimension {unknown[0]!r:.80}"
            + (f", only {known}." if known else ": theirs have no names. Give the sizes as a tuple.")
        )
    # Dimensions without names may be the grid's too, as in an added column, and so may one name on two axes.
    for one in attributes:
        its, shape = own[one.name], one.shape
        sizes = {
            other.shape[own[other.name].index(name)]
            for other in attributes
            for name in wanted
            if name in own[other.name]
        }
        unnamed = [size for axis, size in enumerate(shape) if axis >= len(its) or its[axis] is None]
        if sizes.intersection(unnamed) or any(its.count(name) > 1 for name in wanted):
            raise ConfigError(
                f"The names of the dimensions of {one.name!r}, {tuple(its)}, don't say where in its shape {shape} the "
                "box lies. Give the sizes as a tuple, or leave that attribute out."
            )
    return {
        name: tuple(its.index(one) if one in its else None for one in wanted)
        for name, its in own.items()
        if any(one in its for one in wanted)
    }


def _places(shape: tuple[int | None, ...], sizes: tuple[int, ...]) -> dict[int, tuple[int | None, ...]]:
    """The runs of dimensions that could hold the box, by their first axis."""
    runs = {axis: shape[axis : axis + len(sizes)] for axis in range(len(shape) - len(sizes) + 1)}
    return {axis: run for axis, run in runs.items() if _holds(run, sizes)}


def _holds(grid: Sequence[int | None], sizes: tuple[int, ...]) -> bool:
    return all(size is None or size >= least for size, least in zip(grid, sizes, strict=True))
