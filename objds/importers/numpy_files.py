""".npy and .npz files as parts."""

import re
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from objds.errors import DataError
from objds.importers.fields import add_array
from objds.importers.finding import SourceFile
from objds.importers.npy import Open, opened_rows, read_header
from objds.importers.options import listing
from objds.importers.restore import NpzExport, add_export
from objds.importers.survey import OneOpenFile, Survey, Table, Unreadable, reading

_NUMBERING = re.compile(r"[-_. ]*[0-9]+(?:[-_]of[-_][0-9]+)?$|^[0-9]+[-_. ]*")
_UNNAMED = "data"


def survey_npz(files: Sequence[SourceFile], survey: Survey) -> None:
    archive = OneOpenFile(zipfile.ZipFile, survey)
    for file in files:
        with reading(file.path):
            if NpzExport.wrote(archive(file.path)):
                add_export(NpzExport(partial(archive, file.path)), str(file.path), survey)
                continue
            table = Table(str(file.path), survey.options)
            for member in archive(file.path).infolist():
                name = member.filename.removesuffix(".npy")
                if member.is_dir():
                    continue
                with table.trying(name):
                    if name == member.filename:
                        raise Unreadable("is not a .npy array")
                    opener = partial(_open_member, archive, file.path, member.filename)
                    _add(table, name, opener, member.file_size)
            survey.parts.append(table.part())


def survey_npy(files: Sequence[SourceFile], survey: Survey) -> None:
    """Files of one name but for a number are joined end to end; different names are different attributes."""
    columns = _columns([file.path for file in files], survey.options.join)
    for name in [name for name in columns if name in survey.options.skip]:
        survey.options.wants(name)
        del columns[name]
    if len({tuple(map(_numbering, paths)) if len(paths) > 1 else () for paths in columns.values()}) > 1:
        lines = "; ".join(f"{name!r} has {listing(map(str, paths), 5)}" for name, paths in columns.items())
        raise DataError(
            f"These .npy files don't pair up: {lines}. Give each attribute files of the same numbers, leave "
            "some out with --skip, or pass --join columns to make each file an attribute."
        )
    for name, paths in columns.items():
        if len(paths) > 1 and not survey.options.join:
            survey.note(f"{len(paths):,} files are joined end to end as {name!r}. See --join.")
    for together in zip(*columns.values(), strict=True):
        table = Table(", ".join(map(str, together)), survey.options)
        for name, path in zip(columns, together, strict=True):
            with reading(path), table.trying(name):
                _add(table, name, partial(path.open, "rb"), path.stat().st_size, alone=len(columns) == 1)
        survey.parts.append(table.part())


def _columns(paths: list[Path], join: str | None) -> dict[str, list[Path]]:
    def series(path: Path) -> str:
        return _NUMBERING.sub("", path.stem) or _UNNAMED

    names = {series(path) for path in paths}
    if join == "rows":
        return {names.pop() if len(names) == 1 else _UNNAMED: paths}
    by_stem = join == "columns" or len(names) == len(paths)
    columns: dict[str, list[Path]] = {}
    for path in paths:
        columns.setdefault(path.stem if by_stem else series(path), []).append(path)
    return columns


def _numbering(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", " ".join(_NUMBERING.findall(path.stem)))))


def _open_member(archive: OneOpenFile, path: Path, name: str) -> Any:
    return archive(path).open(name)


def _add(table: Table, name: str, open_stream: Open, size: int, alone: bool = False) -> None:
    with open_stream() as stream:
        header = read_header(stream, size)
    prefix = "" if alone and header.dtype.names else name
    add_array(table, prefix, header.dtype, header.shape, partial(opened_rows, open_stream, header))
