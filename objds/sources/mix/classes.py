"""Joins the classes of a mix's sources by name, so that a label means one thing."""

from collections.abc import Mapping

import numpy as np

from objds.errors import ConfigError
from objds.loading.source import Source
from objds.views.classes import Classes


def joined_classes(sources: Mapping[str, Source], is_asked: bool) -> tuple[Classes, list[Source]]:
    """All classes in the order of their first appearance, and the sources with their labels numbered that way."""
    own = {name: source.classes_by_column for name, source in sources.items()}
    places: dict[str, dict[tuple[str, int], int]] = {}
    renumbered: list[Source] = []
    for name, source in sources.items():
        numbers = {
            column: _numbers(names, places.setdefault(column, {})) for column, names in own[name].items()
        }
        numbers = {column: its for column, its in numbers.items() if (its != np.arange(len(its))).any()}
        for column, its in numbers.items():
            problem = f"The labels in {column!r} of the source {name!r} have other numbers in the mix"
            _require_renumbering(problem, column, its, source, sources, own, is_asked)
        renumbered.append(source.with_class_numbers(numbers) if numbers else source)
    return {column: [name for name, _ in its] for column, its in places.items()}, renumbered


def _numbers(names: list[str], places: dict[tuple[str, int], int]) -> np.ndarray:
    """The mix's label for each of a source's classes. Two that share a name, as ImageNet's cranes do, stay apart."""
    seen: dict[str, int] = {}
    numbers = []
    for name in names:
        seen[name] = seen.get(name, 0) + 1
        numbers.append(places.setdefault((name, seen[name]), len(places)))
    return np.array(numbers, np.int64)


def _require_renumbering(
    problem: str,
    column: str,
    numbers: np.ndarray,
    source: Source,
    sources: Mapping[str, Source],
    classes: Mapping[str, Classes],
    is_asked: bool,
) -> None:
    keep = "Pass join_classes=False to leave every source's numbers as they are."
    dtype = source.output_attributes[source.column_names.index(column)].dtype
    if dtype.kind not in "iu" or numbers.max() > np.iinfo(dtype).max:
        raise ConfigError(f"{problem}, which its type {dtype} can't hold. Store it as wider integers. {keep}")
    if is_asked:
        return
    if source.changes_rows:
        raise ConfigError(
            f"{problem}, and its transform may count on its own. Pass join_classes=True to renumber them before "
            f"the transform. {keep}"
        )
    if unnamed := [
        name for name, one in sources.items() if column in one.column_names and column not in classes[name]
    ]:
        raise ConfigError(
            f"{problem}, and the source {unnamed[0]!r} names no classes. Pass join_classes=True if its labels are "
            f"those of mix.classes. {keep}"
        )
