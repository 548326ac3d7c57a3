"""The shards that a node should hold at each point of an epoch."""

import sys

import numpy as np

from objds.order.forecast import cache_need, merge_spans
from objds.order.orders import Spans
from objds.order.permutation import Ints

_MOST_AHEAD = 4096
# A window this many times the need hides the downloads; the rest of a limit is left to other readers.
_NEEDS_AHEAD = 8


class Window:
    """Slides over the spans of one node's lanes."""

    def __init__(self, spans: Spans, sizes: Ints) -> None:
        self._stays = merge_spans(spans)
        self._sizes = sizes
        self._need = cache_need(self._stays, sizes)
        self._touched = int(sizes[np.unique(spans.shard)].sum())

    def at(self, position: int, behind: int, limit: int | None) -> tuple[Ints, int]:
        """The shards to hold, soonest needed first, and the position at which to ask again.

        Shards that ended within `behind` positions come last, if there is room: slower ranks still read them.
        """
        shard, first, last = self._stays
        coming = np.flatnonzero(last >= position)
        open_now = int(np.searchsorted(first[coming], position, "right"))
        fits = limit is None or self._touched <= limit
        room = sys.maxsize if limit is None or fits else min(limit, _NEEDS_AHEAD * self._need)

        recent = np.flatnonzero((last < position) & (last >= position - behind))
        held = np.concatenate([coming[:open_now], recent, coming[open_now : open_now + _MOST_AHEAD]])
        held = held[np.sort(np.unique(shard[held], return_index=True)[1])]
        held = held[np.cumsum(self._sizes[shard[held]]) <= room]
        ended = last[held] < position
        wanted = shard[np.concatenate([held[~ended], held[ended]])]
        if not len(held) or (fits and len(coming) <= open_now + _MOST_AHEAD):
            return wanted, sys.maxsize
        # Move on once a quarter of the lead can be made up again.
        lead = int((first[held] > position).sum())
        return wanted, int(np.sort(last[held])[lead // 4]) + 1
