"""Computes columns with a user's function, on the engines of `ingest`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from objds.editing.columns import (
    PIECE_BYTES,
    Given,
    checked_column,
    least_size,
    only_blanks,
    parts_of,
    side_by_side,
    with_blanks,
    write_columns,
)
from objds.editing.session import EditSession
from objds.errors import DataError
from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format import keys
from objds.format.arrays import Column, fixed_row_bytes
from objds.format.columns import part_of, rows_in
from objds.format.edits import ColumnFile
from objds.format.entries import Shard
from objds.loading.stages.decode import ragged_values
from objds.progress import progress_bar
from objds.schema import Schema
from objds.threads import each
from objds.views.view import View
from objds.write.batch import CheckedBatch
from objds.write.ingest.records import attempt_for
from objds.write.ingest.results import RefusedRows
from objds.write.ingest.run import Workers, convert
from objds.write.ingest.shards import Destination, read_shard

_BATCH_ROWS = 1024
_FEWEST_INPUTS = 256
_READS_AT_ONCE = 2


@dataclass(frozen=True)
class Computation:
    """Takes a range of global rows, and gives the columns for their stored rows."""

    fn: Callable[[Any], Any]
    source: RowStorage
    schema: Schema
    is_named: bool
    """Whether `fn` gives a dict by name, rather than the values of the only attribute."""
    batched: bool
    batch_size: int
    unsafe: bool

    def __call__(self, rows: range) -> Iterator[CheckedBatch]:
        names = [one.name for one in self.schema]
        parts = self._columns(rows) if rows else only_blanks(self.schema, self.source.mask)
        return (
            CheckedBatch(rows_in(columns[0]), dict(zip(names, columns, strict=True))) for columns in parts
        )

    def _columns(self, wanted: range) -> Iterator[list[Column]]:
        schema = self.source.snapshot.schema
        for rows, columns in View(self.source, wanted).scan(Plan(self.source.shards, schema)):
            for start in range(0, len(rows), self.batch_size):
                some = rows[start : start + self.batch_size]
                parts = (part_of(column, start, start + len(some)) for column in columns)
                batch = {
                    one.name: ragged_values(part, one, some) if one.varies else part
                    for one, part in zip(schema, parts, strict=True)
                }
                values = self.fn(batch) if self.batched else [self.fn(row) for row in rows_of(batch)]
                yield from with_blanks(
                    self._checked(values, some), self.schema, int(some[0]), self.source.mask
                )

    def _checked(self, values: Any, rows: np.ndarray) -> list[Column]:
        try:
            pairs = zip(self._by_attribute(values), self.schema, strict=True)
            columns = [checked_column(its, one, self.unsafe) for its, one in pairs]
        except DataError as error:
            raise RefusedRows(f"In the batch from row {rows[0]:,} on: {error}") from None
        for column, attribute in zip(columns, self.schema, strict=True):
            if rows_in(column) != len(rows):
                raise RefusedRows(
                    f"The function for {attribute.name!r} was given {len(rows):,} rows, and returned "
                    f"{rows_in(column):,} values. For a function of one row, pass batched=False."
                )
        return columns

    def _by_attribute(self, values: Any) -> list[Any]:
        if not self.is_named:
            return [values]
        if self.batched:
            return parts_of(values, self.schema)
        return list(map(list, zip(*(parts_of(row, self.schema) for row in values), strict=True)))


def rows_of(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def default_batch_size(source: RowStorage) -> int:
    return int(np.clip(PIECE_BYTES // source.shards.row_bytes.max(initial=1), 1, _BATCH_ROWS))


def ranges_of(rows: int, step: int) -> list[range]:
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def compute_columns(
    session: EditSession, job: Computation, workers: Workers, number: int
) -> tuple[list[list[ColumnFile]], str]:
    """Each attribute's column files, and the job's attempt id. `number` tells the functions of one edit apart."""
    snapshot, schema, attempt = job.source.snapshot, job.schema, keys.new_id()
    shards = snapshot.shards
    if session.write_id:
        # Work is taken up again only if it was done on the same rows and values.
        values = snapshot.values_digest((one.name for one in snapshot.schema), snapshot.rows)
        what = [session.write_id, number, values, *map(repr, schema), job.batched, job.batch_size, job.unsafe]
        attempt = attempt_for(json.dumps(what), session.history)
    # Files about as long as the shards, so that a loader needs few of them at once.
    size = max((shard.values_size for shard in shards), default=1)
    if not any(one.varies for one in schema):
        size = max(least_size(shards), fixed_row_bytes(schema) * max((one.rows for one in shards), default=1))
    to = session.destination(schema=schema, attempt=attempt)
    to = replace(to, max_object_size=min(size, to.max_object_size))
    # Several batches are fetched at once, as long as that leaves enough tasks to share out.
    step = job.batch_size * int(np.clip(snapshot.rows // job.batch_size // _FEWEST_INPUTS, 1, 64))
    inputs = ranges_of(snapshot.rows, step) or [range(0)]
    names = ", ".join(one.name for one in schema)
    written = convert(job, inputs, to, workers, f"Computing {names}", session.write_id)
    if len(schema) > 1:
        with progress_bar(f"Adding {names}", None, workers.progress) as bar:
            return write_columns(_read_back(written, to), shards, session.destination(), bar), attempt
    firsts = accumulate((shard.rows for shard in written), initial=0)
    return [
        [ColumnFile(shard, first, *schema) for shard, first in zip(written, firsts, strict=False)]
    ], attempt


def _read_back(written: list[Shard], to: Destination) -> list[Given]:
    """The computed values, read back by attribute.

    The engines write whole rows, and a column file has one attribute.
    """
    batches = each(partial(read_shard, to=to), written, _READS_AT_ONCE)
    parts = side_by_side((parts_of(batch.columns, to.schema) for batch in batches), len(to.schema))
    return list(map(Given, to.schema, parts))
