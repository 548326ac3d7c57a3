"""Validates the integer arguments that users pass."""

import operator
from contextlib import suppress
from typing import Any

from objds.errors import ConfigError


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    bounds = f"from {least:,} " + ("up" if most == 2**63 - 1 else f"to {most:,}")
    raise ConfigError(f"{name} is a whole number {bounds}, not {value!r}.")
