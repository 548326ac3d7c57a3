"""The type string: arrays of bytes, each of at most `itemsize`."""

import shlex
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from objds.datatypes.arrays import require_no_gaps
from objds.datatypes.base import DataType, base64_text, to_json
from objds.datatypes.binary import Bytes
from objds.datatypes.casts import Refused
from objds.datatypes.rows import stacked_rows
from objds.datatypes.shapes import Shape
from objds.datatypes.text import encode_text
from objds.errors import DataError, SchemaError


class String(DataType):
    names = ("string",)
    takes_itemsize = True

    def __init__(self, attribute: str, name: str, shape: Shape, itemsize: int) -> None:
        if None in shape:
            raise SchemaError(
                f"Attribute {attribute!r}: a string's shape can't vary. Use the type str or json."
            )
        super().__init__(attribute, name, shape, itemsize)

    @classmethod
    def name_for(cls, dtype: np.dtype[Any]) -> str | None:
        return cls.names[0] if dtype.kind == "S" else None

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"S{self.itemsize}")

    def encode_rows(self, given: Any, unsafe: bool) -> Any:
        return stacked_rows(self._row, given, self.fixed_shape, self.dtype)

    def _row(self, row: Any) -> np.ndarray:
        require_no_gaps(row)
        try:
            texts = np.array(row, dtype=object)
        except (ValueError, TypeError, RuntimeError):
            raise Refused(f"expected text of shape {self.shape}") from None
        encoded = [bytes(text) if isinstance(text, bytes) else encode_text(text) for text in texts.flat]
        for text in encoded:
            if len(text) > self.itemsize:
                raise Refused(
                    f"the text takes {len(text)} bytes, and itemsize is {self.itemsize}. Raise itemsize, or "
                    "use the type str"
                )
            if text.endswith(b"\0"):
                raise Refused("the type string would lose the NUL at its end. Use the type bytes or str")
        return np.array(encoded, self.dtype).reshape(texts.shape)

    def suits(self, inferred: DataType) -> bool:
        return type(inferred) is Bytes

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        texts = np.frompyfunc(base64_text, 1, 1)(raws) if binary else self._as_text(raws)
        return map(to_json, texts.tolist())

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        # Given the array, pyarrow would end each value at its first NUL.
        return (
            pa.array(values.tolist(), pa.binary()) if binary else pa.array(self._as_text(values), pa.string())
        )

    def _as_text(self, values: np.ndarray) -> np.ndarray:
        try:
            texts: np.ndarray = np.frompyfunc(bytes.decode, 1, 1)(values)
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self.attribute!r} holds {error.object!r:.60}, which is not UTF-8 text. Leave it out of the columns, "
                f"or export it as bytes with --binary {shlex.quote(self.attribute)}"
            ) from None
        return texts
