"""Streams of batches: sizing them, joining them and cutting them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.format.arrays import Ragged
from objds.format.columns import ragged_slice
from objds.prefetch import Prefetch
from objds.schema import DataAttribute

RawBatch = dict[str, Any]
"""By attribute, an array or a list with one value a row, or `RaggedColumn` rows."""
ReadRows = Callable[[int, int], np.ndarray]
"""Reads a range of rows. Each call must start where the last one stopped."""

BATCH_BYTES = 8 * 2**20
_CHUNKED_BYTES = 128 * 2**20
_UNKNOWN_ROWS = 128
_OBJECT_BYTES = 100
_STOP_SECONDS = 2


@dataclass(frozen=True)
class RaggedColumn:
    """Valid rows of a variable-length attribute, end to end as a shard holds them. No row is a Python object."""

    attribute: DataAttribute
    column: Ragged

    def __len__(self) -> int:
        return len(self.column.starts)

    def __getitem__(self, run: slice) -> "RaggedColumn":
        return RaggedColumn(self.attribute, ragged_slice(self.column, run))

    def __iter__(self) -> Iterator[Any]:
        data, starts, stops, shapes = self.column
        pieces = (data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))
        if shapes is not None and not self.attribute.datatype.is_blob:
            dtype = self.attribute.dtype
            return (
                piece.view(dtype).reshape(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)
            )
        return map(self.attribute.datatype.savable, map(bytes, pieces))


def length(batch: RawBatch) -> int:
    return len(next(iter(batch.values())))


def size_of(values: Any) -> int:
    """Roughly the memory that a batch or a value takes."""
    if isinstance(values, np.ndarray) and not values.dtype.hasobject:
        return values.nbytes
    if isinstance(values, str | bytes):
        return len(values)
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | np.ndarray):
        return sum(map(size_of, values)) + _OBJECT_BYTES * len(values)
    return 8


def even_reads(
    read: Callable[[int, int], RawBatch], rows: int, row_bytes: int, share: float, chunk_rows: int = 1
) -> Iterator[RawBatch]:
    """Rows of one size, in whole chunks where memory allows, so that each chunk is inflated once."""
    step = max(1, int(BATCH_BYTES * share) // max(row_bytes, 1))
    if step >= chunk_rows:
        step -= step % chunk_rows
        for start in range(0, rows, step):
            yield read(start, min(start + step, rows))
        return
    tall = max(1, min(chunk_rows, int(_CHUNKED_BYTES * share) // max(row_bytes, 1)))
    for start in range(0, rows, tall):
        yield from _copied_pieces(read(start, min(start + tall, rows)), step)


def _copied_pieces(batch: RawBatch, step: int) -> Iterator[RawBatch]:
    """Copies, so that nothing holds a large batch while the next is read."""
    for start in range(0, length(batch), step):
        yield {name: values[start : start + step].copy() for name, values in batch.items()}


def careful_reads(read: Callable[[int, int], RawBatch], rows: int, share: float) -> Iterator[RawBatch]:
    """Rows whose sizes show only once they are read: a few at a time, and fewer if they prove large."""
    start, step = 0, 1
    while start < rows:
        batch = read(start, min(start + step, rows))
        start += step
        fitting = int(BATCH_BYTES * share * step) // max(size_of(batch), 1)
        step = max(1, min(4 * step, fitting, _UNKNOWN_ROWS))
        yield batch


class BatchCursor:
    """Hands out a stream's rows in runs of any length."""

    def __init__(self, batches: Iterator[RawBatch]) -> None:
        self._batches = batches
        self._batch: RawBatch = {}
        self._start = self._stop = self.taken = 0

    def ready(self) -> int:
        """How many rows can be had without reading more; 0 at the end."""
        while self._start == self._stop:
            self._batch = {}
            if (batch := next(self._batches, None)) is None:
                return 0
            self._batch, self._start, self._stop = batch, 0, length(batch)
        return self._stop - self._start

    def take(self, rows: int | None) -> Iterator[RawBatch]:
        """The next `rows` rows, or with None all that are left."""
        stop = None if rows is None else self.taken + rows
        while self.taken != stop:
            count = self.ready() if stop is None else min(stop - self.taken, self.ready())
            if not count and stop is None:
                return
            if not count:
                raise _changed()
            start = self._start
            self._start += count
            self.taken += count
            yield {name: values[start : start + count] for name, values in self._batch.items()}

    def require_end(self) -> None:
        if self.ready():
            raise _changed()


def read_ahead(
    items: Generator[Any, None, None], work: Callable[[Any], Any] = lambda item: item, threads: int = 1
) -> Generator[Any, None, None]:
    """`work` of each item, in order. Other threads read the items and do the work, a few ahead."""
    ahead = Prefetch((partial(work, item) for item in items), threads, threads, "import")
    try:
        yield from ahead
    finally:
        ahead.stop(_STOP_SECONDS)
        with suppress(ValueError):  # A thread still waits for the store.
            items.close()


def side_by_side(streams: Sequence[Iterator[RawBatch]]) -> Iterator[RawBatch]:
    """Join streams that hold different attributes of the same rows."""
    cursors = [BatchCursor(stream) for stream in streams]
    while count := min(cursor.ready() for cursor in cursors):
        yield {name: values for cursor in cursors for name, values in next(cursor.take(count)).items()}
    for cursor in cursors:
        cursor.require_end()


def _changed() -> DataError:
    return DataError("The number of rows changed during the import. Import it when nothing is writing it.")
