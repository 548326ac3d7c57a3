"""Logs in HDF5: one a file, a group or a place on the first axis, or all in one table beside their ranges."""

import os
import posixpath
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import PurePath
from typing import Any

import h5py
import numpy as np

from objds.errors import ConfigError, DataError
from objds.importers.files.places import Place, SourceFile, absolute
from objds.importers.finding.search import natural
from objds.importers.formats.hdf5.files import keep_attributes, members, require_readable
from objds.importers.formats.hdf5.log_sets import LogSets
from objds.importers.formats.hdf5.parts import HDF5Files
from objds.importers.surveying.survey import Log, Part, PartBuilder, Survey, Unreadable, reading
from objds.names import listing
from objds.schema import MAX_NAME_DEPTH

_ROWS_GROUP = "data"
_MAX_LOGS = 10**6


def survey_logs(files: Sequence[SourceFile], opened: HDF5Files, survey: Survey) -> None:
    _LogFiles(files, opened, survey).add_all()
    opened.finish(files)


class _LogFiles:
    def __init__(self, files: Sequence[SourceFile], opened: HDF5Files, survey: Survey) -> None:
        self._names = _log_names(files)
        self._survey = survey
        self._options = survey.options
        self._opened = opened
        self._sets = LogSets(opened, survey)

    def add_all(self) -> None:
        unit = self._options.logs
        for path, name in self._names.items():
            with reading(path):
                if self._opened.add_if_exported(path):
                    continue
                prefix = f"{name}/" if len(self._names) + len(self._survey.taken.known) > 1 else ""
                first = len(self._survey.parts)
                unit = self._add_file(path, name, prefix, unit)
                taken = self._sets.add(path, prefix, self._survey.parts[first:]) if unit == "group" else []
                self._opened.note_outside_group(path, taken)
        self._sets.keep()

    def _add_file(self, path: Place, name: str, prefix: str, unit: bool | str) -> bool | str:
        """Returns what one log is, which the first file decides."""
        if self._options.logs is True and self._has_ranges(path):
            self._add_ranged(path, prefix)
            return unit
        if unit is True:
            self._refuse_nested(path)
            unit = self._guess_unit(path)
            self._survey.note(f"Each {unit} is one log. --log-per chooses file, group or axis.")
        if unit == "axis":
            self._opened.add_part(path, self._below(""), name)
            return unit
        if unit == "file":
            self._add(path, "", name)
            return unit
        for key in self._groups(path):
            self._add(path, key, prefix + key)
        return unit

    def _add(self, path: Place, key: str, name: str) -> None:
        if part := self._opened.add_part(path, self._below(key)):
            part.logs = [Log(name, 0, part.rows or 0)]

    def _below(self, key: str) -> str:
        return posixpath.join(self._options.group, key).strip("/")

    def _node(self, path: Place, key: str = "") -> Any:
        return self._opened.node(path, self._below(key))

    def _keys(self, path: Place) -> list[str]:
        top = self._node(path)
        if not isinstance(top, h5py.Group):
            return []
        return sorted(
            (key for key in members(top, self._survey) if key not in self._options.skip), key=natural
        )

    def _groups(self, path: Place) -> list[str]:
        keys = self._keys(path)
        table = PartBuilder(str(path), self._options)
        for key in keys:
            with table.trying(key, always=True):
                if not isinstance(self._node(path, key), h5py.Group):
                    raise Unreadable("lies beside the logs' groups, in none of them")
        table.require_readable()
        if not keys:
            raise DataError(f"{path} has no groups to take as logs. Pass --log-per file, or check --group.")
        keep_attributes(self._survey, str(path), "/", self._node(path))
        return keys

    def _guess_unit(self, path: Place) -> str:
        """Groups are logs if they hold the same names."""
        keys = self._keys(path)
        groups = [key for key in keys if isinstance(self._node(path, key), h5py.Group)]
        others = [other for other in self._names if other != path]
        if len(groups) == len(keys) == 1:
            return "file" if others and self._keys(others[0]) == keys else "group"
        if len(groups) < 2 or not set(self._node(path, groups[0])) & set(self._node(path, groups[1])):
            return "file"
        same_length = len({self._rows(path, key) for key in groups}) == 1
        if same_length and len(groups) < len(keys):
            return "file"
        if same_length and others and self._keys(others[0]) == keys:
            raise ConfigError(
                f"The groups {listing(groups, 5)} of {path} could be logs, or parts of one log. "
                "Pass --log-per group or --log-per file."
            )
        return "group"

    def _rows(self, path: Place, key: str) -> int | None:
        top = self._node(path, key)
        found = (
            getattr(top, "shape", None)
            if isinstance(top, h5py.Dataset)
            else top.visititems(lambda _, node: getattr(node, "shape", None) or None)
        )
        return found[0] if found else None

    def _has_ranges(self, path: Place) -> bool:
        keys = self._keys(path)
        if _ROWS_GROUP not in keys or not isinstance(self._node(path, _ROWS_GROUP), h5py.Group):
            return False
        return any(_is_pair(self._node(path, key)) for key in self._beside_rows(path))

    def _beside_rows(self, path: Place, above: str = "") -> list[str]:
        """A `/` in a log's name makes a group."""
        found = []
        for key in sorted(members(self._node(path, above), self._survey), key=natural):
            if (name := posixpath.join(above, key)) == _ROWS_GROUP or name in self._options.skip:
                continue
            goes_on = isinstance(self._node(path, name), h5py.Group) and name.count("/") < MAX_NAME_DEPTH
            found += self._beside_rows(path, name) if goes_on else [name]
            if len(found) > _MAX_LOGS:
                raise DataError(f"{path} holds over {_MAX_LOGS:,} objects beside {_ROWS_GROUP!r}.")
        return found

    def _refuse_nested(self, path: Place) -> None:
        """robomimic keeps its logs under data/, beside lists of them."""
        if _ROWS_GROUP not in self._keys(path) or not isinstance(
            top := self._node(path, _ROWS_GROUP), h5py.Group
        ):
            return
        inner = [f"{_ROWS_GROUP}/{key}" for key in sorted(top, key=natural)]
        if len(inner) < 2 or not all(isinstance(self._node(path, key), h5py.Group) for key in inner):
            return
        if set(self._node(path, inner[0])) == set(self._node(path, inner[1])) and not self._options.select:
            lengths = {self._rows(path, key) for key in [*inner, *self._keys(path)]}
            if len(lengths) > 1:
                raise ConfigError(
                    f"The groups {listing(inner, 3)} of {path} look like logs. To take them so, pass --group "
                    f"{self._below(_ROWS_GROUP)}"
                )

    def _add_ranged(self, path: Place, prefix: str) -> None:
        if self._options.sel:
            raise ConfigError(f"The logs of {path} are ranges of rows, which --sel could move. Leave it out.")
        part = self._opened.add_part(path, self._below(_ROWS_GROUP))
        assert part is not None
        keep_attributes(self._survey, str(path), "/", self._node(path))
        beside, rows = PartBuilder(str(path), self._options), part.rows or 0
        logs, anchors = [], {}
        keys = self._beside_rows(path)
        upright = not any(_is_range(self._node(path, key)) for key in keys)
        for key in keys:
            node = self._node(path, key)
            keep_attributes(self._survey, str(path), key, node)
            with beside.trying(key, always=True):
                if _is_range(node) or (upright and _is_pair(node)):
                    logs.append(Log(prefix + key, *_whole_numbers(node).tolist()))
                elif _is_numbers(node) and node.shape[1:] in ((), (1,)):
                    anchors[key] = partial(self._anchors, path, key)
                else:
                    raise Unreadable("is neither a log's (start, end) nor an (n, 1) list of anchor rows")
        beside.require_readable()
        logs.sort(key=lambda log: log[1:])
        if upright and not (_cover(logs, rows) or _cover(logs, rows, inclusive=True)):
            raise DataError(
                f"{listing(log.name for log in logs)} in {path} have the shape (2, 1) and don't cover its rows, "
                "so each could be a log's (start, end) or two anchors. Give the logs the shape (2,), or pass "
                "--log-per file to take the whole file as one log."
            )
        part.logs = self._checked(logs, part)
        part.anchors = anchors

    def _anchors(self, path: Place, key: str) -> np.ndarray:
        table = PartBuilder(str(path), self._options)
        with table.trying(key, always=True):
            rows = _whole_numbers(self._node(path, key))
        table.require_readable()
        return rows

    def _checked(self, logs: list[Log], part: Part) -> list[Log]:
        rows = part.rows or 0
        if _cover(logs, rows, inclusive=True):
            self._survey.note(
                "Each log's end is taken as its last row: only then do the logs cover the rows."
            )
            logs = [log._replace(stop=log.stop + 1) for log in logs]
        for log in logs:
            if not 0 <= log.start <= log.stop <= rows:
                raise DataError(
                    f"The log {log.name!r} is rows {log.start} to {log.stop}, but {part.origin} has "
                    f"{rows:,} rows. Correct it, or leave it out with --skip."
                )
        for one, other in pairwise(logs):
            if other.start < one.stop:
                raise DataError(
                    f"The logs {one.name!r} {one[1:]} and {other.name!r} {other[1:]} of {part.origin} overlap. "
                    "Leave one out with --skip; if it is a list of two anchors, give it the shape (2, 1)."
                )
        if outside := rows - sum(log.stop - log.start for log in logs):
            self._survey.note(f"{outside:,} rows of {part.origin} are in no log, and are kept as plain rows.")
        return logs


