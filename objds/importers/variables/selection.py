"""--sel: a part of each dimension, chosen by its coordinates as xarray's `sel` does."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from objds.cf_units import within_period
from objds.errors import ConfigError
from objds.importers.surveying.addresses import Address
from objds.importers.surveying.fields import FieldPath
from objds.importers.surveying.survey import Array, PartBuilder, Survey, Unreadable
from objds.importers.variables import cf
from objds.importers.variables.base import DimensionNames, MakeField, ReadBox, Variable
from objds.names import listing

Picks = dict[int, np.ndarray]
"""By axis, the indices that are taken. A lone one, with no axis of its own, drops the dimension."""


def parse_sel(given: Any) -> dict[str, Any]:
    """For each dimension a label, a list of them or a slice."""
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise ConfigError(f"sel is a dict such as {{'level': [500, 850]}}, not {given!r:.80}.")
    parsed = {}
    for name, labels in (given or {}).items():
        if isinstance(labels, slice):
            if not (labels.step is None or (isinstance(labels.step, int | np.integer) and labels.step > 0)):
                raise ConfigError(
                    f"The step of sel[{name!r}] is a positive number of places, not {labels.step!r}."
                )
        elif isinstance(labels, set | frozenset | Mapping):
            raise ConfigError(f"sel[{name!r}] is a value, a list or a slice, not {labels!r:.80}.")
        elif (
            isinstance(labels, Iterable)
            and not isinstance(labels, str)
            and getattr(labels, "ndim", None) != 0
        ):
            labels = list(np.asarray(labels) if hasattr(labels, "ndim") else labels)
        parsed[name] = labels
    return parsed


class Selection:
    def __init__(self, survey: Survey) -> None:
        self._sel = survey.options.sel
        self._seen: dict[str, None] = {}
        self._has_stepped = False

    def of(self, variables: dict[str, Variable], origin: str) -> dict[str, Variable] | None:
        """None if no time of theirs is wanted."""
        if not self._sel:
            return variables
        coordinates = coordinates_of(variables)
        sizes = {
            name: size
            for one in variables.values()
            for name, size in zip(one.dimensions, one.shape, strict=True)
        }
        self._seen |= dict.fromkeys(filter(None, sizes))
        picks = {
            name: self._indices(name, coordinates.get(name), sizes[name], origin)
            for name in self._sel
            if name in sizes
        }
        if not all(some.size for some in picks.values()):
            return None
        return {name: Selected.of(one, picks) for name, one in variables.items()}

    def require_used(self) -> None:
        if unused := [name for name in self._sel if name not in self._seen]:
            raise ConfigError(
                f"--sel {listing(unused)} names no dimension. There are: {listing(self._seen)}."
            )

    def _indices(self, name: str, coordinate: Variable | None, size: int, origin: str) -> np.ndarray:
        labels, where = self._sel[name], f"{name!r} in {origin}"
        if coordinate is not None and (units := cf.time_units(coordinate)):
            return self._times(labels, cf.times_of(coordinate)(coordinate.values()), units, where)
        values = np.arange(size) if coordinate is None else cf.values_of(coordinate)()
        if isinstance(labels, slice):
            if coordinate is None:  # Places, without the last, as in xarray.
                start, stop = (
                    None if end is None else int(_like(end, values, where))
                    for end in (labels.start, labels.stop)
                )
                found = values[start : stop : labels.step]
            else:
                found = np.flatnonzero(_between(values, labels, where))[:: labels.step]
        else:
            found = np.array([_place_of(one, values, where) for one in _listed(labels)], np.int64)
        if not found.size:
            raise ConfigError(f"--sel takes nothing of {where}, which has {listing(values.tolist(), 10)}.")
        return found if isinstance(labels, slice | list) else found.reshape(())

    def _times(self, labels: Any, times: np.ndarray, units: Mapping[str, Any], where: str) -> np.ndarray:
        """Each source has only some of them, and keeps their order and their dimension."""
        periods = (
            [(labels.start, labels.stop)]
            if isinstance(labels, slice)
            else [(one, one) for one in _listed(labels)]
        )
        wanted = np.zeros(len(times), bool)
        for first, last in periods:
            wanted |= within_period(times, first, last, units)
        if not isinstance(labels, slice) or (labels.step or 1) == 1 or not wanted.any():
            return np.flatnonzero(wanted)
        if self._has_stepped:
            raise ConfigError(f"A step in time would start anew in {where}. Give the times as a list.")
        self._has_stepped = True
        return np.flatnonzero(wanted)[:: labels.step]


def coordinates_of(variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """The coordinate variables, by dimension."""
    found = {one.dimensions[0]: one for one in variables.values() if one.is_coordinate and one.shape}
    tried = set(found)
    for variable in variables.values():
        for axis, name in enumerate(variable.dimensions):
            if name and name not in tried and (coordinate := variable.coordinate(axis)) is not None:
                found[name] = coordinate
            tried.add(name)
    return {name: one for name, one in found.items() if name and len(one.shape) == 1}


def _listed(labels: Any) -> list[Any]:
    return labels if isinstance(labels, list) else [labels]


def _like(label: Any, values: np.ndarray, where: str) -> Any:
    """A label in the coordinate's type, so that 0.1 finds a float32. The command gives labels as text."""
    try:
        if values.dtype.kind in "SU":
            return str(label).encode() if values.dtype.kind == "S" else str(label)
        if values.dtype.kind == "m":
            return np.timedelta64(label)
        return values.dtype.type(label) if values.dtype.kind == "f" else float(label)
    except (TypeError, ValueError):
        raise ConfigError(f"--sel gives {label!r:.60} for {where}, which holds {values.dtype}.") from None


