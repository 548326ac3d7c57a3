"""Gives the times of all sources one unit, epoch and type: the dataset's, or else the first source's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from objds.cf_units import Shift, shift_between
from objds.errors import DataError
from objds.importers.options import flags
from objds.importers.surveying.batches import RawBatch
from objds.importers.surveying.survey import Array, Part, Survey
from objds.importers.variables.cf import missing_times, usual_markers
from objds.schema import DataAttribute

_MOST_ROUNDING_SECONDS = 1e-3
_MOST_FRACTION = 1e-6
"""A float that is within this fraction of a unit from a whole number counts as that number."""


def settle_times(survey: Survey) -> None:
    """Times that can't be converted are left as they are, and refused with all other differing meanings."""
    by_name: defaultdict[str, list[tuple[Part, Array]]] = defaultdict(list)
    for part in survey.parts:
        for array in part.arrays:
            if "calendar" in array.meanings.get(array.name, ()):
                by_name[array.name].append((part, array))
    for name, found in by_name.items():
        meanings = [array.meanings[name] for _, array in found]
        stored = survey.stored.meanings.get(name, {})
        first = stored if "units" in stored else meanings[0]
        shifts = [shift_between(meaning, first) for meaning in meanings]
        if any(shift is None for shift in shifts):
            continue
        known = [shift for shift in shifts if shift is not None]
        if (dtype := _common_type(name, [array for _, array in found], known, survey)) is None:
            continue
        if not all(shift.changes_nothing for shift in known):
            survey.note(
                f"The sources count {name!r} from several epochs, so all are converted to {first['units']}."
            )
        markers = first.get("missing") if dtype.kind != "f" else None
        markers = markers if isinstance(markers, list) else []
        for (part, array), shift in zip(found, known, strict=True):
            conversion = _Conversion(
                name,
                part.origin,
                array.meanings[name],
                shift,
                first["units"],
                dtype,
                markers,
                name in survey.stored.types,
            )
            if not conversion.is_needless_for(array.schema[0].dtype):
                _convert(part, array, conversion)


def _common_type(name: str, arrays: list[Array], shifts: list[Shift], survey: Survey) -> np.dtype[Any] | None:
    """The type for all these times, or None if the merging of schemas decides it."""
    if wanted := survey.expected_type(name):
        return np.dtype(wanted) if wanted.startswith(("int", "uint", "float")) else None
    types = [array.schema[0].dtype for array in arrays]
    markers = {str(array.meanings[name].get("missing")) for array in arrays} - {"None"}
    is_whole = all(one.kind != "f" for one in types) and all(shift.is_whole for shift in shifts)
    if len(set(types)) == 1 and len(markers) < 2 and all(shift.changes_nothing for shift in shifts):
        return types[0]
    return np.dtype("int64" if is_whole and not markers else "float64")


@dataclass(frozen=True)
class _Conversion:
    name: str
    origin: str
    found: dict[str, Any]
    """The meaning of the source's numbers."""
    shift: Shift
    units: str
    dtype: np.dtype[Any]
    markers: list[int]
    """What stands for a missing time among the dataset's integers."""
    is_append: bool

    def is_needless_for(self, dtype: np.dtype[Any]) -> bool:
        has_same_markers = dtype.kind == "f" or self.found.get("missing", self.markers) == self.markers
        return self.found["units"] == self.units and dtype == self.dtype and has_same_markers

    def meaning(self) -> dict[str, Any]:
        meaning = {key: value for key, value in self.found.items() if key != "missing"} | {
            "units": self.units
        }
        if "missing" in self.found and (self.dtype.kind == "f" or self.markers):
            meaning["missing"] = self.markers or "NaN"
        return meaning

    def __call__(self, values: np.ndarray) -> np.ndarray:
        missing = missing_times(values, self.found.get("missing"))
        present = values[~missing]
        filler = np.nan if self.dtype.kind == "f" else [*self.markers, *usual_markers(self.dtype), None][0]
        with np.errstate(all="ignore"):
            converted, fits = (
                self._as_floats(present) if self.dtype.kind == "f" else self._as_integers(present)
            )
        if not fits.all() or (filler is None and missing.any()):
            time = (
                "a missing time"
                if fits.all()
                else f"the time {present[fits.argmin()]} ({self.found['units']})"
            )
            again = ", and --refresh with all of the dataset's files" * self.is_append
            raise DataError(
                f"{self.name!r} in {self.origin} has {time}, which {self.dtype} can't hold as {self.units}. "
                f"Pass {flags('--type', [f'{self.name}=float64'])}{again}"
            )
        result = np.full(values.shape, filler or 0, self.dtype)
        result[~missing] = converted
        return result

    def _as_floats(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only a type that the user has just chosen may round times."""
        exact = self.shift.of_floats(values)
        converted = exact.astype(self.dtype)
        rounding = np.abs(converted - exact) * float(self.shift.seconds)
        return converted, ~(rounding > _MOST_ROUNDING_SECONDS) | (not self.is_append)

    def _as_integers(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        near, limits = self.shift.of_floats(values), np.iinfo(self.dtype)
        if values.dtype.kind == "f":
            whole, fits = near.round(), np.abs(near - near.round()) <= _MOST_FRACTION
        else:  # With Python's integers where a product could overflow.
            divisor = math.lcm(self.shift.scale.denominator, self.shift.offset.denominator)
            factor, offset = int(self.shift.scale * divisor), int(self.shift.offset * divisor)
            is_small = (np.abs(values.astype(float)).max(initial=1) * factor + abs(offset) + divisor) < 2**62
            products = values.astype(np.int64 if is_small else object) * factor + offset
            whole, fits = products // divisor, (products % divisor == 0).astype(bool)
        fits &= ((limits.min <= whole) & (whole <= limits.max)).astype(bool)
        converted = np.where(fits, whole, 0).astype(self.dtype)
        return converted, fits & ~missing_times(converted, self.markers)


def _convert(part: Part, array: Array, conversion: _Conversion) -> None:
    name, read = conversion.name, array.read

    def converted(share: float) -> Iterator[RawBatch]:
        return ({name: conversion(batch[name])} for batch in read(share))

    attribute = DataAttribute(name, conversion.dtype.name, array.schema[0].shape)
    array.schema, array.read, array.addresses = (attribute,), converted, {}
    array.meanings[name] = part.meanings[name] = conversion.meaning()
    part.schema = tuple(attribute if one.name == name else one for one in part.schema)
