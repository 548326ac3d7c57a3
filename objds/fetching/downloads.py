"""The queue of a process's download workers."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from objds.cache.lease import Outcome
from objds.errors import CacheError, UnavailableError
from objds.process import PerProcess
from objds.threads import DaemonPool

_RETRY_SECONDS = 0.01
# Over all readers, so that a mix of a thousand doesn't open four connections for each.
_MOST_AT_ONCE = 256
_turns: PerProcess[threading.Semaphore] = PerProcess()


class Downloads:
    """Runs `ensure(shard, urgent)` on worker threads: what a read needs first, then what is planned."""

    def __init__(self, ensure: Callable[[int, bool], Outcome], workers: int, timeout: float) -> None:
        self._ensure, self._workers, self._timeout = ensure, workers, timeout
        self._pool = DaemonPool(workers, "download")
        self._changed = threading.Condition()
        self._needed: dict[int, bool] = {}
        self._planned: dict[int, bool] = {}
        self._running: set[int] = set()
        self._busy_since: dict[int, float] = {}
        self._results: dict[int, Outcome | Exception] = {}
        self._failed: set[int] = set()
        self._asked_again: set[int] = set()
        self._plan: set[int] = set()
        self._threads = 0

    def need(self, shards: Iterable[int], urgent: bool) -> None:
        with self._changed:
            for shard in shards:
                self._results.pop(shard, None)  # An old error's cause may be gone by now.
                if shard in self._running:
                    self._asked_again.add(shard)
                else:
                    self._planned.pop(shard, None)
                    self._needed[shard] = urgent or self._needed.get(shard, False)
            self._start_workers()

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
            self._start_workers()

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

    def _start_workers(self) -> None:
        while self._threads < min(self._workers, len(self._running) + len(self._needed) + len(self._planned)):
            self._threads += 1
            self._pool.submit(self._work)

    def _work(self) -> None:
        while True:
            with self._changed:
                # While all that is needed is in other processes' hands, go on with the plan.
                waiting = self._planned and self._needed.keys() <= self._busy_since.keys()
                needed = bool(self._needed) and not (waiting and len(self._running) % 2)
                queue = self._needed if needed else self._planned
                if not queue:
                    self._threads -= 1
                    return
                shard = next(iter(queue))
                urgent = queue.pop(shard)
                self._running.add(shard)
            result = self._attempt(shard, urgent)
            with self._changed:
                self._running.remove(shard)
                # Room may have been made after this attempt met a full disk, and before the shard was asked for.
                stale = shard in self._asked_again and isinstance(result, CacheError)
                self._asked_again.discard(shard)
                if shard in self._busy_since or stale:
                    (self._needed if needed or stale else self._planned)[shard] = urgent
                else:
                    self._results[shard] = result
                    self._changed.notify_all()

    def _attempt(self, shard: int, urgent: bool) -> Outcome | Exception:
        if shard in self._busy_since:
            time.sleep(_RETRY_SECONDS)
        result: Outcome | Exception
        try:
            with _turns.get(lambda: threading.Semaphore(_MOST_AT_ONCE)):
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
