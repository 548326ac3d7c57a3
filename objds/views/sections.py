"""Units that are planned once, each from the documents of one section: a few neighbouring shards.

A plan is 32-bit words: those of each section, then four 64-bit numbers for each section, as in `_Table`, and the
number of sections.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from objds.format.digest import digest_of
from objds.progress import progress_bar
from objds.sampling.units import Grouped, RowRuns
from objds.views.base import Items
from objds.views.documents import Documents

# Saved states and cached plans depend on these. A section starts small, and doubles while it pads too much.
_FEWEST_ITEMS, _MOST_ITEMS = 64, 4096
# A section is cached as one, so it must stay small even where a view has few rows in each shard.
_MOST_BYTES = 64 * 2**20


class Planned(NamedTuple):
    items: int
    words: np.ndarray


class _Table(NamedTuple):
    stops: Any
    """For each section, the part after its last."""
    items: Any
    words: Any
    tokens: Any


@dataclass(frozen=True)
class SectionPlanner(ABC):
    room: int
    """The number of tokens that an item holds."""

    @property
    @abstractmethod
    def form(self) -> str:
        """Names the way of planning, with all its settings."""

    @abstractmethod
    def sizes(self, lengths: np.ndarray, documents: Documents, part: int) -> np.ndarray:
        """The number of tokens that each document of this part takes in an item."""

    @abstractmethod
    def plan(self, sizes: np.ndarray, first: int, must_end: bool) -> Planned | None:
        """Plan a section of the documents from number `first` on. None if it should take in more documents."""


class Sections(Items):
    """Units planned by section, and numbered section by section."""

    fills_sections = True

    def __init__(self, documents: Documents, planner: SectionPlanner, title: str) -> None:
        self.documents, self.storage, self._view = documents, documents.storage, documents.view
        self._form = f"{planner.form} {documents.measure}"
        make: Callable[[], Iterator[np.ndarray]] = partial(_words, documents, planner, title)
        self._cached = documents.cached(f"{self._form} {documents.changes()}", make)
        words = self._cached.words
        numbers = np.frombuffer(words[-1 - 8 * int(words[-1]) : -1].tobytes(), "<i8")
        table = _Table(*numbers.reshape(-1, 4).T)
        self.parts, self.edges = np.append(0, table.stops), np.append(0, table.items.cumsum())
        self.firsts = documents.edges[self.parts]
        """The first document of each section, and the one after the last."""
        self._offsets, self._tokens = table.words.cumsum() - table.words, np.append(0, table.tokens.cumsum())

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def tokens(self) -> int:
        return int(self._tokens[-1])

    @property
    def digest(self) -> str:
        return self.digests(self.storage.snapshot.version)[0]

    def digests(self, version: int) -> list[str]:
        bounds = np.stack([self.firsts, self.edges, self._tokens]).astype("<i8")
        outline = digest_of([f"{self._view.digest} {self._form}".encode(), bounds.tobytes()])
        return self.documents.digests(outline, version, int(self.parts[-1]))

    def grouped(self) -> Grouped:
        return Grouped.of_sections(self.documents.shards, self.parts, self.edges)

    def rows_in(self, low: np.ndarray, high: np.ndarray, order: np.ndarray | None) -> RowRuns:
        return self._view.rows_in(
            self.firsts[self.section_of(low)], self.firsts[self.section_of(high - 1) + 1], None
        )

    def before(self, row: int) -> Self:
        """The units before `row`, in whole sections only. Rows appended to the last section give another digest."""
        other: Self = copy.copy(self)
        stop = int(self.firsts.searchsorted(len(self._view.before(row)), "right"))
        other.parts, other.edges, other.firsts = self.parts[:stop], self.edges[:stop], self.firsts[:stop]
        other._view, other._tokens = self._view.select(slice(int(other.firsts[-1]))), self._tokens[:stop]
        return other

    def section_of(self, units: np.ndarray) -> np.ndarray:
        return self.edges[1:].searchsorted(units, "right")


def _words(documents: Documents, planner: SectionPlanner, title: str) -> Iterator[np.ndarray]:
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
                sizes = np.concatenate(held)
                if planned := planner.plan(sizes, int(documents.edges[part + 1]) - len(sizes), must_end):
                    tables.append(_Table(part + 1, planned.items, len(planned.words), tokens))
                    yield planned.words
                    held, tokens, cached_bytes, enough = [], 0, 0, _FEWEST_ITEMS * planner.room
    yield np.array(tables, "<i8").reshape(-1).view("<u4")
    yield np.array([len(tables)], "<u4")
