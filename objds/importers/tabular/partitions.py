"""Columns that Spark, pyarrow and others keep only in the names of folders, as `key=value`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from objds.datatypes.registry import kind_of
from objds.importers.files.places import PARTITION, SourceFile
from objds.importers.surveying.survey import Survey
from objds.names import listing

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"

Partition = Mapping[str, str | None]


def constants_of(files: Sequence[SourceFile], survey: Survey) -> list[Mapping[str, Any]]:
    """Each file's partition as Arrow scalars: as a table's log declares it, or else by its folders."""
    declared = [one.partition if (one := survey.declared.get(str(file.path))) else None for file in files]
    guessed = iter(
        _by_folders([file for file, one in zip(files, declared, strict=True) if one is None], survey)
    )
    return [next(guessed) if one is None else one for one in declared]


def _by_folders(files: Sequence[SourceFile], survey: Survey) -> list[dict[str, Any]]:
    inside = [_parsed(file.name.split("/")[:-1]) for file in files]
    above = list(map(_above, files))
    # Above the folder that was named, a key is a column only if it tells the files apart, and the dataset can take it.
    fixed = survey.options.declared or survey.stored.types
    for key in dict.fromkeys(key for found in above for key in found):
        values = {{**high, **low}.get(key) for high, low in zip(above, inside, strict=True)}
        if key not in fixed and not survey.options.select.names(key) and (fixed or len(values) == 1):
            folders = listing(sorted(f"{key}={value}" for value in values), 3)
            survey.note(f"The rows lie in the partition {folders}, which makes no attribute.")
            above = [{name: text for name, text in found.items() if name != key} for found in above]
    partitions = [{**high, **low} for high, low in zip(above, inside, strict=True)]
    textual = {
        key
        for found in partitions
        for key, text in found.items()
        if kind_of(survey.expected_type(key)).is_text or (text is not None and not _INTEGER.fullmatch(text))
    }
    return [
        {
            key: pa.scalar(text, pa.string()) if key in textual else pa.scalar(text and int(text), pa.int64())
            for key, text in found.items()
        }
        for found in partitions
    ]


def _above(file: SourceFile) -> Partition:
    folder = file.top
    names: list[str] = []
    while PARTITION.fullmatch(folder.name):
        names.insert(0, folder.name)
        folder = folder.parent
    return _parsed(names)


def _parsed(folders: Sequence[str]) -> Partition:
    matches = filter(None, map(PARTITION.fullmatch, folders))
    return {unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in matches}
