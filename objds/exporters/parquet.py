"""Rows written as Parquet. Import this module only once pyarrow is known to be there."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objds.exporters.values import Batch, portable_numbers
from objds.schema import DataAttribute, Schema

_ROW_GROUP_BYTES = 16 * 2**20
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])  # as Hugging Face stores one


def write_parquet(
    path: Path,
    schema: Schema,
    batches: Iterable[Batch],
    binary: Collection[str],
    classes: Mapping[str, Sequence[str]],
) -> None:
    """`binary` names the `string` attributes that are not text."""

    def table(batch: Batch) -> Any:
        return pa.table({one.name: _column(one, batch[one.name], one.name in binary) for one in schema})

    no_rows = {one.name: np.empty((0, *filter(None, one.shape)), one.dtype) for one in schema}
    no_rows |= {one.name: np.empty(0, object) for one in schema if one.varies}
    columns = table(no_rows).schema.with_metadata(_metadata(schema, classes))
    with pq.ParquetWriter(path, columns, compression="zstd", write_page_checksum=True) as writer:
        pending, size = [], 0
        for batch in batches:
            pending.append(table(batch))
            size += pending[-1].nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(pending))
                pending, size = [], 0
        if pending:
            writer.write_table(pa.concat_tables(pending))


def _metadata(schema: Schema, classes: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Hugging Face's features are the one common way to say that a column holds images or classes."""
    features: dict[str, Any] = {one.name: {"_type": "Image"} for one in schema if one.type == "image"}
    features |= {name: {"_type": "ClassLabel", "names": list(names)} for name, names in classes.items()}
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else {}


def _column(attribute: DataAttribute, values: Any, binary: bool) -> Any:
    if attribute.type == "image":
        parts = [pa.array(values, pa.binary()), pa.nulls(len(values), pa.string())]
        return pa.StructArray.from_arrays(parts, fields=list(_IMAGE))
    if attribute.type == "bytes":
        return pa.array(values, pa.binary())
    if attribute.type in ("str", "json"):
        text = pa.array(values, pa.string())
        marks_json = attribute.type == "json" and hasattr(pa, "json_")  # since pyarrow 19
        return pa.ExtensionArray.from_storage(pa.json_(), text) if marks_json else text
    if attribute.varies:
        shapes = np.array([value.shape for value in values], np.int64).reshape(-1, len(attribute.shape))
        values = np.concatenate([np.empty(0, attribute.dtype), *values], axis=None)
    array = _leaves(values.reshape(-1), binary)
    for axis, size in reversed(list(enumerate(attribute.shape))):
        if size is None:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            array = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), array)
        else:
            array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _leaves(flat: np.ndarray, binary: bool) -> Any:
    if flat.dtype.kind == "S":  # Given the array, pyarrow would end each value at its first NUL.
        return pa.array(flat.tolist(), pa.binary() if binary else pa.string())
    array = pa.array(portable_numbers(flat).reshape(-1))
    return pa.FixedSizeListArray.from_arrays(array, 2) if flat.dtype.kind == "c" else array
