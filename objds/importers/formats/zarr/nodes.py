"""Zarr's groups and arrays, with xarray's conventions for dimensions and missing values."""

import base64
import posixpath
import struct
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import h5py
import numpy as np
import zarr

from objds.importers.files.places import Place
from objds.importers.finding.search import natural
from objds.importers.formats.zarr.addresses import find_addresses, require_safe_codecs
from objds.importers.surveying.fields import FieldPath
from objds.importers.surveying.survey import Array, PartBuilder, Unreadable
from objds.importers.variables.base import DimensionNames, Group, MakeField, Node, Variable, datetime_fields

DIMENSIONS = "_ARRAY_DIMENSIONS"


class _ZarrNode(Node):
    def __init__(self, node: Any, folder: Place, parent: "ZarrGroup | None") -> None:
        self._node, self._folder, self._parent = node, folder, parent
        self.path, self.attributes = node.path or folder.stem, dict(node.attrs)

    def attribute(self, key: str) -> Any:
        return self.attributes.get(key)


class ZarrGroup(_ZarrNode, Group):
    def __init__(self, node: Any, folder: Place, parent: "ZarrGroup | None") -> None:
        super().__init__(node, folder, parent)
        self.place = folder / ("zarr.json" if node.metadata.zarr_format == 3 else ".zgroup")
        self._children: dict[str, Group | Variable] = {}

    def names(self) -> list[str]:
        if (listed := self._node.metadata.consolidated_metadata) is not None:
            return sorted(listed.metadata, key=natural)
        names = (entry.name for entry in self._folder.iterdir() if entry.is_dir())
        return sorted((name for name in names if not name.startswith(".")), key=natural)

    def child(self, key: str) -> Group | Variable:
        if key not in self._children:
            if key in ("", ".", "..") or {"/", "\\"} & set(key):
                raise Unreadable("has a name that would lead out of its group")
            try:
                node = self._node[key]
            except KeyError:
                raise Unreadable("is missing, or is a folder without Zarr's metadata") from None
            except (ValueError, TypeError) as error:
                raise Unreadable(f"has metadata that zarr can't read ({error!s:.200})") from None
            self._children[key] = node_of(node, self._folder / key, self)
        return self._children[key]


class ZarrVariable(_ZarrNode, Variable):
    def __init__(self, node: Any, folder: Place, parent: ZarrGroup | None) -> None:
        super().__init__(node, folder, parent)
        self.shape, self.chunks = tuple(node.shape), tuple(node.chunks) or None
        self.place = folder / ("zarr.json" if node.metadata.zarr_format == 3 else ".zarray")
        stored = object if self.dtype.hasobject else None
        self.opener = lambda: lambda box: np.asarray(node[box], stored)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._node.dtype
        return h5py.string_dtype() if dtype.kind in "OT" else dtype

    @cached_property
    def dimensions(self) -> DimensionNames:
        names = getattr(self._node.metadata, "dimension_names", None) or self.attributes.get(DIMENSIONS)
        if not isinstance(names, list | tuple) or len(names) != len(self.shape):
            return [None] * len(self.shape)
        return [name if isinstance(name, str) else None for name in names]

    def attribute(self, key: str) -> Any:
        """xarray keeps `_FillValue` as the array's own in Zarr 2, and a float's as base64 in Zarr 3."""
        value = self.attributes.get(key)
        if key != "_FillValue":
            return value
        if self._node.metadata.zarr_format == 2 and DIMENSIONS in self.attributes:
            return value if self._node.fill_value is None else self._node.fill_value
        if isinstance(value, str) and self.dtype.kind == "f":
            with suppress(ValueError, struct.error):
                return struct.unpack("<d", base64.b64decode(value, validate=True))[0]
        return value

    def coordinate(self, axis: int) -> Variable | None:
        """A group inherits those of the groups above it."""
        group, name = self._parent, self.dimensions[axis] or ""
        while group is not None:
            with suppress(Unreadable):
                if isinstance(found := group.child(name), Variable) and found.is_coordinate:
                    return found
            group = group._parent
        return None

    def beside(self) -> list[Variable]:
        found = []
        for key in self._parent.names() if self._parent else ():
            with suppress(Unreadable):
                found.append(self._parent and self._parent.child(key))
        return [node for node in found if isinstance(node, Variable)]

    def special_fields(self, name: str, table: PartBuilder) -> dict[FieldPath, MakeField]:
        return datetime_fields(self.dtype)

    def require_readable(self) -> None:
        require_safe_codecs(self._node.metadata)

    def addresses(self, array: Array) -> Mapping[str, Any]:
        # An append rewrites the last chunk of the times, which is often their only one.
        if self.is_coordinate:
            return dict.fromkeys(array.leaves, "a coordinate")
        return find_addresses(array, self._node, posixpath.join("/", self._node.path))


def node_of(node: Any, folder: Place, parent: ZarrGroup | None = None) -> ZarrGroup | ZarrVariable:
    return (ZarrGroup if isinstance(node, zarr.Group) else ZarrVariable)(node, folder, parent)
