"""Where everything goes in a batch of packs that are laid end to end."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from objds.sources.packs.pieces import Pieces
from objds.views.intervals import numbers_in


class Layout(NamedTuple):
    size: int
    pieces: slice
    """Which of all the lines' pieces are its own."""
    rows: np.ndarray
    places: np.ndarray
    starts: np.ndarray
    """Those of its pieces and its stretches of padding. Each of the latter counts as one more document."""
    counts: np.ndarray
    eos: np.ndarray
    padding: np.ndarray

    def spread(self, values: np.ndarray, dtype: Any, filler: int) -> np.ndarray:
        """The stored values in their places. They come end to end, or with anything in their gaps."""
        gaps = np.concatenate([self.eos, self.padding]) if len(self.padding) else self.eos
        if len(values) < self.size:
            is_stored, stored, values = np.ones(self.size, bool), values, np.empty(self.size, values.dtype)
            is_stored[gaps] = False
            values[is_stored] = stored  # A masked copy that also casts is slower than both apart.
        values = values.astype(dtype, copy=False)
        values[gaps] = filler
        return values

    def alongside(self, values: np.ndarray) -> np.ndarray:
        """An `eos` gets the value of the token before it, if that is its document's."""
        spread = self.spread(values, values.dtype, 0)
        following = np.setdiff1d(self.eos, self.places, assume_unique=True)
        spread[following] = spread[following - 1]
        return spread

    def positions(self) -> np.ndarray:
        positions: np.ndarray = self.starts.repeat(self.counts)
        np.subtract(_counting(self.size), positions, out=positions)
        return positions

    def row_of_each(self) -> np.ndarray:
        rows = np.full(len(self.starts), -1)
        rows[self.starts.searchsorted(self.places)] = self.rows
        return rows.repeat(self.counts)


def layouts_of(pieces: Pieces, length: int, lines: int) -> Iterator[Layout]:
    """For packs that make up so many batches of one size."""
    total, stored = len(pieces.filled) * length, pieces.stored
    eos = (pieces.places + stored)[stored < pieces.counts]
    starts, counts, padding = pieces.places, pieces.counts, eos[:0]
    if len(padded := (pieces.filled < length).nonzero()[0]):
        firsts = padded * length + pieces.filled[padded]
        padding = numbers_in(firsts, length - pieces.filled[padded])
        edges = np.concatenate([pieces.places, firsts, [total]])
        edges.sort()
        starts, counts = edges[:-1], edges[1:] - edges[:-1]
    if lines == 1:
        yield Layout(total, slice(None), pieces.rows, pieces.places, starts, counts, eos, padding)
        return
    size, marks = total // lines, (pieces.places, starts, eos, padding)
    cuts = (
        [slice(*pair) for pair in pairwise(one.searchsorted(range(0, total + 1, size)).tolist())]
        for one in marks
    )
    places, starts, eos, padding = (one % size for one in marks)
    for own, some, ends, gaps in zip(*cuts, strict=True):
        yield Layout(
            size, own, pieces.rows[own], places[own], starts[some], counts[some], eos[ends], padding[gaps]
        )


@lru_cache(maxsize=4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.int64)
