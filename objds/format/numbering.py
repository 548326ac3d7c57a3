"""A row's three numbers: its place among the stored rows, its global row, which skips deleted ones, and its id."""

import zlib
from functools import cached_property

import numpy as np

from objds.format.digest import damaged
from objds.format.entries import StoredFile
from objds.format.logs import MAX_TABLE_BYTES, NUMBER, Fetch, Logs, Tables, bounded, lie_within
from objds.store import Store

DELETED, IDS = "deleted", "ids"

_PAIR_BYTES = 2 * NUMBER.itemsize
_PAIRS_PER_TABLE = MAX_TABLE_BYTES // _PAIR_BYTES // 2
_FEWEST_LOOKED_UP, _MOST_LOOKED_UP = 64, 2**25
_FAR = 2**62


class DeletedRows:
    """Deleted rows, as ascending ranges of stored rows that don't overlap."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray, stored_rows: int) -> None:
        self.starts, self.stops = starts, stops
        self._before = np.append(0, np.cumsum(stops - starts))
        self.count = int(self._before[-1])
        self.rows = stored_rows - self.count
        self.gaps = starts - self._before[:-1]
        """The global row that follows each range."""

    def stored(self, rows: np.ndarray) -> np.ndarray:
        """The stored row of each global row."""
        if not self.count:
            return rows
        # A search costs more than gathering a small row, so it is done once for all, as long as that is small.
        if rows.size >= _FEWEST_LOOKED_UP and self.rows <= _MOST_LOOKED_UP:
            shifts = self._shifts.take(rows)
        else:
            shifts = self._before.take(self.gaps.searchsorted(rows, "right"))
        stored: np.ndarray = rows + shifts
        return stored

    def rows_before(self, stored: np.ndarray) -> np.ndarray:
        """How many rows are left before each stored row: its global row, unless it is deleted."""
        run = self.stops.searchsorted(stored, "right")
        rows: np.ndarray = np.minimum(stored, np.append(self.starts, _FAR)[run]) - self._before[run]
        return rows

    def holds(self, stored: np.ndarray) -> np.ndarray:
        return lie_within(stored, self.starts, self.stops)

    def left_of(self, stored: np.ndarray) -> np.ndarray:
        """The global rows of those of these stored rows that aren't deleted."""
        return self.rows_before(stored[~self.holds(stored)]) if self.count else stored

    def logs_left(self, logs: Logs) -> Logs:
        """The logs in global rows. A log disappears when its last row is deleted."""
        if not self.count:
            return logs
        starts, stops = self.rows_before(logs.starts), self.rows_before(logs.stops)
        kept = np.flatnonzero((starts < stops) | (logs.starts == logs.stops))
        return Logs([logs.names[one] for one in kept.tolist()], starts[kept], stops[kept])

    @cached_property
    def _shifts(self) -> np.ndarray:
        lengths = np.diff(self.gaps, prepend=0, append=self.rows)
        narrowest = np.min_scalar_type(
            -self.count - 1
        )  # It competes with the rows for the processor's cache.
        return self._before.astype(narrowest).repeat(lengths)


class RowIds:
    """Runs of consecutive ids, in the order of the stored rows."""

    def __init__(self, firsts: np.ndarray, counts: np.ndarray) -> None:
        self._firsts, self._counts = firsts, counts
        self._ends = counts.cumsum()
        self._shifts = firsts - (self._ends - counts)

    def of(self, stored: np.ndarray) -> np.ndarray:
        ids: np.ndarray = stored + self._shifts.take(self._ends.searchsorted(stored, "right"))
        return ids

    def stored(self, ids: np.ndarray) -> np.ndarray:
        """The stored row of each id, or -1 if no stored row has it."""
        order, firsts, stops = self._sorted
        found = lie_within(ids, firsts, stops)
        stored = np.full(len(ids), -1)
        stored[found] = ids[found] - self._shifts[order[stops.searchsorted(ids[found], "right")]]
        return stored

    @property
    def breaks(self) -> np.ndarray:
        """The stored rows that were not written straight after the row before them."""
        breaks: np.ndarray = self._ends[:-1][self._shifts[1:] != self._shifts[:-1]]
        return breaks

    @property
    def are_distinct(self) -> bool:
        _, firsts, stops = self._sorted
        return bool((firsts[1:] >= stops[:-1]).all())

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        order = self._firsts.argsort()
        return order, self._firsts[order], (self._firsts + self._counts)[order]


