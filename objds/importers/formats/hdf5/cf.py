"""The CF conventions of netCDF: packed numbers, missing values, units, and dimensions."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from objds.format.digest import digest_of
from objds.format.links.decoding import Decoding, as_unsigned
from objds.importers import cf_units
from objds.importers.fields import Field, field_for
from objds.importers.formats.hdf5.bit_fields import attribute
from objds.importers.formats.hdf5.files import (
    MAX_ATTRIBUTE_BYTES,
    plain_value,
    require_readable,
    text_attribute,
)
from objds.importers.options import flags
from objds.importers.survey import Survey, Table, Unreadable
from objds.schema import DataAttribute

_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"
_BOUNDS = ("bnds", "bounds")
_NAME_CLASH = "_nc4_non_coord_"
_DEFAULT_FLOAT_FILL = 9.969209968386869e36

Found = tuple[str, Any, str]
"""A dataset's name as an attribute, the dataset, and its path in the file."""


def number_field(dataset: Any, survey: Survey, name: str, shape: tuple[int, ...]) -> Field:
    """Its `convert` decodes any block of the dataset. Times count from the epoch that came first."""
    field = _decoded_field(dataset, survey, name, shape)
    if survey.options.raw or "calendar" not in field.meaning:
        return field
    stored, units = survey.stored.meanings.get(name, {}), field.meaning["units"]
    target = survey.time_units.setdefault(name, stored.get("units", units))
    shift = cf_units.shift_between(units, target, field.meaning["calendar"])
    if units == target or shift is None or field.meaning.get("missing", "NaN") != "NaN":
        return field
    survey.note(f"The sources count {name!r} from several epochs, so all are converted to {target}.")
    is_whole = field.attribute.dtype.kind != "f" and shift.scale.denominator == shift.offset.denominator == 1
    dtype, number = ("int64", int) if is_whole else ("float64", float)
    return Field(
        DataAttribute(name, dtype, shape),
        lambda block: field.convert(block).astype(dtype) * number(shift.scale) + number(shift.offset),
        {**field.meaning, "units": target},
    )


def _decoded_field(dataset: Any, survey: Survey, name: str, shape: tuple[int, ...]) -> Field:
    plain = field_for(name, dataset.dtype, shape)
    # Most datasets, where looking for each convention in turn would take a third of the survey.
    if not (len(dataset.attrs) or dataset.name.endswith(_BOUNDS) or dataset.fillvalue):
        return plain._replace(meaning=plain.meaning or {})
    meaning = {**(plain.meaning or {}), **_units(dataset)}
    if survey.options.raw:
        is_coded = any(key in dataset.attrs for key in ("scale_factor", "add_offset", "_Unsigned"))
        is_coded |= dataset.dtype.kind == "f" and bool(_missing(dataset))
        return plain._replace(meaning={**meaning, **({"decoded": False} if is_coded else {})})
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


def variables(found: Sequence[Found], table: Table, survey: Survey) -> list[Found]:
    """Those that can be rows. A dimension is none, and the coordinates of a row's own axes are kept aside."""
    kept = with_values(found, table, survey)
    wanted = [one for one in kept if isinstance(one[1], h5py.Dataset) and table.options.wants(one[0])]
    main = max((node for _, node, _ in wanted if node.shape), key=lambda node: node.size, default=None)
    if main is None or not (
        inner := {_dimension(main, axis) for axis in range(1, main.ndim)} - {None, _dimension(main, 0)}
    ):
        return kept
    beside = {text_attribute(node, key) for _, node, _ in wanted for key in ("bounds", "grid_mapping")}
    beside |= {word for _, node, _ in wanted for word in (text_attribute(node, "coordinates") or "").split()}
    aside = set()
    for name, node, _ in wanted:
        is_coordinate = node.id in inner or name.rpartition("/")[2] in beside
        if (node.shape and _dimension(node, 0) in inner) or (not node.shape and is_coordinate):
            aside.add(name)
            with table.trying(name):
                if not is_coordinate or node.nbytes > MAX_ATTRIBUTE_BYTES:
                    raise Unreadable(f"runs along an inner dimension of {main.name!r}, not along its rows")
                _keep_coordinate(name, node, table, survey)
    return [one for one in kept if one[0] not in aside]


def _keep_coordinate(name: str, node: Any, table: Table, survey: Survey) -> None:
    """Rows of other files must lie on the same grid."""
    require_readable(node)
    values = np.asarray(node[()])
    if values.dtype.kind in "iuf" and values.ndim:
        values = decoded(node, values)
    listed = plain_value(values)
    survey.metadata.setdefault(table.origin, {}).setdefault(name, {})["values"] = listed
    if values.ndim:
        same = values.astype("<f4").tobytes() if values.dtype.kind in "iuf" else repr(listed).encode()
        ends = f"{values.flat[0]!s:.20} to {values.flat[-1]!s:.20}" if values.size else "nothing"
        table.meanings[name] = {"coordinates": f"{ends} ({digest_of([same])[:12]})"}
    survey.note(
        f"{name!r} is a coordinate of every row, not rows of its own. Its values are kept as metadata."
    )


def _dimension(node: Any, axis: int) -> Any:
    if axis == 0 and node.is_scale:
        return node.id
    scales: Any = node.dims[axis] if "DIMENSION_LIST" in node.attrs else ()
    return scales[0].id if len(scales) else None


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
    if factors != (1, 0):
        is_single = all(one.dtype == np.float32 for one in (scale, offset) if one.size)
        dtype = np.promote_types(stored, np.float32 if is_single else np.float64)
    elif wants_float and stored.kind != "f" and _missing(dataset):
        dtype = np.promote_types(stored, np.float32)
    bounds = [_numbers(dataset, key) for key in ("valid_range", "valid_min", "valid_max")]
    # A range of another type is in unpacked units by some writers' habit, and in packed ones by others'.
    whole, least, most = (one if one.dtype.name == stored.name else np.empty(0, stored) for one in bounds)
    limits = [whole[:1], whole[1:]] if whole.size == 2 else [least, most]
    as_read = as_unsigned if unsigned else np.asarray
    low, high = (as_read(one)[0] if one.size else None for one in limits)
    missing = tuple(as_read(np.array(_missing(dataset), stored)))
    return Decoding(dtype, unsigned, missing, low, high, factors[0], factors[1])


def _missing(dataset: Any) -> list[Any]:
    """In the stored type, as far as that can hold them."""
    given = [*_numbers(dataset, "_FillValue"), *_numbers(dataset, "missing_value")]
    is_float = dataset.dtype.kind == "f"
    if is_float and "_FillValue" not in dataset.attrs and float(dataset.fillvalue) == _DEFAULT_FLOAT_FILL:
        given.append(dataset.fillvalue)
    with np.errstate(all="ignore"):
        cast = [(one, np.asarray(one).astype(dataset.dtype.name)[()]) for one in given if not np.isnan(one)]
    return list(dict.fromkeys(stored for one, stored in cast if is_float or stored == one))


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
