"""Batches of rows of similar lengths, each within a budget of tokens that counts its padding.

A section's rows are sorted by group and length, and cut into batches. Rows whose lengths differ by under 1 in 32 form
a band, and change places in every epoch. So the batches are new each time, and their number and sizes stay the same.
With weights, slots that draw a row take the place of the rows.

A section's plan is: where each batch begins among the sorted rows, and where the last ends; the sorted rows, counted
from the section's first; and the edges of the bands, after their number.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from objds.errors import DataError
from objds.format.digest import digest_of
from objds.loading.batchers.lengths import Budget
from objds.sampling.arrays import edges_of_equal, numbers_in
from objds.sampling.permutation import Ints, Permutations, keys_at
from objds.sampling.units import Drawn
from objds.sampling.weighted import Slots
from objds.views.documents import Documents
from objds.views.sections import Planned, SectionPlanner, Sections

# Saved states and cached plans depend on these.
_FORM, BAND_KEYS = "budget 1", 2**33
_BAND_BITS = 6
_GOOD_PADDING, _MOST_PADDING = 0.035, 0.049
_FEWEST_BATCHES_A_GROUP = 4


class Budgets(Sections):
    def __init__(
        self, documents: Documents, budget: Budget, groups: Ints | None, weights: Ints | None
    ) -> None:
        """`groups` and `weights` are in the documents' order. Weights are in fixed point, as `RowWeights.lengths`."""
        super().__init__(documents, _Planner(budget.room, budget, groups, weights), "Planning batches")
        self.most_items, self._slots, self._first_slots = budget.room, None, self.firsts
        if weights is not None:
            sizes, starts = np.diff(self.firsts), self._offsets + np.diff(self.edges) + 1
            self._sorted = self._cached.words[numbers_in(starts, sizes)] + self.firsts[:-1].repeat(sizes)
            segments = (
                self.firsts
                if groups is None
                else np.union1d(self.firsts, edges_of_equal(groups[self._sorted]))
            )
            self._slots = Slots(weights[self._sorted], segments)
            self._first_slots = self._slots.edges[segments.searchsorted(self.firsts)]

    @property
    def item_count(self) -> int:
        return int(self._first_slots[-1])

    def expand(self, units: Ints, seed: int, epoch: int) -> Drawn:
        section = self.section_of(units)
        words, offsets, firsts = self._cached.words, self._offsets[section], self._first_slots[section]
        bounds = words[(offsets + units - self.edges[section])[:, None] + np.arange(2)].astype(np.int64)
        count, sizes = self.edges[section + 1] - self.edges[section], bounds[:, 1] - bounds[:, 0]
        places, batch = numbers_in(bounds[:, 0], sizes), np.arange(len(units)).repeat(sizes)
        places = shuffled_in_bands(places + firsts[batch], self._bands(section, count), seed, epoch)
        if self._slots is None:
            numbers = words[(offsets + count + 1 - firsts)[batch] + places] + firsts[batch]
        else:
            numbers = self._sorted[self._slots.draw(places, seed, epoch)]
        return Drawn(numbers if self.documents.order is None else self.documents.order[numbers], sizes)

    def _bands(self, section: Ints, count: Ints) -> Ints:
        """The edges of the bands in these sections, which have `count` batches."""
        words = self._cached.words
        sections, which = np.unique(section, return_index=True)
        at = self._offsets[sections] + count[which] + 1 + self.firsts[sections + 1] - self.firsts[sections]
        counts = words[at].astype(np.int64)
        edges: Ints = words[numbers_in(at + 1, counts)] + self._first_slots[sections].repeat(counts)
        return edges


def shuffled_in_bands(places: Ints, edges: Ints, seed: int, epoch: int) -> Ints:
    """Where each place goes in this epoch's shuffle, which keeps it in its band between two of the `edges`."""
    band = edges.searchsorted(places, "right")
    starts = edges[band - 1]
    bands = Permutations(edges[band] - starts, keys_at(starts, BAND_KEYS, seed, epoch))
    moved: Ints = starts + bands.apply(np.arange(len(places)), places - starts)
    return moved


