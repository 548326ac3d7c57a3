"""Arrow record batches as parts, from whichever format they come."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.importers.batches import BATCH_BYTES, Batch
from objds.importers.fields import Field, FieldPath
from objds.importers.huggingface import class_names, features_of
from objds.importers.nulls import MASK_ENDING, filler_of, nulls_refused
from objds.importers.options import flags
from objds.importers.survey import Part, Survey, Table, Unreadable, reading, row_bytes
from objds.importers.tabular import columns
from objds.importers.tabular.columns import first_null, plain_array, plain_type
from objds.schema import DataAttribute

_MOST_JSON_ROWS = 16384  # They become Python objects.
_FILE_FEATURES = ("Image", "Audio", "Video", "Pdf")


@dataclass
class ArrowSource:
    origin: str
    schema: Any
    rows: int | None
    batches: Callable[[list[str]], Any]
    """A generator of record batches that hold at least these columns."""
    sample: Callable[[str], Any]
    """The first values of a column; None if there are no rows."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Arrow scalars, for the columns that only the file's folders hold."""
    nulls: Collection[str] = ()
    """The dotted paths that are known to hold nulls."""
    locate: Callable[[int], str] | None = None
    json_columns: Collection[str] = ()
    """Those whose text is known to be valid JSON."""
    is_parquet: bool = False
    trusted: bool = False
    """The caller's own table, whose paths may be opened."""


def add_sources(sources: Sequence[ArrowSource], survey: Survey) -> None:
    types = _known_types(sources, survey)
    survey.options.offer([name for top, kind in types.items() for name in _leaf_names(top, kind)])
    whole = _whole_files(sources, survey)
    for source in sources:
        with reading(source.origin):
            survey.parts.append(_ArrowTable(source, types, whole, survey).part())


def _leaf_names(name: str, kind: Any) -> Iterator[str]:
    yield name
    for child in plain_type(kind) if pa.types.is_struct(plain_type(kind)) else ():
        yield from _leaf_names(f"{name}/{child.name}", child.type)


