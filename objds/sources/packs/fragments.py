"""Packs: sequences of one length, made of fragments of documents."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.arrays import Column
from objds.views.base import Items
from objds.views.documents import Documents
from objds.views.takedown import Takedown
from objds.views.view import View


class Fragments(NamedTuple):
    """The document fragments of some packs, in order, with one entry in each array for each. None is empty."""

    rows: np.ndarray
    """The global row of the fragment's document."""
    lengths: np.ndarray
    """How many tokens that row stores."""
    skips: np.ndarray
    """How many of that row's tokens come before the fragment."""
    counts: np.ndarray
    """How long the fragment is. It reaches one past the stored tokens where it ends with `eos`."""
    places: np.ndarray
    """The fragment's offset, with the packs laid end to end."""
    filled: np.ndarray
    """For each pack, where its padding begins."""

    @property
    def stored(self) -> np.ndarray:
        """Each fragment's length without its `eos`."""
        stored: np.ndarray = np.minimum(self.counts, self.lengths - self.skips)
        return stored


class Packs(Items):
    documents: Documents
    pads_deleted_rows = True

    def sketch(self) -> int | None:
        return self.documents.view.sketch()

    def earlier(self, takedown: Takedown, sketch: int | None) -> Iterator["Packs"]:
        if not takedown.is_compacted:
            yield from map(self.over, self.documents.view.earlier(takedown, sketch))

    @abstractmethod
    def over(self, view: View) -> "Packs":
        """Packs with the same settings, over another view."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """The number of tokens in all packs, without the padding."""

    @abstractmethod
    def fragments(self, packs: np.ndarray, planned: bool) -> Fragments:
        """The fragments of these packs. `planned` is as for `RowStorage.read`."""


def read_fragments(storage: RowStorage, plan: Plan, rows: np.ndarray, planned: bool) -> list[Column]:
    # In index mode, consecutive documents must not be taken for a scan, which would read ahead.
    return storage.read(plan, rows, planned=planned or storage.options.index)
