"""The progress bar of a cold epoch."""

import threading
import time

from objds.fetching.stats import BYTES, Stats
from objds.process import run_between_forks
from objds.progress import is_shown, progress_bar

_POLL_SECONDS = 0.25
_IDLE_SECONDS = 1.5


class DownloadBar:
    """Shows while reads keep waiting. It polls, since workers may do part of the downloads."""

    def __init__(self, label: str, progress: bool | None, stats: Stats) -> None:
        self._label, self._progress, self._stats = label, progress, stats
        self._until = 0.0
        self._showing = threading.Lock()

    def keep_up(self) -> None:
        self._until = time.monotonic() + _IDLE_SECONDS
        if is_shown(self._progress) and self._showing.acquire(blocking=False):
            threading.Thread(target=self._show, name="objds-progress", daemon=True).start()

    def _show(self) -> None:
        with run_between_forks(progress_bar, self._label, None, self._progress) as bar:
            shown = 0
            while time.monotonic() < self._until:
                time.sleep(_POLL_SECONDS)
                bar.update((done := int(self._stats.total(BYTES))) - shown)
                shown = done
        # Otherwise a store that is always a little behind would print a bar again and again.
        time.sleep(_IDLE_SECONDS)
        self._showing.release()
