"""A plan that gathers a box of each row, and touches only the pieces that hold it."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from objds.fetching.columns import Buffers, Plan
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column
from objds.schema import DataAttribute


class CropPlan(Plan):
    def __init__(
        self,
        shards: ShardSet,
        attributes: Sequence[DataAttribute],
        corners: np.ndarray,
        sizes: tuple[int, ...],
    ) -> None:
        """`corners` has a line for each row that will be asked for. Shapes must be fixed."""
        super().__init__(shards, attributes, length=1)  # With a length, it is never taken for a scan.
        self._corners, self._sizes = corners, sizes

    def of_rows(self, places: np.ndarray) -> "CropPlan":
        other: CropPlan = copy.copy(self)
        other._corners = self._corners[places]
        return other

    def gather(self, source: Any, shards: np.ndarray, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        corners = self._corners.tolist()
        crops = [
            np.empty((len(rows), *self._sizes, *shape[1 + len(self._sizes) :]), dtype)
            for dtype, shape in self.forms
        ]
        source.crops(self, shards, rows, corners, crops)
        return list(crops)

    def overwritten(self, column: Any, attribute: DataAttribute, places: np.ndarray, rows: Any) -> Any:
        for place, row in zip(places.tolist(), rows, strict=True):
            column[place] = self.box_of(self.attributes.index(attribute), row, self._corners[place].tolist())
        return column

    def box_of(self, place: int, row: Any, corner: Sequence[int]) -> np.ndarray:
        """From the bytes of a whole row of that attribute."""
        dtype, shape = self.forms[place]
        box = tuple(slice(start, start + size) for start, size in zip(corner, self._sizes, strict=True))
        return np.ndarray(shape[1:], dtype, row)[box]
