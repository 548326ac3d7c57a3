"""Chooses the anchors of a view's windows."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError, UnknownNameError
from objds.fetching.storage import RowStorage
from objds.format.arrays import as_bytes
from objds.format.digest import digest_of
from objds.format.logs import lie_within
from objds.views.base import Grouped, Items
from objds.views.indices import as_indices
from objds.views.intervals import Ranges, numbers_in
from objds.views.logs import all_breaks, all_logs, anchors_in, recorded_breaks
from objds.views.view import View

PADDED = ("pad", "repeat")
MAX_OFFSET = 2**24
_ANCHORS_AT_ONCE = 2**20


class Span(NamedTuple):
    start: int
    stop: int
    single: bool
    """Given as one offset, so that its values have no axis of time."""
    step: int = 1
    """With one, `stop` follows the last offset that is taken."""

    @property
    def form(self) -> tuple[int, ...]:
        """For a state's digest, which must stay what it was for spans without a step."""
        return tuple(self) if self.step > 1 else self[:3]


class Spaced:
    """Anchors that are evenly spaced within runs. It takes memory for each run, not for each anchor."""

    def __init__(self, storage: RowStorage, firsts: np.ndarray, counts: np.ndarray, stride: int) -> None:
        self.storage, self._stride = storage, stride
        self._firsts, self._counts = firsts[counts > 0], counts[counts > 0]
        self._ends = self._counts.cumsum()
        self._shifts = self._firsts - (self._ends - self._counts) * stride
        self._length = int(self._counts.sum())

    def __len__(self) -> int:
        return self._length

    def global_rows(self, key: Any) -> np.ndarray:
        indices = as_indices(key, self._length)
        rows: np.ndarray = self._shifts.take(self._ends.searchsorted(indices, "right"))
        rows += indices if self._stride == 1 else indices * self._stride
        return rows

    def before(self, row: int) -> "Spaced":
        counts = np.clip(-((self._firsts - row) // self._stride), 0, self._counts)
        return Spaced(self.storage, self._firsts, counts, self._stride)

    def grouped(self) -> Grouped:
        shard_ends = self.storage.shards.ends
        ends = np.zeros_like(shard_ends)
        if self._length:
            run = np.maximum(self._firsts.searchsorted(shard_ends) - 1, 0)
            within = np.clip(-((self._firsts[run] - shard_ends) // self._stride), 0, self._counts[run])
            ends = self._ends[run] - self._counts[run] + within
        shards = np.flatnonzero(np.diff(ends, prepend=0))
        return Grouped(shards, ends[shards], None)

    @cached_property
    def digest(self) -> str:
        return digest_of([as_bytes(np.concatenate([self._firsts, self._counts, [self._stride]])).data])


class Anchors:
    """Windows as an order's items: each lies in the shard of its anchor. `form` tells spans and padding apart."""

    def __init__(self, chosen: Items, form: str, reach: int) -> None:
        """A window needs the `reach` rows after its anchor."""
        self.storage, self._chosen, self._form, self._reach = chosen.storage, chosen, form, reach

    def __len__(self) -> int:
        return len(self._chosen)

    def global_rows(self, key: Any) -> np.ndarray:
        return self._chosen.global_rows(key)

    def grouped(self) -> Grouped:
        return self._chosen.grouped()

    def select(self, key: Any) -> "Anchors":
        return Anchors(View(self.storage, self.global_rows(key).copy()), self._form, self._reach)

    def before(self, row: int) -> "Anchors":
        return Anchors(self._chosen.before(row - self._reach), self._form, self._reach)

    @cached_property
    def digest(self) -> str:
        return digest_of([self._chosen.digest.encode(), self._form.encode()])


def parse_spans(spans: Any, names: Sequence[str]) -> dict[str, Span]:
    """A key that is none of the `names` is a glob. A name beats a glob, and an earlier glob a later one."""
    if not isinstance(spans, Mapping) or not spans:
        raise ConfigError(f"spans is a dict such as {{'state': (-4, 1), 'meta': 0}}, not {spans!r:.80}.")
    parsed: dict[str, Span] = {}
    for key, given in spans.items():
        span = _parse_span(key, given)
        matching = [key] if key in names else [name for name in names if fnmatchcase(name, str(key))]
        if not matching:
            raise UnknownNameError(f"spans names {key!r}, and the dataset has only {list(names)}.")
        parsed |= {name: span for name in matching if name == key or not (name in spans or name in parsed)}
    return parsed


def _parse_span(name: str, given: Any) -> Span:
    bounds: Any = (given.start, given.stop, given.step) if isinstance(given, range) else given
    if _is_offset(bounds):
        return Span(int(bounds), int(bounds) + 1, True)
    if isinstance(bounds, tuple | list) and len(bounds) in (2, 3) and all(map(_is_offset, bounds)):
        start, stop, step = map(int, (*bounds, 1)[:3])
        if start < stop and step > 0:
            return Span(start, range(start, stop, step)[-1] + 1, False, step)
    raise ConfigError(
        f"The span of {name!r} is one offset, or (start, stop) with start < stop and perhaps a positive step, in "
        f"whole numbers within {MAX_OFFSET:,} of the anchor, not {given!r:.80}."
    )


def _stretches_read(spans: Mapping[str, Span]) -> set[tuple[int, int]]:
    """A span with a step doesn't read the rows between."""
    whole = {span[:2] for span in spans.values() if span.step == 1}
    stepped = (range(span.start, span.stop, span.step) for span in spans.values() if span.step > 1)
    return whole | {(offset, offset + 1) for offsets in stepped for offset in offsets}


def reach_of(spans: Mapping[str, Span]) -> tuple[int, int]:
    """The half-open range of offsets that holds all spans."""
    return min(span.start for span in spans.values()), max(span.stop for span in spans.values())


def stretches_of(view: View, cross_breaks: bool = False) -> Ranges:
    """Where a window may lie: consecutive rows of one log, all in the view, with no break between them."""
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
    distinct = _stretches_read(spans)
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
    """Also those whose windows must be padded."""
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
    """`given` is the name of a stored set, or global rows."""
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
        for start, stop in _stretches_read(spans) if len(invalid.starts) else ():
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


def _is_offset(value: Any) -> bool:
    return (
        isinstance(value, int | np.integer) and not isinstance(value, bool) and abs(int(value)) <= MAX_OFFSET
    )
