"""Items that are planned once, each from the documents of one run of neighbouring shards.

A plan is 32-bit words: those of each run, then four 64-bit numbers for each run, as in `_Table`, and the number of
runs.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from objds.cache.plans import CachedPlan
from objds.format.digest import digest_of
from objds.progress import progress_bar
from objds.views.base import Grouped
from objds.views.documents import Documents

# Saved states and cached plans depend on these. A run starts at the fewest items, and doubles while it pads too much.
_FEWEST_ITEMS, _MOST_ITEMS = 64, 4096
# A run is cached as one, so it must stay small even where a view has few rows in each shard.
_MOST_BYTES = 64 * 2**20


class Planned(NamedTuple):
    items: int
    words: np.ndarray


class _Table(NamedTuple):
    stops: Any
    """The part after the run's last."""
    items: Any
    words: Any
    tokens: Any


@dataclass(frozen=True)
class Planner(ABC):
    room: int
    """The tokens that an item holds."""

    @property
    @abstractmethod
    def form(self) -> str:
        """Names the way of planning, with all its settings."""

    @abstractmethod
    def sizes(self, lengths: np.ndarray, documents: Documents, part: int) -> np.ndarray:
        """The room that each document of this part takes."""

    @abstractmethod
    def plan(self, sizes: np.ndarray, must_end: bool) -> Planned | None:
        """None if the run should have more documents."""


class Runs:
    """The items are numbered run by run."""

    def __init__(self, documents: Documents, planner: Planner, title: str) -> None:
        self.documents, self.storage, self._view = documents, documents.storage, documents.view
        self._form, snapshot = f"{planner.form} {documents.measure}", self.storage.snapshot
        # An edit of values leaves its `content` the same, so its last commit counts too.
        key = f"{snapshot.content} {snapshot.log[-1]} {documents.view.digest} {self._form}"
        key = digest_of([key.encode(), documents.edges.astype("<i8").tobytes()])
        make: Callable[[], Iterator[np.ndarray]] = partial(_words, documents, planner, title)
        self._cached = CachedPlan(self.storage.options.cache, snapshot.dataset_id, key, make)
        words = self._cached.words
        numbers = np.frombuffer(words[-1 - 8 * int(words[-1]) : -1].tobytes(), "<i8")
        table = _Table(*numbers.reshape(-1, 4).T)
        self.parts, self.edges = np.append(0, table.stops), np.append(0, table.items.cumsum())
        self.firsts = documents.edges[self.parts]
        """The first document of each run, and the one after the last."""
        self._offsets, self._tokens = table.words.cumsum() - table.words, np.append(0, table.tokens.cumsum())

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def tokens(self) -> int:
        return int(self._tokens[-1])

    @property
    def digest(self) -> str:
        bounds = np.stack([self.firsts, self.edges, self._tokens]).astype("<i8")
        return digest_of([f"{self._view.digest} {self._form}".encode(), bounds.tobytes()])

    def grouped(self) -> Grouped:
        used, shards = np.diff(self.edges) > 0, self.documents.shards[: self.parts[-1]]
        runs = shards[used.repeat(np.diff(self.parts))]
        return Grouped(
            shards[self.parts[:-1][used]],
            self.edges[1:][used],
            None,
            runs if len(runs) > used.sum() else None,
        )

    def before(self, row: int) -> Self:
        """Only whole runs, so rows that were appended to the last one give another digest."""
        other = copy.copy(self)
        stop = int(self.firsts.searchsorted(len(self._view.before(row)), "right"))
        other.parts, other.edges, other.firsts = self.parts[:stop], self.edges[:stop], self.firsts[:stop]
        other._view, other._tokens = self._view.select(slice(int(other.firsts[-1]))), self._tokens[:stop]
        return other

    def run_of(self, items: np.ndarray) -> np.ndarray:
        return self.edges[1:].searchsorted(items, "right")


def _words(documents: Documents, planner: Planner, title: str) -> Iterator[np.ndarray]:
    entries, parts, tables = documents.storage.shards.entries, len(documents.shards), []
    held, tokens, cached_bytes, enough = [], 0, 0, _FEWEST_ITEMS * planner.room
    with progress_bar(title, len(documents), documents.storage.options.progress, "doc") as bar:
        for part, lengths in enumerate(documents.lengths(range(parts))):
            held.append(planner.sizes(lengths, documents, part))
            tokens += int(held[-1].sum())
            cached_bytes += entries[documents.shards[part]].cached_size
            bar.update(len(lengths))
            must_end = (
                part == parts - 1 or tokens >= _MOST_ITEMS * planner.room or cached_bytes >= _MOST_BYTES
            )
            if must_end or tokens >= enough:
                enough = 2 * tokens
                if planned := planner.plan(np.concatenate(held), must_end):
                    tables.append(_Table(part + 1, planned.items, len(planned.words), tokens))
                    yield planned.words
                    held, tokens, cached_bytes, enough = [], 0, 0, _FEWEST_ITEMS * planner.room
    yield np.array(tables, "<i8").reshape(-1).view("<u4")
    yield np.array([len(tables)], "<u4")
