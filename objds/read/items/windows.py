"""Gathers the rows around many anchors at once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.format.arrays import Ragged
from objds.read.columns import Plan, merge
from objds.read.items.anchors import Span, reach_of
from objds.read.items.intervals import Ranges
from objds.read.source import RowSource
from objds.schema import DataAttribute

# A shard of this many windows' length is not downloaded for the few rows that its neighbour's windows need.
_LONG_SHARD = 8


class RowByRow(NamedTuple):
    """The windows of a variable-length attribute: the values of all their rows, end to end."""

    values: Ragged
    rows: np.ndarray
    real: np.ndarray


class _Group(NamedTuple):
    """Attributes that are read together."""

    names: list[str]
    start: int
    stop: int
    by_row: Plan
    whole: Plan | None


class WindowReader:
    def __init__(
        self,
        source: RowSource,
        attributes: Sequence[DataAttribute],
        spans: Mapping[str, Span],
        stretches: Ranges,
        padded: bool,
    ) -> None:
        self._source, self._stretches, self._padded = source, stretches, padded
        self._first, self._last = reach_of(spans)
        alike: dict[tuple[int, int, bool], list[DataAttribute]] = {}
        for one in attributes:
            alike.setdefault((*spans[one.name][:2], one.varies), []).append(one)
        shards, options = source.shards, source.options
        self._groups = [
            _Group(
                [one.name for one in some],
                start,
                stop,
                Plan(shards, some),
                None if varies or options.index else Plan(shards, some, length=stop - start),
            )
            for (start, stop, varies), some in alike.items()
        ]
        tight = options.cache_limit is not None and options.cache_limit < shards.cached_sizes.sum()
        short = _LONG_SHARD * (self._last - self._first) * len(shards.entries) <= shards.rows
        self._spill_by_range = not options.index and (tight or short)

    def mask(self, anchors: np.ndarray) -> np.ndarray:
        """For each offset from the first of any span to the last, whether that row is no padding."""
        return self._rows(anchors, self._first, self._last)[1]

    def read(self, anchors: np.ndarray) -> dict[str, np.ndarray | RowByRow]:
        """Each attribute as `(anchors, rows of its span, *shape)`. Padding is zero."""
        odd = self._odd(anchors)
        plain = anchors
        if 0 < len(odd) < len(anchors):  # A plain window stands in for them, which saves copying all again.
            plain = anchors.copy()
            plain[odd] = np.delete(anchors, odd)[0]
        windows: dict[str, Any] = {}
        for group in self._groups:
            if group.whole is None or len(odd) == len(anchors):
                columns = self._read_by_row(group, anchors)
            else:
                columns = [*self._source.read(group.whole, plain + group.start if group.start else plain)]
                if len(odd):
                    for place, rest in enumerate(self._read_by_row(group, anchors[odd])):
                        columns[place][odd] = rest
            windows.update(zip(group.names, columns, strict=True))
        return windows

    def _odd(self, anchors: np.ndarray) -> np.ndarray:
        """The places of the windows that are padded, or reach beyond the shard of their anchor."""
        first = anchors + self._first if self._first < 0 else anchors
        last = anchors + (self._last - 1) if self._last > 1 else anchors
        locate = self._source.shards.locate
        odd = locate(first) != locate(last)
        if self._padded:
            starts, stops = self._stretches.around(anchors)
            odd |= (first < starts) | (last >= stops)
        places: np.ndarray = odd.nonzero()[0]
        return places

    def _rows(self, anchors: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows to read, and which of them are wanted. For padding, the nearest real row stands in."""
        wanted = anchors[:, None] + np.arange(start, stop)
        starts, stops = self._stretches.around(anchors)
        rows = np.clip(wanted, starts[:, None], stops[:, None] - 1)
        return rows, rows == wanted

    def _read_by_row(self, group: _Group, anchors: np.ndarray) -> list[Any]:
        source, plan = self._source, group.by_row
        rows, real = self._rows(anchors, group.start, group.stop)
        flat, locate = rows.ravel(), source.shards.locate
        spilled = (locate(rows) != locate(anchors)[:, None]).ravel()
        if self._spill_by_range and spilled.any():
            # A loader holds only the anchors' shards, and fetching their neighbours would push those out.
            parts = [(np.flatnonzero(spilled), source.read_ranged(plan, flat[spilled]))]
            if not spilled.all():
                parts.append((np.flatnonzero(~spilled), source.read(plan, flat[~spilled])))
            columns = merge(parts)
        else:
            columns = source.read(plan, flat)
        windows: list[Any] = []
        for column in columns:
            if isinstance(column, Ragged):
                windows.append(RowByRow(column, flat, real))
            else:
                windows.append(column.reshape(*rows.shape, *column.shape[1:]))
                windows[-1][~real] = np.zeros((), column.dtype)
        return windows
