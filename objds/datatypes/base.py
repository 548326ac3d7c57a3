"""DataType: all that differs between the types of attributes."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from objds.datatypes.previews import Preview, listed_briefly
from objds.datatypes.rows import each_row
from objds.datatypes.shapes import Shape
from objds.errors import SchemaError

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class DataType(ABC):
    """The type of one attribute. A *raw* value is what `take(decode=False)` gives: an array, text or bytes."""

    names: ClassVar[tuple[str, ...]] = ()
    """The type names that it answers to."""
    feature: ClassVar[str | None] = None
    """The format's reader feature, for each type that the first release lacked."""
    is_blob: ClassVar[bool] = False
    """Stored as bytes of any size."""
    is_text: ClassVar[bool] = False
    """Reads as a `str`."""
    is_utf8: ClassVar[bool] = False
    """Its stored bytes are text."""
    is_binary: ClassVar[bool] = False
    """Stored as the bytes that were given, such as a file's."""
    is_media: ClassVar[bool] = False
    """Decodes to an array, which is work for threads."""
    has_pixels: ClassVar[bool] = False
    """Decodes to an array whose first axes are height and width."""
    holds_classes: ClassVar[bool] = False
    """Its pixels are class numbers, not colours."""
    needs_earlier_rows: ClassVar[bool] = False
    """A stored value refers to the rows before it, so it is read and moved only as a raw value."""
    takes_file_as_column: ClassVar[bool] = False
    """One file stands for many rows."""
    is_label: ClassVar[bool] = False
    """A blob whose equal values have equal bytes, and may name a class."""
    is_sparse: ClassVar[bool] = False
    """A blob with a shape, whose batch is one CSR array."""
    takes_itemsize: ClassVar[bool] = False
    takes_lists: ClassVar[bool] = False
    """A blob for which a list can be one value."""
    length_unit: ClassVar[str] = "bytes"
    """What `lengths` counts, unless its shape varies."""
    varying_axes: ClassVar[tuple[int, ...] | None] = None
    """The axes in which decoded blobs may differ. None if they are not arrays."""
    hugging_face: ClassVar[str | None] = None
    """The feature that marks it in exported Arrow and Parquet."""

    def __init__(self, attribute: str, name: str, shape: Shape, itemsize: int) -> None:
        """Raises `SchemaError` for a shape that the type doesn't take."""
        self.attribute, self.name, self.shape, self.itemsize = attribute, name, shape, itemsize

    @classmethod
    def name_for(cls, dtype: np.dtype[Any]) -> str | None:
        """This type's name for a NumPy dtype, or None if the dtype belongs to another type."""
        return dtype.name if dtype.name in cls.names else None

    # Storing

    @cached_property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """The dtype of its values in memory; uint8 for a blob."""

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """The same bits, as a type that HDF5 has."""
        return self.dtype

    @property
    def varies(self) -> bool:
        return self.is_blob or None in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size is not None)

    @cached_property
    def shape_width(self) -> int:
        """How many integers a row has in the stored array `shapes`, where rows vary."""
        return len(self.shape)

    def shapes_of(self, stored: Sequence[Any]) -> list[tuple[int, ...]]:
        """The rows of the stored array `shapes`, for the values that `encode_rows` gave."""
        return [value.shape for value in stored]

    def lengths(self, sizes: np.ndarray, shapes: Any) -> np.ndarray:
        """The lengths of variable-length rows, from their stored sizes and shapes."""
        return sizes if self.is_blob else np.asarray(shapes[:, self.shape.index(None)])

    def first_needed(self, sizes: np.ndarray) -> np.ndarray:
        """For consecutive stored rows of these sizes, the first that each may need; -1 if it lies before them."""
        return np.arange(len(sizes))

    @abstractmethod
    def encode_rows(self, given: Any, unsafe: bool) -> Any:
        """A user's column, checked: one array, or where rows vary a list of arrays or of bytes. Raises `Refused`."""

    def suits(self, inferred: "DataType") -> bool:
        """Whether a function's results can be stored as this type, though they look like the `inferred` one."""
        return False

    # Decoding

    def decode(self, stored: memoryview) -> Any:
        """A blob's value, as readers get it."""
        return self.raw(stored)

    def decode_each(self, raws: Any) -> Iterator[tuple[int, Any]]:
        """Each place in a list of stored values, with what it decodes to or with its error, in any order."""
        return attempts(self.decode, raws)

    def raw(self, stored: memoryview) -> Any:
        return bytes(stored)

    def savable(self, stored: bytes) -> Any:
        """A value that `encode_rows` stores as these bytes again."""
        return stored

    # Previewing

    @property
    def looks_like_picture(self) -> bool:
        return self.has_pixels

    def preview(self, raw: Any) -> Preview:
        """The value as `show` displays it. It may raise for a value that doesn't decode."""
        return np.asarray(raw)

    def brief(self, raw: Any) -> str:
        """A few words, for a terminal."""
        return listed_briefly(np.asarray(raw))

    def plain(self, raw: Any) -> Any:
        """The value in Python's own types, for `--json`."""
        return np.asarray(raw).tolist()

    # Exporting. `binary` says that the user wants strings as bytes.

    @property
    def exported_dtype(self) -> np.dtype[Any]:
        """The same bits, as a type that both h5py and .npy files have."""
        return self.dtype

    @abstractmethod
    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        """The JSON of each row."""

    @abstractmethod
    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        """An Arrow array: of a flat NumPy array's items, or for a blob of an Arrow array of its bytes."""


class Blob(DataType):
    is_blob = True

    def __init__(self, attribute: str, name: str, shape: Shape, itemsize: int) -> None:
        if shape:
            raise SchemaError(f"Attribute {attribute!r}: type {name} takes shape (), not {shape}.")
        super().__init__(attribute, name, shape, itemsize)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("uint8")

    @abstractmethod
    def encode(self, value: Any) -> bytes:
        """The stored bytes of one value. Raises `Refused`."""

    def encode_rows(self, given: Any, unsafe: bool) -> Any:
        return each_row(self.encode, given)


def attempts(convert: Callable[[Any], Any], values: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    for place, value in enumerate(values):
        try:
            yield place, convert(value)
        except (MemoryError, ImportError):  # No fault of the value's.
            raise
        except Exception as error:
            yield place, error


def base64_text(value: bytes) -> str:
    return base64.b64encode(value).decode()
