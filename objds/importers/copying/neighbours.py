"""Which of an import's rows follow each other, and the side tables that say so and name its sources."""

import posixpath
from collections.abc import Collection
from itertools import pairwise

import numpy as np

from objds.errors import ConflictError
from objds.format.breaks import Breaks
from objds.format.history import History
from objds.format.imported import Imported
from objds.format.snapshot import snapshot_of
from objds.importers.copying.column_logs import ColumnLogs
from objds.importers.surveying.record import EarlierImports
from objds.importers.surveying.survey import Part, Survey
from objds.schema import Schema
from objds.write.batch import CheckedBatch
from objds.write.logs import LogWriter
from objds.write.saver import DataSaver


class ImportSaver(DataSaver):
    @property
    def side_tables(self) -> LogWriter:
        return self._logs


class Neighbours:
    """Is told of all rows, in the order of the sources. Without a `writer` it only checks."""

    def __init__(self, survey: Survey, schema: Schema, writer: LogWriter | None) -> None:
        self._survey, self._writer = survey, writer
        self._column_logs = ColumnLogs(survey, schema, writer) if survey.options.log_by else None
        self._parts: list[tuple[Part, int]] = []
        """Those that have rows, each with its first. Here and below, rows count those that were left out."""
        self._left_out: list[int] = []
        self._rows = 0

    def add(self, part: Part, kept: CheckedBatch, left_out: Collection[int] = ()) -> None:
        """The next batch of a part, and the places in it of the rows that were left out."""
        if not kept.rows and not left_out:
            return
        if not self._parts or self._parts[-1][0] is not part:
            self._parts.append((part, self._rows))
        for place in sorted(left_out):
            self._left_out.append(self._rows + place)
            if part.files:  # Once it is mended, it is a new file.
                file = part.files[self._rows + place - self._parts[-1][1]]
                _, address = self._survey.taken.sources.get(str(file.path), ("", ""))
                self._survey.taken.files.pop(address, None)
        if self._column_logs:
            self._column_logs.add(part, kept)
        self._rows += kept.rows + len(left_out)

    def finish(self) -> None:
        if self._column_logs:
            self._column_logs.finish()
        if self._writer is None or not self._rows:
            return
        survey, is_shuffled = self._survey, self._survey.options.shuffle is not None
        rows = self._rows - len(self._left_out)
        self._writer.add_tables((Breaks.unordered(rows) if is_shuffled else self._breaks()).tables())
        files = {**survey.stored.past.unlisted_links, **survey.taken.files}
        self._writer.add_tables(Imported(files, None if is_shuffled else survey.taken.time_end).tables())
        if survey.stored.past.store is not None:
            self._writer.conditions.append(self._require_same_past)

    def _breaks(self) -> Breaks:
        """Tables in memory are appended as a saver's batches are, and files have borders."""
        are_files, left_out = bool(self._survey.taken.sources), np.array(self._left_out, np.int64)
        found, borders = [Breaks.at(left_out)], []
        for part, first in self._parts:
            found.append(part.breaks.shifted(first))
            begins_a_log = bool(part.logs) and not part.logs[0].start
            if are_files and not part.continues and not begins_a_log:
                borders.append(first)
            # Where each row is a file, a folder is the run that they may belong to.
            folders = pairwise(posixpath.dirname(str(file.path)) for file in part.files)
            borders += [first + row for row, (one, other) in enumerate(folders, 1) if one != other]
        starts, stops = Breaks.union([*found, Breaks.at(borders), Breaks.at(left_out + 1)])
        return Breaks.of(starts - left_out.searchsorted(starts), stops - left_out.searchsorted(stops))

    def _require_same_past(self, history: History) -> None:
        """Another write may have come between the survey and the commit."""
        stored, then = self._survey.stored, self._survey.stored.past.snapshot
        if history.described_by is None or (then and history.version == then.version):
            return
        now = snapshot_of(history)
        files = EarlierImports(history.store, now).imported.files
        if not self._survey.options.again and not self._survey.taken.files.keys().isdisjoint(files):
            cause = "taken some of the same sources"
        elif self._parts[0][0].continues and then and now.content != then.content:
            cause = "changed the rows that these go on from"
        else:
            return
        raise ConflictError(
            f"Another write to {stored.url} has {cause}, so nothing was published. Run it again."
        )
