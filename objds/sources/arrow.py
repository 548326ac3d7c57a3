"""Rows as Arrow record batches, for queries and for Parquet. Import this module only once pyarrow is there."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from objds.errors import ConfigError
from objds.format.arrays import Column, Ragged
from objds.format.columns import taken
from objds.schema import BLOB_TYPES, DataAttribute
from objds.sources.rows import INDEX_NAME, Rows
from objds.sources.stored_values import as_text, portable_numbers, stored_pieces
from objds.summaries.labels import usable_classes
from objds.views.classes import Classes

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])  # as Hugging Face stores one


def arrow_stream(rows: Rows, with_index: bool) -> Any:
    """A `RecordBatchReader` of the stored values. Nothing is fetched before its first batch is asked for."""
    if rows.transform is not None:
        raise ConfigError(
            "An Arrow stream holds the stored values, which no transform has seen. Query "
            "reader.with_options(transform=None)."
        )
    view, stored = rows.view, rows.attributes
    columns = (columns + [index] * with_index for index, columns in stored_pieces(view, stored))
    attributes = stored + [DataAttribute(INDEX_NAME, "int64")] * with_index
    return record_batches(
        attributes, columns, class_labels(attributes, usable_classes(view.storage)), half=False
    )


def record_batches(
    attributes: Sequence[DataAttribute],
    pieces: Iterable[Sequence[Column]],
    classes: Classes,
    binary: Collection[str] = (),
    half: bool = True,
) -> Any:
    """A `RecordBatchReader` of these columns.

    `binary` names the `string` attributes that are not text. Without `half`, float16 comes as float32: DuckDB
    refuses a whole stream for one such column.
    """

    def batch(columns: Iterable[Column]) -> Any:
        pairs = zip(attributes, columns, strict=True)
        return pa.record_batch(
            {one.name: _array(one, column, one.name in binary, half) for one, column in pairs}
        )

    schema = batch(map(_no_rows, attributes)).schema.with_metadata(_metadata(attributes, classes))
    return pa.RecordBatchReader.from_batches(schema, map(batch, pieces))


def class_labels(attributes: Sequence[DataAttribute], classes: Classes) -> Classes:
    """Those that Hugging Face accepts: one label a row, and no name twice."""
    single = {attribute.name for attribute in attributes if not attribute.shape}
    return {
        name: names for name, names in classes.items() if name in single and len(set(names)) == len(names)
    }


def _metadata(attributes: Sequence[DataAttribute], classes: Classes) -> dict[str, str]:
    """Hugging Face's features are the one common way to say that a column holds images or classes."""
    features: dict[str, Any] = {one.name: {"_type": "Image"} for one in attributes if one.type == "image"}
    features |= {name: {"_type": "ClassLabel", "names": names} for name, names in classes.items()}
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else {}


def _no_rows(attribute: DataAttribute) -> Column:
    if not attribute.varies:
        return np.empty((0, *filter(None, attribute.shape)), attribute.dtype)
    bounds = np.empty(0, np.int64)
    shapes = None if attribute.type in BLOB_TYPES else np.empty((0, len(attribute.shape)), np.int64)
    return Ragged(np.empty(0, np.uint8), bounds, bounds, shapes)


def _array(attribute: DataAttribute, column: Column, binary: bool, half: bool) -> Any:
    shapes = np.empty(0)
    if isinstance(column, Ragged):
        data, sizes = _end_to_end(column), column.stops - column.starts
        if column.shapes is None:
            return _blobs(attribute.type, data, sizes)
        shapes = column.shapes.astype(np.int64)
        column = data.view(attribute.dtype)
    if attribute.type == "float16" and not half:
        column = column.astype(np.float32)
    array = _leaves(column.reshape(-1), attribute.name, binary)
    for axis, size in reversed(list(enumerate(attribute.shape))):
        if size is None:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            array = pa.ListArray.from_arrays(_offsets(lengths), array)
        else:
            array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _end_to_end(column: Ragged) -> np.ndarray:
    """The rows' bytes, in their order and with nothing between them."""
    data, starts, stops, _ = column
    if np.array_equal(starts[1:], stops[:-1]):
        return data[starts[0] : stops[-1]] if len(starts) else data[:0]
    copy = taken(column, np.arange(len(starts)))
    assert isinstance(copy, Ragged)
    return copy.data


def _offsets(lengths: np.ndarray) -> Any:
    return pa.array(np.append(0, lengths.cumsum()), pa.int32())


def _blobs(kind: str, data: np.ndarray, sizes: np.ndarray) -> Any:
    array = pa.Array.from_buffers(
        pa.binary(), len(sizes), [None, _offsets(sizes).buffers()[1], pa.py_buffer(data)]
    )
    if kind == "image":
        return pa.StructArray.from_arrays([array, pa.nulls(len(array), pa.string())], fields=list(_IMAGE))
    if kind == "bytes":
        return array
    text = array.cast(pa.string())
    marks_json = kind == "json" and hasattr(pa, "json_")  # since pyarrow 19
    return pa.ExtensionArray.from_storage(pa.json_(), text) if marks_json else text


def _leaves(flat: np.ndarray, name: str, binary: bool) -> Any:
    if flat.dtype.kind == "S":  # Given the array, pyarrow would end each value at its first NUL.
        return pa.array(flat.tolist(), pa.binary()) if binary else pa.array(as_text(flat, name), pa.string())
    array = pa.array(portable_numbers(flat).reshape(-1))
    return pa.FixedSizeListArray.from_arrays(array, 2) if flat.dtype.kind == "c" else array
