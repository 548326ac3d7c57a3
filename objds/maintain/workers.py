"""Runs one task for each of many objects, a few at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from objds.threads import DaemonPool, result_of

T = TypeVar("T")
R = TypeVar("R")


def each(task: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """The results, in order. The first error is raised, and ends the tasks that have not begun."""
    pool = DaemonPool(workers, "maintain")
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
