"""Writes attributes' values as column files, each of which holds one attribute."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from objds.datatypes.sizes import is_sequence, length_of
from objds.errors import DataError
from objds.format.arrays import Column, Ragged, as_bytes, fixed_row_bytes
from objds.format.columns import joined, part_of, rows_in, taken
from objds.format.edits import ColumnFile
from objds.format.entries import Shard
from objds.format.numbering import DeletedRows
from objds.schema import DataAttribute, Schema
from objds.write.batch import CheckedBatch, convert_batch
from objds.write.ingest.shards import Destination
from objds.write.packer import FilledShard, Packer
from objds.write.uploader import Uploader

PIECE_BYTES = 16 * 2**20
_VARYING_ROWS_AT_ONCE = 1024
# A narrow column's file spans shards until it reaches this fraction of a shard's size. A loader pins the file with each
# of those shards.
_LEAST_SHARE_OF_SHARD = 1 / 32


class Given(NamedTuple):
    attribute: DataAttribute
    columns: Iterator[Column]
    steady: bool = False
    """Whether each column has its own memory. An iterator of batches may reuse one buffer instead."""


class ColumnWriter:
    def __init__(self, to: Destination, bar: Any = None) -> None:
        (self._attribute,) = to.schema
        self._packer, self._max_size = Packer(to.schema, to.max_object_size), to.max_object_size
        self._uploader = Uploader(to.store, to.compressor, bar=bar, attempt=to.attempt)
        self._firsts: list[int] = []
        self._next = 0

    def go_to(self, row: int) -> None:
        """Start a new file, at this stored row."""
        self._submit(self._packer.flush())
        self._next = row

    def add(self, column: Column) -> None:
        self._submit(self._packer.add(CheckedBatch(rows_in(column), {self._attribute.name: column})))

    def add_files(self, array: np.ndarray) -> None:
        """Upload an array's rows as files of their own, without a copy. It must not change before `finish`."""
        most = max(1, self._max_size * len(array) // array.nbytes)
        parts = np.array_split(array, -(-len(array) // most))
        self._submit(FilledShard(len(part), [as_bytes(part)]) for part in parts)

    def finish(self) -> list[ColumnFile]:
        self._submit(self._packer.flush())
        placed = zip(self._uploader.finish(), self._firsts, strict=True)
        return [ColumnFile(shard, first, self._attribute) for shard, first in placed]

    def _submit(self, full: Iterable[FilledShard]) -> None:
        for packed in full:
            self._firsts.append(self._next)
            self._next += packed.rows
            self._uploader.submit(self._packer.arrays, packed)


class _AlignedWriter:
    """Takes the values of all stored rows. Files end where shards do, so that no node downloads another's part."""

    def __init__(self, given: Given, shards: Sequence[Shard], to: Destination, bar: Any) -> None:
        self.columns, self._steady = given.columns, given.steady
        self.writer = ColumnWriter(replace(to, schema=(given.attribute,)), bar)
        self._ends, self._least = accumulate(shard.rows for shard in shards), least_size(shards)
        self._row_bytes = fixed_row_bytes((given.attribute,))
        self.row = self._end = self._size = 0

    def add(self, column: Column) -> None:
        first, stop = self.row, self.row + rows_in(column)
        while self.row < stop:
            self._end = self._end if self.row < self._end else next(self._ends)
            part = part_of(column, self.row - first, min(self._end, stop) - first)
            is_own_file = self._steady and not self._size and self._end <= stop
            if is_own_file and isinstance(part, np.ndarray) and part.nbytes >= max(1, self._least):
                self.writer.add_files(part)
            else:
                self.writer.add(part)
            self._size += self._row_bytes * rows_in(part) + (
                len(part.data) if isinstance(part, Ragged) else 0
            )
            self.row += rows_in(part)
            if self.row == self._end and self._size >= self._least:
                self.writer.go_to(self.row)
                self._size = 0


def write_columns(
    given: Sequence[Given], shards: Sequence[Shard], to: Destination, bar: Any
) -> list[list[ColumnFile]]:
    """Write each attribute's column files. All advance together, since their values may come from one iterator."""
    writers = [_AlignedWriter(one, shards, to, bar) for one in given]
    unfinished = list(writers)
    while unfinished:
        last = min(unfinished, key=attrgetter("row"))
        if (column := next(last.columns, None)) is None:
            unfinished.remove(last)
        else:
            last.add(column)
    return [one.writer.finish() for one in writers]


def least_size(shards: Sequence[Shard]) -> int:
    return int(max((shard.values_size for shard in shards), default=0) * _LEAST_SHARE_OF_SHARD)


def checked_column(values: Any, attribute: DataAttribute, unsafe: bool) -> Column:
    """The values as a checked column. They may also come in a dict, under the attribute's name."""
    named = isinstance(values, Mapping) and values.keys() == {attribute.name}
    return convert_batch(values if named else {attribute.name: values}, (attribute,), unsafe).columns[
        attribute.name
    ]


def parts_of(values: Any, schema: Schema) -> list[Any]:
    """Each attribute's values, from a dict of them. It may hold others too, as a tokenizer's result does."""
    names = [one.name for one in schema]
    if not isinstance(values, Mapping):
        raise DataError(f"The values of {names} come in a dict by name, not in one {type(values).__name__}.")
    if missing := [name for name in names if name not in values]:
        raise DataError(f"There are no values for {missing[0]!r}, only for {list(values)!r:.200}.")
    return [values[name] for name in names]


def side_by_side(batches: Iterable[Sequence[Any]], count: int) -> list[Iterator[Any]]:
    """Splits an iterator of tuples into `count` iterators. Unlike `tee`, it keeps nothing that has been taken."""
    source, queues = iter(batches), [deque[Any]() for _ in range(count)]

    def taken_from(own: deque[Any]) -> Iterator[Any]:
        while True:
            if not own:
                if (batch := next(source, None)) is None:
                    return
                for queue, part in zip(queues, batch, strict=True):
                    queue.append(part)
            yield own.popleft()

    return list(map(taken_from, queues))


def given_values(values: Any, schema: Schema, is_named: bool, mask: DeletedRows, unsafe: bool) -> list[Given]:
    """The user's values for each attribute. `is_named` says that they are a dict by name, or batches of such dicts."""
    if not is_named:
        parts = [values]
    elif isinstance(values, Iterator | list | tuple):
        parts = side_by_side((parts_of(batch, schema) for batch in values), len(schema))
    else:
        parts = parts_of(values, schema)
    return [
        Given(one, _given_columns(part, one, mask, unsafe), is_stored_form(part, one))
        for one, part in zip(schema, parts, strict=True)
    ]


def _given_columns(
    values: Any, attribute: DataAttribute, mask: DeletedRows, unsafe: bool
) -> Iterator[Column]:
    """Columns that cover all stored rows, from a user's array, list or batches."""
    row, name = 0, attribute.name
    for batch in _batches(values, attribute, mask.rows, not mask.count):
        try:
            column = checked_column(batch, attribute, unsafe)
        except DataError as error:
            raise DataError(f"In the batch from row {row:,} on: {error}" if row else str(error)) from None
        if row + rows_in(column) > mask.rows:
            raise DataError(
                f"Attribute {name!r} was given more values than the {mask.rows:,} rows that there are."
            )
        if rows_in(column):
            yield from chain.from_iterable(with_blanks([column], (attribute,), row, mask))
        row += rows_in(column)
    if row < mask.rows:
        raise DataError(f"Attribute {name!r} was given {row:,} values, and there are {mask.rows:,} rows.")
    if not row:
        yield from chain.from_iterable(only_blanks((attribute,), mask))


def with_blanks(
    columns: list[Column], schema: Schema, first: int, mask: DeletedRows
) -> Iterator[list[Column]]:
    """The values of the global rows from `first` on, with blanks for the deleted rows before and among them."""
    if not mask.count:
        yield columns
        return
    count = rows_in(columns[0])
    stored = mask.stored(np.arange(first, first + count))
    start = int(mask.stored(np.array([first - 1]))[0]) + 1 if first else 0
    stop = mask.rows + mask.count if first + count == mask.rows else int(stored[-1]) + 1
    padded = [joined([column, _blanks(one, 1)]) for column, one in zip(columns, schema, strict=True)]
    step = min(map(_rows_at_once, schema))
    for at in range(start, stop, step):
        order = np.full(min(step, stop - at), count)
        low, high = stored.searchsorted([at, at + len(order)])
        order[stored[low:high] - at] = np.arange(low, high)
        yield [taken(column, order) for column in padded]


def only_blanks(schema: Schema, mask: DeletedRows) -> Iterator[list[Column]]:
    """Blank values for every stored row of a version whose rows are all deleted."""
    return with_blanks([_blanks(one, 0) for one in schema], schema, 0, mask)


def _blanks(attribute: DataAttribute, rows: int) -> Column:
    shape = [size or 0 for size in attribute.shape]
    if not attribute.varies:
        return np.zeros((rows, *shape), attribute.dtype)
    shape = [0] * attribute.datatype.shape_width if attribute.datatype.is_blob else shape
    shapes = np.tile(np.array(shape, np.int64), (rows, 1)) if shape else None
    return Ragged(np.empty(0, np.uint8), np.zeros(rows, np.int64), np.zeros(rows, np.int64), shapes)


def _rows_at_once(attribute: DataAttribute) -> int:
    return _VARYING_ROWS_AT_ONCE if attribute.varies else max(1, PIECE_BYTES // fixed_row_bytes((attribute,)))


def is_stored_form(values: Any, attribute: DataAttribute) -> bool:
    """Whether the values are an array that can be stored without conversion."""
    return (
        type(values) in (np.ndarray, np.memmap)
        and not attribute.varies
        and values.dtype == attribute.dtype
        and values.dtype.kind in "iufc"
        and values.flags.c_contiguous
    )


def _batches(values: Any, attribute: DataAttribute, rows: int, may_be_whole: bool) -> Iterable[Any]:
    if not is_sequence(values) or isinstance(values, set | frozenset):
        raise DataError(
            f"The values of {attribute.name!r} are an array, a list, an iterator of batches or a function, not one "
            f"{type(values).__name__}."
        )
    if not (isinstance(values, Sequence) or hasattr(values, "shape") or hasattr(values, "__array__")):
        return (_require_batch(one, attribute) for one in values)
    if length_of(values) != rows:
        # A list is a JSON value too, so a JSON column with too few rows must not be taken for batches.
        is_batches = (
            not attribute.datatype.takes_lists and isinstance(values, list) and all(map(is_sequence, values))
        )
        if is_batches and sum(map(length_of, values)) == rows:
            batches: Iterable[Any] = values
            return batches
        raise DataError(
            f"Attribute {attribute.name!r} was given {length_of(values):,} values, and there are {rows:,} rows."
        )
    if may_be_whole and is_stored_form(values, attribute):
        return [values]
    step = _rows_at_once(attribute)  # An array may lie on disk, and be larger than memory.
    return [values] if rows <= step else (values[start : start + step] for start in range(0, rows, step))


def _require_batch(batch: Any, attribute: DataAttribute) -> Any:
    if not (is_sequence(batch) or isinstance(batch, Mapping)):
        raise DataError(
            f"An iterator gives batches of values, and that of {attribute.name!r} gave one "
            f"{type(batch).__name__}. For single values, pass a list."
        )
    return batch
