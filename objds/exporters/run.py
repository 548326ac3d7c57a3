"""export_data: one version of a dataset as one ordinary HDF5, .npz, Parquet or JSON Lines file."""

import json
import os
import tempfile
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from objds.config.data import DataConfig, require_config
from objds.errors import ConfigError, ObjdsWarning, import_extra
from objds.exporters import layout
from objds.exporters.jsonl import write_jsonl
from objds.exporters.sinks import HDF5Sink, NpzSink
from objds.exporters.values import BATCH_BYTES, Batch, binary_strings
from objds.fetching.shards import ShardSet
from objds.format.commit import DATASET
from objds.format.digest import check_stored
from objds.format.snapshot import Snapshot, snapshot_of
from objds.names import listing
from objds.progress import progress_bar
from objds.schema import BLOB_TYPES, DataAttribute
from objds.sources.reader import Reader
from objds.sources.windows.anchors import stretches_of
from objds.store import DEFAULT_TIMEOUT, Store
from objds.store.new_file import new_file
from objds.summaries.labels import usable_classes
from objds.views.classes import CLASSES_FILE, Classes

Sink = HDF5Sink | NpzSink

_SINKS: dict[str, type[Sink]] = {".h5": HDF5Sink, ".hdf5": HDF5Sink, ".hdf": HDF5Sink, ".npz": NpzSink}
_ENDINGS = (*_SINKS, ".parquet", ".jsonl", ".jsonl.gz", ".ndjson")
_MOST_VARYING_ROWS = 16384


