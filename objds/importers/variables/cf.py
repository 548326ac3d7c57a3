"""The CF conventions of netCDF: packed numbers, missing values and units."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from objds import cf_units
from objds.format.links.decoding import Unpacking, as_unsigned
from objds.importers.options import flags
from objds.importers.surveying.fields import Field, field_for
from objds.importers.surveying.survey import Survey, Unreadable
from objds.importers.variables.base import NotText, Variable, all_values
from objds.schema import DataAttribute

_VERTICAL_NAMES = ("level", "lev", "plev", "pressure_level", "isobaricinhpa", "height", "depth", "altitude")
_HORIZONTAL_NAMES = ("lat", "latitude", "lon", "longitude")
_BOUNDS = ("bnds", "bounds")
_DEFAULT_FILLS = {
    "int8": -127,
    "uint8": 255,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}
"""What netCDF stores for a missing value in a variable without a _FillValue."""


def number_field(variable: Variable, survey: Survey, name: str, shape: tuple[int, ...]) -> Field:
    """Its `convert` decodes any block of the variable."""
    plain = field_for(name, variable.dtype, shape)
    if variable.is_plain and not variable.path.endswith(_BOUNDS):
        return plain._replace(meaning=plain.meaning or {})
    meaning = dict(plain.meaning or {})
    if unit := variable.text("DATETIME_UNIT"):  # PyTables' datetime64
        meaning["time"] = f"datetime64[{unit}]"
    if survey.options.raw:
        with suppress(NotText):
            meaning |= _units(variable)
        is_coded = any(
            variable.attribute(key) is not None for key in ("scale_factor", "add_offset", "_Unsigned")
        )
        is_coded |= variable.dtype.kind == "f" and bool(missing_values(variable))
        return plain._replace(meaning={**meaning, **({"decoded": False} if is_coded else {})})
    meaning |= _units(variable)
    decoding = _decoding(variable, (survey.expected_type(name) or "").startswith(("float", "bfloat")))
    is_float = decoding.dtype.kind == "f"
    if decoding.missing:
        meaning["missing"] = "NaN" if is_float else sorted(map(int, decoding.missing))
    if decoding.missing and not is_float:
        survey.note(
            f"In {name!r}, {meaning['missing']} stands for a missing value. For NaN there, pass "
            f"{flags('--type', [f'{name}=float64'])}"
        )
    has_gaps = bool(decoding.missing) or decoding.least is not None or decoding.most is not None
    if not (decoding.unsigned or (decoding.scale, decoding.offset) != (1, 0) or (is_float and has_gaps)):
        return plain._replace(meaning=meaning)
    survey.note(
        f"{name!r} is decoded by the CF conventions, with NaN where it has no value. --raw turns that off."
    )
    return Field(DataAttribute(name, decoding.dtype, shape), decoding, {**meaning, "decoded": True})


def values_of(variable: Variable) -> Callable[[], np.ndarray]:
    """What reads and decodes all of them, at any time."""
    variable.require_readable()
    opener, decoding = variable.opener, _decoding(variable, False) if variable.dtype.kind in "iuf" else None

    def read() -> np.ndarray:
        values = all_values(opener)
        return decoding(values.reshape(-1)).reshape(values.shape) if decoding else values

    return read


def is_vertical(coordinate: Variable) -> bool:
    is_marked = coordinate.text("axis") == "Z" or coordinate.text("positive") is not None
    return is_marked or _own_name(coordinate) in _VERTICAL_NAMES


def is_spatial(coordinate: Variable) -> bool:
    is_marked = coordinate.text("axis") in ("X", "Y") or (coordinate.text("units") or "").startswith(
        "degrees_"
    )
    return is_marked or _own_name(coordinate) in _HORIZONTAL_NAMES or is_vertical(coordinate)


def _own_name(variable: Variable) -> str:
    return variable.path.rpartition("/")[2].lower()


def time_units(variable: Variable) -> dict[str, Any]:
    """Its units and calendar, if it holds times."""
    if variable.holds_datetimes:
        return cf_units.units_of_datetimes(np.datetime_data(variable.dtype)[0])
    found = cf_units.spelled(variable.text("units"), variable.text("calendar"))
    return found if "calendar" in found and variable.dtype.kind in "iuf" else {}


def times_of(variable: Variable) -> Callable[[np.ndarray], np.ndarray]:
    """What makes float64 of its stored times, with NaN for missing ones."""
    if variable.dtype.kind == "M":
        return partial(_as_floats, lambda stored: stored.astype(np.int64), [])
    return partial(_as_floats, _decoding(variable, False), missing_values(variable))


def missing_times(values: np.ndarray, stated: Any) -> np.ndarray:
    """Which times are missing: NaN, one of the `stated` markers, or xarray's or netCDF's own marker."""
    if values.dtype.kind == "f":
        return np.asarray(np.isnan(values))
    missing = np.zeros(values.shape, bool)
    for marker in [*(stated if isinstance(stated, list) else ()), *usual_markers(values.dtype)]:
        missing |= values == marker
    return missing


def usual_markers(dtype: np.dtype[Any]) -> list[int]:
    return [cf_units.NOT_A_TIME] * (dtype == np.int64) + [int(default_fill(dtype))] * (dtype.itemsize > 1)


def _as_floats(
    decode: Callable[[np.ndarray], np.ndarray], stated: list[Any], stored: np.ndarray
) -> np.ndarray:
    values = decode(stored.astype(stored.dtype.newbyteorder("=")))
    return np.where(missing_times(values, stated), np.nan, values.astype(np.float64))


def default_fill(dtype: np.dtype[Any]) -> float:
    return _DEFAULT_FILLS.get(dtype.name, np.nan)


def _decoding(variable: Variable, wants_float: bool) -> Unpacking:
    stored = np.dtype(variable.dtype.name)
    unsigned = stored.kind == "i" and (variable.text("_Unsigned") or "").lower() == "true"
    scale, offset = (_numbers(variable, key) for key in ("scale_factor", "add_offset"))
    if scale.size > 1 or offset.size > 1:
        raise Unreadable(
            "has several values as its scale_factor or add_offset (--raw takes it as it is stored)"
        )
    factors = float(scale[0]) if scale.size else 1.0, float(offset[0]) if offset.size else 0.0
    dtype = np.dtype(f"uint{8 * stored.itemsize}") if unsigned else stored
    is_packed = factors != (1, 0)
    missing = missing_values(variable, is_packed or wants_float)
    whole, least, most = (
        _bound(variable, key, is_packed) for key in ("valid_range", "valid_min", "valid_max")
    )
    limits = [whole[:1], whole[1:]] if whole.size == 2 else [least, most]
    if is_packed:
        is_single = all(one.dtype == np.float32 for one in (scale, offset) if one.size)
        dtype = np.promote_types(stored, np.float32 if is_single else np.float64)
    elif wants_float and stored.kind != "f" and (missing or any(one.size for one in limits)):
        dtype = np.promote_types(stored, np.float32)
    as_read = as_unsigned if unsigned else np.asarray
    low, high = (as_read(one)[0] if one.size else None for one in limits)
    return Unpacking(dtype, unsigned, tuple(as_read(np.array(missing, stored))), low, high, *factors)


def _bound(variable: Variable, key: str, is_packed: bool) -> np.ndarray:
    """A valid bound in the stored type, or an empty array if that type can't hold it."""
    given = _numbers(variable, key)
    with np.errstate(all="ignore"):
        cast = given.astype(variable.dtype.name)
    # Floats beside packed numbers are in unpacked units by some writers' habit, and in packed ones by others'.
    is_open = is_packed and given.dtype.kind == "f" and given.dtype.name != cast.dtype.name
    return cast[:0] if is_open or not np.array_equal(cast, given) else cast


