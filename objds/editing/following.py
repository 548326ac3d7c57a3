"""Carries a view's logs, anchors and breaks through `map`, if the function keeps every row."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from objds.config import DataConfig
from objds.errors import StoreError
from objds.format import keys
from objds.format.breaks import Breaks
from objds.format.entries import Shard, StoredFile
from objds.format.history import History
from objds.format.logs import Logs, anchor_names
from objds.format.refetch import exists
from objds.store import Store
from objds.views.logs import anchors_in, breaks_by_index, logs_by_index
from objds.views.view import View
from objds.write.ingest.records import attempt_for
from objds.write.logs import LogWriter
from objds.write.target import Target
from objds.write.uploader import Uploader


@dataclass
class RowsChanged:
    """A marker object that a worker stores once the function has dropped or multiplied a row.

    Totals can't tell, since a row dropped here and one added there cancel out. It lies among the job's records, so
    a resumed job finds it too.
    """

    store: Store
    key: str
    _is_stored: bool = field(default=False, init=False)

    def set(self) -> None:
        if not self._is_stored:
            self.store.put(self.key, [b""])
            self._is_stored = True

    def is_set(self) -> bool:
        return exists(self.store, self.key)

    def clear(self) -> None:
        with suppress(StoreError):  # A writer need not have the right to delete.
            self.store.delete([self.key])


class MapTarget(Target):
    """Publishes the rows that a function made of a view's, with their side tables."""

    def __init__(self, view: View, config: DataConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self._view = view
        attempt = attempt_for(self.write_id, self.history) if self.write_id else keys.new_id()
        self.rows_changed = RowsChanged(self.store, keys.file_key(attempt, 0))

    def publish(
        self,
        attempt: str,
        shards: Sequence[Shard],
        files: Sequence[StoredFile] = (),
        tables: Sequence[StoredFile] = (),
        check: Callable[[History], None] | None = None,
        extra: dict[str, Any] | None = None,
    ) -> None:
        # Logs get their own attempt id, since everything under the job's is cleaned up with its records.
        writer = LogWriter(self.history, Uploader(self.store, {}), self._refresh)
        rows, has_changed = sum(shard.rows for shard in shards), self.rows_changed.is_set()
        if has_changed or rows != len(self._view):
            writer.add_tables(Breaks.unordered(rows).tables())
        elif rows:
            logs = logs_by_index(self._view)
            writer.add_tables(
                Breaks.union([Breaks.at([0]), breaks_by_index(self._view, logs is not None)]).tables()
            )
            if logs is not None:
                _add_logs(logs, self._view, writer)
        super().publish(attempt, shards, files, [*tables, *writer.finish()], writer.check, extra)
        if has_changed:
            self.rows_changed.clear()


def _add_logs(logs: Logs, view: View, writer: LogWriter) -> None:
    sets = {}
    for name in anchor_names(view.storage.snapshot.tables):
        anchors = view.indices_of(anchors_in(view, name))
        numbers = logs.stops.searchsorted(anchors, "right")
        order = numbers.argsort(kind="stable")
        sets[name] = np.split(anchors[order], numbers[order].searchsorted(np.arange(1, len(logs.names))))
    own = set(logs.names)
    for number, (name, start, stop) in enumerate(
        zip(logs.names, logs.starts.tolist(), logs.stops.tolist(), strict=True)
    ):
        if not writer.is_free(name):  # As when one dataset is mapped into another several times.
            copies = (f"{name}#{copy}" for copy in count(2))
            name = next(one for one in copies if writer.is_free(one) and one not in own)
        writer.add(name, start, stop, {label: rows[number] - start for label, rows in sets.items()})
