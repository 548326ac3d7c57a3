"""How attributes become the flat arrays of a shard."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from objds.schema import DataAttribute, Schema

OFFSET = np.dtype("<i8")


class Ragged(NamedTuple):
    """Values that differ in size: row i is the bytes `data[starts[i]:stops[i]]`."""

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    shapes: np.ndarray | None
    """Each row's shape. None for most types that are stored as bytes."""


Column = np.ndarray | Ragged


@dataclass(frozen=True)
class StoredArray:
    """One HDF5 dataset of a shard."""

    attribute: DataAttribute
    role: str
    """`rows` for a fixed shape; else `offsets`, `shapes` or `values`."""

    @cached_property
    def path(self) -> str:
        path = "/" + "/".join(map(_node_name, self.attribute.name.split("/")))
        return path if self.role == "rows" else f"{path}/{self.role}"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.role in ("offsets", "shapes"):
            return OFFSET
        return self.attribute.datatype.stored_dtype

    @cached_property
    def entry_shape(self) -> tuple[int, ...]:
        """The shape of one entry along the first axis."""
        if self.role == "rows":
            return tuple(size or 0 for size in self.attribute.shape)
        return (self.attribute.datatype.shape_width,) if self.role == "shapes" else ()

    @cached_property
    def entry_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.entry_shape)

    @cached_property
    def shuffle_bytes(self) -> int:
        return 1 if self.dtype.kind == "S" else self.dtype.itemsize

    @cached_property
    def slabs(self) -> dict[int, tuple[int, ...]]:
        """The HDF5 chunk shapes that split an entry into equal, contiguous parts, by their bytes."""
        shapes: list[tuple[int, ...]] = []
        for axis, size in enumerate(self.entry_shape):
            low = [one for one in range(1, math.isqrt(size) + 1) if size % one == 0]
            lengths = [*low, *(size // one for one in low)]
            shapes += [(*[1] * (axis + 1), length, *self.entry_shape[axis + 1 :]) for length in lengths]
        return {math.prod(shape) * self.dtype.itemsize: shape for shape in shapes}

    def chunk_shape(self, block_size: int) -> tuple[int, ...] | None:
        """The HDF5 chunk of a block: whole entries, or a slab of one. None if there is no such chunk."""
        entries, rest = divmod(block_size, self.entry_bytes)
        return self.slabs.get(block_size) if rest else (entries, *self.entry_shape)

    def size_for(self, rows: int) -> int | None:
        """The array's bytes in a shard of `rows` rows, or None if that depends on the values."""
        return None if self.role == "values" else (rows + (self.role == "offsets")) * self.entry_bytes


def arrays_of(attribute: DataAttribute) -> tuple[StoredArray, ...]:
    if not attribute.varies:
        return (StoredArray(attribute, "rows"),)
    roles = ("offsets", "shapes", "values") if attribute.datatype.shape_width else ("offsets", "values")
    return tuple(StoredArray(attribute, role) for role in roles)


def stored_arrays(schema: Schema) -> tuple[StoredArray, ...]:
    """A shard's arrays. Sorted by name, so that writers may declare attributes in any order."""
    return tuple(
        array for attribute in sorted(schema, key=lambda a: a.name) for array in arrays_of(attribute)
    )


def fixed_row_bytes(schema: Schema) -> int:
    """The bytes that every row takes, without its variable-length values."""
    return sum(array.entry_bytes for array in stored_arrays(schema) if array.role != "values")


def columns_of(data: Sequence[np.ndarray], rows: int, schema: Schema) -> dict[str, Column]:
    """Views of a shard's arrays, each given as flat uint8."""
    arrays = zip(stored_arrays(schema), data, strict=True)
    flat = {(array.attribute.name, array.role): one for array, one in arrays}
    columns: dict[str, Column] = {}
    for attribute in schema:
        name = attribute.name
        if not attribute.varies:
            shape = filter(None, attribute.shape)
            columns[name] = flat[name, "rows"].view(attribute.dtype).reshape(rows, *shape)
            continue
        bounds = flat[name, "offsets"].view(OFFSET) * attribute.dtype.itemsize
        shapes = flat[name, "shapes"].view(OFFSET).reshape(rows, -1) if (name, "shapes") in flat else None
        columns[name] = Ragged(flat[name, "values"], bounds[:-1], bounds[1:], shapes)
    return columns


def as_bytes(array: np.ndarray) -> np.ndarray:
    """An array's bytes as flat uint8, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _node_name(part: str) -> str:
    # PyTables hides or refuses names that start like its own.
    return re.sub(r"^_(?=[cfgvip]_|_)", "%5F", part.replace("%", "%25"))
