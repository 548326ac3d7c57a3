"""Writes one attribute's values as column files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from objds.datatypes.sizes import is_sequence
from objds.errors import DataError
from objds.format.arrays import Column, Ragged, as_bytes, fixed_row_bytes
from objds.format.columns import joined, part_of, rows_in, taken
from objds.format.edits import ColumnFile
from objds.format.entries import Shard
from objds.format.numbering import Mask
from objds.schema import DataAttribute
from objds.write.batch import Batch, convert_batch
from objds.write.ingest.shards import Destination
from objds.write.packer import Packed, Packer
from objds.write.uploader import Uploader

PIECE_BYTES = 16 * 2**20
_VARYING_ROWS_AT_ONCE = 1024
# A narrow column's file spans shards until it has this share of a shard's size: a loader pins it with each.
_LEAST_SHARE_OF_SHARD = 1 / 32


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
        self._submit(self._packer.add(Batch(rows_in(column), {self._attribute.name: column})))

    def add_files(self, array: np.ndarray) -> None:
        """Rows that make files of their own, uploaded without a copy. They must not change before `finish`."""
        most = max(1, self._max_size * len(array) // array.nbytes)
        parts = np.array_split(array, -(-len(array) // most))
        self._submit(Packed(len(part), [as_bytes(part)]) for part in parts)

    def finish(self) -> list[ColumnFile]:
        self._submit(self._packer.flush())
        placed = zip(self._uploader.finish(), self._firsts, strict=True)
        return [ColumnFile(shard, first, self._attribute) for shard, first in placed]

    def _submit(self, full: Iterable[Packed]) -> None:
        for packed in full:
            self._firsts.append(self._next)
            self._next += packed.rows
            self._uploader.submit(self._packer.arrays, packed)


def write_column(
    columns: Iterable[Column], shards: Sequence[Shard], to: Destination, bar: Any, steady: bool
) -> list[ColumnFile]:
    """From the values of all stored rows. Files end where shards do, so that no node downloads another's part.

    `steady` says that no column is written over to make the next, as an iterator of batches may do.
    """
    writer, ends, least = (
        ColumnWriter(to, bar),
        accumulate(shard.rows for shard in shards),
        least_size(shards),
    )
    row_bytes, row, end, size = fixed_row_bytes(to.schema), 0, 0, 0
    for column in columns:
        first, stop = row, row + rows_in(column)
        while row < stop:
            end = end if row < end else next(ends)
            part = part_of(column, row - first, min(end, stop) - first)
            is_whole_shard = not size and end <= stop
            if steady and is_whole_shard and isinstance(part, np.ndarray) and part.nbytes >= max(1, least):
                writer.add_files(part)
            else:
                writer.add(part)
            size += row_bytes * rows_in(part) + (len(part.data) if isinstance(part, Ragged) else 0)
            row += rows_in(part)
            if row == end and size >= least:
                writer.go_to(row)
                size = 0
    return writer.finish()


def least_size(shards: Sequence[Shard]) -> int:
    return int(max((shard.values_size for shard in shards), default=0) * _LEAST_SHARE_OF_SHARD)


def checked_column(values: Any, attribute: DataAttribute, unsafe: bool) -> Column:
    """`values` may also come under their name in a dict."""
    named = isinstance(values, Mapping) and values.keys() == {attribute.name}
    return convert_batch(values if named else {attribute.name: values}, (attribute,), unsafe).columns[
        attribute.name
    ]


def given_columns(values: Any, attribute: DataAttribute, mask: Mask, unsafe: bool) -> Iterator[Column]:
    """A user's array, list or batches, for all stored rows."""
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
            yield from with_blanks(column, attribute, row, mask)
        row += rows_in(column)
    if row < mask.rows:
        raise DataError(f"Attribute {name!r} was given {row:,} values, and there are {mask.rows:,} rows.")
    if not row:
        yield from only_blanks(attribute, mask)


def with_blanks(column: Column, attribute: DataAttribute, first: int, mask: Mask) -> Iterator[Column]:
    """The values of the global rows from `first` on, with blanks for the deleted rows before and among them."""
    if not mask.count:
        yield column
        return
    count = rows_in(column)
    stored = mask.stored(np.arange(first, first + count))
    start = int(mask.stored(np.array([first - 1]))[0]) + 1 if first else 0
    stop = mask.rows + mask.count if first + count == mask.rows else int(stored[-1]) + 1
    padded, step = joined([column, _blanks(attribute, 1)]), _rows_at_once(attribute)
    for at in range(start, stop, step):
        order = np.full(min(step, stop - at), count)
        low, high = stored.searchsorted([at, at + len(order)])
        order[stored[low:high] - at] = np.arange(low, high)
        yield taken(padded, order)


def only_blanks(attribute: DataAttribute, mask: Mask) -> Iterator[Column]:
    """For a version whose rows are all deleted."""
    return with_blanks(_blanks(attribute, 0), attribute, 0, mask)


def _blanks(attribute: DataAttribute, rows: int) -> Column:
    shape = [size or 0 for size in attribute.shape]
    if not attribute.varies:
        return np.zeros((rows, *shape), attribute.dtype)
    shape = shape or [0] * attribute.datatype.shape_width
    shapes = np.tile(np.array(shape, np.int64), (rows, 1)) if shape else None
    return Ragged(np.empty(0, np.uint8), np.zeros(rows, np.int64), np.zeros(rows, np.int64), shapes)


def _rows_at_once(attribute: DataAttribute) -> int:
    return _VARYING_ROWS_AT_ONCE if attribute.varies else max(1, PIECE_BYTES // fixed_row_bytes((attribute,)))


def is_stored_form(values: Any, attribute: DataAttribute) -> bool:
    """Whether it is an array that needs no converting."""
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
    if len(values) != rows:
        # A list is a JSON value too, so too few of those would pass for batches.
        is_batches = (
            not attribute.datatype.takes_lists and isinstance(values, list) and all(map(is_sequence, values))
        )
        if is_batches and sum(map(len, values)) == rows:
            batches: Iterable[Any] = values
            return batches
        raise DataError(
            f"Attribute {attribute.name!r} was given {len(values):,} values, and there are {rows:,} rows."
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
