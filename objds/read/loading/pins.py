"""Has the cache download a cursor's shards ahead of it, and keep them until they have been read."""

import os
import sys
import threading
import uuid
from contextlib import suppress
from queue import Empty

from objds.order.residency import DRIFT_STEPS, Residency
from objds.order.state import State
from objds.prefetch import shielded
from objds.read.loading.cursor import Cursor

_RELEASE_SECONDS = 2.0


class Pins:
    """Batches are read up to `lead` steps before the position that `move_to` was given, or `lag` after."""

    def __init__(self, cursor: Cursor, lead: int = 0, lag: int = 0) -> None:
        self._cursor, self._backend = cursor, cursor.items.source.backend()
        self._reach = (1 + lead) * cursor.stride
        self._behind = (lag + DRIFT_STEPS * (len(cursor.cluster.node_ranks) > 1)) * cursor.stride
        self._owner, self._pid = uuid.uuid4().hex, os.getpid()
        self._lock = threading.Lock()
        self._epoch: State | None = None
        self._settled = self._released = cursor.items.source.options.index
        self.covers = self.due = sys.maxsize
        """The first position that may need another shard, and that at which the pins should move."""

    def is_due(self, epoch: State, position: int) -> bool:
        return not self._settled and (epoch is not self._epoch or position >= self.due)

    def move_to(self, epoch: State, position: int, download: bool = True) -> None:
        """Without `download`, shards that are missing are left to the next move, which is due after a step."""
        if self._settled:
            return
        cursor, limit = self._cursor, self._backend.cache_limit()
        grouped = cursor.grouped_in(epoch)
        with self._lock:
            if epoch is not self._epoch:
                at_hand = self._backend.holds(grouped.members())
                self._residency, self._epoch = (
                    Residency(cursor.spans(epoch), cursor.sizes(grouped), at_hand),
                    epoch,
                )
            held, self.covers, self.due = self._residency.at(position, self._reach, self._behind, limit)
            if not (download or self._backend.holds(grouped.members(held))):
                self.due = position + 1
            self._settled = self.due == sys.maxsize and len(held) == len(cursor.grouped.shards)
            if not self._released:  # A move can outlast the loop that was interrupted in it.
                self._backend.keep_ahead(self._owner, grouped.members(held).tolist(), download)

    def release(self) -> None:
        if self._pid == os.getpid() and not self._released:
            with suppress(OSError, Empty):  # The pins end with the lease anyway.
                shielded(self._let_go, _RELEASE_SECONDS)

    def _let_go(self) -> None:
        with self._lock:
            self._released = True
            self._backend.keep_ahead(self._owner, [])
