"""pandas' DataFrames and Series as `to_hdf` stores them: blocks of columns, described partly by pickles."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import h5py
import numpy as np

from objds.datatypes.registry import kind_of
from objds.importers.formats.hdf5.bit_fields import attribute
from objds.importers.formats.hdf5.files import follow, require_readable, text_attribute
from objds.importers.formats.hdf5.pickles import Call, plain_values
from objds.importers.options import ImportOptions, Patterns
from objds.importers.surveying.batches import RawBatch, even_reads
from objds.importers.surveying.nulls import MASK_ENDING, nulls_refused
from objds.importers.surveying.survey import Array, PartBuilder, Survey, Unreadable, row_bytes
from objds.schema import NUMBER_TYPES, DataAttribute

_NOT_A_TIME = np.iinfo(np.int64).min
_TIME = re.compile(r"(datetime64|timedelta64)(?:\[(\w+).*)?")
_FIXED_BLOCK = re.compile(r"(block\d+)_values")
_TEXT_BYTES = 100


@dataclass(frozen=True)
class _Column:
    name: str
    dataset: str
    type: str
    """An attribute's type, or NumPy's name for a time."""
    field: str | None = None
    position: int = 0
    missing_text: str | None = None
    categories: tuple[np.ndarray, np.ndarray] | None = None
    """The values that its codes stand for, and which of them are present."""
    only_counts: bool = False
    period: str | None = None
    """The frequency that its integers count."""


def wants_columns(node: Any, survey: Survey) -> bool:
    """Whether to import it by columns. By default a Series and a plain table keep their arrays' own names."""
    kind = text_attribute(node, "pandas_type") if isinstance(node, h5py.Group) else None
    if kind not in ("frame", "series", "frame_table", "series_table") or survey.options.raw:
        return False
    if survey.options.format == "pandas":
        return True
    if kind.startswith("frame") and _names_own_datasets(node, survey.options):
        return False
    if kind == "frame":
        return True
    if "meta" in node:  # Categories, which a program could only skip.
        return "meta" not in survey.options.skip and f"{node.name[1:]}/meta" not in survey.options.skip
    return kind == "series" and not _has_plain_rows(node, survey.options)


def _has_plain_rows(series: Any, options: ImportOptions) -> bool:
    """Whether the chosen datasets of a Series are right side by side.

    A level of a MultiIndex lists its distinct values, which only by chance are those of the rows.
    """
    prefix = series.name[1:].removeprefix(options.group).strip("/")
    names = {key: posixpath.join(prefix, key) for key in series}
    taken = [
        key
        for key, name in names.items()
        if (not options.select or options.select.matches(name)) and not options.skip.matches(name)
    ]
    is_pickled = "PSEUDOATOM" in _member(series, "values").attrs
    if is_pickled and "values" in taken and options.types.get(names["values"]) != "bytes":
        return False
    if not taken:
        return not is_pickled and text_attribute(series, "index_variety") != "multi"
    levels = [key for key in taken if key.startswith("index_level")]

    def is_in_row_order(level: str) -> bool:
        codes = _member(series, level.replace("level", "label"))
        require_readable(codes)
        return codes.shape == _member(series, level).shape and np.array_equal(codes, np.arange(len(codes)))

    return taken == levels[:1] or all(map(is_in_row_order, levels))


def _names_own_datasets(frame: Any, options: ImportOptions) -> bool:
    """Whether --select or --skip picks a frame's blocks from among what describes them."""
    prefix = frame.name[1:].removeprefix(options.group).strip("/")

    def among(patterns: Patterns, key: str) -> bool:
        return patterns.matches(posixpath.join(prefix, key))

    blocks = [key for key in frame if _FIXED_BLOCK.fullmatch(key)]
    if isinstance(table := frame.get("table"), h5py.Dataset):
        blocks += [f"table/{field}" for field in table.dtype.names or ()]
    if any(among(options.select, key) for key in blocks) and not among(options.select, "block0_items"):
        return True
    return among(options.skip, "axis0") and among(options.skip, "block0_items")