def _log_names(files: Sequence[SourceFile]) -> dict[Place, str]:
    """Each file's name without its extension, with as much of its folders as tells it from the others."""
    names = [posixpath.splitext(file.name)[0] for file in files]
    if len(set(names)) < len(names):
        paths = [PurePath(str(absolute(file.path))) for file in files]
        common = os.path.commonpath(paths)
        names = [path.relative_to(common).with_suffix("").as_posix() for path in paths]
    return {file.path: name for file, name in zip(files, names, strict=True)}


def _is_numbers(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and bool(node.shape) and node.dtype.kind in "iuf"


def _is_range(node: Any) -> bool:
    return _is_numbers(node) and node.shape in ((2,), (1, 2))


def _is_pair(node: Any) -> bool:
    """Whether it may be a log's (start, end). A column of two rows may also be two anchors."""
    return _is_range(node) or (_is_numbers(node) and node.shape == (2, 1))


def _cover(logs: Sequence[Log], rows: int, inclusive: bool = False) -> bool:
    return [log.start for log in logs] + [rows] == [0] + [log.stop + inclusive for log in logs]


def _whole_numbers(node: Any) -> np.ndarray:
    require_readable(node)
    stored = node[()].reshape(-1)
    with np.errstate(invalid="ignore"):
        rows: np.ndarray = stored.astype("int64", copy=False)
    if not np.array_equal(rows, stored):
        raise Unreadable("holds numbers that can't be rows")
    return rows
