"""The type bytes, and what the types of media files have in common."""

import os
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from objds.amounts import size_text
from objds.datatypes.base import Blob, DataType, base64_text
from objds.datatypes.casts import Refused
from objds.datatypes.previews import BRIEF_LETTERS, Code, Preview, briefly
from objds.datatypes.sizes import require_storable

_SHOWN_BYTES = 16


class Binary(Blob):
    is_binary = True

    def plain(self, raw: Any) -> Any:
        return base64_text(raw)

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        return (f'"{base64_text(raw)}"' for raw in raws)


class Bytes(Binary):
    names = ("bytes",)
    is_label = True

    def encode(self, value: Any) -> bytes:
        return encode_bytes(value)

    def preview(self, raw: Any) -> Preview:
        return Code(raw[:_SHOWN_BYTES].hex(" ") + "…" * (len(raw) > _SHOWN_BYTES), size_text(len(raw)))

    def brief(self, raw: Any) -> str:
        return briefly(repr(raw[: BRIEF_LETTERS + 1]))

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        return values


class MediaFile(Binary):
    """A file that is stored as it is, and reads as an array."""

    is_media = True

    @abstractmethod
    def require_valid(self, file: bytes, what: str) -> None:
        """Looks at its header, and raises `Refused`."""

    @abstractmethod
    def file_from(self, value: Any) -> bytes:
        """The lossless file of a value that is neither a path nor bytes."""

    @abstractmethod
    def filler(self) -> bytes:
        """A tiny file, for a row that has none."""

    def encode(self, value: Any) -> bytes:
        if isinstance(value, str | os.PathLike):
            try:
                with open(value, "rb") as opened:
                    require_storable(os.fstat(opened.fileno()).st_size)
                    file, what = opened.read(), repr(os.fspath(value))
            except (OSError, ValueError) as error:
                raise Refused(f"the {self.name} can't be read: {error}") from None
        elif isinstance(value, bytes | bytearray | memoryview):
            file, what = encode_bytes(value), "it"
        else:
            return self.file_from(value)
        self.require_valid(file, what)
        return file

    def suits(self, inferred: DataType) -> bool:
        return inferred.is_binary

    def brief(self, raw: Any) -> str:
        return f"<{self.name} of {len(raw):,} bytes>"

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        return as_files(pa, values)


def as_files(pa: Any, contents: Any) -> Any:
    """An Arrow array of files, as Hugging Face stores them."""
    return pa.StructArray.from_arrays([contents, pa.nulls(len(contents), pa.string())], ["bytes", "path"])


def encode_bytes(value: Any) -> bytes:
    if type(value) is bytes:  # Nothing is copied, so its size is checked with the batch's.
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        require_storable(value.nbytes if isinstance(value, memoryview) else len(value))
        return bytes(value)
    raise Refused(f"expected bytes, got {type(value).__name__}")
