"""What Hugging Face's `save_to_disk` wrote. Saving again leaves the old files, and only `state.json` tells."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from objds.errors import DataError
from objds.importers.files.places import Place, SourceFile, entries_if_visible
from objds.importers.surveying.huggingface import features_in
from objds.importers.surveying.survey import Declared, Survey, reading
from objds.names import listing

_STATE, _INFO = "state.json", "dataset_info.json"


def listed_files(files: Sequence[SourceFile], survey: Survey) -> list[SourceFile]:
    """The files, without those that their folder's `state.json` no longer lists."""
    if survey.options.raw:
        return list(files)
    folders: dict[Place, tuple[set[str], Declared] | None] = {}
    kept = []
    for file in files:
        if (folder := file.path.parent) not in folders:
            folders[folder] = _saved(folder, survey)
        if (saved := folders[folder]) is None:
            kept.append(file)
        elif file.path.name in saved[0]:
            kept.append(file)
            survey.declared[str(file.path)] = saved[1]
        else:
            survey.tally(f"are not listed in their {_STATE}, and were left out", file.name, "files")
    if not kept:
        raise DataError(f"Their {_STATE} lists none of the source files. --raw takes every file as it is.")
    return kept


def _saved(folder: Place, survey: Survey) -> tuple[set[str], Declared] | None:
    entries = {entry.name: entry for entry in entries_if_visible(folder)}
    if not {_STATE, _INFO} <= entries.keys():
        return None
    with reading(entries[_STATE]):
        names = [one["filename"] for one in _parsed(entries[_STATE])["_data_files"]]
    if missing := [name for name in names if name not in entries]:
        raise DataError(
            f"The dataset saved in {folder} lacks its files {listing(missing, 3)}. Copy all of it."
        )
    for name in (_STATE, _INFO):
        with suppress(ValueError):
            survey.skipped.remove(str(entries[name]))
    survey.tables[folder] = [entries[name] for name in names]
    with reading(entries[_INFO]):
        return set(names), Declared(features_in(_parsed(entries[_INFO]).get("features") or {}))


def _parsed(path: Place) -> Any:
    with path.open("rb") as file:
        return json.load(file)
