"""Where everything goes in a batch of packs that are laid end to end."""

from typing import Any, NamedTuple

import numpy as np

from objds.sampling.arrays import numbers_in
from objds.sources.packs.fragments import Fragments


class PackLayout(NamedTuple):
    size: int
    rows: np.ndarray
    places: np.ndarray
    starts: np.ndarray
    """The offsets at which fragments and runs of padding begin. A run of padding counts as one more document."""
    counts: np.ndarray
    eos: np.ndarray
    padding: np.ndarray

    def spread(self, values: np.ndarray, dtype: Any, filler: int) -> np.ndarray:
        """The stored values at their offsets, with `filler` in the gaps.

        They come end to end, or already spaced out.
        """
        gaps = np.concatenate([self.eos, self.padding]) if len(self.padding) else self.eos
        if len(values) < self.size:
            is_stored, stored, values = np.ones(self.size, bool), values, np.empty(self.size, values.dtype)
            is_stored[gaps] = False
            values[is_stored] = stored  # A masked copy that also casts is slower than both apart.
        values = values.astype(dtype, copy=False)
        values[gaps] = filler
        return values

    def alongside(self, values: np.ndarray) -> np.ndarray:
        """Like `spread`, for a column beside the tokens. An `eos` gets the value of its document's last token."""
        spread = self.spread(values, values.dtype, 0)
        following = np.setdiff1d(self.eos, self.places, assume_unique=True)
        spread[following] = spread[following - 1]
        return spread

    def positions(self, length: int) -> np.ndarray:
        """The position ids, a row for each pack, in the narrowest type that holds them."""
        dtype = np.min_scalar_type(length - 1)
        positions: np.ndarray = (self.starts % length).astype(dtype).repeat(self.counts).reshape(-1, length)
        np.subtract(np.arange(length, dtype=dtype), positions, out=positions)
        return positions

    def restarting_at(self, places: np.ndarray) -> "PackLayout":
        """The same layout, with a new document starting at each of these offsets."""
        starts = np.union1d(self.starts, places)
        return self._replace(starts=starts, counts=np.diff(starts, append=self.size))

    def row_of_each(self) -> np.ndarray:
        rows = np.full(len(self.starts), -1)
        rows[self.starts.searchsorted(self.places)] = self.rows
        return rows.repeat(self.counts)


def layout_of(fragments: Fragments, length: int) -> PackLayout:
    total, stored = len(fragments.filled) * length, fragments.stored
    eos = (fragments.places + stored)[stored < fragments.counts]
    starts, counts, padding = fragments.places, fragments.counts, eos[:0]
    if len(padded := (fragments.filled < length).nonzero()[0]):
        firsts = padded * length + fragments.filled[padded]
        padding = numbers_in(firsts, length - fragments.filled[padded])
        edges = np.concatenate([fragments.places, firsts, [total]])
        edges.sort()
        starts, counts = edges[:-1], edges[1:] - edges[:-1]
    return PackLayout(total, fragments.rows, fragments.places, starts, counts, eos, padding)
