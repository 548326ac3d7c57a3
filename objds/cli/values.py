"""A row's values as JSON."""

import math
from typing import Any

from objds.schema import DataAttribute


def plain_value(value: Any, attribute: DataAttribute) -> Any:
    """Strict JSON has no NaN, bytes or complex numbers: they become text, base64 and pairs."""
    return _plain(attribute.datatype.plain(value))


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
