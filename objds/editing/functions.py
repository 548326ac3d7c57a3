"""Computes a column with a user's function, on the engines of `ingest`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from objds.editing.columns import PIECE_BYTES, checked_column, least_size, only_blanks, with_blanks
from objds.editing.session import Session
from objds.errors import DataError
from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format import keys
from objds.format.arrays import Column, fixed_row_bytes
from objds.format.columns import part_of, rows_in
from objds.format.edits import ColumnFile
from objds.loading.stages.decode import ragged_values
from objds.schema import DataAttribute
from objds.views.view import View
from objds.write.batch import Batch
from objds.write.ingest.records import attempt_for
from objds.write.ingest.results import RefusedRows
from objds.write.ingest.run import Workers, convert

_BATCH_ROWS = 1024
_FEWEST_INPUTS = 256


@dataclass(frozen=True)
class Computation:
    """Takes a range of global rows, and gives the column for their stored rows."""

    fn: Callable[[Any], Any]
    source: RowStorage
    attribute: DataAttribute
    batched: bool
    batch_size: int
    unsafe: bool

    def __call__(self, rows: range) -> Iterator[Batch]:
        columns = self._columns(rows) if rows else only_blanks(self.attribute, self.source.mask)
        return (Batch(rows_in(column), {self.attribute.name: column}) for column in columns)

    def _columns(self, wanted: range) -> Iterator[Column]:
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
                    self._checked(values, some), self.attribute, int(some[0]), self.source.mask
                )

    def _checked(self, values: Any, rows: np.ndarray) -> Column:
        try:
            column = checked_column(values, self.attribute, self.unsafe)
        except DataError as error:
            raise RefusedRows(f"In the batch from row {rows[0]:,} on: {error}") from None
        if rows_in(column) != len(rows):
            raise RefusedRows(
                f"The function for {self.attribute.name!r} was given {len(rows):,} rows, and returned "
                f"{rows_in(column):,} values. For a function of one row, pass batched=False."
            )
        return column


def rows_of(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def default_batch_size(source: RowStorage) -> int:
    return int(np.clip(PIECE_BYTES // source.shards.row_bytes.max(initial=1), 1, _BATCH_ROWS))


def ranges_of(rows: int, step: int) -> list[range]:
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def compute_column(
    session: Session, job: Computation, workers: Workers, number: int
) -> tuple[list[ColumnFile], str]:
    """Its files, and the attempt that uploaded them. `number` tells the functions of one edit apart."""
    snapshot, attribute, attempt = job.source.snapshot, job.attribute, keys.new_id()
    shards = snapshot.shards
    if session.write_id:
        # Work is taken up again only if it was done on the same rows and values.
        values = snapshot.values_digest((one.name for one in snapshot.schema), snapshot.rows)
        what = [session.write_id, number, values, repr(attribute), job.batched, job.batch_size, job.unsafe]
        attempt = attempt_for(json.dumps(what), session.history)
    # Files about as long as the shards, so that a loader needs few of them at once.
    size = max((shard.values_size for shard in shards), default=1)
    if not attribute.varies:
        size = max(
            least_size(shards), fixed_row_bytes((attribute,)) * max((one.rows for one in shards), default=1)
        )
    to = session.destination(schema=(attribute,), attempt=attempt)
    to = replace(to, max_object_size=min(size, to.max_object_size))
    # Several batches are fetched at once, as long as that leaves enough tasks to share out.
    step = job.batch_size * int(np.clip(snapshot.rows // job.batch_size // _FEWEST_INPUTS, 1, 64))
    inputs = ranges_of(snapshot.rows, step) or [range(0)]
    written = convert(job, inputs, to, workers, f"Computing {attribute.name}", session.write_id)
    firsts = accumulate((shard.rows for shard in written), initial=0)
    return [
        ColumnFile(shard, first, attribute) for shard, first in zip(written, firsts, strict=False)
    ], attempt
