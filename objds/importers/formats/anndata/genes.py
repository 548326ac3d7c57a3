"""One list of genes for all sources, joined by name, with the columns of `var` that they agree on."""

from contextlib import suppress
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.importers.formats.anndata.frames import FrameColumn, column_keys, index_key
from objds.importers.surveying.survey import Survey, Unreadable
from objds.importers.variables.base import Group
from objds.importers.variables.constants import keep_array
from objds.names import listing
from objds.views.coordinates import COORDINATES, array_file


class Genes:
    """`name` is that of their data frame, and of their dimension."""

    def __init__(self, name: str, survey: Survey) -> None:
        self.name, self._survey, self._file = name, survey, array_file(COORDINATES, name)
        self._is_stored = self._file in survey.stored.files
        self._names: list[str] = survey.stored.array(self._file).tolist() if self._is_stored else []
        self._columns: dict[str, tuple[np.ndarray, np.ndarray] | None] = {}
        """Each one's values, and which genes have one. None where the sources disagree."""

    def __len__(self) -> int:
        return len(self._names)

    def add(self, frame: Group, origin: str) -> np.ndarray:
        """The place of each of a source's genes among all."""
        names = [str(name) for name in FrameColumn.of(frame, index_key(frame)).all_values().tolist()]
        if not self._names:
            self._names = names
        places = np.arange(len(names), dtype=np.int32) if names == self._names else self._join(names, origin)
        for key in () if self._is_stored else column_keys(frame)[1:]:
            values = None
            with suppress(Unreadable):
                values = FrameColumn.of(frame, key).all_values()
            self._columns[key] = self._merged(key, values, places)
        return places

    def keep(self) -> None:
        if self._is_stored or not self._names:
            return
        survey, left_out = self._survey, []
        keep_array(survey, self._file, np.array(self._names), "this import")
        for key, found in self._columns.items():
            if found is None or found[1].sum() < len(self):
                left_out.append(key)
            else:
                keep_array(survey, array_file(COORDINATES, f"{self.name}/{key}"), found[0], "this import")
        survey.note(
            f"The {len(self):,} genes are kept in coords as {self.name!r}, and their columns below it."
        )
        if left_out:
            survey.note(
                f"Of {self.name}, {listing(left_out)} were left out: they differ between sources, or have gaps."
            )

    def _join(self, names: list[str], origin: str) -> np.ndarray:
        places = {name: place for place, name in enumerate(self._names)}
        if len(places) < len(self._names) or len(set(names)) < len(names):
            raise DataError(
                f"{origin} has other genes than the earlier rows, and some genes share a name, so they can't be "
                "matched. Save the files again after var_names_make_unique()."
            )
        added = [name for name in names if name not in places]
        if len(added) == len(names):
            raise DataError(
                f"{origin} shares no gene with the earlier rows: it has {listing(names, 3)}, and they have "
                f"{listing(self._names, 3)}. Name the genes alike."
            )
        if added and self._is_stored:
            raise DataError(
                f"{origin} has genes that {self._survey.stored.url} lacks: {listing(added, 5)}. Give all sources, "
                "and --refresh."
            )
        self._survey.note(
            "The sources' genes were joined by name. One that a source lacks is 0 there, or NaN if dense."
        )
        places |= {name: len(places) + number for number, name in enumerate(added)}
        self._names = list(places)
        return np.array([places[name] for name in names], np.int32)

    def _merged(self, key: str, values: np.ndarray | None, places: np.ndarray) -> Any:
        if values is None or len(values) != len(places):
            return None
        before = self._columns.get(key, (values[:0], np.zeros(0, bool)))
        if before is None or (before[0].dtype.kind == "U") != (values.dtype.kind == "U"):
            return None
        merged, known = (
            np.zeros(len(self), np.promote_types(before[0].dtype, values.dtype)),
            np.zeros(len(self), bool),
        )
        merged[: len(before[0])], known[: len(before[0])] = before
        shared = known[places]
        if not np.array_equal(merged[places][shared], values[shared], equal_nan=merged.dtype.kind == "f"):
            return None
        merged[places], known[places] = values, True
        return merged, known
