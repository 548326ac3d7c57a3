"""The side tables that name logs and anchors. Their rows count from the first row of their commit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from objds.format.digest import damaged
from objds.format.entries import StoredFile
from objds.store import Store

LOGS = "logs"
ANCHORS = "anchors/"
MAX_TABLE_BYTES = 2**26
MAX_LOG_NAME = 4096

_LOGS_PER_TABLE = 2**11  # Of the longest names, half of what a table may hold.
ANCHORS_PER_TABLE = 2**22

NUMBER = np.dtype("<i8")
# File names that aren't valid Unicode reach Python as lone surrogates, and may name logs.
_TEXT = "utf-8", "surrogatepass"

Tables = Iterable[tuple[range, StoredFile]]
Fetch = Callable[[StoredFile], bytes]


class Logs(NamedTuple):
    """Named ranges of rows, in row order. They never overlap."""

    names: list[str]
    starts: np.ndarray
    stops: np.ndarray


def encode_logs(logs: Sequence[tuple[str, int, int]]) -> bytes:
    names = [name.encode(*_TEXT) for name, _, _ in logs]
    records = [(start, stop, len(name)) for (_, start, stop), name in zip(logs, names, strict=True)]
    return b"".join([len(logs).to_bytes(8, "little"), np.array(records, NUMBER).tobytes(), *names])


def encode_tables(logs: Logs, anchors: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, bytes]]:
    """The names and bytes of the tables for a commit that holds all rows."""
    listed = list(zip(logs.names, logs.starts.tolist(), logs.stops.tolist(), strict=True))
    step = _LOGS_PER_TABLE * MAX_LOG_NAME // max([12, *map(len, logs.names)])
    for first in range(0, len(listed), step):
        yield LOGS, encode_logs(listed[first : first + step])
    for name, rows in anchors:
        for first in range(0, max(len(rows), 1), ANCHORS_PER_TABLE):
            yield ANCHORS + name, rows[first : first + ANCHORS_PER_TABLE].astype(NUMBER).tobytes()


def anchor_names(tables: Tables) -> list[str]:
    names = (file.name.removeprefix(ANCHORS) for _, file in tables if file.name.startswith(ANCHORS))
    return list(dict.fromkeys(names))


def read_logs(tables: Tables, store: Store, fetch: Fetch) -> Logs:
    """The logs of these tables, in global rows."""
    names: dict[str, None] = {}
    parts, reached = [np.empty((0, 2), np.int64)], 0
    for rows, file in tables:
        if file.name != LOGS:
            continue
        where = store.url(file.key)
        some, bounds = _parse_logs(bounded(file, where, fetch), len(rows), where)
        expected = len(names) + len(some)
        names.update(dict.fromkeys(some))
        if len(names) < expected:
            raise damaged(where, "it repeats the name of a log")
        parts.append(bounds + rows.start)
        if parts[-1][0, 0] < reached:
            raise damaged(where, "its logs overlap those of the table before it")
        reached = parts[-1][-1, 1]
    starts, stops = np.concatenate(parts).T.copy()
    return Logs(list(names), starts, stops)


def read_anchors(name: str, tables: Tables, logs: Logs, store: Store, fetch: Fetch) -> np.ndarray:
    """One set of anchors, in global rows and in the order saved."""
    parts = [np.empty(0, np.int64)]
    for rows, file in tables:
        if file.name != ANCHORS + name:
            continue
        where = store.url(file.key)
        raw = bounded(file, where, fetch)
        if len(raw) % NUMBER.itemsize:
            raise damaged(where, f"{len(raw):,} bytes are no whole number of anchors")
        anchors = np.frombuffer(raw, NUMBER)
        if len(anchors) and not 0 <= anchors.min() <= anchors.max() < len(rows):
            raise damaged(where, f"it holds an anchor outside the {len(rows):,} rows of its commit")
        parts.append(anchors + rows.start)
        if not lie_within(parts[-1], logs.starts, logs.stops).all():
            raise damaged(where, "it holds an anchor that is in no log")
    return np.concatenate(parts)


def lie_within(rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Whether each row is in one of these ascending ranges."""
    inside: np.ndarray = np.append(starts, np.iinfo(np.int64).max)[stops.searchsorted(rows, "right")] <= rows
    return inside


def bounded(file: StoredFile, where: str, fetch: Fetch) -> bytes:
    if file.size > MAX_TABLE_BYTES:
        raise damaged(
            where, f"it claims {file.size:,} bytes, and such a table has {MAX_TABLE_BYTES:,} at most"
        )
    return fetch(file)


def _parse_logs(raw: bytes, rows: int, where: str) -> tuple[list[str], np.ndarray]:
    count = int.from_bytes(raw[:8], "little")
    text_start = 8 + 3 * NUMBER.itemsize * count
    if not count or text_start > len(raw):
        raise damaged(where, f"{len(raw):,} bytes can't be a table of {count:,} logs")
    records = np.frombuffer(raw, NUMBER, 3 * count, 8).reshape(count, 3)
    edges = np.concatenate([[0], records[:, :2].ravel(), [rows]])
    if (edges[1:] < edges[:-1]).any():
        raise damaged(where, f"its logs overlap, or lie outside the {rows:,} rows of its commit")
    sizes = records[:, 2]
    if not 0 <= sizes.min() <= sizes.max() <= 4 * MAX_LOG_NAME or text_start + sizes.sum() != len(raw):
        raise damaged(where, "the sizes of its names don't add up")
    ends = (text_start + sizes.cumsum()).tolist()
    try:
        return [raw[start:stop].decode(*_TEXT) for start, stop in pairwise([text_start, *ends])], records[
            :, :2
        ]
    except UnicodeDecodeError:
        raise damaged(where, "the name of a log is not UTF-8") from None
