"""A thread pool that never delays the end of the process."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 2.0


def result_of(future: Future[T]) -> T:
    """For a task that ends by its own timeout. Short waits let Ctrl-C through on Windows."""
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
        self._changed = threading.Condition()
        self._threads = 0
        self._idle = 0

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._tasks.append((future, lambda: fn(*args, **kwargs)))
            if len(self._tasks) > self._idle and self._threads < self._size:
                threading.Thread(target=self._work, name=f"objds-{self._name}", daemon=True).start()
                self._threads += 1
            self._changed.notify()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel what has not started, if asked. Never waits: callers wait on their futures."""
        with self._changed:
            dropped = list(self._tasks) if cancel_futures else []
        for future, _ in dropped:
            future.cancel()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks, _IDLE_SECONDS)
            self._idle -= 1
            if not self._tasks:
                self._threads -= 1
                return False
            future, task = self._tasks.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        return True


def each(task: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """The results, in order. The first error is raised, and ends the tasks that have not begun."""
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
