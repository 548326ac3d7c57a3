"""The variables of all sources: which give rows, which are constants, and how the sources follow each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from objds.errors import ConfigError, DataError
from objds.importers.options import flags
from objds.importers.surveying.survey import Part, PartBuilder, Survey
from objds.importers.variables.arrays import add_variable
from objds.importers.variables.base import DimensionNames, Variable
from objds.importers.variables.constants import Constants
from objds.importers.variables.dimensions import Dimensions
from objds.importers.variables.joining import join_by_time
from objds.importers.variables.selection import Selection
from objds.importers.variables.time_axis import TimeAxis, follow_times, time_variable
from objds.importers.variables.times import settle_times
from objds.importers.variables.trajectories import fields_of, logs_of

T = TypeVar("T")

_MOST_WAITING = 32


class Archive:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._selection, self._constants = Selection(survey), Constants(survey)
        self._orders: dict[str, DimensionNames] = {}
        self._time_axes: dict[str, TimeAxis] = {}
        self._slices: dict[tuple[str, str], tuple[str, str]] = {}
        """For each of `Dimensions.slice_coordinates`, its first value and the source of that."""
        self._inner: set[str] = set()
        """The dimensions of the rows that have times."""
        self._order: DimensionNames = []
        """The order of dimensions in the first rows, which constants take too."""
        self._is_optional = self._may_wait = self._waits = self._gives_no_rows = False
        """Of the source that is being surveyed."""

    def add_all(self, sources: Sequence[T], add_source: Callable[[T], None]) -> None:
        """A source without times waits for the others, which tell whether it holds their static fields."""
        parts, waiting = self._survey.parts, list[int]()
        added: dict[int, list[Part]] = {}

        def add(number: int) -> None:
            self._waits = False
            add_source(sources[number])
            added[number] = parts[:]
            parts.clear()

        self._is_optional = len(sources) > 1
        for number in range(len(sources)):
            self._may_wait = self._is_optional and not self._inner and len(waiting) < _MOST_WAITING
            add(number)
            waiting += [number] * self._waits
        self._may_wait = False
        for number in waiting:
            add(number)
        parts += [part for number in sorted(added) for part in added[number]]

    def arrange(
        self, variables: Mapping[str, Variable], table: PartBuilder, stem: str | None = None
    ) -> dict[str, Callable[[], None]]:
        """For each variable that may give rows, what adds it to the table.

        With a `stem`, which names their logs, the fields are shaped (trajectory, time, ...).
        """
        survey, is_raw, logs = self._survey, table.options.raw, 0
        self._gives_no_rows = True
        named = {name for one in variables.values() for name in one.dimensions if name}
        if (selected := self._selection.of(dict(variables), table.origin)) is None:
            survey.tally("have none of the times of --sel", table.origin, "sources")
            self._inner |= named
            return {}
        found = selected
        if stem is not None:
            found, logs = fields_of(selected, stem, table, survey)
        dimensions = Dimensions({} if is_raw else found, self._orders, table, survey)
        aside = {} if logs else dimensions.without_rows()
        time = None if is_raw or logs else time_variable(dimensions, selected)
        if self._is_optional and named and not is_raw and not dimensions.has_wanted:
            survey.tally("hold nothing of --select", table.origin, "sources")
            return {}
        if self._is_optional and time is None and dimensions.named and not dimensions.has_time:
            if self._may_wait:
                self._waits = True
                return {}
            if dimensions.rows in self._inner:
                aside, found = dimensions.all_as_constants(), {}
        self._require_same_slice(dimensions, table.origin)
        self._order = self._order or (dimensions.order if found else [])
        for name, variable in aside.items():
            with table.trying(name, always=True):
                self._constants.add(name, variable, dimensions.is_coordinate(name), self._order, table)
        if time is not None:
            with table.trying(time.path):
                self._time_axes[table.origin] = TimeAxis.of(time)
            self._inner |= dimensions.inner
        self._gives_no_rows = bool(aside) and not found

        def adding(name: str) -> Callable[[], None]:
            def add() -> None:
                with table.trying(name):
                    add_variable(
                        table, name, found[name], survey, logs, dimensions.axes(name, 2 * bool(logs))
                    )
                    is_added = table.arrays and table.arrays[-1].name == name and table.arrays[-1].schema
                    if is_added and (order := dimensions.meaning(name)):
                        table.arrays[-1].meanings[name] = table.arrays[-1].meanings.get(name, {}) | order

            return add

        return {name: adding(name) for name in found if name not in aside}

    def _require_same_slice(self, dimensions: Dimensions, origin: str) -> None:
        for (field, name), coordinate in dimensions.slice_coordinates().items():
            value = f"{coordinate.values()} {coordinate.text('units') or ''}"
            first, its_origin = self._slices.setdefault((field, name), (value, origin))
            if value != first:
                raise DataError(
                    f"{its_origin} and {origin} hold {field!r} for one {name!r} each, which no row would tell. Join "
                    f"them with xarray.open_mfdataset(files, combine='nested', concat_dim={name!r}), and give that "
                    f"to import_data. To put their rows end to end all the same, pass {flags('--skip', [name])}"
                )

    def add_part(self, table: PartBuilder, stem: str | None = None) -> Part | None:
        """Add the part of the table that was arranged last, if it has rows."""
        gives_no_rows, self._gives_no_rows = self._gives_no_rows, False
        if gives_no_rows and not table.arrays:
            if not self._waits:
                table.require_readable()
            return None
        self._survey.parts.append(part := table.part())
        if stem is not None:
            part.logs = logs_of(part, stem)
        if (axis := self._time_axes.get(part.origin)) and axis.rows != part.rows:
            del self._time_axes[part.origin]
        return part

    def finish(self) -> int:
        """What takes all parts to decide. Returns the most sources that one part reads."""
        survey, at_once = self._survey, 1
        self._selection.require_used()
        if not survey.parts and not survey.taken.known:
            survey.options.select.require_used(survey.options.seen)
            raise ConfigError("The sources hold no rows to take. Check --sel and --select.")
        if not survey.options.raw:
            at_once = join_by_time(self._time_axes, self._constants, survey)
            follow_times(self._time_axes, survey)
            settle_times(survey)
        self._constants.finish()
        return at_once
