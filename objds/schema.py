"""Attributes: the name, type and shape of each column."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from objds.datatypes.base import DataType
from objds.datatypes.numbers import Numbers
from objds.datatypes.registry import KINDS, TYPES
from objds.datatypes.shapes import MAX_DIMENSIONS, Shape
from objds.errors import SchemaError

MAX_ATTRIBUTES = 4096
MAX_NAME_LENGTH = 512
MAX_NAME_DEPTH = 32
MAX_FIXED_BYTES = 2**30

NUMBER_TYPES = Numbers.names


@dataclass(frozen=True, init=False)
class DataAttribute:
    """One column. `shape` is that of one row, with `None` for a dimension that varies by row.

    Args:
        name: a `/` in it makes a group.
        type: a NumPy or torch dtype or its name; "string"; or "str", "bytes", "json" or "image", of any size.
        shape: a tuple, or one number.
        itemsize: the maximum length of a "string", in bytes.

    Example:
        >>> DataAttribute("points", "float32", (None, 3))
    """

    name: str
    type: str
    shape: Shape
    itemsize: int

    def __init__(
        self, name: str, type: object, shape: int | Sequence[int | None] | None = (), itemsize: int = 0
    ) -> None:
        _check_name(name)
        type_name, implied_itemsize = _parse_type(name, type)
        object.__setattr__(self, "name", str.__str__(name))  # str() would give an enum's label.
        object.__setattr__(self, "type", type_name)
        object.__setattr__(self, "shape", _parse_shape(name, shape))
        object.__setattr__(self, "itemsize", _parse_itemsize(name, type_name, itemsize, implied_itemsize))
        if self._fixed_bytes > MAX_FIXED_BYTES:
            raise SchemaError(
                f"Attribute {name!r}: shape {self.shape} takes {self._fixed_bytes:,} bytes a row, and the "
                f"limit is {MAX_FIXED_BYTES:,}. Split it into several rows or attributes."
            )

    @cached_property
    def datatype(self) -> DataType:
        """The `DataType` that checks, stores and decodes its values."""
        return TYPES[self.type](self.name, self.type, self.shape, self.itemsize)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its values; uint8 for the types that are stored as bytes."""
        return self.datatype.dtype

    @cached_property
    def varies(self) -> bool:
        """Whether rows differ in size."""
        return self.datatype.varies

    @property
    def _fixed_bytes(self) -> int:
        return math.prod(self.datatype.fixed_shape) * (self.itemsize or self.dtype.itemsize)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "type": self.type, "shape": list(self.shape), "itemsize": self.itemsize}

    def __repr__(self) -> str:
        itemsize = f", itemsize={self.itemsize}" if self.itemsize else ""
        return f"DataAttribute({self.name!r}, {self.type!r}, {self.shape}{itemsize})"


Schema = tuple[DataAttribute, ...]


def parse_schema(attributes: Any) -> Schema:
    """One attribute or several, each an object, a tuple or a dict."""
    is_one_tuple = isinstance(attributes, tuple | list) and attributes and isinstance(attributes[0], str)
    if is_one_tuple or isinstance(attributes, DataAttribute | dict):
        attributes = [attributes]
    if not _is_ordered(attributes):
        raise SchemaError(f"attributes must be a list of (name, type, shape), not {attributes!r}.")
    given = list(attributes)
    if len(given) > MAX_ATTRIBUTES:
        raise SchemaError(f"There are {len(given):,} attributes, and the limit is {MAX_ATTRIBUTES:,}.")
    schema = tuple(map(_parse_attribute, given))
    _check_distinct([attribute.name for attribute in schema])
    return schema


def require_same_schema(declared: Schema, stored: Schema, where: str) -> None:
    """Raise unless two schemas have the same attributes, in any order."""
    if set(declared) != set(stored):
        differing = sorted({attribute.name for attribute in set(declared) ^ set(stored)})
        raise SchemaError(
            f"The declared attributes differ from those stored in {where}, in {differing}.\n"
            f"  declared: {list(declared)}\n  stored:   {list(stored)}\n"
            "Leave attributes out to use the stored ones, or save with refresh=True to replace the dataset."
        )


