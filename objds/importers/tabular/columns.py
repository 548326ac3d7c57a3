"""Arrow types turned into attributes, and Arrow arrays into their values."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from objds.format.arrays import Ragged, as_bytes
from objds.importers.batches import Packed
from objds.importers.fields import Field
from objds.importers.options import flags
from objds.importers.survey import Unreadable
from objds.schema import NUMBER_TYPES, DataAttribute


def field_for(
    name: str, kind: Any, as_json: bool, sample: Callable[[], Any], shape: Sequence[int | None] | None = None
) -> Field:
    """The field's `convert` takes an Arrow array. It turns missing rows into NaN, zeros or empty values.

    `shape` is the one that the source declares for lists whose type fixes none.
    """
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise Unreadable("holds tensors whose dimensions are permuted")
        found = _numbers(name, kind.value_type, [math.prod(kind.shape)], tuple(kind.shape))
        return found._replace(meaning={"dimensions": kind.dim_names}) if kind.dim_names else found
    kind = plain_type(kind)
    sizes, leaf = [], kind
    while _is_list(leaf):
        sizes.append(leaf.list_size if pa.types.is_fixed_size_list(leaf) else None)
        leaf = plain_type(leaf.value_type)
    if not as_json and _is_number(leaf) and shape and len(shape) == len(sizes):
        fixed = leaf
        for size in reversed(shape):
            fixed = pa.list_(fixed, size or -1)
        found = _numbers(name, leaf, list(shape), tuple(shape))
        return found._replace(convert=lambda array: found.convert(array.cast(fixed)))
    if not as_json and _is_number(leaf) and (sizes.count(None) < 2 or _is_rectangular(sample(), len(sizes))):
        return _numbers(name, leaf, sizes, tuple(sizes))
    if not as_json and pa.types.is_decimal(kind):
        return Field(DataAttribute(name, "str"), _decimals)
    if not as_json and (_is_text(kind) or _is_binary(kind)):
        return _blobs(DataAttribute(name, "str" if _is_text(kind) else "bytes"))
    if not _fits_json(kind):
        raise Unreadable(f"has the type {kind}, which neither an array nor JSON can hold")
    return Field(DataAttribute(name, "json"), lambda array: _json(array.to_pylist(), kind))


def json_field(name: str, checked: bool) -> Field:
    """For a column of JSON text."""
    attribute = DataAttribute(name, "json")
    if checked:
        return _blobs(attribute)
    return Field(attribute, lambda array: [json.loads(text or "null") for text in array.to_pylist()])


def extension_meaning(column: Any) -> dict[str, Any]:
    """pandas stores a period as a count of its frequency. pyarrow knows the type only once pandas told it."""
    metadata = column.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return {"period": json.loads(metadata[b"ARROW:extension:metadata"])["freq"]}
    return (
        {"period": column.type.freq} if getattr(column.type, "extension_name", "") == "pandas.period" else {}
    )


def with_nulls_typed(kind: Any, other: Any) -> Any:
    """`kind`, with the types of `other` wherever it has only nulls to tell of its own."""
    if other is None or kind == other:
        return kind
    if pa.types.is_null(kind):
        return plain_type(other)
    if pa.types.is_list(kind) and _is_list(other):
        return pa.list_(kind.value_field.with_type(with_nulls_typed(kind.value_type, other.value_type)))
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        known = {child.name: child.type for child in other}
        return pa.struct([one.with_type(with_nulls_typed(one.type, known.get(one.name))) for one in kind])
    return kind


def arrow_type(attribute: DataAttribute | None) -> Any:
    """One that imports as this attribute, if there is any."""
    if attribute is None or attribute.type not in NUMBER_TYPES:
        return attribute and {"str": pa.string(), "bytes": pa.binary()}.get(attribute.type)
    with suppress(pa.ArrowException):
        kind = pa.from_numpy_dtype(attribute.dtype)
        for size in reversed(attribute.shape):
            kind = pa.list_(kind, size or -1)
        return kind
    return None


def leaves(array: Any) -> Iterator[Any]:
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from leaves(child)
    elif pa.types.is_nested(array.type):
        yield from leaves(array.values)
    else:
        yield array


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
        flat, levels = array, []
        for _ in sizes:
            levels.append(_lengths(flat))
            flat = plain_array(flat.flatten())
            if flat.null_count and (len(levels) < len(sizes) or dtype.kind != "f"):
                raise _needs_json(name, "has nulls inside its lists")
        flat = flat.view(pa.from_numpy_dtype(dtype)) if is_time else flat
        if dtype.kind != "f" and flat.null_count:
            flat = flat.fill_null(dtype.type(0).item())
        values = flat.to_numpy(zero_copy_only=False)
        if not sizes:
            return values
        if attribute.varies:
            return _split(attribute, values, levels)
        if not array.null_count:
            return values.reshape(len(array), *shape)
        rows = np.zeros((len(array), *map(int, filter(None, shape))), dtype)
        rows[np.asarray(array.is_valid())] = values.reshape(-1, *rows.shape[1:])
        return rows

    return Field(attribute, convert, {"time": str(leaf)} if is_time else None)


def _lengths(lists: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0), "int64")


def _numpy_name(leaf: Any) -> str:
    if pa.types.is_boolean(leaf):
        return "bool"
    return f"float{leaf.bit_width}" if pa.types.is_floating(leaf) else str(leaf)


def _split(attribute: DataAttribute, values: np.ndarray, levels: list[np.ndarray]) -> Packed:
    found = _row_shapes(levels)
    if found is None:
        raise _needs_json(attribute.name, "has rows whose inner lists differ in length")
    bounds, shapes = found
    for axis, size in enumerate(attribute.shape):
        if size is not None:
            shapes[:, axis] = size
    bounds = bounds * values.itemsize
    return Packed(attribute, Ragged(as_bytes(values), bounds[:-1], bounds[1:], shapes))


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
        levels.append(_lengths(array))
        array = plain_array(array.flatten())
    return _row_shapes(levels) is not None


def _needs_json(name: str, why: str) -> Unreadable:
    return Unreadable(f"{why}. To keep it as it is, pass {flags('--type', [f'{name}=json'])}")


def _decimals(array: Any) -> list[str]:
    return ["" if value is None else f"{value:f}" for value in array.to_pylist()]


def _blobs(attribute: DataAttribute) -> Field:
    """Arrow lays text and bytes out as a shard does."""

    def convert(array: Any) -> Packed:
        if attribute.datatype.is_text:
            array.validate(full=True)  # Parquet's reader takes any bytes for text.
        array = array.cast(pa.large_string() if _is_text(array.type) else pa.large_binary())
        if array.null_count:
            array = array.fill_null("" if _is_text(array.type) else b"")
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return Packed(attribute, Ragged(np.frombuffer(data or b"", np.uint8), bounds[:-1], bounds[1:], None))

    return Field(attribute, convert)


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
