"""The planner's work for one dataset: the parts that a node needs next, in that order, as far as there is room."""

import math
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from objds.cache.lease import Outcome
from objds.errors import DataError, FormatError, IntegrityError, NotFoundError, UnavailableError
from objds.fetching.downloads import NOW, Download
from objds.fetching.mapped import MAX_MAPS, MappedShards
from objds.fetching.parts import Part, all_rows_of, parts_of
from objds.fetching.storage import RowStorage
from objds.sampling.sampler import Band, Feed
from objds.sampling.state import State
from objds.schema import DataAttribute

_MOST_AHEAD, _FEWEST_AHEAD = 4096, 16
# Enough to keep the transfers busy. Planning more at once would hold up the first of them.
_MOST_PENDING = 384
_VISITS_AT_ONCE, _PLACES_AT_ONCE = 128, 2**21
# Eviction takes a whole copy, so it also takes the planned parts in it, which are then fetched again. Two pieces of a
# shard are seldom planned together within a short share of the epoch. Beyond that, plans get little of the budget.
_SHORT_SHARE, _SHARE_FOR_LONG_PLANS, _SHARE_FOR_PLANS = 1 / 24, 0.15, 0.6
# The open pieces, and some that follow them, may take more.
_MOST_SHARE_FOR_PLANS = 0.8
# Joining pieces saves requests, but delays the next ones. So it takes this lead, in parts, for each piece joined.
_LEAD_TO_JOIN, _JOINED = 192, (16, 4)
_BUSY_SECONDS, _NO_ROOM_SECONDS, _CROWDED_SECONDS = 1.5, 0.25, 30.0
# In a cache that can't hold the open pieces, parts evict each other, and waiting doesn't end that.
_BUSY_SECONDS_IF_TOO_SMALL = 0.05
# These errors concern particular rows, so the read that needs those rows raises them.
_ERRORS_OF_ROWS = (IntegrityError, FormatError, DataError, NotFoundError)


class Read(NamedTuple):
    """What a source reads of one dataset."""

    storage: RowStorage
    attributes: Sequence[DataAttribute]


@dataclass(slots=True, eq=False)
class _Planned:
    first: int
    last: int
    part: Part
    size: int
    download: Download = None  # type: ignore[assignment]
    has_failed: bool = False
    is_over: bool = False


