"""The names of the latest evicted files, from which readers learn which of their maps to drop."""

from contextlib import suppress

from objds.cache.folder import CacheFolder
from objds.format.keys import new_id

_FILE = "evictions"
_LINES = 256


def announce(folder: CacheFolder, names: list[str]) -> None:
    """Under the folder's lock."""
    lines = [*_lines(folder), *(f"{new_id()} {name}" for name in names)]
    with open(folder.at(_FILE), "w", encoding="ascii") as file:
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


def _lines(folder: CacheFolder) -> list[str]:
    with suppress(OSError, ValueError), open(folder.at(_FILE), encoding="ascii") as file:
        return file.read().splitlines()
    return []
