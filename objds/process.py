"""State that must not cross a fork or a pickle: sockets, threads, locks and maps."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

no_fork = threading.RLock()
"""Held around short steps that a fork must not cut in half. Forking waits for it."""

_instances: "weakref.WeakSet[PerProcess[Any]]" = weakref.WeakSet()


class PerProcess(Generic[T]):
    """Holds a value that each process makes for itself, on first use. Pickles as empty."""

    def __init__(self) -> None:
        self._forget()
        _instances.add(self)

    def _forget(self) -> None:
        self.value: T | None = None
        self._lock = threading.Lock()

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


def _forget_all() -> None:
    no_fork._at_fork_reinit()  # type: ignore[attr-defined]
    for instance in list(_instances):
        instance._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_forget_all)
