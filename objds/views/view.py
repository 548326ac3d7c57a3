"""A choice of a version's rows. It copies none of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from operator import xor
from typing import Any

import numpy as np

from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.arrays import Ragged, as_bytes
from objds.format.columns import part_of
from objds.format.digest import digest_of
from objds.sampling.arrays import numbers_in
from objds.sampling.units import Grouped, RowRuns
from objds.schema import DataAttribute
from objds.views.base import Items
from objds.views.bitset import Bitset, ascending_rows
from objds.views.frames import completed
from objds.views.indices import as_indices, sliced
from objds.views.intervals import Ranges
from objds.views.sketch import sketch_of, solve
from objds.views.takedown import Takedown

_SCAN_BYTES = 32 * 2**20
_ROWS_AT_ONCE = 2**18
_FRAMES_AT_ONCE = 128
_SPARSE_SHARE = 0.25
_ROWS_SAMPLED, _BLOCK_BYTES = 4096, 16 * 1024


class View(Items):
    def __init__(self, storage: RowStorage, rows: range | np.ndarray | Bitset | None = None) -> None:
        """`rows` are global; a range must have step 1."""
        self.storage = storage
        self.rows = range(storage.shards.rows) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def global_rows(self, key: Any) -> np.ndarray:
        if isinstance(self.rows, Bitset) and isinstance(key, slice) and key.step is None:
            return self.rows.between(*sliced(range(len(self)), key)[:2])
        indices = as_indices(key, len(self.rows))
        if isinstance(self.rows, range):
            return indices + self.rows.start if self.rows.start else indices
        return self.rows.take(indices)

    def rows_for_budget(self) -> "View":
        return self

    def stored_labels(self, labels_of: Callable[["View"], np.ndarray]) -> np.ndarray:
        return labels_of(self)

    def select(self, key: Any) -> "View":
        if isinstance(key, range) and key.step == 1 and 0 <= key.start <= key.stop <= len(self):
            key = slice(key.start, key.stop)
        if isinstance(key, slice) and isinstance(self.rows, range):
            start, stop, step = sliced(self.rows, key)
            if step == 1:
                return View(self.storage, range(start, max(start, stop)))
        if isinstance(key, slice) and isinstance(self.rows, Bitset):
            start, stop, step = sliced(range(len(self)), key)
            if step == 1:
                return View(self.storage, self.rows[start:stop])
        if isinstance(key, np.ndarray) and key.dtype == bool and key.shape == (len(self),):
            masks = np.split(key, range(_ROWS_AT_ONCE, len(key), _ROWS_AT_ONCE))
            return self.keeping(rows[mask] for rows, mask in zip(self.chunks(), masks, strict=False))
        return View(self.storage, self.global_rows(key).copy())

    def indices_of(self, rows: np.ndarray) -> np.ndarray:
        """Where each global row first occurs here, or -1."""
        own = self.rows
        if isinstance(own, range):
            return np.where((own.start <= rows) & (rows < own.stop), rows - own.start, -1)
        own = self.global_rows(slice(None))
        order = np.append(own.argsort(kind="stable"), -1)
        found = order[own.searchsorted(rows, sorter=order[:-1])]
        return np.where(np.append(own, -1)[found] == rows, found, -1)

    def keeping(self, chunks: Iterable[np.ndarray]) -> "View":
        """A view of some of these global rows, which come in the same order as here."""
        if self.ascends:
            return View(self.storage, ascending_rows(chunks, self.storage.shards.rows))
        return View(self.storage, np.concatenate([np.empty(0, np.int64), *chunks]))

    def chunks(self) -> Iterator[np.ndarray]:
        """All global rows, a bounded number at a time."""
        return (self.global_rows(slice(at, at + _ROWS_AT_ONCE)) for at in range(0, len(self), _ROWS_AT_ONCE))

    @cached_property
    def ascends(self) -> bool:
        """Whether the rows are in stored order, and none repeats."""
        return not isinstance(self.rows, np.ndarray) or bool((self.rows[1:] > self.rows[:-1]).all())

    def before(self, row: int) -> "View":
        if isinstance(self.rows, range):
            return self.select(slice(max(0, row - self.rows.start)))
        if isinstance(self.rows, Bitset):
            return self.select(slice(int(self.rows.searchsorted(np.array([row]))[0])))
        return View(self.storage, self.rows[: np.append(self.rows >= row, True).argmax()])

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """How many of the view's rows come before each of `rows`. The view must be in stored order."""
        own = self.rows
        return np.clip(rows - own.start, 0, len(own)) if isinstance(own, range) else own.searchsorted(rows)

    def sketch(self) -> int | None:
        """A sketch of the rows at which the view's runs begin and end."""
        if len(self) == self.storage.shards.rows or not self.ascends:
            return None
        chunks: Iterable[Any] = [self.rows] if isinstance(self.rows, range) else self.chunks()
        return reduce(xor, (sketch_of(np.concatenate(Ranges.of_rows(rows))) for rows in chunks), 0)

    def earlier(
        self, takedown: Takedown, sketch: int | None, doubtful: Ranges | None = None
    ) -> Iterator["View"]:
        """Candidates for this view before a takedown.

        Any `doubtful` old row may have been in it: by default the deleted.
        """
        if not self.ascends:
            return
        left = self.before(takedown.left)
        if sketch is None:
            yield from [View(takedown.old, range(takedown.old_count))] * (len(left) == takedown.left)
            return
        known = left.runs().cut_at(takedown.rows_before(takedown.runs.starts))
        known = takedown.old_ranges(known)
        doubtful = (doubtful or takedown.runs).intersect(Ranges.outside(*known))[0]
        rows = numbers_in(doubtful.starts, doubtful.stops - doubtful.starts)
        # Each row by itself; or, if there are too many, each run of them as a whole.
        for unknown in (Ranges(rows, rows + 1), doubtful):
            if (chosen := solve(sketch ^ sketch_of(np.concatenate(known)), np.stack(unknown, 1))) is not None:
                starts, stops = (
                    np.sort(np.append(ours, theirs[chosen]))
                    for ours, theirs in zip(known, unknown, strict=True)
                )
                yield View.of_runs(takedown.old, Ranges(starts, stops))

    def successors(self, old: Items, takedown: Takedown, items: np.ndarray) -> np.ndarray:
        rows = old.global_rows(items)
        return np.where(takedown.is_gone(rows), -1, self.count_before(takedown.rows_before(rows)))

    def deleted_among(self, takedown: Takedown) -> np.ndarray:
        places = self.count_before(takedown.gone)
        found: np.ndarray = places[places < self.count_before(takedown.gone + 1)]
        return found

    def runs(self) -> Ranges:
        """The view's rows as ranges. The view must be in stored order. A range may begin where another ends."""
        chunks: Iterable[Any] = (
            [self.rows] if isinstance(self.rows, range) or not len(self) else self.chunks()
        )
        return Ranges(*map(np.concatenate, zip(*map(Ranges.of_rows, chunks), strict=True)))

    @classmethod
    def of_runs(cls, storage: RowStorage, runs: Ranges) -> "View":
        if len(runs.starts) and (runs.starts[1:] == runs.stops[:-1]).all():
            return cls(storage, range(int(runs.starts[0]), int(runs.stops[-1])))
        starts, stops = runs.cut_at(np.arange(0, storage.shards.rows, _ROWS_AT_ONCE))
        chunks = np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts // _ROWS_AT_ONCE)) + 1)
        rows = (numbers_in(starts[some], stops[some] - starts[some]) for some in chunks)
        return cls(storage, ascending_rows(rows, storage.shards.rows))

    def scan(self, plan: Plan, to_decode: bool = True) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """(global rows, columns) for all rows, in batches of bounded size, by ranged reads.

        With `to_decode`, a batch has only as many video frames as fit in memory once they are decoded.
        """
        storage, varying = self.storage, [one for one in plan.attributes if one.varies and plan.has_values]
        step = max(1, _SCAN_BYTES // (64 + plan.row_bytes))
        for start in range(0, len(self), step):
            rows, cuts = self.global_rows(slice(start, start + step)), np.empty(0, np.int64)
            if varying:  # Their sizes come first, since earlier rows say nothing of the next ones'.
                places = storage.read_ranged(Plan(plan.shards, varying, values=False), rows)
                sizes = plan.row_bytes + sum(
                    one.stops - one.starts for one in places if isinstance(one, Ragged)
                )
                cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _SCAN_BYTES)) + 1
            for some in np.split(rows, cuts):
                columns = completed(storage, plan, some, storage.read_ranged(plan, some))
                most = _FRAMES_AT_ONCE if to_decode and list in map(type, columns) else len(some)
                for at in range(0, len(some), most):
                    stop = min(at + most, len(some))
                    yield (
                        some[at:stop],
                        columns if most >= len(some) else [part_of(one, at, stop) for one in columns],
                    )

    def bytes_each(self, in_shards: float) -> float:
        """Of a sparse view, only the blocks with its rows are fetched."""
        if isinstance(self.rows, range) or not len(self):
            return in_shards
        sample = self.global_rows(slice(_ROWS_SAMPLED))
        row_bytes = float(self.storage.values_sizes.sum()) / self.storage.snapshot.contents.stored_rows
        return min(in_shards, 1 + row_bytes + _BLOCK_BYTES * float((np.diff(sample, prepend=-2) != 1).mean()))

    @property
    def is_sparse(self) -> bool:
        """Whether it is a scattered choice of few of the rows."""
        return not isinstance(self.rows, range) and len(self) < _SPARSE_SHARE * self.storage.shards.rows

    def stored_runs(
        self, attributes: Sequence[DataAttribute], shards: np.ndarray
    ) -> Iterator[tuple[tuple[int, ...], RowRuns]]:
        ordered, known = self._ascending, self.storage.shards
        shards = shards[shards < len(known.ends)]  # The others are the files of added columns.
        firsts, ends = ordered.count_before(known.starts[shards]), ordered.count_before(known.ends[shards])
        rows = ordered.global_rows(numbers_in(firsts, ends - firsts))
        return known.located(attributes, RowRuns(rows, rows + 1, np.zeros_like(rows)))

    @cached_property
    def _ascending(self) -> "View":
        return View(self.storage, self.rows if self.ascends else np.unique(self.global_rows(slice(None))))

    def grouped(self) -> Grouped:
        shard_ends, order = self.storage.shards.ends, None
        if isinstance(self.rows, range):
            ends = np.clip(shard_ends - self.rows.start, 0, len(self.rows))
        elif isinstance(self.rows, Bitset) or self.ascends:
            ends = self.rows.searchsorted(shard_ends)
        else:
            order = np.argsort(self.rows, kind="stable")
            ends = self.rows[order].searchsorted(shard_ends)
        shards = np.flatnonzero(np.diff(ends, prepend=0))
        return Grouped(shards, ends[shards], order)

    @cached_property
    def digest(self) -> str:
        """A digest that is equal for the same rows in the same order, however they were chosen."""
        first, last = self.global_rows([0, -1]).tolist() if len(self) else (0, -1)
        if self.ascends and last - first + 1 == len(self):
            return digest_of([f"{first}+{len(self)}".encode()])
        return digest_of(as_bytes(rows.astype("<i8", copy=False)).data for rows in self.chunks())
