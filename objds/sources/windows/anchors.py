"""Chooses the anchors of a view's windows."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError
from objds.fetching.storage import RowStorage
from objds.format.arrays import as_bytes
from objds.format.digest import digest_of
from objds.format.logs import lie_within
from objds.loading.stages.context import Context
from objds.sampling.arrays import Bins, numbers_in
from objds.sampling.units import Grouped, RowRuns
from objds.sources.windows.spans import Span, reach_of, stretches_read
from objds.views.base import Items
from objds.views.indices import as_indices
from objds.views.intervals import Ranges
from objds.views.logs import all_breaks, all_logs, anchors_in, recorded_breaks
from objds.views.sketch import sketch_of, solve
from objds.views.takedown import Takedown
from objds.views.view import View

PADDED = ("pad", "repeat")
_ANCHORS_AT_ONCE = 2**20


class Spaced(Items):
    """Anchors that are evenly spaced within runs. It takes memory for each run, not for each anchor."""

    def __init__(self, storage: RowStorage, firsts: np.ndarray, counts: np.ndarray, stride: int) -> None:
        self.storage, self._stride = storage, stride
        self._firsts, self._counts = firsts[counts > 0], counts[counts > 0]
        self._ends = self._counts.cumsum()
        self._shifts = self._firsts - (self._ends - self._counts) * stride
        self._runs = Bins(self._ends)
        self._length = int(self._counts.sum())

    def __len__(self) -> int:
        return self._length

    def global_rows(self, key: Any) -> np.ndarray:
        indices = as_indices(key, self._length)
        rows: np.ndarray = self._shifts.take(self._runs.of(indices))
        rows += indices if self._stride == 1 else indices * self._stride
        return rows

    def before(self, row: int) -> "Spaced":
        counts = np.clip(-((self._firsts - row) // self._stride), 0, self._counts)
        return Spaced(self.storage, self._firsts, counts, self._stride)

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        if not self._length:
            return np.zeros_like(rows)
        run = np.maximum(self._firsts.searchsorted(rows) - 1, 0)
        within = np.clip(-((self._firsts[run] - rows) // self._stride), 0, self._counts[run])
        counts: np.ndarray = self._ends[run] - self._counts[run] + within
        return counts

    def grouped(self) -> Grouped:
        ends = self.count_before(self.storage.shards.ends)
        shards = np.flatnonzero(np.diff(ends, prepend=0))
        return Grouped(shards, ends[shards], None)

    @cached_property
    def digest(self) -> str:
        return digest_of([as_bytes(np.concatenate([self._firsts, self._counts, [self._stride]])).data])


class Reach(NamedTuple):
    """The half-open range of offsets from its anchor that a window reads."""

    start: int
    stop: int
    is_padded: bool

    @property
    def needed(self) -> int:
        """The number of rows that must follow an anchor."""
        return 0 if self.is_padded else max(self.stop - 1, 0)

    def around(self, anchors: RowRuns, rows: int) -> RowRuns:
        starts, stops = anchors.starts + self.start, anchors.stops + (self.stop - 1)
        return RowRuns(np.clip(starts, 0, rows - 1), np.clip(stops, 1, rows), anchors.owners)


class Spacing(NamedTuple):
    """The rule that gives the anchors, from the ranges of rows in which windows may lie."""

    stretches: Ranges
    invalid: Ranges
    choose: Callable[[View, Ranges, Ranges], Items]
    """Gives the anchors, from a view, `stretches` and `invalid`."""

    def sketch(self) -> int:
        return sketch_of(np.append(2 * self.stretches.starts, 2 * self.stretches.stops + 1))

    def earlier(self, takedown: Takedown, sketch: int | None) -> Iterator[Items]:
        """Candidates for the anchors before a takedown.

        A range may have begun or ended at a deleted row, or just after.
        """
        (starts, stops), (first, last) = takedown.old_ranges(self.stretches), takedown.runs
        known = np.append(2 * starts[~np.isin(starts, last)], 2 * stops[~np.isin(stops, first)] + 1)
        view, invalid = View(takedown.old, range(takedown.old_count)), takedown.old_ranges(self.invalid)
        with_gone = Ranges.outside(
            *Ranges.outside(np.append(invalid.starts, first), np.append(invalid.stops, last))
        )
        for rows in (np.append(first, last), numbers_in(first, last + 1 - first)):
            unknown = np.append(2 * rows, 2 * rows + 1)
            if sketch is None:  # A released state has none. Perhaps no stretch began or ended there.
                chosen = np.isin(unknown, [0, 2 * takedown.old_count + 1])
            elif (solved := solve(sketch ^ sketch_of(known), unknown[:, None])) is not None:
                chosen = solved
            else:
                continue
            edges = np.sort(np.append(known, unknown[chosen]))
            stretches = Ranges(edges[edges % 2 == 0] // 2, edges[edges % 2 == 1] // 2)
            if len(stretches.starts) == len(stretches.stops):
                yield from (self.choose(view, stretches, one) for one in (invalid, with_gone))


class Anchors(Items):
    """Windows as an order's items: each lies in the shard of its anchor. `form` tells spans and padding apart."""

    def __init__(self, chosen: Items, form: str, reach: Reach, spacing: Spacing | None = None) -> None:
        self._spacing = spacing
        self.storage, self._chosen, self._form, self._reach = chosen.storage, chosen, form, reach
        spread = self.storage.shards.rows / max(len(chosen), 1)
        self.overlap = (reach.stop - reach.start - 1) / max(spread, 1)

    def __len__(self) -> int:
        return len(self._chosen)

    def global_rows(self, key: Any) -> np.ndarray:
        return self._chosen.global_rows(key)

    def grouped(self) -> Grouped:
        return self._chosen.grouped()

    def rows_in(self, low: np.ndarray, high: np.ndarray, order: np.ndarray | None) -> RowRuns:
        return self._reach.around(super().rows_in(low, high, order), self.storage.shards.rows)

    def at(self, items: np.ndarray, context: Context) -> np.ndarray:
        """The anchors of these items in one read."""
        return self.global_rows(items)

    def stored_labels(self, labels_of: Callable[[View], np.ndarray]) -> np.ndarray:
        return labels_of(View(self.storage, self.global_rows(slice(None))))

    def sketch(self) -> int | None:
        return self._spacing.sketch() if self._spacing else self._chosen.sketch()

    def earlier(self, takedown: Takedown, sketch: int | None) -> Iterator["Anchors"]:
        chosen: Iterator[Items] = iter(())
        if self._spacing:
            chosen = self._spacing.earlier(takedown, sketch)
        elif isinstance(self._chosen, View):
            (start, stop, _), (first, last) = self._reach, takedown.runs
            near = Ranges.outside(np.maximum(first - max(stop - 1, 0), 0), last - min(start, 0))
            chosen = self._chosen.earlier(takedown, sketch, Ranges.outside(*near))
        return (Anchors(one, self._form, self._reach) for one in chosen)

    def successors(self, old: Items, takedown: Takedown, items: np.ndarray) -> np.ndarray:
        """Today's windows for the items of `old`.

        With a stride, those after a deleted row shift, and replace the nearest.
        """
        assert isinstance(self._chosen, View | Spaced)
        following = np.where(
            items + 1 < len(old), old.global_rows(np.minimum(items + 1, len(old) - 1)), takedown.old_count
        )
        first, stop = (
            self._chosen.count_before(takedown.rows_before(rows))
            for rows in (old.global_rows(items), following)
        )
        return np.where(first < stop, first, -1)

    def select(self, key: Any) -> "Anchors":
        return Anchors(View(self.storage, self.global_rows(key).copy()), self._form, self._reach)

    def before(self, row: int) -> "Anchors":
        return Anchors(self._chosen.before(row - self._reach.needed), self._form, self._reach)

    @cached_property
    def digest(self) -> str:
        return digest_of([self._chosen.digest.encode(), self._form.encode()])


