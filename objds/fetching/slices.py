"""Plans for sequences that fetch a stretch of each, or none of their values."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from objds.fetching.columns import Buffers, Plan, ShardBytes, Spans
from objds.fetching.shards import ShardSet
from objds.format.arrays import OFFSET, Column, Ragged
from objds.format.digest import damaged
from objds.schema import DataAttribute


class SequencePlan(Plan):
    """Gives each row's length. The attributes have the shape `(None,)`, so their offsets alone tell it."""

    _reads_values = False

    def __init__(self, shards: ShardSet, attributes: Sequence[DataAttribute]) -> None:
        super().__init__(shards, attributes, values=False)
        self.entries = [one for one in self.entries if shards.arrays[one.array].role == "offsets"]
        self.arrays = tuple(
            sorted({one.array for one in self.entries}.union(self._values_arrays * self._reads_values))
        )

    def narrowed(self, shards: ShardSet, attributes: Sequence[DataAttribute]) -> Self:
        other = copy.copy(self)
        SequencePlan.__init__(other, shards, attributes)
        return other

    def overwritten(self, column: Any, attribute: DataAttribute, places: np.ndarray, rows: Any) -> Any:
        column[places] = rows.shapes[:, 0]
        return column

    def gather(
        self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray, out: Buffers = None
    ) -> list[Column]:
        return [lengths for _, lengths in self._places(source, shards, rows)]

    def _places(
        self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each attribute, where the rows start among its values, and their lengths."""
        flat, places = iter(source.entries(self.entries, shards, rows, None)), []
        for array, attribute in zip(self._values_arrays, self.attributes, strict=True):
            starts, stops = next(flat).view(OFFSET), next(flat).view(OFFSET)
            places.append((starts, lengths := stops - starts))
            # Offsets are stored data too, and become addresses.
            signs = source.array_sizes(array, shards) // attribute.dtype.itemsize - stops
            signs |= starts | stops | lengths
            if np.bitwise_or.reduce(signs) < 0:
                bad = int(signs.argmin())
                cause = f"row {rows[bad]} of attribute {attribute.name!r} has an impossible place"
                raise damaged(self.shards.where(int(shards[bad])), cause)
        return places


class TotalsPlan(SequencePlan):
    """Gives the length of all the sequences in each row's shard together, as they were saved."""

    def gather(
        self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray, out: Buffers = None
    ) -> list[Column]:
        arrays = zip(self._values_arrays, self.attributes, strict=True)
        return [source.array_sizes(array, shards) // one.dtype.itemsize for array, one in arrays]


class SlicePlan(SequencePlan):
    """Gives one stretch of each row, the same of all attributes, with the whole row's shape."""

    _reads_values = True
    _skips: np.ndarray
    _ends: np.ndarray
    _template: Plan | None = None

    def cut(self, skips: np.ndarray, ends: np.ndarray) -> Self:
        """A plan that reads each row's values from `skips` up to `ends`, or to the row's end if that comes first."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _skips=skips, _ends=ends, _template=self.template)
        return other

    @property
    def template(self) -> Plan:
        return self._template or self

    def for_read(self, other: Self) -> Self:
        return self.cut(other._skips, other._ends)

    def of_rows(self, places: np.ndarray) -> Self:
        return self.cut(self._skips[places], self._ends[places])

    def overwritten(self, column: Any, attribute: DataAttribute, places: np.ndarray, rows: Any) -> Any:
        skips, ends = self._within(rows.shapes[:, 0], places)
        width = attribute.dtype.itemsize
        stretches = rows._replace(starts=rows.starts + skips * width, stops=rows.starts + ends * width)
        return Plan.overwritten(self, column, attribute, places, stretches)

    def gather(
        self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray, out: Buffers = None
    ) -> list[Column]:
        spans, forms = [], []
        for array, attribute, (starts, lengths) in zip(
            self._values_arrays, self.attributes, self._places(source, shards, rows), strict=True
        ):
            (skips, ends), width = self._within(lengths), attribute.dtype.itemsize
            spans.append(span := Spans(array, (starts + skips) * width, (starts + ends) * width))
            stops = (sizes := span.stops - span.starts).cumsum()
            forms.append((stops - sizes, stops, lengths[:, None]))
        return [Ragged(data, *form) for data, form in zip(source.spans(spans, shards), forms, strict=True)]

    def _within(self, lengths: np.ndarray, places: Any = ...) -> tuple[np.ndarray, np.ndarray]:
        return np.minimum(self._skips[places], lengths), np.minimum(self._ends[places], lengths)
