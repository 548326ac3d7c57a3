"""The progress bar of a cold epoch."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from objds.errors import ObjdsError
from objds.fetching.stats import BYTES, Stats
from objds.process import run_between_forks
from objds.progress import is_shown, progress_bar

_POLL_SECONDS = 0.25
_IDLE_SECONDS = 1.5


class DownloadBar:
    """Shows while reads keep waiting. It polls, since other workers and ranks do part of the downloads.

    `missing` gives the bytes that the node's loaders still lack, or None if no loader says what it will read.
    """

    def __init__(
        self, label: str, progress: bool | None, stats: Stats, missing: Callable[[], int | None]
    ) -> None:
        self._label, self._progress, self._stats, self._missing = label, progress, stats, missing
        self._until = 0.0
        self._showing = threading.Lock()

    def keep_up(self) -> None:
        self._until = time.monotonic() + _IDLE_SECONDS
        if is_shown(self._progress) and self._showing.acquire(blocking=False):
            counted = self._stats.total(BYTES)
            threading.Thread(target=self._show, args=[counted], name="objds-progress", daemon=True).start()

    def _show(self, counted: float) -> None:
        with suppress(ObjdsError):  # A read reports what is wrong with the cache.
            total, shown = self._missing(), 0
            progress = self._progress if total != 0 else False
            with run_between_forks(progress_bar, self._label, total, progress) as bar:
                while shown != total and time.monotonic() < self._until:
                    time.sleep(_POLL_SECONDS)
                    done = int(self._stats.total(BYTES) - counted)
                    if total is not None:
                        done = min(total, max(done, shown, total - (self._missing() or 0)))
                    bar.update(done - shown)
                    shown = done
        time.sleep(
            _IDLE_SECONDS
        )  # Or a store that is always a little behind would print a bar for each shard.
        self._showing.release()
