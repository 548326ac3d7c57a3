"""A version's logs, anchors and breaks, fetched when first asked for, and the part of them that lies in a view."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from objds.errors import UnknownNameError
from objds.fetching.storage import RowStorage
from objds.format.breaks import Breaks
from objds.format.logs import Logs, anchor_names, lie_within, read_anchors, read_logs
from objds.views.intervals import Ranges
from objds.views.view import View

_loaded: "weakref.WeakKeyDictionary[RowStorage, tuple[Logs, Logs]]" = weakref.WeakKeyDictionary()
_breaks: "weakref.WeakKeyDictionary[RowStorage, Breaks]" = weakref.WeakKeyDictionary()
_named: "weakref.WeakKeyDictionary[View, dict[str, RowRange]]" = weakref.WeakKeyDictionary()


class RowRange(NamedTuple):
    start: int
    stop: int


class LogRanges(dict[str, RowRange]):
    def __missing__(self, name: str) -> RowRange:
        raise UnknownNameError(f"None of these {len(self):,} logs is named {name!r:.200}.")


def all_logs(storage: RowStorage) -> Logs:
    """All logs of a version, in global rows."""
    return _logs(storage)[1]


def _logs(storage: RowStorage) -> tuple[Logs, Logs]:
    """The logs in stored rows, and in global rows once deletions are applied."""
    if storage not in _loaded:
        stored = read_logs(storage.snapshot.tables, storage.store, storage.side_table)
        _loaded[storage] = stored, storage.mask.logs_left(stored)
    return _loaded[storage]


def logs_in(view: View) -> dict[str, RowRange]:
    """The logs that have a row in the view."""
    if view not in _named:
        names, starts, stops = all_logs(view.storage)
        kept = np.arange(len(names))
        if not _is_whole(view):
            kept = kept[Ranges.of_rows(view.rows).touch(starts, stops)]
        ranges = map(RowRange, starts[kept].tolist(), stops[kept].tolist())
        _named[view] = LogRanges(zip(map(names.__getitem__, kept.tolist()), ranges, strict=True))
    return _named[view]


def view_of_logs(view: View, names: Iterable[str]) -> View:
    logs = logs_in(view)
    ranges = sorted({logs[name] for name in names})
    if not _is_whole(view):
        stored = view if view.ascends else View(view.storage, np.unique(view.rows))
        starts, stops = np.array(ranges, np.int64).reshape(-1, 2).T
        return stored.keeping(rows[lie_within(rows, starts, stops)] for rows in stored.chunks())
    return view.keeping(np.arange(*one) for one in ranges)


def anchors_in(view: View, name: str) -> np.ndarray:
    storage = view.storage
    tables = storage.snapshot.tables
    if name not in (known := anchor_names(tables)):
        raise UnknownNameError(f"{storage.store.url()} has no anchors {name!r:.200}, only {known!r:.400}.")
    anchors = storage.mask.left_of(
        read_anchors(name, tables, _logs(storage)[0], storage.store, storage.side_table)
    )
    return anchors if _is_whole(view) else anchors[lie_within(anchors, *Ranges.of_rows(view.rows))]


def recorded_breaks(storage: RowStorage) -> Breaks:
    """The breaks that writers recorded, in global rows. Deleted and moved rows leave further ones."""
    if storage not in _breaks:
        _breaks[storage] = storage.snapshot.breaks(storage.store, storage.side_table).left_by(storage.mask)
    return _breaks[storage]


def all_breaks(storage: RowStorage) -> Breaks:
    return Breaks.union([recorded_breaks(storage), Breaks.at(storage.gaps)])


def breaks_by_index(view: View, keeps_logs: bool = True) -> Breaks:
    """The breaks of a copy of the view's rows, after its first. Without its logs, their borders are breaks too."""
    breaks = all_breaks(view.storage)
    if not keeps_logs:
        logs = all_logs(view.storage)
        breaks = Breaks.union([breaks, Breaks.at(logs.starts), Breaks.at(logs.stops)])
    if isinstance(view.rows, range):
        return breaks.shifted(-view.rows.start).within(1, max(1, len(view)))
    parts, done, previous = [], 0, -1
    for rows in view.chunks():
        jumps = np.diff(rows, prepend=previous) != 1
        parts.append(Breaks.at(done + np.flatnonzero(jumps | breaks.holds(rows))))
        done, previous = done + len(rows), rows[-1]
    return Breaks.union(parts).within(1, max(1, len(view)))


def logs_by_index(view: View) -> Logs | None:
    """The logs of a copy of the view's rows. None if its order tears one apart."""
    logs = all_logs(view.storage)
    if _is_whole(view) or not logs.names:
        return logs
    numbers, firsts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    done, previous, runs = 0, -1, 0
    for rows in view.chunks():
        own = np.where(lie_within(rows, logs.starts, logs.stops), logs.stops.searchsorted(rows, "right"), -1)
        changes = np.flatnonzero(np.diff(own, prepend=previous))
        if (runs := runs + len(changes)) > 2 * len(logs.names):  # So that a shuffled view takes no memory.
            return None
        numbers.append(own[changes])
        firsts.append(done + changes)
        done, previous = done + len(rows), own[-1]
    number, edges = np.concatenate(numbers), np.append(np.concatenate(firsts), done)
    names = [logs.names[one] for one in number[number >= 0].tolist()]
    if len(set(names)) < len(names):
        return None
    return Logs(names, edges[:-1][number >= 0], edges[1:][number >= 0])


def _is_whole(view: View) -> bool:
    return isinstance(view.rows, range) and len(view) == view.storage.shards.rows
