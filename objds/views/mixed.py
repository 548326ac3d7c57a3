"""The items of several sources, numbered end to end."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.format.digest import digest_of
from objds.sampling.blend import Blend, Schedule
from objds.views.base import Items
from objds.views.indices import as_indices
from objds.views.weights import Weights, schedule_of

_TICKETS = 2**48


class MixedItems:
    """A *ticket* names one item of one source, and is what a mix has for a global row.

    Where each item comes once, tickets are the mix's own indices. With weights, its indices count draws instead,
    so tickets lie beyond them all; a sampler hands them to the mix like any index.
    """

    def __init__(self, sources: Mapping[str, Items], weights: Weights | None, length: int | None) -> None:
        self.names, self.sources = list(sources), list(sources.values())
        self.sizes = [len(one) for one in self.sources]
        if not all(self.sizes):
            raise ConfigError(f"The source {self.names[self.sizes.index(0)]!r} is empty. Leave it out.")
        total = sum(self.sizes)
        self._length = total if length is None else whole_number("length", length, 1, _TICKETS)
        self.each_once = weights is None and length is None
        self.schedule: Schedule = (
            [(0, [Fraction(size, total) for size in self.sizes])]
            if weights is None
            else schedule_of(weights, self.names)
        )
        self.starts = np.cumsum([0, *self.sizes]) + (0 if self.each_once else _TICKETS)
        """The first ticket of each source."""

    def __len__(self) -> int:
        return self._length

    @cached_property
    def digest(self) -> str:
        """Of the names and weights, and not of the sources' items."""
        return digest_of([repr([self.names, None if self.each_once else self.schedule]).encode()])[:16]

    @cached_property
    def largest_shares(self) -> np.ndarray:
        largest: np.ndarray = np.array([shares for _, shares in self.schedule], np.float64).max(axis=0)
        return largest

    def counts(self, drawn: int) -> list[int]:
        """How many of the first so many items each source gives."""
        return Blend(self.schedule).counts(drawn)

    def global_rows(self, key: Any) -> np.ndarray:
        if self.each_once:
            return as_indices(key, self._length)
        if _are_tickets(key):
            return as_indices(key, int(self.starts[-1]))
        # For other loaders: the first epoch's draws, source by source, each spread evenly over its items.
        indices, counts = as_indices(key, self._length), self._first_counts
        sources = np.cumsum(counts).searchsorted(indices, "right")
        within, sizes = indices - (np.cumsum(counts) - counts)[sources], np.diff(self.starts)[sources]
        places = np.minimum(((within + 0.5) * (sizes / counts[sources])).astype(np.int64), sizes - 1)
        tickets: np.ndarray = self.starts[sources] + places
        return tickets

    def source_of(self, tickets: np.ndarray) -> np.ndarray:
        sources: np.ndarray = self.starts.searchsorted(tickets, "right") - 1
        return sources

    def parts(self, tickets: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each source that these tickets name, where it occurs among them, and the indices of its items."""
        for source, places in by_value(self.source_of(tickets)) if len(tickets) else [(0, tickets)]:
            yield source, places, tickets.take(places) - self.starts[source]

    @cached_property
    def _first_counts(self) -> np.ndarray:
        return np.array(self.counts(self._length))


def by_value(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each of some small numbers once, with the places that have it."""
    counts = np.bincount(numbers)
    # NumPy sorts 16 bits by counting, which is several times quicker.
    order = (numbers.astype(np.uint16) if len(counts) <= 2**16 else numbers).argsort(kind="stable")
    start, values = 0, counts.nonzero()[0]
    for value, count in zip(values.tolist(), counts[values].tolist(), strict=True):
        yield value, order[start : (start := start + count)]


def _are_tickets(key: Any) -> bool:
    numbers = np.asarray(key if isinstance(key, int | np.integer | list | np.ndarray) else -1)
    return numbers.dtype.kind in "iu" and bool(numbers.size) and bool(numbers.min() >= _TICKETS)