def _known_types(sources: Sequence[ArrowSource], survey: Survey) -> dict[str, Any]:
    """A column that is all null in one file has no type there, and takes that of the others."""
    known: dict[str, Any] = {}
    for source in sources:
        for column in source.schema:
            known[column.name] = columns.with_nulls_typed(known.get(column.name, column.type), column.type)

    def stored(name: str, kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct([one.with_type(stored(f"{name}/{one.name}", one.type)) for one in kind])
        return columns.with_nulls_typed(kind, columns.arrow_type(survey.stored.types.get(name)))

    return {name: stored(name, kind) for name, kind in known.items()}


def _features(source: ArrowSource, survey: Survey) -> dict[str, dict[str, Any]]:
    return {} if survey.options.raw else features_of((source.schema.metadata or {}).get(b"huggingface"))


def _whole_files(sources: Sequence[ArrowSource], survey: Survey) -> dict[str, str]:
    """The type of each of Hugging Face's `{bytes, path}` columns that becomes one attribute.

    Parquet keeps its two attributes wherever they import as they are: programs rely on those.
    """
    options, whole, in_two = survey.options, {}, set()
    for source in sources:
        for name, feature in _features(source, survey).items():
            if feature["_type"] not in _FILE_FEATURES:
                continue
            parts = (f"{name}/bytes", f"{name}/path")
            given = (options.select, options.skip)
            if any(
                options.types.names(part)
                or part in survey.stored.types
                or part in options.declared
                or any(part in patterns and name not in patterns for patterns in given)
                for part in parts
            ):
                continue
            # A slash may be in a column's own name, or lead into a struct.
            nulls = {path.replace("/", ".") for path in source.nulls}
            lacks_paths = parts[1].replace("/", ".") in nulls and parts[1] not in options.mask
            if lacks_paths or not source.is_parquet:
                whole[name] = "image" if feature["_type"] == "Image" else "bytes"
            elif feature["_type"] == "Image":
                in_two.add(name)
    names = [name for one in sources for top in one.schema for name in _leaf_names(top.name, top.type)]
    expected = {
        **{name: one.type for name, one in survey.stored.types.items()},
        **options.declared,
        **{name: options.types.get(name) or "" for name in names if options.types.matches(name)},
    }
    whole |= {name: kind for name, kind in expected.items() if kind_of(kind).is_binary}
    for name in sorted(in_two - whole.keys()):
        survey.note(
            f"{name!r} holds images. To read them as pictures, pass {flags('--type', [f'{name}=image'])}"
        )
    return whole


@dataclass
class _Column:
    path: FieldPath
    field: Field
    masked: bool

    @property
    def holds_nulls(self) -> bool:
        attribute = self.field.attribute
        return (
            self.masked or attribute.type == "json" or (attribute.dtype.kind == "f" and not attribute.shape)
        )


class _ArrowTable:
    def __init__(
        self, source: ArrowSource, types: dict[str, Any], whole: dict[str, str], survey: Survey
    ) -> None:
        self._source, self._whole, self._survey = source, whole, survey
        self._features = _features(source, survey)
        self._table = Table(source.origin, survey.options)
        self._columns: dict[str, _Column] = {}
        self._types: dict[str, Any] = {}
        self._constants = {
            name: one for name, one in source.constants.items() if name not in source.schema.names
        }
        for column in source.schema:
            self._types[column.name] = columns.with_nulls_typed(column.type, types[column.name])
            self._add((column.name,), column.with_type(self._types[column.name]))
        for name, value in self._constants.items():
            self._add((name,), pa.field(name, value.type))

    def part(self) -> Part:
        source, table = self._source, self._table
        table.require_readable()
        if not self._columns:
            raise table.nothing_to_import()
        nulls = {*source.nulls, *(name for name, value in self._constants.items() if not value.is_valid)}
        self._accept_nulls([name for name, one in self._columns.items() if ".".join(one.path) in nulls], "")
        self._keep_metadata()
        attributes = tuple(self._attributes())
        size = row_bytes(attributes)
        part = Part(
            source.origin, attributes, source.rows, size and source.rows and size * source.rows, self._read
        )
        part.meanings = {name: one.field.meaning for name, one in self._columns.items() if one.field.meaning}
        part.classes = {
            name: names
            for name, names in class_names(self._features).items()
            if name in self._columns and self._columns[name].field.attribute.type.startswith(("int", "uint"))
        }
        self._locate = part.locate = source.locate or part.locate
        return part

    def _add(self, path: FieldPath, column: Any) -> None:
        name, kind, options = "/".join(path), plain_type(column.type), self._survey.options
        as_json = options.types.get(name) == "json"
        is_struct = pa.types.is_struct(kind) and kind.num_fields and not as_json
        is_file = is_struct and name in self._whole and {child.name for child in kind} == {"bytes", "path"}
        if is_struct and not is_file:
            for child in kind:
                self._add((*path, child.name), child)
        elif options.wants(name):
            with self._table.trying(name):
                if name in self._columns:
                    raise Unreadable("is the name of two columns")
                found = self._file_field(name) if is_file else self._field(path, column, as_json)
                self._columns[name] = _Column(path, found, name in options.mask)

    def _field(self, path: FieldPath, column: Any, as_json: bool) -> Field:
        name = "/".join(path)
        if name in self._source.json_columns:
            return columns.json_field(name, checked=True)
        # From Parquet, programs expect JSON as text, and Hugging Face's arrays with shapes that may vary.
        is_json = getattr(column.type, "extension_name", "") == "arrow.json"
        if is_json and (self._survey.expected_type(name) == "json" or not self._source.is_parquet):
            return columns.json_field(name, checked=False)
        shape = None if self._source.is_parquet else self._features.get(name, {}).get("shape")
        found = columns.field_for(name, column.type, as_json, partial(self._sample, path, column.type), shape)
        return found._replace(meaning={**(found.meaning or {}), **columns.extension_meaning(column)})

    def _file_field(self, name: str) -> Field:
        attribute = DataAttribute(name, self._whole[name])

        def contents(file: Any) -> bytes:
            if file is None:
                return bytes(filler_of(attribute))
            if file["bytes"] is not None:
                if file["path"]:
                    self._survey.note(
                        f"The file names in {name!r} were left out. --raw keeps bytes and path."
                    )
                return bytes(file["bytes"])
            # A stranger's file must not make the import upload other files of this machine.
            if not self._source.trusted or not Path(file["path"] or "").is_file():
                raise Unreadable(
                    f"holds the path {file['path']!r} and no bytes. Save the dataset with its files embedded, or "
                    f"keep only the paths with {flags('--skip', [f'{name}/bytes'])}"
                )
            return Path(file["path"]).read_bytes()

        return Field(attribute, lambda array: list(map(contents, array.to_pylist())))

    def _sample(self, path: FieldPath, kind: Any) -> Any:
        array = self._source.sample(path[0])
        return pa.array([], plain_type(kind)) if array is None else self._pick(array, path)

    def _pick(self, array: Any, path: FieldPath) -> Any:
        if array.type != (kind := self._types.get(path[0], array.type)):
            array = array.cast(kind)
        array = plain_array(array)
        for name in path[1:]:
            # flatten, unlike field, carries a struct's own nulls down to its fields.
            array = plain_array(array.flatten()[array.type.get_field_index(name)])
        return array

    def _attributes(self) -> Iterator[DataAttribute]:
        for name, column in self._columns.items():
            yield column.field.attribute
            if column.masked:
                yield DataAttribute(name + MASK_ENDING, "bool")

    def _keep_metadata(self) -> None:
        metadata = self._source.schema.metadata or {}
        if kept := {key: text for key, text in metadata.items() if key != b"ARROW:schema"}:
            self._survey.metadata[self._source.origin] = {
                key.decode(errors="backslashreplace"): text.decode(errors="backslashreplace")
                for key, text in kept.items()
            }
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            for index in json.loads(metadata[b"pandas"])["index_columns"]:
                if isinstance(index, dict) and index["name"]:
                    self._survey.note(
                        f"pandas' index {index['name']!r} only counts the rows, and was left out."
                    )

    def _accept_nulls(self, names: list[str], where: str) -> None:
        if refused := [name for name in names if not self._columns[name].holds_nulls]:
            images = [
                f"{name}={one.type}"
                for name in refused
                if (one := self._columns[name].field.attribute).datatype.is_media
            ]
            raise nulls_refused(
                self._source.origin, refused, where, f" {flags('--type', images)}".rstrip(), True
            )
        for name in names:
            if not self._columns[name].masked and self._columns[name].field.attribute.type != "json":
                self._survey.note(f"Nulls in {name!r} become NaN. --mask also records where they were.")

    def _read(self) -> Iterator[Batch]:
        wanted = dict.fromkeys(column.path[0] for column in self._columns.values())
        names = [name for name in wanted if name not in self._constants] or self._source.schema.names[:1]
        has_json = any(column.field.attribute.type == "json" for column in self._columns.values())
        done = 0
        with closing(self._source.batches(names)) as batches:
            for records in batches:
                pieces = max(1, records.nbytes // BATCH_BYTES, has_json * records.num_rows // _MOST_JSON_ROWS)
                step = max(1, -(-records.num_rows // pieces))
                for start in range(0, records.num_rows, step):
                    yield self._batch(records.slice(start, step), done + start)
                done += records.num_rows

    def _batch(self, records: Any, first_row: int) -> Batch:
        def top(name: str) -> Any:
            constant = self._constants.get(name)
            return records.column(name) if constant is None else pa.repeat(constant, records.num_rows)

        arrays = {
            name: self._pick(top(column.path[0]), column.path) for name, column in self._columns.items()
        }
        with_nulls = [name for name, array in arrays.items() if array.null_count]
        refused = [first_null(arrays[name]) for name in with_nulls if not self._columns[name].holds_nulls]
        self._accept_nulls(
            with_nulls, f", first at {self._locate(first_row + min(refused))}" if refused else ""
        )
        batch: Batch = {}
        for name, column in self._columns.items():
            try:
                batch[name] = column.field.convert(arrays[name])
            except Unreadable as problem:
                raise DataError(f"{self._source.origin}: {name!r} {problem}") from None
            if column.masked:
                batch[name + MASK_ENDING] = np.asarray(arrays[name].is_valid())
        return batch
