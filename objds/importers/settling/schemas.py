"""One schema for all the parts, and for the dataset that they are appended to."""

from typing import Any

import numpy as np

from objds.cf_units import unit_of_instants
from objds.datatypes.registry import kind_of
from objds.errors import DataError, SchemaError
from objds.importers.options import flags
from objds.importers.surveying.batches import RaggedColumn, RawBatch
from objds.importers.surveying.survey import Part, Survey
from objds.names import listing
from objds.schema import NUMBER_TYPES, DataAttribute, Schema, parse_schema

_NEVER_IMPLIED = ("time", "enum")
"""Meanings that all parts must state. A file that states no units is taken to have the others'."""


def merge_schemas(survey: Survey, declared: Schema | None) -> Schema:
    """Declared attributes win: the saver then refuses any value that they can't hold."""
    options, first = survey.options, survey.parts[0]
    names = [attribute.name for attribute in first.schema]
    for part in survey.parts[1:]:
        _require_same_names(first, part)
    # A group or a glob stands for what the sources hold, and not for the masks that are added to it.
    retyped = [name for name in names if name in options.seen or options.types.names(name)]
    types = {name: options.types.get(name) for name in retyped if name in options.types}
    types = _stored_times(survey) | types
    options.types.require_used(names)
    if declared is not None:
        _require_declared_names(declared, names, first.origin)
        return declared
    merged: dict[str, DataAttribute] = {}
    for part in survey.parts:
        for found in part.schema:
            attribute = _retyped(found, types.get(found.name))
            known = merged.setdefault(found.name, attribute)
            if known != attribute:
                merged[found.name] = _merge(known, attribute, first, part, survey)
    for name in names:
        options.vary.position(name)
    if options.select:
        names.sort(key=lambda name: _position(options.select.position(name)))
    return parse_schema([merged[name] for name in names])


def merge_meanings(parts: list[Part], stored: dict[str, Any], raw: bool) -> dict[str, Any]:
    """Equal numbers must mean equal things, in all parts and in the stored rows."""
    merged = {name: dict(meaning) for name, meaning in stored.items()}
    told_by: dict[tuple[str, str], str] = {}
    for part in parts:
        for name in part.meanings.keys() | parts[0].meanings.keys():
            meaning, first = part.meanings.get(name, {}), parts[0].meanings.get(name, {})
            if any((key in meaning) != (key in first) for key in _NEVER_IMPLIED):
                raise _other_meaning(name, meaning or None, part, first or None, parts[0].origin)
            known = merged.setdefault(name, {})
            for key, value in meaning.items():
                if key not in known:
                    known[key], told_by[name, key] = value, part.origin
                elif known[key] != value and not (raw and key not in (*_NEVER_IMPLIED, "decoded")):
                    where = told_by.get((name, key), "the dataset")
                    raise _other_meaning(name, {key: value}, part, {key: known[key]}, where)
    return merged


def fit_stored(schema: Schema, stored: Schema, where: str) -> Schema:
    """The stored attributes, if they hold the imported ones without loss."""
    by_name = {attribute.name: attribute for attribute in stored}
    if len(schema) != len(stored) or not all(_holds(by_name.get(one.name), one) for one in schema):
        raise SchemaError(
            f"The sources can't be appended to {where}: they hold {list(schema)}, and it holds "
            f"{list(stored)}. Match them with --select, --skip and --type, and with --raw if the stored numbers "
            "were not decoded. Or replace it with --refresh."
        )
    return stored


def conform(batch: RawBatch, schema: Schema, part: Part) -> RawBatch:
    """The conversions that a type chosen by the user may need; the saver does the rest."""
    for attribute in schema:
        if isinstance(values := batch[attribute.name], RaggedColumn):
            if (
                not attribute.datatype.is_media
                and attribute.type == values.attribute.type
                and _holds(attribute, values.attribute)
            ):
                continue
            batch[attribute.name] = list(values)
        if attribute.datatype.is_binary:
            batch[attribute.name] = [_as_bytes(value, attribute) for value in batch[attribute.name]]
        elif attribute.datatype.is_text:
            batch[attribute.name] = [_as_text(value, attribute) for value in batch[attribute.name]]
        elif attribute.dtype.kind == "M":
            batch[attribute.name] = _as_times(batch[attribute.name], attribute, part)
    return batch


def _as_times(values: Any, attribute: DataAttribute, part: Part) -> Any:
    """Counts become times only in the unit that their source states. Text is left to the saver."""
    if isinstance(values, list):
        return [_as_times(one, attribute, part) for one in values]
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return values
    if (unit := unit_of_instants(part.meanings.get(attribute.name, {}))) is None:
        raise DataError(
            f"{attribute.name!r} holds numbers, and no timestamps, so it can't be {attribute.type}. Import it into "
            "a new dataset without --type; between() also reads times whose units follow the CF conventions."
        )
    return values.astype(np.int64).view(f"M8[{unit}]")


def _as_text(value: Any, attribute: DataAttribute) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind == "S":
        value = value.item()
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise DataError(
            f"{attribute.name!r} holds {value!r:.60}, which is not UTF-8 text. "
            f"To keep its bytes, pass {flags('--type', [f'{attribute.name}=bytes'])}"
        ) from None


