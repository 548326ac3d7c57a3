"""--log-by: each run of equal values in a column is a log, named by that value."""

import posixpath
from dataclasses import replace
from typing import Any

import numpy as np

from objds.errors import ConfigError, DataError
from objds.format.arrays import Column, Ragged
from objds.importers.options import ImportOptions
from objds.importers.surveying.survey import Part, Survey
from objds.names import listing
from objds.schema import Schema
from objds.write.batch import CheckedBatch
from objds.write.logs import LogWriter

_NAMING_TYPES = ("str", "string", "bool", "int", "uint", "float")


def with_log_by(options: ImportOptions, column: str | None) -> ImportOptions:
    if column is None:
        return options
    if not isinstance(column, str) or not column:
        raise ConfigError(f"log_by is the name of one attribute, not {column!r:.80}.")
    if options.logs not in (False, "file"):
        raise ConfigError("--log-by makes the logs, so leave out --logs. Of --log-per, it takes only file.")
    if options.shuffle is not None:
        raise ConfigError(
            "--shuffle would tear the logs apart. Leave it out: a loader shuffles their windows."
        )
    return replace(options, logs=False, log_by=column, log_by_file=bool(options.logs))


class ColumnLogs:
    def __init__(self, survey: Survey, schema: Schema, writer: LogWriter | None) -> None:
        self._survey, self._writer, self._column = survey, writer, survey.options.log_by or ""
        attribute = next((one for one in schema if one.name == self._column), None)
        if attribute is None or set(attribute.shape) - {1} or not attribute.type.startswith(_NAMING_TYPES):
            raise ConfigError(
                f"--log-by names an attribute with one number or text a row, not {self._column!r}. There are: "
                f"{listing(one.name for one in schema)}."
            )
        if survey.options.mask.matches(self._column):
            raise ConfigError(
                f"--mask would put the rows that lack {self._column!r} into a log. Give them a value."
            )
        if any(part.logs for part in survey.parts):
            raise ConfigError("The sources have logs of their own. Leave out --log-by.")
        self._origins: dict[str, str] = {}
        """By name, where each log began."""
        self._open: tuple[str, int] | None = None
        self._rows = 0

    def add(self, part: Part, batch: CheckedBatch) -> None:
        if not batch.rows:
            return
        values = _values(batch.columns[self._column])
        for row in [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]:
            name = self._prefix(part) + self._text(values[row], part)
            if self._open is None or self._open[0] != name:
                self._require_new(name, part)
                self._close(self._rows + row)
                self._open = name, self._rows + row
        self._rows += batch.rows

    def finish(self) -> None:
        self._close(self._rows)
        self._survey.taken.logs = len(self._origins)

    def _close(self, stop: int) -> None:
        if self._open and self._writer:
            self._writer.add(*self._open, stop, {})

    def _prefix(self, part: Part) -> str:
        if not self._survey.options.log_by_file:
            return ""
        name, _ = self._survey.taken.sources.get(str(part.place or part.origin), (part.origin, ""))
        return f"{posixpath.splitext(name)[0]}/"

    def _text(self, value: Any, part: Part) -> str:
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise DataError(
                    f"{self._column!r} in {part.origin} holds {value!r:.60}, which is not UTF-8."
                ) from None
        if value != value:
            raise DataError(
                f"{self._column!r} in {part.origin} holds NaN, which names no log. Give those rows a value."
            )
        return str(int(value) if isinstance(value, np.floating) and value.is_integer() else value)

    def _require_new(self, name: str, part: Part) -> None:
        earlier = self._origins.get(name)
        if earlier is None and (self._writer is None or self._writer.is_free(name)):
            if self._writer:
                self._writer.require_free(name)  # It checks the name's length too.
            self._origins[name] = part.origin
            return
        found = f"The log {name!r:.200} of {part.origin}"
        if earlier == part.origin:
            raise DataError(
                f"{found} has other rows among its own. Sort the rows by {self._column!r}, then by time."
            )
        step = (
            "Rename the file."
            if self._survey.options.log_by_file
            else "To make it a log of its own, named after its file too, pass --log-per file"
        )
        raise DataError(f"{found} is in {earlier or self._survey.stored.url} already. {step}")


def _values(column: Column) -> np.ndarray:
    if not isinstance(column, Ragged):
        return column.reshape(-1)
    data = column.data.data
    bounds = zip(column.starts.tolist(), column.stops.tolist(), strict=True)
    return np.array([bytes(data[start:stop]) for start, stop in bounds], object)
