"""Checks a user's batch against the schema, and turns it into columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from objds.datatypes.casts import Refused
from objds.datatypes.sizes import require_storable
from objds.errors import DataError
from objds.format.arrays import Column, Ragged, as_bytes
from objds.format.columns import rows_in
from objds.schema import DataAttribute, Schema


class CheckedBatch(NamedTuple):
    rows: int
    columns: dict[str, Column]
    """The columns by name, which may share the caller's memory. A ragged column's rows lie end to end."""


def convert_batch(given: Any, schema: Schema, unsafe: bool = False) -> CheckedBatch:
    if isinstance(given, CheckedBatch):  # An import converts its own.
        return given
    require_names(given, schema)
    columns: dict[str, Column] = {}
    lengths = {}
    for attribute in schema:
        try:
            column = column_of(attribute.datatype.encode_rows(given[attribute.name], unsafe), attribute)
        except Refused as refused:
            row = "" if refused.row is None else f", row {refused.row} of the batch"
            raise DataError(
                f"Attribute {attribute.name!r}{row}: {refused.cause}. The batch was not saved."
            ) from None
        columns[attribute.name] = column
        lengths[attribute.name] = rows_in(column)
    rows = min(lengths.values(), default=0)
    if len(set(lengths.values())) > 1:
        short = min(lengths, key=lengths.__getitem__)
        raise DataError(
            f"Attribute {short!r} has no row {rows}: the lengths differ, {lengths}. The batch was not saved."
        )
    return CheckedBatch(rows, columns)


def require_names(given: Any, schema: Schema) -> None:
    if not isinstance(given, Mapping):
        raise DataError(f"Expected a dict from attribute names to values, got {type(given).__name__}.")
    names = [attribute.name for attribute in schema]
    if given.keys() != set(names):
        absent, unknown = (
            [name for name in names if name not in given],
            [name for name in given if name not in names],
        )
        faults = [f"{label} {found}" for label, found in (("missing", absent), ("unknown", unknown)) if found]
        raise DataError(
            f"Attributes {' and '.join(faults)}; every row needs {names}. The batch was not saved."
        )


def column_of(values: Any, attribute: DataAttribute) -> Column:
    """A column, from the result of its data type's `encode_rows`."""
    if not attribute.varies:
        fixed: np.ndarray = values
        return fixed
    datatype, shapes = attribute.datatype, None
    if datatype.is_blob:
        sizes = list(map(len, values))
        if sizes:  # Encoding can make a value larger.
            require_storable(max(sizes), sizes.index(max(sizes)))
        data = np.frombuffer(b"".join(values), np.uint8)
    else:
        sizes = [array.nbytes for array in values]
        data = as_bytes(np.concatenate(values, axis=None)) if values else np.empty(0, np.uint8)
    if datatype.shape_width:
        shapes = np.array(datatype.shapes_of(values), np.int64).reshape(-1, datatype.shape_width)
    bounds = np.cumsum([0, *sizes], dtype=np.int64)
    return Ragged(data, bounds[:-1], bounds[1:], shapes)
