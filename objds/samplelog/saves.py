"""A save: the columns that one rank gave for one step."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from objds.datatypes.arrays import to_array
from objds.datatypes.casts import Refused
from objds.datatypes.shapes import MAX_DIMENSIONS
from objds.datatypes.sizes import MAX_VALUE_BYTES
from objds.errors import DataError, SchemaError
from objds.samplelog.ranks import Ranks
from objds.schema import NUMBER_TYPES, DataAttribute

TRAIN, EVAL = "train", "eval"
MOST_EMPTY_ROWS = 2**20
"""The most rows of a save whose columns all have a dimension of 0, so that its bytes don't bound its rows."""
VALUES = "values/"
"""The group of a shard that holds the user's columns."""


class Column(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    """The shape of one sample's value."""

    @property
    def attribute(self) -> DataAttribute:
        """Its attribute in a shard, where each row is a save. A fixed size can't be 0, so such a dimension varies."""
        return _attribute(self)

    def __str__(self) -> str:
        return f"{self.type} of shape {self.shape} a sample"


class SaveOrigin(NamedTuple):
    """What the saves in one shard have in common."""

    part: str
    ranks: Ranks
    columns: tuple[Column, ...]
    update_by: str | None = None


@dataclass(slots=True, eq=False)
class Save:
    source: SaveOrigin
    step: int
    rows: int
    values: dict[str, np.ndarray]
    """The values by column. A stored save has only the columns loaded so far."""
    stamp: int = 0
    """When it was made. The later of two saves wins, whichever is flushed first."""
    writer: str = ""
    """The writer's id, which breaks ties between equal stamps."""
    stored_at: tuple[str, int] | None = None
    """Its shard's key, and its row there."""


def own_copies(tensors: Any) -> tuple[tuple[Column, ...], dict[str, np.ndarray], int]:
    """The columns of what a user passed, a copy of their values, and the number of rows."""
    if not isinstance(tensors, Mapping) or not tensors:
        raise DataError(f"Expected a dict from column names to tensors, got {tensors!r:.60}.")
    columns, values = [], {}
    for name, given in tensors.items():
        try:
            array = values[name] = _own_copy(given)
            columns.append(_column(name, array.dtype, array.shape[1:]))
        except Refused as refused:
            raise DataError(f"Column {name!r}: {refused.cause}. Nothing was saved.") from None
    lengths = {name: len(array) for name, array in values.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The columns differ in length: {lengths}. Nothing was saved.")
    if len(array) > MOST_EMPTY_ROWS and not any(one.size for one in values.values()):
        raise DataError(
            f"A save without any value can have {MOST_EMPTY_ROWS:,} rows at most. Nothing was saved."
        )
    return tuple(sorted(columns)), values, len(array)


def _own_copy(given: Any) -> np.ndarray:
    array = to_array(given)
    if array.ndim == 0:
        raise Refused("expected one value a sample, got a single one; for a loss, use reduction='none'")
    if hasattr(given, "element_size") and given.element_size() != array.itemsize:
        raise Refused(f"{given.dtype} can't be stored as it is; convert it to a wider type")
    if array.nbytes > MAX_VALUE_BYTES:
        raise Refused(f"one save can take {MAX_VALUE_BYTES:,} bytes a column at most")
    return np.array(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C")


@lru_cache(maxsize=4096)
def _column(name: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
    if not isinstance(name, str):
        raise Refused("a name is text")
    if dtype.name not in NUMBER_TYPES:
        raise Refused(f"a log holds numbers and booleans of one NumPy type, not {dtype}")
    if len(shape) >= MAX_DIMENSIONS:
        raise Refused(f"a sample can have {MAX_DIMENSIONS - 1} dimensions at most")
    column = Column(name, dtype.name, shape)
    try:
        _attribute(column)
    except SchemaError as error:
        raise Refused(str(error).rpartition("': ")[2].rstrip(".")) from None
    return column


@lru_cache(maxsize=4096)
def _attribute(column: Column) -> DataAttribute:
    return DataAttribute(VALUES + column.name, column.type, (None, *(size or None for size in column.shape)))