def stretches_of(view: View, cross_breaks: bool = False) -> Ranges:
    """The ranges in which a window may lie: consecutive rows of one log, all in the view, without a break."""
    logs, runs = all_logs(view.storage), Ranges.of_rows(view.rows)
    runs = Ranges(logs.starts, logs.stops).intersect(runs)[0] if logs.names else runs
    if cross_breaks:
        return runs
    inside, _ = Ranges(runs.starts + 1, runs.stops).intersect(Ranges(*recorded_breaks(view.storage)))
    counts = inside.stops - inside.starts
    if 0 < counts.sum() == (runs.stops - runs.starts - 1).sum():
        raise _too_broken(view.storage, "No two of these rows follow each other")
    return runs.cut_at(np.union1d(numbers_in(inside.starts, counts), view.storage.gaps))


def _too_broken(storage: RowStorage, cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}, so {storage.store.url()} has no windows to give. Rows don't follow each other after a shuffle, "
        "after a map that changed their number, across a gap in time, or from one file to the next without a time "
        "axis that runs on. Cut windows from the rows as they were before a shuffle or such a map. If they do "
        "follow each other as they are stored, pass cross_breaks=True."
    )


def every_position(
    storage: RowStorage, stretches: Ranges, spans: Mapping[str, Span], stride: int, invalid: Ranges
) -> Spaced:
    first, last = reach_of(spans)
    starts, stops = stretches.starts - min(first, 0), stretches.stops - max(last - 1, 0)
    fitting = Ranges(starts[starts < stops], stops[starts < stops])
    joints = stretches.starts[1:][stretches.starts[1:] == stretches.stops[:-1]]
    if (
        not len(fitting.starts)
        and recorded_breaks(storage).holds(np.setdiff1d(joints, all_logs(storage).starts)).any()
    ):
        raise _too_broken(storage, f"No {max(last, 1) - min(first, 0):,} of these rows follow each other")
    distinct = stretches_read(spans)
    clear = Ranges.outside(
        np.concatenate([invalid.starts - stop + 1 for _, stop in distinct]),
        np.concatenate([invalid.stops - start for start, _ in distinct]),
    )
    (starts, stops), which = fitting.intersect(clear)
    # The stride counts from the first position of a stretch, whatever `valid` leaves out.
    starts += (fitting.starts[which] - starts) % stride
    return Spaced(storage, starts, -((starts - stops) // stride), stride)


def every_row(
    view: View, stretches: Ranges, spans: Mapping[str, Span], stride: int, edges: str, invalid: Ranges
) -> Items:
    """Every row as an anchor, including those whose windows must be padded."""
    spaced = Spaced(view.storage, stretches.starts, -((stretches.starts - stretches.stops) // stride), stride)
    if not len(invalid.starts):
        return spaced
    return listed_anchors(view, spaced.global_rows(slice(None)), stretches, spans, 1, edges, invalid)


def listed_anchors(
    view: View,
    given: Any,
    stretches: Ranges,
    spans: Mapping[str, Span],
    stride: int,
    edges: str,
    invalid: Ranges,
) -> View:
    """The anchors that the user gave: the name of a stored set, or global rows."""
    anchors = anchors_in(view, given) if isinstance(given, str) else _own_anchors(view, given, stretches)
    anchors, (first, last), count = anchors[::stride], reach_of(spans), 0
    for place in range(0, len(anchors), _ANCHORS_AT_ONCE):
        some = anchors[place : place + _ANCHORS_AT_ONCE]
        starts, stops = stretches.around(some)
        fits = (starts <= some + first) & (some + last <= stops)
        if edges == "error" and not fits.all():
            bad = int(fits.argmin())
            raise _misfit(view.storage, int(some[bad]), first, last, int(starts[bad]), int(stops[bad]))
        kept = fits | (edges in PADDED)
        for start, stop in stretches_read(spans) if len(invalid.starts) else ():
            low, high = np.maximum(some + start, starts), np.minimum(some + stop, stops)
            if edges == "repeat":  # The row at the edge stands in for those beyond it.
                low, high = np.minimum(low, stops - 1), np.maximum(high, starts + 1)
            kept &= ~invalid.touch(low, high)
        some = some[kept]
        anchors[count : count + len(some)] = some  # In place, since there may be a great many.
        count += len(some)
    return View(view.storage, np.ascontiguousarray(anchors[:count]))


def _own_anchors(view: View, given: Any, stretches: Ranges) -> np.ndarray:
    anchors = as_indices(given, view.storage.shards.rows).copy()
    inside = lie_within(anchors, *stretches)
    if not inside.all():
        raise ConfigError(
            f"Anchor {anchors[inside.argmin()]} is in no log, or not among the rows of this view. Anchors are "
            "global rows, as anchors() and logs give them."
        )
    return anchors


def _misfit(storage: RowStorage, anchor: int, first: int, last: int, start: int, stop: int) -> ConfigError:
    logs = all_logs(storage)
    where = (
        f"log {logs.names[logs.stops.searchsorted(anchor, 'right')]!r:.200}" if logs.names else "the dataset"
    )
    edges = np.setdiff1d([start, stop], [0, storage.snapshot.rows, *logs.starts, *logs.stops])
    if all_breaks(storage).holds(edges).any():
        where += ", since no window spans a deleted or moved row or another break unless cross_breaks=True,"
    return ConfigError(
        f"The window at anchor {anchor} needs rows [{anchor + first}, {anchor + last}), and {where} offers rows "
        f'[{start}, {stop}) there. Use shorter spans, edges="drop" to leave such windows out, or edges="pad".'
    )
