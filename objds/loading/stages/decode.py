"""From stored bytes to the values that users get."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.format.arrays import Ragged
from objds.prefetch import wanted
from objds.schema import DataAttribute


class DecodeError(DataError):
    """Values are as they were saved, and can't be decoded."""

    causes: dict[int, str]
    """For each place in the batch that failed."""


def ragged_values(
    column: Ragged, attribute: DataAttribute, rows: np.ndarray, decode: bool = True
) -> list[Any]:
    """One value a row. Without `decode`, the raw values."""
    if not attribute.datatype.is_blob:
        assert column.shapes is not None
        data, dtype = column.data, attribute.dtype
        return [
            np.ndarray(shape, dtype, data, start)
            for start, shape in zip(column.starts.tolist(), column.shapes.tolist(), strict=True)
        ]
    convert = attribute.datatype.decode if decode else attribute.datatype.raw
    return each_value(lambda stored, _: convert(stored), column, attribute, rows)


def each_value(
    convert: Callable[[memoryview, int], Any], column: Ragged, attribute: DataAttribute, rows: np.ndarray
) -> list[Any]:
    """`convert(bytes, place)` for each row. The error names the first row that failed, and knows all."""
    view, values, causes = column.data.data, [], dict[int, str]()
    first: Exception | None = None
    is_wanted = wanted()
    for place, (start, stop) in enumerate(zip(column.starts.tolist(), column.stops.tolist(), strict=True)):
        if not is_wanted:
            raise CancelledError
        try:
            values.append(convert(view[start:stop], place))
        except (MemoryError, ImportError):  # No fault of the row's.
            raise
        except Exception as error:
            first = first or error
            causes[place] = (
                f"Row {rows[place]} of attribute {attribute.name!r} is as it was saved, but can't be decoded: "
                f"{type(error).__name__}: {str(error).strip().rstrip('.'):.300}"
            )
    if not causes:
        return values
    failure = DecodeError(f'{causes[min(causes)]}. Leave it out with select, or pass on_error="substitute".')
    failure.causes = causes
    raise failure from first
