"""A row's values as JSON, and as short text."""

import base64
import json
import math
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.schema import DataAttribute

_SHOWN_ITEMS = 6
_SHOWN_LETTERS = 48


def plain_value(value: Any, attribute: DataAttribute) -> Any:
    """Strict JSON has no NaN, bytes or complex numbers: they become text, base64 and pairs."""
    if attribute.type == "str":
        return value
    if attribute.type == "json":
        try:
            return _plain(json.loads(value))
        except (ValueError, RecursionError) as error:
            raise DataError(f"A value of {attribute.name!r} is no valid json: {error}.") from None
    if attribute.type in ("bytes", "image"):
        return base64.b64encode(value).decode()
    return _plain(_widened(value, attribute).tolist())


def brief_value(value: Any, attribute: DataAttribute) -> str:
    if attribute.type == "image":
        return f"<image of {len(value):,} bytes>"
    if attribute.type in ("str", "bytes", "json"):
        start = value[: _SHOWN_LETTERS + 1]
        return _cut(start.decode(errors="replace") if attribute.type == "json" else repr(start))
    array = _widened(value, attribute)
    items = [_cut(repr(bytes(x)) if isinstance(x, bytes) else str(x)) for x in array.flat[:_SHOWN_ITEMS]]
    if not array.ndim:
        return items[0]
    whole = array.size <= _SHOWN_ITEMS
    shape = "" if whole and array.ndim == 1 else f" {array.shape}"
    return f"[{', '.join(items)}{'' if whole else ', ...'}]{shape}"


def _widened(value: Any, attribute: DataAttribute) -> np.ndarray:
    return np.asarray(value, np.float32 if attribute.type == "bfloat16" else None)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_LETTERS else f"{text[: _SHOWN_LETTERS - 3]}..."