def export_data(
    config: DataConfig,
    path: str | os.PathLike[str],
    *,
    version: int | str | None = None,
    overwrite: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> int:
    """Write a dataset to one local file, which appears whole or not at all.

    Args:
        config: The dataset.
        path: Its ending chooses the format. `.h5` and `.npz` hold everything; `.parquet`, `.jsonl` and
            `.jsonl.gz` hold the rows, and a warning names what they leave out.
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
    ending = next((one for one in _ENDINGS if Path(path).name.lower().endswith(one)), None)
    if ending is None:
        raise ConfigError(
            f"The name {os.fspath(path)!r} must end in {', '.join(_ENDINGS)}, to choose the format."
        )
    snapshot = snapshot_of(config.history(timeout), version)
    if snapshot.kind != DATASET:
        raise ConfigError(f"{config.url} is a sample log. Export it with objds.samplelog.export_log.")
    if ending in _SINKS and any(one.name.partition("/")[0] == layout.RESERVED for one in snapshot.schema):
        raise ConfigError(
            f"{config.url} can't be exported: exported files reserve the name {layout.RESERVED!r}."
        )
    config = config.replace(attributes=None)
    with (
        new_file(path, overwrite) as temporary,
        Reader(config, version=snapshot.version, index=True, timeout=timeout, progress=False) as reader,
        closing(_batches(reader, snapshot, progress)) as batches,
    ):
        if ending in _SINKS:
            with closing(_SINKS[ending](temporary)) as sink:
                _write_rows(batches, snapshot, sink)
                _write_rest(reader, snapshot, config.store(timeout), sink, temporary.parent)
                sink.finish()
        else:
            _write_table(reader, snapshot, batches, temporary, ending)
    return snapshot.rows


def _batches(reader: Reader, snapshot: Snapshot, progress: bool | None) -> Generator[Batch, None, None]:
    with progress_bar("Exporting", snapshot.rows, progress, unit=" rows") as bar:
        for start, stop in _runs(reader.view.storage.shards, snapshot):
            yield reader.take(np.arange(start, stop), decode=False)
            bar.update(stop - start)


def _write_table(
    reader: Reader, snapshot: Snapshot, batches: Iterator[Batch], path: Path, ending: str
) -> None:
    files = list(snapshot.files)
    if ending == ".parquet":
        import_extra("pyarrow", "parquet", "Exporting to Parquet")
        from objds.exporters.parquet import write_parquet

        classes = _class_labels(reader)
        write_parquet(path, snapshot.schema, batches, binary_strings(reader), classes)
        if classes and classes == usable_classes(reader.view.storage):
            files.remove(CLASSES_FILE)
    else:
        write_jsonl(path, snapshot.schema, batches, binary_strings(reader))
    others = {"files": files, "logs": list(reader.logs), "anchors": reader.anchor_names}
    if left_out := [f"the {noun} {listing(names, 3)}" for noun, names in others.items() if names]:
        message = (
            f"A {ending} file holds rows, so it leaves out {'; '.join(left_out)}. An .h5 file keeps them."
        )
        warnings.warn(message, ObjdsWarning, stacklevel=3)


def _class_labels(reader: Reader) -> Classes:
    """Those that Hugging Face accepts: one label a row, and no name twice."""
    single = {attribute.name for attribute in reader.attributes if not attribute.shape}
    classes = usable_classes(reader.view.storage)
    return {
        name: names for name, names in classes.items() if name in single and len(set(names)) == len(names)
    }


def _write_rows(batches: Iterator[Batch], snapshot: Snapshot, sink: Sink) -> None:
    rows = snapshot.rows
    for attribute in snapshot.schema:
        if attribute.varies:
            sink.create_varying(attribute, rows)
        else:
            sink.create(attribute.name, layout.plain_dtype(attribute), (rows, *filter(None, attribute.shape)))
        if shapes := layout.shapes_name(attribute):
            sink.create(shapes, np.dtype("int64"), (rows, len(attribute.shape)))
    for batch in batches:
        for attribute in snapshot.schema:
            _append(sink, attribute, batch[attribute.name])


def _runs(shards: ShardSet, snapshot: Snapshot) -> Iterator[tuple[int, int]]:
    """Ranges of rows that fit in memory. None crosses a shard, which bounds it however uneven the rows are."""
    varies = any(attribute.varies for attribute in snapshot.schema)
    for first, end, size in zip(shards.starts.tolist(), shards.ends.tolist(), shards.row_bytes, strict=True):
        step = max(1, min(int(BATCH_BYTES // size), _MOST_VARYING_ROWS if varies else 2**18))
        for start in range(first, end, step):
            yield start, min(start + step, end)


def _append(sink: Sink, attribute: DataAttribute, values: Any) -> None:
    dtype = layout.plain_dtype(attribute)
    if not attribute.varies:
        sink.append(attribute.name, values.view(dtype))
    elif attribute.type in BLOB_TYPES:
        encoded = (value.encode() if isinstance(value, str) else value for value in values)
        sink.append_varying(attribute, [np.frombuffer(value, dtype) for value in encoded])
    else:
        sink.append_varying(attribute, [value.reshape(-1).view(dtype) for value in values])
        if shapes := layout.shapes_name(attribute):
            sink.append(shapes, np.array([value.shape for value in values], "int64"))


def _write_rest(reader: Reader, snapshot: Snapshot, store: Store, sink: Sink, scratch: Path) -> None:
    stretches = stretches_of(reader.view)
    if reader.logs and len(stretches.starts) > len(reader.logs):
        message = (
            "Rows were deleted from inside logs. The file closes the gaps, so its windows could span them."
        )
        warnings.warn(message, ObjdsWarning, stacklevel=3)
    logs = [[name, rows[0], rows[1]] for name, rows in reader.logs.items()]
    anchor_sets = list(reader.anchor_names)
    for index, name in enumerate(anchor_sets):
        _write_whole(sink, layout.anchors_name(index), np.asarray(reader.anchors(name), "int64"))
    for index, file in enumerate(snapshot.files.values()):
        sink.create(layout.file_name(index), np.dtype("uint8"), (file.size,))
        # A sink can't take back what turns out to be wrong.
        with tempfile.TemporaryFile(dir=scratch) as copy:
            check_stored(store, file.key, file.size, file.digest, copy)
            while piece := copy.read(BATCH_BYTES):
                sink.append(layout.file_name(index), np.frombuffer(piece, "uint8"))
    speaks_for_itself = all(
        not one.varies and one.type != "bfloat16" and "/" not in one.name for one in snapshot.schema
    )
    if logs or snapshot.files or not speaks_for_itself or not snapshot.schema:
        manifest = {
            "version": layout.VERSION,
            "rows": snapshot.rows,
            "attributes": [attribute.to_dict() for attribute in snapshot.schema],
            "logs": logs,
            "anchors": anchor_sets,
            "files": list(snapshot.files),
        }
        _write_whole(sink, layout.MANIFEST, np.frombuffer(json.dumps(manifest).encode(), "uint8"))


def _write_whole(sink: Sink, name: str, values: np.ndarray) -> None:
    sink.create(name, values.dtype, values.shape)
    sink.append(name, values)
