"""Which files the sources name, in what order, and of which format."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py

from objds.errors import ConfigError, DataError, NotFoundError
from objds.format.keys import commit_key
from objds.importers.options import FORMATS, Patterns, flags, listing
from objds.importers.survey import Survey, reading

_EXTENSIONS = {
    "hdf5": "h5 hdf5 hdf he5 hd5 h5py mat nc nc4 nxs",
    "npy": "npy",
    "npz": "npz",
    "parquet": "parquet parq pq",
    "images": "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm pnm avif jp2",
}
_FORMAT_OF = {f".{ending}": name for name, endings in _EXTENSIONS.items() for ending in endings.split()}
_MAGIC = {b"\x93NUMPY": "npy", b"PK": "npz", b"PAR1": "parquet"}
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "_temporary")


class SourceFile(NamedTuple):
    path: Path
    name: str
    """Its path below the folder that was given, or its own name."""


def natural(name: str) -> tuple[list[list[str | int]], str]:
    """A sort key that puts `part2` before `part10`."""
    parts = [re.split(r"([0-9]+)", part) for part in name.split("/")]
    return [[int(text) if at % 2 else text for at, text in enumerate(part)] for part in parts], name


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in name.split("/"))


def find_files(sources: Sequence[Path], wanted: str | None, survey: Survey) -> tuple[str, list[SourceFile]]:
    """The format and its files. Other files in the folders go to `survey.skipped`."""
    found: list[tuple[SourceFile, str | None]] = []
    named: set[str] = set()
    for source in sources:
        if source.is_dir():
            _refuse_special_folder(source)
            inside = _walk(source, "", (), survey.options.skip)
            found += [(file, _format_in_folder(file, wanted)) for file in inside]
        else:
            named.add(kind := _format_of_named(source, wanted))
            found.append((SourceFile(source, source.name), kind))
    if len(named) > 1:
        raise ConfigError(f"The sources mix {listing(sorted(named))} files. Import one format at a time.")
    chosen = wanted or (named.pop() if named else _choose(found, sources))
    files = [file for file, kind in found if kind == chosen]
    survey.skipped += [str(file.path) for file, kind in found if kind != chosen]
    if not files:
        raise DataError(f"There are no {chosen} files in {listing(map(str, sources))}.")
    for file in files:
        if not file.path.is_file():
            raise DataError(
                f"{file.path} is a broken link, or is no ordinary file. Replace it, or leave it out with "
                f"{flags('--skip', [file.name])}"
            )
    if twice := [path for path, n in Counter(os.path.abspath(file.path) for file in files).items() if n > 1]:
        raise ConfigError(f"The sources name {listing(twice, 3)} more than once. Name each file once.")
    return chosen, files


def _is_dataset(folder: Path) -> bool:
    return os.path.exists(folder / commit_key(1))


def _refuse_special_folder(folder: Path) -> None:
    if _is_dataset(folder):
        raise ConfigError(f"{folder} is an objds dataset already. Copy it with `objds cp`.")
    if inner := [path.parent.name for path in folder.glob("dataset" + "[0-9a-f]" * 32 + "/metadata")]:
        raise ConfigError(f"{folder} holds matorage datasets. Import one of its folders: {listing(inner)}.")


def _walk(folder: Path, prefix: str, above: tuple[str, ...], skip: Patterns) -> Iterator[SourceFile]:
    if _is_dataset(folder):  # such as the result of an earlier import, whose shards are HDF5 too
        raise DataError(
            f"{folder} is an objds dataset among the sources. Leave it out with {flags('--skip', [prefix[:-1]])}"
        )
    real = os.path.realpath(folder)
    if real in above:
        raise DataError(f"{folder} is a link to a folder above it. Remove the link.")
    with reading(folder), os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: natural(entry.name))
    for entry in entries:
        if prefix + entry.name in skip:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*above, real), skip)
        else:
            yield SourceFile(Path(entry.path), prefix + entry.name)


def _format_in_folder(file: SourceFile, wanted: str | None) -> str | None:
    if is_hidden(file.name):
        return None
    if file.path.suffix:
        # By name alone, or a backup such as run.h5.bak would be imported too.
        return _FORMAT_OF.get(file.path.suffix.lower())
    is_data = wanted != "images" and file.path.is_file() and not file.path.name.startswith("_")
    return _sniff(file.path) if is_data else None


def _format_of_named(path: Path, wanted: str | None) -> str:
    if not path.exists():
        raise NotFoundError(f"The source {path} does not exist.")
    if not path.is_file():
        raise DataError(f"The source {path} is not an ordinary file or folder. Save it to a file first.")
    kind = _sniff(path) or _FORMAT_OF.get(path.suffix.lower()) or wanted
    if kind is None:
        raise DataError(f"{path} is not an HDF5, .npy, .npz or Parquet file. Save its rows with DataSaver.")
    if wanted and kind != wanted:
        raise DataError(f"{path} is a file of the format {kind}, not {wanted}. Leave --from out.")
    return kind


def _sniff(path: Path) -> str | None:
    with reading(path), open(path, "rb") as file:
        start = file.read(8)
        known = next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None)
        return known or ("hdf5" if h5py.is_hdf5(path) else None)


def _choose(found: list[tuple[SourceFile, str | None]], sources: Sequence[Path]) -> str:
    counts = Counter(kind for _, kind in found if kind)
    where = listing(map(str, sources))
    if not counts:
        raise DataError(
            f"Found nothing to import among the {len(found):,} files in {where}. "
            f"The formats are {', '.join(FORMATS)}."
        )
    in_subfolders = sum(kind == "images" and "/" in file.name for file, kind in found)
    if in_subfolders < counts.total() - counts["images"]:
        del counts["images"]  # plots and previews beside the data
    if len(counts) > 1:
        mix = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
        raise ConfigError(f"{where} holds files of several formats ({mix}). Choose one with --from.")
    return next(iter(counts))
