"""What must not cross a fork or a pickle: sockets, threads, locks, maps and imports under way."""

import importlib
import multiprocessing
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Generic, TypeVar

from objds.locks import is_held_here, reading_lock

T = TypeVar("T")

WORKER_NAME = "objds-ingest"
_FORK_SECONDS = 120.0
_POLL_SECONDS = 0.002

no_fork = reading_lock(crowded=True)
"""Held around short steps that a fork must not cut in half, and that exclude each other. Every fork waits for it."""
_delaying: list[int] = []
_forks_waiting: set[int] = set()

_starting_workers = reading_lock()
_running: set[int] = set()
_instances: "weakref.WeakSet[PerProcess[Any]]" = weakref.WeakSet()


class PerProcess(Generic[T]):
    """Holds a value that each process makes for itself, on first use. Pickles as empty."""

    def __init__(self) -> None:
        self._forget()
        _instances.add(self)

    def _forget(self) -> None:
        self.value: T | None = None
        self._lock = reading_lock()

    def get(self, make: Callable[[], T]) -> T:
        value = self.value
        if value is None:
            with self._lock:
                if self.value is None:
                    self.value = make()
                value = self.value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()


def after_fork(callback: Callable[[], object]) -> None:
    """Run `callback` in every forked child, before its own code."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


@cache
def preload(module: str) -> Any:
    """Imports a library that our threads will use. Call it before they start, too.

    A child that is forked during another thread's import would wait for that import for ever.
    """
    loaded = importlib.import_module(module)
    # The latest hook runs first. h5py's takes a lock that a holder of `no_fork` may need, so ours must precede it.
    _make_forks_wait()
    return loaded


@contextmanager
def forks_delayed() -> Iterator[None]:
    """Delays forks like `no_fork`, but several threads may be inside at once."""
    thread = threading.get_ident()
    while _forks_waiting - {thread} and thread not in _delaying and not is_held_here(no_fork):
        time.sleep(_POLL_SECONDS)
    try:
        with no_fork:
            _delaying.append(thread)
        yield
    finally:
        with suppress(ValueError):
            _delaying.remove(thread)


def run_between_forks(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` on one of our threads. It may import or take any lock, so we fork no worker meanwhile."""
    thread = threading.get_ident()
    if thread in _running:
        return function(*arguments)
    with _starting_workers:
        _running.add(thread)
    try:
        return function(*arguments)
    finally:
        _running.discard(thread)


@contextmanager
def starting_workers() -> Iterator[None]:
    """Waits for the `run_between_forks` calls under way, and holds back new ones."""
    deadline, own = time.monotonic() + _FORK_SECONDS, {threading.get_ident()}
    with _starting_workers:
        while _running - own:
            if time.monotonic() > deadline:
                warnings.warn(
                    f"Another loader has been working on a batch for {_FORK_SECONDS:g} s. If it is importing a "
                    "module, the workers that are forked now may hang: import it first, or use spawn.",
                    RuntimeWarning,
                    stacklevel=3,
                )
                break
            time.sleep(_POLL_SECONDS)
        yield


def is_worker() -> bool:
    """Whether this process exists only to read for a loader, or to write for `ingest`."""
    data = sys.modules.get("torch.utils.data")
    return multiprocessing.current_process().name == WORKER_NAME or bool(data and data.get_worker_info())


def forget_tokenizer_threads() -> None:
    """Turn off Hugging Face tokenizers' threads in a forked worker, which would wait for the parent's for ever."""
    if "tokenizers" in sys.modules:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # It reads this at every call.


def end_with_parent() -> None:
    """Make this worker exit when its parent does. Unlike polling the parent's id, this works through a fork server."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, name="objds-parent", daemon=True).start()


def _forget_all() -> None:
    for lock in (no_fork, _starting_workers):
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    for threads in (_running, _delaying, _forks_waiting):
        threads.clear()
    for instance in list(_instances):
        instance._forget()


def _make_forks_wait() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_before_fork, after_in_parent=_release_after_fork)


def _wait_before_fork() -> None:
    deadline, thread = time.monotonic() + _FORK_SECONDS, threading.get_ident()
    _forks_waiting.add(thread)
    try:
        while (
            no_fork.acquire(timeout=_FORK_SECONDS)
            and set(_delaying) - {thread}
            and time.monotonic() < deadline
        ):
            no_fork.release()  # One of those steps may need it.
            time.sleep(_POLL_SECONDS)
    finally:
        _forks_waiting.discard(thread)


def _release_after_fork() -> None:
    with suppress(RuntimeError):  # The wait for it timed out.
        no_fork.release()


_make_forks_wait()
after_fork(_forget_all)
