"""Where rows go when they are rewritten, and the side tables that follow them there."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from objds.fetching.storage import RowStorage
from objds.format.breaks import Breaks
from objds.format.imported import read_imported
from objds.format.logs import Logs, anchor_names, encode_tables
from objds.format.numbering import IDS, encode_ids
from objds.views.intervals import Ranges
from objds.views.logs import all_logs, anchors_in, recorded_breaks
from objds.views.view import View

_AT_ONCE = 2**20


class Moves(NamedTuple):
    """A reordering, as ranges of global rows in their new order. Rows appended after those stay in place."""

    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def none(cls, rows: int) -> "Moves":
        return cls(np.zeros(1, np.int64), np.array([rows]))

    def rows(self) -> Iterator[np.ndarray]:
        """All rows in their new order, a bounded number at a time."""
        ends = self.counts.cumsum()
        shifts, total = self.starts - (ends - self.counts), int(self.counts.sum())
        for first in range(0, total, _AT_ONCE):
            places = np.arange(first, min(first + _AT_ONCE, total))
            yield places + shifts[ends.searchsorted(places, "right")]

    def moved(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows) or not len(self.starts):
            return rows
        order, ends = self.starts.argsort(), self.counts.cumsum()
        own = order[self.starts.searchsorted(rows, "right", order) - 1]
        return np.where(rows < ends[-1], rows - self.starts[own] + (ends - self.counts)[own], rows)

    def breaks_after(self, breaks: Breaks) -> Breaks:
        """The breaks after the move.

        Rows shuffled one by one count as unordered, even where old neighbours meet again.
        """
        total = int(self.counts.sum())
        if len(self.starts) == total > 1:
            return Breaks.union([Breaks.unordered(total), breaks])
        starts, stops = Ranges(*breaks).cut_at(np.append(np.sort(self.starts), total))
        moved = self.moved(starts)
        return Breaks.of(moved, moved + stops - starts)


def shuffled_logs(source: RowStorage, seed: int) -> Moves:
    """The moves that shuffle whole logs. A range of rows between logs moves like a log."""
    logs = all_logs(source)
    edges = np.unique(np.concatenate([[0, source.snapshot.rows], logs.starts, logs.stops]))
    order = np.random.default_rng(seed).permutation(len(edges) - 1)
    return Moves(edges[order], np.diff(edges)[order])


def tables_after(source: RowStorage, moves: Moves) -> Iterator[tuple[str, bytes]]:
    """The names and bytes of all side tables, once a version's rows have moved and its deleted ones are gone."""
    yield from log_tables(source, moves)
    gaps, moved = source.gaps, int(moves.counts.sum())
    parts = (
        Ranges(moves.starts[first:stop], moves.starts[first:stop] + moves.counts[first:stop])
        for first, stop in pairwise(range(0, len(moves.starts) + _AT_ONCE, _AT_ONCE))
    )
    for part in chain(parts, [Ranges.of_rows(range(moved, source.snapshot.rows))]):
        starts, stops = part.cut_at(gaps)
        starts, stops = starts[starts < stops], stops[starts < stops]
        yield from ((IDS, raw) for raw in encode_ids(source.ids_of(starts), stops - starts))


def log_tables(source: RowStorage, moves: Moves) -> Iterator[tuple[str, bytes]]:
    """As `tables_after`, without the table of row ids."""
    logs = all_logs(source)
    starts = moves.moved(logs.starts)
    stops = starts + logs.stops - logs.starts
    order = np.lexsort((stops, starts))
    moved = Logs([logs.names[one] for one in order.tolist()], starts[order], stops[order])
    names = anchor_names(source.snapshot.tables)
    yield from encode_tables(moved, ((name, moves.moved(anchors_in(View(source), name))) for name in names))
    yield from moves.breaks_after(recorded_breaks(source)).tables()
    yield from read_imported(source.snapshot, source.store, source.side_table).tables()
