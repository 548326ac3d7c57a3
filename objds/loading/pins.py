"""Has the cache download a cursor's shards ahead of it, and keep them until they have been read."""

import os
import sys
import threading
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from queue import Empty

from objds.loading.cursor import Cursor
from objds.loading.source_cursor import SourceCursor
from objds.prefetch import shielded
from objds.sampling.residency import DRIFT_STEPS, Residency
from objds.sampling.state import State

_RELEASE_SECONDS = 2.0


class Pins(ABC):
    """Batches are read up to `lead` steps before the position that `move_to` was given, or `lag` after."""

    def __init__(self, cursor: Cursor, lead: int, lag: int) -> None:
        self._reach = (1 + lead) * cursor.stride
        self._behind = (lag + DRIFT_STEPS * (len(cursor.cluster.node_ranks) > 1)) * cursor.stride
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._epoch: State | None = None
        self._settled = self._released = False
        self.covers = self.due = sys.maxsize
        """The first position that may need another shard, and that at which the pins should move."""

    def is_due(self, epoch: State, position: int) -> bool:
        return not self._settled and (epoch is not self._epoch or position >= self.due)

    def move_to(self, epoch: State, position: int, download: bool = True) -> None:
        """Without `download`, shards that are missing are left to the next move, which is due after a step."""
        with self._lock:
            if not (
                self._settled or self._released
            ):  # A move can outlast the loop that was interrupted in it.
                self._move(epoch, position, download)
                self._epoch = epoch

    def release(self) -> None:
        if self._pid == os.getpid() and not self._released:
            with suppress(OSError, Empty):  # The pins end with the lease anyway.
                shielded(self._release, _RELEASE_SECONDS)

    def _release(self) -> None:
        with self._lock:
            self._released = True
            self._let_go()

    @abstractmethod
    def _move(self, epoch: State, position: int, download: bool) -> None: ...

    @abstractmethod
    def _let_go(self) -> None: ...


class Holder:
    """Pins the shards of one dataset."""

    def __init__(self, cursor: SourceCursor) -> None:
        self._cursor, self._backend, self._owner = cursor, cursor.items.storage.backend(), uuid.uuid4().hex
        self.has_all = False
        """Whether every shard is pinned, for good."""

    def begin(self, epoch: State, band: range | None = None, share: float = 1.0) -> None:
        cursor = self._cursor
        self._grouped = grouped = cursor.grouped_in(epoch)
        at_hand = self._backend.holds(grouped.members())
        self.residency = Residency(cursor.spans(epoch, band), cursor.sizes(grouped), at_hand, share)

    def hold(
        self, position: int, reach: int, behind: int, limit: int | None, download: bool
    ) -> tuple[int, int]:
        """Returns `covers` and `due`."""
        held, covers, due = self.residency.at(position, reach, behind, limit)
        shards = self._grouped.members(held)
        if not (download or self._backend.holds(shards)):
            due = position + 1
        self.has_all = due == sys.maxsize and len(held) == len(self._cursor.grouped.shards)
        self._backend.keep_ahead(self._owner, shards.tolist(), download)
        return covers, due

    def let_go(self) -> None:
        self.has_all = False
        self._backend.keep_ahead(self._owner, [])


class SourcePins(Pins):
    def __init__(self, cursor: SourceCursor, lead: int, lag: int) -> None:
        super().__init__(cursor, lead, lag)
        self._cursor, self._holder = cursor, Holder(cursor)
        self._settled = self._released = cursor.items.storage.options.index

    def _move(self, epoch: State, position: int, download: bool) -> None:
        holder, limit = self._holder, self._cursor.cache_limit()
        if epoch is not self._epoch:
            holder.begin(epoch)
        self.covers, self.due = holder.hold(position, self._reach, self._behind, limit, download)
        self._settled = holder.has_all

    def _let_go(self) -> None:
        self._holder.let_go()
