"""WebDataset tars as parts: neighbouring members of one name are a row, and each extension an attribute."""

import io
import json
import re
import tarfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.importers.batches import BATCH_BYTES, Batch
from objds.importers.finding import is_hidden
from objds.importers.npy import read_header
from objds.importers.nulls import MASK_ENDING, filler_of, nulls_refused
from objds.importers.options import flags
from objds.importers.places import Place, SourceFile, decompressed
from objds.importers.recognising import refuse_lookalike
from objds.importers.registry import FORMAT_OF
from objds.importers.survey import Misfit, Part, Survey, Unreadable, reading
from objds.schema import MAX_ATTRIBUTES, DataAttribute

_KEY = "__key__"
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_TYPES = {
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "int64"),
    **dict.fromkeys(("txt", "text", "transcript"), "str"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **{ending[1:]: "image" for ending, kind in FORMAT_OF.items() if kind == "images"},
}
_SAMPLE_ROWS = 64
_BATCH_ROWS = 1024
_MAX_MEMBER_BYTES = 2**32

Sample = tuple[str, dict[str, bytes]]


def survey_webdataset(files: Sequence[SourceFile], survey: Survey) -> None:
    members = _Members(survey, [file.path for file in files])
    counts: dict[Place, int | None] = {}
    for file in files:
        if counts and members.found and not survey.thorough:
            break
        refuse_lookalike(file.path)
        with reading(file.path), closing(_samples(file.path, survey)) as samples:
            rows = sum(
                members.add(sample, file.path)
                for sample in islice(samples, None if survey.thorough else _SAMPLE_ROWS)
            )
            counts[file.path] = rows if survey.thorough or rows < _SAMPLE_ROWS else None
    if not members.found:
        raise DataError(f"{files[0].path} holds no files named KEY.EXTENSION, so there is nothing to import.")
    survey.sampled = any(counts.get(file.path) is None for file in files)
    members.choose()
    for file in files:
        read = partial(members.batches, file.path)
        survey.parts.append(Part(str(file.path), members.schema, counts.get(file.path), None, read))


@dataclass
class _Members:
    survey: Survey
    paths: Sequence[Place]
    found: dict[str, DataAttribute] = field(default_factory=dict)
    _in_every_row: set[str] | None = None
    _are_neighbours: bool = False

    def add(self, sample: Sample, path: Place) -> bool:
        self.survey.options.offer(sample[1])
        self._require_whole_row(sample[1])
        for name, data in sample[1].items():
            kind = _type_of(name, self.survey)
            found = DataAttribute(name, kind or "bytes")
            if kind is None:
                array = _decoded(data, None, f"{path}: {sample[0]}.{name}", name)
                found = DataAttribute(name, array.dtype, [size or None for size in array.shape])
            known = self.found.setdefault(name, found)
            if known.type != found.type or len(known.shape) != len(found.shape):
                raise DataError(
                    f"{path}: {sample[0]}.{name} is {found.type} {found.shape}, and earlier ones are {known.type} "
                    f"{known.shape}. To keep the files as they are, pass {flags('--type', [f'{name}=bytes'])}"
                )
            varies = kind is None and name in self.survey.options.vary
            shape = [
                one if one == other else None for one, other in zip(known.shape, found.shape, strict=True)
            ]
            self.found[name] = DataAttribute(
                name, known.type, [None, *shape[1:]] if varies and shape else shape
            )
        if len(self.found) > MAX_ATTRIBUTES:
            raise DataError(
                f"{path} has over {MAX_ATTRIBUTES:,} extensions. A key ends at its name's first dot."
            )
        return True

    def choose(self) -> None:
        options = self.survey.options
        offered = [*self.found.values(), DataAttribute(_KEY, "str")]
        self._wanted = {attribute.name: attribute for attribute in offered if options.wants(attribute.name)}
        self._masked = [name for name in self._wanted if name in options.mask]
        masks = (DataAttribute(name + MASK_ENDING, "bool") for name in self._masked)
        self.schema = (*self._wanted.values(), *masks)

    def batches(self, path: Place) -> Iterator[Batch]:
        rows: list[dict[str, Any]] = []
        size = 0
        with closing(_samples(path, self.survey)) as samples:
            for sample in samples:
                rows.append(self._row(sample, path))
                size += sum(map(len, sample[1].values()))
                if size >= BATCH_BYTES or len(rows) == _BATCH_ROWS:
                    yield {name: [row[name] for row in rows] for name in rows[0]}
                    rows, size = [], 0
        if rows:
            yield {name: [row[name] for row in rows] for name in rows[0]}

    def _require_whole_row(self, endings: Collection[str]) -> None:
        """While all rows share an extension, none is the half of another, and no keys need be remembered."""
        if self._in_every_row is None:
            self._in_every_row = set(endings)
        self._in_every_row.intersection_update(endings)
        if not self._in_every_row and not self._are_neighbours:
            _require_neighbours(self.paths, self.survey)
            self._are_neighbours = True

    def _row(self, sample: Sample, path: Place) -> dict[str, Any]:
        key, contents = sample
        if not contents.keys() <= self.found.keys():
            raise Misfit(path)
        self._require_whole_row(contents)
        if absent := [name for name in self._wanted if name not in (*contents, *self._masked, _KEY)]:
            raise nulls_refused(str(path), absent, f", first at the key {key!r}")
        row: dict[str, Any] = {name + MASK_ENDING: name in contents or name == _KEY for name in self._masked}
        for name, attribute in self._wanted.items():
            kind = _type_of(name, self.survey)
            if name == _KEY:
                row[name] = key
            elif name not in contents:
                shape = [size or 0 for size in attribute.shape]
                row[name] = filler_of(attribute) if kind else np.zeros(shape, attribute.dtype)
            else:
                value = row[name] = _decoded(contents[name], kind, f"{path}: {key}.{name}", name)
                if kind is None and not _fits(value, attribute):
                    raise Misfit(path)
        return row


