"""Packs of whole documents, by best-fit decreasing within runs of shards.

A run's plan is two words for each pack, where its documents are listed and, if it is a full piece of a longer one,
which (from 1); where the list ends; and the list, counted from the run's first document.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from objds.fetching.slices import SequencePlan
from objds.schema import DataAttribute
from objds.sources.packs.pieces import Pieces, read_pieces
from objds.views.documents import Documents
from objds.views.indices import as_indices
from objds.views.intervals import numbers_in
from objds.views.runs import Planned, Planner, Runs

# Saved states and cached plans depend on these.
_FORM = "best_fit 1"
_PADDING_ONE_IN = 200


class BestFit(Runs):
    def __init__(self, documents: Documents, attribute: DataAttribute, length: int, has_eos: bool) -> None:
        super().__init__(documents, _Planner(length, int(has_eos)), "Planning packs")
        self._length, self._eos = length, int(has_eos)
        self._plan = SequencePlan(documents.storage.shards, [attribute])

    def global_rows(self, key: Any) -> np.ndarray:
        return as_indices(key, len(self))

    def pieces(self, packs: np.ndarray) -> Pieces:
        words, length, run = self._cached.words, self._length, self.run_of(packs)
        offsets = self._offsets[run]
        entries = words[(offsets + 2 * (packs - self.edges[run]))[:, None] + np.arange(3)].astype(np.int64)
        listed, nth, counts = entries[:, 0], entries[:, 1], entries[:, 2] - entries[:, 0]
        pack = np.arange(len(packs)).repeat(counts)
        rows = self.documents.view.global_rows(
            words[numbers_in(offsets + listed, counts)] + self.firsts[run][pack]
        )
        lengths = np.asarray(read_pieces(self.storage, self._plan, rows)[0])
        sizes, nth = lengths + self._eos, nth[pack]
        skips = np.where(nth, nth - 1, (sizes - 1) // length) * length
        taken = np.minimum(sizes - skips, length)
        filled = np.add.reduceat(taken, counts.cumsum() - counts)
        gaps = length - filled
        return Pieces(
            rows, lengths, skips, taken, taken.cumsum() - taken + (gaps.cumsum() - gaps)[pack], filled
        )


@dataclass(frozen=True)
class _Planner(Planner):
    eos: int

    @property
    def form(self) -> str:
        return f"{_FORM} {self.room} {self.eos}"

    def sizes(self, lengths: np.ndarray, documents: Documents, part: int) -> np.ndarray:
        sizes: np.ndarray = lengths + self.eos
        return sizes

    def plan(self, sizes: np.ndarray, must_end: bool) -> Planned | None:
        rests = _fitted(np.where(sizes, (sizes - 1) % self.room + 1, 0), self.room)
        if not must_end and rests.padding * _PADDING_ONE_IN > sizes.sum():
            return None
        words = _words(sizes, rests, self.room)
        return Planned(int(words[0]) // 2, words)


class _Fitted(NamedTuple):
    pieces: np.ndarray
    """The indices of the sizes, the largest first, without those of 0."""
    packs: np.ndarray
    """The pack of each of these."""
    padding: int


def _fitted(sizes: np.ndarray, length: int) -> _Fitted:
    """Puts each piece, the largest first, in the fullest pack that has room. Pieces of one size move together."""
    spare = (length - sizes).astype(np.min_scalar_type(length))  # Small types get a radix sort.
    pieces = spare.argsort(kind="stable")[: np.count_nonzero(sizes)]
    ordered = sizes[pieces]
    firsts = np.flatnonzero(np.diff(ordered, prepend=0))
    rooms: list[int] = []
    with_room: dict[int, list[int]] = {}
    placed: list[int] = []
    opened = 0
    for size, count in zip(
        ordered[firsts].tolist(), np.diff(firsts, append=len(pieces)).tolist(), strict=True
    ):
        while count:
            at = bisect_left(rooms, size)
            room = rooms[at] if at < len(rooms) else length
            each = min(room // size, count)
            if room == length:
                chosen = list(range(opened, opened := opened + count // each))
            elif count // each < len(waiting := with_room[room]):
                chosen = waiting[-(count // each) :]
                del waiting[-len(chosen) :]
            else:
                chosen = with_room.pop(rooms.pop(at))
            placed += chosen * each
            count -= len(chosen) * each
            if (room := room - each * size) in with_room:
                with_room[room] += chosen
            elif room:
                with_room[room] = chosen
                insort(rooms, room)
    return _Fitted(pieces, np.array(placed, np.int64), opened * length - int(sizes.sum()))


def _words(sizes: np.ndarray, rests: _Fitted, length: int) -> np.ndarray:
    """A run's plan. Its packs follow their largest pieces' order in the store, so no stretch has only long ones."""
    full = np.maximum(sizes - 1, 0) // length
    of_full = np.arange(len(sizes)).repeat(full)
    listed = np.concatenate([of_full, rests.pieces[rests.packs.argsort(kind="stable")]])
    counts = np.concatenate([np.ones_like(of_full), np.bincount(rests.packs)])
    firsts = counts.cumsum() - counts
    order = listed[firsts].argsort(kind="stable")
    nth = np.zeros_like(counts)
    nth[: len(of_full)] = numbers_in(np.ones_like(full), full)
    counts = counts[order]
    words = np.empty(2 * len(counts) + 1 + len(listed), "<u4")
    head = 2 * len(counts) + 1
    words[:head:2], words[1:head:2] = head + np.append(0, counts.cumsum()), nth[order]
    words[head:] = listed[numbers_in(firsts[order], counts)]
    return words
