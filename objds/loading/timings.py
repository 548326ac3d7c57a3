"""Where a loop's time goes."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

CAUSES = STORE, DISK, DECODING, TRANSFORMS, WORKERS = "store", "disk", "decoding", "transforms", "workers"


class Timings:
    """Seconds spent in each stage. Threads add to them without a lock, since a rare lost update hardly shows."""

    def __init__(self) -> None:
        self.in_loop = self.waited = 0.0
        self.busy = dict.fromkeys(CAUSES, 0.0)
        self.threads = 1
        """The number of threads that share the work on batches."""

    def timed(self, cause: str, call: Callable[..., Any], *arguments: Any) -> Any:
        began = perf_counter()
        result = call(*arguments)
        self.busy[cause] += perf_counter() - began
        return result

    def shares(self) -> dict[str, float]:
        """Work that runs ahead of the loop delays it only in part, so the wait is divided in proportion."""
        total = self.in_loop + self.waited
        busy = {
            cause: seconds / (1 if cause in (STORE, WORKERS) else self.threads)
            for cause, seconds in self.busy.items()
        }
        scale = min(1.0, self.waited / (sum(busy.values()) or 1)) / (total or 1)
        shares = {cause: max(0.0, seconds) * scale for cause, seconds in busy.items()}
        return {"seconds": total, "waited": self.waited / (total or 1), **shares}
