"""The shape and size of a user's value, found without copying it."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from objds.datatypes.casts import Refused
from objds.datatypes.shapes import MAX_DIMENSIONS

MAX_VALUE_BYTES = 2**32


def require_storable(size: int, row: int | None = None) -> None:
    if size > MAX_VALUE_BYTES:
        raise Refused(f"one value can take {MAX_VALUE_BYTES:,} bytes at most", row)


def count_of(value: Any) -> int:
    """How many numbers it holds, if its parts are all shaped like the first."""
    if type(value) is np.ndarray:
        return value.size
    if type(value) in (int, float):
        return 1
    try:
        return math.prod(shape_of(value))
    except OverflowError:  # A range can be longer than `len` can say.
        return sys.maxsize


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray | memoryview | Mapping):
        return False
    if getattr(value, "is_nested", False) is True:  # Such a tensor has no shape, and is refused later.
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0


def length_of(values: Any) -> int:
    """SciPy's sparse arrays refuse `len`."""
    return int(values.shape[0]) if is_sparse(values) else len(values)


def is_sparse(value: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(value))


def is_array(value: Any) -> bool:
    """Whether it is an array, other than one of objects, whose shape says nothing of theirs."""
    return hasattr(value, "shape") and getattr(getattr(value, "dtype", None), "kind", "") != "O"


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of a nested value, going by the first item at each level."""
    shape: list[int] = []
    while len(shape) <= MAX_DIMENSIONS and is_sequence(value) and hasattr(value, "__len__"):
        if is_array(value):
            return (*shape, *value.shape)
        shape.append(len(value))
        value = next(iter(value), None)
    return tuple(shape)
