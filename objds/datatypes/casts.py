"""Casts between number types that either keep the values or say which one they would change."""

import math
from typing import Any

import numpy as np


class Refused(Exception):
    """A value that can't be stored. Whoever knows the attribute turns this into a DataError."""

    def __init__(self, cause: str, row: int | None = None) -> None:
        super().__init__(cause)
        self.cause, self.row = cause, row


def cast(values: np.ndarray, dtype: np.dtype[Any], unsafe: bool) -> np.ndarray:
    """`values` as `dtype`. Floats may round; nothing else may change, unless `unsafe`."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "O":
        return _cast_objects(values, dtype, unsafe)
    if values.dtype.kind == "V" and "float" in values.dtype.name:  # bfloat16 and the float8 types
        values = values.astype(np.float32)
    if values.dtype.kind not in "biufc":
        raise Refused(f"values of type {values.dtype} are not numbers", 0)
    with np.errstate(all="ignore"):
        source = values.real if dtype.kind != "c" else values
        result = source.astype(dtype)
        if unsafe:
            return result
        kept = _kept(source, result)
        if source.dtype != values.dtype:
            kept = kept & (values.imag == 0)
    if not np.all(kept):
        place = np.unravel_index(int(np.argmin(kept)), values.shape)
        raise _changed(values[place], dtype, place)
    return result


def _changed(value: Any, dtype: np.dtype[Any], place: tuple[Any, ...]) -> Refused:
    if isinstance(value, int) and value.bit_length() > 1024:  # Python may refuse to print it.
        value = f"an integer of {value.bit_length():,} bits"
    cause = (
        f'{value!s:.60} can\'t be stored as {dtype} unchanged. Declare another type, or pass cast="unsafe"'
    )
    return Refused(cause, int(place[0]) if place else None)


def _kept(source: np.ndarray, result: np.ndarray) -> Any:
    if source.dtype.kind == "b":
        return True
    if result.dtype.kind == "b":
        return (source == 0) | (source == 1)
    if result.dtype.kind in "iu":
        return _fit(source, result.dtype)
    if source.dtype.kind in "iu":
        rounded = result.real.astype(np.float64)
        return _fit(rounded, source.dtype) & (rounded.astype(source.dtype) == source)
    if source.dtype.kind == "c":
        return _kept(source.real, result.real) & _kept(source.imag, result.imag)
    return np.isfinite(result) | ~np.isfinite(source)


def _fit(values: np.ndarray, integer: np.dtype[Any]) -> Any:
    """Which values an integer type holds exactly."""
    limits = np.iinfo(integer)
    if values.dtype.kind == "f":
        wide = values if values.itemsize >= 4 else values.astype(np.float32)
        # Both bounds are powers of two, so they are exact as floats.
        return (wide >= float(limits.min)) & (wide < float(limits.max + 1)) & (np.trunc(wide) == wide)
    own = np.iinfo(values.dtype)
    return (values >= max(limits.min, own.min)) & (values <= min(limits.max, own.max))


def _cast_objects(values: np.ndarray, dtype: np.dtype[Any], unsafe: bool) -> np.ndarray:
    """Cast Python numbers one by one, where no single NumPy type holds them all exactly."""
    result = np.empty(values.shape, dtype)
    for place, value in np.ndenumerate(values):
        if not isinstance(value, int | float | complex | np.number | np.bool_):
            raise Refused(f"{value!r:.60} is not a number", place[0] if place else None)
        try:
            if isinstance(value, int) and not -(2**63) <= value < 2**64:
                result[place] = cast(np.asarray(float(value)), dtype, unsafe)
                if not unsafe and not (
                    math.isfinite(real := float(result[place].real)) and int(real) == value
                ):
                    raise OverflowError
            else:
                result[place] = cast(np.asarray(value), dtype, unsafe)
        except (Refused, OverflowError):
            raise _changed(value, dtype, place) from None
    return result
