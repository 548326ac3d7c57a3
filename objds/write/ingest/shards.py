"""Writes one task's rows as shards of even size, and joins the small shards that short tasks leave."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from objds.format.arrays import Column, Ragged, columns_of, fixed_row_bytes
from objds.format.columns import ragged_slice
from objds.format.digest import checked_bytes
from objds.format.entries import Shard
from objds.format.shard_reader import decode_shard
from objds.schema import Schema
from objds.store import Store
from objds.write.batch import CheckedBatch
from objds.write.packer import FilledShard, Packer
from objds.write.uploader import Uploader

_UPLOADS_AT_ONCE = 2
_SHARDS_PER_JOIN = 4


@dataclass(frozen=True)
class Destination:
    store: Store
    schema: Schema
    compressor: dict[str, Any]
    max_object_size: int
    attempt: str

    def is_small(self, size: int) -> bool:
        return 3 * size < self.max_object_size


class ShardWriter:
    """Writes shards of even size, by holding the last full one back to share its rows with a small remainder."""

    def __init__(self, to: Destination) -> None:
        self._to = to
        self._packer = Packer(to.schema, to.max_object_size)
        self._uploader = Uploader(to.store, to.compressor, workers=_UPLOADS_AT_ONCE, attempt=to.attempt)
        self._held: FilledShard | None = None

    def add(self, batch: CheckedBatch) -> None:
        for full in self._packer.add(batch):
            self._submit([self._held] if self._held else [])
            self._held = full

    def finish(self) -> list[Shard]:
        last = [*([self._held] if self._held else []), *self._packer.flush()]
        self._held = None
        if len(last) == 2 and self._to.is_small(_size(last[1])):
            full, rest = (_unpack(packed, self._to.schema) for packed in last)
            half = (_size(last[0]) + _size(last[1])) // 2
            cut = max(1, int(_row_ends(full, self._to.schema).searchsorted(half, "right")))
            last = self._pack([_slice(full, 0, cut)]) + self._pack([_slice(full, cut, full.rows), rest])
        self._submit(last)
        return self._uploader.finish()

    def _pack(self, batches: Iterable[CheckedBatch]) -> list[FilledShard]:
        return [*(full for batch in batches for full in self._packer.add(batch)), *self._packer.flush()]

    def _submit(self, shards: Iterable[FilledShard]) -> None:
        for packed in shards:
            self._uploader.submit(self._packer.arrays, packed)


def groups_to_join(shards: Sequence[Shard], to: Destination) -> list[list[Shard]]:
    """All shards in order, grouped for rewriting. A group of one stays as it is."""
    groups: list[list[Shard]] = []
    size = 0
    for shard in shards:
        if groups and to.is_small(size):
            joins = shard.values_size < 2 * to.max_object_size  # Else it is one huge row.
        else:
            joins = bool(groups) and all(to.is_small(one.values_size) for one in (groups[-1][-1], shard))
            joins = joins and size < _SHARDS_PER_JOIN * to.max_object_size
        if not joins:
            groups.append([])
            size = 0
        groups[-1].append(shard)
        size += shard.values_size
    return groups


def join(shards: Sequence[Shard], to: Destination) -> list[Shard]:
    writer = ShardWriter(to)
    for shard in shards:
        writer.add(read_shard(shard, to))
    return writer.finish()


def first_rows(shards: Sequence[Shard], rows: int, to: Destination) -> list[Shard]:
    """Shards that hold only the first `rows` rows of `shards`."""
    kept = []
    for shard in shards:
        if shard.rows <= rows:
            kept.append(shard)
        elif rows > 0:
            writer = ShardWriter(to)
            writer.add(_slice(read_shard(shard, to), 0, rows))
            kept += writer.finish()
        rows -= shard.rows
    return kept


def read_shard(shard: Shard, to: Destination) -> CheckedBatch:
    stored = checked_bytes(to.store, shard.key, shard.size, shard.digest)
    return CheckedBatch(shard.rows, decode_shard(stored, shard, to.schema, to.store.url(shard.key)))


def _unpack(packed: FilledShard, schema: Schema) -> CheckedBatch:
    return CheckedBatch(packed.rows, columns_of(packed.data, packed.rows, schema))


def _slice(batch: CheckedBatch, start: int, stop: int) -> CheckedBatch:
    def part(column: Column) -> Column:
        return ragged_slice(column, slice(start, stop)) if isinstance(column, Ragged) else column[start:stop]

    return CheckedBatch(stop - start, {name: part(column) for name, column in batch.columns.items()})


def _row_ends(batch: CheckedBatch, schema: Schema) -> np.ndarray:
    ends = np.arange(1, batch.rows + 1) * fixed_row_bytes(schema)
    return sum((column.stops for column in batch.columns.values() if isinstance(column, Ragged)), ends)


def _size(packed: FilledShard) -> int:
    return sum(map(len, packed.data))
