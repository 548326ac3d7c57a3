"""Cuts the parts' rows into shards along chunk borders, and says what each array of a shard is made of."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from objds.errors import DataError
from objds.format.arrays import OFFSET, Column, Ragged, as_bytes, stored_arrays
from objds.format.links.segments import PinnedFile, Segment
from objds.importers.copying.rows import converted_batch, read_part
from objds.importers.linking.ragged import RaggedAddress, RaggedValues
from objds.importers.options import flags
from objds.importers.surveying.addresses import Address
from objds.importers.surveying.batches import BatchCursor, RawBatch, side_by_side
from objds.importers.surveying.survey import Array, Part, Survey, reading
from objds.schema import DataAttribute, Schema

MAX_BAND_BYTES = 2**30
_LARGE_BAND = 8


class PlannedShard(NamedTuple):
    """A shard that has yet to be checked and stored."""

    rows: int
    size: int
    arrays: list[list[Segment | bytes]]
    """For each stored array its linked and its copied stretches."""


class _Band(NamedTuple):
    rows: int
    """How many share their chunks."""
    period: int
    """After how many rows that count starts anew."""
    skipped: int = 0
    """How many rows of the first chunks come before the part's."""

    def border_near(self, start: int, wanted: int) -> int:
        """A row after `start` at which chunks begin."""
        step, period, start = self.rows, self.period, start + self.skipped
        base, inside = divmod(wanted + self.skipped, period)
        near = base * period + min(round(inside / step) * step, period)
        base, inside = divmod(start, period)
        return max(near, base * period + min((inside // step + 1) * step, period)) - self.skipped


class _Linked(NamedTuple):
    address: Address
    logs: int
    """How many logs lie along the dataset's first axis; 0 if its rows do."""
    shape: tuple[int, ...]
    row_bytes: int

    def segments(self, start: int, stop: int) -> Iterator[Segment]:
        length = self.address.whole.rows
        while start < stop:
            log, row = divmod(start, length)
            rows = min(stop - start, length - row)
            yield (
                self.address.part((row, log), (rows, 1)) if self.logs else self.address.part((row,), (rows,))
            )
            start += rows

    def described(self) -> str:
        whole = self.address.whole
        return repr((whole.name, whole.encoding, whole.origin, whole.extent, self.logs))

    def band(self, target: int) -> _Band:
        whole = self.address.whole
        encoding, length, axis = whole.encoding, whole.rows, whole.encoding.axes[0]
        if encoding.contiguous and (self.logs or not axis):
            return _Band(1, length)
        across = min(encoding.chunk[encoding.axes[1]], self.logs) * length if self.logs else 0
        if across > length and across * self.row_bytes <= _LARGE_BAND * target:
            return _Band(across, self.logs * length)
        skipped = (
            whole.origin[axis] % encoding.chunk[axis] * (not self.logs and length > encoding.chunk[axis])
        )
        return _Band(min(encoding.chunk[axis], length), length + skipped, skipped)


class _LinkedRagged(NamedTuple):
    address: RaggedAddress
    source: PinnedFile
    attribute: DataAttribute


class _Listed(NamedTuple):
    """A `_LinkedRagged` while its part is being cut."""

    linked: _LinkedRagged
    values: RaggedValues
    bounds: np.ndarray

    @classmethod
    def of(cls, linked: _LinkedRagged) -> "_Listed":
        return cls(linked, values := linked.address.load(), values.byte_bounds(linked.attribute))

    def cut(self, start: int, stop: int) -> dict[str, list[Any]]:
        """By the role of a stored array, its pieces."""
        _, source, attribute = self.linked
        sizes, shapes = np.diff(self.bounds[start : stop + 1]), self.values.shapes(start, stop)
        values = list(self.values.pieces(start, stop, source, attribute.name))
        shapes = sizes // attribute.dtype.itemsize if shapes is None else shapes
        return {"offsets": [sizes], "shapes": [shapes.astype(OFFSET)], "values": values, "rows": values}


class LinkedPart:
    """A part whose `read` gives only the attributes that are copied."""

    def __init__(self, part: Part, survey: Survey) -> None:
        if part.place is None:
            raise DataError(
                f"{part.origin} can't be linked: of a table, only the videos that it names can be. Import it."
            )
        self.part, self._survey = part, survey
        self.linked: dict[str, _Linked] = {}
        self.ragged: dict[str, _LinkedRagged] = {}
        self.copied: dict[str, str] = {}
        """The attributes that are copied, each with the reason."""
        self._plain_read = part.read = self._read_copied

    def settle(self, schema: Schema, pins: Mapping[Any, PinnedFile], labels: Sequence[str]) -> None:
        """`labels` are the attributes whose values may be renumbered as they are read."""
        wanted = {attribute.name: attribute for attribute in schema}
        for array in self.part.arrays:
            for found in array.schema:
                address = array.addresses.get(found.name, "converted")
                if found.name in labels and self.part.read != self._plain_read:
                    address = "numbered classes"
                if isinstance(address, Address):
                    source = pins[array.place or self.part.place]
                    address = _fitted(address, found, wanted[found.name], source, array.logs)
                if isinstance(address, RaggedAddress) and not _fits(address, found, wanted[found.name]):
                    address = "converted"
                if isinstance(address, str):
                    self.copied[found.name] = address
                elif isinstance(address, RaggedAddress):
                    source = pins[array.place or self.part.place]
                    self.ragged[found.name] = _LinkedRagged(address, source, wanted[found.name])
                else:
                    self.linked[found.name] = address

    def borders(self, target: int) -> _Band:
        """Where to cut shards: at the largest attribute's chunks, unless another's are too large to fetch twice."""
        if not self.linked:
            return _Band(1, self.part.rows or 1)

        def weight(name: str) -> tuple[int, int]:
            one = self.linked[name]
            rows = one.band(target).rows
            return rows * (4 * rows * one.row_bytes > target), one.row_bytes

        name = max(self.linked, key=weight)
        rows = (band := self.linked[name].band(target)).rows
        size = rows * sum(one.row_bytes for one in self.linked.values())
        if rows > 1 and size > max(MAX_BAND_BYTES, target):
            raise DataError(
                f"The chunks of {name!r} in {self.part.origin} each span {rows:,} rows, so a shard would hold "
                f"{size:,} bytes. Import it, repack it with fewer rows to a chunk, raise --max-object-size, or "
                f"leave it out with {flags('--skip', [name])}"
            )
        if rows > 1 and size > _LARGE_BAND * target:
            self._survey.note(
                f"The chunks of {name!r} span many rows, so shards are larger than max_object_size."
            )
        return band

    def _read_copied(self) -> Iterator[RawBatch]:
        arrays: list[Array] = [
            array for array in self.part.arrays if any(one.name in self.copied for one in array.schema)
        ]
        return side_by_side([array.read(1 / len(arrays)) for array in arrays])


def _fitted(
    address: Address, found: DataAttribute, wanted: DataAttribute, source: PinnedFile, logs: int
) -> _Linked | str:
    """What doesn't fit is copied, so that the saver's checks say what is wrong with it."""
    whole = replace(address.whole, source=source)
    shape = tuple(size or 0 for size in found.shape)
    if wanted.datatype.is_blob:
        is_bytes = found.type == "bytes" or (found.type in ("uint8", "int8") and len(shape) == 1)
        if not _is_bare_file(wanted) or not is_bytes or whole.encoding.decoding:
            return "converted"
        whole = replace(whole, encoding=whole.encoding._replace(dtype=np.dtype("u1")))
        size = math.prod(whole.row_shape) // (logs or 1)
        return _Linked(address._replace(whole=whole), logs, (size,), size)
    if _becomes_times(found, wanted):
        return "converted"
    if wanted.varies:
        pairs = zip(wanted.shape, shape, strict=False)
        fits = len(wanted.shape) == len(shape) and all(one in (None, other) for one, other in pairs)
    else:
        count = math.prod(size or 0 for size in wanted.shape)
        fits = shape in (wanted.shape, (count,)) or (not shape and count == 1)
    is_text = found.type == "string", wanted.type == "string"
    if not fits or found.varies or is_text[0] != is_text[1] or found.itemsize > wanted.itemsize:
        return "converted"
    return _Linked(address._replace(whole=whole), logs, shape, math.prod(shape) * wanted.dtype.itemsize)


def _becomes_times(found: DataAttribute, wanted: DataAttribute) -> bool:
    """A reader's cast would take the numbers for counts of the wanted unit."""
    return wanted.dtype.kind == "M" and found.type != wanted.type


def _is_bare_file(attribute: DataAttribute) -> bool:
    """Whether its values are any bytes, with nothing stored beside them."""
    return attribute.datatype.is_binary and not attribute.datatype.shape_width


def _fits(address: RaggedAddress, found: DataAttribute, wanted: DataAttribute) -> bool:
    if found.datatype.is_blob or wanted.datatype.is_blob:
        return found.type == wanted.type or (found.datatype.is_binary and _is_bare_file(wanted))
    if _becomes_times(found, wanted):
        return False
    pairs = zip(wanted.shape, found.shape, strict=False)
    is_alike = len(wanted.shape) == len(found.shape) and all(one in (None, other) for one, other in pairs)
    return is_alike and (found.type == wanted.type or (address.converts and wanted.dtype.kind != "S"))


class _Run(NamedTuple):
    """Consecutive rows of one part."""

    part: LinkedPart
    start: int
    stop: int
    copied: list[dict[str, Column]]
    ragged: list[dict[str, dict[str, list[Any]]]]
    """By attribute, what `_Listed.cut` gave for each stretch of the run."""


class Cutter:
    def __init__(self, schema: Schema, target: int) -> None:
        self._schema, self._target = schema, target
        self._runs: list[_Run] = []
        self._size = 0
        self.copied_bytes = Counter[str]()

    def plans(self, parts: Sequence[LinkedPart]) -> Iterator[PlannedShard]:
        """Plan the shards. The same sources give the same plan, so that a job can be resumed."""
        for part in parts:
            with ExitStack() as cleanup:
                cursor = (
                    BatchCursor(cleanup.enter_context(closing(read_part(part.part)))) if part.copied else None
                )
                yield from self._add(part, cursor)
        if self._runs:
            yield self._flush()

    def _add(self, part: LinkedPart, cursor: BatchCursor | None) -> Iterator[PlannedShard]:
        band = part.borders(self._target)
        start, rows, target = 0, part.part.rows or 0, self._target
        copied = tuple(one for one in self._schema if one.name in part.copied)
        row_bytes = linked_bytes = sum(one.row_bytes for one in part.linked.values())
        with reading(part.part.origin):
            listed = {name: _Listed.of(one) for name, one in part.ragged.items() if rows}
        # Offsets count too, or a run of empty rows would never fill a shard.
        sized = [one.bounds + OFFSET.itemsize * np.arange(rows + 1) for one in listed.values()]

        def ragged_bytes(stop: int) -> int:
            return sum(int(bounds[min(stop, rows)] - bounds[start]) for bounds in sized)

        while start < rows:
            least = min(band.rows, rows - start) * row_bytes + ragged_bytes(start + band.rows)
            if self._runs and self._size + least // 2 >= target:
                yield self._flush()
            count = bisect_right(
                range(1, rows + band.rows - start + 1),
                target - self._size,
                key=lambda count: count * max(row_bytes, not listed) + ragged_bytes(start + count),
            )
            if cursor is not None:  # The sizes of copied values show only once they are read.
                count = min(count, cursor.ready(), max(1, start))
            stop = min(rows, band.border_near(start, start + count))
            batches = [] if cursor is None else list(self._copy(part.part, cursor, stop, copied))
            size = (stop - start) * linked_bytes + sum(
                _size(one) for some in batches for one in some.values()
            )
            self._size += size + ragged_bytes(stop)
            ragged = {name: one.cut(start, stop) for name, one in listed.items()}
            row_bytes = size // (stop - start)
            if self._runs and self._runs[-1].part is part:
                self._runs[-1].copied.extend(batches)
                self._runs[-1].ragged.append(ragged)
                self._runs[-1] = self._runs[-1]._replace(stop=stop)
            else:
                self._runs.append(_Run(part, start, stop, batches, [ragged]))
            start = stop

    def _copy(
        self, part: Part, cursor: BatchCursor, stop: int, schema: Schema
    ) -> Iterator[dict[str, Column]]:
        first = cursor.taken
        for batch in cursor.take(stop - first):
            columns = converted_batch(batch, schema, part, first).columns
            self.copied_bytes.update({name: _size(column) for name, column in columns.items()})
            first = cursor.taken
            yield columns

    def _flush(self) -> PlannedShard:
        runs, size, self._runs, self._size = self._runs, self._size, [], 0
        arrays: list[list[Segment | bytes]] = []
        for array in stored_arrays(self._schema):
            name, pieces = array.attribute.name, list[Any]()
            for part, start, stop, copied, ragged in runs:
                if one := part.linked.get(name):
                    pieces += _linked_pieces(one, array.role, start, stop)
                elif name in part.ragged:
                    pieces += [piece for cuts in ragged for piece in cuts[name][array.role]]
                else:
                    pieces += [_copied_piece(columns[name], array.role) for columns in copied]
            if array.role == "offsets":
                pieces = [
                    np.concatenate([[0], *pieces]).cumsum().astype(OFFSET) // array.attribute.dtype.itemsize
                ]
            arrays.append(
                [one if isinstance(one, Segment | bytes) else as_bytes(one).tobytes() for one in pieces]
            )
        return PlannedShard(sum(run.stop - run.start for run in runs), size, arrays)


def _linked_pieces(one: _Linked, role: str, start: int, stop: int) -> list[Any]:
    if role == "offsets":
        return [np.full(stop - start, one.row_bytes)]
    if role == "shapes":
        return [np.tile(np.array(one.shape, OFFSET), stop - start)]
    return list(one.segments(start, stop))


def _copied_piece(column: Column, role: str) -> Any:
    if not isinstance(column, Ragged):
        return column
    if role == "values":
        return column.data[column.starts[0] : column.stops[-1]]
    return column.stops - column.starts if role == "offsets" else column.shapes


def _size(column: Column) -> int:
    return (
        int(column.stops[-1] - column.starts[0]) + column.stops.nbytes
        if isinstance(column, Ragged)
        else column.nbytes
    )
