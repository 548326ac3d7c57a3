"""Plain Arrow arrays as the Python values of a `json` attribute."""

import base64
import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from objds.importers.surveying.survey import Unreadable
from objds.importers.tabular.kinds import is_binary, is_list, is_text, is_time, list_lengths, storage
from objds.importers.tabular.plain import JsonText


def json_values(array: Any) -> list[Any]:
    """Times are integers and decimals text, as in an attribute of their own. Bytes are base64."""
    if isinstance(array.type, JsonText):
        return _each(_parsed, array.storage)
    array = storage(array)
    kind = array.type
    if pa.types.is_map(kind):
        pairs = array.cast(pa.large_list(kind.field(0).with_name("item")))
        keys, items = map(json_values, pairs.flatten().flatten())
        entries = _split(list(zip(keys, items, strict=True)), pairs)
        return _with_nulls(list(map(_object, entries)) if is_text(kind.key_type) else entries, array)
    if is_list(kind):
        return _with_nulls(_split(json_values(array.flatten()), array), array)
    if pa.types.is_struct(kind):
        names, children = [one.name for one in kind], map(json_values, array.flatten())
        if len(set(names)) < len(names):
            raise Unreadable("has two fields of one name")
        rows = zip(*children, strict=True) if names else [()] * len(array)
        return _with_nulls([dict(zip(names, row, strict=True)) for row in rows], array)
    if pa.types.is_union(kind):
        return [json_values(pa.repeat(one.value, 1))[0] if one.is_valid else None for one in array]
    if is_binary(kind):
        return _each(lambda data: base64.b64encode(data).decode(), array)
    if pa.types.is_decimal(kind):
        return _each("{:f}".format, array)
    if is_time(kind):
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    return list((array.cast(pa.float32()) if pa.types.is_float16(kind) else array).to_pylist())


def leaf_types(name: str, kind: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf of a nested type, with its path. Lists add nothing to the path."""
    if not pa.types.is_nested(kind):
        yield name, kind
    for child in map(kind.field, range(kind.num_fields)):
        yield from leaf_types(f"{name}/{child.name}" if pa.types.is_struct(kind) else name, child.type)


def _each(convert: Callable[[Any], Any], array: Any) -> list[Any]:
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Unreadable(f"is marked as JSON, and holds {text!r:.60}") from None


def _split(values: list[Any], lists: Any) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise([0, *list_lengths(lists).cumsum().tolist()])]


def _with_nulls(values: list[Any], array: Any) -> list[Any]:
    for row in np.flatnonzero(array.is_null()).tolist() if array.null_count else ():
        values[row] = None
    return values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise Unreadable("has a map that repeats a key")
    return found
