"""What a look at the sources found. Every format describes itself in these terms, and reads rows lazily."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from objds.errors import DataError, ObjdsError, SchemaError
from objds.format.digest import digest_of
from objds.importers.batches import BATCH_BYTES, Batch, side_by_side
from objds.importers.options import Options, flags, listing
from objds.schema import DataAttribute, Schema
from objds.store import Bytes

METADATA_FILE = "import.json"


class Unreadable(Exception):
    """One dataset, field or column can't be imported. The text completes "'name' ..."."""


@dataclass
class Array:
    """One dataset of a file. It has several attributes if it is a table."""

    name: str
    schema: Schema
    rows: int | None
    """None for a scalar."""
    size: int | None
    """Bytes of its values, if they can be known without reading them."""
    read: Callable[[float], Iterator[Batch]]
    """Takes the share of the memory budget that it may use."""
    meanings: dict[str, Any] = field(default_factory=dict)
    """By attribute, what its numbers stand for: a unit of time, or an enum's names."""


class Log(NamedTuple):
    name: str
    start: int
    stop: int


@dataclass
class Part:
    """Consecutive rows with one schema: a file, a group or a shard."""

    origin: str
    schema: Schema
    rows: int
    size: int | None
    read: Callable[[], Iterator[Batch]]
    meanings: dict[str, Any] = field(default_factory=dict)
    logs: Sequence[Log] = ()
    """In order, and relative to this part, like the anchors."""
    anchors: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)


@dataclass
class Survey:
    options: Options
    cleanup: ExitStack
    """Closes what the readers keep open."""
    stored_json: Callable[[str, type], Any]
    """A JSON file of the dataset that is being appended to, or else an empty value of its type."""
    parts: list[Part] = field(default_factory=list)
    files: dict[str, Callable[[], Iterable[Bytes]]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """By source, whatever it holds besides rows."""
    notes: dict[str, None] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """Stray files."""

    def note(self, text: str) -> None:
        self.notes[text] = None

    def add_file(self, name: str, origin: str, contents: Callable[[], Iterable[Bytes]]) -> None:
        """Sources may share a file, such as a vocabulary, but one must not replace another's."""
        known = self.files.setdefault(name, contents)
        if known is not contents and digest_of(known()) != digest_of(contents()):
            raise DataError(
                f"The file {name!r} of {origin} differs from that of an earlier source. Import them apart, "
                f"or leave it out with {flags('--skip', [name])}"
            )


class OneOpenFile:
    """Keeps one file open at a time, however many an import has."""

    def __init__(self, open_file: Callable[[Path], Any], survey: Survey) -> None:
        self._open_file = open_file
        self._open: dict[Path, Any] = {}
        survey.cleanup.callback(self._close)

    def __call__(self, path: Path) -> Any:
        if path not in self._open:
            self._close()
            self._open[path] = self._open_file(path)
        return self._open[path]

    def _close(self) -> None:
        if self._open:
            self._open.popitem()[1].close()


class Table:
    """Gathers the arrays of one file or group, and all that is wrong with them."""

    def __init__(self, origin: str, options: Options) -> None:
        self.origin = origin
        self.options = options
        self.arrays: list[Array] = []
        self.problems: dict[str, str] = {}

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

    def part(self) -> Part:
        self.require_readable()
        arrays = [array for array in self.arrays if array.schema]
        if not arrays:
            self.options.select.require_used(self.options.seen)
            raise DataError(f"{self.origin} holds nothing to import. Check --group, --select and --skip.")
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
            {name: meaning for array in arrays for name, meaning in array.meanings.items()},
        )

    def _shared_rows(self, arrays: list[Array]) -> int:
        counts = Counter(array.rows for array in arrays if array.rows is not None)
        if not counts:
            raise DataError(f"{self.origin} holds only scalars, no rows: {listing(a.name for a in arrays)}.")
        rows = max(counts, key=lambda count: counts[count] * count)
        if odd := [array.name for array in arrays if array.rows != rows]:
            lines = "; ".join(
                ("a scalar: " if count is None else "1 row: " if count == 1 else f"{count:,} rows: ")
                + listing(array.name for array in arrays if array.rows == count)
                for count in list(dict.fromkeys([rows, *(array.rows for array in arrays)]))[:20]
            )
            raise DataError(
                f"The datasets in {self.origin} don't share a row count ({lines}). "
                "Name the ones you want with --select (for HDF5 there are also --group and --logs), or leave the "
                f"others out with {flags('--skip', odd)}"
            )
        return rows


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Name the file in whatever a format's library raises: each has its own errors for damaged input."""
    try:
        yield
    except (ObjdsError, Unreadable, MemoryError):
        raise
    except Exception as error:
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
