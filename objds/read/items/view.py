"""A choice of a version's rows. It copies none of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from objds.format.arrays import Ragged, as_bytes
from objds.format.digest import digest_of
from objds.read.columns import Plan
from objds.read.items.base import Grouped
from objds.read.items.indices import as_indices, sliced
from objds.read.source import RowSource

_SCAN_BYTES = 32 * 2**20


class View:
    def __init__(self, source: RowSource, rows: range | np.ndarray | None = None) -> None:
        """`rows` are global; a range must have step 1."""
        self.source = source
        self.rows = range(source.shards.rows) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def global_rows(self, key: Any) -> np.ndarray:
        indices = as_indices(key, len(self.rows))
        if isinstance(self.rows, range):
            return indices + self.rows.start if self.rows.start else indices
        return self.rows.take(indices)

    def select(self, key: Any) -> "View":
        if isinstance(key, range) and key.step == 1 and 0 <= key.start <= key.stop <= len(self):
            key = slice(key.start, key.stop)
        if isinstance(key, slice) and isinstance(self.rows, range):
            start, stop, step = sliced(self.rows, key)
            if step == 1:
                return View(self.source, range(start, max(start, stop)))
        return View(self.source, self.global_rows(key).copy())

    def indices_of(self, rows: np.ndarray) -> np.ndarray:
        """Where each global row first occurs here, or -1."""
        own = self.rows
        if isinstance(own, range):
            return np.where((own.start <= rows) & (rows < own.stop), rows - own.start, -1)
        own = self.global_rows(slice(None))
        order = np.append(own.argsort(kind="stable"), -1)
        found = order[own.searchsorted(rows, sorter=order[:-1])]
        return np.where(np.append(own, -1)[found] == rows, found, -1)

    def before(self, row: int) -> "View":
        if isinstance(self.rows, range):
            return self.select(slice(max(0, row - self.rows.start)))
        return View(self.source, self.rows[: np.append(self.rows >= row, True).argmax()])

    def scan(self, plan: Plan) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """(global rows, columns) for all rows, in pieces of bounded size, by ranged reads."""
        source, varying = self.source, [one for one in plan.attributes if one.varies and plan.has_values]
        step = max(1, _SCAN_BYTES // (64 + plan.row_bytes))
        for start in range(0, len(self), step):
            rows, cuts = self.global_rows(slice(start, start + step)), np.empty(0, np.int64)
            if varying:  # Their sizes come first, since earlier rows say nothing of the next ones'.
                places = source.read_ranged(Plan(plan.shards, varying, values=False), rows)
                sizes = plan.row_bytes + sum(
                    one.stops - one.starts for one in places if isinstance(one, Ragged)
                )
                cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _SCAN_BYTES)) + 1
            for some in np.split(rows, cuts):
                yield some, source.read_ranged(plan, some)

    def grouped(self) -> Grouped:
        shard_ends, order = self.source.shards.ends, None
        if isinstance(self.rows, range):
            ends = np.clip(shard_ends - self.rows.start, 0, len(self.rows))
        else:
            order = np.argsort(self.rows, kind="stable")
            ends = self.rows[order].searchsorted(shard_ends)
        shards = np.flatnonzero(np.diff(ends, prepend=0))
        return Grouped(shards, ends[shards], order)

    @cached_property
    def digest(self) -> str:
        """The same for the same rows in the same order, however they were chosen."""
        rows = self.rows
        if isinstance(rows, np.ndarray) and (np.diff(rows) != 1).any():
            return digest_of([as_bytes(rows.astype("<i8", copy=False)).data])
        return digest_of([f"{rows[0] if len(rows) else 0}+{len(rows)}".encode()])
