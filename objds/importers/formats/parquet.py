"""Parquet files as parts."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objds.importers.files.places import Place, SourceFile
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.surveying.batches import BATCH_BYTES, read_ahead
from objds.importers.surveying.survey import Survey, reading
from objds.importers.tabular.columns import leaves
from objds.importers.tabular.partitions import constants_of
from objds.importers.tabular.table import ArrowSource, add_sources

_SAMPLE_ROWS = 64
_MOST_ROWS = 2**18
_NANOSECOND_LIMIT = 2**63 // 10**6  # in milliseconds


def survey_parquet(files: Sequence[SourceFile], survey: Survey) -> None:
    add_sources(parquet_sources(files, survey), survey)


def parquet_sources(files: Sequence[SourceFile], survey: Survey) -> list[ArrowSource]:
    schemas = [one.schema if (one := survey.declared.get(str(file.path))) else None for file in files]
    opened = [
        _ParquetFile(file.path, "ns" if schema is None else "us")
        for file, schema in zip(files, schemas, strict=True)
    ]
    stored = survey.stored.meanings
    is_stored_so = any(
        stored.get(name, {}).get("time") == "timestamp[us]" for file in opened for name in file.int96
    )
    if any(file.is_in_nanoseconds for file in opened) and (
        is_stored_so or any(file.overflows_nanoseconds() for file in opened)
    ):
        survey.note("Some INT96 times lie outside the years 1677 to 2262, so all come in whole microseconds.")
        opened = [_ParquetFile(file.path, "us") for file in files]
    sources = map(_ParquetFile.source, opened, constants_of(files, survey))
    return [
        one if schema is None else _with_schema(one, schema)
        for one, schema in zip(sources, schemas, strict=True)
    ]


def _with_schema(source: ArrowSource, schema: Any) -> ArrowSource:
    """A Delta table's columns, of which an older file may lack some, or hold narrower types."""
    stored = {column.name: _stored_field(column) for column in schema}

    def conformed(name: str, array: Any) -> Any:
        return array.cast(stored[name].type).view(schema.field(name).type)

    def batches(names: list[str]) -> Iterator[Any]:
        held = [stored[name].name for name in names if stored[name].name in source.schema.names]
        with closing(source.batches(held or source.schema.names[:1])) as found:
            for records in found:
                columns = [
                    records.column(stored[name].name)
                    if stored[name].name in held
                    else pa.nulls(len(records), stored[name].type)
                    for name in names
                ]
                yield pa.record_batch(list(map(conformed, names, columns)), names)

    def sample(name: str) -> Any:
        array = source.sample(stored[name].name) if stored[name].name in source.schema.names else None
        return None if array is None else conformed(name, array)

    absent = [name for name in stored if stored[name].name not in source.schema.names] if source.rows else []
    renamed = any(name != column.name for name, column in stored.items())
    nulls = [*absent, *(() if renamed else source.nulls)]
    return replace(
        source,
        schema=schema.with_metadata(source.schema.metadata or {}),
        batches=batches,
        sample=sample,
        nulls=nulls,
    )


class _ParquetFile:
    def __init__(self, path: Place, int96_unit: str = "ns") -> None:
        self._path, self._int96_unit = path, int96_unit
        try:
            with reading(path), self._open() as opened:
                self._schema, self._rows = opened.schema_arrow, opened.metadata.num_rows
                self._nulls = _known_nulls(opened)
                stored = [opened.schema.column(index) for index in range(len(opened.schema))]
        except ValueError:
            refuse_lookalike(path)
            raise
        self._int96_paths = [leaf.path for leaf in stored if leaf.physical_type == "INT96"]
        self.int96 = [path.split(".list.")[0].replace(".", "/") for path in self._int96_paths]

    @property
    def is_in_nanoseconds(self) -> bool:
        return self._int96_unit == "ns"

    def source(self, constants: Mapping[str, Any]) -> ArrowSource:
        return ArrowSource(
            str(self._path),
            self._schema,
            self._rows,
            lambda names: read_ahead(self._batches(names)),
            self._sample,
            constants,
            self._nulls,
        )

    def overflows_nanoseconds(self) -> bool:
        """pyarrow would let such a time wrap around."""
        if not self._int96_paths:
            return False
        with reading(self._path), self._open("ms") as opened:
            for records in opened.iter_batches(columns=self._int96_paths, use_threads=False):
                for times in (leaf for column in records.columns for leaf in leaves(column)):
                    if pa.types.is_timestamp(times.type):
                        found = times.drop_null().cast(pa.timestamp("ms")).cast(pa.int64()).to_numpy()
                        if np.any(np.abs(found) >= _NANOSECOND_LIMIT):
                            return True
        return False

    @contextmanager
    def _open(self, int96_unit: str | None = None) -> Iterator[Any]:
        settings = {
            "buffer_size": 2**20,
            "pre_buffer": False,
            "page_checksum_verification": True,
            "coerce_int96_timestamp_unit": int96_unit or self._int96_unit,
        }
        place = self._path
        with (
            nullcontext(place) if isinstance(place, Path) else place.open("rb") as file,
            pq.ParquetFile(file, **settings) as opened,
        ):
            yield opened

    def _sample(self, name: str) -> Any:
        with self._open() as opened:
            records = next(opened.iter_batches(_SAMPLE_ROWS, columns=[name], use_threads=False), None)
        return None if records is None else records.column(name)

    def _batches(self, names: list[str]) -> Generator[Any, None, None]:
        with self._open() as opened:
            decoded_bytes = None
            for number in range(opened.num_row_groups):
                if not (group := opened.metadata.row_group(number)).num_rows:
                    continue
                wanted = {
                    "row_groups": [number],
                    "columns": names,
                    "use_threads": isinstance(self._path, Path),
                }
                # The footer's sizes are those of encoded values, which a dictionary makes far smaller.
                if decoded_bytes is None:
                    decoded_bytes = _row_bytes(next(opened.iter_batches(_SAMPLE_ROWS, **wanted)))
                size = max(1, group.total_byte_size // group.num_rows, decoded_bytes)
                for records in opened.iter_batches(max(1, min(BATCH_BYTES // size, _MOST_ROWS)), **wanted):
                    decoded_bytes = _row_bytes(records)
                    yield records


def _row_bytes(records: Any) -> int:
    return int(records.nbytes // max(1, records.num_rows))


def _known_nulls(opened: Any) -> set[str]:
    """Statistics tell of most nulls before anything is read, and of all columns at once."""
    groups = map(opened.metadata.row_group, range(opened.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return {chunk.path_in_schema for chunk in chunks if chunk.statistics and chunk.statistics.null_count}


def _stored_field(column: Any) -> Any:
    """A column of a Delta table as its files name it. With column mapping, those names outlast renaming."""
    kind = column.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_stored_field, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_stored_field(kind.key_field), _stored_field(kind.item_field))
    elif pa.types.is_list(kind):
        kind = pa.list_(_stored_field(kind.value_field))
    name = (column.metadata or {}).get(b"delta.columnMapping.physicalName")
    return pa.field(name.decode() if name else column.name, kind, column.nullable)
