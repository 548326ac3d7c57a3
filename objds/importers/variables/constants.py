"""What all rows share: the coordinates of their dimensions, and static fields. Each is a file of the dataset."""

import io
import math
from typing import Any

import numpy as np

from objds.format.digest import digest_of
from objds.importers.settling.schemas import merge_meanings
from objds.importers.surveying.survey import Part, PartBuilder, Survey, Unreadable
from objds.importers.variables import cf
from objds.importers.variables.base import DimensionNames, Variable
from objds.views.coordinates import CONSTANTS, COORDINATES, array_file

MAX_CONSTANT_BYTES = 2**30
MAX_METADATA_BYTES = 2**20


class Constants:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._told: dict[tuple[str, str], Part] = {}
        """For each name and each of its values, the first source that has them."""

    def add(
        self, name: str, variable: Variable, is_coordinate: bool, order: DimensionNames, table: PartBuilder
    ) -> None:
        if variable.nbytes > MAX_CONSTANT_BYTES:
            raise Unreadable("doesn't run along the rows, and is too large to keep as a constant")
        values = cf.values_of(variable)() if variable.shape or not is_coordinate else variable.values()
        if is_coordinate and values.nbytes <= MAX_METADATA_BYTES and values.dtype.kind in "biufU":
            self._survey.metadata.setdefault(table.origin, {}).setdefault(name, {})["values"] = _listed(
                values
            )
        if all(one is not None and one in order for one in variable.dimensions):
            values = values.transpose(np.argsort([order.index(one) for one in variable.dimensions]).tolist())
        if not is_coordinate:
            self.keep(CONSTANTS, name, values, table.origin)
        elif values.ndim:
            self.keep(COORDINATES, name, values, table.origin)
        else:  # Such as the height of each file's own variable.
            self._survey.note(f"{name!r} is a coordinate of every row. Its value is kept as metadata.")

    def keep(self, kind: str, name: str, values: np.ndarray, origin: str) -> None:
        survey, file = self._survey, array_file(kind, name)
        is_coordinate = kind == COORDINATES
        told = _summary(values, "<f4" if is_coordinate else "<f8")
        meaning = {"coordinates" if is_coordinate else "constant": told}
        self._told.setdefault((name, told), Part(origin, (), 0, 0, lambda: iter(()), {name: meaning}))
        if file not in survey.files and file not in survey.stored.files:
            keep_array(survey, file, values, origin)
        survey.note(
            f"{name!r} is a coordinate of every row, not rows of its own. It is kept in coords."
            if is_coordinate
            else f"{name!r} is the same for all rows, and is kept in constants()."
        )

    def finish(self) -> None:
        """All sources, and the stored rows, must lie on the same grid."""
        if self._survey.parts:
            self._survey.parts[0].meanings |= merge_meanings(list(self._told.values()), {}, False)


def keep_array(survey: Survey, file: str, values: np.ndarray, origin: str) -> None:
    np.save(memory := io.BytesIO(), without_marks(values), allow_pickle=False)
    survey.add_file(file, origin, lambda: [memory.getbuffer()])
    survey.constant_bytes += values.nbytes


def without_marks(values: np.ndarray) -> np.ndarray:
    """The values in native byte order, and without h5py's metadata on their dtype."""
    return values if values.dtype.names else values.astype(np.dtype(values.dtype.str).newbyteorder("="))


def _summary(values: np.ndarray, precision: str) -> str:
    if values.dtype.kind in "iuf":
        numbers = values.astype(precision)
        same = np.where(np.isnan(numbers), np.nan, numbers).tobytes()  # NaN has many spellings.
    else:
        same = repr(values.tolist()).encode()
    ends = f"{values.flat[0]!s:.20} to {values.flat[-1]!s:.20}" if values.size else "nothing"
    return f"{ends} ({digest_of([same])[:12]})"


def _listed(values: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind != "f" or np.isfinite(values).all():
            return values.tolist()
        values = values.tolist()
    if isinstance(values, list):
        return list(map(_listed, values))
    return values if math.isfinite(values) else str(values)