def _place_of(label: Any, values: np.ndarray, where: str) -> int:
    places = np.flatnonzero(values == _like(label, values, where))
    if len(places) != 1:
        count = "several times" if len(places) else "nowhere"
        raise ConfigError(
            f"--sel gives {label!r:.60}, which is {count} in {where}: {listing(values.tolist(), 40)}."
        )
    return int(places[0])


def _between(values: np.ndarray, labels: slice, where: str) -> np.ndarray:
    """The indices in a range of labels, both ends included. An open range runs in the coordinate's direction."""
    low, high = (None if end is None else _like(end, values, where) for end in (labels.start, labels.stop))
    if len(values) and values[0] > values[-1]:
        low, high = high, low
    if low is not None and high is not None and low > high:
        raise ConfigError(
            f"--sel runs from {labels.start} to {labels.stop}, and {where} from {values[0]} to {values[-1]}. "
            "Give the ends in that order."
        )
    wanted = np.ones(len(values), bool)
    return wanted & (low is None or values >= low) & (high is None or values <= high)


class Selected(Variable):
    def __init__(self, whole: Variable, by_dimension: Mapping[str, np.ndarray], picks: Picks) -> None:
        self._whole, self._by_dimension, self._picks = whole, by_dimension, picks
        self._axes = [axis for axis in range(len(whole.shape)) if axis not in picks or picks[axis].ndim]
        self.path, self.place = whole.path, whole.place
        self.shape = tuple(len(picks[axis]) if axis in picks else whole.shape[axis] for axis in self._axes)
        self.chunks = (whole.chunks and tuple(whole.chunks[axis] for axis in self._axes)) or None
        self.opener = partial(_opened, whole.opener, whole.shape, whole.chunks, picks)

    @classmethod
    def of(cls, whole: Variable, by_dimension: Mapping[str, np.ndarray]) -> Variable:
        names = enumerate(whole.dimensions)
        picks = {axis: by_dimension[name] for axis, name in names if name and name in by_dimension}
        return cls(whole, by_dimension, picks) if picks else whole

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._whole.dtype

    @property
    def dimensions(self) -> DimensionNames:
        return [self._whole.dimensions[axis] for axis in self._axes]

    @property
    def is_coordinate(self) -> bool:
        return self._whole.is_coordinate

    def coordinate(self, axis: int) -> Variable | None:
        found = self._whole.coordinate(self._axes[axis])
        return found and Selected.of(found, self._by_dimension)

    def attribute(self, key: str) -> Any:
        return self._whole.attribute(key)

    def text(self, key: str) -> str | None:
        return self._whole.text(key)

    def beside(self) -> list[Variable]:
        return self._whole.beside()

    def has_fill(self, default: float) -> bool:
        return self._whole.has_fill(default)

    def special_fields(self, name: str, table: PartBuilder) -> dict[FieldPath, MakeField]:
        return self._whole.special_fields(name, table)

    def require_readable(self) -> None:
        self._whole.require_readable()

    def inspect(self, array: Array, table: PartBuilder, survey: Survey) -> None:
        self._whole.inspect(array, table, survey)

    def addresses(self, array: Array) -> Mapping[str, Any]:
        order = [self._axes[axis] for axis in array.axes or range(len(self._axes))]
        dropped = [axis for axis in self._picks if axis not in order]
        leading = 2 if array.logs else 1
        axes = (*order[:leading], *dropped, *order[leading:])
        found = self._whole.addresses(replace(array, axes=axes))
        picks = {axes.index(axis): some.reshape(-1) for axis, some in self._picks.items()}
        if any((np.diff(some) != 1).any() for axis, some in picks.items() if axis < leading):
            raise Unreadable(
                "would have rows that are not neighbours in its file: give --sel one range of them, or import it"
            )
        return {name: one.picking(picks) if isinstance(one, Address) else one for name, one in found.items()}


def _opened(
    opener: Callable[[], ReadBox], shape: tuple[int, ...], chunks: tuple[int, ...] | None, picks: Picks
) -> ReadBox:
    return partial(_read_picked, opener(), shape, chunks or shape, picks)


def _read_picked(
    read: ReadBox, shape: tuple[int, ...], chunks: tuple[int, ...], picks: Picks, box: tuple[slice, ...]
) -> np.ndarray:
    """Read picked indices one box at a time. A box covers indices that are neighbours or share a chunk."""
    sides, wanted = iter(box), []
    for axis, size in enumerate(shape):
        some = picks[axis] if axis in picks else np.arange(size)
        wanted.append(some[next(sides, slice(None))] if some.ndim else some)
    runs = [_runs(some.reshape(-1), step) for some, step in zip(wanted, chunks, strict=True)]
    out = None
    for together in product(*runs):
        spans = tuple(slice(int(some.min()), int(some.max()) + 1) for _, some in together)
        block = read(spans)
        for axis, ((_, some), span) in enumerate(zip(together, spans, strict=True)):
            if (np.diff(some) != 1).any():
                block = block.take(some - span.start, axis)
        if out is None:
            out = np.empty([some.size for some in wanted] + list(block.shape[len(shape) :]), block.dtype)
        out[tuple(slice(at, at + len(some)) for at, some in together)] = block
    assert out is not None
    return out.reshape([some.size for some in wanted if some.ndim] + list(out.shape[len(shape) :]))


def _runs(indices: np.ndarray, chunk: int) -> list[tuple[int, np.ndarray]]:
    cuts = np.flatnonzero((np.diff(indices) != 1) & (np.diff(indices // chunk) != 0)) + 1
    return list(zip([0, *cuts.tolist()], np.split(indices, cuts), strict=True))