def _parse_attribute(given: Any) -> DataAttribute:
    if isinstance(given, DataAttribute):
        return given
    if isinstance(given, dict) and {"name", "type"} <= given.keys() <= {"name", "type", "shape", "itemsize"}:
        return DataAttribute(**given)
    if isinstance(given, tuple | list) and 2 <= len(given) <= 4:
        return DataAttribute(*given)
    raise SchemaError(f"An attribute is a DataAttribute or (name, type, shape[, itemsize]), not {given!r}.")


def _check_distinct(names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise SchemaError(f"Two attributes are named {name!r}.")
        seen.add(name)
    for name in names:
        group = name
        while group := group.rpartition("/")[0]:
            if group in seen:
                raise SchemaError(f"{group!r} is both an attribute and the group of {name!r}. Rename one.")


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise SchemaError(f"An attribute's name is text of 1 to {MAX_NAME_LENGTH} letters, not {name!r:.80}.")
    parts = name.split("/")
    if len(parts) > MAX_NAME_DEPTH:
        raise SchemaError(f"Attribute {name!r} is nested more than {MAX_NAME_DEPTH} groups deep.")
    if any(part in ("", ".", "..") for part in parts):
        raise SchemaError(f"Attribute {name!r}: a part between slashes can't be empty, '.' or '..'.")
    if any(letter < " " or "\x7f" <= letter <= "\x9f" or "\ud800" <= letter <= "\udfff" for letter in name):
        raise SchemaError(f"Attribute {name!r}: a name can't hold control characters.")


def _parse_type(name: str, given: Any) -> tuple[str, int]:
    text = given.__name__ if given is str or given is bytes else str(given).removeprefix("torch.")
    if text in TYPES:
        return text, 0
    try:
        dtype = None if given is None else np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    for kind in KINDS:
        if dtype is not None and (found := kind.name_for(dtype)):
            return found, dtype.itemsize * kind.takes_itemsize
    raise SchemaError(f"Attribute {name!r}: unknown type {given!r:.80}. Use one of {', '.join(TYPES)}.")


def _parse_shape(name: str, given: Any) -> Shape:
    sizes = list(given) if _is_ordered(given) else [given]
    if len(sizes) > MAX_DIMENSIONS or not all(size is None or _is_positive(size) for size in sizes):
        raise SchemaError(
            f"Attribute {name!r}: a shape is up to {MAX_DIMENSIONS} positive integers, or None for a size "
            f"that varies by row, not {given!r:.80}."
        )
    return tuple(None if size is None else operator.index(size) for size in sizes)


def _parse_itemsize(name: str, type_name: str, given: Any, implied: int) -> int:
    if given is None or (isinstance(given, int | np.integer) and not given):
        given = implied
    if not TYPES[type_name].takes_itemsize:
        # matorage takes one beside any number type, and ignores it.
        is_ignored = type_name in NUMBER_TYPES and _is_positive(given)
        if not is_ignored and (not isinstance(given, int) or given):
            raise SchemaError(f"Attribute {name!r}: itemsize belongs to the type string, not {type_name}.")
        return 0
    if not _is_positive(given):
        raise SchemaError(
            f"Attribute {name!r}: the type string needs itemsize, its greatest length in bytes, not "
            f"{given!r}. For text of any length use the type str."
        )
    return operator.index(given)


def _is_ordered(value: Any) -> bool:
    """Whether a collection has a fixed order.

    A set's differs between processes, and would swap columns or dimensions.
    """
    unordered_or_text = isinstance(value, set | frozenset | str | bytes)
    return isinstance(value, Iterable) and not unordered_or_text and getattr(value, "ndim", 1) != 0


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)
