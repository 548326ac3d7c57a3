"""A folder of media as one table: its `metadata.csv`, `.jsonl` or `.parquet` has a row for each file."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.importers.files.endings import KIND_OF
from objds.importers.files.places import Place, SourceFile, absolute, file_size, read_whole, split_ending
from objds.importers.finding import splits
from objds.importers.formats.csv.parts import csv_sources
from objds.importers.formats.jsonl.parts import jsonl_sources
from objds.importers.formats.parquet import parquet_sources
from objds.importers.formats.video.files import leave_out
from objds.importers.formats.video.parts import add_listed_videos
from objds.importers.options import Patterns
from objds.importers.surveying.batches import BATCH_BYTES
from objds.importers.surveying.survey import Survey, reading
from objds.importers.tabular.kinds import is_list, is_text
from objds.importers.tabular.table import ArrowSource, add_sources
from objds.names import composed, listing

_READERS = {".csv": csv_sources, ".jsonl": jsonl_sources, ".parquet": parquet_sources}
_FILE_COLUMN = re.compile(r"(?:(.+)_)?file_name(s?)")


def split_later(tables: Sequence[SourceFile], survey: Survey) -> list[SourceFile]:
    """Where no table is named after a split, the folders of each row's files choose it."""
    if any(table.split or splits.split_of(table.name) for table in tables):
        return list(tables)
    return [table._replace(split=splits.ALL) for table in tables]


def survey_media(tables: Sequence[SourceFile], survey: Survey) -> None:
    if len(endings := {table.path.suffix for table in tables}) > 1:
        raise DataError(
            f"The metadata is in {listing(sorted(endings))} files. Leave all but one kind out with --skip."
        )
    # The names of files are needed whichever attributes are chosen, and `007` is one too.
    options, everything = survey.options, Patterns("--select", None)
    survey.options = replace(options, select=everything)
    survey.declared_types |= {"file_name": "str"}
    sources = _READERS[endings.pop()](tables, survey)
    survey.options = options
    by_origin = {str(table.path): table for table in tables}
    beside = {composed(str(absolute(file.path))): file for file in survey.beside}
    folders = [_Folder(source, by_origin[source.origin], beside, survey) for source in sources]
    add_sources([folder.source() for folder in folders], survey)
    parts, survey.parts, bad = survey.parts, [], []
    for folder, part in zip(folders, parts, strict=True):
        if videos := [one.name for one in part.schema if one.name in folder.videos]:
            bad += add_listed_videos(part, videos, folder.find, survey)
        else:
            survey.parts.append(part)
    leave_out(bad, "videos", survey)
    listed = set().union(*(folder.listed for folder in folders))
    tops = tuple(composed(str(absolute(table.path).parent)) for table in tables)
    survey.skipped += [
        str(file.path) for key, file in beside.items() if file.path not in listed and key.startswith(tops)
    ]


