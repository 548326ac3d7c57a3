"""A dataset as named arrays, in an HDF5 or .npz file that imports as the same dataset."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from objds.exporters import layout
from objds.exporters.sinks import HDF5Sink, NpzSink
from objds.format.digest import check_stored
from objds.format.snapshot import Snapshot
from objds.schema import DataAttribute, Schema
from objds.sources.reader import Reader
from objds.store import Store
from objds.views.logs import breaks_by_index

Sink = HDF5Sink | NpzSink

SINKS: dict[str, type[Sink]] = {".h5": HDF5Sink, ".hdf5": HDF5Sink, ".hdf": HDF5Sink, ".npz": NpzSink}
_COPY_BYTES = 8 * 2**20


def write_rows(batches: Iterable[list[Any]], schema: Schema, rows: int, sink: Sink) -> None:
    for attribute in schema:
        if attribute.varies:
            sink.create_varying(attribute, rows)
        else:
            sink.create(
                attribute.name, attribute.datatype.exported_dtype, (rows, *filter(None, attribute.shape))
            )
        if shapes := layout.shapes_name(attribute):
            sink.create(shapes, np.dtype("int64"), (rows, len(attribute.shape)))
    for batch in batches:
        for attribute, values in zip(schema, batch, strict=True):
            _append(sink, attribute, values)


def _append(sink: Sink, attribute: DataAttribute, values: Any) -> None:
    dtype = attribute.datatype.exported_dtype
    if not attribute.varies:
        sink.append(attribute.name, values.view(dtype))
    elif attribute.datatype.is_blob:
        if attribute.datatype.needs_earlier_rows:
            values = attribute.datatype.encode_rows(values, False)
        encoded = (value.encode() if isinstance(value, str) else value for value in values)
        sink.append_varying(attribute, [np.frombuffer(value, dtype) for value in encoded])
    else:
        sink.append_varying(attribute, [value.reshape(-1).view(dtype) for value in values])
        if shapes := layout.shapes_name(attribute):
            sink.append(shapes, np.array([value.shape for value in values], "int64"))


def write_files(snapshot: Snapshot, store: Store, sink: Sink, scratch: Path) -> None:
    for index, file in enumerate(snapshot.files.values()):
        sink.create(layout.file_name(index), np.dtype("uint8"), (file.size,))
        # A sink can't take back what turns out to be wrong.
        with tempfile.TemporaryFile(dir=scratch) as copy:
            check_stored(store, file.key, file.size, file.digest, copy)
            while piece := copy.read(_COPY_BYTES):
                sink.append(layout.file_name(index), np.frombuffer(piece, "uint8"))


def write_manifest(reader: Reader, schema: Schema, with_logs: bool, sink: Sink) -> None:
    logs = [[name, rows[0], rows[1]] for name, rows in reader.logs.items()] if with_logs else []
    breaks = breaks_by_index(reader.view, with_logs)
    anchor_sets = list(reader.anchor_names) if with_logs else []
    for index, name in enumerate(anchor_sets):
        _write_whole(sink, layout.anchors_name(index), np.asarray(reader.anchors(name), "int64"))
    files = reader.get_filetype_list
    speaks_for_itself = all(
        not one.varies and one.dtype == one.datatype.exported_dtype and "/" not in one.name for one in schema
    )
    if logs or len(breaks.starts) or files or not speaks_for_itself or not schema:
        manifest = {
            "version": layout.VERSION,
            "rows": len(reader),
            "attributes": [attribute.to_dict() for attribute in schema],
            "logs": logs,
            "breaks": layout.listed(breaks),
            "anchors": anchor_sets,
            "files": files,
        }
        _write_whole(sink, layout.MANIFEST, np.frombuffer(json.dumps(manifest).encode(), "uint8"))


def _write_whole(sink: Sink, name: str, values: np.ndarray) -> None:
    sink.create(name, values.dtype, values.shape)
    sink.append(name, values)
