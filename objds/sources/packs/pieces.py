"""Packs: sequences of one length, made of pieces of documents."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.arrays import Column
from objds.views.base import Items


class Pieces(NamedTuple):
    """Those of some packs, in their order. None is empty."""

    rows: np.ndarray
    """The global row of each one's document."""
    lengths: np.ndarray
    """How many tokens that row stores."""
    skips: np.ndarray
    """How many of them come before the piece."""
    counts: np.ndarray
    """How long the piece is. It reaches one past the stored tokens where it ends with `eos`."""
    places: np.ndarray
    """Where it begins, if the packs are laid end to end."""
    filled: np.ndarray
    """For each pack, where its padding begins."""
    strays: np.ndarray | None = None
    """Which lie outside the shards that a loader holds for their pack, and are best read by range."""

    @property
    def stored(self) -> np.ndarray:
        """How long each is without its `eos`."""
        stored: np.ndarray = np.minimum(self.counts, self.lengths - self.skips)
        return stored


class Packs(Items):
    @property
    @abstractmethod
    def tokens(self) -> int:
        """In all packs together, without the padding."""

    @abstractmethod
    def pieces(self, packs: np.ndarray) -> Pieces: ...


def read_pieces(
    storage: RowStorage, plan: Plan, rows: np.ndarray, strays: np.ndarray | None = None
) -> list[Column]:
    if storage.options.index:  # These are no scan, even where the rows follow each other.
        return storage.read_ranged(plan, rows)
    return storage.read(plan, rows, strays=strays)
