"""Checks a user's batch against the schema, and turns it into columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from objds.errors import DataError
from objds.format.arrays import Column, Ragged, as_bytes
from objds.format.casts import Refused, cast
from objds.format.columns import rows_in
from objds.schema import BLOB_TYPES, DataAttribute, Schema
from objds.write.blobs import ENCODERS, encode_text
from objds.write.numbers import LISTS, require_no_gaps, to_array
from objds.write.sizes import count_of, require_storable

T = TypeVar("T")


class Batch(NamedTuple):
    rows: int
    columns: dict[str, Column]
    """May still be the caller's memory. A ragged column's rows lie end to end."""


def convert_batch(given: Any, schema: Schema, unsafe: bool = False) -> Batch:
    if isinstance(given, Batch):  # An import converts its own.
        return given
    require_names(given, schema)
    columns: dict[str, Column] = {}
    lengths = {}
    for attribute in schema:
        try:
            column = (_ragged if attribute.varies else _fixed)(given[attribute.name], attribute, unsafe)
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
    return Batch(rows, columns)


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


def _each_row(convert: Callable[[Any], T], rows: Any) -> list[T]:
    # A data frame would give its columns' names as the rows.
    is_one = isinstance(rows, str | bytes | bytearray | Mapping | set | frozenset) or hasattr(rows, "columns")
    if is_one or getattr(rows, "ndim", 1) == 0 or not isinstance(rows, Iterable):
        raise Refused(
            f"expected a list with one value a row, got one {type(rows).__name__}; for one row use append"
        )
    converted: list[T] = []
    try:
        for row in rows:
            converted.append(convert(row))
    except Refused as refused:
        raise Refused(refused.cause, len(converted)) from None
    return converted


def _fixed(given: Any, attribute: DataAttribute, unsafe: bool) -> np.ndarray:
    if attribute.type == "string":
        return _row_by_row(given, attribute, lambda row: _strings(row, attribute))
    if isinstance(given, LISTS) and given:
        require_storable(count_of(given[0]) * attribute.dtype.itemsize, 0)
    try:
        values = to_array(given)
    except Refused:
        if not isinstance(given, LISTS):
            raise
        values = None
    if values is None or values.dtype.kind == "O":
        rows = given if values is None or isinstance(given, LISTS) or not values.ndim else values
        return _row_by_row(rows, attribute, lambda row: cast(to_array(row), attribute.dtype, unsafe))
    if values.ndim == 0:
        raise Refused("expected one value a row, got a single number; for one row use append")
    shape = _fixed_shape(attribute)
    if len(values):
        _require_shape(values.shape[1:], shape, values.shape)
    return cast(values, attribute.dtype, unsafe).reshape(len(values), *shape)


def _row_by_row(given: Any, attribute: DataAttribute, convert: Callable[[Any], np.ndarray]) -> np.ndarray:
    shape = _fixed_shape(attribute)

    def shaped(row: Any) -> np.ndarray:
        require_storable(count_of(row) * attribute.dtype.itemsize)
        values = convert(row)
        _require_shape(values.shape, shape, None)
        return values.reshape(shape)

    return np.array(_each_row(shaped, given), attribute.dtype).reshape(-1, *shape)


def _fixed_shape(attribute: DataAttribute) -> tuple[int, ...]:
    return tuple(size for size in attribute.shape if size is not None)


def _require_shape(found: tuple[int, ...], shape: tuple[int, ...], batch: tuple[int, ...] | None) -> None:
    if found != shape:
        size = int(np.prod(shape))
        if found != (size,) and not (found == () and size == 1):
            in_batch = f" (the batch has shape {batch})" if batch else ""
            raise Refused(f"its shape is {found}{in_batch}, and the declared shape is {shape}", 0)


def _strings(row: Any, attribute: DataAttribute) -> np.ndarray:
    require_no_gaps(row)
    try:
        texts = np.array(row, dtype=object)
    except (ValueError, TypeError, RuntimeError):
        raise Refused(f"expected text of shape {attribute.shape}") from None
    encoded = [bytes(text) if isinstance(text, bytes) else encode_text(text) for text in texts.flat]
    for text in encoded:
        if len(text) > attribute.itemsize:
            raise Refused(
                f"the text takes {len(text)} bytes, and itemsize is {attribute.itemsize}. Raise itemsize, or "
                "use the type str"
            )
        if text.endswith(b"\0"):
            raise Refused("the type string would lose the NUL at its end. Use the type bytes or str")
    return np.array(encoded, attribute.dtype).reshape(texts.shape)


def _ragged(given: Any, attribute: DataAttribute, unsafe: bool) -> Ragged:
    shapes = None
    if attribute.type in BLOB_TYPES:
        blobs = _each_row(ENCODERS[attribute.type], given)
        sizes = list(map(len, blobs))
        if sizes:  # Encoding can make a value larger.
            require_storable(max(sizes), sizes.index(max(sizes)))
        data = np.frombuffer(b"".join(blobs), np.uint8)
    else:
        arrays = _each_row(lambda row: _varying_array(row, attribute, unsafe), given)
        sizes = [array.nbytes for array in arrays]
        data = as_bytes(np.concatenate(arrays, axis=None)) if arrays else np.empty(0, np.uint8)
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(-1, len(attribute.shape))
    bounds = np.cumsum([0, *sizes], dtype=np.int64)
    return Ragged(data, bounds[:-1], bounds[1:], shapes)


def _varying_array(row: Any, attribute: DataAttribute, unsafe: bool) -> np.ndarray:
    if type(row) is not np.ndarray:  # It is about to be copied.
        require_storable(count_of(row) * attribute.dtype.itemsize)
    values = to_array(row)
    if values.shape == (0,):  # An empty list says nothing of the other dimensions.
        return np.empty([size or 0 for size in attribute.shape], attribute.dtype)
    if values.ndim != len(attribute.shape) or any(
        size not in (None, found) for size, found in zip(attribute.shape, values.shape, strict=True)
    ):
        raise Refused(f"its shape is {values.shape}, and the declared shape is {attribute.shape}")
    require_storable(values.size * attribute.dtype.itemsize)
    return cast(values, attribute.dtype, unsafe)
