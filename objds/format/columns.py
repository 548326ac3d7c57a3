"""Cutting and joining columns in memory, whether their rows have one size or many."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from objds.format.arrays import Column, Ragged

_VIEWS_AT_ONCE = 4096  # A memoryview takes 200 bytes, far more than a short row.


def rows_in(column: Column) -> int:
    return len(column.starts if isinstance(column, Ragged) else column)


def taken(column: Column, places: np.ndarray) -> Column:
    """A copy of some rows."""
    if not isinstance(column, Ragged):
        return column.take(places, 0)
    view, starts, stops = column.data.data, column.starts[places], column.stops[places]
    data = _concatenated(view, starts[:_VIEWS_AT_ONCE], stops[:_VIEWS_AT_ONCE])
    for first in range(_VIEWS_AT_ONCE, len(starts), _VIEWS_AT_ONCE):
        some = slice(first, first + _VIEWS_AT_ONCE)
        data += _concatenated(view, starts[some], stops[some])
    shapes = None if column.shapes is None else column.shapes[places]
    return end_to_end(np.frombuffer(data, np.uint8), stops - starts, shapes)


def _concatenated(view: memoryview, starts: np.ndarray, stops: np.ndarray) -> bytearray:
    return bytearray().join([view[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)])


def joined(pieces: Sequence[Any]) -> Column:
    """A copy of these pieces, one after the other. Variable-length ones must hold their values end to end."""
    if not isinstance(pieces[0], Ragged):
        whole: np.ndarray = np.concatenate(pieces)
        return whole
    data, starts, stops, shapes = zip(*pieces, strict=True)
    sizes = np.concatenate(stops) - np.concatenate(starts)
    return end_to_end(np.concatenate(data), sizes, None if shapes[0] is None else np.concatenate(shapes))


def spliced(column: Ragged, places: np.ndarray, rows: Ragged) -> Ragged:
    """A copy of a column that holds its values end to end, with other rows at these places, which ascend."""
    old, new, parts, done = column.data.data, rows.data.data, list[Any](), 0
    bounds = column.starts[places], column.stops[places], rows.starts, rows.stops
    for start, stop, first, last in zip(*(one.tolist() for one in bounds), strict=True):
        parts += old[done:start], new[first:last]
        done = stop
    sizes, shapes = column.stops - column.starts, None if column.shapes is None else column.shapes.copy()
    sizes[places] = rows.stops - rows.starts
    if shapes is not None:
        shapes[places] = rows.shapes
    return end_to_end(np.frombuffer(bytearray().join([*parts, old[done:]]), np.uint8), sizes, shapes)


def ragged_slice(column: Ragged, rows: slice | np.ndarray) -> Ragged:
    """Some rows, which still point into all of the data."""
    data, starts, stops, shapes = column
    return Ragged(data, starts[rows], stops[rows], None if shapes is None else shapes[rows])


def part_of(column: Column, start: int, stop: int) -> Column:
    """A view of one or more consecutive rows."""
    if not isinstance(column, Ragged):
        return column[start:stop]
    data, starts, stops, shapes = column
    sizes = stops[start:stop] - starts[start:stop]
    return end_to_end(
        data[starts[start] : stops[stop - 1]], sizes, None if shapes is None else shapes[start:stop]
    )


def end_to_end(data: np.ndarray, sizes: np.ndarray, shapes: np.ndarray | None) -> Ragged:
    stops = sizes.cumsum()
    return Ragged(data, stops - sizes, stops, shapes)
