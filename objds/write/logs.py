"""The side tables of one write: its logs and anchors, and any others."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from objds.datatypes.arrays import to_array
from objds.datatypes.casts import Refused
from objds.errors import ConflictError, DataError
from objds.format.digest import checked_bytes
from objds.format.entries import StoredFile
from objds.format.history import History
from objds.format.logs import ANCHORS, ANCHORS_PER_TABLE, LOGS, MAX_LOG_NAME, NUMBER, encode_logs, read_logs
from objds.format.snapshot import snapshot_of
from objds.write.uploader import Uploader

_LOG_BYTES_PER_TABLE = 2**25


class LogWriter:
    """Uploads side tables as they fill, so that any number of anchors takes bounded memory."""

    def __init__(self, history: History, uploader: Uploader, replaces: bool) -> None:
        """With `replaces`, the stored logs' names are free to use."""
        self._history, self._uploader, self._replaces = history, uploader, replaces
        self._tables: list[StoredFile] = []
        self._names: set[str] = set()
        self._logs: list[tuple[str, int, int]] = []
        self._log_bytes = 0
        self._anchors: dict[str, bytearray] = {}
        self._stored: set[str] = set()
        self._read: set[str] = set()
        self._stored_up_to = 0
        self.conditions: list[Callable[[History], None]] = []
        """Checks of what the tables of `add_tables` assume about the preceding version.

        Each raises if it doesn't hold.
        """

    def is_free(self, name: str) -> bool:
        return name not in self._names and name not in self._stored_names(self._history)

    def require_free(self, name: Any) -> None:
        _require_name("A log's", name)
        if name in self._names:
            raise ConflictError(f"This write has a log named {name!r:.200} already. Give each its own name.")
        if name in self._stored_names(self._history):
            raise ConflictError(
                f"{self._history.store.url()} has a log named {name!r:.200} already. Use another name, or "
                "replace the dataset with refresh=True. A deleted log keeps its name until `compact`."
            )

    def add(self, name: str, start: int, stop: int, anchors: Mapping[str, np.ndarray]) -> None:
        self._names.add(name)
        self._logs.append((name, start, stop))
        self._log_bytes += 24 + 4 * len(name)
        if self._log_bytes >= _LOG_BYTES_PER_TABLE:
            self._upload_logs()
        for label, rows in anchors.items():
            waiting = self._anchors.setdefault(label, bytearray())
            for first in range(0, len(rows), ANCHORS_PER_TABLE):
                more = rows[first : first + ANCHORS_PER_TABLE].astype(NUMBER) + start
                if len(waiting) // NUMBER.itemsize + len(more) > ANCHORS_PER_TABLE:
                    self._upload(ANCHORS + label, bytes(waiting))
                    waiting.clear()
                waiting += more.data

    def add_tables(self, tables: Iterable[tuple[str, bytes]]) -> None:
        """Other side tables, such as breaks, by their names and bytes."""
        for name, data in tables:
            self._upload(name, data)

    def finish(self) -> list[StoredFile]:
        self._upload_logs()
        for label in list(self._anchors):
            self._upload(ANCHORS + label, bytes(self._anchors.pop(label)))
        return self._tables

    def check(self, history: History) -> None:
        """Refuse to follow a commit that took one of this write's names, or that fails a condition."""
        for condition in self.conditions:
            condition(history)
        if self._names and (taken := self._names & self._stored_names(history)):
            raise ConflictError(
                f"Another writer has published a log named {min(taken)!r:.200} to {history.store.url()}, so "
                "nothing of this write was published. Write it again under another name."
            )

    def _stored_names(self, history: History) -> set[str]:
        if self._replaces:
            return set()
        if history.version > self._stored_up_to and history.described_by:
            store = history.store
            tables = {
                file.key: (rows, file) for rows, file in snapshot_of(history).tables if file.name == LOGS
            }
            if not self._read <= tables.keys():  # A refresh or a compaction has done away with some.
                self._stored, self._read = set(), set()
            logs = read_logs(
                [table for key, table in tables.items() if key not in self._read],
                store,
                lambda file: bytes(checked_bytes(store, file.key, file.size, file.digest)),
            )
            self._stored.update(logs.names)
            self._read, self._stored_up_to = set(tables), history.version
        return self._stored

    def _upload_logs(self) -> None:
        if self._logs:
            self._upload(LOGS, encode_logs(self._logs))
            self._logs, self._log_bytes = [], 0

    def _upload(self, name: str, data: bytes) -> None:
        self._tables.append(self._uploader.put_bytes(name, data))


def batches_of(log: str, data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping):
        return iter([data])
    if isinstance(data, str | bytes) or hasattr(data, "shape") or not isinstance(data, Iterable):
        raise DataError(
            f"Log {log!r:.200}: expected a dict from attribute names to arrays, or several such batches, got "
            f"{type(data).__name__}."
        )
    return iter(data)


def parse_anchors(log: str, given: Any) -> dict[str, np.ndarray]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise DataError(
            f"Log {log!r:.200}: anchors is a dict such as {{'train': rows}}, not a {type(given).__name__}."
        )
    anchors = {}
    for label, rows in given.items():
        _require_name("An anchor set's", label)
        try:
            values = to_array(sorted(rows) if isinstance(rows, set | frozenset) else rows)
        except (Refused, TypeError):
            values = np.array(None)
        if (
            values.shape[1:] not in ((), (1,))
            or not values.ndim
            or (values.size and values.dtype.kind not in "iu")
        ):
            raise DataError(
                f"Log {log!r:.200}: the anchors {label!r:.200} must be a flat list of integers, not "
                f"{rows!r:.80}. For a mask, pass numpy.flatnonzero(mask)."
            )
        anchors[label] = values.reshape(-1)
    return anchors


def require_inside(log: str, anchors: Mapping[str, np.ndarray], length: int) -> None:
    for label, rows in anchors.items():
        if len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < length:
            raise DataError(
                f"Log {log!r:.200} has {length:,} rows, and its anchors {label!r:.200} include "
                f"{rows.min() if rows.min() < 0 else rows.max()}. Anchors count from 0 within their log."
            )


def _require_name(whose: str, name: Any) -> None:
    if not isinstance(name, str) or len(name) > MAX_LOG_NAME:
        raise DataError(f"{whose} name is text of up to {MAX_LOG_NAME:,} letters, not {name!r:.80}.")
