"""From the sources that a user names to the reader of their format."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from objds.config import DataConfig, StorageConfig
from objds.config.location import is_bucket, is_web, split_url, split_web_url, url_text
from objds.errors import ConfigError, import_extra
from objds.importers.finding import find_files
from objds.importers.formats.hdf5.logs import survey_logs
from objds.importers.formats.hdf5.parts import survey_hdf5
from objds.importers.formats.images import survey_images
from objds.importers.formats.matorage import is_matorage, survey_matorage
from objds.importers.formats.numpy_files import survey_npy, survey_npz
from objds.importers.formats.webdataset import survey_webdataset
from objds.importers.places import BucketPath, Place, state_of
from objds.importers.splits import choose_split
from objds.importers.survey import Survey
from objds.store import FolderStore
from objds.store.http import HttpStore

Source = str | os.PathLike[str] | StorageConfig | Any
"""Or a table in memory: Arrow's, pandas' or Hugging Face's."""

_TABULAR = ("parquet", "arrow", "csv", "jsonl")
_ONLY_FOR = {
    "group": ("hdf5",),
    "logs": ("hdf5",),
    "row_axis": ("hdf5",),
    "join": ("npy",),
    "mask": (*_TABULAR, "webdataset", "hdf5"),
    "separator": ("csv",),
    "header": ("csv",),
    "decimal": ("csv",),
    "encoding": ("csv", "jsonl"),
}
_TABLE_LIBRARIES = ("pyarrow", "pandas", "datasets")


def resolve_sources(sources: Source | Iterable[Source], config: DataConfig, timeout: float) -> list[Any]:
    """Each source as a place, or as the table that it is."""
    is_one = isinstance(sources, str | bytes) or _is_table(sources) or not isinstance(sources, Iterable)
    given = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    if not given:
        raise ConfigError("There are no sources. If they came from a pattern, it matched nothing.")
    if len({_is_table(source) for source in given}) > 1:
        raise ConfigError("The sources mix files and tables in memory. Import one kind at a time.")
    return [source if _is_table(source) else _place(source, config, timeout) for source in given]


def survey_sources(sources: list[Any], wanted: str | None, survey: Survey) -> str:
    """Fill the survey, and return the format."""
    if not isinstance(sources[0], Place):
        if wanted not in (None, "arrow"):
            raise ConfigError(f"format={wanted!r} is for files, and the sources are tables in memory.")
        _require_options_fit("arrow", survey)
        _tabular("memory")(sources, survey)
        return "arrow"
    if wanted == "matorage" or (wanted is None and all(map(is_matorage, sources))):
        _require_options_fit("matorage", survey)
        for place in sources:
            survey_matorage(
                FolderStore(place) if isinstance(place, Path) else place.store.child(place.key), survey
            )
        return "matorage"
    kind, files = find_files(sources, "hdf5" if wanted == "pandas" else wanted, survey)
    _require_options_fit(kind, survey)
    if kind == "images":
        survey_images(sources, files, survey)
        return kind
    files = choose_split(files, kind, survey)
    survey.states = {file.path: state_of(file.path) for file in files}
    if kind in _TABULAR:
        _tabular(kind)(files, survey)
    else:
        hdf5 = survey_logs if survey.options.logs else survey_hdf5
        {"hdf5": hdf5, "npy": survey_npy, "npz": survey_npz, "webdataset": survey_webdataset}[kind](
            files, survey
        )
    return kind


def _tabular(name: str) -> Any:
    import_extra("pyarrow.parquet", "parquet", "Importing Parquet, Arrow, CSV, JSON Lines or a table")
    module = f"{name}.parts" if name in ("csv", "jsonl") else name
    return getattr(importlib.import_module(f"objds.importers.formats.{module}"), f"survey_{name}")


def _is_table(source: object) -> bool:
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if getattr(source, "ndim", 2) == 1:  # such as a pandas Series of paths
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


def _require_options_fit(kind: str, survey: Survey) -> None:
    for option, kinds in _ONLY_FOR.items():
        value = getattr(survey.options, option)
        if (value or (option == "header" and value == 0)) and kind not in kinds:
            raise ConfigError(
                f"--{option.replace('_', '-')} is for {', '.join(kinds)} files, and the sources are {kind}."
            )
    if kind == "matorage" and survey.options.split:
        raise ConfigError("--split is not for matorage, where each split is a dataset of its own.")
