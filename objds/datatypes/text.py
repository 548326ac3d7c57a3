"""The type str: text of any length."""

from collections.abc import Iterable
from typing import Any

from objds.datatypes.base import Blob, to_json
from objds.datatypes.casts import Refused
from objds.datatypes.previews import BRIEF_LETTERS, Preview, Prose, briefly
from objds.datatypes.sizes import require_storable


class Text(Blob):
    names = ("str",)
    is_text = is_utf8 = is_label = True

    def encode(self, value: Any) -> bytes:
        return encode_text(value)

    def raw(self, stored: memoryview) -> Any:
        return str(stored, "utf-8")

    decode = raw

    def savable(self, stored: bytes) -> Any:
        return stored.decode()

    def preview(self, raw: Any) -> Preview:
        return Prose(raw)

    def brief(self, raw: Any) -> str:
        return briefly(repr(raw[: BRIEF_LETTERS + 1]))

    def plain(self, raw: Any) -> Any:
        return raw

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        return map(to_json, raws)

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        return values.cast(pa.string())


def encode_text(value: Any) -> bytes:
    try:
        if isinstance(value, str):
            require_storable(len(value))
            return value.encode()
        if isinstance(value, bytes):
            require_storable(len(value))
            value.decode()
            return bytes(value)
    except UnicodeError as error:
        raise Refused(f"it is not valid UTF-8 text ({error.reason})") from None  # type: ignore[attr-defined]
    raise Refused(f"expected text, got {type(value).__name__}")
