"""Marks the variable-length values in what a transform returns, so that they are collated as without one."""

from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from objds.torch.collate import DictRow, ListRow, collate_rows

_WHOLE = ...
"""The key that says that the container is itself a json value."""


class Rebuilt:
    """A container that a transform made. `listed` is as in a row, for the values that came through unchanged."""

    listed: Mapping[Any, tuple[int, ...]]
    plain: Any
    """The container's own type."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _marked, (_as(self.plain, self), self.listed)

    def __repr__(self) -> str:
        return repr(_as(self.plain, self))


def listed_values(row: ListRow | DictRow) -> dict[Any, tuple[Any, tuple[int, ...]]]:
    """A row's variable-length values and dimensions, by key. Call it before the transform, which may change the row."""
    return {key: (row[key], varying) for key, varying in row.listed.items()}


def marked(result: Any, listed: dict[Any, tuple[Any, tuple[int, ...]]]) -> Any:
    if isinstance(result, ListRow | DictRow):
        return result
    if type(result) in (list, dict) and any(result is value for value, _ in listed.values()):
        return _marked(result, {_WHOLE: ()})
    has_keys = type(result) in (dict, OrderedDict, defaultdict) or isinstance(result, UserDict)
    if not (
        has_keys
        or type(result) in (list, tuple)
        or (isinstance(result, tuple) and hasattr(result, "_fields"))
    ):
        return result
    values = dict(result) if has_keys else dict(enumerate(result))
    # Python shares small numbers and strings, so a value that is still under its own key is looked for nowhere else.
    found = {key: varying for key, (value, varying) in listed.items() if values.get(key, _WHOLE) is value}
    moved = {id(value): varying for key, (value, varying) in listed.items() if key not in found}
    found |= {key: moved[id(value)] for key, value in values.items() if id(value) in moved}
    inner = {key: marked(value, listed) for key, value in values.items() if key not in found}
    if any(value is not values[key] for key, value in inner.items()):
        result = (
            _with(type(result), result, inner) if has_keys else _as(type(result), (values | inner).values())
        )
    return _marked(result, found) if found else result


def _marked(container: Any, listed: Mapping[Any, tuple[int, ...]]) -> Any:
    plain: type = type(container)
    rebuilt = _as(_rebuilt_type(plain), container)
    rebuilt.listed = listed
    return rebuilt


def _as(kind: Any, values: Any) -> Any:
    if isinstance(values, UserDict):  # Such as a tokenizer's result, which holds more than its items.
        other = kind.__new__(kind)
        vars(other).update(vars(values), data=values.data.copy())
        return other
    if isinstance(values, defaultdict):
        return kind(values.default_factory, values)
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _with(kind: Any, mapping: Any, changes: Mapping[Any, Any]) -> Any:
    other = _as(kind, mapping)
    other.update(changes)
    return other


@cache
def _rebuilt_type(plain: type) -> type:
    kind = type(plain.__name__, (Rebuilt, plain), {"plain": plain})
    default_collate_fn_map[kind] = _collate_rebuilt
    return kind


def _collate_rebuilt(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if _WHOLE in first.listed:
        return [_as(row.plain, row) if isinstance(row, Rebuilt) else row for row in batch]
    columns = collate_rows(batch, collate_fn_map=collate_fn_map)
    plain = first.plain
    if isinstance(first, Mapping):
        return _with(plain, first, columns)
    return plain(*columns) if hasattr(first, "_fields") else columns
