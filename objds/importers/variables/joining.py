"""Joins files that hold different variables of the same times, as an archive with one variable a file has them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from objds.cf_units import shift_between
from objds.errors import DataError
from objds.importers.options import flags
from objds.importers.surveying.addresses import Address
from objds.importers.surveying.survey import Array, Part, PartBuilder, Survey, reading
from objds.importers.variables.constants import Constants
from objds.importers.variables.time_axis import TimeAxis
from objds.names import listing
from objds.views.coordinates import CONSTANTS

_COMPARED_ROW_BYTES = 1024
_SECOND_DIGITS = 3


class _Placed(NamedTuple):
    """A part, and where its rows lie among the times of all."""

    part: Part
    times: np.ndarray
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.times)


def join_by_time(axes: dict[str, TimeAxis], constants: Constants, survey: Survey) -> int:
    """Replaces the parts and adds their axes. Returns the most files that one part reads."""
    parts = [part for part in survey.parts if part.rows]
    if len(set(map(_names, parts))) < 2 or not all(_can_be_cut(part, axes) for part in parts):
        return 1
    parts = _without_static(parts, constants)
    placed = _placed(parts, axes)
    if len(set(map(_names, parts))) < 2 or placed is None:
        survey.parts[:] = parts
        return 1
    survey.parts.clear()
    times = {axes[part.origin].name for part in parts}
    names, most = list(dict.fromkeys(array.name for part in parts for array in part.arrays)), 1
    for start, stop in pairwise(sorted({row for one in placed for row in (one.start, one.stop)})):
        covering = [one for one in placed if one.start <= start < one.stop]
        first, most = covering[0], max(most, len(covering))
        survey.parts.append(part := _joined(covering, start, stop, names, times, survey))
        axes[part.origin] = axes[first.part.origin].with_times(
            first.times[start - first.start : stop - first.start]
        )
    survey.note("The files hold different variables, which were joined by their times.")
    return most


def _names(part: Part) -> frozenset[str]:
    return frozenset(array.name for array in part.arrays)


def _can_be_cut(part: Part, axes: dict[str, TimeAxis]) -> bool:
    return part.origin in axes and not part.logs and all(array.read_between for array in part.arrays)


def _without_static(parts: list[Part], constants: Constants) -> list[Part]:
    """ERA5 gives its static fields one time."""
    kept = list(parts)
    for part in parts:
        others = [one for one in kept if one is not part]
        if part.rows != 1 or len(others) == len({*map(_names, others)}) == sum(
            one.rows or 0 for one in others
        ):
            continue
        theirs = frozenset[str]().union(*map(_names, others))
        own = [array for array in part.arrays if array.name not in theirs]
        if own and not any(_holds_data(array) and array.name in theirs for array in part.arrays):
            kept = others
            for array in own:
                with reading(part.origin):
                    for name, values in next(array.read(1)).items():
                        constants.keep(CONSTANTS, name, np.asarray(values[0]), part.origin)
    return kept


def _holds_data(array: Array) -> bool:
    """Each of ERA5's files repeats the times, and a text that names its experiment."""
    is_label = all(one.dtype.kind == "M" or one.datatype.is_text for one in array.schema)
    return not is_label and "calendar" not in array.meanings.get(array.name, ())


def _placed(parts: list[Part], axes: dict[str, TimeAxis]) -> list[_Placed] | None:
    """The parts placed among the times of all, or None if their times can't be compared."""
    found = []
    for part in parts:
        axis = axes[part.origin]
        if (shift := shift_between(axis.meaning, axes[parts[0].origin].meaning)) is None:
            return None
        with reading(part.origin):
            times = np.concatenate(list(axis.blocks()))
        found.append((part, times, (shift.of_floats(times) * float(shift.seconds)).round(_SECOND_DIGITS)))
    every, placed = np.unique(np.concatenate([seconds for *_, seconds in found])), []
    for part, times, seconds in found:
        start = int(every.searchsorted(seconds[0]))
        if not np.array_equal(every[start : start + len(seconds)], seconds):
            raise DataError(
                f"The files hold different variables, which are joined by time, but {part.origin} lacks times "
                "that others have, or has them out of order. Import the variables of each time step by "
                "themselves, with --select."
            )
        placed.append(_Placed(part, times, start))
    return placed


def _joined(
    covering: Sequence[_Placed], start: int, stop: int, names: list[str], times: set[str], survey: Survey
) -> Part:
    """`times` name the time axes, which are known to agree."""
    first = covering[0]
    origins = ", ".join(one.part.origin for one in covering)
    table = PartBuilder(
        f"{origins} (from row {start - first.start:,} of the first)", survey.options, first.part.place
    )
    by_name: dict[str, tuple[Array, str]] = {}
    for part, _, its_start in covering:
        for array in part.arrays:
            cut = _between(array, start - its_start, stop - its_start, part)
            known, origin = by_name.setdefault(array.name, (cut, part.origin))
            if known is not cut and array.name not in times and not _are_equal(known, cut, table.origin):
                raise DataError(
                    f"The files hold different variables, which are joined by time, but {origin} and "
                    f"{part.origin} both have {array.name!r} for the same times. Import each run by itself, or "
                    f"leave it out with {flags('--skip', [array.name])}"
                )
    if absent := [name for name in names if name not in by_name]:
        raise DataError(
            f"No file has {listing(absent)} for the times of {table.origin}. Add that file, take the times that "
            f"all have with --sel, or pass {flags('--skip', absent)}"
        )
    table.arrays += [by_name[name][0] for name in names]
    return table.part()


def _between(array: Array, start: int, stop: int, part: Part) -> Array:
    assert array.read_between is not None and array.rows
    return replace(
        array,
        rows=stop - start,
        size=array.size and array.size // array.rows * (stop - start),
        read=partial(array.read_between, start, stop),
        read_between=None,
        meanings=dict(array.meanings),
        addresses={
            name: one.between(start, stop) if isinstance(one, Address) else one
            for name, one in array.addresses.items()
        },
        place=array.place or part.place,
    )


def _are_equal(one: Array, other: Array, origin: str) -> bool:
    """Each file repeats the times, their bounds and the like."""
    if [its.shape for its in one.schema] != [its.shape for its in other.schema] or len(one.schema) > 1:
        return False
    if (one.size or 0) > _COMPARED_ROW_BYTES * (one.rows or 0):
        return False
    with reading(origin):
        ours, theirs = (np.concatenate(list(_values(array))) for array in (one, other))
    units = [array.meanings.get(array.name, {}) for array in (other, one)]
    if all("calendar" in its for its in units) and (shift := shift_between(*units)):
        apart = np.abs(shift.of_floats(theirs) - ours) * float(shift.seconds)
        return not (apart > 10**-_SECOND_DIGITS).any()
    return bool(np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == theirs.dtype.kind == "f"))


def _values(array: Array) -> Iterator[np.ndarray]:
    return (np.asarray(batch[array.schema[0].name]) for batch in array.read(1))
