"""What the steps in this package ask of a format's arrays and groups."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from objds.datatypes.datetimes import Datetimes
from objds.errors import DataError
from objds.importers.files.places import Place
from objds.importers.surveying.fields import Field, FieldPath
from objds.importers.surveying.survey import Array, PartBuilder, Survey, Unreadable
from objds.schema import DataAttribute

DimensionNames = list[str | None]
"""The names of a variable's dimensions. In plain HDF5 and Zarr, few have one."""
ReadBox = Callable[[tuple[slice, ...]], np.ndarray]
"""Reads a box, which is given for the first few axes."""
MakeField = Callable[[str, tuple[int, ...]], Field]


class NotText(DataError):
    """An attribute that has to be read is in another encoding."""


class Node(ABC):
    path: str
    """Its path within its file."""
    place: Place | None = None
    """The file that its addresses refer to, where that is not the one that was named."""

    @abstractmethod
    def attribute(self, key: str) -> Any:
        """The value of a metadata attribute, or None if there is none."""

    def text(self, key: str) -> str | None:
        return value if isinstance(value := self.attribute(key), str) else None


class Variable(Node):
    """It can be used while its file is surveyed. Only `opener` lasts beyond that."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None
    opener: Callable[[], ReadBox]
    is_null = False
    """Whether it has no values at all, not even a scalar's."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """As h5py has it, with its marks for text of any length."""

    @property
    @abstractmethod
    def dimensions(self) -> DimensionNames: ...

    @property
    def is_coordinate(self) -> bool:
        """Whether it gives the values of a dimension."""
        return self.dimensions == [self.path.rpartition("/")[2]]

    def coordinate(self, axis: int) -> "Variable | None":
        """The coordinate of one of its dimensions, if the format can find it outside the variable's group."""
        return None

    @abstractmethod
    def beside(self) -> list["Variable"]:
        """The variables of its group."""

    @property
    def is_plain(self) -> bool:
        """Whether it is known to follow no convention, which saves looking for each."""
        return False

    @property
    def holds_datetimes(self) -> bool:
        with suppress(Unreadable):
            return self.dtype.kind == "M"
        return False

    def has_fill(self, default: float) -> bool:
        """Whether netCDF's default fill stands for a missing value."""
        return False

    def special_fields(self, name: str, table: PartBuilder) -> dict[FieldPath, MakeField]:
        """The fields that its format reads in a way of its own."""
        return {}

    def require_readable(self) -> None:
        """Raises `Unreadable`."""
        return

    def inspect(self, array: Array, table: PartBuilder, survey: Survey) -> None:
        """Its format's own checks and notes, once it is known to give rows."""
        return

    def addresses(self, array: Array) -> Mapping[str, Any]:
        """See `Array.addresses`."""
        return {}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def values(self) -> np.ndarray:
        self.require_readable()
        return all_values(self.opener)


def datetime_fields(dtype: np.dtype[Any]) -> dict[FieldPath, MakeField]:
    """`special_fields` for the formats whose datetimes stay datetimes."""
    if dtype.kind != "M":
        return {}
    name = Datetimes.name_for(dtype) or ("datetime64[s]" if np.can_cast(dtype, "M8[s]") else "datetime64")
    return {(): lambda its_name, shape: Field(DataAttribute(its_name, name, shape), np.asarray)}


def all_values(opener: Callable[[], ReadBox]) -> np.ndarray:
    """All values of a variable, as they are stored. Text is of NumPy's type `U`."""
    values = np.asarray(opener()(()))
    if not values.dtype.hasobject:
        return values
    texts = [one.decode() if isinstance(one, bytes) else one for one in values.reshape(-1).tolist()]
    if not all(isinstance(one, str) for one in texts):
        raise Unreadable("holds neither numbers nor text")
    return np.array(texts, str).reshape(values.shape)


class Group(Node):
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def child(self, key: str) -> "Group | Variable":
        """Raises `Unreadable`."""
