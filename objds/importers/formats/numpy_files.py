""".npy and .npz files as parts."""

import math
import re
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.format.links.segments import Encoding
from objds.importers.files.places import Place, SourceFile, file_size
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.finding.splits import ALL, SPLIT_OF, split_of
from objds.importers.formats.exported import NpzExport, add_export
from objds.importers.formats.npy_arrays import Header, Open, opened_rows, read_header
from objds.importers.surveying.addresses import ROWS_CHECKED_TOGETHER, Address, stretch_shape
from objds.importers.surveying.fields import AsType, add_array
from objds.importers.surveying.survey import Array, OneOpenFile, PartBuilder, Survey, Unreadable, reading
from objds.names import listing

_NUMBERING = re.compile(r"[-_. ]*[0-9]+(?:[-_]of[-_][0-9]+)?$|^[0-9]+[-_. ]*")
_UNNAMED = "data"


class _Archive(zipfile.ZipFile):
    """Closes the file that it was given."""

    def __init__(self, place: Place) -> None:
        self._source = place.open("rb")
        super().__init__(self._source)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_source"):
            self._source.close()


def survey_npz(files: Sequence[SourceFile], survey: Survey) -> None:
    archive = OneOpenFile(_Archive, survey)
    for file in files:
        refuse_lookalike(file.path)
        with reading(file.path):
            if NpzExport.wrote(archive(file.path)):
                add_export(NpzExport(partial(archive, file.path)), str(file.path), survey)
                continue
            names = archive(file.path).namelist()
            if names and not any(name.endswith(".npy") for name in names):
                is_workbook = "[Content_Types].xml" in names or "content.xml" in names
                what = (
                    "a spreadsheet. Save it as CSV"
                    if is_workbook
                    else "a zip file with no .npy array. Unpack it"
                )
                raise DataError(f"{file.path} is {what}, and import that.")
            survey.options.offer([name.removesuffix(".npy") for name in names])
            table = PartBuilder(str(file.path), survey.options)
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
    known = dict.fromkeys(survey.taken.known)  # It takes all files to tell the attributes' names.
    columns = _columns([*known, *(file.path for file in files)], survey.options.join, survey.options.split)
    survey.options.offer(columns)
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
    _pair_by_folder(list(columns.values()))
    for together in zip(*columns.values(), strict=True):
        table = PartBuilder(", ".join(map(str, together)), survey.options, together[0])
        if all(path in known for path in together):
            continue
        if any(path in known for path in together):
            raise DataError(
                f"The dataset has only some of {table.origin}, which hold the same rows. To replace its rows, "
                "pass --refresh. To add these beside them, pass --again."
            )
        for name, path in zip(columns, together, strict=True):
            refuse_lookalike(path)
            with reading(path), table.trying(name):
                header = _add(table, name, partial(path.open, "rb"), file_size(path), alone=len(columns) == 1)
                if survey.is_link:
                    array = table.arrays[-1]
                    array.place, array.addresses = path, _addresses(array, header, file_size(path))
        survey.parts.append(table.part())


def _pair_by_folder(columns: list[list[Place]]) -> None:
    """`a/x.npy` goes with `a/y.npy`, in whatever order they were named."""

    def place(path: Place) -> tuple[Any, ...]:
        return path.parent, _numbering(path), split_of(path.stem)

    for paths in columns[1:]:
        by_folder, wanted = {place(path): path for path in paths}, list(map(place, columns[0]))
        if len(by_folder) == len(paths) and by_folder.keys() == set(wanted):
            paths[:] = [by_folder[key] for key in wanted]


def _columns(paths: list[Place], join: str | None, split: str | None) -> dict[str, list[Place]]:
    def stem(path: Place) -> str:
        """A file's name without its split, so that `x_train` and `x_test` both give `x`."""
        if split is None:
            return path.stem
        words = "|".join(map(re.escape, [*SPLIT_OF, *([split] if split != ALL else [])]))
        return (
            re.sub(rf"[-_. ](?:{words})(?![a-z])|^(?:{words})(?:[-_. ]|$)", "", path.stem, flags=re.I)
            or _UNNAMED
        )

    def series(path: Place) -> str:
        return _NUMBERING.sub("", stem(path)) or _UNNAMED

    names = {series(path) for path in paths}
    if join == "rows":
        return {names.pop() if len(names) == 1 else _UNNAMED: paths}
    by_stem = join == "columns" or len(names) == len(paths)
    columns: dict[str, list[Place]] = {}
    for path in paths:
        columns.setdefault(stem(path) if by_stem else series(path), []).append(path)
    return columns


def _numbering(path: Place) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", " ".join(_NUMBERING.findall(path.stem)))))


def _open_member(archive: OneOpenFile, path: Place, name: str) -> Any:
    return archive(path).open(name)


def _add(table: PartBuilder, name: str, open_stream: Open, size: int, alone: bool = False) -> Header:
    with open_stream() as stream:
        header = read_header(stream, size)
    prefix = "" if alone and header.dtype.names else name
    add_array(table, prefix, header.dtype, header.shape, partial(opened_rows, open_stream, header))
    return header


def _addresses(array: Array, header: Header, size: int) -> dict[str, Address]:
    """An array in Fortran order is its transpose in C order."""
    if not array.rows or 0 in header.shape:
        return {}
    axes = tuple(range(len(header.shape)))[:: -1 if header.fortran else 1]
    shape, item_bytes = tuple(header.shape[axis] for axis in axes), header.dtype.itemsize
    chunk = stretch_shape(shape, item_bytes)
    if not header.fortran:
        chunk = (
            max(1, min(chunk[0], ROWS_CHECKED_TOGETHER // max(1, math.prod(shape[1:]) * item_bytes))),
            *chunk[1:],
        )
    found = {}
    for name, (path, convert) in array.leaves.items():
        offset, dtype = 0, header.dtype
        for field in path:
            if (fields := dtype.fields) is None:  # Records inside an array field have no one offset.
                break
            dtype, offset = fields[field][0], offset + fields[field][1]
        if isinstance(convert, AsType) and dtype.base.names is None:
            stored = np.dtype(f"{dtype.base.str[0]}i8" if dtype.base.kind in "mM" else dtype.base.str)
            encoding = Encoding(chunk, (), True, item_bytes, offset, stored, dtype.shape, axes)
            found[name] = Address.contiguous(name, encoding, shape, size - math.prod(shape) * item_bytes)
    return found
