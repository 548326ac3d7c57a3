"""Packs of whole documents, by best-fit decreasing within sections of shards.

A section's plan is an array of integers, in this order:
- two for each pack: where its documents begin in the list below and, if the pack is one full-length fragment of a
  longer document, that fragment's number (from 1);
- where the list ends;
- the list of documents, numbered from the section's first.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.errors import DataError
from objds.fetching.slices import SequencePlan
from objds.sampling.arrays import numbers_in
from objds.schema import DataAttribute
from objds.sources.packs.fragments import Fragments, Packs, read_fragments
from objds.views.documents import Documents
from objds.views.sections import Planned, SectionPlanner, Sections
from objds.views.view import View

# Saved states and cached plans depend on these.
_FORM = "best_fit 1"
_PADDING_ONE_IN = 200

Overflow: TypeAlias = Literal["split", "truncate", "drop"]


class BestFit(Sections, Packs):
    def __init__(
        self,
        documents: Documents,
        attribute: DataAttribute,
        length: int,
        has_eos: bool,
        overflow: Overflow | None,
    ) -> None:
        """Without an `overflow`, a document that is longer than a pack is refused."""
        super().__init__(documents, _Planner(length, int(has_eos), overflow), "Planning packs")
        self._length, self._eos, self._splits = length, int(has_eos), overflow == "split"
        self._plan = SequencePlan(documents.storage.shards, [attribute])
        self._overflow = overflow
        if overflow is None:
            self._require_whole_documents()

    def over(self, view: View) -> "BestFit":
        (attribute,) = self._plan.attributes
        return BestFit(Documents(view, attribute), attribute, self._length, bool(self._eos), self._overflow)

    def _require_whole_documents(self) -> None:
        words, counts = self._cached.words, np.diff(self.edges)
        for section, (offset, count) in enumerate(zip(self._offsets.tolist(), counts.tolist(), strict=True)):
            if len(cut := np.flatnonzero(words[offset + 1 : offset + 2 * count : 2])):
                number = int(self.firsts[section] + words[offset + int(words[offset + 2 * cut[0]])])
                raise DataError(
                    f"{self.documents.named_row(number)} is longer{', with its eos,' * self._eos} than a pack of "
                    f"{self._length:,}, and cutting it could part an answer from its prompt. Use longer packs, or "
                    'pass overflow="drop" to leave such rows out, "truncate" to keep their start, or "split".'
                )

    def fragments(self, packs: np.ndarray, planned: bool) -> Fragments:
        words, length, section = self._cached.words, self._length, self.section_of(packs)
        offsets = self._offsets[section]
        entries = words[(offsets + 2 * (packs - self.edges[section]))[:, None] + np.arange(3)].astype(
            np.int64
        )
        listed, nth, counts = entries[:, 0], entries[:, 1], entries[:, 2] - entries[:, 0]
        pack = np.arange(len(packs)).repeat(counts)
        rows = self.documents.view.global_rows(
            words[numbers_in(offsets + listed, counts)] + self.firsts[section][pack]
        )
        lengths = np.asarray(read_fragments(self.storage, self._plan, rows, planned)[0])
        sizes, nth = lengths + self._eos, nth[pack]
        skips = np.where(nth, nth - 1, (sizes - 1) // length) * (length * self._splits)
        taken = np.minimum(sizes - skips, length)
        filled = np.add.reduceat(taken, counts.cumsum() - counts)
        gaps = length - filled
        return Fragments(
            rows, lengths, skips, taken, taken.cumsum() - taken + (gaps.cumsum() - gaps)[pack], filled
        )


@dataclass(frozen=True)
class _Planner(SectionPlanner):
    eos: int
    overflow: Overflow | None

    @property
    def form(self) -> str:
        return f"{_FORM} {self.room} {self.eos}" + f" {self.overflow}" * (
            self.overflow in ("truncate", "drop")
        )

    def sizes(self, lengths: np.ndarray, documents: Documents, part: int) -> np.ndarray:
        sizes: np.ndarray = lengths + self.eos
        if self.overflow == "truncate":
            sizes = np.minimum(sizes, self.room)
        return np.where(sizes > self.room, 0, sizes) if self.overflow == "drop" else sizes

    def plan(self, sizes: np.ndarray, first: int, must_end: bool) -> Planned | None:
        rests = _fitted(np.where(sizes, (sizes - 1) % self.room + 1, 0), self.room)
        if not must_end and rests.padding * _PADDING_ONE_IN > sizes.sum():
            return None
        words = _words(sizes, rests, self.room)
        return Planned(int(words[0]) // 2, words)


class _Fitted(NamedTuple):
    fragments: np.ndarray
    """The indices of the sizes, the largest first, without those of 0."""
    packs: np.ndarray
    """The pack that each of those fragments goes in."""
    padding: int


def _fitted(sizes: np.ndarray, length: int) -> _Fitted:
    """Puts each fragment, the largest first, in the fullest pack that has room. Fragments of one size move together."""
    spare = (length - sizes).astype(np.min_scalar_type(length))  # Small types get a radix sort.
    fragments = spare.argsort(kind="stable")[: np.count_nonzero(sizes)]
    ordered = sizes[fragments]
    firsts = np.flatnonzero(np.diff(ordered, prepend=0))
    rooms: list[int] = []
    with_room: dict[int, list[int]] = {}
    placed: list[int] = []
    opened = 0
    for size, count in zip(
        ordered[firsts].tolist(), np.diff(firsts, append=len(fragments)).tolist(), strict=True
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
    return _Fitted(fragments, np.array(placed, np.int64), opened * length - int(sizes.sum()))


def _words(sizes: np.ndarray, rests: _Fitted, length: int) -> np.ndarray:
    """A section's plan. Packs are in the stored order of their largest fragments, so long ones aren't bunched."""
    full = np.maximum(sizes - 1, 0) // length
    of_full = np.arange(len(sizes)).repeat(full)
    listed = np.concatenate([of_full, rests.fragments[rests.packs.argsort(kind="stable")]])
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
