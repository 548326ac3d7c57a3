"""NumPy types, as HDF5 and .npy files use them, turned into attributes."""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import h5py
import numpy as np

from objds.importers.surveying.batches import RawBatch, ReadRows, careful_reads, even_reads
from objds.importers.surveying.survey import Array, PartBuilder, Unreadable, row_bytes
from objds.schema import NUMBER_TYPES, DataAttribute

Convert = Callable[[Any], Any]
FieldPath = tuple[str, ...]


class Field(NamedTuple):
    attribute: DataAttribute
    convert: Convert
    meaning: Any = None


@dataclass(frozen=True)
class AsType:
    """The conversion that changes no value."""

    dtype: str

    def __call__(self, block: np.ndarray) -> np.ndarray:
        return block.astype(self.dtype, copy=False)


def add_array(
    table: PartBuilder,
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    opened: Callable[[], AbstractContextManager[ReadRows]],
    *,
    chunk_rows: int = 1,
    special: Mapping[FieldPath, Callable[[str, tuple[int, ...]], Field]] | None = None,
) -> None:
    """Add an array, with an attribute for each wanted field.

    `special` replaces the usual reading of some fields.
    """
    fields: dict[FieldPath, Field] = {}
    found = {"/".join(filter(None, (name, *leaf[0]))): leaf for leaf in _leaves((), dtype, shape[1:])}
    table.options.offer(found)
    for full_name, (path, leaf, leaf_shape) in found.items():
        if table.options.wants(full_name):
            with table.trying(full_name):
                make = (special or {}).get(path)
                fields[path] = make(full_name, leaf_shape) if make else field_for(full_name, leaf, leaf_shape)
    schema = tuple(field.attribute for field in fields.values())
    rows = shape[0] if shape else 0
    stored_bytes = dtype.itemsize * math.prod(shape[1:])
    if any(attribute.varies for attribute in schema):
        stored_bytes += 100  # Python's own cost for each object

    def read(first: int, last: int, share: float) -> Iterator[RawBatch]:
        with opened() as read_rows:

            def batch(start: int, stop: int) -> RawBatch:
                block = read_rows(first + start, first + stop)
                return {f.attribute.name: f.convert(_pick(block, path)) for path, f in fields.items()}

            if dtype.hasobject:
                yield from careful_reads(batch, last - first, share)
            else:
                yield from even_reads(batch, last - first, stored_bytes, share, chunk_rows)

    size = row_bytes(schema)
    meanings = {field.attribute.name: field.meaning for field in fields.values() if field.meaning}
    leaves = {field.attribute.name: (path, field.convert) for path, field in fields.items()}
    size = None if size is None else size * rows
    table.arrays.append(
        Array(
            name,
            schema,
            rows if shape else None,
            size,
            partial(read, 0, rows),
            meanings,
            leaves,
            read_between=read,
        )
    )


def field_for(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Field:
    if 0 in shape:
        raise Unreadable(f"has rows of shape {shape}, which hold nothing")
    if dtype.name in NUMBER_TYPES:
        names = h5py.check_enum_dtype(dtype)
        meaning = {"enum": {label: int(value) for label, value in names.items()}} if names else None
        return Field(DataAttribute(name, dtype.name, shape), AsType(dtype.name), meaning)
    if dtype.kind in "mM":
        return Field(DataAttribute(name, "int64", shape), AsType("int64"), {"time": dtype.name})
    if dtype.kind == "S":
        return Field(DataAttribute(name, "string", shape, dtype.itemsize), AsType(f"S{dtype.itemsize}"))
    if dtype.kind == "U" or h5py.check_string_dtype(dtype):
        if math.prod(shape) == 1:
            return Field(DataAttribute(name, "str"), _flat_list)
        return Field(DataAttribute(name, "json"), lambda block: _texts(block.tolist()))
    if dtype.kind == "V" and math.prod(shape) == 1:
        return Field(DataAttribute(name, "bytes"), _flat_list)
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return _ragged(name, np.dtype(element), shape)
    if h5py.check_ref_dtype(dtype):
        raise Unreadable("holds references to other objects")
    raise Unreadable(f"has the type {dtype}, which objds can't store without loss")


def _ragged(name: str, element: np.dtype[Any], shape: tuple[int, ...]) -> Field:
    if math.prod(shape) != 1:
        raise Unreadable("holds several variable-length arrays in each row")
    if element.base.name not in NUMBER_TYPES:
        raise Unreadable(f"holds variable-length arrays of {element}, not of numbers")

    def convert(block: np.ndarray) -> list[np.ndarray]:
        return [
            ragged_value(value, element.base)
            .astype(element.base.name, copy=False)
            .reshape(-1, *element.shape)
            for value in block.reshape(-1)
        ]

    return Field(DataAttribute(name, element.base.name, (None, *element.shape)), convert)


def ragged_value(value: np.ndarray, stored: np.dtype[Any]) -> np.ndarray:
    """One variable-length array as h5py gave it, in the byte order that it really has."""
    return value if stored.isnative or _h5py_orders_ragged() else value.view(stored)


@cache
def _h5py_orders_ragged() -> bool:
    """h5py 3.16 calls such arrays native, but leaves their bytes in the file's order."""
    with h5py.File(io.BytesIO(), "w") as file:
        probe = file.create_dataset("probe", (1,), h5py.vlen_dtype(np.dtype("int32").newbyteorder()))
        probe[0] = [1, 2]
        return bool(probe[0][0] == 1)


def _leaves(
    path: FieldPath, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Iterator[tuple[FieldPath, np.dtype[Any], tuple[int, ...]]]:
    while dtype.shape:
        dtype, shape = dtype.base, shape + dtype.shape
    if dtype.names is None:
        yield path, dtype, shape
    for name in dtype.names or ():
        yield from _leaves((*path, name), dtype[name], shape)


def _pick(block: np.ndarray, path: FieldPath) -> np.ndarray:
    for name in path:
        block = block[name]
    return block


def _flat_list(block: np.ndarray) -> Any:
    return block.reshape(-1).tolist()


def _texts(value: Any) -> Any:
    if isinstance(value, list):
        return [_texts(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
