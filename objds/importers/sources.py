"""From the sources that a user names to the reader of their format."""

import os
from collections.abc import Iterable
from pathlib import Path

from objds.config import DataConfig, StorageConfig
from objds.config.location import kind_in, split_url
from objds.errors import ConfigError, import_extra
from objds.importers.finding import find_files
from objds.importers.hdf5 import survey_hdf5
from objds.importers.hdf5_logs import survey_logs
from objds.importers.images import survey_images
from objds.importers.matorage import is_matorage, survey_matorage
from objds.importers.numpy_files import survey_npy, survey_npz
from objds.importers.survey import Survey
from objds.store import FolderStore, Store

Source = str | os.PathLike[str] | StorageConfig

_ONLY_FOR = {"group": "hdf5", "logs": "hdf5", "row_axis": "hdf5", "join": "npy", "mask": "parquet"}


def survey_sources(
    sources: Source | Iterable[Source], wanted: str | None, config: DataConfig, timeout: float, survey: Survey
) -> str:
    """Fill the survey, and return the format."""
    given = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    if not given:
        raise ConfigError("There are no sources. If they came from a pattern, it matched nothing.")
    places = [_place(source, config, timeout) for source in given]
    paths = [place for place in places if isinstance(place, Path)]
    if wanted == "matorage" or (wanted is None and all(map(is_matorage, paths))):
        _require_options_fit("matorage", survey)
        for place in places:
            survey_matorage(FolderStore(place) if isinstance(place, Path) else place, survey)
        return "matorage"
    if len(paths) < len(places):
        raise ConfigError("Only matorage datasets are imported from a bucket. Download other files first.")
    kind, files = find_files(paths, wanted, survey)
    _require_options_fit(kind, survey)
    if kind == "images":
        survey_images(paths, files, survey)
    elif kind == "parquet":
        import_extra("pyarrow.parquet", "parquet", "Importing Parquet")
        from objds.importers.parquet import survey_parquet

        survey_parquet(files, survey)
    else:
        hdf5 = survey_logs if survey.options.logs else survey_hdf5
        {"hdf5": hdf5, "npy": survey_npy, "npz": survey_npz}[kind](files, survey)
    return kind


def _place(source: object, config: DataConfig, timeout: float) -> Path | Store:
    if isinstance(source, StorageConfig):
        return source.root_store(timeout)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"A source is a path, a bucket's URL or a StorageConfig, not {source!r:.80}.")
    if kind_in(source):
        return config.beside(source).root_store(timeout)
    path = split_url(source)[1]
    return Path(path) if str(source).startswith(("file://", "~")) else Path(source)


def _require_options_fit(kind: str, survey: Survey) -> None:
    for option, needed in _ONLY_FOR.items():
        if getattr(survey.options, option) and kind != needed:
            raise ConfigError(
                f"--{option.replace('_', '-')} is for {needed} files, and the sources are {kind}."
            )