@dataclass(frozen=True)
class _Planner(SectionPlanner):
    budget: Budget
    groups: Ints | None
    weights: Ints | None

    @property
    def form(self) -> str:
        arrays = {"groups": self.groups, "weights": self.weights}
        given = [
            f"{name} {digest_of([one.astype('<i8').data])}" for name, one in arrays.items() if one is not None
        ]
        rows = [f"rows {self.budget.max_rows}"] * (self.budget.max_rows is not None)
        return " ".join([f"{_FORM} {self.room} {self.budget.multiple}", *rows, *given])

    def sizes(self, lengths: np.ndarray, documents: Documents, part: int) -> np.ndarray:
        budget = self.budget
        sizes: np.ndarray = np.maximum(lengths + -lengths % budget.multiple, budget.multiple)
        if sizes[worst := int(sizes.argmax())] > self.room:
            length, padded = budget.shown(int(lengths[worst])), budget.shown(int(sizes[worst]))
            raise DataError(
                f"{documents.named_row(int(documents.edges[part]) + worst)} has the length {length}"
                f"{f', padded to {padded}' * (padded != length)}, which is over max_tokens={budget.given:,}"
                f"{f' for {budget.columns} columns of that length' * (budget.columns > 1)}. "
                "Raise that, or select only the rows whose lengths() fit."
            )
        return sizes

    def plan(self, sizes: np.ndarray, first: int, must_end: bool) -> Planned | None:
        longest, own = int(sizes.max()), slice(first, first + len(sizes))
        # Small types get a radix sort.
        order = (longest - sizes).astype(np.min_scalar_type(longest)).argsort(kind="stable")
        segments = np.array([0, len(sizes)])
        if self.groups is not None:
            order = order[self.groups[own][order].argsort(kind="stable")]
            segments = edges_of_equal(self.groups[own][order])
        ordered = sizes[order]
        if self.weights is not None:
            slots = Slots(self.weights[own][order], segments)
            ordered, segments = ordered[slots.first_rows()], np.unique(slots.edges)
        shifts = np.maximum(np.frexp(ordered)[1] - _BAND_BITS, 0)
        bands = np.union1d(edges_of_equal(ordered >> shifts << shifts), segments)
        sums, waste = np.append(0, ordered.cumsum()), self.room
        while True:
            cuts, padded = [0], 0
            for start, stop in pairwise(bands.searchsorted(segments).tolist()):
                padded += self._cut(
                    cuts, bands[start : stop + 1].tolist(), ordered[bands[start:stop]].tolist(), sums, waste
                )
            if padded - sums[-1] <= padded * (_MOST_PADDING if must_end else _GOOD_PADDING):
                break
            if not must_end:
                return None
            waste = waste * 3 // 4  # Too few rows are alike, so the batches that pad most end early.
        # Each group's last batch is partly empty.
        if not must_end and len(cuts) <= _FEWEST_BATCHES_A_GROUP * max(1, len(segments) - 1):
            return None
        return Planned(len(cuts) - 1, np.concatenate([cuts, order, [len(bands)], bands]).astype("<u4"))

    def _cut(self, cuts: list[int], bands: list[int], widths: list[int], sums: Ints, waste: int) -> int:
        """Append the ends of one group's batches to `cuts`, and return the most tokens that they take with padding.

        A batch reaches past its first band only while its padding stays within `waste`.
        """
        padded = 0
        for stop, width in zip(bands[1:], widths, strict=True):
            if (first := cuts[-1]) < stop:
                rows = min(self.room // width, self.budget.max_rows or self.room)
                cuts += range(first + rows, stop, rows)
                start = cuts[-1]
                end = min(start + rows, bands[-1])
                if waste < self.room:
                    ends = np.arange(stop + 1, end + 1)
                    end = stop + bisect_right(
                        ((ends - start) * width - sums[ends] + sums[start]).tolist(), waste
                    )
                cuts.append(end)
                padded += (end - first) * width
        return padded
