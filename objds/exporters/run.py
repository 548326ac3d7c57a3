"""export_data: one version of a dataset as one ordinary HDF5, .npz, Parquet or JSON Lines file."""

import json
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from objds.config.data import DataConfig, require_config
from objds.errors import ConfigError, ObjdsWarning, RowIndexError, import_extra
from objds.exporters import layout
from objds.exporters.arrays import SINKS, write_files, write_manifest, write_rows
from objds.exporters.destination import Destination, ExportTarget
from objds.exporters.jsonl import write_jsonl
from objds.format.arrays import Column, Ragged
from objds.format.columns import ragged_slice, rows_in
from objds.format.commit import DATASET
from objds.format.snapshot import snapshot_of
from objds.loading.stages.decode import ragged_values
from objds.names import chosen, listing
from objds.progress import progress_bar
from objds.schema import DataAttribute, Schema
from objds.sources.reader import Reader
from objds.sources.stored_values import stored_batches
from objds.store import DEFAULT_TIMEOUT
from objds.summaries.labels import usable_classes
from objds.views.classes import CLASSES_FILE
from objds.views.logs import breaks_by_index

_ENDINGS = (*SINKS, ".parquet", ".jsonl", ".jsonl.gz", ".ndjson")
_MOST_OBJECTS = 16384
_ID_NAME = "row_id"
_BREAKS = "breaks, which no window spans, before the rows"
_MOST_PARQUET_BREAKS = 2**17


