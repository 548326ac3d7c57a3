"""The columns of a batch as a source assembles them, before a framework converts them.

A column is an array, a `Ragged` of numbers or of sparse rows, or a list with a value for each item.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from objds.datatypes.sparse import Sparse
from objds.fetching.columns import merge
from objds.format.arrays import Ragged
from objds.format.columns import part_of
from objds.loading.stages.decoders import StoredColumn
from objds.loading.stages.decoding import Decoding
from objds.schema import DataAttribute


class Arrays(list[Any]):
    """What a decoder made of each item, and the axes in which those arrays may differ."""

    def __init__(self, values: Iterable[Any], varying: tuple[int, ...]) -> None:
        super().__init__(values)
        self.varying = varying


class Clips(list[Any]):
    """Windows over arrays that differ in shape: for each item a list of them, or a lone one. Padding is None."""


def decoded(decoding: Decoding, attribute: DataAttribute, stored: StoredColumn) -> Any:
    """A gathered column, decoded. Numbers stay as they are."""
    decoder = decoding.decoder_of(attribute)
    values, varying = decoder.decode(stored), decoder.varying_axes
    if varying is None or type(values) is not list or not all(map(_is_array, values)):
        return values
    return Arrays(values, varying)


def _is_array(value: Any) -> bool:
    """Whether a value is a numeric array, of NumPy or of a framework."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and value.ndim > 0
    return hasattr(value, "__dlpack__") and value.ndim > 0


def listed(column: Any, attribute: DataAttribute) -> list[Any]:
    """A column whose items differ in shape, as a plain list."""
    if type(column) is not Ragged:
        return list(column)
    if isinstance(sparse := attribute.datatype, Sparse):
        return sparse.rows_of(sparse.batch(*column[:3]))
    assert column.shapes is not None
    places = zip(column.starts.tolist(), column.shapes.tolist(), strict=True)
    return [np.ndarray(shape, attribute.dtype, column.data, start) for start, shape in places]


def as_batch(column: Any, attribute: DataAttribute) -> Any:
    """A column as a `Reader` gives it."""
    if type(column) is Ragged and isinstance(sparse := attribute.datatype, Sparse):
        return sparse.batch(*column[:3])
    return column if type(column) is np.ndarray else listed(column, attribute)


def size_of(columns: Sequence[Any]) -> int:
    """The approximate size of these columns, in bytes."""
    return sum(
        one.data.nbytes if type(one) is Ragged else one.nbytes if type(one) is np.ndarray else 1024 * len(one)
        for one in columns
    )


def cut(columns: Sequence[Any], edges: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """The batches between these edges, each as its columns. They copy no values."""
    slices = [slice(*pair) for pair in pairwise(edges)]
    return zip(*(_pieces(column, slices) for column in columns), strict=True)


def _pieces(column: Any, slices: list[slice]) -> Iterable[Any]:
    if type(column) is np.ndarray:
        return map(column.__getitem__, slices)
    if type(column) is Ragged:
        return [part_of(column, one.start, one.stop) for one in slices]
    return [_like(column, column[one]) for one in slices]


def merged(parts: Sequence[tuple[np.ndarray, Sequence[Any]]]) -> list[Any]:
    """The columns of several reads as one batch. Each read comes with the places of its items."""
    if len(parts) == 1:
        return list(parts[0][1])
    places = [its for its, _ in parts]
    return [_merged(places, pieces) for pieces in zip(*(columns for _, columns in parts), strict=True)]


def _merged(places: list[np.ndarray], pieces: Sequence[Any]) -> Any:
    kinds = set(map(type, pieces))
    if kinds in ({np.ndarray}, {Ragged}):
        return merge([(its, [piece]) for its, piece in zip(places, pieces, strict=True)])[0]
    values = scattered(list(zip(places, pieces, strict=True)))
    return _like(pieces[0], values) if len(kinds) == 1 else values


def scattered(parts: Sequence[tuple[np.ndarray, Iterable[Any]]]) -> list[Any]:
    """One list, merged from several. Each comes with the positions that its values take in the result."""
    values: list[Any] = [None] * sum(len(places) for places, _ in parts)
    for places, some in parts:
        for place, value in zip(places.tolist(), some, strict=True):
            values[place] = value
    return values


def _like(column: list[Any], values: list[Any]) -> list[Any]:
    return Arrays(values, column.varying) if type(column) is Arrays else type(column)(values)


def stacked(rows: Sequence[Any]) -> Any:
    """NumPy's collate: rows of one form as one such row, with arrays of one shape stacked and other values listed."""
    first = rows[0]
    if type(first) is dict and all(type(row) is dict and row.keys() == first.keys() for row in rows):
        return {key: _stacked_values([row[key] for row in rows]) for key in first}
    if type(first) in (list, tuple) and all(
        type(row) is type(first) and len(row) == len(first) for row in rows
    ):
        return [_stacked_values(column) for column in zip(*rows, strict=True)]
    return _stacked_values(rows)


def _stacked_values(values: Sequence[Any]) -> Any:
    is_numbers = all(isinstance(one, np.ndarray | np.generic | int | float) for one in values)
    return np.stack(values) if is_numbers and len(set(map(np.shape, values))) == 1 else list(values)
