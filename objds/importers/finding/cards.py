"""A Hugging Face repository's card, or a saved `DatasetDict`: the files of each subset and split."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from objds.errors import ConfigError, DataError, import_extra
from objds.importers.files.places import Place, SourceFile, glob_matches
from objds.importers.finding import splits
from objds.importers.surveying.huggingface import card_features
from objds.importers.surveying.survey import Declared, Survey, reading
from objds.names import listing

_CARD, _SAVED_SPLITS = "README.md", "dataset_dict.json"
_MOST_CARD_BYTES = 2**24
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}[^/]*")
_UNFOLLOWED = (
    *(
        "names",
        "column_names",
        "header",
        "skiprows",
        "skipfooter",
        "nrows",
        "usecols",
        "index_col",
        "comment",
    ),
    *("quotechar", "escapechar", "na_values", "thousands", "field", "columns", "filters"),
)
"""Settings of Hugging Face's readers that change the rows."""


def declared_files(folder: Place, files: list[SourceFile], survey: Survey) -> list[SourceFile]:
    """The files of the wanted subset and split, or all of them if the folder declares none."""
    named = {file.name: file for file in files}
    if _SAVED_SPLITS in named:
        with reading(path := named[_SAVED_SPLITS].path), path.open("rb") as file:
            patterns = {name: [f"{name}/*.arrow"] for name in json.load(file)["splits"]}
        return _of_split(patterns, files, path, survey)
    if _CARD not in named:
        return _of_split(_shard_patterns(files), files, folder, survey)
    with reading(path := named[_CARD].path):
        card = _front_matter(path)
        subset = _chosen_subset(card, {file.name.partition("/")[0] for file in files}, path, survey)
        _follow_settings(subset, path, survey)
        files = _of_split(_patterns(subset) or _shard_patterns(files), files, path, survey)
        for info in _as_list(card.get("dataset_info")):
            if info.get("config_name") in (None, subset.get("config_name", "default")):
                features, types = card_features(subset.get("features") or info.get("features") or [])
                survey.declared_types |= types
                survey.declared |= dict.fromkeys((str(file.path) for file in files), Declared(features))
    return files


def _front_matter(path: Place) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(_MOST_CARD_BYTES)
    if not re.search(rb"^(configs|dataset_info):", start, re.MULTILINE):
        return {}
    if not (found := _FRONT_MATTER.match(start.decode("utf-8-sig"))):
        return {}
    return dict(import_extra("yaml", "parquet", "Reading a Hugging Face card").safe_load(found[1]))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _chosen_subset(card: dict[str, Any], tops: set[str], path: Place, survey: Survey) -> dict[str, Any]:
    subsets = {str(one["config_name"]): one for one in _as_list(card.get("configs")) if isinstance(one, dict)}
    if not subsets:  # Older cards only describe their subsets, which then have a folder each.
        described = (one.get("config_name") for one in _as_list(card.get("dataset_info")))
        subsets = {name: {"config_name": name, "data_dir": name} for name in described if name in tops}
    if not subsets:
        return {}
    survey.subsets += subsets
    defaults = [
        name for name, one in subsets.items() if len(subsets) == 1 or name == "default" or one.get("default")
    ]
    wanted = survey.options.subset
    if wanted is None and len(defaults) != 1:
        raise ConfigError(f"{path} declares the subsets {listing(subsets)}. Choose one with --subset NAME.")
    if wanted is not None and wanted not in subsets:
        raise ConfigError(f"--subset {wanted!r} matches nothing. {path} declares {listing(subsets)}.")
    if wanted is None and len(subsets) > 1:
        survey.note(
            f"Of the subsets {listing(subsets, 5)}, the default {defaults[0]!r} was taken. See --subset."
        )
    return subsets[wanted or defaults[0]]


def _follow_settings(subset: Mapping[str, Any], path: Place, survey: Survey) -> None:
    if unfollowed := [key for key in _UNFOLLOWED if subset.get(key) is not None]:
        raise DataError(
            f"{path} reads its files with {listing(unfollowed)}, which objds doesn't follow. Import what "
            "datasets.load_dataset gives, or name the files themselves."
        )
    settings = {
        "separator": subset.get("delimiter") or subset.get("sep"),
        "quote": "none" if subset.get("quoting") == 3 else None,
        "decimal": subset.get("decimal"),
        "encoding": subset.get("encoding"),
    }
    given = {name: getattr(survey.options, name) or value for name, value in settings.items()}
    survey.options = replace(survey.options, **given)  # type: ignore[arg-type]


def _patterns(subset: Mapping[str, Any]) -> dict[str, list[str]]:
    """The file patterns by split. Those under "" match files whose names tell their split."""
    given = _as_list(subset.get("data_files"))
    if not given:
        found = {"": ["**"]} if subset.get("data_dir") else {}
    elif isinstance(given[0], str):
        found = {"train": given}
    else:
        found = {str(one["split"]): _as_list(one["path"]) for one in given}
    top = subset.get("data_dir") or ""
    return {
        split: [posixpath.normpath(posixpath.join(top, one)) for one in some] for split, some in found.items()
    }


def _shard_patterns(files: Sequence[SourceFile]) -> dict[str, list[str]]:
    """`push_to_hub` names each file after its split, whatever that is called."""
    shards = [_SHARD.fullmatch(file.name) for file in files if "/" in file.name and file.name[0] != "."]
    return {one[1]: [f"data/{one[1]}-*"] for one in shards if one} if all(shards) else {}


def _of_split(
    patterns: dict[str, list[str]], files: list[SourceFile], manifest: Place, survey: Survey
) -> list[SourceFile]:
    if not patterns:
        return files
    wanted = survey.options.split
    if wanted is None and len(patterns) > 1:
        raise splits.several_splits(patterns)
    takes_all = wanted in (None, splits.ALL) or "" in patterns
    chosen: dict[str, SourceFile] = {}
    for split in patterns if takes_all else [splits.resolve_split(wanted or "", patterns)]:
        for pattern in patterns[split]:
            found = [file._replace(split=split) for file in files if glob_matches(pattern, file.name)]
            if not found and not survey.options.skip:
                raise DataError(
                    f"{manifest} declares the files {pattern!r}, and there are none. Copy all of them."
                )
            chosen |= {file.name: file for file in found}
    for file in files:
        if file.name not in (_CARD, _SAVED_SPLITS) and file.name not in chosen and file.name[0] != ".":
            survey.tally("are not of this subset and split, and were left out", file.name, "files")
    return list(chosen.values())
