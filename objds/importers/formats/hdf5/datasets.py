"""HDF5 datasets as variables, with the conventions of h5py, netCDF-4 and PyTables."""

import posixpath
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np

from objds.importers.formats.hdf5 import frames
from objds.importers.formats.hdf5.addresses import find_addresses
from objds.importers.formats.hdf5.bit_fields import attribute, bit_field_paths, with_bit_fields
from objds.importers.formats.hdf5.files import follow, require_readable, text_attribute
from objds.importers.formats.hdf5.gaps import check_gaps
from objds.importers.options import flags
from objds.importers.surveying.fields import Field, FieldPath, field_for, ragged_value
from objds.importers.surveying.survey import Array, PartBuilder, Survey, Unreadable
from objds.importers.variables.base import DimensionNames, Group, MakeField, Node, ReadBox, Variable
from objds.schema import DataAttribute

_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"


class HDF5File:
    """What the nodes of one file share. `open` gives it again, since it is closed before its rows are read."""

    def __init__(self, open: Callable[[], Any]) -> None:
        self.open = open
        self._scale_paths: dict[Any, str] = {}

    def reopen(self, path: str) -> Any:
        return with_bit_fields(self.open()[path or "/"])

    def path_of(self, scale: Any) -> str:
        """HDF5 searches the file for the name of what a reference led to."""
        if (key := hash(scale.id)) not in self._scale_paths:
            self._scale_paths[key] = scale.name or ""
        return self._scale_paths[key]

    def node(self, node: Any, path: str) -> "HDF5Group | HDF5Variable":
        return (HDF5Variable if isinstance(node, h5py.Dataset) else HDF5Group)(node, path, self)


class _HDF5Node(Node):
    def __init__(self, node: Any, path: str, file: HDF5File) -> None:
        self.node, self.path, self._file = node, path, file

    def attribute(self, key: str) -> Any:
        return None if isinstance(value := attribute(self.node, key), h5py.Empty) else value

    def text(self, key: str) -> str | None:
        return text_attribute(self.node, key)


class HDF5Group(_HDF5Node, Group):
    def names(self) -> list[str]:
        return list(self.node)

    def child(self, key: str) -> Group | Variable:
        if self.node.get(key, getlink=True) is None:
            raise Unreadable(f"lacks its {key!r}")
        return self._file.node(follow(self.node, key), posixpath.join(self.path, key))


class HDF5Variable(_HDF5Node, Variable):
    def __init__(self, node: Any, path: str, file: HDF5File) -> None:
        super().__init__(node, path, file)
        shape = node.shape
        self.shape, self.is_null = tuple(shape or ()), shape is None

    @cached_property
    def chunks(self) -> tuple[int, ...] | None:  # type: ignore[override]
        return tuple(self.node.chunks or ()) or None

    @cached_property
    def opener(self) -> Callable[[], ReadBox]:  # type: ignore[override]
        return partial(_opened, self._file, self.path, self.shape, self.dtype)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        try:
            dtype: np.dtype[Any] = self.node.dtype
        except (TypeError, ValueError) as error:
            raise Unreadable(f"has a type that h5py can't read ({error})") from None
        return dtype

    @cached_property
    def dimensions(self) -> DimensionNames:
        scales = (self._scale(axis) for axis in range(len(self.shape)))
        return [None if one is None else posixpath.basename(self._file.path_of(one)) for one in scales]

    @cached_property
    def is_coordinate(self) -> bool:
        return self._has_attributes and bool(self.node.is_scale)

    @property
    def is_placeholder(self) -> bool:
        """Whether it is a netCDF dimension that has no values."""
        return self.is_coordinate and (self.text("NAME") or "").startswith(_PLACEHOLDER)

    def coordinate(self, axis: int) -> Variable | None:
        if (scale := self._scale(axis)) is None or scale.id.fileno != self._file.open().id.fileno:
            return None
        found = HDF5Variable(scale, self._file.path_of(scale), self._file)
        return None if found.is_placeholder else found

    def beside(self) -> list[Variable]:
        parent, above = self.node.parent, posixpath.dirname(self.path)
        keys = (key for key in parent if isinstance(parent.get(key, getlink=True), h5py.HardLink))
        nodes = (self._file.node(parent[key], posixpath.join(above, key)) for key in keys)
        return [node for node in nodes if isinstance(node, Variable)]

    @property
    def is_plain(self) -> bool:
        return not (self._has_attributes or self.node.fillvalue)

    def has_fill(self, default: float) -> bool:
        """Whether it has a fill value.

        HDF5 says no if it isn't filled in advance, yet netCDF4 writes it when masking.
        """
        is_netcdf = "_Netcdf4Coordinates" in self.node.attrs or "_NCProperties" in self.node.file.attrs
        return is_netcdf or bool(self.node.fillvalue.item() == default)

    def special_fields(self, name: str, table: PartBuilder) -> dict[FieldPath, MakeField]:
        dtype = self.dtype
        special: dict[FieldPath, MakeField] = {
            path: _bools(dtype if dtype.hasobject and not path else np.dtype("uint8"))
            for path in bit_field_paths(self.node.id.get_type())
        }
        if atom := self.text("PSEUDOATOM"):
            if atom == "object" and table.options.types.get(name) != "bytes":
                raise Unreadable(
                    "holds pickled objects, which are never loaded. "
                    f"To keep their bytes, pass {flags('--type', [f'{name}=bytes'])}"
                )
            special[()] = _unicode(h5py.check_vlen_dtype(dtype)) if atom == "vlunicode" else _bytes
        return special

    def require_readable(self) -> None:
        require_readable(self.node)

    def inspect(self, array: Array, table: PartBuilder, survey: Survey) -> None:
        check_gaps(self.node, array.name, table.origin, survey)
        told = frames.block_meanings(self.node, array.name, survey)
        array.meanings |= {one.name: told[one.name] for one in array.schema if one.name in told}

    def addresses(self, array: Array) -> Mapping[str, Any]:
        return find_addresses(array, self.node, self._file.open())

    @cached_property
    def _has_attributes(self) -> bool:
        return bool(len(self.node.attrs))

    def _scale(self, axis: int) -> Any:
        if not axis and self.is_coordinate:
            return self.node
        has_scale = self._has_attributes and "DIMENSION_LIST" in self.node.attrs and len(self.node.dims[axis])
        return self.node.dims[axis][0] if has_scale else None


def _opened(file: HDF5File, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ReadBox:
    again = file.reopen(path)
    if (again.shape or (), again.dtype) != (shape, dtype):
        raise ValueError(f"{path!r} changed during the import")
    return lambda box: again[box] if box or not dtype.hasobject else np.asarray(again[()], object)


def _bools(stored: np.dtype[Any]) -> MakeField:
    def make(name: str, shape: tuple[int, ...]) -> Field:
        # The values stay uint8, so that the saver refuses a real bit field rather than flattening it.
        field = field_for(name, stored, shape)
        return field._replace(attribute=DataAttribute(name, "bool", field.attribute.shape))

    return make


def _bytes(name: str, _: tuple[int, ...]) -> Field:
    return Field(DataAttribute(name, "bytes"), lambda block: [value.tobytes() for value in block])


def _unicode(element: np.dtype[Any]) -> MakeField:
    def convert(block: np.ndarray) -> list[str]:
        return [ragged_value(value, element).astype("<u4").tobytes().decode("utf-32-le") for value in block]

    return lambda name, _: Field(DataAttribute(name, "str"), convert)