def block_meanings(dataset: Any, name: str, survey: Survey) -> dict[str, Any]:
    """For blocks that are kept: by attribute, its columns, its categories and its unit of time."""
    layout = text_attribute(dataset.parent, "pandas_type") or ""
    block = _FIXED_BLOCK.fullmatch(posixpath.basename(dataset.name))
    if layout == "frame" and block and not survey.options.raw:
        unit = text_attribute(dataset, "value_type") or ""
        time = {"pandas time": _type_name(unit, dataset.dtype)} if _TIME.fullmatch(unit) else {}
        return {name: {"columns": _Frame(dataset.parent).labels(f"{block[1]}_items"), **time}}
    if not dataset.dtype.names or not layout.endswith("_table"):
        return {}
    coded = _Frame(dataset.parent).columns() if "meta" in dataset.parent and not survey.options.raw else []
    categories = {one.field: list(map(str, one.categories[0][:-1])) for one in coded if one.categories}
    meanings: dict[str, Any] = {}
    for field in dataset.dtype.names:
        meaning: dict[str, Any] = {"categories": categories[field]} if field in categories else {}
        if field.startswith("values_block_") and not survey.options.raw:
            meaning["columns"] = _names(_unpickled(dataset, f"{field}_kind"))
            survey.note("A pandas table keeps its columns in blocks. --from pandas makes each an attribute.")
        if _TIME.fullmatch(kind := _table_type(dataset, field)):
            meaning["pandas time"] = kind
        if meaning:
            meanings["/".join(filter(None, (name, field)))] = meaning
    return meanings


def add_frame(table: PartBuilder, prefix: str, group: Any, reopen: Callable[[], Any], survey: Survey) -> None:
    options, frame = table.options, _Frame(group)
    if options.select and not options.select.reaches(prefix):
        options.seen[prefix] = None
        return
    columns: dict[str, _Column] = {}
    found = [("/".join(filter(None, (prefix, column.name))), column) for column in frame.columns()]
    options.offer([name for name, _ in found])
    for name, column in found:
        if column.only_counts and not options.select.names(name) and name not in survey.stored.types:
            survey.note(f"pandas' unnamed index of integers was left out. To keep it, --select {name!r} too.")
        elif options.wants(name):
            with table.trying(name):
                if name in columns:
                    raise Unreadable("is the name of two columns")
                if column.type == "object":
                    raise Unreadable("holds pickled objects other than text, which are never loaded")
                _attribute(name, column)
                columns[name] = column
    masked = [name for name in columns if name in options.mask]
    schema = (
        *map(_attribute, columns, columns.values()),
        *(DataAttribute(one + MASK_ENDING, "bool") for one in masked),
    )
    rows = frame.rows()

    def read(share: float) -> Iterator[RawBatch]:
        again = _Frame(reopen())

        def batch(start: int, stop: int) -> RawBatch:
            blocks = {key: again.block(key, start, stop) for key in {one.dataset for one in columns.values()}}
            found: RawBatch = {}
            for name, column in columns.items():
                values, present = again.values(column, blocks[column.dataset])
                if name in masked:
                    found[name + MASK_ENDING] = present
                elif not present.all() and values.dtype.kind != "f":
                    raise nulls_refused(table.origin, [name], f", first at row {start + present.argmin():,}")
                found[name] = values
            return found

        for piece in even_reads(batch, rows, _TEXT_BYTES * len(columns), share):
            yield {
                name: values.tolist() if values.dtype.hasobject else values for name, values in piece.items()
            }

    size = row_bytes(schema)
    meanings = {name: {"time": one.type} for name, one in columns.items() if _TIME.fullmatch(one.type)}
    meanings |= {name: {"period": one.period} for name, one in columns.items() if one.period}
    table.arrays.append(Array(prefix, schema, rows, size and size * rows, read, meanings))


def _attribute(name: str, column: _Column) -> DataAttribute:
    return DataAttribute(name, "int64" if _TIME.fullmatch(column.type) else column.type)


