"""Runs transfers on threads, by priority, as many at once as the width and the memory allow."""

import heapq
import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from typing import Any, Generic, TypeVar

from objds.locks import reading_lock
from objds.store.transfers.width import Width
from objds.threads import DaemonPool, result_of

T = TypeVar("T")
R = TypeVar("R")

_ALWAYS_AT_ONCE = 2


class _Transfer(Generic[R]):
    def __init__(
        self, queue: "Transfers", task: Callable[[], R], memory: int, parent: "_Transfer[Any] | None"
    ) -> None:
        self.queue, self.memory, self.parent = queue, memory, parent
        self.task: Callable[[], R] | None = task
        self.future: Future[R] = Future()
        self.moved = 0
        self.abandoned = False
        self.holds_result = False
        """Its memory counts until the result has been used."""


class _Running(threading.local):
    transfer: _Transfer[Any] | None = None


_running = _Running()


def current_queue() -> "Transfers | None":
    """The queue whose transfer this thread is running."""
    return _running.transfer.queue if _running.transfer else None


def count_moved(size: int) -> None:
    """Stores call this with the bytes that they move, from which the running transfer's queue finds its width."""
    if transfer := _running.transfer:
        transfer.moved += size


def is_abandoned() -> bool:
    """Whether this thread runs a transfer whose result nobody waits for any more."""
    transfer = _running.transfer
    while transfer and not transfer.abandoned:
        transfer = transfer.parent
    return transfer is not None


