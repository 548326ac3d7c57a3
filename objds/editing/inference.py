"""Infers attributes from the values that a function returns."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from objds.datatypes.arrays import to_array
from objds.datatypes.casts import Refused
from objds.datatypes.frames.groups import Frame
from objds.datatypes.sizes import is_array, is_sequence, is_sparse
from objds.datatypes.sparse import sparse_name
from objds.errors import DataError, SchemaError
from objds.schema import DataAttribute, Schema, parse_schema
from objds.write.batch import convert_batch


def infer_schema(batch: Mapping[str, Any], source: Schema) -> Schema:
    """The schema of a batch. A source column keeps its attribute where the values say less, as for an image."""
    known = {one.name: one for one in source if one.varies or one.type == "string"}
    return parse_schema([_attribute(name, values, known.get(name)) for name, values in batch.items()])


def _attribute(name: str, values: Any, known: DataAttribute | None) -> DataAttribute:
    inferred = None
    with suppress(Refused, SchemaError):
        inferred = _inferred(name, values)
    is_stacked = inferred is not None and is_array(values) and inferred.type != "string"
    if known is not None and not is_stacked and _suits(known, inferred):
        with suppress(DataError):
            convert_batch({name: values}, (known,))
            return known
    if inferred is None:
        raise DataError(
            f"The type of {name!r} can't be told from {values!r:.80}. Give the config attributes=."
        )
    return inferred


def _suits(known: DataAttribute, inferred: DataAttribute | None) -> bool:
    """Whether the known attribute still fits.

    A function that changed a column's type must not have it converted back.
    """
    return inferred is None or known.type == inferred.type or known.datatype.suits(inferred.datatype)


def _inferred(name: str, values: Any) -> DataAttribute | None:
    if not is_sequence(values):
        return None
    first = values[0] if isinstance(values, list | tuple) and values else values
    if is_sparse(first):
        return DataAttribute(name, sparse_name(first.dtype.name), first.shape[-1])
    if is_array(values) and getattr(values.dtype, "kind", "") not in ("U", "T"):
        array = to_array(values) if getattr(values.dtype, "kind", "") != "S" else values
        return DataAttribute(name, array.dtype, array.shape[1:])
    rows, pillow = list(values), sys.modules.get("PIL.Image")
    for kind, type_name in (
        (str, "str"),
        (bytes | bytearray, "bytes"),
        (Frame, "video"),
        (pillow.Image if pillow else (), "image"),
    ):
        if all(isinstance(row, kind) for row in rows):
            return DataAttribute(name, type_name)
    with suppress(Refused):
        arrays = [to_array(row) for row in rows]
        filled = [one for one in arrays if one.shape != (0,)]  # An empty list has no type, and no dimensions.
        if (
            filled
            and len({one.ndim for one in filled}) == 1
            and all(one.dtype.kind in "biufcV" for one in filled)
        ):
            sizes = zip(*(one.shape for one in filled), strict=True)
            shape = [some[0] if len(set(some)) == 1 else None for some in sizes]
            shape[:1] = [None] if len(filled) < len(arrays) else shape[:1]
            return DataAttribute(name, np.result_type(*{one.dtype for one in filled}), shape)
    return DataAttribute(name, "json")
