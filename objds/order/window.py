"""The shards that a node should hold at each point of an epoch."""

import sys

import numpy as np

from objds.order.orders import Spans
from objds.order.permutation import Ints

_MOST_AHEAD = 4096
# A window this many times the need hides the downloads; the rest of a limit is left to other readers.
_NEEDS_AHEAD = 8


class Window:
    """Slides over the spans of one node's lanes. `need` is the least cache, in bytes, that it can do with."""

    def __init__(self, spans: Spans, sizes: Ints) -> None:
        self._sizes = sizes
        self._short_stays = _join(spans, across_gaps=False)
        self._long_stays = _join(spans, across_gaps=True)
        self._touched = int(sizes[self._long_stays.shard].sum())
        self.need = min(self._touched, self._peak(self._short_stays))
        self._comfortable = min(self._touched, self.need + self._peak(self._long_stays))
        self._start = 0

    def download(self, limit: int | None) -> int:
        """The bytes that a cold epoch fetches."""
        return int(self._sizes[self._stays(limit).shard].sum())

    def at(self, position: int, behind: int, limit: int | None) -> tuple[Ints, int]:
        """The shards to hold, soonest needed first, and the position at which to ask again.

        Where there is room, shards stay for `behind` more positions: slower ranks still read them.
        """
        shard, first, last = stays = self._stays(limit)
        fits = limit is None or self._touched <= limit
        room = sys.maxsize if limit is None or fits else min(limit, _NEEDS_AHEAD * self.need)
        # The window never moves back, which would drop what it has fetched ahead.
        for start in (position - behind, position):
            self._start = max(self._start, start)
            held, missed_at = self._fill(stays, room)
            if missed_at > position:
                break
        if not len(held) or (fits and missed_at == sys.maxsize):
            return shard[held], sys.maxsize
        # Move on once a quarter of the lead can be made up again, or else when a shard is missed.
        lead = int((first[held] > position).sum())
        ask_at = int(np.sort(last[held])[lead // 4]) + behind + 1
        return shard[held], min(ask_at, missed_at) if missed_at > position else ask_at

    def _stays(self, limit: int | None) -> Spans:
        """A shard that two lanes share stays from one's turn to the other's, if that leaves room enough."""
        return self._long_stays if limit is None or limit >= self._comfortable else self._short_stays

    def _fill(self, stays: Spans, room: int) -> tuple[Ints, int]:
        """The next stays that fit, a shard once each, and where the first that doesn't begins."""
        coming = np.flatnonzero(stays.last >= self._start)
        most = int(np.searchsorted(stays.first[coming], self._start, "right")) + _MOST_AHEAD
        coming = coming[np.sort(np.unique(stays.shard[coming[: 2 * most]], return_index=True)[1])]
        count = int(np.searchsorted(np.cumsum(self._sizes[stays.shard[coming[:most]]]), room, "right"))
        return coming[:count], int(stays.first[coming[count]]) if count < len(coming) else sys.maxsize

    def _peak(self, stays: Spans) -> int:
        """The most bytes that are open at once, and room for one more shard to arrive."""
        held = self._sizes[stays.shard]
        by_time = np.argsort(np.concatenate([stays.first, stays.last]), kind="stable")
        return int(np.cumsum(np.concatenate([held, -held])[by_time]).max(initial=0) + held.max(initial=0))


def _join(spans: Spans, across_gaps: bool) -> Spans:
    """Join the spans of a shard, all or just those that overlap, and sort by first position."""
    by_shard = np.lexsort((spans.first, spans.shard))
    shard, first, last = (part[by_shard] for part in spans)
    # Lifting each shard above the one before lets one running maximum serve them all.
    lift = shard * (last.max(initial=0) + 1)
    reach = np.concatenate([[-1], np.maximum.accumulate(last + lift)[:-1]])
    heads = np.flatnonzero((lift if across_gaps else first + lift) > reach)
    by_first = np.argsort(first[heads], kind="stable")
    return Spans(shard[heads][by_first], first[heads][by_first], np.maximum.reduceat(last, heads)[by_first])
