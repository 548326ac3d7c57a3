"""Batches of rows of similar lengths, each within a budget of tokens that counts its padding.

A run's rows are sorted by length, and cut into batches. Rows whose lengths differ by under 1 in 32 are a *band*, and
change places in every epoch. So the batches are new each time, and their number and sizes stay the same.

A run's plan is: where each batch begins among the sorted rows, and where the last ends; the sorted rows, counted
from the run's first; and the edges of the bands, after their number.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError
from objds.sampling.permutation import Ints, Permutations, keys_at
from objds.schema import DataAttribute
from objds.views.documents import Documents
from objds.views.intervals import numbers_in
from objds.views.runs import Planned, Planner, Runs
from objds.views.view import View

MOST_TOKENS = 2**31 - 1

# Saved states and cached plans depend on these.
_FORM, _BANDS = "budget 1", 2**33
_BAND_BITS = 6
_GOOD_PADDING, _MOST_PADDING = 0.035, 0.049


class Budgets(Runs):
    def __init__(self, view: View, max_tokens: int, length: Any, multiple_of: int) -> None:
        self.max_tokens = whole_number("max_tokens", max_tokens, 1, MOST_TOKENS)
        planner = _Planner(self.max_tokens, whole_number("multiple_of", multiple_of, 1, self.max_tokens))
        super().__init__(Documents(view, _checked_length(view, length)), planner, "Planning batches")
        self._given = view

    def global_rows(self, key: Any) -> np.ndarray:
        """Of the view's own indices, which is what batches hold."""
        return self._given.global_rows(key)

    def batches(self, numbers: Ints, seed: int, epoch: int) -> tuple[Ints, Ints]:
        """The view's indices in these batches, end to end, and how many each has."""
        run = self.run_of(numbers)
        words, offsets, firsts = self._cached.words, self._offsets[run], self.firsts[run]
        bounds = words[(offsets + numbers - self.edges[run])[:, None] + np.arange(2)].astype(np.int64)
        count, sizes = self.edges[run + 1] - self.edges[run], bounds[:, 1] - bounds[:, 0]
        places, batch = numbers_in(bounds[:, 0], sizes), np.arange(len(numbers)).repeat(sizes)
        starts, stops = self._bands(run, count, places, batch)
        bands = Permutations(stops - starts, keys_at(firsts[batch] + starts, _BANDS, seed, epoch))
        places = starts + bands.apply(np.arange(len(places)), places - starts)
        indices = words[(offsets + count + 1)[batch] + places] + firsts[batch]
        return indices if self.documents.order is None else self.documents.order[indices], sizes

    def _bands(self, run: Ints, count: Ints, places: Ints, batch: Ints) -> tuple[Ints, Ints]:
        """Where the band of each place begins and ends."""
        words, firsts = self._cached.words, self.firsts[run]
        runs, which = np.unique(run, return_index=True)
        at = self._offsets[runs] + count[which] + 1 + self.firsts[runs + 1] - firsts[which]
        counts = words[at].astype(np.int64)
        edges = words[numbers_in(at + 1, counts)] + firsts[which].repeat(counts)
        own = firsts[batch]
        band = edges.searchsorted(places + own, "right")
        return edges[band - 1] - own, edges[band] - own


@dataclass(frozen=True)
class _Planner(Planner):
    multiple: int

    @property
    def form(self) -> str:
        return f"{_FORM} {self.room} {self.multiple}"

    def sizes(self, lengths: np.ndarray, documents: Documents, part: int) -> np.ndarray:
        sizes: np.ndarray = np.maximum(lengths + -lengths % self.multiple, self.multiple)
        if sizes[worst := int(sizes.argmax())] > self.room:
            number = int(documents.edges[part]) + worst
            index = number if documents.order is None else int(documents.order[number])
            row = int(documents.view.global_rows(number)[0])
            raise DataError(
                f"Row {index}{f' (global row {row})' * (row != index)} has the length {lengths[worst]:,}"
                f"{f', padded to {sizes[worst]:,}' * bool(sizes[worst] != lengths[worst])}, which is over "
                f"max_tokens={self.room:,}. Raise that, or select only the rows whose lengths() fit."
            )
        return sizes

    def plan(self, sizes: np.ndarray, must_end: bool) -> Planned | None:
        longest = int(sizes.max())
        # Small types get a radix sort.
        order = (longest - sizes).astype(np.min_scalar_type(longest)).argsort(kind="stable")
        ordered = sizes[order]
        shifts = np.maximum(np.frexp(ordered)[1] - _BAND_BITS, 0)
        bands = np.flatnonzero(np.diff(ordered >> shifts << shifts, prepend=0, append=0))
        sums = np.append(0, ordered.cumsum())
        waste = self.room
        while True:
            cuts, padded = _cuts(bands.tolist(), ordered[bands[:-1]].tolist(), sums, self.room, waste)
            if padded - sums[-1] <= padded * (_MOST_PADDING if must_end else _GOOD_PADDING):
                words = np.concatenate([cuts, order, [len(bands)], bands]).astype("<u4")
                return Planned(len(cuts) - 1, words)
            if not must_end:
                return None
            waste = waste * 3 // 4  # Too few rows are alike, so the batches that pad most end early.


def _cuts(bands: list[int], widths: list[int], sums: Ints, room: int, waste: int) -> tuple[list[int], int]:
    """Where batches begin, and the most that they take with their padding.

    A batch reaches past its first band only while its padding stays within `waste`.
    """
    cuts, padded = [0], 0
    for stop, width in zip(bands[1:], widths, strict=True):
        if (first := cuts[-1]) < stop:
            cuts += range(first + room // width, stop, room // width)
            start = cuts[-1]
            end = min(start + room // width, bands[-1])
            if waste < room:
                ends = np.arange(stop + 1, end + 1)
                end = stop + bisect_right(((ends - start) * width - sums[ends] + sums[start]).tolist(), waste)
            cuts.append(end)
            padded += (end - first) * width
    return cuts, padded


def _checked_length(view: View, length: Any) -> DataAttribute | np.ndarray:
    if isinstance(length, str):
        varying = {one.name: one for one in view.storage.snapshot.schema if one.varies}
        if length not in varying:
            raise ConfigError(
                f"length names a variable-length attribute, one of {list(varying)}, and not {length!r:.80}."
            )
        return varying[length]
    try:
        lengths = np.asarray(length)
    except (TypeError, ValueError, RuntimeError):
        lengths = np.asarray(None)
    if lengths.shape != (len(view),) or lengths.dtype.kind not in "iu" or lengths.min(initial=0) < 0:
        raise ConfigError(
            f"With max_tokens, length is the name of a variable-length attribute, or a whole number from 0 up for "
            f"each of the {len(view):,} rows, not {length!r:.80}."
        )
    bounded: np.ndarray = np.minimum(lengths, np.float64(2**52)).astype(np.int64)  # So that none wraps.
    return bounded