def missing_values(variable: Variable, as_floats: bool = False) -> list[Any]:
    """The markers of missing values that the stored type can hold.

    For integers, netCDF's default fill counts only with `as_floats`.
    """
    given = [*_numbers(variable, "_FillValue"), *_numbers(variable, "missing_value")]
    is_float = variable.dtype.kind == "f"
    if (is_float or as_floats) and variable.attribute("_FillValue") is None and _has_default_fill(variable):
        given.append(np.array(default_fill(variable.dtype), variable.dtype.name)[()])
    with np.errstate(all="ignore"):
        cast = [(one, np.asarray(one).astype(variable.dtype.name)[()]) for one in given if not np.isnan(one)]
    return list(dict.fromkeys(stored for one, stored in cast if is_float or stored == one))


def _has_default_fill(variable: Variable) -> bool:
    """Every byte may be a value."""
    dtype = variable.dtype
    return dtype.itemsize > 1 and dtype.name in _DEFAULT_FILLS and variable.has_fill(default_fill(dtype))


def _numbers(variable: Variable, key: str) -> np.ndarray:
    value = variable.attribute(key)
    if value is None:
        return np.empty(0)
    values = np.asarray(value).reshape(-1)
    try:
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (ValueError, TypeError):
        if key in ("scale_factor", "add_offset"):
            raise Unreadable(f"has the {key} {value!r:.40}, which is no number (--raw ignores it)") from None
        return np.empty(0)


def _units(variable: Variable) -> dict[str, Any]:
    """Its units, in one spelling where that is unambiguous."""
    described = variable
    if variable.path.endswith(_BOUNDS) and variable.attribute("units") is None:
        name = variable.path.rpartition("/")[2]  # Bounds have the units of their coordinate.
        described = next((one for one in variable.beside() if one.text("bounds") == name), variable)
    found = cf_units.spelled(described.text("units"), described.text("calendar"))
    if words := variable.text("flag_meanings"):
        numbers = [*_numbers(variable, "flag_values").tolist(), *_numbers(variable, "flag_masks").tolist()]
        found["flags"] = dict(zip(words.split(), numbers, strict=False))
    return found
