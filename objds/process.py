"""What must not cross a fork or a pickle: sockets, threads, locks, maps and imports under way."""

import functools
import gc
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
from types import FrameType
from typing import Any, Generic, TypeVar

from objds.locks import reading_lock

T = TypeVar("T")

_FORK_SECONDS = 120.0
_GATE_SECONDS = 2.0
_POLL_SECONDS = 0.002

no_fork = reading_lock()
"""Held around short steps that a fork must not cut in half. Forking waits for it."""

_forking = threading.RLock()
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


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a short stretch of computing. It keeps forks out, whose children would never collect again."""
    with no_fork:
        collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if collecting:
                gc.enable()


def forget_tokenizer_threads() -> None:
    """For a forked worker, in which Hugging Face tokenizers would wait for the parent's threads for ever."""
    if "tokenizers" in sys.modules:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # It reads this at every call.


def end_with_parent() -> None:
    """For a worker. Unlike its parent's id, this also tells when a fork server lies between the two."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, name="objds-parent", daemon=True).start()


def _forget_all() -> None:
    no_fork._at_fork_reinit()  # type: ignore[attr-defined]
    _forking._at_fork_reinit()  # type: ignore[attr-defined]
    for instance in list(_instances):
        instance._forget()


def _between_imports(fork: Callable[[], int]) -> Callable[[], int]:
    """Makes `fork` wait until no thread of ours is importing. The child would wait for that import for ever.

    An at-fork hook can't do this: hooks that were registered later run first, and h5py's and logging's take locks
    that the importing thread may need.
    """

    @functools.wraps(fork)
    def guarded() -> int:
        deadline = time.monotonic() + _FORK_SECONDS
        with _holding(_forking, _FORK_SECONDS), _new_imports_held_back():
            while time.monotonic() < deadline:
                # Let go between tries, because the import may need this lock too.
                with _holding(no_fork, max(0, deadline - time.monotonic())) as held:
                    if held and not _any_of_ours_imports():
                        return fork()
                time.sleep(_POLL_SECONDS)
            warnings.warn(
                f"An objds thread has been importing a module or writing a shard for {_FORK_SECONDS:g} s, so the "
                "process that is forked now may hang. Import what transforms need first, or use spawn.",
                RuntimeWarning,
                stacklevel=2,
            )
            return fork()

    return guarded


@contextmanager
def _holding(lock: Any, seconds: float) -> Iterator[bool]:
    pid, held = os.getpid(), lock.acquire(timeout=seconds)
    try:
        yield held
    finally:
        if held and os.getpid() == pid:  # A child's locks are new.
            lock.release()


@contextmanager
def _new_imports_held_back() -> Iterator[None]:
    """Our other threads start no import meanwhile. Only for a while, since they may hold what others need."""
    machinery: Any = importlib._bootstrap
    load, forked = machinery._find_and_load, threading.Event()
    pid, forker = os.getpid(), threading.get_ident()

    def gate(*arguments: Any) -> Any:
        is_waited_for = no_fork._is_owned() or _is_importing(sys._getframe())  # type: ignore[attr-defined]
        if not is_waited_for and threading.get_ident() in _our_threads() - {forker}:
            forked.wait(_GATE_SECONDS)
        return load(*arguments)

    machinery._find_and_load = gate  # Every import of a module that isn't loaded yet starts here.
    try:
        yield
    finally:
        machinery._find_and_load = load
        if os.getpid() == pid:
            forked.set()


def _our_threads() -> set[int | None]:
    """Not the user's: one of those may spend its whole life inside an import."""
    return {thread.ident for thread in threading.enumerate() if thread.name.startswith("objds-")}


def _any_of_ours_imports() -> bool:
    others = _our_threads() - {threading.get_ident()}
    # On 3.11, a garbage collection that starts while other threads' frames are being read can hang or crash.
    with collector_paused():
        return any(
            _is_importing(frame) for thread, frame in sys._current_frames().items() if thread in others
        )


def _is_importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name not in ("_find_and_load", "_lock_unlock_module"):
        frame = frame.f_back
    return frame is not None


def _release_after_fork() -> None:
    with suppress(RuntimeError):  # The wait for it timed out.
        no_fork.release()


if sys.platform != "win32":
    os.fork = _between_imports(os.fork)
    # For forks that bypass `os.fork`, such as that of a subprocess with a `preexec_fn`.
    os.register_at_fork(
        before=lambda: no_fork.acquire(timeout=_FORK_SECONDS),
        after_in_parent=_release_after_fork,
        after_in_child=_forget_all,
    )
