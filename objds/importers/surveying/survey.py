"""What a look at the sources found. Every format describes itself in these terms, and reads rows lazily."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from objds.errors import DataError, ObjdsError, SchemaError, StoreError
from objds.format.breaks import Breaks
from objds.format.digest import digest_of
from objds.importers.files.places import Place, SourceFile
from objds.importers.options import ImportOptions, flags
from objds.importers.surveying.batches import BATCH_BYTES, RawBatch, side_by_side
from objds.importers.surveying.huggingface import Features
from objds.importers.surveying.record import ImportRecord
from objds.importers.surveying.stored import StoredDataset
from objds.names import listing
from objds.schema import DataAttribute, Schema
from objds.store import Bytes
from objds.views.classes import CLASSES_FILE, LABEL
from objds.views.constants import constants_file

_GUESSED_ROW_BYTES = 16


class Unreadable(Exception):
    """One dataset, field or column can't be imported. The text completes "'name' ..."."""


class Misfit(Exception):
    """A row doesn't fit the types that the first rows had. A thorough survey finds types that fit all."""


@dataclass
class Array:
    """One dataset of a file. It has several attributes if it is a table."""

    name: str
    schema: Schema
    rows: int | None
    """None for a scalar."""
    size: int | None
    """Bytes of its values, if they can be known without reading them."""
    read: Callable[[float], Iterator[RawBatch]]
    """Takes the share of the memory budget that it may use."""
    meanings: dict[str, Any] = field(default_factory=dict)
    """By attribute, what its numbers stand for: units, an enum's names, a block's columns."""
    leaves: Mapping[str, tuple[tuple[str, ...], Callable[[Any], Any]]] = field(default_factory=dict)
    """By attribute, its field in a stored item, and what makes its values of that."""
    axes: tuple[int, ...] = ()
    """The stored axes in the order of the rows', where that is another."""
    logs: int = 0
    """How many logs lie along the first stored axis, if the rows lie along the second."""
    complex_pairs: bool = False
    addresses: Mapping[str, Any] = field(default_factory=dict)
    """For a link: by attribute its `Address`, or the reason why it is copied."""
    read_between: Callable[[int, int, float], Iterator[RawBatch]] | None = None
    """As `read`, for only a range of rows."""
    place: Place | None = None
    """The file that those lie in, where that is not its part's."""


class Log(NamedTuple):
    name: str
    start: int
    stop: int


@dataclass
class Part:
    """Consecutive rows with one schema: a file, a group or a shard."""

    origin: str
    schema: Schema
    rows: int | None
    """None where only reading them would tell."""
    size: int | None
    read: Callable[[], Iterator[RawBatch]]
    meanings: dict[str, Any] = field(default_factory=dict)
    logs: Sequence[Log] = ()
    """In order, and relative to this part, like the anchors."""
    anchors: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)
    """By attribute, the names of its numbers in this part."""
    files: Sequence[Any] = ()
    """Each row's `SourceFile`, where a row is a file."""
    locate: Callable[[int], str] = field(default=lambda row: f"row {row:,}")
    """Where a user finds a row, for messages."""
    arrays: Sequence[Array] = ()
    place: Place | None = None
    """The file or store that holds its arrays."""
    breaks: Breaks = field(default_factory=lambda: Breaks.at(()))
    """Among its own rows."""
    continues: bool = False
    """Whether its first row is known to follow the row before."""


class Declared(NamedTuple):
    """What a manifest says of one file."""

    features: Features
    schema: Any = None
    """An Arrow schema, to which the file's columns are cast."""
    partition: Mapping[str, Any] | None = None
    """Arrow scalars, for the columns that the file doesn't hold."""


