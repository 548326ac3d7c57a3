"""A plan that gathers a box of each row, and reads only the blocks that hold it."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.fetching.columns import Buffers, Plan, ShardBytes, Spans
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column, Ragged
from objds.schema import DataAttribute

_ROUND_BYTES = 32 * 2**20
_LONG_LINE_BYTES = 64 * 1024


class StoredRow(NamedTuple):
    """Where a row's value lies in a shard."""

    array: int
    shard: int
    start: int
    shape: tuple[int, ...]


class Cut(NamedTuple):
    """A box of a stored row, and the array that receives it."""

    row: StoredRow
    box: tuple[slice, ...]
    out: np.ndarray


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
            cuts = []
            for at in np.flatnonzero(fits).tolist():
                row = StoredRow(
                    spans.array, int(shards[at]), int(spans.starts[at]), tuple(column.shapes[at].tolist())
                )
                cuts.append(Cut(row, self.box_at(corners[at]), crop[at]))
            source.cut(cuts)
        return list(crops)

    def overwritten(self, column: Any, attribute: DataAttribute, places: np.ndarray, rows: Any) -> Any:
        if isinstance(rows, Ragged):
            assert rows.shapes is not None
            pairs = zip(rows.shapes.tolist(), rows.starts.tolist(), strict=True)
            rows = [np.ndarray(shape, attribute.dtype, rows.data, start) for shape, start in pairs]
        for place, row in zip(places.tolist(), rows, strict=True):
            column[place] = row[self.box_at(self._corners[place].tolist())]
        return column

    def box_of(self, place: int, row: Any, corner: Sequence[int]) -> np.ndarray:
        """Cut the box of attribute `place` out of a whole row's bytes."""
        dtype, shape = self.forms[place]
        return np.ndarray(shape[1:], dtype, row)[self.box_at(corner)]

    def box_at(self, corner: Sequence[int]) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(corner, self._sizes, strict=True))


def cut_by_spans(source: ShardBytes, cuts: Sequence[Cut]) -> None:
    """Fills boxes of one array. Their reads go out together, in rounds of bounded size."""
    pending, size = list[tuple[Cut, _Bands]](), 0
    for cut in cuts:
        pending.append((cut, bands := _bands_of(cut)))
        size += bands.size * len(bands.starts)
        if size >= _ROUND_BYTES or cut is cuts[-1]:
            _read_bands(source, pending)
            pending, size = [], 0


class _Bands(NamedTuple):
    """A band for each plane of a box: all of its lines, each as wide as the row."""

    starts: np.ndarray
    size: int
    axis: int
    """The axis that counts a band's lines."""


def _bands_of(cut: Cut) -> _Bands:
    row, box, out = cut
    strides = [math.prod(row.shape[one + 1 :]) * out.itemsize for one in range(len(box))]
    partial = [one for one in range(len(box)) if out.shape[one] < row.shape[one]] or [0]
    # Lines that are short are cheaper to read whole than one by one.
    axis = partial[-1] if strides[partial[-1] - 1] > _LONG_LINE_BYTES else max(0, partial[-1] - 1)
    starts = np.array([row.start + box[axis].start * strides[axis]])
    for part, stride in zip(box[:axis], strides, strict=False):
        starts = (starts[:, None] + np.arange(part.start, part.stop) * stride).ravel()
    return _Bands(starts, out.shape[axis] * strides[axis], axis)


def _read_bands(source: ShardBytes, pending: list[tuple[Cut, _Bands]]) -> None:
    starts = np.concatenate([bands.starts for _, bands in pending])
    stops = np.concatenate([bands.starts + bands.size for _, bands in pending])
    shards = np.concatenate([np.full(len(bands.starts), cut.row.shard) for cut, bands in pending])
    (flat,) = source.spans([Spans(pending[0][0].row.array, starts, stops)], shards)
    offset = 0
    for (row, box, out), (_, _, axis) in pending:
        read = np.ndarray((*out.shape[: axis + 1], *row.shape[axis + 1 :]), out.dtype, flat, offset)
        out[...] = read[(*[slice(None)] * (axis + 1), *box[axis + 1 :])]
        offset += read.nbytes
