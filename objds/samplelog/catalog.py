"""The saves that a log's commits hold: found by step, and loaded by ranged reads."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from objds.config.data import DataConfig, require_config
from objds.errors import ConfigError
from objds.fetching.blocks import Blocks
from objds.fetching.columns import Plan
from objds.fetching.shards import ShardSet
from objds.fetching.stats import Stats
from objds.format import keys
from objds.format.commit import SAMPLE_LOG, Commit
from objds.format.digest import damaged
from objds.format.history import History
from objds.loading.stages.decode import ragged_values
from objds.samplelog.ranks import Ranks
from objds.samplelog.saves import EVAL, MOST_EMPTY_ROWS, TRAIN, Column, Save
from objds.samplelog.stored import DIRECTORY, LogShard, parse_shard, schema_of, stored_epoch_sizes
from objds.schema import DataAttribute

_READERS_KEPT = 4


def require_log(history: History) -> None:
    if history.kind != SAMPLE_LOG:
        raise ConfigError(f"{history.store.url()} is a dataset, not a sample log. Use another name.")


class Catalog:
    """The index of a log's saves. It is thread-safe, and no lock that a save needs is held during a request."""

    def __init__(self, history: History) -> None:
        require_log(history)
        self.history, self.store = history, history.store
        self.epoch_sizes = stored_epoch_sizes(history)
        self.columns: dict[str, dict[str, Column]] = {TRAIN: {}, EVAL: {}}
        self.shards: list[LogShard] = []
        self.last_stamp = 0
        self._last_steps: dict[tuple[str, Ranks], int] = {}
        self._by_key: dict[str, LogShard] = {}
        self._directories: dict[str, np.ndarray] = {}
        self._version = 0
        self._lock, self._refreshing = threading.Lock(), threading.Lock()
        self._stats = Stats()
        # Reading step after step then finds the blocks of the last read in memory.
        self._reader = lru_cache(_READERS_KEPT)(self._new_reader)
        self.take_in(history.commits)

    @classmethod
    def of(cls, config: DataConfig, timeout: float) -> "Catalog":
        require_config(config)
        return cls(config.history(timeout))

    def refresh(self) -> None:
        with self._refreshing:
            self.take_in(self.history.update().commits)

    def take_in(self, commits: Sequence[Commit]) -> None:
        """Index the saves in the log's commits 1..N, whoever fetched them."""
        with self._lock:
            for commit in commits[self._version :]:
                where = self.store.url(keys.commit_key(commit.version))
                for shard in [parse_shard(entry, where) for entry in commit.change.shards]:
                    self._add(shard)
                self._version = commit.version

    def last_step(self, part: str, ranks: Ranks) -> int:
        return self._last_steps.get((part, ranks), -1)

    def saves(self, part: str, steps: range, ranks: Ranks | None = None) -> list[Save]:
        """The saves of these steps, without their values."""
        with self._lock:
            shards = [
                shard
                for shard in self.shards
                if shard.first_step < steps.stop
                and shard.last_step >= steps.start
                and shard.source.part == part
                and ranks in (None, shard.source.ranks)
            ]
        self._load_directories([shard for shard in shards if shard.entry.key not in self._directories])
        found = []
        for shard in shards:
            directory = self._directories[shard.entry.key]
            start, stop = directory[0].searchsorted([steps.start, steps.stop]).tolist()
            for row, (step, stamp, rows) in enumerate(directory[:, start:stop].T.tolist(), start):
                found.append(Save(shard.source, step, rows, {}, stamp, shard.writer, (shard.entry.key, row)))
        return found

    def load(self, wanted: Iterable[tuple[Save, str]]) -> None:
        """Fill in these columns of these saves."""
        names: defaultdict[Save, set[str]] = defaultdict(set)
        for save, name in wanted:
            if name not in save.values:
                names[save].add(name)
        alike = defaultdict(list)
        for save, some in names.items():
            alike[save.source.columns, frozenset(some)].append(save)
        for (columns, asked), saves in alike.items():
            self._load_values(saves, [column for column in columns if column.name in asked])

    def _add(self, shard: LogShard) -> None:
        part, ranks, columns, _ = shard.source
        self.shards.append(shard)
        self._by_key[shard.entry.key] = shard
        self.columns[part] = {column.name: column for column in columns} | self.columns[part]
        self.last_stamp = max(self.last_stamp, shard.last_stamp)
        self._last_steps[part, ranks] = max(self.last_step(part, ranks), shard.last_step)

    def _load_directories(self, shards: Sequence[LogShard]) -> None:
        alike = defaultdict(list)
        for shard in shards:
            alike[shard.source.columns].append(shard)
        for some in alike.values():
            counts = [shard.entry.rows for shard in some]
            whole = np.stack(
                self._read([shard.entry.key for shard in some], DIRECTORY, np.arange(sum(counts)))
            )
            for shard, directory in zip(
                some, np.split(whole, np.cumsum(counts[:-1], dtype=int), 1), strict=True
            ):
                steps, stamps, samples = directory
                if (
                    (steps[0], steps[-1], stamps.max())
                    != (shard.first_step, shard.last_step, shard.last_stamp)
                    or (steps[1:] < steps[:-1]).any()
                    or not 0
                    <= samples.min()
                    <= samples.max()
                    <= max(shard.entry.values_size, MOST_EMPTY_ROWS)
                ):
                    raise damaged(
                        self.store.url(shard.entry.key), "its saves are not those that its commit lists"
                    )
                self._directories[shard.entry.key] = directory

    def _load_values(self, saves: Sequence[Save], columns: Sequence[Column]) -> None:
        placed = sorted(((save.stored_at, save) for save in saves if save.stored_at), key=lambda one: one[0])
        starts, total = {}, 0
        for (key, _), _ in placed:
            if key not in starts:
                starts[key], total = total, total + self._by_key[key].entry.rows
        rows = np.array([starts[key] + row for (key, row), _ in placed], np.int64)
        read = self._read(list(starts), [column.attribute for column in columns], rows)
        for column, ragged in zip(columns, read, strict=True):
            for ((key, _), save), values in zip(
                placed, ragged_values(ragged, column.attribute, rows), strict=True
            ):
                if values.shape != (save.rows, *column.shape):
                    cause = f"column {column.name!r} of step {save.step} has the shape {values.shape}"
                    raise damaged(self.store.url(key), cause)
                save.values[column.name] = values

    def _read(
        self, shard_keys: list[str], attributes: Sequence[DataAttribute], rows: np.ndarray
    ) -> list[Any]:
        """Read rows of shards that share a schema. Row numbers run through all the shards."""
        shards, remote = self._reader(tuple(shard_keys))
        return remote.read(Plan(shards, attributes), rows)

    def _new_reader(self, shard_keys: tuple[str, ...]) -> tuple[ShardSet, Blocks]:
        listed = [self._by_key[key] for key in shard_keys]
        shards = ShardSet(self.store, schema_of(listed[0].source.columns), [one.entry for one in listed])
        return shards, Blocks(shards, self._stats)
