"""Files that `objds export` wrote, read back with their types, logs and files."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from objds.datatypes.frames.groups import RowReader
from objds.errors import DataError, FormatError
from objds.exporters import layout
from objds.importers.formats.npy_arrays import opened_rows, read_header
from objds.importers.surveying.batches import BATCH_BYTES, RawBatch, ReadRows, careful_reads, even_reads
from objds.importers.surveying.survey import Array, Log, Part, PartBuilder, Survey, Unreadable, row_bytes
from objds.schema import DataAttribute, parse_schema
from objds.store import Bytes

_MAX_MANIFEST_BYTES = 2**30


class Export(Protocol):
    """An exported file's arrays, by name."""

    def names(self) -> list[str]: ...

    def length(self, name: str) -> int: ...

    def rows_of(self, attribute: DataAttribute) -> int: ...

    def open(self, name: str) -> AbstractContextManager[ReadRows]: ...

    def open_varying(self, attribute: DataAttribute) -> AbstractContextManager[Callable[[int, int], Any]]: ...


class NpzExport:
    def __init__(self, archive: Callable[[], Any]) -> None:
        self._archive = archive

    @staticmethod
    def wrote(archive: Any) -> bool:
        return f"{layout.MANIFEST}.npy" in archive.namelist()

    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._archive().namelist()]

    def length(self, name: str) -> int:
        return int(self._header(name).shape[0])

    def rows_of(self, attribute: DataAttribute) -> int:
        return (
            self.length(layout.offsets_name(attribute)) - 1
            if attribute.varies
            else self.length(attribute.name)
        )

    def open(self, name: str) -> AbstractContextManager[ReadRows]:
        return opened_rows(partial(self._archive().open, f"{name}.npy"), self._header(name))

    @contextmanager
    def open_varying(self, attribute: DataAttribute) -> Iterator[Callable[[int, int], Any]]:
        with self.open(attribute.name) as values, self.open(layout.offsets_name(attribute)) as offsets:
            done = int(offsets(0, 1)[0])

            def read(start: int, stop: int) -> list[np.ndarray]:
                nonlocal done
                bounds = [0, *(offsets(start + 1, stop + 1) - done).tolist()]
                if bounds != sorted(bounds):
                    raise ValueError(f"the offsets of {attribute.name!r} go backwards")
                flat = values(done, done + bounds[-1])
                done += bounds[-1]
                return [flat[first:last] for first, last in pairwise(bounds)]

            yield read

    def _header(self, name: str) -> Any:
        with self._archive().open(f"{name}.npy") as stream:
            try:
                return read_header(stream, self._archive().getinfo(f"{name}.npy").file_size)
            except Unreadable as problem:
                raise ValueError(f"{name!r} {problem}") from None


def add_export(export: Export, origin: str, survey: Survey) -> None:
    if survey.is_link:
        raise DataError(f"{origin} was exported by objds, and can't be linked. Import it.")
    if export.length(layout.MANIFEST) > _MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest is over {_MAX_MANIFEST_BYTES:,} bytes")
    manifest = json.loads(_whole(export, layout.MANIFEST).tobytes())
    if manifest["version"] != layout.VERSION:
        raise FormatError(
            f"{origin} was exported by a newer objds (layout {manifest['version']!r}). Upgrade."
        )
    options, table = survey.options, PartBuilder(origin, survey.options)
    schema, rows = parse_schema(manifest["attributes"]), manifest["rows"]
    known = {attribute.name for attribute in schema}
    options.offer(known)
    for name in export.names():
        if name not in known and not name.startswith(f"{layout.RESERVED}/"):
            with table.trying(name):
                raise Unreadable("was added after the export, and is not in the file's manifest")
    for attribute in filter(lambda one: options.wants(one.name), schema):
        if export.rows_of(attribute) != rows:
            raise DataError(
                f"{origin}: {attribute.name!r} no longer has the {rows:,} rows that were exported."
            )
        size = row_bytes([attribute])
        read = partial(_read, export, attribute, rows)
        table.arrays.append(Array(attribute.name, (attribute,), rows, size and size * rows, read))
    part = table.part() if schema else Part(origin, (), 0, 0, lambda: iter(()))
    part.logs = [Log(*log) for log in manifest["logs"]]
    part.breaks = layout.breaks_in(manifest)
    bounds = [0, *(bound for log in part.logs for bound in log[1:]), rows]
    if bounds != sorted(bounds):
        raise ValueError("its logs overlap, or lie outside its rows")
    part.anchors = {name: partial(_anchors, export, index) for index, name in enumerate(manifest["anchors"])}
    survey.parts.append(part)
    for index, name in enumerate(manifest["files"]):
        if name not in options.skip:
            survey.add_file(name, origin, partial(_pieces, export, layout.file_name(index)))


def _whole(export: Export, name: str) -> np.ndarray:
    with export.open(name) as read:
        return read(0, export.length(name))


def _anchors(export: Export, index: int) -> np.ndarray:
    return _whole(export, layout.anchors_name(index)).astype("int64")


def _pieces(export: Export, name: str) -> Iterator[Bytes]:
    size = export.length(name)
    with export.open(name) as read:
        for start in range(0, size, BATCH_BYTES):
            yield read(start, min(start + BATCH_BYTES, size)).data


def _read(export: Export, attribute: DataAttribute, rows: int, share: float) -> Iterator[RawBatch]:
    name = attribute.name

    def typed(values: np.ndarray) -> np.ndarray:
        exported = attribute.datatype.exported_dtype
        return (
            values
            if exported == attribute.dtype
            else values.astype(exported, copy=False).view(attribute.dtype)
        )

    with ExitStack() as stack:
        if not attribute.varies:
            fixed = stack.enter_context(export.open(name))
            yield from even_reads(
                lambda *run: {name: typed(fixed(*run))}, rows, row_bytes([attribute]) or 1, share
            )
            return
        varying = stack.enter_context(export.open_varying(attribute))
        shapes_name = layout.shapes_name(attribute)
        shapes = stack.enter_context(export.open(shapes_name)) if shapes_name else None

        savable = RowReader().read if attribute.datatype.needs_earlier_rows else attribute.datatype.savable

        def batch(start: int, stop: int) -> RawBatch:
            values = varying(start, stop)
            if attribute.datatype.is_blob:
                return {name: [savable(bytes(value)) for value in values]}
            sizes = shapes(start, stop).tolist() if shapes else [-1] * len(values)
            return {name: [typed(value).reshape(size) for value, size in zip(values, sizes, strict=True)]}

        yield from careful_reads(batch, rows, share)
