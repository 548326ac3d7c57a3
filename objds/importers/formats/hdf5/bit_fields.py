"""PyTables' bools, which are one-byte bit fields.

From 3.12 on PyTables declares only one of the eight bits. h5py has no conversion for that type, so these values are
read as they are stored, which gives the uint8 that h5py makes of the older type.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np


class BitFieldDataset(h5py.Dataset):  # type: ignore[misc]
    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        """A box of values, given as slices without a step."""
        slices = key if isinstance(key, tuple) else (key,)
        slices += (slice(None),) * (self.ndim - len(slices))
        box = [range(size)[one] for size, one in zip(self.shape, slices, strict=True)]
        if self.dtype.hasobject:
            return self._ragged(box)
        values = np.empty([len(side) for side in box], self.dtype)
        self._read(box, values, self.id.get_type())
        return values

    def _ragged(self, box: list[range]) -> np.ndarray:
        """HDF5 widens the bits, and h5py's conversion for the older type then makes an array of each row."""
        element = h5py.h5t.STD_B8LE
        if shape := h5py.check_vlen_dtype(self.dtype).shape:
            element = h5py.h5t.array_create(element, shape)
        widened, rows = h5py.h5t.vlen_create(element), np.empty([len(side) for side in box], object)
        sizes_and_pointers = np.zeros((rows.size, 2), np.uintp)
        self._read(box, sizes_and_pointers, widened)
        h5py.h5t.convert(widened, h5py.h5t.PYTHON_OBJECT, rows.size, sizes_and_pointers)
        # The conversion works in place, and leaves a reference to each array, which `rows` takes over.
        ctypes.memmove(rows.ctypes.data, sizes_and_pointers.ctypes.data, rows.nbytes)
        return rows

    def _read(self, box: list[range], out: np.ndarray, memory_type: Any) -> None:
        sizes, taken = tuple(map(len, box)), self.id.get_space()
        if box:
            taken.select_hyperslab(tuple(side.start for side in box), sizes)
        if out.size:
            self.id.read(h5py.h5s.create_simple(sizes), taken, out, memory_type)


def with_bit_fields(node: Any) -> Any:
    """The same group or dataset, in a class that can read it."""
    if not isinstance(node, h5py.Dataset) or not list(bit_field_paths(node.id.get_type())):
        return node
    # PyTables writes no table with variable-length fields, and h5py must convert those.
    return node if node.dtype.names and node.dtype.hasobject else BitFieldDataset(node.id)


def attribute(node: Any, key: str) -> Any:
    """As `node.attrs.get`, with bools for bit fields."""
    if key not in node.attrs:
        return None
    stored = node.attrs.get_id(key)
    if stored.shape is None or not is_bit_field(stored.get_type()):
        return node.attrs[key]
    stored.read(values := np.empty(stored.shape, np.uint8), stored.get_type())
    return (values.view(bool) if values.max(initial=0) <= 1 else values)[()]


def is_bit_field(stored: Any) -> bool:
    return bool(stored.get_class() == h5py.h5t.BITFIELD and stored.get_size() == 1)


def bit_field_paths(stored: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The fields of an HDF5 type that are bit fields, or arrays of them."""
    kind = stored.get_class()
    if is_bit_field(stored):
        yield path
    elif kind == h5py.h5t.ARRAY or (kind == h5py.h5t.VLEN and not path):
        yield from bit_field_paths(stored.get_super(), path)
    elif kind == h5py.h5t.COMPOUND:
        for index in range(stored.get_nmembers()):
            name = stored.get_member_name(index).decode()
            yield from bit_field_paths(stored.get_member_type(index), (*path, name))
