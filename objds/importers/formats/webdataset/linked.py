"""Tars as parts whose files stay where they lie."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from objds.datatypes.registry import kind_of
from objds.importers.files.places import Place
from objds.importers.formats.masks import PNG_HEADER_BYTES, is_named_as_mask
from objds.importers.formats.webdataset.listing import Files, Listing, list_tar
from objds.importers.formats.webdataset.members import KEY, Members, array_header, usual_type
from objds.importers.linking.ragged import ByteRanges, RaggedAddress
from objds.importers.surveying.batches import RawBatch, careful_reads, even_reads
from objds.importers.surveying.nulls import MASK_ENDING
from objds.importers.surveying.survey import Array, PartBuilder, Survey
from objds.schema import DataAttribute

_NONE = np.empty(0, np.int64)
_NO_FILES = Files(_NONE, _NONE, _NONE, [], _NONE)
_SMALL_VALUE_BYTES = 2048


def survey_linked(paths: Sequence[Place], survey: Survey) -> None:
    assert survey.scan is not None
    stored = dict(zip(paths, survey.scan(list_tar, paths), strict=True))
    listing_of = lru_cache(1)(lambda path: Listing.parse(stored[path]()))

    def list_rows() -> Iterator[tuple[Place, str, frozenset[str]]]:
        for path in paths:
            listing = listing_of(path)
            yield from zip(
                [path] * len(listing.keys),
                listing.keys,
                map(frozenset, listing.endings_by_row()),
                strict=True,
            )

    members = Members(survey, list_rows)
    tars = [_Tar(path, partial(listing_of, path), members) for path in paths]
    members.choose(paths[0])
    survey.parts += [tar.table().part() for tar in tars]


class _Tar:
    """Keeps little of its listing, which is fetched again for its rows."""

    def __init__(self, path: Place, listing: Callable[[], Listing], members: Members) -> None:
        self._path, self._listing, self._members = path, listing, members
        keys, files, notes = found = listing()
        members.survey.options.offer(files)
        for note in notes:
            members.survey.note(note)
        self._rows = len(keys)
        self._first_keys: dict[frozenset[str], str] = {}
        """For each set of extensions, the key of the first row that has it."""
        for key, endings in zip(keys, found.endings_by_row(), strict=True):
            self._first_keys.setdefault(frozenset(endings), key)
        for some in self._first_keys:
            members.require_whole_row(some)
        self._why_copied = {name: self._add(name, some, keys) for name, some in files.items()}

    def table(self) -> PartBuilder:
        members, table = self._members, PartBuilder(str(self._path), self._members.survey.options, self._path)
        for endings, key in self._first_keys.items():
            members.require_present(endings, self._path, key)
        for name, attribute in members.wanted.items():
            array = Array(name, (attribute,), self._rows, None, partial(self._values, name))
            reason = self._why_copied.get(name, "short values")
            array.addresses = {name: reason or RaggedAddress(partial(self._ranges, attribute))}
            table.arrays.append(array)
        for name in members.masked:
            mask = DataAttribute(name + MASK_ENDING, "bool")
            table.arrays.append(Array(mask.name, (mask,), self._rows, self._rows, partial(self._mask, name)))
            table.arrays[-1].addresses = {mask.name: "short values"}
        return table

    def _add(self, name: str, files: Files, keys: list[str]) -> str:
        """Tells `members` of these files. Returns why they can't be linked, if they can't."""
        members, sizes = self._members, files.sizes.tolist()
        start = files.heads[0]
        if is_named_as_mask(name) and not start:
            with self._path.open("rb") as tar:
                tar.seek(files.starts[0])
                start = tar.read(PNG_HEADER_BYTES)
        members.add(
            name,
            start,
            len(files.heads[0]) + sizes[0],
            f"{self._path}: {keys[files.rows[0]]}.{name}",
        )
        if (kind := members.kinds[name]) is None:
            is_native = True
            for (head, size), row in dict(
                zip(zip(files.heads, sizes, strict=True), files.rows, strict=True)
            ).items():
                members.add(name, head, len(head) + size, f"{self._path}: {keys[row]}.{name}")
                header, length = array_header(head, len(head) + size)
                is_native &= header.dtype.isnative and not header.fortran and length == len(head)
            return "" if is_native else "converted"
        if not any(sizes):
            return "short values"
        if members.found[name].datatype.shape_width:
            return "their lengths must be read; --type NAME=bytes links them"
        return (
            ""
            if kind_of(kind).is_binary or (kind == usual_type(name) and not any(files.heads))
            else "converted"
        )

    def _ranges(self, attribute: DataAttribute) -> ByteRanges:
        files, name = self._listing().files[attribute.name], attribute.name
        starts, sizes = np.zeros((2, self._rows), np.int64)
        starts[files.rows], sizes[files.rows] = files.starts, files.sizes
        filler, shapes = (
            self._members.value(name, None, self._path, "") if len(files.rows) < self._rows else None,
            None,
        )
        absent = np.setdiff1d(np.arange(self._rows), files.rows).tolist()
        if attribute.datatype.is_blob:
            prefixes = {row: head for row, head in zip(files.rows.tolist(), files.heads, strict=True) if head}
            prefixes |= (
                dict.fromkeys(absent, attribute.datatype.encode_rows([filler], False)[0]) if absent else {}
            )
        else:
            prefixes = dict.fromkeys(absent, np.asarray(filler).tobytes())
            shapes = np.tile(np.array([size or 0 for size in attribute.shape], np.int64), (self._rows, 1))
            shape_of = lru_cache(None)(lambda head, size: array_header(head, len(head) + size)[0].shape)
            shapes[files.rows] = list(map(shape_of, files.heads, files.sizes.tolist()))
        return ByteRanges(starts, sizes, prefixes, files.checksums, shapes)

    def _values(self, name: str, share: float) -> Iterator[RawBatch]:
        keys, files, _ = self._listing()
        _, starts, sizes, heads, _ = some = files.get(name, _NO_FILES)
        places = dict(zip(some.rows.tolist(), range(len(heads)), strict=True))
        with self._path.open("rb") as tar:

            def value(row: int) -> Any:
                data = None if (at := places.get(row)) is None else heads[at]
                if at is not None and sizes[at]:
                    tar.seek(starts[at])
                    data = heads[at] + tar.read(sizes[at])
                return self._members.value(name, data, self._path, keys[row])

            def batch(start: int, stop: int) -> RawBatch:
                return {name: list(map(value, range(start, stop)))}

            if sizes.any():
                yield from careful_reads(batch, self._rows, share)
            else:
                yield from even_reads(batch, self._rows, _SMALL_VALUE_BYTES, share)

    def _mask(self, name: str, share: float) -> Iterator[RawBatch]:
        present = np.full(self._rows, name == KEY)
        present[self._listing().files.get(name, _NO_FILES).rows] = True
        yield {name + MASK_ENDING: present}
