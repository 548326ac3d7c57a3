"""The side table `sources`: which files imports have taken, and where the last one's time axis ended."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from objds.format.digest import damaged
from objds.format.entries import SOURCES, typed
from objds.format.logs import Fetch, bounded
from objds.format.snapshot import Snapshot
from objds.store import Store

_FILES_PER_TABLE = 2**19


class TimeEnd(NamedTuple):
    """The last row's time, and the usual step between rows if it is known. Both are counts of `units`."""

    units: str
    calendar: str
    last: float
    step: float | None


class Imported(NamedTuple):
    files: Mapping[str, str]
    """Each imported file's state when it was last taken, by the digest of its address."""
    time_end: TimeEnd | None

    def tables(self) -> Iterator[tuple[str, bytes]]:
        """The names and bytes of the side tables that hold it."""
        files, end = iter(self.files.items()), self.time_end and self.time_end._asdict()
        for _ in range(0, max(len(self.files), bool(end)), _FILES_PER_TABLE):
            document = {"files": dict(islice(files, _FILES_PER_TABLE)), "time_end": end}
            yield SOURCES, json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def read_imported(snapshot: Snapshot, store: Store, fetch: Fetch) -> Imported:
    """What all imports into a version have recorded. A time axis has an end only while no other rows follow it."""
    files: dict[str, str] = {}
    end = None
    for rows, file in snapshot.tables:
        if file.name != SOURCES:
            continue
        where = store.url(file.key)
        raw = bounded(file, where, fetch)
        try:
            document = json.loads(raw)
            files |= {address: typed(state, str) for address, state in document["files"].items()}
            if rows and rows.stop == snapshot.contents.stored_rows:
                end = _time_end(document["time_end"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise damaged(where, "it is no list of imported files") from None
    return Imported(files, end)


def _time_end(entry: Any) -> TimeEnd | None:
    if entry is None:
        return None
    step = None if entry["step"] is None else typed(entry["step"], float)
    return TimeEnd(
        typed(entry["units"], str), typed(entry["calendar"], str), typed(entry["last"], float), step
    )