class _Folder:
    """One metadata file. Its rows may name only the files that were found in the sources."""

    def __init__(
        self, rows: ArrowSource, table: SourceFile, beside: dict[str, SourceFile], survey: Survey
    ) -> None:
        self._rows, self._beside, self._survey = rows, beside, survey
        self._top = absolute(table.path).parent
        self._columns = [
            column.name
            for column in rows.schema
            if _FILE_COLUMN.fullmatch(column.name)
            and is_text(column.type.value_type if is_list(column.type) else column.type)
        ]
        if not self._columns:
            raise DataError(
                f"{rows.origin} has no column file_name that holds text. Add one, or leave the file out with --skip."
            )
        self.listed: set[Place] = set()
        self._kinds: dict[str, set[str | None]] = {name: set() for name in self._columns}
        sizes, folders = list[int](), list[str | None]()
        with reading(rows.origin), closing(rows.batches(self._columns)) as batches:
            for records in batches:
                for row in records.select(self._columns).to_pylist():
                    files = list(self._files_in(row, len(sizes)))
                    sizes.append(sum(file_size(file.path) for file in files))
                    folders.append(_split_folder(files[0].name) if files else None)
        self._sizes = np.array(sizes, np.int64)
        self._kept = self._rows_of_split(folders) if table.split == splits.ALL else np.arange(len(sizes))

    def source(self) -> ArrowSource:
        rows, options = self._rows, self._survey.options
        self._renamed = {self._attribute(name): name for name in self._columns}
        if taken := [name for name in self._renamed if name in rows.schema.names]:
            raise DataError(
                f"{rows.origin} has a column {listing(taken)}, as its files are called. Rename it."
            )
        files = [rows.schema.field(column).with_name(name) for name, column in self._renamed.items()]
        others = [
            one for one in rows.schema if one.name not in self._columns or options.select.names(one.name)
        ]
        self._survey.note(f"{listing(self._columns)} names the files. --select can keep it too.")
        features = {name: {"_type": self._kind(column).title()} for name, column in self._renamed.items()}
        self.videos = [
            name
            for name, column in self._renamed.items()
            if self._kind(column) == "video"
            and is_text(rows.schema.field(column).type)
            and kind_of(self._survey.expected_type(name) or "video").needs_earlier_rows
        ]
        """The attributes that become frames. Until then, their values are the names of their files."""
        return replace(
            rows,
            schema=pa.schema([*files, *others], rows.schema.metadata),
            rows=len(self._kept),
            batches=self._batches,
            sample=lambda name: rows.sample(self._renamed.get(name, name)),
            locate=lambda row: self._locate(int(self._kept[row])),
            features=features,
            read_files=self._read,
        )

    def _locate(self, row: int) -> str:
        return self._rows.locate(row) if self._rows.locate else f"row {row:,}"

    def find(self, name: str) -> SourceFile | None:
        *ups, below = posixpath.normpath(name.replace("\\", "/")).split("../")
        top = self._top
        for _ in ups:
            top = top.parent
        return self._beside.get(composed(str(top / below)))

    def _files_in(self, row: dict[str, Any], number: int) -> Iterator[SourceFile]:
        for column, value in row.items():
            for name in filter(None, value if isinstance(value, list) else [value]):
                self._kinds[column].add(kind := KIND_OF.get(split_ending(name)[0]))
                if (file := self.find(name)) is not None and file.path.is_file():
                    self.listed.add(file.path)
                    yield file
                elif not kind_of(kind).is_media or self._survey.options.on_error != "skip":
                    raise DataError(
                        f"{self._rows.origin}, {self._locate(number)}: there is no file {name!r} among the sources. "
                        f"Add it, or remove the row{', or pass --on-error skip' if kind_of(kind).is_media else '.'}"
                    )

    def _kind(self, column: str) -> str:
        kinds = self._kinds[column] or {"image"}
        return (len(kinds) == 1 and next(iter(kinds))) or "file"

    def _attribute(self, column: str) -> str:
        found = _FILE_COLUMN.fullmatch(column)
        assert found
        return found[1] or self._kind(column) + found[2]

    def _rows_of_split(self, folders: list[str | None]) -> np.ndarray:
        """For one table above the folders of several splits."""
        wanted, names = self._survey.options.split, sorted(set(filter(None, folders)))
        if wanted is None and len(names) > 1:
            raise splits.several_splits(names)
        if wanted in (None, splits.ALL):
            return np.arange(len(folders))
        chosen = splits.resolve_split(wanted or "", names)
        return np.flatnonzero([folder == chosen for folder in folders])

    def _batches(self, names: list[str]) -> Iterator[Any]:
        stored = [self._renamed.get(name, name) for name in names]
        done = 0
        with closing(self._rows.batches(list(dict.fromkeys(stored)))) as batches:
            for records in batches:
                kept = self._kept[slice(*self._kept.searchsorted([done, done + records.num_rows]))]
                renamed = pa.record_batch([self._column(records, name) for name in stored], names)
                borders = np.flatnonzero(np.diff(self._sizes[kept].cumsum() // BATCH_BYTES)) + 1
                yield from (renamed.take(rows - done) for rows in np.split(kept, borders) if len(rows))
                done += records.num_rows

    def _column(self, records: Any, name: str) -> Any:
        """An empty cell names no file."""
        column = records.column(name)
        is_name = name in self._columns and is_text(column.type)
        return pc.if_else(pc.equal(column, ""), None, column) if is_name else column

    def _read(self, attribute: str, names: list[str]) -> list[bytes]:
        """A missing image or sound is empty, and so is left out with the other bad ones."""
        if attribute in self.videos:
            return [name.encode() for name in names]
        places = [
            file.path if (file := self.find(name)) and file.path in self.listed else None for name in names
        ]
        present = [place for place in places if place]
        contents = iter(read_whole(present) if present else ())
        return [next(contents) if place else b"" for place in places]


def _split_folder(name: str) -> str | None:
    return next((folder for folder in name.split("/")[:-1] if folder.lower() in splits.SPLIT_OF), None)