def _require_neighbours(paths: Sequence[Place], survey: Survey) -> None:
    """Refuses a key that comes again with other extensions only, in one tar or in two."""

    def rows() -> Iterator[tuple[Place, str, frozenset[str]]]:
        for path in paths:
            with reading(path), closing(_samples(path, survey)) as samples:
                yield from ((path, key, frozenset(contents)) for key, contents in samples)

    hashes = np.sort(np.fromiter((hash(key) for _, key, _ in rows()), np.int64))
    repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    firsts: dict[str, frozenset[str]] = {}
    for path, key, endings in rows() if repeated else ():
        if hash(key) in repeated and firsts.setdefault(key, endings).isdisjoint(endings):
            raise DataError(
                f"{path}: {key}.{min(endings)} is apart from {key}.{min(firsts[key])}, and a row's files must be "
                "neighbours. Unpack them into one folder, and pack that with `tar --sort=name`."
            )


def _type_of(name: str, survey: Survey) -> str | None:
    """None for an array, whose file tells. What isn't known stays bytes, pickles too."""
    ending, expected = name.rpartition(".")[2].lower(), survey.expected_type(name)
    if kind_of(expected).is_blob:
        return expected
    if survey.options.raw or name in survey.options.skip:
        return "bytes"
    return None if ending == "npy" else _TYPES.get(ending, "bytes")


def _fits(array: np.ndarray, attribute: DataAttribute) -> bool:
    sizes = zip(attribute.shape, array.shape, strict=False)
    is_alike = array.dtype.name == attribute.type and array.ndim == len(attribute.shape)
    return is_alike and all(size in (None, its) for size, its in sizes)


def _decoded(data: bytes, kind: str | None, origin: str, name: str) -> Any:
    try:
        if kind is None:
            header = read_header(stream := io.BytesIO(data), len(data))
            if header.dtype.kind not in "biufc":
                raise Unreadable(f"holds {header.dtype}, not numbers")
            values = np.frombuffer(data, header.dtype, offset=stream.tell())
            return values.reshape(header.shape, order="F" if header.fortran else "C")
        if kind_of(kind).is_binary:
            return data
        text = data.decode("utf-8-sig")
        return int(text) if kind == "int64" else json.loads(text) if kind == "json" else text
    except (ValueError, RecursionError, Unreadable) as error:
        raise DataError(
            f"{origin} is no valid {kind or 'array'} ({error!s:.200}). To keep such files as they are, pass "
            f"{flags('--type', [f'{name}=bytes'])}"
        ) from None


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile takes a header that is damaged or cut short for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(
                f"it is no tar file, or is cut short or damaged at byte {archive.offset:,}"
            ) from None


def _samples(path: Place, survey: Survey) -> Any:
    key, contents = "", dict[str, bytes]()
    with (
        decompressed(path) as file,
        tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictInfo, bufsize=2**16) as archive,
    ):
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            name = member.name.removeprefix("./")
            if member.isdir():
                continue
            if is_hidden(name) or not (match := _MEMBER.fullmatch(name)):
                survey.note("Files in the tars that are hidden or have no extension were left out.")
                continue
            if not member.isfile() or member.size > _MAX_MEMBER_BYTES:
                raise DataError(
                    f"{path}: {name!r} is a link, or has over {_MAX_MEMBER_BYTES:,} bytes. For links, pack the "
                    "files again with `tar --dereference --hard-dereference`."
                )
            if match[1] != key:
                yield from [(key, contents)] if contents else []
                key, contents = match[1], {}
            if (ending := match[2].lower()) in contents:
                raise DataError(f"{path} holds {name!r} twice. Give each row a key of its own.")
            contents[ending] = archive.extractfile(member).read()  # type: ignore[union-attr]
        # Reading to the end also checks a compressor's checksum.
        while piece := archive.fileobj.read(2**16):
            if piece.strip(b"\0"):
                raise ValueError("more follows the end of the archive, as when tars are joined with cat")
    yield from [(key, contents)] if contents else []
