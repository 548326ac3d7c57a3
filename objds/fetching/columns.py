"""Gathers the columns of some rows, from whatever can give a shard's bytes."""

import copy
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from objds.fetching.shards import ShardSet
from objds.format.arrays import OFFSET, Column, Ragged, arrays_of
from objds.format.columns import end_to_end, joined, spliced, taken
from objds.format.digest import damaged
from objds.sampling.units import RowRuns
from objds.schema import DataAttribute

Buffers = Sequence[np.ndarray | None] | None
_NO_DATA = np.empty(0, np.uint8)


class Entries(NamedTuple):
    """A request for `length` entries of an array for each row, starting at that row, or with `after=1` at the next."""

    array: int
    width: int
    after: int = 0
    length: int = 1


class Spans(NamedTuple):
    """A request for one byte range of an array for each row."""

    array: int
    starts: np.ndarray
    stops: np.ndarray


class ShardBytes(Protocol):
    """Reads shards' arrays. Each result is flat, writable and not shared."""

    def entries(
        self, wanted: Sequence[Entries], shards: np.ndarray, rows: np.ndarray, out: Buffers
    ) -> list[np.ndarray]:
        """Read the entries for these rows. The buffers in `out` may be used for the results, or ignored."""

    def spans(self, wanted: Sequence[Spans], shards: np.ndarray) -> list[np.ndarray]: ...

    def array_sizes(self, array: int, shards: np.ndarray) -> np.ndarray: ...


class Scope(Protocol):
    def stored_runs(
        self, attributes: Sequence[DataAttribute], shards: np.ndarray
    ) -> Iterator[tuple[tuple[int, ...], RowRuns]]:
        """Its rows in these shards, as `ShardSet.located` gives them."""


class Plan:
    """What to fetch for some attributes, worked out once."""

    scope: Scope | None = None
    """Set where only a few of a shard's rows will ever be read, so that the others aren't downloaded."""

    def __init__(
        self, shards: ShardSet, attributes: Sequence[DataAttribute], values: bool = True, length: int = 0
    ) -> None:
        """Without `values`, a variable-length column has its sizes and shapes, and no data.

        With a `length`, each row starts a window of that many rows, which must be of fixed size and in one shard.
        """
        self.shards, self.attributes, self.has_values, self.length = shards, tuple(attributes), values, length
        self.varies = any(attribute.varies for attribute in attributes)
        self.plain = not self.varies and all(one.dtype.kind in "biufc" for one in attributes)
        """Whether every column is an array of one of NumPy's own number types."""
        self._numbers = {array: number for number, array in enumerate(shards.arrays)}
        self.entries: list[Entries] = []
        self._values_arrays = []
        for attribute in attributes:
            for array in arrays_of(attribute):
                if array.role == "values":
                    self._values_arrays.append(self._numbers[array])
                    continue
                self.entries.append(Entries(self._numbers[array], array.entry_bytes, 0, length or 1))
                if array.role == "offsets":
                    self.entries.append(Entries(self._numbers[array], array.entry_bytes, after=1))
        fixed = {one.array for one in self.entries}
        self.arrays = tuple(sorted(fixed.union(self._values_arrays) if values else fixed))
        """The numbers of the arrays that this plan reads."""
        self.row_bytes = sum(entries.width for entries in self.entries)
        """The bytes of a row, without its variable-length values."""
        self.forms = [(one.dtype, tuple(filter(None, (length, *one.shape)))) for one in attributes]

    def within(self, scope: Scope | None) -> Self:
        other = copy.copy(self)
        other.scope = scope
        return other

    def narrowed(self, shards: ShardSet, attributes: Sequence[DataAttribute]) -> Self:
        """The same plan for a subset of its attributes."""
        other = copy.copy(self)
        Plan.__init__(other, shards, attributes, self.has_values, self.length)
        return other

    def overwritten(
        self, column: Column, attribute: DataAttribute, places: np.ndarray, rows: Column
    ) -> Column:
        """The column with `rows` written at `places`, which count rows through all windows end to end."""
        if isinstance(column, Ragged):
            assert isinstance(rows, Ragged)
            return spliced(column, places, rows)
        column.reshape(-1, *filter(None, attribute.shape))[places] = rows
        return column

    @property
    def template(self) -> "Plan":
        """The reusable plan from which this one was made for a single read."""
        return self

    def for_read(self, other: Self) -> Self:
        """A copy of this plan with `other`'s per-row arguments, for a single read."""
        return self

    def of_rows(self, places: np.ndarray) -> "Plan":
        """The plan for the rows at `places` of this plan's read."""
        return self

    def gather(
        self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray, out: Buffers = None
    ) -> list[Column]:
        if self.varies:
            return self._gather_varying(source, shards, rows)
        return self.shaped(source.entries(self.entries, shards, rows, out), len(rows))

    def shaped(self, flat: Sequence[np.ndarray], rows: int) -> list[Column]:
        """Fixed-size columns, as typed and shaped views of their bytes."""
        return [
            np.ndarray((rows, *shape), dtype, one)
            for one, (dtype, shape) in zip(flat, self.forms, strict=True)
        ]

    def _gather_varying(self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray) -> list[Column]:
        columns, spans = self._located(source, shards, rows)
        if not self.has_values:
            return columns
        data = iter(source.spans(spans, shards))
        return [
            Ragged(next(data), *column[1:]) if isinstance(column, Ragged) else column for column in columns
        ]

    def _located(
        self, source: ShardBytes, shards: np.ndarray, rows: np.ndarray
    ) -> tuple[list[Column], list[Spans]]:
        """The columns without their variable-length values, and where those lie."""
        fetched = iter(source.entries(self.entries, shards, rows, None))
        values_arrays = iter(self._values_arrays)
        columns: list[Column] = []
        spans = []
        for attribute, (dtype, shape) in zip(self.attributes, self.forms, strict=True):
            if not attribute.varies:
                columns.append(np.ndarray((len(rows), *shape), dtype, next(fetched)))
                continue
            starts, stops = next(fetched).view(OFFSET), next(fetched).view(OFFSET)
            sizes = attribute.datatype.shape_width
            shapes = next(fetched).view(OFFSET).reshape(-1, sizes) if sizes else None
            array = next(values_arrays)
            counts, width = stops - starts, dtype.itemsize
            sound = _sound(
                attribute, starts, stops, counts, shapes, source.array_sizes(array, shards) // width
            )
            if np.count_nonzero(sound) < len(sound):
                bad = int(sound.argmin())
                cause = f"row {rows[bad]} of attribute {attribute.name!r} has an impossible place or shape"
                raise damaged(self.shards.where(int(shards[bad])), cause)
            spans.append(Spans(array, starts * width, stops * width))
            columns.append(end_to_end(_NO_DATA, counts * width, shapes))
        return columns, spans


