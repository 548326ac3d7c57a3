"""Which files the sources name, and in what order."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from objds.errors import ConfigError, DataError, NotFoundError
from objds.format.keys import commit_key
from objds.importers.files.places import (
    BucketPath,
    Place,
    SourceFile,
    absolute,
    entries_if_visible,
    left_of_globs,
)
from objds.importers.finding.cards import declared_files
from objds.importers.finding.recognising import choose_format, format_in_folder, format_of_named, media_tables
from objds.importers.options import WILDCARD, flags
from objds.importers.registry import FORMAT_OF, FORMATS
from objds.importers.surveying.survey import Survey, reading
from objds.names import listing

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "_temporary", "_delta_log")


def natural(name: str) -> tuple[list[list[str | int]], str]:
    """A sort key that puts `part2` before `part10`."""
    parts = [re.split(r"([0-9]+)", part) for part in name.split("/")]
    return [[int(text) if at % 2 else text for at, text in enumerate(part)] for part in parts], name


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in name.split("/"))


def find_files(sources: Sequence[Place], wanted: str | None, survey: Survey) -> tuple[str, list[SourceFile]]:
    """The format and its files. Other files in the folders go to `survey.skipped`."""

    def is_skipped(name: str) -> bool:
        if skipped := name in survey.options.skip:  # The pattern may have been meant for attributes.
            survey.tally("match --skip, and were left out", name, "files and folders")
        return skipped

    found: list[tuple[SourceFile, str | None]] = []
    skip = survey.options.skip
    for source in sources:
        skip.offer([name for name in skip if WILDCARD.search(name) and _holds(source, name)])
    for source in sources:
        found += _files_of(source, wanted, is_skipped, survey)
    if survey.options.subset is not None and not survey.subsets:
        raise ConfigError("--subset is for a folder whose README.md declares subsets, and no source is one.")
    may_be_media = wanted == "media" or (wanted is None and not survey.options.raw)
    if may_be_media and (tables := media_tables(found)):
        survey.beside = [file for file, _ in found if file not in tables]
        _require_each_once(tables, "media", survey)
        return "media", tables
    named = {kind for file, kind in found if file.named and kind}
    if len(named) > 1:
        raise ConfigError(f"The sources mix {listing(sorted(named))} files. Import one format at a time.")
    where = listing(map(str, sources), 5)
    chosen = wanted or (named.pop() if named else choose_format([(f.name, kind) for f, kind in found], where))
    files = [file for file, kind in found if kind == chosen]
    survey.skipped += [
        str(file.path) for file, kind in found if kind != chosen and "_delta_log/" not in file.name
    ]
    if not files:
        raise DataError(f"There are no {chosen} files in {where}.")
    for other, count in Counter(kind for _, kind in found if kind not in (None, chosen)).items():
        if count >= len(files) and not wanted:
            survey.note(f"The {chosen} files were taken. For the {other} files instead, pass --from {other}.")
    for file in files:
        if _is_one_source(file.path):
            continue
        # A missing image is reported with the other bad ones.
        if not file.path.is_file() and (not FORMATS[chosen].row_per_file or file.path.exists()):
            raise DataError(
                f"{file.path} is a broken link, or is no ordinary file. Replace it, or leave it out with "
                f"{flags('--skip', [file.name])}"
            )
    _require_each_once(files, chosen, survey)
    return chosen, files


def _holds(source: Place, name: str) -> bool:
    """Whether a source has a file or folder of this very name."""
    folder = source if source.is_dir() else (_as_glob(source) or [source.parent])[0]
    for part in name.split("/"):
        if (entry := next((one for one in entries_if_visible(folder) if one.name == part), None)) is None:
            return False
        folder = entry
    return True


def _files_of(
    source: Place, wanted: str | None, is_skipped: Callable[[str], bool], survey: Survey
) -> list[tuple[SourceFile, str | None]]:
    if _is_one_source(source):
        return [(SourceFile(source, source.name, named=True), format_in_folder(source, wanted))]
    if source.is_dir():
        _refuse_special_folder(source)
        files = list(_walk(source, "", (), is_skipped, None))
        declared = files if survey.options.raw else declared_files(source, files, survey)
        # A card may declare only a preview, beside the files that --from asks for.
        if wanted in (None, "media") or any(
            format_in_folder(file.path, wanted) == wanted for file in declared
        ):
            files = declared
    elif source.exists() or not (globbed := _as_glob(source)):
        if is_skipped(source.name):
            return []
        return [(SourceFile(source, source.name, named=True), format_of_named(source, wanted))]
    else:
        folder, pattern = globbed
        files = list(_walk(folder, "", (), is_skipped, [pattern])) if folder.is_dir() else []
        if not files:
            raise NotFoundError(f"The source {source} does not exist, and as a pattern it matches nothing.")
        if pattern[-1].strip("*") and all(fnmatchcase(file.path.name, pattern[-1]) for file in files):
            kinds = [format_in_folder(file.path, wanted) for file in files]
            if not any(kinds):  # such as *.txt, which means those very files
                return [(file, format_of_named(file.path, wanted)) for file in files]
    if wanted is None:
        _refuse_nested_lerobot(source, files)
    return [
        # Where a card names .json files, they hold rows.
        (
            file,
            None if is_hidden(file.name) else format_in_folder(file.path, wanted or (file.split and "jsonl")),
        )
        for file in files
    ]


def _refuse_nested_lerobot(source: Place, files: Sequence[SourceFile]) -> None:
    """Their tables would be taken without their videos and episodes."""
    folders = (file.path.parent.parent for file in files if file.name.endswith("/meta/info.json"))
    if found := [str(folder) for folder in folders if FORMATS["lerobot"].is_dataset(folder)]:
        raise ConfigError(
            f"{source} holds LeRobot datasets. Give their own folders as the only sources: {listing(found, 5)}."
        )


def _as_glob(source: Place) -> tuple[Place, tuple[str, ...]] | None:
    """The folder above the first wildcard, and the pattern's parts below it."""
    if isinstance(source, BucketPath) and source.name.endswith(("-", "_", ".", "=")):
        source = source.parent / f"{source.name}*"  # A key's prefix. Any prefix would take run10 for run1.
    found, pattern = None, tuple[str, ...]()
    while source.name:
        pattern = (source.name, *pattern)
        source = source.parent
        if WILDCARD.search(pattern[0]):
            found = source, pattern
        if found and source.is_dir():
            break
    return found


