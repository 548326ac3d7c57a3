"""A thread pool that never delays the end of the process."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from objds.locks import reading_lock

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 2.0


def result_of(future: Future[T]) -> T:
    """Wait for a task that ends by its own timeout. Short waits let Ctrl-C through on Windows."""
    while not wait([future], 0.5).done:
        pass
    return future.result()


class DaemonPool(Executor):
    """Runs tasks in order on up to `size` daemon threads, which end when idle.

    The standard pool joins its threads at exit, so Ctrl-C would wait for a request that is being retried.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = reading_lock(crowded=True)
        self._threads = 0
        self._sleepers: list[threading.Lock] = []  # Each idle thread waits for a lock of its own.

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        adds_thread = False
        try:
            with self._lock:
                self._tasks.append((future, lambda: fn(*args, **kwargs)))
                if self._sleepers:
                    self._sleepers.pop().release()
                elif adds_thread := self._threads < self._size:
                    self._threads += 1
            if adds_thread:  # Outside the lock, since it waits for the thread to run.
                threading.Thread(target=self._work, name=f"objds-{self._name}", daemon=True).start()
        except BaseException:
            with self._lock:
                self._threads -= adds_thread
            raise
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel what has not started, if asked. Never waits: callers wait on their futures."""
        with self._lock:
            dropped = list(self._tasks) if cancel_futures else []
        for future, _ in dropped:
            future.cancel()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            if self._tasks:
                future, task = self._tasks.popleft()
            else:
                future, alarm = None, threading.Lock()
                alarm.acquire()
                self._sleepers.append(alarm)
        if future is None:
            return self._sleep(alarm)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        return True

    def _sleep(self, alarm: threading.Lock) -> bool:
        """Idle until woken or timed out. Returns whether this thread should look for another task."""
        was_woken = alarm.acquire(timeout=_IDLE_SECONDS)
        with self._lock:
            with suppress(ValueError):
                self._sleepers.remove(alarm)
            if was_woken or self._tasks:
                return True
            self._threads -= 1
            return False


def each(task: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`task(item)` for each item, in order, on threads. The first error is raised, and cancels tasks not yet begun."""
    pool = DaemonPool(workers, "each")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(task, item))
            if len(pending) > 4 * workers:
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
    finally:
        pool.shutdown(cancel_futures=True)
