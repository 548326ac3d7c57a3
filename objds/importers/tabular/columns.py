"""Plain Arrow types turned into attributes, and their arrays into values."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from objds.datatypes.registry import kind_of
from objds.format.arrays import Ragged, as_bytes
from objds.importers.options import flags
from objds.importers.surveying.batches import RaggedColumn
from objds.importers.surveying.fields import Field
from objds.importers.surveying.survey import Unreadable
from objds.importers.tabular.json_values import json_values, leaf_types
from objds.importers.tabular.kinds import (
    is_binary,
    is_list,
    is_number,
    is_text,
    is_time,
    list_lengths,
    storage,
    storage_type,
)
from objds.importers.tabular.plain import JsonText
from objds.schema import NUMBER_TYPES, DataAttribute

_NAT = np.iinfo(np.int64).min


def is_datetime(type_name: str | None) -> bool:
    return (type_name or "").startswith("datetime64")


def field_for(name: str, kind: Any, wanted: str | None, sample: Callable[[], Any]) -> Field:
    """The field's `convert` takes an Arrow array. It turns missing rows into NaN, zeros or empty values.

    `wanted` is the type that the user or the stored rows give it.
    """
    sizes, leaf = [], kind
    while is_list(leaf):
        sizes.append(leaf.list_size if pa.types.is_fixed_size_list(leaf) else None)
        leaf = leaf.value_type
    if isinstance(kind, JsonText) and kind_of(wanted).is_label:
        return blobs(DataAttribute(name, "str"))
    if wanted != "json":
        if is_number(leaf) and (sizes.count(None) < 2 or _is_rectangular(sample(), len(sizes))):
            return _numbers(name, leaf, tuple(sizes), is_time(leaf) and is_datetime(wanted))
        if pa.types.is_decimal(kind):
            return Field(DataAttribute(name, "str"), lambda array: [one or "" for one in json_values(array)])
        if is_text(kind) or is_binary(kind):
            return blobs(DataAttribute(name, "str" if is_text(kind) else "bytes"))
    times = {path: str(one) for path, one in leaf_types(name, kind) if is_time(one)}
    return Field(DataAttribute(name, "json"), json_values, {"time": times} if times else None)


def extension_meaning(column: Any) -> dict[str, Any]:
    """The names of a tensor's axes, or a period's frequency. pyarrow knows periods only once pandas told it."""
    metadata = column.metadata or {}
    if isinstance(column.type, pa.FixedShapeTensorType) and (names := column.type.dim_names):
        return {"dimensions": [names[axis] for axis in column.type.permutation or range(len(names))]}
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
        return storage_type(other)
    if pa.types.is_list(kind) and is_list(other):
        return pa.list_(kind.value_field.with_type(with_nulls_typed(kind.value_type, other.value_type)))
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        known = {child.name: child.type for child in other}
        return pa.struct([one.with_type(with_nulls_typed(one.type, known.get(one.name))) for one in kind])
    return kind


def arrow_type(attribute: DataAttribute | None) -> Any:
    """An Arrow type that imports as this attribute, if there is one."""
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


def first_null(array: Any) -> int:
    return int(pc.index(array.is_null(), True).as_py())


def _numbers(name: str, leaf: Any, shape: tuple[int | None, ...], has_nat: bool) -> Field:
    stored = np.dtype(f"int{leaf.bit_width}" if is_time(leaf) else _numpy_name(leaf))
    dtype, filler = (np.dtype("int64"), _NAT) if has_nat else (stored, stored.type(0).item())
    attribute = DataAttribute(name, dtype.name, shape)

    def convert(array: Any) -> Any:
        flat, levels = array, []
        for _ in shape:
            levels.append(list_lengths(flat))
            flat = flat.flatten()
            if flat.null_count and (len(levels) < len(shape) or not (dtype.kind == "f" or has_nat)):
                raise _needs_json(name, "has nulls inside its lists")
        if is_time(leaf):
            flat = flat.view(pa.from_numpy_dtype(stored)).cast(pa.from_numpy_dtype(dtype))
        if dtype.kind != "f" and flat.null_count:
            flat = flat.fill_null(filler)
        values = flat.to_numpy(zero_copy_only=False)
        if not shape:
            return values
        if attribute.varies:
            return _split(attribute, values, levels)
        if not array.null_count:
            return values.reshape(len(array), *shape)
        rows = np.zeros((len(array), *map(int, filter(None, shape))), dtype)
        rows[np.asarray(array.is_valid())] = values.reshape(-1, *rows.shape[1:])
        return rows

    return Field(attribute, convert, {"time": str(leaf)} if is_time(leaf) else None)


def _numpy_name(leaf: Any) -> str:
    if pa.types.is_boolean(leaf):
        return "bool"
    return f"float{leaf.bit_width}" if pa.types.is_floating(leaf) else str(leaf)


def _split(attribute: DataAttribute, values: np.ndarray, levels: list[np.ndarray]) -> RaggedColumn:
    found = _row_shapes(levels)
    if found is None:
        raise _needs_json(attribute.name, "has rows whose inner lists differ in length")
    bounds, shapes = found
    for axis, size in enumerate(attribute.shape):
        if size is not None:
            shapes[:, axis] = size
    bounds = bounds * values.itemsize
    return RaggedColumn(attribute, Ragged(as_bytes(values), bounds[:-1], bounds[1:], shapes))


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
        levels.append(list_lengths(array))
        array = array.flatten()
    return _row_shapes(levels) is not None


def _needs_json(name: str, why: str) -> Unreadable:
    return Unreadable(f"{why}. To keep it as it is, pass {flags('--type', [f'{name}=json'])}")


def blobs(attribute: DataAttribute) -> Field:
    """Arrow lays text and bytes out as a shard does."""

    def convert(array: Any) -> RaggedColumn:
        array = storage(array)
        if attribute.datatype.is_text:
            array.validate(full=True)  # Parquet's reader takes any bytes for text.
        array = array.cast(pa.large_string() if is_text(array.type) else pa.large_binary())
        if array.null_count:
            array = array.fill_null("" if is_text(array.type) else b"")
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return RaggedColumn(
            attribute, Ragged(np.frombuffer(data or b"", np.uint8), bounds[:-1], bounds[1:], None)
        )

    return Field(attribute, convert)
