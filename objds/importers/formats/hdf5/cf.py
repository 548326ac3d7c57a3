"""The CF conventions of netCDF: packed numbers, missing values and units."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from objds.format.links.decoding import Decoding, as_unsigned
from objds.importers import cf_units
from objds.importers.fields import Field, field_for
from objds.importers.formats.hdf5.bit_fields import attribute
from objds.importers.formats.hdf5.files import (
    NotText,
    text_attribute,
)
from objds.importers.options import flags
from objds.importers.survey import Survey, Table, Unreadable
from objds.schema import DataAttribute

_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"
_BOUNDS = ("bnds", "bounds")
_NAME_CLASH = "_nc4_non_coord_"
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

Found = tuple[str, Any, str]
"""A dataset's name as an attribute, the dataset, and its path in the file."""


def number_field(dataset: Any, survey: Survey, name: str, shape: tuple[int, ...]) -> Field:
    """Its `convert` decodes any block of the dataset."""
    plain = field_for(name, dataset.dtype, shape)
    # Most datasets, where looking for each convention in turn would take a third of the survey.
    if not (len(dataset.attrs) or dataset.name.endswith(_BOUNDS) or dataset.fillvalue):
        return plain._replace(meaning=plain.meaning or {})
    meaning = dict(plain.meaning or {})
    if unit := text_attribute(dataset, "DATETIME_UNIT"):  # PyTables' datetime64
        meaning["time"] = f"datetime64[{unit}]"
    if survey.options.raw:
        with suppress(NotText):
            meaning |= _units(dataset)
        is_coded = any(key in dataset.attrs for key in ("scale_factor", "add_offset", "_Unsigned"))
        is_coded |= dataset.dtype.kind == "f" and bool(missing_values(dataset))
        return plain._replace(meaning={**meaning, **({"decoded": False} if is_coded else {})})
    meaning |= _units(dataset)
    decoding = _decoding(dataset, (survey.expected_type(name) or "").startswith(("float", "bfloat")))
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


def decoded(dataset: Any, values: np.ndarray) -> np.ndarray:
    return _decoding(dataset, False)(values.reshape(-1)).reshape(values.shape)


def with_values(found: Sequence[Found], table: Table, survey: Survey) -> list[Found]:
    """Without the dimensions that are no variables."""
    kept = []
    for name, node, location in found:
        if isinstance(node, h5py.Dataset) and (text_attribute(node, "NAME") or "").startswith(_PLACEHOLDER):
            survey.note("netCDF dimensions that have no values of their own were left out.")
            table.options.wants(name)  # so that a pattern which names it has matched
        else:
            kept.append((name.replace(_NAME_CLASH, ""), node, location))
    return kept


def time_units(dataset: Any) -> dict[str, Any]:
    """Its units and calendar, if it holds times."""
    found = cf_units.spelled(text_attribute(dataset, "units"), text_attribute(dataset, "calendar"))
    return found if "calendar" in found else {}


def default_fill(dtype: np.dtype[Any]) -> float:
    return _DEFAULT_FILLS.get(dtype.name, np.nan)


def _decoding(dataset: Any, wants_float: bool) -> Decoding:
    stored = np.dtype(dataset.dtype.name)
    unsigned = stored.kind == "i" and (text_attribute(dataset, "_Unsigned") or "").lower() == "true"
    scale, offset = (_numbers(dataset, key) for key in ("scale_factor", "add_offset"))
    if scale.size > 1 or offset.size > 1:
        raise Unreadable(
            "has several values as its scale_factor or add_offset (--raw takes it as it is stored)"
        )
    factors = float(scale[0]) if scale.size else 1.0, float(offset[0]) if offset.size else 0.0
    dtype = np.dtype(f"uint{8 * stored.itemsize}") if unsigned else stored
    is_packed = factors != (1, 0)
    missing = missing_values(dataset, is_packed or wants_float)
    whole, least, most = (
        _bound(dataset, key, is_packed) for key in ("valid_range", "valid_min", "valid_max")
    )
    limits = [whole[:1], whole[1:]] if whole.size == 2 else [least, most]
    if is_packed:
        is_single = all(one.dtype == np.float32 for one in (scale, offset) if one.size)
        dtype = np.promote_types(stored, np.float32 if is_single else np.float64)
    elif wants_float and stored.kind != "f" and (missing or any(one.size for one in limits)):
        dtype = np.promote_types(stored, np.float32)
    as_read = as_unsigned if unsigned else np.asarray
    low, high = (as_read(one)[0] if one.size else None for one in limits)
    return Decoding(dtype, unsigned, tuple(as_read(np.array(missing, stored))), low, high, *factors)


