"""Checks of the numbers and sizes that users pass."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from objds.checks import whole_number as whole_number
from objds.errors import ConfigError, ObjdsWarning
from objds.format.codecs import COMPLIBS

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def byte_count(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """A size in bytes, from a number or from text such as "200GB" (powers of 1000) or "1.5GiB" (powers of 1024)."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise ConfigError(
                f"{name} is a number of bytes, or text such as '200GB' or '1.5GiB', not {value!r}."
            )
        power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
        value = float(match[1]) * (1024 if match[3] else 1000) ** power
    if isinstance(value, float) and math.isfinite(value):
        value = round(value)
    return whole_number(name, value, least, most)


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e6:
        raise ConfigError(f"{name} is a number of seconds above 0 and up to 1,000,000, not {value!r}.")
    return float(value)


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, of which `json.loads` would silently keep the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r:.80} twice")
        found[key] = value
    return found


def parse_compressor(given: Any) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or given.keys() - {"complib", "complevel"}:
        raise ConfigError(
            f"compressor is a dict such as {{'complib': 'zlib', 'complevel': 4}}, not {given!r}."
        )
    library = given.get("complib", "zlib")
    level = whole_number("complevel", given.get("complevel", 4 if "complib" in given else 0), 0, 9)
    if library == "lzo":
        # Even where one machine's PyTables has it, the readers' would not.
        warnings.warn("PyTables' wheels are built without lzo, so zlib is used instead.", ObjdsWarning, 3)
        library = "zlib"
    if library not in COMPLIBS:
        raise ConfigError(f"Unknown complib {library!r}. Use one of {', '.join(COMPLIBS)}.")
    return {"complib": library, "complevel": level}
