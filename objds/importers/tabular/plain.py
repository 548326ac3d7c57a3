"""Arrow's extension types and Hugging Face's features, at any depth, rewritten as plain Arrow arrays."""

import json
import math
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from objds.importers.surveying.huggingface import FILE_TYPES, Features
from objds.importers.surveying.survey import Survey, Unreadable
from objds.importers.tabular.kinds import is_binary, is_file, is_list, is_text, list_lengths, storage

ReadFiles = Callable[[str, list[str]], list[bytes]]
"""Takes an attribute's name and the paths in it, and gives the files' contents."""

_AS_STORED = ("arrow.uuid", "arrow.timestamp_with_offset", "pandas.", "datasets.")


class JsonText(pa.ExtensionType):  # type: ignore[misc]
    """Marks the text that is to be parsed. pyarrow's own type for that is younger than some that we support."""

    def __init__(self) -> None:
        super().__init__(pa.large_string(), "objds.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> "JsonText":
        return cls()


@dataclass(frozen=True)
class Simplifier:
    """Gives numbers, text, `JsonText`, bytes, lists, structs and maps. A file is a struct that holds its bytes."""

    features: Features
    read_files: ReadFiles
    survey: Survey

    def type_of(self, name: str, column: Any) -> Any:
        return self(name, column, pa.nulls(0, column.type)).type

    def __call__(self, name: str, column: Any, array: Any, in_list: bool = False) -> Any:
        """`column` is the array's Arrow field, whose metadata names the extensions that pyarrow doesn't know."""
        kind, extension, array = array.type, extension_of(column), storage(array)
        feature = self.features.get(name, {})
        if isinstance(kind, pa.FixedShapeTensorType):
            return _fixed_tensors(array, kind)
        if extension == "arrow.variable_shape_tensor":
            return _varying_tensors(array, _permutation(column))
        if extension == "arrow.bool8":
            return array.cast(pa.bool_())
        if extension == "arrow.uuid" and in_list:
            return pa.array([one and str(uuid.UUID(bytes=one)) for one in array.to_pylist()], pa.string())
        if is_text(array.type) and (extension == "arrow.json" or feature.get("_type") == "Json"):
            return pa.ExtensionArray.from_storage(JsonText(), array.cast(pa.large_string()))
        if feature.get("_type") in FILE_TYPES and (
            is_file(array.type) or is_text(array.type) or is_binary(array.type)
        ):
            return self._files(name, array)
        self.note_unknown(name, column)
        if is_list(array.type):
            return self._lists(name, array, feature.get("shape") or ())
        if pa.types.is_map(array.type):
            entries = pa.field(name, pa.large_list(array.type.field(0).with_name("item")))
            pairs = self(name, entries, array.cast(entries.type), True)
            keys, items = pairs.flatten().flatten()
            return pa.MapArray.from_arrays(_offsets_with_nulls(pairs), keys, items)
        if pa.types.is_struct(array.type) and array.type.num_fields:
            children = zip(array.type, array.flatten(), strict=True)
            return pa.StructArray.from_arrays(
                [self(f"{name}/{one.name}", one, values, True) for one, values in children],
                [one.name for one in array.type],
                mask=array.is_null(),
            )
        return array

    def note_unknown(self, name: str, column: Any) -> None:
        if (extension := extension_of(column)) and not extension.startswith(_AS_STORED):
            self.survey.note(f"{name!r} has the extension type {extension!r}, and comes as Arrow stores it.")

    def _lists(self, name: str, array: Any, shape: Sequence[int | None]) -> Any:
        """`shape` is that of a feature's arrays, which are the innermost lists."""
        depth, inner = 0, array.type
        while is_list(inner := getattr(inner, "storage_type", inner)):
            depth, inner = depth + 1, inner.value_type
        if depth <= len(shape) and (size := shape[-depth]):
            array = array.cast(pa.list_(array.type.value_field, size))
        if pa.types.is_fixed_size_list(array.type):
            size = array.type.list_size
            values = array.values.slice(array.offset * size, len(array) * size)
            values = self(name, array.type.value_field, values, True)
            return pa.FixedSizeListArray.from_arrays(values, size, mask=_mask(array)) if size else array
        return _lists_of(
            self(name, array.type.value_field, array.flatten(), True), list_lengths(array), array
        )

    def _files(self, name: str, array: Any) -> Any:
        if pa.types.is_struct(array.type):
            children = dict(zip((one.name for one in array.type), array.flatten(), strict=True))
        else:
            children = {"path" if is_text(array.type) else "bytes": array}
        contents, paths = (
            children.get(child, pa.nulls(len(array))).cast(kind)
            for child, kind in (("bytes", pa.large_binary()), ("path", pa.large_string()))
        )
        if len(unread := np.flatnonzero(np.asarray(contents.is_null()) & np.asarray(paths.is_valid()))):
            values = contents.to_pylist()
            for row, data in zip(unread, self.read_files(name, paths.take(unread).to_pylist()), strict=True):
                values[row] = data
            contents = pa.array(values, pa.large_binary())
        return pa.StructArray.from_arrays([contents, paths], ["bytes", "path"], mask=contents.is_null())


def extension_of(column: Any) -> str:
    stated = (column.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return str(getattr(column.type, "extension_name", stated))


def _mask(array: Any) -> Any:
    return array.is_null() if array.null_count else None


def _lists_of(values: Any, lengths: np.ndarray, nulls_of: Any = None) -> Any:
    mask = None if nulls_of is None else _mask(nulls_of)
    return pa.LargeListArray.from_arrays(pa.array(np.append(0, lengths.cumsum())), values, mask=mask)


def _offsets_with_nulls(lists: Any) -> Any:
    offsets = np.append(0, list_lengths(lists).cumsum())
    return pa.array(offsets, pa.int32(), mask=np.append(np.asarray(lists.is_null()), False))


def _fixed_tensors(array: Any, kind: Any) -> Any:
    size, permutation = math.prod(kind.shape), kind.permutation or list(range(len(kind.shape)))
    if not size:
        raise Unreadable(f"has tensors of shape {tuple(kind.shape)}, which hold nothing")
    if np.argsort(permutation).tolist() != list(
        permutation
    ):  # pyarrow writes these one way, and reads them another.
        raise Unreadable(
            f"has tensors with the permutation {permutation}, which Arrow's libraries disagree on. Save them from "
            "np.ascontiguousarray(...)"
        )
    values = array.values.slice(array.offset * size, len(array) * size)
    if permutation != sorted(permutation):
        order = np.arange(len(values)).reshape(-1, *kind.shape).transpose(0, *np.add(permutation, 1))
        values = values.take(order.reshape(-1))
    outer, *inner = [kind.shape[axis] for axis in permutation] or [1]
    for length in reversed(inner):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return pa.FixedSizeListArray.from_arrays(values, outer, mask=_mask(array))


def _permutation(column: Any) -> list[int] | None:
    """pyarrow tells that of a variable-shape tensor only in the type's text."""
    if stated := (column.metadata or {}).get(b"ARROW:extension:metadata"):
        return list(json.loads(stated).get("permutation") or ()) or None
    found = re.search(r"permutation=(\[[0-9,]*\])", str(column.type))
    return list(json.loads(found[1])) if found else None


def _varying_tensors(array: Any, permutation: list[int] | None) -> Any:
    children = dict(zip((one.name for one in array.type), array.flatten(), strict=True))
    values, lengths = children["data"].flatten(), list_lengths(children["data"])
    shapes = np.zeros((len(array), children["shape"].type.list_size), np.int64)
    shapes[np.asarray(array.is_valid())] = np.asarray(children["shape"].flatten()).reshape(
        -1, shapes.shape[1]
    )
    if (shapes < 0).any() or (shapes.prod(axis=1) != lengths).any():
        raise Unreadable("has a tensor whose shape doesn't match its values")
    if permutation and len(array):
        rows = zip(np.split(np.arange(len(values)), lengths.cumsum()[:-1]), shapes, strict=True)
        values = values.take(
            np.concatenate([at.reshape(one).transpose(permutation).ravel() for at, one in rows])
        )
        shapes = shapes[:, permutation]
    for axis in reversed(range(shapes.shape[1])):
        counts = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        values = _lists_of(values, counts, None if axis else array)
    return values
