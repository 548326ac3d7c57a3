"""Gathers the rows around many anchors at once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError
from objds.fetching.columns import Plan, merge
from objds.fetching.crops import CropPlan
from objds.fetching.storage import RowStorage
from objds.format.arrays import Column, Ragged
from objds.schema import DataAttribute
from objds.sources.windows.anchors import PADDED, Span, reach_of
from objds.views.intervals import Ranges

# A shard of this many windows' length is not downloaded for the few rows that its neighbour's windows need.
_LONG_SHARD = 8


class RowByRow(NamedTuple):
    """The windows of a variable-length attribute: the values of all their rows, end to end."""

    values: Ragged
    rows: np.ndarray
    real: np.ndarray


class Crop(NamedTuple):
    sizes: tuple[int, ...]
    grid: tuple[int, ...]
    """The first dimensions of the attributes that are cropped."""

    @classmethod
    def of(cls, given: Any, attributes: Sequence[DataAttribute]) -> "Crop":
        if (
            not isinstance(given, tuple | list)
            or not given
            or not all(type(one) is int and one > 0 for one in given)
        ):
            raise ConfigError(
                f"crop is a size for each dimension after time, such as (64, 64), not {given!r:.80}."
            )
        grids = {
            tuple(size or 0 for size in one.shape[: len(given)])
            for one in attributes
            if len(one.shape) >= len(given)
            and all(size is None or size >= least for size, least in zip(one.shape, given, strict=False))
        }
        if len(grids) != 1 or 0 in min(grids):
            shapes = {one.name: one.shape for one in attributes}
            raise ConfigError(
                f"crop={tuple(given)} needs attributes whose first dimensions are fixed, at least as large, and "
                f"the same for all that are so large. The spans have {shapes}."
            )
        return cls(tuple(given), grids.pop())

    def corners(self, uniform: np.ndarray) -> np.ndarray:
        """From numbers in [0, 1), one for each window and dimension."""
        corners: np.ndarray = (uniform * (np.subtract(self.grid, self.sizes) + 1)).astype(np.int64)
        return corners


class _Group(NamedTuple):
    """Attributes that are read together."""

    names: list[str]
    start: int
    stop: int
    step: int
    is_cropped: bool
    by_row: Plan
    whole: Plan | None


class WindowReader:
    def __init__(
        self,
        storage: RowStorage,
        attributes: Sequence[DataAttribute],
        spans: Mapping[str, Span],
        stretches: Ranges,
        edges: str,
        crop: Crop | None = None,
    ) -> None:
        self._storage, self._stretches, self._crop = storage, stretches, crop
        self._padded, self._repeats = edges in PADDED, edges == "repeat"
        self._first, self._last = reach_of(spans)
        alike: dict[tuple[int, int, int, bool, bool], list[DataAttribute]] = {}
        for one in attributes:
            start, stop, _, step = spans[one.name]
            is_cropped = crop is not None and one.shape[: len(crop.grid)] == crop.grid and not one.varies
            alike.setdefault((start, stop, step, is_cropped, one.varies), []).append(one)
        shards, options = storage.shards, storage.options
        self._groups = [
            _Group(
                [one.name for one in some],
                start,
                stop,
                step,
                is_cropped,
                Plan(shards, some),
                None
                if varies or options.index or is_cropped or step > 1
                else Plan(shards, some, length=stop - start),
            )
            for (start, stop, step, is_cropped, varies), some in alike.items()
        ]
        tight = options.cache_limit is not None and options.cache_limit < shards.cached_sizes.sum()
        short = _LONG_SHARD * (self._last - self._first) * len(shards.entries) <= shards.rows
        self._spill_by_range = not options.index and (tight or short)

    def mask(self, anchors: np.ndarray) -> np.ndarray:
        """For each offset from the first of any span to the last, whether that row is no padding."""
        return self._rows(anchors, self._first, self._last)[1]

    def read(
        self, anchors: np.ndarray, corners: np.ndarray | None = None
    ) -> dict[str, np.ndarray | RowByRow]:
        """Each attribute as `(anchors, rows of its span, *shape)`. `corners` are those of each window's crop."""
        odd = self._odd(anchors)
        plain = anchors
        if 0 < len(odd) < len(anchors):  # A plain window stands in for them, which saves copying all again.
            plain = anchors.copy()
            plain[odd] = np.delete(anchors, odd)[0]
        windows: dict[str, Any] = {}
        for group in self._groups:
            if group.whole is None or len(odd) == len(anchors):
                columns = self._read_by_row(group, anchors, corners)
            else:
                columns = [*self._storage.read(group.whole, plain + group.start if group.start else plain)]
                if len(odd):
                    for place, rest in enumerate(self._read_by_row(group, anchors[odd])):
                        columns[place][odd] = rest
            windows.update(zip(group.names, columns, strict=True))
        return windows

    def _odd(self, anchors: np.ndarray) -> np.ndarray:
        """The places of the windows that are padded, or reach beyond the shard of their anchor."""
        first = anchors + self._first if self._first < 0 else anchors
        last = anchors + (self._last - 1) if self._last > 1 else anchors
        locate = self._storage.shards.locate
        odd = locate(first) != locate(last)
        if self._padded:
            starts, stops = self._stretches.around(anchors)
            odd |= (first < starts) | (last >= stops)
        places: np.ndarray = odd.nonzero()[0]
        return places

    def _rows(
        self, anchors: np.ndarray, start: int, stop: int, step: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows to read, and which of them are wanted. For padding, the nearest real row stands in."""
        wanted = anchors[:, None] + np.arange(start, stop, step)
        starts, stops = self._stretches.around(anchors)
        rows = np.clip(wanted, starts[:, None], stops[:, None] - 1)
        return rows, rows == wanted

    def _read_by_row(
        self, group: _Group, anchors: np.ndarray, corners: np.ndarray | None = None
    ) -> list[Any]:
        storage, plan = self._storage, group.by_row
        rows, real = self._rows(anchors, group.start, group.stop, group.step)
        real |= self._repeats
        flat, locate = rows.ravel(), storage.shards.locate
        spilled = (locate(rows) != locate(anchors)[:, None]).ravel()
        if group.is_cropped and corners is not None:
            columns = self._read_crops(
                plan, rows, corners, spilled.reshape(rows.shape) & self._spill_by_range
            )
        elif self._spill_by_range and spilled.any():
            # A loader holds only the anchors' shards, and fetching their neighbours would push those out.
            parts = [(np.flatnonzero(spilled), storage.read_ranged(plan, flat[spilled]))]
            if not spilled.all():
                parts.append((np.flatnonzero(~spilled), storage.read(plan, flat[~spilled])))
            columns = merge(parts)
        else:
            columns = storage.read(plan, flat)
        windows: list[Any] = []
        for column in columns:
            if isinstance(column, Ragged):
                windows.append(RowByRow(column, flat, real))
            else:
                windows.append(column.reshape(*rows.shape, *column.shape[1:]))
                windows[-1][~real] = np.zeros((), column.dtype)
        return windows

    def _read_crops(
        self, whole: Plan, rows: np.ndarray, corners: np.ndarray, by_range: np.ndarray
    ) -> list[Column]:
        assert self._crop is not None
        storage, sizes = self._storage, self._crop.sizes
        if storage.options.index or not len(rows):  # One round trip for the whole batch.
            plan = CropPlan(whole.shards, whole.attributes, corners.repeat(rows.shape[1], 0), sizes)
            return storage.read_ranged(plan, rows.ravel())
        parts = []
        for number, (line, ranged) in enumerate(zip(rows, by_range, strict=True)):
            # The cache may read some rows one way and some another, so they must share their corner.
            plan = CropPlan(whole.shards, whole.attributes, corners[number], sizes)
            for read, chosen in ((storage.read, ~ranged), (storage.read_ranged, ranged)):
                if chosen.any():
                    parts.append((np.flatnonzero(chosen) + number * len(line), read(plan, line[chosen])))
        return merge(parts)
