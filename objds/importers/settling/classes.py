"""One numbering of classes for all parts, and for the rows that are stored already."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from objds.errors import ConfigError, DataError
from objds.importers.surveying.batches import RawBatch
from objds.importers.surveying.huggingface import class_names, features_of
from objds.importers.surveying.survey import Part, Survey, reading
from objds.names import composed, listing
from objds.schema import DataAttribute
from objds.views.classes import CLASSES_FILE, LABEL, Classes, encode_classes, parse_classes

GivenClasses = Iterable[str] | str | os.PathLike[str] | None


def parse_given(given: GivenClasses) -> list[str] | None:
    """A list of names, a file of them (JSON, or one a line), or text with commas between them."""
    if given is None:
        return None
    names: Any = given
    if isinstance(given, str) and "," in given and not os.path.isfile(given):
        names = [name.strip() for name in given.split(",") if name.strip()]
    elif isinstance(given, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(given)):
            raise ConfigError(
                f"--classes is a file of names, or names with commas. There is no file {path!r}."
            )
        with reading(path), open(path, encoding="utf-8-sig") as file:
            text = file.read()
            is_json = text.lstrip().startswith(("[", "{"))
            names = (
                json.loads(text) if is_json else [line.strip() for line in text.split("\n") if line.strip()]
            )
    is_ordered = isinstance(names, Iterable) and not isinstance(names, set | frozenset | dict)
    if not is_ordered or not (names := list(names)) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"classes is a list of names in the order of their numbers, not {names!r:.80}.")
    return list(map(str, names))


def number_classes(survey: Survey, given: list[str] | None) -> None:
    """Makes every part give the dataset's numbers, and adds the file of names."""
    found = {attribute.name: attribute for attribute in survey.parts[0].schema}
    labels = list(dict.fromkeys(name for part in survey.parts for name in part.classes))
    chosen = labels[0] if len(labels) == 1 else LABEL
    is_text = chosen in found and found[chosen].datatype.is_text
    stored_type = survey.stored.types.get(chosen, found.get(chosen))
    if given is not None or (
        is_text and stored_type != found[chosen] and CLASSES_FILE in survey.stored.files
    ):
        if chosen not in found or not (is_text or _is_integer(found[chosen])):
            raise ConfigError(
                f"--classes numbers an attribute {LABEL!r} of text or integers, and there are {listing(found)}."
            )
        labels = list(dict.fromkeys([*labels, chosen]))
    if not labels:
        if CLASSES_FILE in survey.stored.files and CLASSES_FILE not in survey.files:
            survey.note(
                f"The sources name no classes, so their numbers are taken as those of {CLASSES_FILE}."
            )
        return
    classes = _stored_classes(survey)
    for name in labels:
        classes[name] = _settle(survey, name, classes.get(name), given if name == chosen else None)
        shown = f"{name!r} numbers the {len(classes[name]):,} classes in {CLASSES_FILE}"
        survey.note(f"{shown}: {listing(classes[name], 5)}.")
    survey.add_file(CLASSES_FILE, "this import", lambda: [encode_classes(classes)])
    survey.extended.add(CLASSES_FILE)


def _is_integer(attribute: DataAttribute) -> bool:
    return attribute.type.startswith(("int", "uint"))


def _stored_classes(survey: Survey) -> Classes:
    if CLASSES_FILE in survey.stored.files:
        with suppress(ValueError):
            return parse_classes(survey.stored.json(CLASSES_FILE, object))
        raise survey.stored.foreign_file(CLASSES_FILE)
    # Earlier releases kept Hugging Face's names only with each source's metadata.
    found = [class_names(features_of(one.get("huggingface"))) for one in survey.stored.sources]
    return found[0] if found and all(one == found[0] for one in found) else {}


