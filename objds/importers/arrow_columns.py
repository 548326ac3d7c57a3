"""Arrow types turned into attributes, and Arrow arrays into their values."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from objds.importers.fields import Field
from objds.importers.options import flags
from objds.importers.survey import Unreadable
from objds.schema import DataAttribute


def field_for(name: str, kind: Any, as_json: bool, sample: Callable[[], Any]) -> Field:
    """The field's `convert` takes an Arrow array. It turns missing rows into NaN, zeros or empty values."""
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise Unreadable("holds tensors whose dimensions are permuted")
        return _numbers(name, kind.value_type, [math.prod(kind.shape)], tuple(kind.shape))
    kind = plain_type(kind)
    sizes, leaf = [], kind
    while _is_list(leaf):
        sizes.append(leaf.list_size if pa.types.is_fixed_size_list(leaf) else None)
        leaf = plain_type(leaf.value_type)
    if not as_json and _is_number(leaf) and (sizes.count(None) < 2 or _is_rectangular(sample(), len(sizes))):
        return _numbers(name, leaf, sizes, tuple(sizes))
    if not as_json and (_is_text(kind) or pa.types.is_decimal(kind)):
        return Field(DataAttribute(name, "str"), lambda array: _filled(array, ""))
    if not as_json and _is_binary(kind):
        return Field(DataAttribute(name, "bytes"), lambda array: _filled(array, b""))
    if not _fits_json(kind):
        raise Unreadable(f"has the type {kind}, which neither an array nor JSON can hold")
    return Field(DataAttribute(name, "json"), lambda array: _json(array.to_pylist(), kind))


def plain_type(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def plain_array(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return plain_array(array.storage)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def first_null(array: Any) -> int:
    return int(pc.index(array.is_null(), True).as_py())


def _numbers(name: str, leaf: Any, sizes: list[int | None], shape: tuple[int | None, ...]) -> Field:
    is_time = pa.types.is_temporal(leaf)
    dtype = np.dtype(f"int{leaf.bit_width}" if is_time else _numpy_name(leaf))
    attribute = DataAttribute(name, dtype.name, shape)

    def convert(array: Any) -> Any:
        present = np.asarray(array.is_valid())
        flat, levels = array, []
        for _ in sizes:
            levels.append(np.asarray(pc.list_value_length(flat).fill_null(0), "int64"))
            flat = plain_array(flat.flatten())
            if flat.null_count and (len(levels) < len(sizes) or dtype.kind != "f"):
                raise _needs_json(name, "has nulls inside its lists")
        flat = flat.view(pa.from_numpy_dtype(dtype)) if is_time else flat
        if dtype.kind != "f":
            flat = flat.fill_null(dtype.type(0).item())
        values = flat.to_numpy(zero_copy_only=False)
        if not sizes:
            return values
        if attribute.varies:
            return _split(attribute, values, levels)
        rows = np.zeros((len(array), *map(int, filter(None, shape))), dtype)
        rows[present] = values.reshape(-1, *rows.shape[1:])
        return rows

    return Field(attribute, convert, {"time": str(leaf)} if is_time else None)


def _numpy_name(leaf: Any) -> str:
    if pa.types.is_boolean(leaf):
        return "bool"
    return f"float{leaf.bit_width}" if pa.types.is_floating(leaf) else str(leaf)


def _split(attribute: DataAttribute, values: np.ndarray, levels: list[np.ndarray]) -> list[np.ndarray]:
    found = _row_shapes(levels)
    if found is None:
        raise _needs_json(attribute.name, "has rows whose inner lists differ in length")
    bounds, shapes = found
    for axis, size in enumerate(attribute.shape):
        if size is not None:
            shapes[:, axis] = size
    is_missing = (shapes.prod(axis=1) != np.diff(bounds)).tolist()  # a null row of a fixed-size list
    empty = np.empty([size or 0 for size in attribute.shape], values.dtype)
    return [
        empty if missing else values[start:stop].reshape(shape)
        for (start, stop), shape, missing in zip(
            pairwise(bounds.tolist()), shapes.tolist(), is_missing, strict=True
        )
    ]


def _row_shapes(levels: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """From the lists' lengths at each depth, each row's bounds among the values, and its shape."""
    bounds = np.arange(len(levels[0]) + 1)
    sizes = []
    for lengths in levels:
        counts = np.diff(bounds)
        first = np.where(counts > 0, np.append(lengths, 0)[bounds[:-1]], 0)
        if not np.array_equal(np.repeat(first, counts), lengths):
            return None
        sizes.append(first)
        bounds = np.append(0, np.cumsum(lengths))[bounds]
    return bounds, np.stack(sizes, axis=1)


def _is_rectangular(array: Any, depth: int) -> bool:
    levels = []
    for _ in range(depth):
        levels.append(np.asarray(pc.list_value_length(array).fill_null(0), "int64"))
        array = plain_array(array.flatten())
    return _row_shapes(levels) is not None


def _needs_json(name: str, why: str) -> Unreadable:
    return Unreadable(f"{why}. To keep it as it is, pass {flags('--type', [f'{name}=json'])}")


def _filled(array: Any, empty: str | bytes) -> list[Any]:
    is_decimal = pa.types.is_decimal(array.type)
    return [empty if value is None else f"{value:f}" if is_decimal else value for value in array.to_pylist()]


def _json(values: list[Any], kind: Any) -> list[Any]:
    if not (pa.types.is_map(kind) and _is_text(kind.key_type)):
        return values
    if any(pairs and len(dict(pairs)) != len(pairs) for pairs in values):
        raise Unreadable("has a map that repeats a key")
    return [None if pairs is None else dict(pairs) for pairs in values]


def _fits_json(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType) and not pa.types.is_nested(kind.storage_type):
        return _is_text(kind.storage_type)
    kind = plain_type(kind)
    if pa.types.is_nested(kind):
        return all(_fits_json(kind.field(index).type) for index in range(kind.num_fields))
    return _is_text(kind) or pa.types.is_null(kind) or (_is_number(kind) and not pa.types.is_temporal(kind))


def _is_any(kind: Any, *names: str) -> bool:
    return any(getattr(pa.types, f"is_{name}", lambda _: False)(kind) for name in names)


def _is_list(kind: Any) -> bool:
    return _is_any(kind, "list", "large_list", "fixed_size_list")


def _is_text(kind: Any) -> bool:
    return _is_any(kind, "string", "large_string", "string_view")


def _is_binary(kind: Any) -> bool:
    return _is_any(kind, "binary", "large_binary", "fixed_size_binary", "binary_view")


def _is_number(kind: Any) -> bool:
    return _is_any(kind, "boolean", "integer", "floating", "timestamp", "date", "time", "duration")
