"""From the sources that a user names to the reader of their format."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from objds.config import DataConfig, StorageConfig
from objds.config.location import is_bucket, is_web, split_url, split_web_url, url_text
from objds.errors import ConfigError
from objds.importers.files.places import BucketPath, Place, SourceFile, state_of
from objds.importers.finding.repeats import drop_known_rows, new_sources
from objds.importers.finding.search import find_files
from objds.importers.finding.splits import choose_split
from objds.importers.registry import FORMATS, IN_MEMORY, XARRAY, Format
from objds.importers.surveying.survey import Survey
from objds.store.http import HttpStore

GivenSource = str | os.PathLike[str] | StorageConfig | Any
"""Or a table in memory: Arrow's, pandas' or Hugging Face's."""

_TABLE_LIBRARIES = ("pyarrow", "pandas", "datasets", "xarray")


def resolve_sources(
    sources: GivenSource | Iterable[GivenSource], config: DataConfig, timeout: float
) -> list[Any]:
    """Each source as a place, or as the table that it is."""
    is_one = isinstance(sources, str | bytes) or _is_table(sources) or not isinstance(sources, Iterable)
    given = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    if not given:
        raise ConfigError("There are no sources. If they came from a pattern, it matched nothing.")
    if len({_is_table(source) for source in given}) > 1:
        raise ConfigError("The sources mix files and tables in memory. Import one kind at a time.")
    return [source if _is_table(source) else _place(source, config, timeout) for source in given]


def survey_sources(sources: list[Any], survey: Survey) -> str:
    """Fill the survey, and return the format's name. It gets no parts if the dataset has all sources already."""
    entry, found = recognise(sources, survey)
    if (
        entry not in (IN_MEMORY, XARRAY)
        and not entry.row_per_file
        and not (found := new_sources(found, entry, survey))
    ):
        return entry.name
    if entry not in (IN_MEMORY, XARRAY) and not entry.folder_test and not entry.row_per_file:
        survey.states = {file.path: state_of(file.path) for file in found}
    entry.survey(found, survey)
    if entry.row_per_file:
        drop_known_rows(survey)
    return entry.name


def recognise(sources: list[Any], survey: Survey) -> tuple[Format, list[Any]]:
    """The sources' format, and what its surveyor takes: the wanted split's files, folders, or tables."""
    survey.sources = sources
    wanted = FORMATS.get(survey.options.format or "")
    if not isinstance(sources[0], Place):
        if wanted and wanted.name != IN_MEMORY.name:
            raise ConfigError(
                f"format={survey.options.format!r} is for files, and the sources are tables in memory."
            )
        kinds = {XARRAY if "xarray" in _libraries_of(source) else IN_MEMORY for source in sources}
        if len(kinds) > 1:
            raise ConfigError("The sources mix xarray's datasets and tables. Import one kind at a time.")
        entry, found = kinds.pop(), sources
    elif whole := _format_of_folders(sources, wanted):
        entry, found = whole, [SourceFile(folder, folder.name, named=True) for folder in sources]
    else:
        kind, files = find_files(sources, wanted.name if wanted else None, survey)
        entry = FORMATS[kind]
        files = entry.current(files, survey)
        found = files if entry.row_per_file else choose_split(files, kind, survey)
    _require_options_fit(entry, survey)
    return entry, found


def _format_of_folders(sources: list[Place], wanted: Format | None) -> Format | None:
    if wanted:
        is_found_by_name = wanted.endings and not all(map(wanted.is_dataset, sources))
        return wanted if wanted.folder_test and not is_found_by_name else None
    return next((entry for entry in FORMATS.values() if all(map(entry.is_dataset, sources))), None)


def _libraries_of(source: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(source).__mro__}


def _is_table(source: object) -> bool:
    libraries = _libraries_of(source)
    if "xarray" not in libraries and getattr(source, "ndim", 2) == 1:  # such as a pandas Series of paths
        return False
    return bool(libraries & set(_TABLE_LIBRARIES)) or hasattr(type(source), "__arrow_c_stream__")


def _place(source: object, config: DataConfig, timeout: float) -> Place:
    if isinstance(source, str | os.PathLike) and os.fspath(source):
        text = url_text("A source", source)
        if is_web(text):
            server, key = split_web_url(text)
            return BucketPath(HttpStore(server, timeout), key)
        if not is_bucket(text):
            path = split_url(text)[1]
            return Path(path if text.startswith(("file://", "~")) else text)
        source = config.beside(text)
    if not isinstance(source, StorageConfig):
        raise ConfigError(f"A source is a path, a URL, a StorageConfig or a table, not {source!r:.80}.")
    if source.root_store().in_place:
        return Path(source.endpoint, source.prefix)
    return BucketPath(source.replace(prefix="").root_store(timeout), source.prefix)


def _require_options_fit(entry: Format, survey: Survey) -> None:
    for option in dict.fromkeys(name for other in FORMATS.values() for name in other.options):
        value = getattr(survey.options, option)
        if (value or (option == "header" and value == 0)) and option not in entry.options:
            takers = dict.fromkeys(other.name for other in FORMATS.values() if option in other.options)
            raise ConfigError(
                f"--{option.replace('_', '-')} is for {', '.join(takers)} files, and the sources are {entry.name}."
            )
