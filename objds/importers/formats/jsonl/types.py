"""The Arrow type that holds JSON values exactly. `JSON` stands for values that stay JSON text."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

JSON = pa.large_string()
"""Text that JSON itself holds has the type `string`."""
EXACT_IN_FLOAT64 = 2**53
_MAX_DEPTH = 16
_MAX_KEYS = 256
"""An object with more is a mapping, such as of words to counts, rather than a record."""


def type_of(values: Sequence[Any], depth: int = 0) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.null()
    if kinds <= {int, float}:
        return _number_type([value for value in values if type(value) is int], float in kinds)
    if kinds == {list} and depth < _MAX_DEPTH:
        return _list_of(type_of(list(chain.from_iterable(filter(None, values))), depth + 1))
    if kinds == {dict} and depth < _MAX_DEPTH:
        records = [value for value in values if value]
        keys = dict.fromkeys(chain.from_iterable(records))
        if len(keys) > _MAX_KEYS:
            return JSON
        return _struct_of({key: type_of([one.get(key) for one in records], depth + 1) for key in keys})
    return pa.string() if kinds == {str} else pa.bool_() if kinds == {bool} else JSON


def wider(one: Any, other: Any) -> Any:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if {one, other} <= {pa.int64(), pa.uint64(), pa.float64()}:
        return pa.float64() if pa.float64() in (one, other) else pa.uint64()
    if pa.types.is_list(one) and pa.types.is_list(other):
        return _list_of(wider(one.value_type, other.value_type))
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        return _struct_of(merged(*({field.name: field.type for field in kind} for kind in (one, other))))
    return JSON


def merged(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {**one, **{name: wider(one.get(name, kind), kind) for name, kind in other.items()}}


def _number_type(integers: list[int], with_floats: bool) -> Any:
    least, most = min(integers, default=0), max(integers, default=0)
    if with_floats:
        return pa.float64() if max(most, -least) <= EXACT_IN_FLOAT64 else JSON
    if least >= -(2**63) and most < 2**63:
        return pa.int64()
    return pa.uint64() if least >= 0 and most < 2**64 else JSON


def _list_of(item: Any) -> Any:
    """Arrow would give every object in a list the keys of all the others."""
    return JSON if item == JSON or pa.types.is_struct(item) else pa.list_(item)


def _struct_of(fields: dict[str, Any]) -> Any:
    has_plain_keys = all(
        key and key.isprintable() and key not in (".", "..") and "/" not in key for key in fields
    )
    is_record = has_plain_keys and len(fields) <= _MAX_KEYS and JSON not in fields.values()
    return pa.struct(fields) if is_record else JSON
