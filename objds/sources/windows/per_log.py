"""A fixed number of windows of each log, drawn anew in every epoch."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.format.digest import digest_of
from objds.loading.stages.context import Context, Use, uniform
from objds.sampling.arrays import numbers_in
from objds.sampling.units import RowRuns
from objds.sources.windows.anchors import Anchors, Reach
from objds.views.base import Items
from objds.views.indices import as_indices
from objds.views.logs import all_logs
from objds.views.takedown import Takedown
from objds.views.view import View

_ALMOST_ONE = 1 - 2.0**-53


class DrawnAnchors(Anchors):
    """A log's anchors are cut into `per_log` equal parts, and each item draws from one part by its key.

    To samplers, an item lies where the middle of its part does.
    """

    def __init__(
        self, candidates: Items, per_log: int, form: str, reach: Reach, parts: np.ndarray | None = None
    ) -> None:
        self._candidates, self._per_log, self._by_row = candidates, per_log, candidates.grouped()
        logs = all_logs(candidates.storage)
        ends = self._count_before(logs.stops) if logs.names else np.array([len(candidates)])
        self._edges = np.unique(np.append(0, ends))
        self._is_whole = parts is None
        self._parts = np.arange((len(self._edges) - 1) * per_log) if parts is None else parts
        super().__init__(View(candidates.storage, self._drawn(self._parts, 0.5)), form, reach)

    def at(self, items: np.ndarray, context: Context) -> np.ndarray:
        return self._drawn(self._parts[items], uniform(context.keys_for(Use.ANCHOR), 1)[:, 0])

    def rows_in(self, low: np.ndarray, high: np.ndarray, order: np.ndarray | None) -> RowRuns:
        """All the rows that these items may draw their windows from."""
        places, owners = numbers_in(low, high - low), np.arange(len(low)).repeat(high - low)
        parts = self._parts[places if order is None else order[places]]
        anchors = RowRuns(self._drawn(parts, 0.0), self._drawn(parts, _ALMOST_ONE) + 1, owners)
        return self._reach.around(anchors, self.storage.shards.rows)

    def stored_labels(self, labels_of: Callable[[View], np.ndarray]) -> np.ndarray:
        labels = labels_of(View(self.storage, self._row_at(np.arange(len(self._candidates)))))
        changes = np.append(0, np.diff(np.unique(labels, return_inverse=True)[1]) != 0).cumsum()
        first, last = self._places(self._parts, 0.0), self._places(self._parts, _ALMOST_ONE)
        if (changes[first] != changes[last]).any():
            raise ConfigError(
                "per_log draws each window's anchor anew, and the attribute in group_by differs between the rows that "
                "one window draws from. Group by an attribute that is constant in each log, or leave per_log out."
            )
        found: np.ndarray = labels[first]
        return found

    def sketch(self) -> None:
        return None

    def earlier(self, takedown: Takedown, sketch: int | None) -> Iterator[Anchors]:
        return iter(())

    def select(self, key: Any) -> "DrawnAnchors":
        parts = self._parts[as_indices(key, len(self))]
        return DrawnAnchors(self._candidates, self._per_log, self._form, self._reach, parts)

    def before(self, row: int) -> "DrawnAnchors":
        earlier = DrawnAnchors(
            self._candidates.before(row - self._reach.needed), self._per_log, self._form, self._reach
        )
        return earlier if self._is_whole else earlier.select(self._parts[self._parts < len(earlier)])

    @cached_property
    def digest(self) -> str:
        form = f"{self._candidates.digest} {self._form} {self._per_log} a log"
        return digest_of([form.encode(), self._parts.astype("<i8").data])

    def _drawn(self, parts: np.ndarray, within: Any) -> np.ndarray:
        return self._row_at(self._places(parts, within))

    def _places(self, parts: np.ndarray, within: Any) -> np.ndarray:
        log, nth = np.divmod(parts, self._per_log)
        firsts, counts = self._edges[log], self._edges[log + 1] - self._edges[log]
        places: np.ndarray = firsts + (nth * counts + (within * counts).astype(np.int64)) // self._per_log
        return places

    def _row_at(self, places: np.ndarray) -> np.ndarray:
        return self._candidates.global_rows(self._by_row.units(places))

    def _count_before(self, rows: np.ndarray) -> np.ndarray:
        """How many anchors come before each row. A binary search, since they may be too many to list."""
        low, high = np.zeros_like(rows), np.full_like(rows, len(self._candidates))
        while len(open_ := np.flatnonzero(low < high)):
            middle = (low[open_] + high[open_]) // 2
            is_before = self._row_at(middle) < rows[open_]
            low[open_[is_before]], high[open_[~is_before]] = middle[is_before] + 1, middle[~is_before]
        return low
