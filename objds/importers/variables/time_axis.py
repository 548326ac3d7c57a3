"""The time axis of some files: it puts them in order, and tells which of their rows follow each other."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from objds.cf_units import Shift, shift_between
from objds.format.breaks import Breaks
from objds.format.imported import TimeEnd
from objds.importers.surveying.survey import Part, Survey, reading
from objds.importers.variables import cf
from objds.importers.variables.base import Variable
from objds.importers.variables.dimensions import Dimensions

_KEPT_TIMES = 1024
"""The times kept of each file. Most have no more, and so need not be opened again."""
_TIMES_AT_ONCE = 2**20
_GAP = 1.5
"""In usual steps. Months and years vary by less, and one missing row makes a gap of two."""


@dataclass(frozen=True)
class TimeAxis:
    """Its times are float64, with NaN for missing ones."""

    name: str
    meaning: Mapping[str, Any]
    rows: int
    head: np.ndarray
    last: float
    read: Callable[[slice], np.ndarray]

    @classmethod
    def of(cls, variable: Variable) -> "TimeAxis":
        variable.require_readable()
        opener, as_times, rows = variable.opener, cf.times_of(variable), variable.shape[0]

        def read(some: slice) -> np.ndarray:
            return as_times(opener()((some,)))

        head = read(slice(0, _KEPT_TIMES))
        last = head[-1] if rows == len(head) else read(slice(rows - 1, rows))[0]
        return cls(posixpath.basename(variable.path), cf.time_units(variable), rows, head, float(last), read)

    def with_times(self, times: np.ndarray) -> "TimeAxis":
        head, last = times[:_KEPT_TIMES], float(times[-1])
        return TimeAxis(self.name, self.meaning, len(times), head, last, times.__getitem__)

    def blocks(self) -> Iterator[np.ndarray]:
        yield self.head
        for start in range(len(self.head), self.rows, _TIMES_AT_ONCE):
            yield self.read(slice(start, start + _TIMES_AT_ONCE))


def time_variable(dimensions: Dimensions, variables: Mapping[str, Variable]) -> Variable | None:
    """The coordinate of the rows if it is a time, or else a variable that calls itself their time.

    It counts whether or not it is taken as an attribute.
    """

    def is_called_time(name: str, variable: Variable) -> bool:
        told = variable.text("standard_name") == "time" or variable.text("axis") == "T"
        return told or posixpath.basename(name).lower() == "time"

    def has_times(variable: Variable) -> bool:
        is_column = len(variable.shape) == 1 and variable.size > 0
        is_along_rows = is_column and (
            dimensions.rows is None or variable.dimensions[0] in (dimensions.rows, None)
        )
        return is_along_rows and bool(cf.time_units(variable))

    if (coordinate := dimensions.row_coordinate) is not None and has_times(coordinate):
        return coordinate
    return next(
        (one for name, one in variables.items() if has_times(one) and is_called_time(name, one)), None
    )


@dataclass(frozen=True)
class _Timed:
    """A part with its times in the units that all share."""

    part: Part
    axis: TimeAxis
    shift: Shift

    @property
    def first(self) -> float:
        """The earliest of its first few; NaN if those are all missing."""
        return float(self.shift.of_floats(np.fmin.reduce(self.axis.head)))

    @property
    def last(self) -> float:
        return float(self.shift.of_floats(np.float64(self.axis.last)))


def follow_times(axes: Mapping[str, TimeAxis], survey: Survey) -> None:
    """Sorts the parts by time, and gives each its breaks. `axes` go by the parts' origins."""
    parts = [part for part in survey.parts if part.rows]
    with_axis = [(part, axes[part.origin]) for part in parts if part.origin in axes]
    if not with_axis:
        return
    end, units = survey.stored.past.imported.time_end, with_axis[0][1].meaning
    if end and shift_between(units, end._asdict()):
        units = end._asdict()
    else:
        end = None
    timed = []
    for part, axis in with_axis:
        if shift := shift_between(axis.meaning, units):
            timed.append(_Timed(part, axis, shift))
    in_order = sorted(timed, key=lambda one: one.first)
    is_one_axis = len(timed) == len(parts) and not survey.options.logs and _are_apart(in_order, survey)
    if is_one_axis and [one.part.origin for one in in_order] != [one.part.origin for one in timed]:
        survey.note("The files were put in the order of their times.")
        survey.parts[:] = [*(one.part for one in in_order), *(part for part in survey.parts if not part.rows)]
        timed = in_order
    step = _usual_step(timed, end) if is_one_axis else _usual_step(timed, None, across=False)
    before = end.last if end and step and end.step else np.nan
    for one in timed:
        with reading(one.part.origin):
            breaks = _breaks(one, before if is_one_axis else np.nan, step)
        one.part.continues = not breaks.holds(np.zeros(1, np.int64))[0]
        one.part.breaks, before = breaks.within(1, one.axis.rows), one.last
        if is_one_axis and not one.part.continues and (end or one is not timed[0]):
            survey.tally(
                "don't go on from the time before them, so no window spans their start",
                one.part.origin,
                "files",
            )
        if len(one.part.breaks.starts):
            survey.tally(
                "have gaps or steps back in time, which no window spans",
                f"{one.part.origin} at row {one.part.breaks.starts[0]:,}",
                "sources",
            )
    # Rows that cover stored times again may be another run, and nothing tells which run the next rows continue.
    if is_one_axis and np.isfinite(before) and not (end and timed[0].first < end.last):
        survey.taken.time_end = TimeEnd(units["units"], units["calendar"], before, step)


def _are_apart(in_order: list[_Timed], survey: Survey) -> bool:
    """Files that overlap are several runs, such as an ensemble's, and no time tells which of them goes on in which."""
    if any(np.isnan(one.first) for one in in_order):
        return False
    for one, following in pairwise(in_order):
        if following.first < one.last or following.first == one.first:
            survey.note(
                f"{one.part.origin} and {following.part.origin} overlap in time, so the files stay in their order, "
                "and no window spans two of them."
            )
            return False
    return True


def _usual_step(timed: list[_Timed], end: TimeEnd | None, across: bool = True) -> float | None:
    """The median of the steps forward, or the stored rows' step if that is shorter."""
    steps = [np.diff(one.shift.of_floats(one.axis.head)) for one in timed]
    if across:
        steps.append(np.array([following.first - one.last for one, following in pairwise(timed)]))
    joined = np.concatenate([np.empty(0), *steps])
    forward = joined[np.isfinite(joined) & (joined > 0)]
    medians = [float(np.quantile(forward, 0.5, method="lower"))] if len(forward) else []
    if end and end.step:
        medians.append(end.step)
    elif end and not medians and timed[0].first > end.last:
        medians.append(timed[0].first - end.last)
    return min(medians, default=None)


def _breaks(timed: _Timed, before: float, step: float | None) -> Breaks:
    found, done = [], 0
    for block in map(timed.shift.of_floats, timed.axis.blocks()):
        steps = np.diff(block, prepend=before)
        follows = (steps > 0) & (steps < _GAP * (step or np.inf))
        found.append(Breaks.at(done + np.flatnonzero(~follows)))
        before, done = block[-1], done + len(block)
    return Breaks.union(found)