def export_data(
    config: DataConfig,
    path: Destination,
    *,
    columns: Sequence[str] | None = None,
    ids: Any = None,
    with_ids: bool = False,
    binary: str | Iterable[str] = (),
    version: int | str | None = None,
    overwrite: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> int:
    """Write a dataset to one file, which appears whole or not at all.

    Args:
        config: The dataset.
        path: A local path, or a URL or `StorageConfig` in a bucket. Its ending chooses the format. `.h5` and
            `.npz` hold everything; `.parquet`, `.jsonl` and `.jsonl.gz` hold the rows, and a warning names what
            they leave out.
        columns: Names, groups or globs of the attributes, in their order. By default all.
        ids: Only the rows with these ids, as `Reader.row_ids` gives them, in this order.
        with_ids: Add each row's id, as the attribute `row_id`.
        binary: The `string` attributes that hold bytes and no text, for Parquet and JSON Lines.
        version: An earlier version or a tag, instead of the latest.
        overwrite: Replace `path` if it exists.
        timeout: Seconds without progress before an error.
        progress: Show a bar; by default, only where a person watches.

    Returns:
        The number of rows.

    Example:
        >>> export_data(DataConfig.from_url("s3://bucket/scans"), "scans.parquet")
    """
    require_config(config)
    target = ExportTarget(path, config)
    ending = next((one for one in _ENDINGS if target.name.lower().endswith(one)), None)
    if ending is None:
        raise ConfigError(
            f"The name {target.name!r} must end in {', '.join(_ENDINGS)}, to choose the format."
        )
    snapshot = snapshot_of(config.history(timeout), version)
    if snapshot.kind != DATASET:
        raise ConfigError(f"{config.url} is a sample log. Export it with objds.samplelog.export_log.")
    config, stored = config.replace(attributes=None), [one.name for one in snapshot.schema]
    binary = chosen("binary", [binary] if isinstance(binary, str) else binary, stored)
    with Reader(
        config, version=snapshot.version, columns=columns, index=True, timeout=timeout, progress=False
    ) as whole:
        reader = whole if ids is None else whole.select(_indices(whole, ids))
        schema = _schema(reader, with_ids, ending in SINKS)
        left_out = (
            {}
            if ids is None and ending in SINKS
            else {"logs": list(whole.logs), "anchors": whole.anchor_names}
        )
        with (
            target.written(overwrite, timeout) as temporary,
            closing(_columns(reader, with_ids, ending not in SINKS, progress)) as pieces,
        ):
            if ending in SINKS:
                with closing(SINKS[ending](temporary)) as sink:
                    write_rows(_values(schema, pieces), schema, len(reader), sink)
                    write_files(snapshot, config.store(timeout), sink, temporary.parent)
                    write_manifest(reader, schema, ids is None, sink)
                    sink.finish()
            elif ending == ".parquet":
                left_out = _write_parquet(temporary, reader, schema, pieces, binary) | left_out
            else:
                write_jsonl(temporary, schema, _values(schema, pieces), binary)
                left_out = {
                    "files": list(snapshot.files),
                    _BREAKS: breaks_by_index(reader.view).starts.tolist(),
                    **left_out,
                }
    if named := [f"the {noun} {listing(names, 3)}" for noun, names in left_out.items() if names]:
        message = f"The file leaves out {'; '.join(named)}. An .h5 file of all rows keeps them."
        warnings.warn(message, ObjdsWarning, stacklevel=2)
    return len(reader)


def _indices(reader: Reader, ids: Any) -> np.ndarray:
    indices = reader.indices_of(ids, missing=-1)
    if (indices < 0).any():
        raise RowIndexError(
            f"Version {reader.version} of {reader.config.url} has no rows with the ids "
            f"{listing(np.ravel(ids)[indices < 0].tolist(), 5)}. Leave them out, or export a version that has them."
        )
    return indices


def _schema(reader: Reader, with_ids: bool, has_layout: bool) -> Schema:
    tops = {attribute.name.partition("/")[0] for attribute in reader.attributes}
    for name in [layout.RESERVED] * has_layout + [_ID_NAME] * bool(with_ids):
        if name in tops:
            raise ConfigError(
                f"{reader.config.url} has an attribute {name!r}, and the exported file reserves that name. Leave "
                "it out of the columns."
            )
    return (*reader.attributes, *[DataAttribute(_ID_NAME, "int64")] * bool(with_ids))


def _columns(
    reader: Reader, with_ids: bool, to_decode: bool, progress: bool | None
) -> Generator[list[Column], None, None]:
    with progress_bar("Exporting", len(reader), progress, unit=" rows") as bar:
        for rows, columns in stored_batches(reader.view, reader.attributes, to_decode):
            yield [*columns, reader.view.storage.ids_of(rows)] if with_ids else columns
            bar.update(len(rows))


def _values(schema: Schema, pieces: Iterable[list[Column]]) -> Iterator[list[Any]]:
    """Batches with an array or a list for each attribute, small enough that their Python objects take little memory."""
    for columns in pieces:
        rows = np.arange(rows_in(columns[0]))
        for start in range(0, len(rows), _MOST_OBJECTS):
            run = slice(start, start + _MOST_OBJECTS)
            yield [
                ragged_values(ragged_slice(column, run), one, rows[run], decode=False)
                if isinstance(column, Ragged)
                else column[run]
                for one, column in zip(schema, columns, strict=True)
            ]


def _write_parquet(
    path: Path, reader: Reader, schema: Schema, pieces: Iterable[list[Column]], binary: list[str]
) -> dict[str, list[Any]]:
    """Returns the files and breaks that it leaves out."""
    import_extra("pyarrow", "parquet", "Exporting to Parquet")
    from objds.exporters.parquet import write_parquet
    from objds.sources.arrow import class_labels, record_batches

    classes = usable_classes(reader.view.storage)
    labels = class_labels(schema, classes)
    breaks = breaks_by_index(reader.view, keeps_logs=False)
    fit = len(breaks.starts) <= _MOST_PARQUET_BREAKS  # Readers limit the size of a footer.
    manifest = {"rows": len(reader), "breaks": layout.listed(breaks)} if fit and len(breaks.starts) else None
    metadata = {layout.PARQUET_KEY: json.dumps(manifest)} if manifest else {}
    write_parquet(path, record_batches(schema, pieces, labels, binary), metadata)
    kept = [CLASSES_FILE] if labels and labels == classes else []
    files = [name for name in reader.get_filetype_list if name not in kept]
    return {"files": files, _BREAKS: [] if fit else breaks.starts.tolist()}