@dataclass
class Survey:
    options: ImportOptions
    cleanup: ExitStack
    """Closes what the readers keep open."""
    stored: StoredDataset
    thorough: bool = False
    """Infer types from all rows, where a format declares none."""
    sampled: bool = False
    """Whether attributes were inferred from only some rows."""
    sources: Sequence[Any] = ()
    """As the user gave them: places, or tables in memory."""
    declared: dict[str, Declared] = field(default_factory=dict)
    """By a file's path."""
    declared_types: dict[str, str] = field(default_factory=dict)
    """By attribute, the type that a manifest gives it."""
    tables: dict[Place, list[Place]] = field(default_factory=dict)
    """By the folder of a manifest, all files that it lists."""
    subsets: list[str] = field(default_factory=list)
    """The subsets that cards declare."""
    beside: Sequence[SourceFile] = ()
    """The files that a table of metadata may name."""
    parts: list[Part] = field(default_factory=list)
    files: dict[str, Callable[[], Iterable[Bytes]]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """By source, whatever it holds besides rows."""
    notes: dict[str, None] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """Stray files."""
    left_out: list[str] = field(default_factory=list)
    """Bad images, each with its cause."""
    extended: set[str] = field(default_factory=set)
    """Files that go on from the stored ones, and so may replace them."""
    class_order: dict[str, list[str]] = field(default_factory=dict)
    """By attribute, classes in the order that all splits share."""
    taken: ImportRecord = field(default_factory=ImportRecord)
    states: dict[Place, tuple[int, int]] = field(default_factory=dict)
    """Each file's size and time of change, from before it was read."""
    constant_bytes: int = 0
    is_link: bool = False
    """Surveyors then give each array its `addresses`."""
    scan: Callable[[Callable[[Place, bool], bytes], Sequence[Place]], list[Callable[[], bytes]]] | None = None
    """For a link, `linking.scans.Scans`: it runs a function of a file and --quick on the workers."""
    _tallies: dict[tuple[str, str], tuple[int, list[str]]] = field(default_factory=dict)

    def expected_type(self, name: str) -> str | None:
        """What the user, the stored rows or a manifest says, for formats that leave a type open."""
        stored = self.stored.types.get(name)
        if name == LABEL and CLASSES_FILE in self.stored.files:
            stored = None  # It may come as the classes' names.
        return (
            self.options.declared.get(name)
            or self.options.types.get(name)
            or (stored.type if stored else self.declared_types.get(name))
        )

    def tally(self, text: str, example: str, noun: str = "images") -> None:
        """One note for many cases: "12 NOUN TEXT", with the first few."""
        count, examples = self._tallies.get((noun, text), (0, []))
        self._tallies[noun, text] = count + 1, [*examples, example][:3]

    def all_notes(self) -> tuple[str, ...]:
        tallied = (
            f"{count:,} of the {noun} {text}: {listing(examples)}{', ...' * (count > len(examples))}."
            for (noun, text), (count, examples) in self._tallies.items()
        )
        return (*self.notes, *tallied)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def require_files_unchanged(self) -> None:
        for name in self.extended:
            self.stored.require_unchanged(name, digest_of(self.files[name]()))

    def add_file(self, name: str, origin: str, contents: Callable[[], Iterable[Bytes]]) -> None:
        """Sources may share a file, such as a vocabulary, but one must not replace another's."""
        known = self.files.setdefault(name, contents)
        if known is not contents and digest_of(known()) != digest_of(contents()):
            raise DataError(
                f"The file {name!r} of {origin} differs from that of an earlier source. {other_file_advice(name)}"
            )


def other_file_advice(name: str) -> str:
    """Without their own names, labels would stand for other classes."""
    if fnmatchcase(name, constants_file("*")):
        return "Logs and their constants are named after their file. Rename it, or use another dataset."
    skip = "." if name == CLASSES_FILE else f", or leave the file out with {flags('--skip', [name])}"
    return f"Import to another dataset{skip}"


class OneOpenFile:
    """Keeps one file open at a time, however many an import has, or `limit` where a part reads several."""

    def __init__(self, open_file: Callable[[Place], Any], survey: Survey) -> None:
        self._open_file, self.limit = open_file, 1
        self._open: dict[Place, Any] = {}
        survey.cleanup.callback(self._keep, 0)

    def __call__(self, path: Place) -> Any:
        if path not in self._open:
            self._keep(self.limit - 1)
        self._open[path] = self._open.pop(path) if path in self._open else self._open_file(path)
        return self._open[path]

    def _keep(self, count: int) -> None:
        while len(self._open) > count:
            self._open.pop(next(iter(self._open))).close()


class PartBuilder:
    """Gathers the arrays of one file or group, and all that is wrong with them."""

    def __init__(self, origin: str, options: ImportOptions, place: Place | None = None) -> None:
        self.origin, self.place = origin, place
        self.options = options
        self.arrays: list[Array] = []
        self.problems: dict[str, str] = {}
        self.meanings: dict[str, Any] = {}
        """Of what is no attribute, but says what the rows stand for."""

    @contextmanager
    def trying(self, name: str, always: bool = False) -> Iterator[None]:
        """Unless `always`, a problem counts only if the user wants `name`."""
        try:
            yield
        except (Unreadable, SchemaError) as problem:
            if always or self.options.wants(name):
                is_ours = isinstance(problem, Unreadable)
                self.problems[name] = str(problem) if is_ours else f"can't be an attribute ({problem})"

    def require_readable(self) -> None:
        if self.problems:
            lines = " ".join(f"{name!r} {why}." for name, why in list(self.problems.items())[:20])
            raise DataError(
                f"{self.origin} holds data that can't be imported as it is. {lines} "
                f"To leave it out, pass {flags('--skip', self.problems)}"
            )

    def nothing_to_import(self) -> DataError:
        self.options.select.require_used(self.options.seen)
        return DataError(f"{self.origin} holds nothing to import. Check --group, --select and --skip.")

    def part(self) -> Part:
        self.require_readable()
        arrays = [array for array in self.arrays if array.schema]
        if not arrays:
            raise self.nothing_to_import()
        rows = self._shared_rows(arrays)
        sizes = [array.size for array in arrays if array.size is not None]
        weights = [BATCH_BYTES if array.size is None else array.size + 1 for array in arrays]
        total = sum(weights)
        shares = [(weight / total + 1 / len(arrays)) / 2 for weight in weights]
        return Part(
            self.origin,
            tuple(attribute for array in arrays for attribute in array.schema),
            rows,
            sum(sizes) if len(sizes) == len(arrays) else None,
            lambda: side_by_side([array.read(share) for array, share in zip(arrays, shares, strict=True)]),
            self.meanings | {name: meaning for array in arrays for name, meaning in array.meanings.items()},
            arrays=arrays,
            place=self.place,
        )

    def _shared_rows(self, arrays: list[Array]) -> int:
        # The rows are those of the most data: by their number alone, coordinates would beat the fields.
        sizes = Counter[int]()
        for array in arrays:
            if array.rows is not None:
                sizes[array.rows] += _GUESSED_ROW_BYTES * array.rows if array.size is None else array.size
        if not sizes:
            raise DataError(f"{self.origin} holds only scalars, no rows: {listing(a.name for a in arrays)}.")
        rows = max(sizes, key=sizes.__getitem__)
        if odd := [array.name for array in arrays if array.rows != rows]:
            lines = "; ".join(
                ("a scalar: " if count is None else "1 row: " if count == 1 else f"{count:,} rows: ")
                + listing(array.name for array in arrays if array.rows == count)
                for count in list(dict.fromkeys([rows, *(array.rows for array in arrays)]))[:20]
            )
            raise DataError(
                f"The datasets in {self.origin} don't share a row count ({lines}). "
                "Name the ones you want with --select (for HDF5 there are also --group, --logs, and --log-per "
                "axis for fields shaped (trajectory, time, ...)), or leave the "
                f"others out with {flags('--skip', _covering(odd, [one.name for one in arrays]), 200)}"
            )
        return rows


def _covering(names: list[str], among: list[str]) -> list[str]:
    """The names for a message. Where there are many, a group stands for its names if it holds no others."""
    if len(names) <= 20:
        return names
    kept = {name.partition("/")[0] for name in set(among) - set(names)}
    return list(dict.fromkeys(name if (top := name.partition("/")[0]) in kept else top for name in names))


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Name the file in whatever a format's library raises: each has its own errors for damaged input."""
    try:
        yield
    except (ObjdsError, Unreadable, Misfit, MemoryError):
        raise
    except Exception as error:
        if isinstance(error.__context__, StoreError):  # zipfile calls any failed read a bad file
            raise error.__context__ from None
        cause = repr(error) if isinstance(error, KeyError) or not str(error) else str(error).rstrip(".")
        raise DataError(
            f"Can't read {origin}: {cause}. Check that the file is whole, and that no program is writing it."
        ) from error


def row_bytes(schema: Iterable[DataAttribute]) -> int | None:
    total = 0
    for attribute in schema:
        if attribute.varies:
            return None
        total += attribute.dtype.itemsize * int(np.prod([size or 1 for size in attribute.shape]))
    return total
