"""Breaks: the rows that don't follow the row before them in time. No window spans one."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from objds.format.digest import damaged
from objds.format.entries import BREAKS
from objds.format.logs import MAX_TABLE_BYTES, NUMBER, Fetch, Tables, bounded, lie_within
from objds.format.numbering import DeletedRows
from objds.store import Store

_RANGE_BYTES = 2 * NUMBER.itemsize
_RANGES_PER_TABLE = MAX_TABLE_BYTES // _RANGE_BYTES


class Breaks(NamedTuple):
    """Breaks as ascending ranges of rows, which don't touch. Rows in no order are one long range."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, stops: np.ndarray) -> "Breaks":
        """From ranges in any order, which may overlap or be empty."""
        filled = starts < stops
        starts, stops = np.sort(starts[filled]), np.sort(stops[filled])
        if not len(starts):
            return cls(starts, stops)
        apart = starts[1:] > stops[:-1]
        return cls(starts[np.append(True, apart)], stops[np.append(apart, True)])

    @classmethod
    def at(cls, rows: Iterable[int] | np.ndarray) -> "Breaks":
        starts = np.asarray(rows if isinstance(rows, np.ndarray) else list(rows), np.int64)
        return cls.of(starts, starts + 1)

    @classmethod
    def unordered(cls, rows: int) -> "Breaks":
        """The breaks of `rows` unordered rows: none follows another, and nor does a row that is appended to them."""
        return cls.of(np.array([0]), np.array([rows + 1 if rows else 0]))

    @classmethod
    def union(cls, parts: Iterable["Breaks"]) -> "Breaks":
        return cls.of(*map(np.concatenate, zip(cls.at(()), *parts, strict=True)))

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return lie_within(rows, self.starts, self.stops)

    def shifted(self, rows: int) -> "Breaks":
        return Breaks(self.starts + rows, self.stops + rows)

    def within(self, start: int, stop: int) -> "Breaks":
        return Breaks.of(self.starts.clip(start, stop), self.stops.clip(start, stop))

    def left_by(self, mask: DeletedRows) -> "Breaks":
        """These breaks in global rows, once the mask's rows are deleted. The gaps that those leave are not added."""
        return Breaks.of(mask.rows_before(self.starts), mask.rows_before(self.stops))

    def tables(self) -> list[tuple[str, bytes]]:
        """The names and bytes of the side tables that hold them."""
        ranges = np.stack(self, 1).astype(NUMBER)
        firsts = range(0, len(ranges), _RANGES_PER_TABLE)
        return [(BREAKS, ranges[first : first + _RANGES_PER_TABLE].tobytes()) for first in firsts]


def read_breaks(tables: Tables, store: Store, fetch: Fetch) -> Breaks:
    """The breaks in these side tables, in stored rows. A table may name the row after its commit's last."""
    parts = []
    for rows, file in tables:
        if file.name != BREAKS:
            continue
        where = store.url(file.key)
        raw = bounded(file, where, fetch)
        if len(raw) % _RANGE_BYTES:
            raise damaged(where, f"{len(raw):,} bytes are no whole number of ranges")
        edges = np.frombuffer(raw, NUMBER)
        if (np.append(edges, len(rows) + 1) < np.append(0, edges)).any():
            raise damaged(where, f"its ranges overlap, or lie outside the {len(rows):,} rows of its commit")
        parts.append(Breaks(edges[::2], edges[1::2]).shifted(rows.start))
    return Breaks.union(parts)
