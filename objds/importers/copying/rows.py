"""Checks the parts' rows, and feeds them, their logs and their files to a saver."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from objds.datatypes.binary import MediaFile
from objds.datatypes.frames.groups import Frame, RowWriter
from objds.datatypes.sizes import MAX_VALUE_BYTES
from objds.errors import DataError
from objds.format.arrays import Column, Ragged
from objds.importers.copying.media_checks import MediaChecks
from objds.importers.copying.neighbours import ImportSaver, Neighbours
from objds.importers.settling.schemas import conform
from objds.importers.surveying.batches import BATCH_BYTES, BatchCursor, RaggedColumn, RawBatch, length
from objds.importers.surveying.survey import Log, Part, Survey, reading
from objds.names import listing
from objds.progress import progress_bar
from objds.schema import DataAttribute, Schema
from objds.store import Bytes
from objds.write.batch import CheckedBatch, convert_batch
from objds.write.saver import DataSaver
from objds.write.shuffling import Shuffler

_SAMPLE_BATCHES = 12
_SAVERS_WORDS = {
    'Declare another type, or pass cast="unsafe"': "Choose a type that holds it with --type",
    " The batch was not saved.": "",
}


def require_distinct_logs(parts: Sequence[Part]) -> None:
    counts = Counter(log.name for part in parts for log in part.logs)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise DataError(f"Several logs would be named {listing(twice)}. Rename their files or groups.")


def total_size(parts: Sequence[Part]) -> int:
    """The bytes of all parts' values. Where a format doesn't tell them, they are estimated from the first rows."""
    unknown = [part for part in parts if part.size is None and part.rows]
    sampled_rows = sampled_bytes = 0
    if unknown:
        with closing(read_part(unknown[0])) as batches:
            for count, batch in enumerate(batches, 1):
                sampled_rows += length(batch)
                sampled_bytes += sum(map(_stored_bytes, batch.values()))
                if count == _SAMPLE_BATCHES or sampled_bytes > BATCH_BYTES:
                    break
    guessed = sum(part.rows or 0 for part in unknown) * sampled_bytes // max(sampled_rows, 1)
    return guessed + sum(part.size or 0 for part in parts)


def copy_files(files: Mapping[str, Callable[[], Iterable[Bytes]]], saver: DataSaver) -> None:
    for name, contents in files.items():
        with tempfile.TemporaryDirectory(prefix="objds-", ignore_cleanup_errors=True) as folder:
            with reading(f"the file {name!r}"), open(path := Path(folder, "file"), "wb") as file:
                file.writelines(contents())
            saver({name: path}, filetype=True)


class _BadImage(Exception):
    """Ends the saving. The other images are still checked."""


class RowCopy:
    """Copies the parts' rows to a saver. Without a saver it only checks and counts them."""

    def __init__(self, survey: Survey, schema: Schema, saver: ImportSaver | None) -> None:
        self._survey, self._schema = survey, schema
        self._saver: Any = saver
        self._images = MediaChecks(survey)
        self._neighbours = Neighbours(survey, schema, saver.side_tables if saver else None)
        seed = survey.options.shuffle
        self._shuffler = None if seed is None or saver is None else Shuffler(seed, survey.cleanup)
        self._videos = {one.name: RowWriter() for one in schema if one.datatype.needs_earlier_rows}
        self.rows = self.size = 0

    def run(self, progress: bool | None) -> None:
        counts = [part.rows for part in self._survey.parts]
        total = None if None in counts else sum(filter(None, counts))
        with progress_bar(
            "Importing" if self._saver else "Checking", total, progress, unit=" rows"
        ) as self._bar:
            for part in self._survey.parts:
                with closing(read_part(part)) as batches:
                    self._copy(part, BatchCursor(batches))
        self._images.require_none()
        self._neighbours.finish()
        if self._shuffler is not None:
            with progress_bar("Shuffling", self.rows, progress, unit=" rows") as bar:
                for columns in self._shuffler.batches():
                    self._saver(columns)
                    bar.update(columns.rows)

    def _copy(self, part: Part, cursor: BatchCursor) -> None:
        logs = anchors_by_log(part)
        if self._saver is not None and not self._images.refusing:
            try:
                for log, anchors in logs:
                    self._save(self._columns(part, cursor, log.start))
                    batches = self._while_good(self._columns(part, cursor, log.stop))
                    self._saver.append_log(log.name, batches, anchors=anchors)
                self._save(self._columns(part, cursor, part.rows))
            except _BadImage:
                pass
        for _ in self._columns(part, cursor, part.rows):
            pass
        cursor.require_end()

    def _save(self, batches: Iterator[CheckedBatch]) -> None:
        for columns in self._while_good(batches):
            (self._shuffler or self._saver)(columns)

    def _while_good(self, batches: Iterator[CheckedBatch]) -> Iterator[CheckedBatch]:
        for columns in batches:
            if self._images.refusing:
                raise _BadImage
            yield columns

    def _columns(self, part: Part, cursor: BatchCursor, stop: int | None) -> Iterator[CheckedBatch]:
        for batch in cursor.take(None if stop is None else stop - cursor.taken):
            rows = length(batch)
            first_row = cursor.taken - rows
            with _naming(part, first_row):
                columns, left_out = self._converted(conform(batch, self._schema, part), part, first_row)
            self._neighbours.add(part, columns, left_out)
            self.rows += columns.rows
            self.size += sum(map(_column_bytes, columns.columns.values()))
            self._bar.update(rows)
            yield columns

    def _converted(self, batch: RawBatch, part: Part, first_row: int) -> tuple[CheckedBatch, set[int]]:
        images = [attribute for attribute in self._schema if isinstance(attribute.datatype, MediaFile)]
        if bad := {
            row for one in images for row in self._images.bad_rows(batch[one.name], one, part, first_row)
        }:
            kept = [row for row in range(length(batch)) if row not in bad]
            batch = {name: _taken(values, kept) for name, values in batch.items()}
        for name, writer in self._videos.items():
            batch[name] = stored_frames(batch[name], name, writer)
        return _as_columns(batch, self._schema), bad


