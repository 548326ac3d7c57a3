"""The pins of a mix: each source holds its own shards, in its part of the cache."""

import sys

import numpy as np

from objds.loading.mix_cursor import MixCursor, band_of
from objds.loading.pins import Holder, Pins
from objds.sampling.mixing import MixState
from objds.sampling.shares import share_out
from objds.sampling.state import State

# A source is fetched for so many steps before a schedule first draws on it.
_STEPS_BEFORE = 64


class MixPins(Pins):
    """Its own notes count the mix's items through all epochs."""

    def __init__(self, cursor: MixCursor, lead: int, lag: int) -> None:
        super().__init__(cursor, lead, lag)
        self._cursor = cursor
        self._holders = {
            source: Holder(one)
            for source, one in enumerate(cursor.sources)
            if not one.items.storage.options.index
        }
        self._settled = self._released = not self._holders
        self._terms: tuple[object, ...] = ()
        self._passes: dict[int, tuple[int, State]] = {}
        self._budgets: dict[int, int | None] = {}
        self._covers: dict[int, int] = {}
        self._dues: dict[int, int] = {}

    def _move(self, epoch: State, position: int, download: bool) -> None:
        assert isinstance(epoch, MixState)
        course, now, soon = epoch.course, epoch.drawn + position, _STEPS_BEFORE * self._cursor.stride
        blend, limit = course.blend, self._cursor.cache_limit()
        given = blend.counts(now)
        _, passes, positions = (
            one.tolist() for one in course.located(np.arange(len(given)), np.array(given))
        )
        turn = min(blend.phase_end(now), blend.phase_end(now + soon) - soon)
        if (course, turn, limit) != self._terms:
            self._divide(epoch, now, soon, passes, limit)
            self._terms = course, turn, limit

        ahead, back = blend.counts(now + self._reach), blend.counts(max(course.origin, now - self._behind))
        for source in [source for source, due in self._dues.items() if due <= now]:
            holder, budget, place = self._holders[source], self._budgets[source], positions[source]
            rows = self._begin(epoch, source, passes[source]).rows
            reach, behind = max(1, ahead[source] - given[source]), given[source] - back[source]
            covers, due = holder.hold(place, reach, behind, budget, download)
            if budget is not None and budget < holder.residency.touched:
                covers = min(covers, rows)
            due = due if holder.has_all else min(due, rows)
            before = given[source] - place
            self._covers[source] = (
                covers if covers == sys.maxsize else blend.position_of(source, before + covers, now)
            )
            if due != sys.maxsize:
                due = (
                    blend.position_of(source, before + max(due - 1, place), now) + 1 if download else now + 1
                )
            self._dues[source] = due
        self.covers = min(self._covers.values(), default=sys.maxsize) - epoch.drawn
        self.due = min([turn, *self._dues.values()]) - epoch.drawn

    def _divide(self, epoch: MixState, now: int, soon: int, passes: list[int], limit: int | None) -> None:
        """Choose the sources to hold shards of, and their parts of the limit."""
        blend = epoch.course.blend
        if epoch.course not in self._terms:
            self._band, self._passes = self._cursor.bands(epoch)[self._cursor.cluster.node], {}
        self._shares = np.array([blend.shares(now), blend.shares(now + soon)], np.float64).max(axis=0)
        drawn = [source for source in self._holders if self._shares[source]]
        for source in self._budgets.keys() - set(drawn):
            self._holders[source].let_go()
            self._passes.pop(source, None)
        self._budgets = dict.fromkeys(drawn)
        if limit is None:
            drawn = [source for source in drawn if not self._holders[source].has_all]
        else:
            for source in drawn:
                self._begin(epoch, source, passes[source])
            residencies = [self._holders[source].residency for source in drawn]
            needs, touched = [one.need for one in residencies], [one.touched for one in residencies]
            budgets = share_out(limit - limit // 100, self._shares[drawn], needs, touched)
            self._budgets.update(zip(drawn, budgets.tolist(), strict=True))
        self._covers, self._dues = {}, dict.fromkeys(drawn, now)

    def _begin(self, epoch: MixState, source: int, later: int) -> State:
        if self._passes.get(source, (None,))[0] != later:
            start = self._cursor.pass_of(epoch, source, later)
            band = band_of(self._cursor.sources[source], start, self._band, epoch.lanes)
            self._holders[source].begin(start, band, self._shares[source])
            self._passes[source] = later, start
        return self._passes[source][1]

    def _let_go(self) -> None:
        for source in self._budgets:
            self._holders[source].let_go()
