"""A user's column of values, checked a row at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from objds.datatypes.casts import Refused
from objds.datatypes.sizes import count_of, require_storable

T = TypeVar("T")


def each_row(convert: Callable[[Any], T], rows: Any) -> list[T]:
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


def stacked_rows(
    convert: Callable[[Any], np.ndarray], rows: Any, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> np.ndarray:
    """One array of rows that each have this shape."""

    def shaped(row: Any) -> np.ndarray:
        require_storable(count_of(row) * dtype.itemsize)
        values = convert(row)
        require_shape(values.shape, shape, None)
        return values.reshape(shape)

    return np.array(each_row(shaped, rows), dtype).reshape(-1, *shape)


def require_shape(found: tuple[int, ...], shape: tuple[int, ...], batch: tuple[int, ...] | None) -> None:
    if found != shape:
        size = int(np.prod(shape))
        if found != (size,) and not (found == () and size == 1):
            in_batch = f" (the batch has shape {batch})" if batch else ""
            raise Refused(f"its shape is {found}{in_batch}, and the declared shape is {shape}", 0)