def stored_frames(frames: Sequence[Any], name: str, writer: RowWriter) -> list[bytes]:
    if not all(isinstance(frame, Frame) and frame.groups for frame in frames):
        raise DataError(f"Attribute {name!r} can't be video: its values are no frames of a video file.")
    return list(map(writer.write, frames))


def converted_batch(batch: RawBatch, schema: Schema, part: Part, first_row: int) -> CheckedBatch:
    with _naming(part, first_row):
        return _as_columns(conform(batch, schema, part), schema)


def anchors_by_log(part: Part) -> Iterator[tuple[Log, dict[str, np.ndarray]]]:
    """Each log with its anchors, which count from its start. They are checked at once."""
    anchors = {name: _checked_anchors(name, part) for name in part.anchors}

    def inside(log: Log) -> dict[str, np.ndarray]:
        return {
            name: rows[slice(*np.searchsorted(rows, (log.start, log.stop)))] - log.start
            for name, rows in anchors.items()
        }

    return ((log, inside(log)) for log in part.logs)


@contextmanager
def _naming(part: Part, first_row: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        cause = str(error)
        for theirs, ours in _SAVERS_WORDS.items():
            cause = cause.replace(theirs, ours)
        raise DataError(f"{part.origin}, in the batch from {part.locate(first_row)}: {cause}") from None


def _as_columns(batch: RawBatch, schema: Schema) -> CheckedBatch:
    packed = {
        name: values.column
        for name, values in batch.items()
        if isinstance(values, RaggedColumn) and len(values.column.data) <= MAX_VALUE_BYTES
    }
    # Images are checked apart, and frames are joined across batches, so they pass as bytes.
    others = tuple(
        DataAttribute(one.name, "bytes") if one.datatype.has_pixels else one
        for one in schema
        if one.name not in packed
    )
    converted = convert_batch({one.name: batch[one.name] for one in others}, others)
    return CheckedBatch(length(batch), {**converted.columns, **packed})


def read_part(part: Part) -> Any:
    with reading(part.origin):
        yield from part.read()


def _taken(values: Any, rows: list[int]) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows]
    listed = list(values)
    return [listed[row] for row in rows]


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


def _column_bytes(column: Column) -> int:
    if isinstance(column, Ragged):
        return int(column.stops[-1] - column.starts[0]) if len(column.starts) else 0
    return column.nbytes


def _stored_bytes(values: Any) -> int:
    if isinstance(values, RaggedColumn | np.ndarray):
        return _column_bytes(values.column if isinstance(values, RaggedColumn) else values)
    return sum(
        value.nbytes
        if isinstance(value, np.ndarray)
        else len(value.groups[-1].body) // value.groups[-1].frames
        if isinstance(value, Frame) and value.groups
        else len(value if isinstance(value, bytes) else str(value))
        for value in values
    )
