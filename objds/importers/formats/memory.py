"""Tables that the caller holds, as parts: Arrow's, pandas', Hugging Face's, and any that export to Arrow."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from objds.errors import ConfigError, DataError, ObjdsError
from objds.importers.finding import splits
from objds.importers.surveying.batches import BATCH_BYTES
from objds.importers.surveying.survey import Survey
from objds.importers.tabular.table import ArrowSource, add_sources, refuse_paths
from objds.names import listing

_SAMPLE_ROWS = 64
_HUGGING_FACE_ROWS = 256


def survey_memory(tables: Sequence[Any], survey: Survey) -> None:
    wanted, sources = survey.options.split, []
    for number, given in enumerate(tables, 1):
        if not isinstance(given, Mapping):
            if wanted not in (None, splits.ALL):
                raise ConfigError(
                    f"split= is for a DatasetDict or for files, not for a {type(given).__name__}."
                )
            chosen = [given]
        elif wanted is None and len(given) > 1:
            raise splits.several_splits(list(given))
        else:
            names = (
                given if wanted in (None, splits.ALL) else [splits.resolve_split(wanted or "", list(given))]
            )
            chosen = [given[name] for name in names]
        for table in chosen:
            origin = f"the {type(table).__name__}" + (f" number {number}" if len(tables) > 1 else "")
            if type(getattr(table, "index", None)).__name__ == "Index" and not _keeps_index(table):
                survey.note("pandas' unnamed index of integers was left out. To keep it, give it a name.")
            if isinstance(shown := getattr(table, "format", None), dict) and shown.get("type") == "custom":
                survey.note(
                    "The rows come as they are stored, without the transform. To apply it, use map()."
                )
            sources.append(_source(table, origin))
    add_sources(sources, survey)


def _source(table: Any, origin: str) -> ArrowSource:
    def converted(make: Callable[[], Any]) -> Any:
        try:
            return make()
        except ObjdsError:
            raise
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            cause = "; ".join(map(str, error.args))
            raise DataError(f"Arrow can't hold {origin}: {cause:.300}. Give each column one type.") from error

    schema, stream = converted(lambda: _opened(table))
    first = converted(lambda: next((records for records in stream if records.num_rows), None))
    if schema is None:
        if first is None:
            raise DataError(f"{origin} has no rows, and declares no columns.")
        schema = first.schema
    unread = chain([] if first is None else [first], stream)  # It may be a stream that can be read only once.

    def batches(_: list[str]) -> Iterator[Any]:
        while (records := converted(lambda: next(unread, None))) is not None:
            yield records

    def sample(name: str) -> Any:
        return None if first is None else first.column(name)[:_SAMPLE_ROWS]

    # A dry run counts the rows itself rather than sampling them, which would use some up.
    return ArrowSource(origin, schema, None, batches, sample, read_files=_read_files)


def _read_files(name: str, paths: list[str]) -> list[bytes]:
    """The caller's own table may name any file."""
    if absent := [path for path in paths if not Path(path).is_file()]:
        refuse_paths(name, absent)
    return [Path(path).read_bytes() for path in paths]


def _opened(table: Any) -> tuple[Any, Iterator[Any]]:
    libraries = {kind.__module__.partition(".")[0] for kind in type(table).__mro__}
    if "pandas" in libraries:
        return _from_pandas(table)
    if "datasets" in libraries:
        return _from_hugging_face(table)
    if isinstance(table, pa.RecordBatch):
        return table.schema, iter([table])
    if hasattr(table, "to_batches"):
        return table.schema, iter(table.to_batches())
    if not hasattr(table, "__arrow_c_stream__"):
        raise ConfigError(f"A {type(table).__name__} is no table. Pass a Table, a DataFrame or a Dataset.")
    reader = pa.RecordBatchReader.from_stream(table)
    return reader.schema, iter(reader)


def _keeps_index(frame: Any) -> bool:
    """An index comes as columns, unless it has no name and only numbers the rows."""
    return any(name is not None for name in frame.index.names) or frame.index.dtype.kind not in "iu"


def _from_pandas(frame: Any) -> tuple[Any, Iterator[Any]]:
    if _keeps_index(frame):
        frame = frame.reset_index(allow_duplicates=True)
    # The levels of a label become groups, as they do from `to_hdf`.
    labels = (label if isinstance(label, tuple) else (label,) for label in frame.columns)
    frame = frame.set_axis(["/".join(filter(None, map(str, label))) for label in labels], axis=1)
    if twice := list(frame.columns[frame.columns.duplicated()]):
        raise DataError(f"The DataFrame has several columns or indexes named {listing(twice)}. Rename them.")
    fields = []
    for place, name in enumerate(frame.columns):
        try:
            fields.append(pa.Schema.from_pandas(frame.iloc[:, [place]], preserve_index=False)[0])
        except pa.ArrowException as error:
            raise ValueError(f"column {name!r}: {error}") from None
    schema = pa.schema(fields)

    def batches() -> Iterator[Any]:
        start, step = 0, _SAMPLE_ROWS
        while start < len(frame):
            piece = pa.Table.from_pandas(frame.iloc[start : start + step], schema, False, nthreads=1)
            yield from piece.to_batches()
            start += step
            step = max(1, min(16 * step, BATCH_BYTES * step // max(1, piece.nbytes)))

    return schema, batches()


def _from_hugging_face(dataset: Any) -> tuple[Any, Iterator[Any]]:
    """Its own iteration keeps to what `select`, `filter` and `shuffle` chose, and decodes nothing."""
    pieces = dataset.with_format("arrow").iter(batch_size=_HUGGING_FACE_ROWS)
    batches = (records for piece in pieces for records in piece.combine_chunks().to_batches())
    if dataset.features is None:
        return None, batches
    features = json.dumps({"info": {"features": dataset.features.to_dict()}})
    return dataset.features.arrow_schema.with_metadata({"huggingface": features}), batches
