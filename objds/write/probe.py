"""A writer's test that its store can create a commit only if it is absent."""

from collections.abc import Callable
from concurrent.futures import Future, wait

from objds.errors import UnavailableError
from objds.format.publish import require_create_if_absent
from objds.store import Store
from objds.threads import DaemonPool, result_of

_TIDY_SECONDS = 1.0


class Probe:
    """Servers are slow to delete, so the test object is removed beside the writer's work."""

    def __init__(self, store: Store) -> None:
        self._store, self._pool = store, DaemonPool(1, "probe")
        self._started: list[Future[None]] = []
        self._removals: list[Future[None]] = []

    def run(self) -> None:
        require_create_if_absent(self._store, self._remove_later)

    def start(self) -> None:
        """Start the test in the background. `require_passed` then gives its result."""
        self._started.append(self._pool.submit(self.run))

    def require_passed(self) -> None:
        for place, test in enumerate(self._started):
            if test.done() and isinstance(test.exception(), UnavailableError):  # The outage may be over.
                self._started[place] = self._pool.submit(self.run)
            result_of(self._started[place])

    def finish(self) -> None:
        """Give the test object's removal a moment, or a process that ends now would leave it behind."""
        wait(self._started, _TIDY_SECONDS)
        wait(list(self._removals), _TIDY_SECONDS)
        self._removals.clear()

    def _remove_later(self, remove: Callable[[], None]) -> None:
        self._removals.append(self._pool.submit(remove))
