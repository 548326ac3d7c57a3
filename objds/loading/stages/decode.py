"""From stored bytes to the values that users get."""

from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from objds.datatypes.base import attempts
from objds.errors import DataError
from objds.format.arrays import Ragged
from objds.prefetch import wanted
from objds.schema import DataAttribute


class DecodeError(DataError):
    """Values are as they were saved, and can't be decoded."""

    causes: dict[int, str]
    """The reason for each position in the batch that failed."""


def ragged_values(column: Any, attribute: DataAttribute, rows: np.ndarray, decode: bool = True) -> list[Any]:
    """One value a row, of a column whose rows vary. Without `decode`, the raw values."""
    datatype = attribute.datatype
    if not datatype.is_blob:
        data, dtype = column.data, attribute.dtype
        return [
            np.ndarray(shape, dtype, data, start)
            for start, shape in zip(column.starts.tolist(), column.shapes.tolist(), strict=True)
        ]
    blobs = blobs_in(column)
    return collected(
        datatype.decode_each(blobs) if decode else attempts(datatype.raw, blobs), attribute, rows
    )


def blobs_in(column: Ragged | list[Any]) -> list[Any]:
    """Each row's stored bytes. A video's frames are listed already."""
    if isinstance(column, list):
        return column
    view = column.data.data
    return [
        view[start:stop] for start, stop in zip(column.starts.tolist(), column.stops.tolist(), strict=True)
    ]


def each_value(
    convert: Callable[[Any, int], Any], column: Any, attribute: DataAttribute, rows: np.ndarray
) -> list[Any]:
    """`convert(bytes, place)` for each row."""
    blobs = blobs_in(column)
    return collected(attempts(lambda place: convert(blobs[place], place), range(len(blobs))), attribute, rows)


def collected(results: Iterable[tuple[int, Any]], attribute: DataAttribute, rows: np.ndarray) -> list[Any]:
    """The results in batch order. If any failed, the error names the first such row, and lists all in `causes`."""
    values: list[Any] = [None] * len(rows)
    errors, is_wanted = dict[int, Exception](), wanted()
    for place, result in results:
        if not is_wanted:
            raise CancelledError
        if isinstance(result, Exception):
            errors[place] = result
        values[place] = result
    if not errors:
        return values
    causes = {
        place: f"Row {rows[place]} of attribute {attribute.name!r} is as it was saved, but can't be decoded: "
        f"{type(error).__name__}: {str(error).strip().rstrip('.'):.300}"
        for place, error in sorted(errors.items())
    }
    failure = DecodeError(f'{causes[min(causes)]}. Leave it out with select, or pass on_error="substitute".')
    failure.causes = causes
    raise failure from errors[min(errors)]
