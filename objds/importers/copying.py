"""Feeds the parts' rows, logs and files to a saver."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.importers.batches import BATCH_BYTES, Batch, Cursor, length
from objds.importers.merging import conform
from objds.importers.options import listing
from objds.importers.survey import Part, reading
from objds.progress import progress_bar
from objds.schema import Schema
from objds.store import Bytes
from objds.write.saver import DataSaver

_SAMPLE_BATCHES = 12


def require_distinct_logs(parts: Sequence[Part]) -> None:
    counts = Counter(log.name for part in parts for log in part.logs)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise DataError(f"Several logs would be named {listing(twice)}. Rename their files or groups.")


def total_size(parts: Sequence[Part]) -> int:
    """Where a format doesn't tell sizes, the first rows stand for the others."""
    unknown = [part for part in parts if part.size is None and part.rows]
    sampled_rows = sampled_bytes = 0
    if unknown:
        for count, batch in enumerate(_read(unknown[0]), 1):
            sampled_rows += length(batch)
            sampled_bytes += sum(map(_stored_bytes, batch.values()))
            if count == _SAMPLE_BATCHES or sampled_bytes > BATCH_BYTES:
                break
    guessed = sum(part.rows for part in unknown) * sampled_bytes // max(sampled_rows, 1)
    return guessed + sum(part.size or 0 for part in parts)


def copy_rows(parts: Sequence[Part], schema: Schema, saver: DataSaver, progress: bool | None) -> None:
    with progress_bar("Importing", sum(part.rows for part in parts), progress, unit=" rows") as bar:
        for part in parts:
            _PartCopy(part, schema, saver, bar).run()


def copy_files(files: Mapping[str, Callable[[], Iterable[Bytes]]], saver: DataSaver) -> None:
    for name, contents in files.items():
        with tempfile.TemporaryDirectory(prefix="objds-", ignore_cleanup_errors=True) as folder:
            with reading(f"the file {name!r}"), open(path := Path(folder, "file"), "wb") as file:
                file.writelines(contents())
            saver({name: path}, filetype=True)


class _PartCopy:
    def __init__(self, part: Part, schema: Schema, saver: DataSaver, bar: Any) -> None:
        self._part, self._schema, self._saver, self._bar = part, schema, saver, bar
        self._cursor = Cursor(_read(part))
        self._done = 0
        self._with_saver = False

    def run(self) -> None:
        anchors = {name: _checked_anchors(name, self._part) for name in self._part.anchors}
        try:
            for log in self._part.logs:
                self._save_until(log.start)
                inside = {
                    name: rows[slice(*np.searchsorted(rows, (log.start, log.stop)))] - log.start
                    for name, rows in anchors.items()
                }
                self._saver.append_log(log.name, self._batches_until(log.stop), anchors=inside)
            self._save_until(self._part.rows)
            self._cursor.require_end()
        except DataError as error:
            if self._with_saver:
                raise DataError(
                    f"{self._part.origin}, in the batch from row {self._done:,}: {error}"
                ) from None
            raise

    def _save_until(self, stop: int) -> None:
        for batch in self._batches_until(stop):
            self._saver(batch)

    def _batches_until(self, stop: int) -> Iterator[Batch]:
        for batch in self._cursor.take(stop - self._done):
            self._with_saver = True
            yield conform(batch, self._schema)
            self._with_saver = False
            self._done += length(batch)
            self._bar.update(length(batch))


def _read(part: Part) -> Iterator[Batch]:
    with reading(part.origin):
        yield from part.read()


def _checked_anchors(name: str, part: Part) -> np.ndarray:
    """Grouped by log, and within a log in the order given."""
    with reading(part.origin):
        rows = part.anchors[name]()
    which = np.searchsorted(np.array([log.stop for log in part.logs], "int64"), rows, "right")
    starts = np.array([*(log.start for log in part.logs), 0], "int64")
    outside = (which == len(part.logs)) | (rows < starts[which])
    if outside.any():
        raise DataError(
            f"The anchors {name!r} of {part.origin} include row {rows[outside.argmax()]}, which is in no log. "
            "Rows count from 0. Correct them, or leave them out with --skip."
        )
    return rows if np.all(which[:-1] <= which[1:]) else rows[np.argsort(which, kind="stable")]


def _stored_bytes(values: Any) -> int:
    if isinstance(values, np.ndarray):
        return values.nbytes
    return sum(
        value.nbytes
        if isinstance(value, np.ndarray)
        else len(value if isinstance(value, bytes) else str(value).encode(errors="replace"))
        for value in values
    )