class Transfers:
    """A transfer is a function that moves one object, or one range or part of it, with the work that goes with that.

    It says how much `memory` it takes. Together they take at most `memory_limit`, but two may always run.
    A transfer may split itself with `each`, and all such parts may take as much memory again. It must not wait
    for another that was given to `submit`.
    """

    def __init__(self, name: str, width: Width, memory_limit: float = math.inf) -> None:
        self.width, self._memory_limit = width, memory_limit
        self._pool = DaemonPool(width.most, name)
        self._lock = reading_lock(crowded=True)
        self._waiting: list[tuple[float, int, _Transfer[Any]]] = []
        self._arrivals = itertools.count()
        self._active = 0
        self._in_memory: set[_Transfer[Any]] = set()
        self._memory_taken = {False: 0, True: 0}
        """By whole transfers and by parts, apart, or a few large objects would leave their parts no room."""

    def at_once(self, memory: int = 0) -> int:
        """How many transfers of this size can run now."""
        return int(
            min(self.width.for_size(memory), max(_ALWAYS_AT_ONCE, self._memory_limit / max(memory, 1)))
        )

    def submit(self, task: Callable[[], R], memory: int = 0, priority: float = 0) -> Future[R]:
        """The lowest `priority` starts first, and equals in turn. Cancel the future to take it back."""
        transfer = _Transfer(self, task, memory, None)
        self._enqueue(transfer, priority)
        return transfer.future

    def each(
        self, task: Callable[[T], R], items: Iterable[T], memory: Callable[[T], int] = lambda _: 0
    ) -> Generator[R, None, None]:
        """The results in order, with later items under way meanwhile.

        After an error or `close`, no task is running any more, so tasks may use the caller's buffers. Only
        Ctrl-C doesn't wait for them.
        """
        is_nested, pid = current_queue() is self, os.getpid()
        pending: deque[tuple[T, _Transfer[R]]] = deque()

        def oldest() -> Generator[R, None, None]:
            item, transfer = pending[0]
            if is_abandoned():
                raise CancelledError
            if os.getpid() != pid:  # A fork's child has none of the threads.
                yield task(item)
            else:
                # A transfer that waited for a free place for its own part might wait for ever.
                if is_nested and self._claim(transfer):
                    self._run(transfer)()
                yield result_of(transfer.future)
                self._release(transfer)
            pending.popleft()

        try:
            for item in items:
                transfer = _Transfer(self, partial(task, item), memory(item), _running.transfer)
                transfer.holds_result = True
                pending.append((item, transfer))
                self._enqueue(transfer, -math.inf if is_nested else 0)  # What has begun ends first.
                while len(pending) >= self._most_pending(transfer.memory):
                    yield from oldest()
            while pending:
                yield from oldest()
        except BaseException as error:
            if os.getpid() == pid:
                self._abandon([one for _, one in pending], isinstance(error, Exception | GeneratorExit))
            raise

    def _most_pending(self, memory: int) -> float:
        """More than the width, so that one slow transfer leaves no place idle."""
        return min(4 * self.width.for_size(memory), max(_ALWAYS_AT_ONCE, self._memory_limit / max(memory, 1)))

    def _abandon(self, transfers: list[_Transfer[Any]], and_wait: bool) -> None:
        with self._lock:
            for transfer in transfers:
                transfer.abandoned, transfer.holds_result = True, False
                if transfer.future.cancel() or transfer.future.done():
                    transfer.task = None
                    self._release(transfer)
        running = [one.future for one in transfers if one.future.running()]
        while and_wait and wait(running, 0.5).not_done:
            pass  # Each ends at its next piece or fault.

    def _enqueue(self, transfer: _Transfer[Any], priority: float) -> None:
        with self._lock:
            heapq.heappush(self._waiting, (priority, next(self._arrivals), transfer))
        self._wake()

    def _release(self, transfer: _Transfer[Any]) -> None:
        with self._lock:
            if transfer not in self._in_memory:
                return
            self._forget(transfer)
        self._wake()

    def _claim(self, transfer: _Transfer[Any]) -> bool:
        """Whether the caller gets to run it."""
        with self._lock:
            if not _is_waiting(transfer) or not transfer.future.set_running_or_notify_cancel():
                return False
            if transfer.memory:
                self._in_memory.add(transfer)
                self._memory_taken[bool(transfer.parent)] += transfer.memory
            return True

    def _next(self) -> _Transfer[Any] | None:
        """Under the lock: the first in line, if it may start."""
        while self._waiting and not _is_waiting(self._waiting[0][2]):
            heapq.heappop(self._waiting)
        if not self._waiting or self._active >= self.width.for_size((first := self._waiting[0][2]).memory):
            return None
        return first if self._active < _ALWAYS_AT_ONCE or self._fits(first) else None

    def _fits(self, transfer: _Transfer[Any]) -> bool:
        taken = self._memory_taken[bool(transfer.parent)]
        return not transfer.memory or transfer.memory + taken <= self._memory_limit

    def _forget(self, transfer: _Transfer[Any]) -> None:
        if transfer in self._in_memory:
            self._in_memory.remove(transfer)
            self._memory_taken[bool(transfer.parent)] -= transfer.memory

    def _wake(self) -> None:
        with self._lock:
            if not self._next():
                return
        self._pool.submit(self._work)  # Outside the lock: starting a thread waits for it.

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            if (transfer := self._next()) is None:
                return False
            if not self._claim(transfer):
                return True
            self._active += 1
        self._wake()
        deliver = self._run(transfer)
        with self._lock:
            self._active -= 1
        deliver()
        return True

    def _run(self, transfer: _Transfer[Any]) -> Callable[[], None]:
        """Gives the call that hands the outcome over."""
        outer, _running.transfer, began = _running.transfer, transfer, time.monotonic()
        task, transfer.task = transfer.task, None
        try:
            assert task is not None
            deliver = partial(transfer.future.set_result, task())
        except BaseException as error:
            deliver = partial(transfer.future.set_exception, error)
        finally:
            _running.transfer = outer
        with self._lock:
            if transfer.moved:
                self.width.note_transfer(transfer.moved, began, time.monotonic(), self._active)
            if not transfer.holds_result:
                self._forget(transfer)
        return deliver


def _is_waiting(transfer: _Transfer[Any]) -> bool:
    return not (transfer.future.running() or transfer.future.done())
