"""What an import has kept about the rows' dimensions: their names, coordinates and times, and static fields."""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from objds.cf_units import (
    NOT_A_TIME,
    as_datetimes,
    is_gregorian,
    unit_of_instants,
    units_of_datetimes,
    within_period,
)
from objds.errors import ConfigError, DataError, UnknownNameError
from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.entries import StoredFile
from objds.names import listing
from objds.schema import DataAttribute
from objds.views.view import View

METADATA_FILE = "import.json"
COORDINATES, CONSTANTS = "coords", "constants"


def array_file(kind: str, name: str) -> str:
    return f"{kind}/{name}.npy"


class NamedArrays(Mapping[str, np.ndarray]):
    """A mapping of names to arrays, each of which is read when it is asked for."""

    def __init__(self, loaders: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._loaders = loaders

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._loaders:
            raise UnknownNameError(f"There is no {name!r}, only {list(self)}.")
        return self._loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __repr__(self) -> str:
        return f"<arrays {list(self)}>"


def coordinates_of(view: View) -> NamedArrays:
    times = {
        one.name: partial(_datetimes, view, one, meaning)
        for one, meaning in _time_attributes(view.storage).items()
        if is_gregorian(meaning)
    }
    return NamedArrays({**_loaders(view.storage, COORDINATES), **times})


def static_fields_of(storage: RowStorage) -> dict[str, np.ndarray]:
    return {name: load() for name, load in _loaders(storage, CONSTANTS).items()}


def dimensions_of(storage: RowStorage) -> dict[str, tuple[str | None, ...]]:
    """For each attribute, the name of each dimension of a row; None where it has none."""
    meanings, found = _meanings(storage), {}
    for one in storage.snapshot.schema:
        names = meanings.get(one.name, {}).get("dimensions") or []
        fits = len(names) > len(one.shape)
        found[one.name] = tuple(names[len(names) - len(one.shape) :]) if fits else (None,) * len(one.shape)
    return found


def view_between(view: View, first: Any, last: Any, by: str | None) -> View:
    times = _time_attributes(view.storage)
    attribute = _chosen_time(view.storage, list(times), by)
    meaning = times[attribute]
    within_period(np.empty(0), first, last, meaning)  # An empty view refuses the same dates.
    return view.keeping(
        rows[within_period(counts, first, last, meaning) & ~is_missing]
        for rows, counts, is_missing in _times(view, attribute, meaning)
    )


def _loaders(storage: RowStorage, kind: str) -> dict[str, Callable[[], np.ndarray]]:
    matches = (
        (re.fullmatch(rf"{kind}/(.*)\.npy", name), file) for name, file in storage.snapshot.files.items()
    )
    return {match[1]: partial(_array, storage, file) for match, file in matches if match}


def _array(storage: RowStorage, file: StoredFile) -> np.ndarray:
    raw = storage.side_table(file)
    try:
        return np.lib.format.read_array(io.BytesIO(raw), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise foreign_file(storage, file.name) from error


def _meanings(storage: RowStorage) -> dict[str, dict[str, Any]]:
    if (file := storage.snapshot.files.get(METADATA_FILE)) is None:
        return {}
    raw = storage.side_table(file)
    try:
        return {name: dict(one) for name, one in json.loads(raw).get("meanings", {}).items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise foreign_file(storage, file.name) from error


def foreign_file(storage: RowStorage, name: str) -> DataError:
    return DataError(f"The file {name!r} of {storage.store.url()} is not as an import writes it.")


def _time_attributes(storage: RowStorage) -> dict[DataAttribute, dict[str, Any]]:
    """The attributes that hold one time a row, each with its units and calendar."""
    meanings, found = _meanings(storage), {}
    for one in storage.snapshot.schema:
        meaning = meanings.get(one.name, {})
        if one.varies or set(one.shape) - {1} or one.dtype.kind not in "Miuf":
            continue
        if one.dtype.kind == "M":
            found[one] = units_of_datetimes(np.datetime_data(one.dtype)[0])
        elif "calendar" in meaning and meaning.get("decoded", True):
            found[one] = meaning
        elif unit := unit_of_instants(meaning):
            found[one] = units_of_datetimes(unit)
    return found


def _chosen_time(storage: RowStorage, times: list[DataAttribute], by: str | None) -> DataAttribute:
    by_name = {one.name: one for one in times}
    if by is None and len(times) > 1:
        along = [(one.get("dimensions") or [None])[0] for one in _meanings(storage).values()]
        by = next((name for name in [*along, "time"] if name in by_name), None)
    if by in by_name or (by is None and len(times) == 1):
        return times[0] if by is None else by_name[by]
    if not times:
        raise ConfigError(
            f"{storage.store.url()} has no attribute of times. Save one as datetime64, or import it with the others."
        )
    raise ConfigError(f"Give between() one of {listing(by_name)} as by=.")


def _times(
    view: View, attribute: DataAttribute, meaning: dict[str, Any]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Global rows, their times as counts of the unit, and which of those are missing."""
    stated = meaning.get("missing")
    markers = [NOT_A_TIME, *(stated if isinstance(stated, list) else ())]
    valid = [one for one in view.storage.snapshot.schema if one.name == f"{attribute.name}_valid"]
    valid = [one for one in valid if (one.type, one.shape) == ("bool", ())]
    for rows, (values, *masks) in view.scan(Plan(view.storage.shards, [attribute, *valid])):
        counts = values.reshape(-1).view(np.int64) if values.dtype.kind == "M" else values.reshape(-1)
        is_missing = np.isnan(counts) if counts.dtype.kind == "f" else np.isin(counts, markers)
        yield rows, counts, is_missing | ~masks[0] if masks else is_missing


def _datetimes(view: View, attribute: DataAttribute, meaning: dict[str, Any]) -> np.ndarray:
    found = [as_datetimes(counts, gaps, meaning) for _, counts, gaps in _times(view, attribute, meaning)]
    return np.concatenate(found) if found else np.empty(0, "M8[us]")
