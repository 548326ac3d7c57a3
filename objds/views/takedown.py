"""The rows of an earlier version that have been deleted since, and the way between its row numbers and today's."""

from dataclasses import replace

import numpy as np

from objds.errors import ConfigError, IntegrityError, NotFoundError
from objds.fetching.storage import RowStorage
from objds.format.commit import REPLACE
from objds.format.numbering import DELETED, DeletedRows
from objds.format.snapshot import Snapshot
from objds.sampling.arrays import numbers_in
from objds.sampling.units import RowRuns
from objds.views.intervals import Ranges

_MOST_GONE = 2**27


class Takedown:
    """Maps *old* rows, the global rows of an earlier version, to today's. Those left must have kept their order."""

    def __init__(self, storage: RowStorage, old: Snapshot, is_compacted: bool) -> None:
        self.is_compacted, self.old_count = is_compacted, old.rows
        self.old = storage.with_snapshot(old if is_compacted else _renumbered(storage.snapshot, old))
        """A storage that numbers rows as that version did. Its values are today's, unless compacted since."""
        ids = _runs_of_ids(self.old, old.rows).intersect(
            Ranges.outside(*_runs_of_ids(storage, storage.snapshot.rows))
        )[0]
        if (count := int((ids.stops - ids.starts).sum())) > _MOST_GONE:
            raise ConfigError(
                f"{count:,} rows have been deleted since the state was saved, and an epoch goes on after at most "
                f"{_MOST_GONE:,}. Leave the loader's state out, and begin another epoch."
            )
        self.gone = np.sort(self.old.rows_of(numbers_in(ids.starts, ids.stops - ids.starts)))
        self.runs = Ranges.of_rows(self.gone)
        self._mask = DeletedRows(*self.runs, old.rows)
        self.left = self._mask.rows
        """How many of today's rows that version had. They are the first."""

    @classmethod
    def since(cls, storage: RowStorage, version: int, content: str) -> "Takedown | None":
        """The takedown since `version`. None if its content digest differs, or if more than deletes lie in between."""
        later = storage.snapshot.log[version:] if 0 < version < storage.snapshot.version else []
        changes = [one.get("changes", {}) for one in later]
        if (
            not later
            or any(one["op"] == REPLACE for one in later)
            or any(one.get("shuffled") for one in changes)
        ):
            return None
        try:
            old = storage.snapshot_at(version)
            is_compacted = any("shards_replaced" in one for one in changes)
            return cls(storage, old, is_compacted) if old.content.startswith(content) else None
        except (IntegrityError, NotFoundError):  # Its masks are gone.
            return None

    def old_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._mask.stored(rows)

    def old_ranges(self, ranges: Ranges) -> Ranges:
        """Today's ranges in old rows, each from its first row to its last, with the deleted ones in between."""
        starts, stops = ranges.starts[ranges.starts < self.left], np.minimum(ranges.stops, self.left)
        return Ranges(self.old_rows(starts), self.old_rows(stops[: len(starts)] - 1) + 1)

    def rows_before(self, old_rows: np.ndarray) -> np.ndarray:
        """Today's number of each old row, or of the next that is left."""
        return self._mask.rows_before(old_rows)

    def is_gone(self, old_rows: np.ndarray) -> np.ndarray:
        return self._mask.holds(old_rows)

    def runs_now(self, runs: RowRuns) -> RowRuns:
        starts, stops = (
            self.rows_before(runs.starts),
            self.rows_before(np.minimum(runs.stops, self.old_count)),
        )
        return RowRuns(*(one[starts < stops] for one in (starts, stops, runs.owners)))


def _runs_of_ids(storage: RowStorage, rows: int) -> Ranges:
    """The ranges of row ids of the first `rows` rows, in ascending order."""
    starts = np.union1d(storage.gaps, [0]).astype(np.int64)
    starts = starts[starts < rows]
    firsts = storage.ids_of(starts)
    order = firsts.argsort()
    return Ranges(firsts[order], (firsts + np.diff(starts, append=rows))[order])


def _renumbered(now: Snapshot, old: Snapshot) -> Snapshot:
    contents = now.contents.with_masks(
        [one for one in old.tables if one[1].name == DELETED], old.contents.deleted
    )
    return replace(now, contents=contents, content=old.content, earlier_rows=old.earlier_rows)
