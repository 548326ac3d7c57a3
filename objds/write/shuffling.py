"""Rows in a uniformly random order, in bounded memory.

Each bufferful is shuffled and written to a temporary file as a run. Every output batch then takes a
binomial share of what is left of each run, and is shuffled itself. That is the same as dealing each row to a
random batch, but every run is read in order.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np

from objds.errors import StoreError
from objds.format.arrays import Column, Ragged, as_bytes
from objds.format.columns import end_to_end, joined, part_of, taken
from objds.write.batch import CheckedBatch

_BUFFER_BYTES = 32 * 2**20
_INDEX_BYTES = 24  # What ordering a row takes, besides its values.


class Shuffler:
    def __init__(self, seed: int, cleanup: ExitStack) -> None:
        self._random, self._cleanup = np.random.default_rng(seed), cleanup
        self._pending: list[CheckedBatch] = []
        self._pending_bytes = self._spilled_bytes = 0
        self._file: IO[bytes] | None = None
        self._like: dict[str, Column] = {}
        self._rows_left: list[int] = []
        self._offsets: list[np.ndarray] = []
        """For each run, the file offset at which each of its arrays is read next."""

    def __call__(self, batch: CheckedBatch) -> None:
        if batch.rows:
            self._pending.append(batch)
            arrays = (array for column in batch.columns.values() for array in _arrays(column))
            self._pending_bytes += sum(array.nbytes for array in arrays) + _INDEX_BYTES * batch.rows
        if self._pending_bytes >= _BUFFER_BYTES:
            self._spill()

    def batches(self) -> Iterator[CheckedBatch]:
        if self._file is None:
            yield from [self._shuffled(self._pending)] if self._pending else []
            return
        self._spill()
        left = np.array(self._rows_left)
        for batches_left in range(max(1, round(self._spilled_bytes / _BUFFER_BYTES)), 0, -1):
            counts = self._random.binomial(left, 1 / batches_left)
            left -= counts
            if counts.any():
                yield self._shuffled([self._read(run, int(n)) for run, n in enumerate(counts) if n])

    def _shuffled(self, batches: list[CheckedBatch]) -> CheckedBatch:
        """The rows of all batches in random order. It empties `batches`, to free their memory."""
        order = self._random.permutation(sum(batch.rows for batch in batches))
        pieces = {
            name: [part_of(batch.columns[name], 0, batch.rows) for batch in batches]
            for name in batches[0].columns
        }
        batches.clear()
        return CheckedBatch(
            len(order), {name: taken(joined(pieces.pop(name)), order) for name in list(pieces)}
        )

    def _spill(self) -> None:
        if not self._pending:
            return
        run = self._shuffled(self._pending)
        self._like = {name: taken(column, np.arange(0)) for name, column in run.columns.items()}
        offsets = []
        with _scratch():
            self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile(prefix="objds-"))  # noqa: SIM115
            for column in run.columns.values():
                for array in _arrays(column):
                    offsets.append(self._file.tell())
                    self._file.write(as_bytes(array).data)
            self._file.flush()
        self._offsets.append(np.array(offsets))
        self._rows_left.append(run.rows)
        self._spilled_bytes += self._pending_bytes
        self._pending_bytes = 0

    def _read(self, run: int, rows: int) -> CheckedBatch:
        offsets, places = self._offsets[run], iter(range(len(self._offsets[run])))

        def next_array(like: np.ndarray, count: int) -> np.ndarray:
            array, place = np.empty((count, *like.shape[1:]), like.dtype), next(places)
            assert self._file is not None
            self._file.seek(offsets[place])
            array = np.frombuffer(self._file.read(array.nbytes), like.dtype).reshape(array.shape)
            offsets[place] += array.nbytes
            return array

        columns: dict[str, Column] = {}
        for name, like in self._like.items():
            if isinstance(like, Ragged):
                sizes = next_array(like.starts, rows)
                data = next_array(like.data, int(sizes.sum()))
                columns[name] = end_to_end(
                    data, sizes, None if like.shapes is None else next_array(like.shapes, rows)
                )
            else:
                columns[name] = next_array(like, rows)
        return CheckedBatch(rows, columns)


@contextmanager
def _scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Shuffling keeps the rows in {tempfile.gettempdir()} for a while, and failed there: "
            f"{error.strerror}. Set TMPDIR to a folder with room for them."
        ) from None


def _arrays(column: Column) -> list[np.ndarray]:
    if not isinstance(column, Ragged):
        return [column]
    values = column.data[column.starts[0] : column.stops[-1]]
    return [column.stops - column.starts, values, *([] if column.shapes is None else [column.shapes])]
