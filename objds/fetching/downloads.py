"""Which of a reader's shards are downloaded next."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from objds.cache.lease import Outcome
from objds.errors import CacheError, UnavailableError
from objds.store.transfers import Transfers

_RETRY_SECONDS = 0.01


class Downloads:
    """Runs `ensure(shard, urgent)` as transfers: what a read needs first, then what is planned.

    A plan may be long and is often replaced, so only a few turns wait among the transfers, and each picks its
    shard when it starts.
    """

    def __init__(
        self,
        ensure: Callable[[int, bool], Outcome],
        memory: Callable[[int], int],
        transfers: Transfers,
        timeout: float,
    ) -> None:
        self._ensure, self._memory, self._transfers, self._timeout = ensure, memory, transfers, timeout
        self._changed = threading.Condition()
        self._needed: dict[int, bool] = {}
        self._planned: dict[int, bool] = {}
        self._running: set[int] = set()
        self._busy_since: dict[int, float] = {}
        self._results: dict[int, Outcome | Exception] = {}
        self._failed: set[int] = set()
        self._asked_again: set[int] = set()
        self._plan: set[int] = set()
        self._waiting_turns = {True: 0, False: 0}  # for needed shards, and for planned ones

    def need(self, shards: Iterable[int], urgent: bool) -> None:
        with self._changed:
            for shard in shards:
                self._results.pop(shard, None)  # An old error's cause may be gone by now.
                if shard in self._running:
                    self._asked_again.add(shard)
                else:
                    self._planned.pop(shard, None)
                    self._needed[shard] = urgent or self._needed.get(shard, False)
            self._ask_for_turns()

    def plan(self, shards: Sequence[int]) -> None:
        """Replace the plan. What came into the cache under the last one is pinned, so it is still there."""
        with self._changed:
            for shard in shards:
                result = self._results.get(shard)
                if shard not in self._plan or isinstance(result, UnavailableError | CacheError):
                    self._results.pop(shard, None)
            self._plan = set(shards)
            self._planned = {
                shard: True
                for shard in shards
                if self._results.get(shard, Outcome.BUSY) in (Outcome.BUSY, Outcome.NO_ROOM)
                and shard not in self._running
                and shard not in self._needed
            }
            self._ask_for_turns()

    def wait(self, shards: Iterable[int], timeout: float) -> dict[int, Outcome]:
        """How those that have ended went, as soon as one has. Raises a worker's error, once."""
        with self._changed:
            self._changed.wait_for(lambda: not all(map(self._under_way, shards)), timeout)
            ended = {}
            for shard in shards:
                if not self._under_way(shard):
                    result = self._results.get(shard, Outcome.BUSY)
                    if isinstance(result, Exception):
                        del self._results[shard]
                        raise result
                    ended[shard] = result
            return ended

    def failed_before(self, shards: Iterable[int]) -> bool:
        """Whether the last attempt at one of them ended in an error, other than an outage."""
        return not self._failed.isdisjoint(shards)

    def close(self) -> None:
        with self._changed:
            self._needed.clear()
            self._planned.clear()
            self._changed.notify_all()

    def _under_way(self, shard: int) -> bool:
        return shard in self._running or shard in self._needed or shard in self._planned

    def _ask_for_turns(self) -> None:
        for needed, queue in ((True, self._needed), (False, self._planned)):
            while (waiting := self._waiting_turns[needed]) < min(len(queue), self._transfers.width.now):
                self._waiting_turns[needed] += 1
                # Several readers' plans advance together. Shards that others are fetching hold up no plan.
                is_pressing = needed and not self._needed.keys() <= self._busy_since.keys()
                priority = 0 if is_pressing else 1 + waiting
                self._transfers.submit(
                    partial(self._take_turn, needed), self._memory(next(iter(queue))), priority
                )

    def _take_turn(self, for_needed: bool) -> None:
        with self._changed:
            self._waiting_turns[for_needed] -= 1
            # While all that is needed is in other processes' hands, go on with the plan.
            waiting = self._planned and self._needed.keys() <= self._busy_since.keys()
            needed = bool(self._needed) and not (waiting and len(self._running) % 2)
            queue = self._needed if needed else self._planned
            if not queue:
                return
            shard = next(iter(queue))
            urgent = queue.pop(shard)
            self._running.add(shard)
            self._ask_for_turns()
        result = self._attempt(shard, urgent)
        with self._changed:
            self._running.remove(shard)
            # Room may have been made after this attempt met a full disk, and before the shard was asked for.
            stale = shard in self._asked_again and isinstance(result, CacheError)
            self._asked_again.discard(shard)
            if shard in self._busy_since or stale:
                (self._needed if needed or stale else self._planned)[shard] = urgent
                self._ask_for_turns()
            else:
                self._results[shard] = result
                self._changed.notify_all()

    def _attempt(self, shard: int, urgent: bool) -> Outcome | Exception:
        if shard in self._busy_since:
            time.sleep(_RETRY_SECONDS)
        result: Outcome | Exception
        try:
            result = self._ensure(shard, urgent)
        except Exception as error:
            result = error
        with self._changed:
            since = self._busy_since.pop(shard, time.monotonic())
            if isinstance(result, Outcome | UnavailableError):
                self._failed.discard(shard)
            else:
                self._failed.add(shard)
            if result is Outcome.ARRIVING:
                self._busy_since[shard] = time.monotonic()
            elif result is Outcome.BUSY and time.monotonic() - since < self._timeout:
                self._busy_since[shard] = since
        return result
