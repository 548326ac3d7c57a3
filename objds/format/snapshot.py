"""What one version of a dataset holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from objds.errors import ConfigError, NotFoundError
from objds.format.commit import REPLACE
from objds.format.entries import Shard, StoredFile
from objds.format.history import History
from objds.schema import Schema


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    kind: str
    name: str
    additional: dict[str, Any]
    dataset_id: str
    version: int
    content: str
    """Identifies the rows: the digest of the last commit that changed them."""
    earlier_rows: dict[str, int]
    """By the `content` of earlier versions whose rows are the first of these: how many they had."""
    schema: Schema
    compressor: dict[str, Any]
    shards: list[Shard]
    ends: np.ndarray
    """The global row after each shard's last."""
    files: dict[str, StoredFile]
    tables: list[tuple[range, StoredFile]]
    """Side tables, each with the global rows of the commit that added it."""
    log: list[dict[str, Any]]

    @property
    def rows(self) -> int:
        return int(self.ends[-1]) if self.shards else 0


def snapshot_of(history: History, version: int | None = None) -> Snapshot:
    """The given version, or the latest."""
    commits = history.commits[: _checked_version(history, version)]
    shards: list[Shard] = []
    files: dict[str, StoredFile] = {}
    tables: list[tuple[range, StoredFile]] = []
    earlier_rows: dict[str, int] = {}
    log, rows, described_by, content = [], 0, None, None
    for commit in commits:
        change = commit.change
        if change.op == REPLACE:
            shards, files, tables, rows, earlier_rows = [], {}, [], 0, {}
        elif change.shards and content is not None:
            earlier_rows[content.digest] = rows
        if change.writes:
            described_by = change
            if change.shards or change.op == REPLACE or content is None:
                content = commit
        added = sum(shard.rows for shard in change.shards)
        shards.extend(change.shards)
        files.update((file.name, file) for file in change.files)
        tables.extend((range(rows, rows + added), table) for table in change.tables)
        rows += added
        log.append(
            {
                "version": commit.version,
                "op": change.op,
                "time": commit.time,
                "write_id": change.write_id,
                "rows_added": added,
                "rows": rows,
            }
        )
    if described_by is None or content is None:
        raise NotFoundError(f"Nothing had been published at {history.store.url()} by version {len(commits)}.")
    return Snapshot(
        kind=described_by.kind,
        name=described_by.name,
        additional=described_by.additional,
        dataset_id=content.dataset_id,
        version=len(commits),
        content=content.digest,
        earlier_rows=earlier_rows,
        schema=described_by.schema,
        compressor=described_by.compressor,
        shards=shards,
        ends=np.cumsum([shard.rows for shard in shards], dtype=np.int64),
        files=files,
        tables=tables,
        log=log,
    )


def _checked_version(history: History, version: int | None) -> int:
    if version is None:
        return history.version
    if isinstance(version, bool) or not isinstance(version, int | np.integer) or version < 1:
        raise ConfigError(f"version is a whole number from 1 up, not {version!r}.")
    where = history.store.url()
    if version > history.version:
        raise NotFoundError(
            f"{where} has no version {version}: its latest is {history.version}. If it had one, its newest "
            "commits were lost, or it was deleted and made again."
        )
    if version < history.retired_before:
        raise NotFoundError(
            f"Version {version} of {where} was removed by `objds gc`; the oldest left is {history.retired_before}."
        )
    return int(version)
