"""Parquet files as parts."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objds.importers.batches import BATCH_BYTES, read_ahead
from objds.importers.finding import SourceFile
from objds.importers.formats.delta import live_files
from objds.importers.places import Place
from objds.importers.recognising import refuse_lookalike
from objds.importers.survey import Survey, reading
from objds.importers.tabular.columns import leaves
from objds.importers.tabular.partitions import constants_of
from objds.importers.tabular.table import ArrowSource, add_sources

_SAMPLE_ROWS = 64
_MOST_ROWS = 2**18
_NANOSECOND_LIMIT = 2**63 // 10**6  # in milliseconds


def survey_parquet(files: Sequence[SourceFile], survey: Survey) -> None:
    declared = None
    if not survey.options.raw:
        files, declared = live_files(files, survey)
    opened = [_ParquetFile(file.path) for file in files]
    stored = survey.stored.meanings
    is_stored_so = any(
        stored.get(name, {}).get("time") == "timestamp[us]" for file in opened for name in file.int96
    )
    if is_stored_so or any(file.overflows_nanoseconds() for file in opened):
        survey.note("Some INT96 times lie outside the years 1677 to 2262, so all come in whole microseconds.")
        opened = [_ParquetFile(file.path, "us") for file in files]
    constants = constants_of(files, survey, declared)
    add_sources([file.source(found) for file, found in zip(opened, constants, strict=True)], survey)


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

    def source(self, constants: dict[str, Any]) -> ArrowSource:
        return ArrowSource(
            str(self._path),
            self._schema,
            self._rows,
            lambda names: read_ahead(self._batches(names)),
            self._sample,
            constants,
            self._nulls,
            is_parquet=True,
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