def _is_one_source(place: Place) -> bool:
    """A folder that is named like a file, as `era5.zarr` is."""
    kind = FORMAT_OF.get(place.suffix.lower())
    return kind is not None and FORMATS[kind].folder_test is not None and place.is_dir()


def _is_dataset(folder: Place, names: Sequence[str]) -> bool:
    return commit_key(1).partition("/")[0] in names and (folder / commit_key(1)).is_file()


def _refuse_special_folder(folder: Place) -> None:
    with reading(folder):
        names = [entry.name for entry in folder.iterdir()]
    if _is_dataset(folder, names):
        raise ConfigError(f"{folder} is an objds dataset already. Copy it with `objds cp`.")
    inner = [name for name in names if re.fullmatch("dataset[0-9a-f]{32}", name)]
    if inner := [name for name in inner if (folder / name / "metadata").exists()]:
        raise ConfigError(f"{folder} holds matorage datasets. Import one of its folders: {listing(inner)}.")


def _walk(
    folder: Place,
    prefix: str,
    above: tuple[str, ...],
    is_skipped: Callable[[str], bool],
    patterns: list[tuple[str, ...]] | None,
) -> Iterator[SourceFile]:
    real = os.path.realpath(folder) if isinstance(folder, Path) else str(folder)
    if real in above:
        raise DataError(f"{folder} is a link to a folder above it. Remove the link.")
    with reading(folder):
        entries: list[Place] = list(folder.iterdir())
    entries.sort(key=lambda entry: natural(entry.name))
    # Such as the result of an earlier import, whose shards are HDF5 too.
    if _is_dataset(folder, [entry.name for entry in entries]):
        raise DataError(
            f"{folder} is an objds dataset among the sources. Leave it out with {flags('--skip', [prefix[:-1]])}"
        )
    for entry in entries:
        left = None if patterns is None else left_of_globs(entry.name, patterns)
        if left == [] or is_skipped(prefix + entry.name):
            continue
        if left and () in left:
            left = None
        if entry.is_dir() and not _is_one_source(entry):
            yield from _walk(entry, f"{prefix}{entry.name}/", (*above, real), is_skipped, left)
        elif left is None:
            yield SourceFile(entry, prefix + entry.name)


def _require_each_once(files: Sequence[SourceFile], kind: str, survey: Survey) -> None:
    """Links to one file that is no source itself stay apart: a download cache keeps equal files once."""
    folders: dict[Path, str] = {}
    known: dict[object, SourceFile] = {}
    twice: list[tuple[SourceFile, SourceFile]] = []
    for file in files:
        key: object = file.path
        if isinstance(path := file.path, Path):
            if path.parent not in folders:
                folders[path.parent] = os.path.realpath(path.parent)
            key = os.path.join(folders[path.parent], path.name)
        if known.setdefault(key, file) is not file:
            twice.append((known[key], file))
    for file in files:
        if isinstance(path := file.path, Path) and path.is_symlink() and os.path.realpath(path) in known:
            twice.append((known[os.path.realpath(path)], file))
    if same := [str(one.path) for one, other in twice if absolute(one.path) == absolute(other.path)]:
        raise ConfigError(f"The sources name {listing(same, 3)} more than once. Name each file once.")
    if twice and FORMATS[kind].row_per_file:  # Links may put an image into several classes.
        survey.note(
            f"{len(twice):,} images are links to others, and come again: {listing([twice[0][1].name])}."
        )
    elif twice:
        links = [other.name for one, other in twice if one.name != other.name]
        raise ConfigError(
            f"{twice[0][1].path} is {twice[0][0].path} again, through a link, so its rows would come more than "
            f"once. Name each file once{', or pass ' + flags('--skip', links) if links else '.'}"
        )
