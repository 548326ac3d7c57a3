"""The shards that a node should hold at each point of an epoch."""

import sys
from typing import NamedTuple

import numpy as np

from objds.sampling.orders import Spans
from objds.sampling.permutation import Ints

# The ranks of a node share one cache, and drift apart by a few steps.
DRIFT_STEPS = 2
_FEWEST_AHEAD, _MOST_AHEAD = 2, 4096
# Holding this many times the need hides the downloads; the rest of a limit is left to other readers.
_NEEDS_AHEAD = 8


class Holding(NamedTuple):
    shards: Ints
    """Soonest needed first."""
    covers: int
    """The first position that may need another shard."""
    ask_at: int
    """The position at which to ask again."""


class Residency:
    """Slides over the spans of one node's lanes. `need` is the least cache, in bytes, that it can do with."""

    def __init__(self, spans: Spans, sizes: Ints, at_hand: bool = False, share: float = 1.0) -> None:
        """Shards that are `at_hand` cost no download, so any number of them may be held ahead.

        A source of a mix looks ahead only by its `share`, or a rare one would download for far more steps.
        """
        self._sizes = sizes
        self._most_ahead = len(spans.shard) if at_hand else max(_FEWEST_AHEAD, int(_MOST_AHEAD * share))
        self._short_stays = _join(spans, across_gaps=False)
        self._long_stays = _join(spans, across_gaps=True)
        self.touched = int(sizes[self._long_stays.shard].sum())
        self.need = min(self.touched, self._peak(self._short_stays))
        self._comfortable = min(self.touched, self.need + self._peak(self._long_stays))
        self._start = 0

    def download(self, limit: int | None) -> int:
        """The bytes that a cold epoch fetches."""
        return int(self._sizes[self._stays(limit).shard].sum())

    def per_step(self, stride: int) -> int:
        """The bytes of the shards that an average step reads."""
        shard, first, last = self._short_stays
        steps = last // stride - first // stride + 1
        return int((self._sizes[shard] * (steps / (last.max(initial=0) // stride + 1))).sum())

    def at(self, position: int, reach: int, behind: int, limit: int | None) -> Holding:
        """What to hold while the next `reach` positions are being read.

        Where there is room, shards stay for `behind` positions after their last: slower ranks still read them.
        """
        shard, first, last = stays = self._stays(limit)
        fits = limit is None or self.touched <= limit
        # A hundredth is left for the cache's own notes.
        room = sys.maxsize if limit is None or fits else limit - limit // 100
        modest = room if fits else min(room, _NEEDS_AHEAD * self.need)
        for start, budget, wanted in [
            (position - behind, modest, 2 * reach),
            (0, room, reach),
            (position, room, 0),
        ]:
            # Moving back would drop what has been fetched ahead.
            self._start = max(self._start, start)
            held, missed_at = self._fill(stays, budget)
            if missed_at >= position + wanted:
                break
        lead = int((first[held] > position).sum())
        # Under a limit, even pins that all fit move on: that tells other loaders what is needed soon.
        if not len(held) or (missed_at == sys.maxsize and (limit is None or not lead)):
            return Holding(shard[held], sys.maxsize, sys.maxsize)
        # Move on once a quarter of the lead can be made up again, or else before a shard is missed.
        ask_at = int(np.sort(last[held])[lead // 4]) + behind + 1
        # The holding can't change before one of its shards is finished with.
        return Holding(shard[held], missed_at, min(ask_at, max(missed_at - reach, int(last[held].min())) + 1))

    def _stays(self, limit: int | None) -> Spans:
        """A shard that two lanes share stays from one's turn to the other's, if that leaves room enough."""
        return self._long_stays if limit is None or limit >= self._comfortable else self._short_stays

    def _fill(self, stays: Spans, room: int) -> tuple[Ints, int]:
        """The next stays that fit, a shard once each, and where the first that doesn't begins."""
        coming = np.flatnonzero(stays.last >= self._start)
        most = int(np.searchsorted(stays.first[coming], self._start, "right")) + self._most_ahead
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
