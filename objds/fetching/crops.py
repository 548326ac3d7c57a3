"""A plan that gathers a box of each row, and touches only the pieces that hold it."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.fetching.columns import Buffers, Plan, ShardBytes, Spans
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column, Ragged
from objds.schema import DataAttribute


class StoredRow(NamedTuple):
    """Where a variable-length value lies."""

    array: int
    shard: int
    start: int
    shape: tuple[int, ...]


class CropPlan(Plan):
    def __init__(
        self,
        shards: ShardSet,
        attributes: Sequence[DataAttribute],
        corners: np.ndarray,
        sizes: tuple[int, ...],
    ) -> None:
        """`corners` has a line for each row that will be asked for. All shapes are fixed, or all vary."""
        super().__init__(shards, attributes, length=1)  # With a length, it is never taken for a scan.
        self._corners, self._sizes = corners, sizes

    def of_rows(self, places: np.ndarray) -> "CropPlan":
        other: CropPlan = copy.copy(self)
        other._corners = self._corners[places]
        return other

    def gather(self, source: Any, shards: np.ndarray, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        corners = self._corners.tolist()
        crops = [
            np.empty((len(rows), *self._sizes, *filter(None, one.shape[len(self._sizes) :])), one.dtype)
            for one in self.attributes
        ]
        if not self.varies:
            source.crops(self, shards, rows, corners, crops)
            return list(crops)
        for column, spans, crop in zip(*self._located(source, shards, rows), crops, strict=True):
            assert isinstance(column, Ragged) and column.shapes is not None
            # A row that is too small for its box has been replaced by an update, whose box is put in afterwards.
            fits = (self._corners + self._sizes <= column.shapes[:, : len(self._sizes)]).all(axis=1)
            for at in np.flatnonzero(fits).tolist():
                row = StoredRow(
                    spans.array, int(shards[at]), int(spans.starts[at]), tuple(column.shapes[at].tolist())
                )
                source.cut(row, self._box(corners[at]), crop[at])
        return list(crops)

    def overwritten(self, column: Any, attribute: DataAttribute, places: np.ndarray, rows: Any) -> Any:
        if isinstance(rows, Ragged):
            assert rows.shapes is not None
            pairs = zip(rows.shapes.tolist(), rows.starts.tolist(), strict=True)
            rows = [np.ndarray(shape, attribute.dtype, rows.data, start) for shape, start in pairs]
        for place, row in zip(places.tolist(), rows, strict=True):
            column[place] = row[self._box(self._corners[place].tolist())]
        return column

    def box_of(self, place: int, row: Any, corner: Sequence[int]) -> np.ndarray:
        """From the bytes of a whole row of that attribute."""
        dtype, shape = self.forms[place]
        return np.ndarray(shape[1:], dtype, row)[self._box(corner)]

    def _box(self, corner: Sequence[int]) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(corner, self._sizes, strict=True))


def cut_by_spans(source: ShardBytes, row: StoredRow, box: tuple[slice, ...], out: np.ndarray) -> None:
    """Reads a band for each plane of the box: all of its lines, each as wide as the row."""
    axis = max(0, len(box) - 2)
    strides = [math.prod(row.shape[one + 1 :]) * out.itemsize for one in range(axis + 1)]
    starts = np.array([row.start + box[axis].start * strides[axis]])
    for part, stride in zip(box[:axis], strides, strict=False):
        starts = (starts[:, None] + np.arange(part.start, part.stop) * stride).ravel()
    spans = Spans(row.array, starts, starts + out.shape[axis] * strides[axis])
    (flat,) = source.spans([spans], np.full(len(starts), row.shard))
    bands = np.ndarray((*out.shape[: axis + 1], *row.shape[axis + 1 :]), out.dtype, flat)
    out[...] = bands[(*[slice(None)] * (axis + 1), *box[axis + 1 :])]
