"""The names of the latest evicted files, from which readers learn which of their maps to drop."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from objds.cache.folder import CacheFolder
from objds.format.keys import new_id
from objds.process import after_fork, no_fork

_FILE = "evictions"
_LINES = 256
# In a tight cache each download waits for an evicted map to go, so after an eviction the next looks come sooner.
_WATCH_SECONDS, _ALERT_WATCH_SECONDS, _ALERT_SECONDS = 0.04, 0.005, 0.25


def announce(folder: CacheFolder, names: list[str]) -> None:
    """Record these evictions. Hold the folder's lock."""
    lines = [*_lines(folder), *(f"{new_id()} {name}" for name in names)]
    with open(folder.at(_FILE), "w", encoding="utf-8") as file:
        file.write("\n".join(lines[-_LINES:]))


class Evictions:
    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._seen = _lines(folder)[-1:]

    def news(self) -> set[str] | None:
        """What was evicted since the last call, or None if that was more than the file holds."""
        lines = _lines(self._folder)
        if not lines:  # Or it is being rewritten.
            return set()
        seen, self._seen = self._seen, lines[-1:]
        if seen and seen[0] in lines:
            lines = lines[lines.index(seen[0]) + 1 :]
        elif seen or len(lines) == _LINES:
            return None
        return {line.partition(" ")[2] for line in lines}


Listener = Callable[[set[str] | None], None]

_listeners: dict[str, set[Listener]] = {}
after_fork(_listeners.clear)


def watch(folder: CacheFolder, listener: Listener) -> None:
    """Call `listener` with the `news` of evictions, until `unwatch`. All readers of a folder share one thread."""
    with no_fork:
        if folder.path not in _listeners:
            _listeners[folder.path] = set()
            arguments = folder.path, Evictions(folder)
            threading.Thread(target=_tell, args=arguments, name="objds-evictions", daemon=True).start()
        _listeners[folder.path].add(listener)


def unwatch(folder: CacheFolder, listener: Listener) -> None:
    with no_fork:
        _listeners.get(folder.path, set()).discard(listener)


def _tell(path: str, evictions: Evictions) -> None:
    alert_until = 0.0
    while True:
        time.sleep(_ALERT_WATCH_SECONDS if time.monotonic() < alert_until else _WATCH_SECONDS)
        with no_fork:
            if not _listeners[path]:
                del _listeners[path]
                return
        if (names := evictions.news()) != set():
            alert_until = time.monotonic() + _ALERT_SECONDS
            for listener in _listeners[path].copy():
                listener(names)


def _lines(folder: CacheFolder) -> list[str]:
    with suppress(OSError, ValueError), open(folder.at(_FILE), encoding="utf-8") as file:
        return file.read().splitlines()
    return []
