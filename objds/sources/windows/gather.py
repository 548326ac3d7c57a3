"""Gathers the rows around many anchors at once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.schema import DataAttribute
from objds.sources.box import CropBox
from objds.sources.windows.anchors import PADDED
from objds.sources.windows.spans import Span, reach_of
from objds.views.frames import completed
from objds.views.intervals import Ranges


class RowByRow(NamedTuple):
    """The windows of a variable-length attribute: the values of all their rows, end to end."""

    values: Any
    rows: np.ndarray
    real: np.ndarray


class _Group(NamedTuple):
    """Columns that are read together."""

    names: list[str]
    offsets: Sequence[int]
    is_cropped: bool
    by_row: Plan
    whole: Plan | None
    """The plan that reads each window as one range of rows, if it can be."""


class WindowReader:
    def __init__(
        self,
        storage: RowStorage,
        attributes: Mapping[str, DataAttribute],
        spans: Mapping[str, Span],
        stretches: Ranges,
        edges: str,
        crop: CropBox | None = None,
    ) -> None:
        """`attributes` and `spans` are keyed by column."""
        self._storage, self._stretches, self._crop = storage, stretches, crop
        self._padded, self._repeats = edges in PADDED, edges == "repeat"
        self._first, self._last = reach_of(spans)
        alike: dict[tuple[Any, ...], list[str]] = {}
        for name, span in spans.items():
            one = attributes[name]
            # Two columns of one attribute may have the same span, and a plan takes each attribute once.
            alias = None if name == span.attribute else name
            cropped = crop and one.name in crop.axes and (crop.axes[one.name], one.shape)
            alike.setdefault((span.offsets, cropped or None, one.varies, alias), []).append(name)
        shards, self._groups = storage.shards, []
        for (offsets, cropped, varies, _), names in alike.items():
            some = [attributes[name] for name in names]
            is_whole = spans[names[0]].is_dense and not varies and not cropped
            whole = Plan(shards, some, length=len(offsets)) if is_whole else None
            self._groups.append(_Group(names, offsets, bool(cropped), Plan(shards, some), whole))

    def mask(self, anchors: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
        """For each anchor and offset, whether that row is real rather than padding."""
        return self._rows(anchors, offsets)[1]

    def row_by_row(self, windows: np.ndarray, anchors: np.ndarray, offsets: Sequence[int]) -> RowByRow:
        """Fixed-size windows in the row-by-row form that a decoder takes."""
        rows, real = self._rows(anchors, offsets)
        return RowByRow(windows.reshape(-1, *windows.shape[2:]), rows.ravel(), real | self._repeats)

    def read(
        self, anchors: np.ndarray, corners: np.ndarray | None, planned: bool
    ) -> dict[str, np.ndarray | RowByRow]:
        """Each column as `(anchors, rows of its span, *shape)`. `corners` are those of each window's crop."""
        odd = self._odd(anchors)
        plain = anchors
        if 0 < len(odd) < len(anchors):  # A plain window holds their place, which saves a second copy.
            plain = anchors.copy()
            plain[odd] = np.delete(anchors, odd)[0]
        windows: dict[str, Any] = {}
        for group in self._groups:
            if group.whole is None or len(odd) == len(anchors):
                columns = self._read_by_row(group, anchors, corners, planned)
            else:
                columns = [*self._storage.read(group.whole, plain + group.offsets[0], planned=planned)]
                if len(odd):
                    rests = self._read_by_row(group, anchors[odd], None, planned)
                    for place, rest in enumerate(rests):
                        columns[place][odd] = rest
            windows.update(zip(group.names, columns, strict=True))
        return windows

    def _odd(self, anchors: np.ndarray) -> np.ndarray:
        """The places of the windows that are padded, or reach into another shard."""
        first = anchors + self._first if self._first < 0 else anchors
        last = anchors + (self._last - 1) if self._last > 1 else anchors
        locate = self._storage.shards.locate
        odd = locate(first) != locate(last)
        if self._padded:
            starts, stops = self._stretches.around(anchors)
            odd |= (first < starts) | (last >= stops)
        places: np.ndarray = odd.nonzero()[0]
        return places

    def _rows(self, anchors: np.ndarray, offsets: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The rows to read, and which of them are wanted. For padding, the nearest real row stands in."""
        steps = (
            np.arange(offsets.start, offsets.stop, offsets.step) if isinstance(offsets, range) else offsets
        )
        wanted = anchors[:, None] + steps
        starts, stops = self._stretches.around(anchors)
        rows = np.clip(wanted, starts[:, None], stops[:, None] - 1)
        return rows, rows == wanted

    def _read_by_row(
        self, group: _Group, anchors: np.ndarray, corners: np.ndarray | None, planned: bool
    ) -> list[Any]:
        storage, plan = self._storage, group.by_row
        rows, real = self._rows(anchors, group.offsets)
        real |= self._repeats
        if group.is_cropped:
            assert self._crop is not None and corners is not None
            plan = self._crop.plan(plan.shards, plan.attributes, corners.repeat(rows.shape[1], 0))
        windows: list[Any] = []
        columns = storage.read(plan, rows.ravel(), planned=planned)
        for column in completed(storage, plan, rows.ravel(), columns):
            if not isinstance(column, np.ndarray):
                windows.append(RowByRow(column, rows.ravel(), real))
            else:
                windows.append(column.reshape(*rows.shape, *column.shape[1:]))
                windows[-1][~real] = np.zeros((), column.dtype)
        return windows
