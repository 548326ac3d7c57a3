"""Packed numbers and missing values, as the CF conventions define them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from objds.format.entries import typed
from objds.schema import NUMBER_TYPES


@dataclass(frozen=True)
class Unpacking:
    """From stored numbers to those that they stand for. It takes any block of the array."""

    dtype: np.dtype[Any]
    unsigned: bool
    missing: tuple[Any, ...]
    least: Any
    most: Any
    scale: float
    offset: float

    def __call__(self, block: np.ndarray) -> np.ndarray:
        stored = as_unsigned(block) if self.unsigned else block
        if self.dtype.kind != "f":
            return stored
        values = stored.astype(self.dtype)
        if (self.scale, self.offset) != (1, 0):
            with np.errstate(over="ignore", invalid="ignore"):
                values = (stored * np.float64(self.scale) + np.float64(self.offset)).astype(self.dtype)
        for value in self.missing:
            values[stored == value] = np.nan
        for bound, is_past in ((self.least, np.less), (self.most, np.greater)):
            if bound is not None:
                values[is_past(stored, bound)] = np.nan
        return values

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": self.dtype.name,
            "unsigned": self.unsigned,
            "missing": list(map(_to_json, self.missing)),
            **{name: _to_json(getattr(self, name)) for name in ("least", "most", "scale", "offset")},
        }

    @classmethod
    def from_dict(cls, entry: Any) -> "Unpacking":
        least, most = (None if entry[name] is None else _from_json(entry[name]) for name in ("least", "most"))
        return cls(
            np.dtype(NUMBER_TYPES[NUMBER_TYPES.index(entry["type"])]),
            typed(entry["unsigned"], bool),
            tuple(map(_from_json, typed(entry["missing"], list))),
            least,
            most,
            float(_from_json(entry["scale"])),
            float(_from_json(entry["offset"])),
        )


def as_unsigned(values: np.ndarray) -> np.ndarray:
    return values.astype(f"uint{8 * values.itemsize}")


def _to_json(number: Any) -> int | str | None:
    """Floats are text, since JSON has no infinity."""
    if number is None:
        return None
    return int(number) if isinstance(number, int | np.integer) else repr(float(number))


def _from_json(number: Any) -> int | float:
    return number if type(number) is int else float(typed(number, str))