def _settle(survey: Survey, name: str, stored: list[str] | None, given: list[str] | None) -> list[str]:
    if stored is None and given is None and survey.stored.rows and name in survey.stored.types:
        raise _unnamed_rows(survey, name)
    if stored and given and _spelled(given[: len(stored)]) != _spelled(stored):
        raise ConfigError(
            f"--classes must start with the classes that {survey.stored.url} has, in their order: "
            f"{listing(stored)}. To number them anew, pass --refresh."
        )
    classes = list(given or stored or ())
    owns = [part.classes[name] for part in survey.parts if name in part.classes]
    for own in [] if given else [survey.class_order.get(name, []), *owns]:
        if _spelled(own[: len(classes)]) == _spelled(classes):
            classes += own[len(classes) :]  # as they are: ImageNet has two classes named "crane"
        else:
            known = set(_spelled(classes))
            classes += [one for one in dict.fromkeys(own) if composed(one) not in known]
    for part in survey.parts:
        _renumber(part, name, classes, survey, fixed=given is not None)
    return classes


def _unnamed_rows(survey: Survey, name: str) -> DataError:
    earlier = []
    with suppress(ValueError):
        earlier = parse_classes(survey.stored.dropped_json(CLASSES_FILE)).get(name, [])
    hint = f" An earlier version had {listing(earlier)}." if earlier else ""
    return DataError(
        f"The numbers in {name!r} of {survey.stored.url} have no names, so a new class could get the number of "
        f"an old one.{hint} Give all classes with --classes, the stored ones first and in their order."
    )


def _spelled(names: Sequence[str]) -> list[str]:
    return list(map(composed, names))


def _renumber(part: Part, name: str, classes: list[str], survey: Survey, fixed: bool) -> None:
    spelled, own = _spelled(classes), part.classes.get(name)
    numbers = {one: number for number, one in enumerate(spelled)}
    convert: Callable[[Any], Any]
    if any(attribute.name == name and attribute.datatype.is_text for attribute in part.schema):
        part.schema = tuple(DataAttribute(name, "int64") if one.name == name else one for one in part.schema)
        convert = partial(_numbers_of, numbers, part.origin)
    elif own is None:
        if not fixed:
            raise DataError(
                f"{part.origin} doesn't name the classes in {name!r}, and other sources do. If it numbers them "
                "alike, give the names with --classes."
            )
        convert = partial(_looked_up, np.arange(len(classes)), f"{name!r} in {part.origin}")
    elif _spelled(own) == spelled[: len(own)]:
        return
    else:
        if len(numbers) < len(classes) or len(set(own)) < len(own):
            raise DataError(f"{part.origin} numbers its classes differently, and two of them share a name.")
        convert = partial(_looked_up, _numbers_of(numbers, part.origin, own), f"{name!r} in {part.origin}")
        if not part.files:
            survey.tally(
                f"number the classes in {name!r} differently, and were renumbered", part.origin, "sources"
            )
    read = part.read

    def renumbered() -> Iterator[RawBatch]:
        for batch in read():
            yield {**batch, name: convert(batch[name])}

    part.read = renumbered


def _numbers_of(numbers: dict[str, int], origin: str, names: Iterable[str | bytes]) -> np.ndarray:
    spelled = [composed(name.decode() if isinstance(name, bytes) else name) for name in names]
    if unknown := list(dict.fromkeys(name for name in spelled if name not in numbers)):
        raise DataError(
            f"{origin} has the classes {listing(unknown)}, which have no number. Add them at the end of --classes."
        )
    return np.array([numbers[name] for name in spelled], "int64")


def _looked_up(table: np.ndarray, where: str, values: Any) -> Any:
    """Renumber labels by a table. A negative number stands for no class, and stays."""
    if not isinstance(values, np.ndarray):
        return [_looked_up(table, where, row) for row in values]
    if values.size and values.max() >= len(table):
        raise DataError(f"{where} holds {values.max()}, but only {len(table):,} classes have names.")
    numbers = values.astype("int64")
    return np.where(numbers < 0, numbers, table[np.maximum(numbers, 0)])