def _bound(dataset: Any, key: str, is_packed: bool) -> np.ndarray:
    """In the stored type, or empty if that can't hold it."""
    given = _numbers(dataset, key)
    with np.errstate(all="ignore"):
        cast = given.astype(dataset.dtype.name)
    # Floats beside packed numbers are in unpacked units by some writers' habit, and in packed ones by others'.
    is_open = is_packed and given.dtype.kind == "f" and given.dtype.name != cast.dtype.name
    return cast[:0] if is_open or not np.array_equal(cast, given) else cast


def missing_values(dataset: Any, as_floats: bool = False) -> list[Any]:
    """In the stored type, as far as that can hold them. Integers have netCDF's default fill only `as_floats`."""
    given = [*_numbers(dataset, "_FillValue"), *_numbers(dataset, "missing_value")]
    is_float = dataset.dtype.kind == "f"
    if (is_float or as_floats) and "_FillValue" not in dataset.attrs and _has_default_fill(dataset):
        given.append(np.array(default_fill(dataset.dtype), dataset.dtype.name)[()])
    with np.errstate(all="ignore"):
        cast = [(one, np.asarray(one).astype(dataset.dtype.name)[()]) for one in given if not np.isnan(one)]
    return list(dict.fromkeys(stored for one, stored in cast if is_float or stored == one))


def _has_default_fill(dataset: Any) -> bool:
    """A variable that is not filled in advance has none in HDF5's terms, yet netCDF4 writes it for masked values."""
    if dataset.dtype.itemsize == 1 or dataset.dtype.name not in _DEFAULT_FILLS:  # Every byte may be a value.
        return False
    is_netcdf = "_Netcdf4Coordinates" in dataset.attrs or "_NCProperties" in dataset.file.attrs
    return is_netcdf or dataset.fillvalue.item() == default_fill(dataset.dtype)


def _numbers(dataset: Any, key: str) -> np.ndarray:
    value = attribute(dataset, key)
    if value is None or isinstance(value, h5py.Empty):
        return np.empty(0)
    values = np.asarray(value).reshape(-1)
    try:
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (ValueError, TypeError):
        if key in ("scale_factor", "add_offset"):
            raise Unreadable(f"has the {key} {value!r:.40}, which is no number (--raw ignores it)") from None
        return np.empty(0)


def _units(dataset: Any) -> dict[str, Any]:
    """In one spelling, as far as that is plain."""
    described = dataset
    if "units" not in dataset.attrs and (name := dataset.name.rpartition("/")[2]).endswith(_BOUNDS):
        # Bounds have the units of their coordinate.
        beside = (
            dataset.parent[key]
            for key in dataset.parent
            if isinstance(dataset.parent.get(key, getlink=True), h5py.HardLink)
        )
        described = next((one for one in beside if text_attribute(one, "bounds") == name), dataset)
    found = cf_units.spelled(text_attribute(described, "units"), text_attribute(described, "calendar"))
    if words := text_attribute(dataset, "flag_meanings"):
        numbers = [*_numbers(dataset, "flag_values").tolist(), *_numbers(dataset, "flag_masks").tolist()]
        found["flags"] = dict(zip(words.split(), numbers, strict=False))
    return found