def _as_bytes(value: Any, attribute: DataAttribute) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):  # never left as text, which the saver would open as an image's path
        return value.encode()
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.name in ("uint8", "int8"):
        return value.tobytes()
    raise DataError(f"Attribute {attribute.name!r} can't be {attribute.type}: its values are not bytes.")


def _position(found: int | None) -> float:
    return np.inf if found is None else found


def _stored_times(survey: Survey) -> dict[str, str | None]:
    """Timestamps are integers by default, but follow a dataset that holds them as `datetime64`."""
    meanings = survey.parts[0].meanings
    return {
        name: stored.type
        for name, stored in survey.stored.types.items()
        if stored.dtype.kind == "M" and unit_of_instants(meanings.get(name, {}))
    }


def _retyped(attribute: DataAttribute, type_name: str | None) -> DataAttribute:
    if type_name is None or type_name == attribute.type:
        return attribute
    return DataAttribute(
        attribute.name,
        type_name,
        () if kind_of(type_name).is_blob and not kind_of(type_name).is_sparse else attribute.shape,
    )


def _merge(
    one: DataAttribute, other: DataAttribute, first: Part, part: Part, survey: Survey
) -> DataAttribute:
    name, type_name = one.name, _wider_type(one, other)
    conflict = f"{name!r} is {one.type} {one.shape} in {first.origin}, but {other.type} {other.shape} in {part.origin}"
    if type_name is None:
        raise SchemaError(f"{conflict}. Choose one type with {flags('--type', [f'{name}=TYPE'])}")
    if len(one.shape) != len(other.shape):
        raise SchemaError(f"{conflict}. Import them apart, or leave it out with {flags('--skip', [name])}")
    shape = [size if size == its else None for size, its in zip(one.shape, other.shape, strict=True)]
    if tuple(shape) not in (one.shape, other.shape) and name not in survey.options.vary:
        raise SchemaError(f"{conflict}. If its size varies by row, pass {flags('--vary', [name])}")
    if one.type != other.type:
        survey.note(f"The sources give {name!r} several types, so it has one that holds them all.")
    return DataAttribute(name, type_name, shape, max(one.itemsize, other.itemsize) * (type_name == "string"))


def _wider_type(one: DataAttribute, other: DataAttribute) -> str | None:
    """The narrowest type that holds every value of both exactly."""
    types = {one.type, other.type}
    if len(types) == 1:
        return one.type
    if "string" in types and (one.datatype.is_text or other.datatype.is_text):
        return "str"
    if not types <= set(NUMBER_TYPES) - {"bfloat16"}:
        return None
    wider = np.promote_types(one.dtype, other.dtype)
    return None if wider.kind in "fc" and types & {"int64", "uint64"} else wider.name


def _holds(stored: DataAttribute | None, found: DataAttribute) -> bool:
    return (
        stored is not None
        and _wider_type(stored, found) == stored.type
        and (stored.type != "string" or stored.itemsize >= found.itemsize)
        and len(stored.shape) == len(found.shape)
        and all(size in (None, its) for size, its in zip(stored.shape, found.shape, strict=True))
    )


def _require_same_names(first: Part, part: Part) -> None:
    ours, theirs = ({attribute.name for attribute in one.schema} for one in (first, part))
    if ours != theirs:
        sides = ((first, ours - theirs), (part, theirs - ours))
        lines = "; ".join(f"only in {one.origin}: {listing(sorted(only))}" for one, only in sides if only)
        raise SchemaError(
            f"The sources hold different attributes ({lines}). Name the ones you want with --select, or leave "
            f"these out with {flags('--skip', sorted(ours ^ theirs))}"
        )


def _require_declared_names(declared: Schema, names: list[str], origin: str) -> None:
    wanted = [attribute.name for attribute in declared]
    if set(wanted) != set(names):
        raise SchemaError(
            f"The config declares {listing(wanted)}, but {origin} holds {listing(names)}. "
            "Leave attributes out of the config, or match them with select= or skip=."
        )


def _other_meaning(name: str, found: Any, part: Part, known: Any, where: str) -> SchemaError:
    advice = f"Convert one, or leave it out with {flags('--skip', [name])}"
    if {"columns", "categories"} & set(found or ()):
        advice = "Import all of them with --from pandas, which makes each column an attribute."
    elif "coordinates" in (found or {}):
        advice = f"Save them on one grid, or take the same values of all with --sel {name}=A,B,..."
    elif "missing" in (found or {}):
        advice = f"For NaN in place of both, import all of them with {flags('--type', [f'{name}=float64'])}"
    elif "units" in (found or {}):
        advice = f"If those are the same, --raw takes the numbers as they are stored. If not: {advice}"
    elif "decoded" in (found or {}):
        advice = "Pass --raw to all imports into this dataset, or to none."
    return SchemaError(
        f"The numbers in {name!r} stand for {known!s:.300} in {where}, but for {found!s:.300} in {part.origin}. "
        + advice
    )
