"""Runs tasks on threads ahead of their consumer, and gives their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sized
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from objds.checks import whole_number

T = TypeVar("T")

_Slot = SimpleQueue[tuple[Any, BaseException | None]]
PARTING_SECONDS = 1.0
"""How long to wait for a task to stop. One that is inside a C++ library when Python ends aborts the process."""
_running = threading.local()


def checked_threads(count: int | None) -> int | None:
    return None if count is None else whole_number("num_threads", count, 0, 256)


def wanted() -> Sized:
    """A flag that is truthy until the prefetcher running this task is stopped. A long task checks it between rows."""
    return getattr(_running, "wanted", (True,))


class Prefetch(Generic[T]):
    """Keeps `depth` results coming beyond the one asked for. An error is raised in the place of its result.

    `tasks` is advanced by one thread at a time; the tasks themselves run side by side. The consumer takes no lock,
    which Ctrl-C could leave held. After an interrupt, stop this one and start another.
    """

    def __init__(self, tasks: Iterator[Callable[[], T]], threads: int, depth: int, name: str) -> None:
        self.depth = depth
        self._tasks, self._most_threads, self._name = tasks, threads, name
        self._coming: deque[_Slot] = deque()
        self._asked: SimpleQueue[_Slot | None] = SimpleQueue()
        self._turn = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._wanted = [True]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self.ask(self.depth + 1)
        result: T
        # Every task ends by itself, within the store's timeout of its last progress.
        result, error = self._coming.popleft().get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def ask(self, count: int) -> None:
        """Start tasks until `count` results are pending."""
        while len(self._coming) < count:
            slot: _Slot = SimpleQueue()
            self._coming.append(slot)
            self._asked.put(slot)
            if len(self._threads) < min(len(self._coming), self._most_threads):
                thread = threading.Thread(target=self._work, name=f"objds-{self._name}", daemon=True)
                thread.start()
                self._threads.append(thread)

    def stop(self, wait: float | None = 0) -> None:
        """Start no more tasks, and give each one that is running `wait` seconds to end."""
        self._wanted.clear()
        self._asked.put(None)
        for thread in self._threads:
            if wait != 0 and thread is not threading.current_thread():
                thread.join(wait)

    def _work(self) -> None:
        _running.wanted = self._wanted
        while self._run_next():
            pass
        self._asked.put(None)

    def _run_next(self) -> bool:
        try:
            with self._turn:
                slot = self._asked.get()
                if slot is None:
                    return False
                if not self._wanted:
                    raise StopIteration
                task = next(self._tasks)
            slot.put((task(), None))
        except BaseException as error:
            assert slot is not None
            slot.put((None, error))
        return True


def shielded(call: Callable[[], T]) -> T:
    """Makes a call that takes locks on another thread, out of reach of Ctrl-C, and waits for its result."""
    if threading.current_thread() is not threading.main_thread():
        return call()  # Only the main thread gets signals.
    single = Prefetch(iter([call]), 1, 0, "call")
    try:
        single.ask(1)
    except RuntimeError:  # Python is ending, and starts no more threads.
        return call()
    try:
        result = single.__next__()
        single.stop(wait=1)  # Or its thread would keep what the call refers to alive a little longer.
        return result
    finally:
        single.stop()
