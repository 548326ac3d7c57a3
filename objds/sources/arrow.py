"""Rows as Arrow record batches, for queries and for Parquet. Import this module only once pyarrow is there."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from objds.errors import ConfigError
from objds.format.arrays import Column, Ragged
from objds.format.columns import taken
from objds.schema import DataAttribute
from objds.sources.rows import INDEX_NAME, Rows
from objds.sources.stored_values import stored_batches
from objds.summaries.labels import usable_classes
from objds.views.classes import Classes


def arrow_stream(rows: Rows, with_index: bool) -> Any:
    """A `RecordBatchReader` of the stored values. Nothing is fetched before its first batch is asked for."""
    if rows.transform is not None:
        raise ConfigError(
            "An Arrow stream holds the stored values, which no transform has seen. Query "
            "reader.with_options(transform=None)."
        )
    view, stored = rows.view, rows.attributes
    columns = (columns + [index] * with_index for index, columns in stored_batches(view, stored))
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
    """The classes that Hugging Face's `ClassLabel` accepts: one label a row, and no name twice."""
    single = {attribute.name for attribute in attributes if not attribute.shape}
    return {
        name: names for name, names in classes.items() if name in single and len(set(names)) == len(names)
    }


def _metadata(attributes: Sequence[DataAttribute], classes: Classes) -> dict[str, str]:
    """Schema metadata with Hugging Face's features, the one common way to mark a column as images or classes."""
    features: dict[str, Any] = {
        one.name: {"_type": kind} for one in attributes if (kind := one.datatype.hugging_face)
    }
    features |= {name: {"_type": "ClassLabel", "names": names} for name, names in classes.items()}
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else {}


def _no_rows(attribute: DataAttribute) -> Column:
    if not attribute.varies:
        return np.empty((0, *filter(None, attribute.shape)), attribute.dtype)
    bounds = np.empty(0, np.int64)
    shapes = None if attribute.datatype.is_blob else np.empty((0, len(attribute.shape)), np.int64)
    return Ragged(np.empty(0, np.uint8), bounds, bounds, shapes)


def _array(attribute: DataAttribute, column: Column | list[Any], binary: bool, half: bool) -> Any:
    if isinstance(column, list):
        return attribute.datatype.to_arrow(pa, column, binary)
    shapes = np.empty(0)
    if isinstance(column, Ragged):
        data, sizes = _end_to_end(column), column.stops - column.starts
        if attribute.datatype.is_blob:
            return attribute.datatype.to_arrow(pa, _binary(data, sizes), binary)
        assert column.shapes is not None
        shapes = column.shapes.astype(np.int64)
        column = data.view(attribute.dtype)
    if attribute.type == "float16" and not half:
        column = column.astype(np.float32)
    array = attribute.datatype.to_arrow(pa, column.reshape(-1), binary)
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


def _binary(data: np.ndarray, sizes: np.ndarray) -> Any:
    return pa.Array.from_buffers(
        pa.binary(), len(sizes), [None, _offsets(sizes).buffers()[1], pa.py_buffer(data)]
    )