def encode_mask(starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
    """Side tables of ascending ranges, as differences, which compress far better than row numbers."""
    tables = []
    for first in range(0, len(starts), _PAIRS_PER_TABLE):
        edges = np.stack([one[first : first + _PAIRS_PER_TABLE] for one in (starts, stops)], 1)
        tables.append(_deflated(np.diff(edges.ravel(), prepend=0)))
    return tables


def encode_ids(firsts: np.ndarray, counts: np.ndarray) -> list[bytes]:
    pairs = np.stack([firsts, counts], 1)
    return [_deflated(pairs[at : at + _PAIRS_PER_TABLE]) for at in range(0, len(pairs), _PAIRS_PER_TABLE)]


def read_ranges(tables: Tables, store: Store, fetch: Fetch) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of the masks among these tables, in order."""
    parts = [np.empty((0, 2), np.int64)]
    for rows, file in tables:
        if file.name == DELETED:
            parts.append(_pairs(file, store, fetch).cumsum().reshape(-1, 2))
            if parts[-1].min() < 0 or parts[-1].max() > len(rows):
                raise damaged(
                    store.url(file.key), f"it deletes rows beyond the {len(rows):,} that there were"
                )
    ranges = np.concatenate(parts)
    starts, stops = ranges[ranges[:, 0].argsort(kind="stable")].T.copy()
    return starts, stops


def read_mask(tables: Tables, stored_rows: int, deleted: int, store: Store, fetch: Fetch) -> DeletedRows:
    mask = DeletedRows(*read_ranges(tables, store, fetch), stored_rows)
    if mask.count != deleted or (mask.starts[1:] < mask.stops[:-1]).any():
        raise damaged(store.url(), f"its masks don't hold the {deleted:,} rows that its commits deleted")
    return mask


def read_ids(tables: Tables, stored_rows: int, next_id: int, store: Store, fetch: Fetch) -> RowIds:
    """A version's row ids. The last compaction's tables give those of its rows; rows appended since have the newest."""
    parts, listed = [np.empty((0, 2), np.int64)], 0
    for rows, file in tables:
        if file.name == IDS:
            parts.append(_pairs(file, store, fetch))
            listed = len(rows)
    pairs, later = np.concatenate(parts), stored_rows - listed
    ids = RowIds(*np.concatenate([pairs, np.array([[next_id - later, later]])[: later > 0]]).T)
    too_high = (pairs.sum(1) > next_id - later).any() or (pairs > _FAR // 2).any()
    if too_high or pairs[:, 1].sum(dtype=float) != listed or not ids.are_distinct:
        raise damaged(store.url(), f"its tables don't give {listed:,} rows an id each")
    return ids


def _deflated(numbers: np.ndarray) -> bytes:
    return zlib.compress(numbers.astype(NUMBER).tobytes(), 1)


def _pairs(file: StoredFile, store: Store, fetch: Fetch) -> np.ndarray:
    where, inflater = store.url(file.key), zlib.decompressobj()
    try:
        raw = inflater.decompress(bounded(file, where, fetch), MAX_TABLE_BYTES + 1)
    except zlib.error:
        raise damaged(where, "it is not valid zlib data") from None
    if not inflater.eof or not raw or len(raw) % _PAIR_BYTES:
        raise damaged(where, f"it does not inflate to pairs of numbers within {MAX_TABLE_BYTES:,} bytes")
    pairs = np.frombuffer(raw, NUMBER).reshape(-1, 2)
    if pairs[:, 0].min() < 0 or pairs[:, 1].min() < 1:
        raise damaged(where, "it holds a negative number or an empty run")
    return pairs
