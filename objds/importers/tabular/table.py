"""Arrow record batches as parts, from whichever format they come."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.exporters import layout
from objds.importers.options import flags
from objds.importers.surveying.batches import BATCH_BYTES, RawBatch
from objds.importers.surveying.fields import Field, FieldPath
from objds.importers.surveying.huggingface import FILE_TYPES, Features, class_names, features_of
from objds.importers.surveying.nulls import MASK_ENDING, filler_of, nulls_refused
from objds.importers.surveying.survey import Part, PartBuilder, Survey, Unreadable, reading, row_bytes
from objds.importers.tabular import columns
from objds.importers.tabular.columns import first_null
from objds.importers.tabular.json_values import leaf_types
from objds.importers.tabular.kinds import (
    is_binary,
    is_file,
    is_number,
    is_text,
    is_time,
    storage,
    storage_type,
)
from objds.importers.tabular.plain import ReadFiles, Simplifier, extension_of
from objds.names import with_groups
from objds.schema import DataAttribute

_MOST_JSON_ROWS = 16384  # They become Python objects.


def refuse_paths(name: str, paths: list[str]) -> NoReturn:
    """A stranger's file must not make the import upload other files of this machine."""
    raise Unreadable(
        f"holds the path {paths[0]!r} and no bytes. Save the dataset with its files embedded, or keep only the "
        "paths: a single file's with " + flags("--skip", [f"{name}/bytes"]) + ", those in a list with --raw."
    )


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
    """The columns whose text is known to be valid JSON."""
    features: Features = field(default_factory=dict)
    """Features that take precedence over a manifest's and the schema's own."""
    read_files: ReadFiles = refuse_paths


def add_sources(sources: Sequence[ArrowSource], survey: Survey) -> None:
    types = _known_types(sources, survey)
    survey.options.offer([name for top, kind in types.items() for name in _leaf_names(top, kind)])
    for source in sources:
        with reading(source.origin):
            survey.parts.append(_ArrowTable(source, types, survey).part())


def _leaf_names(name: str, kind: Any) -> Iterator[str]:
    yield name
    for child in storage_type(kind) if pa.types.is_struct(storage_type(kind)) else ():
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


def _features(source: ArrowSource, survey: Survey) -> Features:
    if survey.options.raw:
        return {}
    own, declared = (
        features_of((source.schema.metadata or {}).get(b"huggingface")),
        survey.declared.get(source.origin),
    )
    return own | (declared.features if declared else {}) | source.features


@dataclass
class _Column:
    path: FieldPath
    stored: Any
    """Its Arrow field."""
    field: Field
    masked: bool
    has_nat: bool

    @property
    def holds_nulls(self) -> bool:
        attribute = self.field.attribute
        has_nan = attribute.dtype.kind == "f" or self.has_nat
        return self.masked or attribute.type == "json" or (has_nan and not attribute.shape)


