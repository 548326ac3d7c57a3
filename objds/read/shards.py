"""The shards of one version, and the way from a global row to its shard."""

from functools import cached_property

import numpy as np

from objds.format.arrays import stored_arrays
from objds.format.entries import Shard
from objds.format.layout import Layout, kind_of
from objds.format.links.sources import NO_SOURCES, Sources
from objds.schema import Schema
from objds.store import Store


class ShardSet:
    def __init__(
        self, store: Store, schema: Schema, entries: list[Shard], sources: Sources = NO_SOURCES
    ) -> None:
        self.store, self.entries, self.sources = store, entries, sources
        self.arrays = stored_arrays(schema)
        counts = np.array([shard.rows for shard in entries], np.int64)
        self.ends = np.cumsum(counts)
        self.starts = self.ends - counts
        self.rows = int(counts.sum())
        evenly_filled = len(counts) and (counts[:-1] == counts[0]).all() and counts[-1] <= counts[0]
        self._rows_each = int(counts[0]) if evenly_filled else 0

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The shard of each row."""
        return rows // self._rows_each if self._rows_each else self.ends.searchsorted(rows, "right")

    def where(self, number: int) -> str:
        return self.store.url(self.entries[number].key)

    def layout(self, number: int) -> Layout:
        shard = self.entries[number]
        return kind_of(shard)(shard, self.arrays, self.where(number))

    @cached_property
    def cached_sizes(self) -> np.ndarray:
        """The bytes that each shard takes in the cache: none, where it is read in place."""
        in_place = self.store.in_place
        sizes = [0 if in_place and not shard.compressed else shard.cached_size for shard in self.entries]
        return np.array(sizes, np.int64)
