"""The type json: lists, dicts and other values of any form."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from objds.datatypes.base import Blob, DataType
from objds.datatypes.binary import Bytes
from objds.datatypes.casts import Refused
from objds.datatypes.previews import BRIEF_LETTERS, SHOWN_LETTERS, Code, Preview, briefly
from objds.datatypes.sizes import require_storable
from objds.errors import DataError

_MAX_DEPTH = 100


class Json(Blob):
    names = ("json",)
    is_utf8 = takes_lists = True

    def encode(self, value: Any) -> bytes:
        try:
            _require_plain(value, _MAX_DEPTH)
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=_plain).encode()
        except (TypeError, ValueError) as error:
            raise Refused(f"it can't be stored as JSON: {error}") from None

    def suits(self, inferred: DataType) -> bool:
        return type(inferred) is not Bytes

    def decode(self, stored: memoryview) -> Any:
        return json.loads(str(stored, "utf-8"))

    def savable(self, stored: bytes) -> Any:
        return json.loads(stored)

    def preview(self, raw: Any) -> Preview:
        return Code(raw[: 4 * SHOWN_LETTERS + 4].decode(errors="replace"))

    def brief(self, raw: Any) -> str:
        return briefly(raw[: BRIEF_LETTERS + 1].decode(errors="replace"))

    def plain(self, raw: Any) -> Any:
        try:
            return json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise DataError(f"A value of {self.attribute!r} is no valid json: {error}.") from None

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        # In JSON, a bare line break is only ever white space.
        return (raw.decode().replace("\n", " ").replace("\r", " ") for raw in raws)

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        text = values.cast(pa.string())
        return (
            pa.ExtensionArray.from_storage(pa.json_(), text) if hasattr(pa, "json_") else text
        )  # pyarrow 19


def _require_plain(value: Any, depth: int) -> None:
    if not isinstance(value, dict | list | tuple):
        return
    if not depth:
        raise Refused(f"it is nested more than {_MAX_DEPTH} deep")
    for key in value if isinstance(value, dict) else ():
        if not isinstance(key, str):  # JSON would silently turn the key 1 into "1".
            raise TypeError(f"the key {key!r:.40} is not text")
    for item in value.values() if isinstance(value, dict) else value:
        _require_plain(item, depth - 1)


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        require_storable(2 * value.size)  # A digit and a comma each.
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