class Lookahead:
    """Plans and fetches one dataset's parts. Positions count that dataset's items, not a mix's."""

    def __init__(self, read: Read, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when `covers` may have news."""
        self._storage, self._attributes, self._wake = read.storage, read.attributes, wake
        self._backend = read.storage.files()
        self._copies, self._mapped = self._backend.copies, self._backend.mapped
        self.share, self.budget = 0.0, 0
        self.need = self.total = 0
        """The bytes of the open pieces, and of all that an epoch reads."""
        self.is_settled = self._mapped.has_everything
        """Whether everything that any epoch reads is cached."""
        self._epoch: tuple[State, Band] | None = None
        self._held: list[_Planned] = []
        self._pending: deque[_Planned] = deque()
        self._ended: deque[_Planned] = deque()
        """The planned parts whose transfer has ended since the last check."""
        self._held_up: set[_Planned] = set()
        self._crowded_out: list[_Planned] = []
        self._until: int | None = None
        """Visits that begin before this position have been listed."""
        self._has_more = self._is_from_start = False
        self._span = self._joined = 0
        self._pins: Counter[int] = Counter()
        self._seen_drop, self._crowded_until, self._awaited_until = MappedShards.last_drop, 0.0, 0

    @property
    def fits(self) -> bool:
        return self.total <= self.budget and len(self._demand.shards) <= MAX_MAPS // 2

    @property
    def is_pending(self) -> bool:
        return bool(self._pending) or self._has_more

    @property
    def is_held_up(self) -> bool:
        """Whether some download needs a retry, which only a call to `covers` starts."""
        return bool(self._held_up)

    @property
    def wants_to_move(self) -> bool:
        """Whether its transfers are running out, though there is room for more."""
        return self._has_more and self._under_way() <= self._most_pending * 2 // 3

    def bytes_due(self, stop: int) -> int:
        return sum(one.size for one in self._pending if one.first < stop and not one.is_over)

    def follow(self, feed: Feed, band: Band) -> None:
        if (epoch := (replace(feed.epoch, position=0), band)) == self._epoch:
            return
        self._demand = demand = feed.demand(band)
        shards, files = self._storage.shards, self._copies.shards
        self._needed = [
            (arrays, np.unique(runs.cut_at(files.ends)[1]))
            for arrays, runs in shards.located(self._attributes, all_rows_of(shards, demand.shards))
        ]
        whole = sum(
            float((files.bytes_a_row(arrays, some) * (files.ends - files.starts)[some]).sum())
            for arrays, some in self._needed
        )
        scale = whole / max(int(shards.values_sizes[demand.shards].sum()), 1)
        total = int(shards.values_sizes[demand.shards].sum()) if self._storage.options.index else demand.total
        self.total = math.ceil(total * scale * min(1.0, 2 * demand.share))
        self.need = (
            math.ceil(demand.need * scale)
            if demand.total
            else math.ceil(whole * demand.open_share * demand.share)
        )
        self._epoch, self._length = epoch, feed.epoch.rows
        self._restart()

    def notice_drops(self) -> bool:
        """Plan again if a copy that the plan relied on was evicted. Returns whether one was."""
        since, self._seen_drop = self._seen_drop, MappedShards.last_drop
        if since == self._seen_drop:
            return False
        counts_on_all = self.is_settled or (self._epoch is not None and self.fits)
        dropped_at = self._mapped.dropped_at if counts_on_all else self._mapped.dropped_at[list(self._pins)]
        if is_lost := bool(dropped_at.max(initial=0) > since):
            self.is_settled = False
            self._restart()
        return is_lost

    def move(self, start: int, place: int, stop: int, step_of: Callable[[int], float]) -> int:
        """Advance the plan, and return the position at which to call this again.

        Positions from `start` on are still being read, and those from `place` to `stop` come next.
        """
        if self.fits and self._has_everything():
            self.release(is_settled=True)
            return sys.maxsize
        if self._index_cannot_help:
            self._until = self._length
            return sys.maxsize
        self._joined = self._pieces_to_join(stop)
        most_new = self._most_pending - self._under_way()
        if self._until is None:  # The first step's parts go out before any more are listed.
            self._until, self._is_from_start, most_new = place, place == 0, 0
            self._extend(place, stop, True)
        self._held = [one for one in self._held if one.last >= start]
        held, ahead = sum(one.size for one in self._held), sum(one.first >= stop for one in self._held)
        most_ahead, begun = max(_FEWEST_AHEAD, int(_MOST_AHEAD * self.share)), len(self._held)
        room = sys.maxsize if self.fits else self._room_for_plans
        new, self._has_more = list[_Planned](), False
        # What found no room in time gets another chance, while most of it is still to be read.
        self._coming.extendleft(one for one in self._crowded_out[::-1] if one.first + one.last > 2 * place)
        self._crowded_out = []
        while ahead < most_ahead and (self._coming or self._until < self._length):
            if len(new) >= most_new and (self._coming[0].first if self._coming else self._until) >= stop:
                self._has_more = True
                break
            if not self._coming:
                self._extend(self._until, self._until + self._span, False)
                continue
            one = self._coming[0]
            if one.first >= stop and held + one.size > room:
                break
            self._coming.popleft()
            if held + one.size > self.budget and not self.fits and begun:  # Slower ranks must do without.
                self._held, begun = [one for one in self._held if one.last >= place], 0
                held = sum(one.size for one in (*self._held, *new))
            if one.last >= place and (held + one.size <= self.budget or self.fits):
                new.append(one)
                held, ahead = held + one.size, ahead + (one.first >= stop)
            else:
                self._crowded_out.append(one)
                self._is_from_start = False
        self._held += new
        self._pin()
        self._begin(new, [step_of(one.first) for one in new])
        self._pending += new
        lasts = np.sort([one.last for one in self._held if one.last >= place] or [stop])
        return int(lasts[min(ahead // 8, len(lasts) - 1)]) + 1 + place - start

    def covers(self, stop: int, is_awaited: bool) -> int:
        """The first position that may lack a part. Someone may be waiting for those before `stop`."""
        pending, self._awaited_until = self._pending, stop
        while self._ended:
            self._held_up.add(self._ended.popleft())
        for one in sorted(self._held_up, key=lambda one: one.first):
            one.is_over = one.is_over or self._is_over(one, is_awaited and one.first < stop, is_awaited)
            if one.is_over or one.download.is_under_way:
                self._held_up.remove(one)
        while pending and pending[0].is_over:
            pending.popleft()
        if pending:
            return pending[0].first
        if self._coming:
            return self._coming[0].first
        if self._until is not None and self._until < self._length:
            return self._until
        if self.fits and self._is_from_start and self._demand.repeats:
            self.release(is_settled=True)
        return sys.maxsize

    def release(self, is_settled: bool = False) -> None:
        self._restart()
        self.is_settled, self._epoch, self._until = (
            is_settled,
            self._epoch if is_settled else None,
            sys.maxsize,
        )
        if self._pins:
            self._pins = Counter()
            self._backend.pin(self, {})

    def _begin(self, some: list[_Planned], priorities: list[float]) -> None:
        note = weakly(self._note_end)  # A transfer must not keep the dataset open.

        def note_end(place: int) -> None:
            note(some[place])

        parts = [(one.part, priority) for one, priority in zip(some, priorities, strict=True)]
        for one, download in zip(some, self._backend.downloads.begin(parts, True, note_end), strict=True):
            one.download, one.is_over = download, download.is_over

    def _note_end(self, one: _Planned) -> None:
        self._ended.append(one)
        if one.first < self._awaited_until:
            self._wake()

    def _restart(self) -> None:
        for one in self._pending:
            one.is_over = True
            one.download.cancel()
        self._held, self._pending, self._coming = [], deque(), deque[_Planned]()
        self._crowded_out = []
        self._until, self._is_from_start, self._has_more, self._span = None, False, False, 1024

    @property
    def _index_cannot_help(self) -> bool:
        """Whether index mode's memory is too small for the open pieces, and would serve only a few of their rows."""
        return self._storage.options.index and self.need > self.budget and not self.fits

    @property
    def _room_for_plans(self) -> float:
        room = _SHARE_FOR_PLANS * self.budget
        if self._demand.lanes > 1:
            room = min(room, max(_SHORT_SHARE * self.total, _SHARE_FOR_LONG_PLANS * self.budget))
        least = self.need + min(self.need, _SHORT_SHARE * self.total) / 2
        room = max(room, min(least, _MOST_SHARE_FOR_PLANS * self.budget))
        return min(room, self.need + self._copies.most_ahead)

    @property
    def _most_pending(self) -> int:
        return max(_FEWEST_AHEAD, int(_MOST_PENDING * self.share / max(self._joined, 1)))

    def _pieces_to_join(self, stop: int) -> int:
        """How many pieces a part should take at least; 0 unless its neighbours will be read here too."""
        demand = self._demand
        if not (self.fits and demand.is_dense and demand.share == 1) or self._storage.options.index:
            return 0
        arrived = self._pending[0].first if self._pending else sys.maxsize
        lead = sum(stop <= one.first < arrived for one in self._held) / self.share
        return next((count for count in _JOINED if lead >= count * _LEAD_TO_JOIN), 1)

    def _under_way(self) -> int:
        return sum(not one.is_over for one in self._pending) - len(self._held_up)

    def _has_everything(self) -> bool:
        return all(
            self._mapped.complete[array][some].all() for arrays, some in self._needed for array in arrays
        )

    def _extend(self, start: int, stop: int, with_open: bool) -> None:
        visits, demand = self._demand.visits(start, stop), self._demand
        if not with_open:
            visits = visits.chosen(slice(int(visits.first.searchsorted(start)), None))
        self._until, sizes = stop, (visits.high - visits.low).cumsum()
        is_few = len(sizes) < _VISITS_AT_ONCE and (not len(sizes) or sizes[-1] < _PLACES_AT_ONCE)
        self._span = 2 * self._span if is_few else max(1, self._span // 2)
        cuts = np.flatnonzero(np.diff(sizes // _PLACES_AT_ONCE)) + 1
        for some in (visits.chosen(one) for one in np.split(np.arange(len(sizes)), cuts) if len(one)):
            # Visits that begin together share their parts.
            begins = np.append(True, some.first[1:] > some.first[:-1])
            firsts, lasts = (
                some.first[begins].tolist(),
                np.maximum.reduceat(some.last, np.flatnonzero(begins)).tolist(),
            )
            runs = demand.rows_in(some.low, some.high)
            runs, found = runs._replace(owners=(begins.cumsum() - 1)[runs.owners]), list[_Planned]()
            for arrays, stored in self._storage.shards.located(self._attributes, runs):
                skipped = np.all(self._mapped.complete[list(arrays)], axis=0) if self.fits else None
                found += [
                    _Planned(firsts[owner], lasts[owner], part, self._copies.size_of(part))
                    for owner, part in parts_of(self._copies.shards, arrays, stored, self._joined, skipped)
                ]
            self._coming += sorted(found, key=lambda one: one.first)

    def _pin(self) -> None:
        pins: Counter[int] = Counter()
        for one in self._held:
            pins[one.part.shard] += one.size
        left, self._pins = self._pins.keys() - pins.keys(), pins
        # Where room is needed, unmapped copies make it at once. Else the next epoch would map them again.
        self._backend.pin(self, pins, () if self.fits else left)

    def _is_over(self, one: _Planned, is_due: bool, is_awaited: bool) -> bool:
        """Whether to stop waiting for a part. Rows that haven't arrived by then are read by range."""
        download = one.download
        if not download.poll(is_due):
            if not is_due:
                return False
            now, no_room = time.monotonic(), download.held_up_for(Outcome.NO_ROOM)
            # After this long the room is held by another job's pins, not a slower rank's.
            if no_room > _NO_ROOM_SECONDS:
                self._crowded_until = now + _CROWDED_SECONDS
            patience = _BUSY_SECONDS if self.fits or self.need <= self.budget else _BUSY_SECONDS_IF_TOO_SMALL
            if not (no_room and now < self._crowded_until) and download.held_up_for(Outcome.BUSY) < patience:
                return False
        elif not isinstance(error := download.result, BaseException):
            return True
        elif not isinstance(error, _ERRORS_OF_ROWS):
            if is_due and one.has_failed:  # Its cause may be gone by now.
                self._begin([one], [NOW])
                one.has_failed = False
            elif is_due or (is_awaited and isinstance(error, UnavailableError) and not one.has_failed):
                raise error
            else:
                one.has_failed = True
            return one.is_over
        self._is_from_start = False
        return True


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap a bound method, so that it doesn't keep its object alive and does nothing once that is gone."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if (bound := reference()) is not None:
            bound(*arguments)

    return call