class _ArrowTable:
    def __init__(self, source: ArrowSource, types: dict[str, Any], survey: Survey) -> None:
        self._source, self._survey = source, survey
        self._features = _features(source, survey)
        self._plain = Simplifier(self._features, source.read_files, survey)
        self._table = PartBuilder(source.origin, survey.options)
        self._columns: dict[str, _Column] = {}
        self._types: dict[str, Any] = {}
        self._constants = {
            name: one for name, one in source.constants.items() if name not in source.schema.names
        }
        for column in source.schema:
            self._types[column.name] = columns.with_nulls_typed(
                self._declared_type(column), types[column.name]
            )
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
        for path, names in class_names(self._features).items():
            name = next((one for one in with_groups(path) if one in self._columns), None)
            kind = self._columns[name].field.attribute.type if name else ""
            if name == path and kind.startswith(("int", "uint", "str")):
                part.classes[path] = names
            elif name and kind == "json":  # Nothing renumbers these, so all sources must agree.
                part.meanings.setdefault(name, {})[f"classes of {path}"] = names
        manifest = json.loads((source.schema.metadata or {}).get(layout.PARQUET_KEY, b"null"))
        if manifest and manifest["rows"] == source.rows:  # Other tools keep metadata when they drop rows.
            part.breaks = layout.breaks_in(manifest)
        self._locate = part.locate = source.locate or part.locate
        return part

    def _declared_type(self, column: Any) -> Any:
        """A manifest's type for a column of numbers or text, unless the user or the stored rows give another."""
        declared = self._survey.declared_types.get(column.name)
        is_single = is_number(column.type) or is_text(column.type)
        if (
            not declared
            or declared != self._survey.expected_type(column.name)
            or not is_single
            or column.name in self._source.json_columns
        ):
            return column.type
        return (
            column.type
            if kind_of(declared).is_text and is_text(column.type)
            else columns.arrow_type(DataAttribute(column.name, declared))
        )

    def _add(self, path: FieldPath, column: Any) -> None:
        name, kind, options = "/".join(path), storage_type(column.type), self._survey.options
        file_type = self._file_type(name, kind)
        is_whole = file_type or self._survey.expected_type(name) == "json" or "tensor" in extension_of(column)
        if pa.types.is_struct(kind) and kind.num_fields and not is_whole:
            self._plain.note_unknown(name, column)
            for child in kind:
                self._add((*path, child.name), child)
        elif options.wants(name):
            with self._table.trying(name):
                if name in self._columns:
                    raise Unreadable("is the name of two columns")
                found = self._file_field(name, file_type) if file_type else self._field(path, column)
                has_nat = is_time(kind) and columns.is_datetime(self._survey.expected_type(name))
                self._columns[name] = _Column(path, column, found, name in options.mask, has_nat)

    def _file_type(self, name: str, kind: Any) -> str | None:
        """Unless the user or the stored rows want a file's bytes and path apart, or as JSON."""
        options, expected = self._survey.options, self._survey.expected_type(name)
        if is_file(kind) and kind_of(expected).is_binary:
            self._features[name] = {"_type": "Image"}  # Any feature of files has their bytes read.
            return expected
        found = FILE_TYPES.get(self._features.get(name, {}).get("_type", ""))
        is_apart = any(
            options.types.names(part)
            or part in self._survey.stored.types
            or part in options.declared
            or any(part in patterns and name not in patterns for patterns in (options.select, options.skip))
            for part in ((f"{name}/bytes", f"{name}/path") if found else ())
        )
        if found and (is_apart or kind_of(expected).is_utf8):
            del self._features[name]
            return None
        return found if is_file(kind) or is_text(kind) or is_binary(kind) else None

    def _field(self, path: FieldPath, column: Any) -> Field:
        name = "/".join(path)
        if name in self._source.json_columns:
            return columns.blobs(DataAttribute(name, "json"))
        kind, wanted = self._plain.type_of(name, column), self._survey.expected_type(name)
        found = columns.field_for(name, kind, wanted, partial(self._sample, path, column))
        if found.attribute.type == "json" and any(is_binary(one) for _, one in leaf_types(name, kind)):
            self._survey.note(f"{name!r} is JSON, so the bytes in it are base64.")
        return found._replace(meaning={**(found.meaning or {}), **columns.extension_meaning(column)})

    def _file_field(self, name: str, type_name: str) -> Field:
        found = columns.blobs(DataAttribute(name, type_name))

        def contents(files: Any) -> Any:
            data, paths = files.flatten()
            if paths.null_count < len(paths) and not self._source.features:
                self._survey.note(f"The file names in {name!r} were left out. --raw keeps bytes and path.")
            return found.convert(data.fill_null(filler_of(found.attribute)) if data.null_count else data)

        return found._replace(convert=contents)

    def _sample(self, path: FieldPath, column: Any) -> Any:
        array = self._source.sample(path[0])
        array = pa.nulls(0, column.type) if array is None else self._pick(array, path)
        return self._plain("/".join(path), column, array)

    def _pick(self, array: Any, path: FieldPath) -> Any:
        if array.type != (kind := self._types.get(path[0], array.type)):
            array = array.cast(kind)
        for name in path[1:]:
            array = storage(array)
            # flatten, unlike field, carries a struct's own nulls down to its fields.
            array = array.flatten()[array.type.get_field_index(name)]
        return array

    def _attributes(self) -> Iterator[DataAttribute]:
        for name, column in self._columns.items():
            yield column.field.attribute
            if column.masked:
                yield DataAttribute(name + MASK_ENDING, "bool")

    def _keep_metadata(self) -> None:
        metadata = self._source.schema.metadata or {}
        if kept := {
            key: text for key, text in metadata.items() if key not in (b"ARROW:schema", layout.PARQUET_KEY)
        }:
            texts = self._survey.metadata[self._source.origin] = {}
            for key, text in kept.items():
                try:
                    texts[key.decode()] = text.decode()
                except UnicodeError:
                    self._survey.note(f"The schema's metadata {key!r} is not UTF-8 text, and was left out.")
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            for index in json.loads(metadata[b"pandas"])["index_columns"]:
                if isinstance(index, dict) and index["name"]:
                    self._survey.note(
                        f"pandas' index {index['name']!r} only counts the rows, and was left out."
                    )

    def _accept_nulls(self, names: list[str], where: str) -> None:
        if refused := [name for name in names if not self._columns[name].holds_nulls]:
            raise nulls_refused(self._source.origin, refused, where, or_json=True)
        for name in names:
            if not self._columns[name].masked and self._columns[name].field.attribute.type != "json":
                self._survey.note(f"Nulls in {name!r} become NaN. --mask also records where they were.")

    def _read(self) -> Iterator[RawBatch]:
        wanted = dict.fromkeys(column.path[0] for column in self._columns.values())
        names = [name for name in wanted if name not in self._constants] or self._source.schema.names[:1]
        has_json = any(column.field.attribute.type == "json" for column in self._columns.values())
        done = 0
        with closing(self._source.batches(names)) as batches:
            for records in batches:
                pieces = max(
                    1, _size_of(records) // BATCH_BYTES, has_json * records.num_rows // _MOST_JSON_ROWS
                )
                step = max(1, -(-records.num_rows // pieces))
                for start in range(0, records.num_rows, step):
                    yield self._batch(records.slice(start, step), done + start)
                done += records.num_rows

    def _batch(self, records: Any, first_row: int) -> RawBatch:
        def top(name: str) -> Any:
            constant = self._constants.get(name)
            return records.column(name) if constant is None else pa.repeat(constant, records.num_rows)

        arrays = {}
        for name, column in self._columns.items():
            with self._naming(name):
                arrays[name] = self._plain(name, column.stored, self._pick(top(column.path[0]), column.path))
        with_nulls = [name for name, array in arrays.items() if array.null_count]
        refused = [first_null(arrays[name]) for name in with_nulls if not self._columns[name].holds_nulls]
        self._accept_nulls(
            with_nulls, f", first at {self._locate(first_row + min(refused))}" if refused else ""
        )
        batch: RawBatch = {}
        for name, column in self._columns.items():
            with self._naming(name):
                batch[name] = column.field.convert(arrays[name])
            if column.masked:
                batch[name + MASK_ENDING] = np.asarray(arrays[name].is_valid())
        return batch

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Unreadable as problem:
            raise DataError(f"{self._source.origin}: {name!r} {problem}") from None


def _size_of(records: Any) -> int:
    try:
        return int(records.nbytes)
    except TypeError:  # Older Arrow can't tell how much of its buffers a list view or a string view uses.
        return int(records.get_total_buffer_size())
