"""Parquet files as parts. Import this module only once pyarrow is known to be there."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objds.errors import DataError
from objds.importers.arrow_columns import field_for, first_null, plain_array, plain_type
from objds.importers.batches import BATCH_BYTES, Batch
from objds.importers.fields import Field, FieldPath
from objds.importers.finding import SourceFile
from objds.importers.options import flags
from objds.importers.survey import Array, Survey, Table, Unreadable, reading, row_bytes
from objds.schema import DataAttribute

_MASK_ENDING = "_valid"
_SAMPLE_ROWS = 64
_MOST_ROWS = 16384
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass
class _Column:
    path: FieldPath
    field: Field
    masked: bool

    @property
    def holds_nulls(self) -> bool:
        attribute = self.field.attribute
        return (
            self.masked or attribute.type == "json" or (attribute.dtype.kind == "f" and not attribute.shape)
        )


def survey_parquet(files: Sequence[SourceFile], survey: Survey) -> None:
    partitions = [dict(re.findall(r"([^/=]+)=([^/]*)/", file.name)) for file in files]
    textual = {key for found in partitions for key, text in found.items() if not _INTEGER.fullmatch(text)}
    for file, found in zip(files, partitions, strict=True):
        # Spark and pyarrow keep a partition's column only in the name of its folder.
        constants = {
            unquote(key): unquote(text) if key in textual else int(text) for key, text in found.items()
        }
        with reading(file.path):
            survey.parts.append(_ParquetFile(file, constants, survey).table.part())


class _ParquetFile:
    def __init__(self, file: SourceFile, constants: dict[str, Any], survey: Survey) -> None:
        self._path, self._survey = file.path, survey
        self.table = Table(str(file.path), survey.options)
        self._columns: dict[str, _Column] = {}
        with self._open() as opened:
            schema, metadata = opened.schema_arrow, opened.metadata
            for column in schema:
                self._add((column.name,), column.type, opened)
        self._constants = {
            name: value
            for name, value in constants.items()
            if name not in schema.names and survey.options.wants(name)
        }
        self._refuse_known_nulls(metadata)
        if kept := {key: text for key, text in (schema.metadata or {}).items() if key != b"ARROW:schema"}:
            survey.metadata[str(file.path)] = {
                key.decode(errors="backslashreplace"): text.decode(errors="backslashreplace")
                for key, text in kept.items()
            }
        attributes = tuple(self._attributes())
        size = row_bytes(attributes)
        meanings = {name: one.field.meaning for name, one in self._columns.items() if one.field.meaning}
        rows = metadata.num_rows
        self.table.arrays.append(Array("", attributes, rows, size and size * rows, self._read, meanings))

    def _open(self) -> Any:
        return pq.ParquetFile(
            self._path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )

    def _add(self, path: FieldPath, kind: Any, opened: Any) -> None:
        name, options = "/".join(path), self._survey.options
        as_json = options.types.get(name) == "json"
        if pa.types.is_struct(plain_type(kind)) and not as_json:
            for child in plain_type(kind):
                self._add((*path, child.name), child.type, opened)
        elif options.wants(name):
            with self.table.trying(name):
                if name in self._columns:
                    raise Unreadable("is the name of two columns")
                field = field_for(name, kind, as_json, partial(_sample, opened, path, kind))
                self._columns[name] = _Column(path, field, name in options.mask)

    def _attributes(self) -> Iterator[DataAttribute]:
        for name, column in self._columns.items():
            yield column.field.attribute
            if column.masked:
                yield DataAttribute(name + _MASK_ENDING, "bool")
        for name, value in self._constants.items():
            yield DataAttribute(name, "str" if isinstance(value, str) else "int64")

    def _refuse_known_nulls(self, metadata: Any) -> None:
        """Statistics tell of most nulls before anything is read, and of all columns at once."""
        by_path = {".".join(column.path): name for name, column in self._columns.items()}
        chunks = (
            group.column(index)
            for group in map(metadata.row_group, range(metadata.num_row_groups))
            for index in range(group.num_columns)
        )
        with_nulls = {
            by_path[chunk.path_in_schema]: None
            for chunk in chunks
            if chunk.path_in_schema in by_path and chunk.statistics and chunk.statistics.null_count
        }
        self._accept_nulls(list(with_nulls), "")

    def _accept_nulls(self, names: list[str], where: str) -> None:
        if refused := [name for name in names if not self._columns[name].holds_nulls]:
            raise DataError(
                f"{self._path} has nulls in {refused}{where}. Pass {flags('--mask', refused)} to store zeros "
                f"or empty values there, with a bool attribute NAME{_MASK_ENDING}; or --type NAME=json; or "
                "leave them out with --skip."
            )
        for name in names:
            if not self._columns[name].masked and self._columns[name].field.attribute.type != "json":
                self._survey.note(f"Nulls in {name!r} become NaN. --mask also records where they were.")

    def _read(self, _share: float) -> Iterator[Batch]:
        names = list(dict.fromkeys(column.path[0] for column in self._columns.values()))
        done = 0
        with self._open() as opened:
            for group in range(opened.num_row_groups):
                if not opened.metadata.row_group(group).num_rows:
                    continue
                batches = partial(opened.iter_batches, row_groups=[group], columns=names, use_threads=False)
                for records in batches(_batch_rows(opened.metadata.row_group(group), batches)):
                    yield self._batch(records, done)
                    done += records.num_rows

    def _batch(self, records: Any, first_row: int) -> Batch:
        batch: Batch = {}
        for name, column in self._columns.items():
            array = _pick(records, column.path)
            if array.null_count:
                self._accept_nulls([name], f", first at row {first_row + first_null(array):,}")
            try:
                batch[name] = column.field.convert(array)
            except Unreadable as problem:
                raise DataError(f"{self._path}: {name!r} {problem}") from None
            if column.masked:
                batch[name + _MASK_ENDING] = np.asarray(array.is_valid())
        return batch | {name: [value] * records.num_rows for name, value in self._constants.items()}


def _batch_rows(group: Any, batches: Any) -> int:
    """The footer's sizes are those of encoded values, which a dictionary makes far smaller than in memory."""
    sample = next(batches(_SAMPLE_ROWS))
    size = max(1, group.total_byte_size // group.num_rows, sample.nbytes // sample.num_rows)
    return int(max(1, min(BATCH_BYTES // size, _MOST_ROWS)))


def _pick(records: Any, path: FieldPath) -> Any:
    array = plain_array(records.column(path[0]))
    for name in path[1:]:
        # flatten, unlike field, carries a struct's own nulls down to its fields.
        array = plain_array(array.flatten()[array.type.get_field_index(name)])
    return array


def _sample(opened: Any, path: FieldPath, kind: Any) -> Any:
    records = next(opened.iter_batches(_SAMPLE_ROWS, columns=[path[0]], use_threads=False), None)
    return pa.array([], plain_type(kind)) if records is None else _pick(records, path)
