"""From what a user's function returns to batches, without ever guessing between a row and a batch."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from objds.datatypes.frames.groups import Frame
from objds.datatypes.sizes import is_array, is_sequence, shape_of
from objds.errors import DataError
from objds.schema import DataAttribute, Schema
from objds.write.batch import CheckedBatch, convert_batch, require_names


class RefusedRows(DataError):
    """Raised by objds's own wrappers of a user's function, where trying again would be no use."""


def dicts_of(result: Any) -> Iterator[Any]:
    if isinstance(result, Mapping):
        return iter([result])
    if isinstance(result, str | bytes) or hasattr(result, "shape") or not isinstance(result, Iterable):
        found = "None" if result is None else type(result).__name__
        raise DataError(
            f"fn must return a dict from attribute names to values, or a list or generator of them, not {found}. "
            "For no rows, return []."
        )
    return iter(result)


def to_batch(given: Any, schema: Schema, batched: bool | None, unsafe: bool) -> CheckedBatch:
    if isinstance(given, CheckedBatch):  # An edit converts its own.
        return given
    require_names(given, schema)
    if not (_is_batch(given, schema) if batched is None else batched):
        given = {name: [value] for name, value in given.items()}
    return convert_batch(given, schema, unsafe)


def _is_batch(given: Mapping[str, Any], schema: Schema) -> bool:
    """Whether a result is a batch or one row.

    Only shapes decide, so a bad value is refused and never tips the choice.
    """
    readings = {attribute.name: _readings(given[attribute.name], attribute) for attribute in schema}
    rows = [name for name, reading in readings.items() if reading == (True, False)]
    batches = [name for name, reading in readings.items() if reading == (False, True)]
    if rows and batches:
        raise DataError(
            f"Attribute {rows[0]!r} is shaped like one row, and {batches[0]!r} like a batch. Give each "
            "attribute one value, or each a value for every row."
        )
    if rows or batches or not all(row for row, _ in readings.values()):
        return bool(batches)
    if all(not attribute.varies and len(given[attribute.name]) == 1 for attribute in schema):
        return True  # A batch of one row, and that row, are stored alike.
    raise DataError(
        f"The values of {list(readings)} could be one row or a batch. Say which, with batched=False or "
        "batched=True."
    )


def _readings(value: Any, attribute: DataAttribute) -> tuple[bool, bool]:
    """Whether a value can be one row, and whether it can be a batch."""
    if attribute.datatype.takes_file_as_column:
        is_frame = isinstance(value, Frame) or (is_array(value) and len(value.shape) == 3)
        return is_frame, not is_frame
    if attribute.datatype.is_sparse:
        is_listed = isinstance(value, list | tuple) and (not value or np.ndim(value[0]) > 0)
        is_batch = is_listed or getattr(value, "ndim", 1) == 2
        return not is_batch, is_batch
    if attribute.datatype.is_blob:
        several = is_sequence(value)
        return attribute.datatype.takes_lists or not several, several
    shape = shape_of(value)
    # An empty list has lost its other dimensions. An empty array still says what it is.
    no_rows = shape == (0,) and not (attribute.varies and is_array(value))
    return _fits(shape, attribute), no_rows or (bool(shape) and _fits(shape[1:], attribute))


def _fits(shape: tuple[int, ...], attribute: DataAttribute) -> bool:
    declared = attribute.shape
    if attribute.varies:
        pairs = zip(declared, shape, strict=False)
        return shape == (0,) or (len(shape) == len(declared) and all(a in (None, b) for a, b in pairs))
    size = math.prod(filter(None, declared))
    return shape in (declared, (size,)) or (not shape and size == 1)
