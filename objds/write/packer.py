"""Fills shards to their size, whatever the sizes of the batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from objds.format.arrays import OFFSET, Ragged, StoredArray, as_bytes, fixed_row_bytes, stored_arrays
from objds.schema import Schema
from objds.write.batch import CheckedBatch

_FIRST_BYTES = 2**27  # A shard may be allowed far more memory than its rows ever need.


class FilledShard(NamedTuple):
    rows: int
    data: list[np.ndarray]
    """Each stored array, as flat uint8."""


class Packer:
    """Copies rows into the shard being filled, and hands over each shard that is full."""

    def __init__(self, schema: Schema, max_object_size: int) -> None:
        self.arrays = stored_arrays(schema)
        self._max_bytes = max_object_size
        self._row_bytes = fixed_row_bytes(schema)
        self._max_rows = max(1, max_object_size // max(1, self._row_bytes))
        self._capacity = min(self._max_rows, max(1, _FIRST_BYTES // max(1, self._row_bytes)))
        self._clear()

    def add(self, batch: CheckedBatch) -> Iterator[FilledShard]:
        ends = np.arange(batch.rows + 1) * self._row_bytes
        for column in batch.columns.values():
            if isinstance(column, Ragged) and batch.rows:
                ends[1:] += column.stops - column.starts[0]
        start = 0
        while start < batch.rows:
            stop = int(ends.searchsorted(ends[start] + self._max_bytes - self._bytes, "right")) - 1
            if not self._rows:
                stop = max(stop, start + 1)  # A row that fits no shard gets one to itself.
            if stop > start:
                self._copy(batch, start, stop)
                self._bytes += int(ends[stop] - ends[start])
                start = stop
            if start < batch.rows or self._bytes + self._row_bytes > self._max_bytes:
                yield from self.flush()

    def flush(self) -> Iterator[FilledShard]:
        """The shard being filled, if it has rows."""
        if self._rows:
            data = [
                np.frombuffer(self._values[array.attribute.name], np.uint8)
                if array.role == "values"
                else as_bytes(self._entries[array])[: array.size_for(self._rows)]
                for array in self.arrays
            ]
            rows = self._rows
            self._clear()
            yield FilledShard(rows, data)

    def _clear(self) -> None:
        self._rows = self._bytes = 0
        self._entries: dict[StoredArray, np.ndarray] = {}
        self._values = {array.attribute.name: bytearray() for array in self.arrays if array.role == "values"}

    def _allocate(self, array: StoredArray) -> np.ndarray:
        if array.role == "offsets":
            return np.zeros(self._capacity + 1, OFFSET)
        dtype = array.attribute.dtype if array.role == "rows" else OFFSET
        return np.empty((self._capacity, *array.entry_shape), dtype)

    def _reserve(self, rows: int) -> None:
        """The capacity stays for later shards, so that only the first is ever moved."""
        if rows > self._capacity:
            self._capacity = min(self._max_rows, max(rows, 2 * self._capacity))
        elif self._entries:
            return
        grown = {array: self._allocate(array) for array in self.arrays if array.role != "values"}
        for array, entries in self._entries.items():
            used = self._rows + (array.role == "offsets")
            grown[array][:used] = entries[:used]
        self._entries = grown

    def _copy(self, batch: CheckedBatch, start: int, stop: int) -> None:
        first, last = self._rows, self._rows + stop - start
        self._reserve(last)
        for array, entries in self._entries.items():
            column = batch.columns[array.attribute.name]
            if not isinstance(column, Ragged):
                entries[first:last] = column[start:stop]
            elif array.role == "offsets":
                begin = column.starts[start]
                counts = (column.stops[start:stop] - begin) // array.attribute.dtype.itemsize
                entries[first + 1 : last + 1] = entries[first] + counts
                self._values[array.attribute.name] += column.data[begin : column.stops[stop - 1]].data
            elif column.shapes is not None:
                entries[first:last] = column.shapes[start:stop]
        self._rows = last