class _Frame:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._encoding = text_attribute(group, "encoding") or "N."
        self._encoding = "utf-8" if self._encoding == "N." else self._encoding
        self._is_table = (text_attribute(group, "pandas_type") or "").endswith("_table")
        self._is_series = text_attribute(group, "pandas_type") == "series"
        self._objects: dict[str, np.ndarray] = {}
        self._seen: set[str] = set()

    def rows(self) -> int:
        if self._is_table:
            return len(self._dataset("table"))
        return self._length(self._index("index" if self._is_series else "axis1")[0].dataset)

    def columns(self) -> list[_Column]:
        columns = self._table_columns() if self._is_table else self._fixed_columns()
        others = [
            key for key in self._group if key not in self._seen and not key.startswith(("_i_", "axis0"))
        ]
        if others:
            raise Unreadable(
                f"holds {others[:5]}, which objds doesn't know of pandas (--raw takes its datasets)"
            )
        return columns

    def block(self, key: str, start: int, stop: int) -> np.ndarray:
        dataset = self._dataset(key)
        block: np.ndarray = (self._pickled(key) if "PSEUDOATOM" in dataset.attrs else dataset)[start:stop]
        return block

    def values(self, column: _Column, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A column's values, with zeros, empty text or NaN for the missing ones, and which are present."""
        values = block[column.field] if column.field else block
        values = values[:, column.position] if values.ndim > 1 else values
        if column.categories is not None:
            known, present = column.categories
            return known[values], present[values]
        if values.dtype.kind == "S":
            values = np.array([text.decode(self._encoding) for text in values.tolist()], object)
        if kind_of(column.type).is_text:
            present = np.array(
                [isinstance(text, str) and text != column.missing_text for text in values], bool
            )
            return np.where(present, values, ""), present
        if _TIME.fullmatch(column.type):
            return np.where(values == _NOT_A_TIME, 0, values), values != _NOT_A_TIME
        return values.astype(column.type), values == values

    def _table_columns(self) -> list[_Column]:
        table, columns = self._dataset("table"), []
        self._seen.add("meta")
        for field in table.dtype.names:
            column = _Column(field, "table", _table_type(table, field), field)
            column = replace(
                column, missing_text=self._missing_text(table, f"{field}_nan_rep", field != "index")
            )
            if text_attribute(table, f"{field}_meta") == "category":
                inner = _Frame(_member(_member(_member(self._group, "meta"), field), "meta"))
                column = inner._as_categories(column, inner._table_columns()[-1])
            if field != "index":
                names = _names(_unpickled(table, f"{field}_kind"))
                columns += [replace(column, name=name, position=at) for at, name in enumerate(names)]
            elif "multi" not in (text_attribute(self._group, "table_type") or ""):
                given = _unpickled(self._group, "info").get("index", {})
                columns.append(_as_index(column, given.get("index_name"), given.get("freq")))
        order = _names(_unpickled(self._group, "non_index_axes")[0][1])
        places = {name: place for place, name in enumerate(order)}
        return sorted(columns, key=lambda column: places.get(column.name, -1))

    def _fixed_columns(self) -> list[_Column]:
        if self._is_series:
            return [*self._index("index"), self._fixed(self._name(self._group) or "values", "values")]
        columns = []
        for number in range(int(self._group.attrs["nblocks"])):
            names = self.labels(f"block{number}_items")
            columns += [self._fixed(name, f"block{number}_values", at) for at, name in enumerate(names)]
        places = {name: place for place, name in enumerate(self.labels("axis0"))}
        return [*self._index("axis1"), *sorted(columns, key=lambda column: places.get(column.name, -1))]

    def labels(self, key: str) -> list[str]:
        levels = [self._whole(replace(level, missing_text=None)) for level in self._index(key)]
        return _names(list(zip(*(values.tolist() for values in levels), strict=True)))

    def _whole(self, column: _Column) -> np.ndarray:
        block = self.block(column.dataset, 0, self._length(column.dataset))
        return block if column.type == "object" else self.values(column, block)[0]

    def _index(self, key: str) -> list[_Column]:
        if text_attribute(self._group, f"{key}_variety") != "multi":
            dataset, column = self._dataset(key), self._fixed("", key)
            frequency = (
                _unpickled(dataset, "freq") if "freq" in dataset.attrs and column.type == "int64" else None
            )
            return [_as_index(column, self._name(dataset), frequency)]
        columns = []
        for level in range(int(self._group.attrs[f"{key}_nlevels"])):
            values = self._fixed("", f"{key}_level{level}")
            name = self._name(self._dataset(values.dataset)) or f"level_{level}"
            columns.append(self._as_categories(self._fixed(name, f"{key}_label{level}"), values))
        return columns

    def _as_categories(self, codes: _Column, categories: _Column) -> _Column:
        """The code -1, for a missing value, finds the entry that is added at the end."""
        stored = self.block(categories.dataset, 0, self._length(categories.dataset))
        values, present = self.values(replace(categories, missing_text=None), stored)
        nothing = "" if values.dtype.hasobject else np.nan if values.dtype.kind == "f" else 0
        lookup = np.append(values, np.array([nothing], values.dtype)), np.append(present, False)
        return replace(codes, type=categories.type, categories=lookup)

    def _fixed(self, name: str, key: str, position: int = 0) -> _Column:
        dataset = self._dataset(key)
        told = text_attribute(dataset, "value_type") or text_attribute(dataset, "kind") or ""
        if "PSEUDOATOM" in dataset.attrs:
            values = self._pickled(key)
            if values.ndim > 1 and values.size:  # pandas doesn't transpose an empty block.
                values = values[:, position]
            is_text = all(map(_is_text_or_missing, values.flat))
            return _Column(name, key, "str" if is_text else "object", position=position)
        if "shape" in dataset.attrs:  # An empty array, of which pandas stores a stand-in.
            return _Column(name, key, _type_name(told, np.dtype(told if told in NUMBER_TYPES else "S1")))
        if dataset.ndim > 1 and not attribute(dataset, "transposed"):
            raise Unreadable("was written by a very old pandas: read it with pandas, and save it again")
        is_bool = dataset.id.get_type().get_class() == h5py.h5t.BITFIELD
        kind = "bool" if is_bool else _type_name(told, dataset.dtype)
        return _Column(name, key, kind, None, position, self._missing_text(dataset, "nan_rep", False))

    def _missing_text(self, node: Any, key: str, by_default: bool) -> str | None:
        if key in node.attrs or not by_default:
            return text_attribute(node, key)
        shared = text_attribute(self._group, "nan_rep")
        return "nan" if shared in (None, "N.") else shared

    def _name(self, node: Any) -> str | None:
        """PyTables stores text and numbers as they are, and pickles the rest, such as None."""
        name = attribute(node, "name")
        name = text_attribute(node, "name") if isinstance(name, bytes) else name
        return None if name is None or name == "N." or isinstance(name, h5py.Empty) else str(name)

    def _length(self, key: str) -> int:
        dataset = self._dataset(key)
        return (
            0
            if "shape" in dataset.attrs
            else len(self._pickled(key) if "PSEUDOATOM" in dataset.attrs else dataset)
        )

    def _dataset(self, key: str) -> Any:
        dataset = _member(self._group, key)
        if key not in self._seen:
            require_readable(dataset)
            self._seen.add(key)
        return dataset

    def _pickled(self, key: str) -> np.ndarray:
        """pandas stores a block of text as one pickled array, whose state ends with a list of its items."""
        if key not in self._objects:
            try:
                _, shape, _, _, items = plain_values(self._dataset(key)[0].tobytes()).state
                self._objects[key] = np.fromiter(items, object, len(items)).reshape(shape)
            except (ValueError, TypeError, AttributeError):
                raise Unreadable(f"holds pickled objects in {key!r}, which are never loaded") from None
        return self._objects[key]


def _as_index(column: _Column, name: Any, frequency: Any) -> _Column:
    is_integer = column.type.startswith("int")
    period = frequency.name.rpartition(".")[2] if is_integer and isinstance(frequency, Call) else None
    only_counts = is_integer and name is None and period is None
    return replace(column, name=_names([name or "index"])[0], only_counts=only_counts, period=period)


def _member(group: Any, key: str) -> Any:
    if group.get(key, getlink=True) is None:
        raise Unreadable(f"lacks {key!r}, which pandas writes")
    return follow(group, key)


def _is_text_or_missing(value: Any) -> bool:
    if isinstance(value, Call):
        return value.name.endswith(".NA")
    return value is None or isinstance(value, str) or (isinstance(value, float) and value != value)


def _table_type(table: Any, field: str) -> str:
    told = text_attribute(table, f"{field}_dtype") or text_attribute(table, f"{field}_kind") or ""
    return _type_name(told, table.dtype[field].base)


def _type_name(told: str, stored: np.dtype[Any]) -> str:
    if time := _TIME.fullmatch(told):
        return f"{time[1]}[{time[2] or 'ns'}]"
    return "bool" if told == "bool" else "str" if stored.kind == "S" else stored.name


def _unpickled(node: Any, key: str) -> Any:
    try:
        return plain_values(bytes(node.attrs[key]))
    except (KeyError, ValueError, TypeError) as error:
        raise Unreadable(
            f"is described by a pickle, {key!r}, that can't be read without running it: {error}"
        ) from None


def _names(labels: Any) -> list[str]:
    """The levels of a label become groups."""

    def text(part: Any) -> str:
        if isinstance(part, Call) and part.name.endswith("multiarray.scalar"):  # a NumPy number
            kind, packed = part.arguments
            raw = packed.arguments[0].encode("latin1") if isinstance(packed, Call) else packed
            if re.fullmatch("[iuf][1248]", kind.arguments[0]):
                return str(np.frombuffer(raw, kind.state[1] + kind.arguments[0])[0])
        if not isinstance(part, str | int | float):
            raise Unreadable("has columns whose names are pickled objects: rename them to text")
        return str(part)

    return ["/".join(filter(None, map(text, one if isinstance(one, tuple) else (one,)))) for one in labels]