def merge(parts: Sequence[tuple[np.ndarray, list[Column]]]) -> list[Column]:
    """Joins the columns of several reads, each given with the positions of its rows in the whole."""
    places = [positions for positions, _ in parts]
    return [_merged(places, pieces) for pieces in zip(*(columns for _, columns in parts), strict=True)]


def _merged(places: list[np.ndarray], pieces: Sequence[Any]) -> Column:
    if isinstance(pieces[0], Ragged):
        return taken(joined(pieces), np.argsort(np.concatenate(places)))
    dtype = reduce(np.promote_types, {piece.dtype for piece in pieces})
    whole = np.empty((sum(map(len, places)), *pieces[0].shape[1:]), dtype)
    for some, piece in zip(places, pieces, strict=True):
        if piece.size and piece.ndim > 1 and piece.dtype == dtype and piece.flags.c_contiguous:
            _opaque_rows(whole)[some] = _opaque_rows(piece)
        else:
            whole[some] = piece
    return whole


def _opaque_rows(values: np.ndarray) -> np.ndarray:
    """Each row as one element, which NumPy copies up to ten times quicker."""
    return values.reshape(len(values), -1).view(f"V{values[0].nbytes}")[:, 0]


def sound_rows(column: Ragged, attribute: DataAttribute) -> bool:
    """Whether the offsets and shapes of a whole stored column are possible."""
    width = attribute.dtype.itemsize
    starts, stops, size = column.starts // width, column.stops // width, np.array(len(column.data) // width)
    return bool(_sound(attribute, starts, stops, stops - starts, column.shapes, size).all())


def _sound(
    attribute: DataAttribute,
    starts: np.ndarray,
    stops: np.ndarray,
    counts: np.ndarray,
    shapes: np.ndarray | None,
    available: np.ndarray,
) -> np.ndarray:
    """Which rows have valid offsets and shapes. These come from the store, and are about to be used as addresses."""
    sound: np.ndarray = ((starts | stops | counts) >= 0) & (stops <= available)
    if attribute.datatype.is_blob:
        return sound
    if shapes is not None and len(attribute.shape) == 1:
        sound &= shapes[:, 0] == counts
    elif shapes is not None:
        count = np.ones(len(starts))  # Floats can't wrap around to the right product.
        for declared, sizes in zip(attribute.shape, shapes.T, strict=True):
            sound &= sizes >= 0 if declared is None else sizes == declared
            count *= sizes
        sound &= count == counts
    return sound
