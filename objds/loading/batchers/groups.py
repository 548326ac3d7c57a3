"""Batches of a fixed size that each hold one group.

A group's items are cut into batches in stored order, so only its last batch is short. Within a section of shards,
they change places in every epoch. A batch belongs to the section in which it begins.
"""

from functools import cached_property

import numpy as np

from objds.format.digest import digest_of
from objds.loading.batchers.budgets import shuffled_in_bands
from objds.sampling.arrays import edges_of_equal, numbers_in
from objds.sampling.permutation import Ints
from objds.sampling.units import Drawn, Grouped, RowRuns, Units
from objds.sampling.weighted import Slots
from objds.views.base import Items

# Saved states depend on these. A section is cached as one, and few batches should reach out of theirs.
_BATCHES_A_GROUP, _MOST_BYTES = 8, 256 * 2**20


class Groups(Units):
    fills_sections = True

    def __init__(self, items: Items, keys: Ints, weights: Ints | None, batch_size: int, whole: bool) -> None:
        """`keys` and `weights` are for the items ordered by shard. With `whole`, short batches are left out."""
        self.storage, self._items, self._by_shard = items.storage, items, items.grouped()
        self._keys, self._weights, self.most_items, self._whole = keys, weights, batch_size, whole
        self._sorted = keys.argsort(kind="stable")
        groups = edges_of_equal(keys[self._sorted])
        self._bounds = self._section_bounds(_BATCHES_A_GROUP * batch_size * (len(groups) - 1))
        self._section_ends = np.append(0, self._by_shard.ends)[self._bounds[1:]]
        self._slots, places = None, self._sorted
        if weights is not None:
            self._slots = Slots(weights[self._sorted], groups)
            places, groups = places[self._slots.first_rows()], self._slots.edges
        sections = self._section_ends.searchsorted(places, "right")
        self._bands = np.union1d(edges_of_equal(sections), groups)

        sizes = np.diff(groups)
        batches = sizes // batch_size if whole else -(-sizes // batch_size)
        starts = numbers_in(np.zeros_like(batches), batches) * batch_size + groups[:-1].repeat(batches)
        by_place = places[starts].argsort(kind="stable")
        self._counts = np.minimum(groups[1:].repeat(batches) - starts, batch_size)[by_place]
        self._starts, self._sections = starts[by_place], sections[starts[by_place]]

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def item_count(self) -> int:
        return int(self._counts.sum())

    @cached_property
    def digest(self) -> str:
        arrays = [self._sorted, self._bands, self._starts, self._counts]
        arrays += [] if self._weights is None else [self._weights]
        return digest_of(
            [f"groups {self._items.digest}".encode(), *(one.astype("<i8").data for one in arrays)]
        )

    def grouped(self) -> Grouped:
        edges = self._sections.searchsorted(np.arange(len(self._bounds)))
        shards = self._by_shard
        if shards.sections is None:
            return Grouped.of_sections(shards.shards, self._bounds, edges)
        firsts = np.append(shards.sections.searchsorted(shards.shards), len(shards.sections))
        return Grouped.of_sections(shards.sections, firsts[self._bounds], edges)

    def rows_in(self, low: Ints, high: Ints, order: Ints | None) -> RowRuns:
        """The rows of these batches' sections. The few that a batch has beyond its section are read by range."""
        edges = np.append(0, self._section_ends)
        return self._items.rows_in(
            edges[self._sections[low]], edges[self._sections[high - 1] + 1], self._by_shard.order
        )

    def before(self, row: int) -> "Groups":
        earlier = self._items.before(row)
        weights = None if self._weights is None else self._weights[: len(earlier)]
        return Groups(earlier, self._keys[: len(earlier)], weights, self.most_items, self._whole)

    def expand(self, units: Ints, seed: int, epoch: int) -> Drawn:
        counts = self._counts[units]
        slots = shuffled_in_bands(numbers_in(self._starts[units], counts), self._bands, seed, epoch)
        places = self._sorted[slots if self._slots is None else self._slots.draw(slots, seed, epoch)]
        return Drawn(self._by_shard.units(places), counts)

    def _section_bounds(self, enough: int) -> Ints:
        """Where each section begins among the items' shards, and where the last ends."""
        sizes = np.array([one.cached_size for one in self.storage.snapshot.shards], np.int64)
        counts, bounds, items, held = np.diff(self._by_shard.ends, prepend=0).tolist(), [0], 0, 0
        for number, (count, size) in enumerate(
            zip(counts, self._by_shard.totals(sizes).tolist(), strict=True), 1
        ):
            items, held = items + count, held + size
            if items >= enough or held >= _MOST_BYTES or number == len(counts):
                bounds.append(number)
                items = held = 0
        return np.array(bounds)
