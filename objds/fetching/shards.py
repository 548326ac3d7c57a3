"""The shards of one version, and which of them holds each global row."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from objds.format.arrays import StoredArray, stored_arrays
from objds.format.entries import Shard
from objds.format.layout import Layout, kind_of
from objds.format.links.sources import NO_SOURCES, Sources
from objds.sampling.arrays import Bins
from objds.sampling.units import RowRuns
from objds.schema import DataAttribute, Schema
from objds.store import Store


class Run(NamedTuple):
    """Neighbouring entries that store the same arrays."""

    stop: int
    arrays: tuple[StoredArray, ...]
    places: dict[int, int]
    """A map from the arrays' numbers in the dataset to their numbers in these entries."""


class ShardSet:
    def __init__(
        self,
        store: Store,
        schema: Schema,
        entries: list[Shard],
        sources: Sources = NO_SOURCES,
        runs: Sequence[Run] = (),
    ) -> None:
        """Without `runs`, every entry holds all attributes."""
        self.store, self.entries, self.sources = store, entries, sources
        self.arrays = stored_arrays(schema)
        self.runs = runs or [Run(len(entries), self.arrays, {one: one for one in range(len(self.arrays))})]
        self._stops = [run.stop for run in self.runs]
        self._count(np.array([shard.rows for shard in entries], np.int64))

    def _count(self, counts: np.ndarray) -> None:
        self.ends = np.cumsum(counts)
        self.starts = self.ends - counts
        self.rows = int(counts.sum())
        evenly_filled = len(counts) and (counts[:-1] == counts[0]).all() and counts[-1] <= counts[0]
        self._rows_each = int(counts[0]) if evenly_filled else 0
        self._bins = Bins(self.ends)

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The shard of each row."""
        return rows // self._rows_each if self._rows_each else self._bins.of(rows)

    def run_of(self, number: int) -> Run:
        return self.runs[bisect_right(self._stops, number)]

    def where(self, number: int) -> str:
        return self.store.url(self.entries[number].key)

    def layout(self, number: int) -> Layout:
        shard = self.entries[number]
        return kind_of(shard)(shard, self.run_of(number).arrays, self.where(number))

    def located(
        self, attributes: Sequence[DataAttribute], runs: RowRuns
    ) -> Iterator[tuple[tuple[int, ...], RowRuns]]:
        """The numbers of the arrays that hold these attributes, and where these rows lie among the stored ones."""
        yield self.numbers_of(attributes), runs

    def numbers_of(self, attributes: Sequence[DataAttribute]) -> tuple[int, ...]:
        return tuple(number for number, array in enumerate(self.arrays) if array.attribute in attributes)

    def bytes_a_row(self, arrays: Sequence[int], numbers: np.ndarray) -> np.ndarray:
        """The bytes of a row in these arrays, for each shard. All variable-length values count as one array."""
        wanted = [self.arrays[one] for one in arrays]
        fixed = np.full(
            len(numbers), sum(one.entry_bytes for one in wanted if one.role != "values"), np.float64
        )
        if any(one.role == "values" for one in wanted):
            of_runs = np.array(
                [sum(one.entry_bytes for one in run.arrays if one.role != "values") for run in self.runs]
            )
            all_fixed = of_runs[np.searchsorted(self._stops, numbers, "right")]
            fixed += self.values_sizes[numbers] / (self.ends[numbers] - self.starts[numbers]) - all_fixed
        return np.maximum(fixed, 1)

    @cached_property
    def values_sizes(self) -> np.ndarray:
        return np.array([shard.values_size for shard in self.entries], np.int64)

    @cached_property
    def cached_sizes(self) -> np.ndarray:
        """The bytes that each shard takes in the cache: none, where it is read in place."""
        in_place = self.store.in_place
        sizes = [0 if in_place and not shard.compressed else shard.cached_size for shard in self.entries]
        return np.array(sizes, np.int64)

    @property
    def row_bytes(self) -> np.ndarray:
        """What the values of a row take in each shard, on average."""
        return np.array([shard.values_size / shard.rows for shard in self.entries])
