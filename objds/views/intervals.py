"""Sets of rows, held as ascending half-open ranges that don't overlap."""

from typing import NamedTuple

import numpy as np

from objds.views.bitset import Bitset

_FAR = 2**62


class Ranges(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of_rows(cls, rows: range | np.ndarray | Bitset) -> "Ranges":
        """The stretches of consecutive rows among these, which may come in any order."""
        if not len(rows):
            return cls(np.empty(0, np.int64), np.empty(0, np.int64))
        if isinstance(rows, range):
            return cls(np.array([rows.start], np.int64), np.array([rows.stop], np.int64))
        rows = np.asarray(rows) if isinstance(rows, Bitset) else np.sort(rows)
        gaps = np.diff(rows) > 1
        return cls(rows[np.append(True, gaps)], rows[np.append(gaps, True)] + 1)

    @classmethod
    def outside(cls, starts: np.ndarray, stops: np.ndarray) -> "Ranges":
        """The ranges that none of these covers. They may overlap, and come in any order."""
        first, last = np.append(-_FAR, np.sort(stops)), np.append(np.sort(starts), _FAR)
        return cls(first[first < last], last[first < last])

    def intersect(self, other: "Ranges") -> tuple["Ranges", np.ndarray]:
        """The overlaps, and for each the number of the range in `self` that it is part of."""
        first = other.stops.searchsorted(self.starts, "right")
        counts = np.maximum(other.starts.searchsorted(self.stops) - first, 0) * (self.starts < self.stops)
        own = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(own)) + (first - (counts.cumsum() - counts))[own]
        starts = np.maximum(self.starts[own], other.starts[theirs])
        return Ranges(starts, np.minimum(self.stops[own], other.stops[theirs])), own

    def cut_at(self, rows: np.ndarray) -> "Ranges":
        """The same rows, with a new range starting at each of these ascending rows."""
        return self.intersect(Ranges(np.append(-_FAR, rows), np.append(rows, _FAR)))[0] if len(rows) else self

    def around(self, rows: np.ndarray) -> "Ranges":
        """The range that holds each row. Every row must be in one."""
        places = self.stops.searchsorted(rows, "right")
        return Ranges(self.starts[places], self.stops[places])

    def touch(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Whether each of the given ranges has a row in one of these."""
        following = np.append(self.starts, _FAR)[self.stops.searchsorted(starts, "right")]
        touched: np.ndarray = np.maximum(following, starts) < stops
        return touched
