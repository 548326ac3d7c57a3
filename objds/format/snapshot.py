"""What one version of a dataset holds."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from objds.errors import ConfigError, NotFoundError, SchemaError
from objds.format import keys
from objds.format.breaks import Breaks, read_breaks
from objds.format.commit import APPEND, REPLACE, Change, Commit
from objds.format.contents import Contents
from objds.format.digest import damaged, digest_of
from objds.format.entries import Shard, StoredFile
from objds.format.history import History
from objds.format.logs import Fetch
from objds.format.numbering import DeletedRows, RowIds, read_ids, read_mask
from objds.schema import Schema, require_same_schema
from objds.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    kind: str
    name: str
    additional: dict[str, Any]
    dataset_id: str
    version: int
    content: str
    """Identifies the rows: the digest of the last commit that added, removed or moved any."""
    earlier_rows: dict[str, int]
    """The row counts of the earlier versions whose rows are a prefix of this one's, by their `content`."""
    compressor: dict[str, Any]
    contents: Contents
    log: list[dict[str, Any]]
    retired_before: int = 0
    """Versions below this one were retired when the snapshot was opened."""

    def refuse_if_retired(self, version: int) -> None:
        """Raise if a state's version is retired, where the usual advice to open that version would fail."""
        if 0 < version < min(self.retired_before, self.version) and "tags" not in self.log[version - 1]:
            raise ConfigError(
                f"The state doesn't fit these rows, and `objds gc` has removed its version, {version}. If the view "
                "and the options are as they were, leave the loader's state out, and begin another epoch."
            )

    @property
    def schema(self) -> Schema:
        return self.contents.schema

    @property
    def shards(self) -> list[Shard]:
        return self.contents.shards

    @property
    def files(self) -> dict[str, StoredFile]:
        return self.contents.files

    @property
    def tables(self) -> list[tuple[range, StoredFile]]:
        """Side tables, each with the stored rows that it describes."""
        return self.contents.tables

    @property
    def rows(self) -> int:
        return self.contents.rows

    def mask(self, store: Store, fetch: Fetch) -> DeletedRows:
        return read_mask(self.tables, self.contents.stored_rows, self.contents.deleted, store, fetch)

    def row_ids(self, store: Store, fetch: Fetch) -> RowIds:
        return read_ids(self.tables, self.contents.stored_rows, self.contents.next_id, store, fetch)

    def breaks(self, store: Store, fetch: Fetch) -> Breaks:
        """The breaks that writers have recorded, in stored rows. Deleted and moved rows leave further ones."""
        return read_breaks(self.tables, store, fetch)

    def values_digest(self, names: Iterable[str], rows: int) -> str:
        """Identifies these attributes' values in the first `rows` rows.

        Tags, appends and edits of other attributes keep it.
        """
        content = next((one for one, held in self.earlier_rows.items() if held >= rows), self.content)
        attributes, described = {one.name: one for one in self.schema}, list[Any]([content])
        for name in names:
            identity, files, patches = self.contents.storage[name]
            is_in_shards = any(identity in era.attributes for era in self.contents.eras[:1])
            column_files = [(file.first, file.shard.digest) for file in files]
            edits = column_files, [patch.digest for patch in patches]
            described.append((attributes[name].to_dict(), identity if is_in_shards else None, edits))
        return digest_of([json.dumps(described).encode()])


def snapshot_of(history: History, version: int | str | None = None, even_retired: bool = False) -> Snapshot:
    """The given version or tag, or the latest."""
    commits = history.commits[
        : version if even_retired and isinstance(version, int) else checked_version(history, version)
    ]
    contents, log = Contents(), list[dict[str, Any]]()
    earlier_rows: dict[str, int] = {}
    described_by, content = None, None
    for commit in commits:
        change, rows, schema = commit.change, contents.rows, contents.schema
        _apply(contents, commit, history.store)
        if change.op == REPLACE or change.compaction or contents.rows < rows:
            earlier_rows, content = {}, commit
        elif content is not None and contents.rows > rows:
            earlier_rows[content.digest], content = rows, commit
        if change.writes:
            described_by, content = change, content or commit
        log.append(
            {
                "version": commit.version,
                "op": "tag" if change.tags else change.op,
                "time": commit.time,
                "write_id": change.write_id,
                "rows_added": sum(one.rows for one in change.shards) if change.op in (APPEND, REPLACE) else 0,
                "rows": contents.rows,
                **({"changes": changes} if (changes := _changes(change, schema)) else {}),
            }
        )
    if described_by is None or content is None:
        raise NotFoundError(f"Nothing had been published at {history.store.url()} by version {len(commits)}.")
    for name, version in history.tags.items():
        if version <= len(log):
            log[version - 1].setdefault("tags", []).append(name)
    return Snapshot(
        kind=described_by.kind,
        name=described_by.name,
        additional=described_by.additional,
        dataset_id=content.dataset_id,
        version=len(commits),
        content=content.digest,
        earlier_rows=earlier_rows,
        compressor=described_by.compressor,
        contents=contents,
        log=log,
        retired_before=history.retired_before,
    )


def _apply(contents: Contents, commit: Commit, store: Store) -> None:
    try:
        contents.apply(commit.change)
    except ValueError as error:
        raise damaged(store.url(keys.commit_key(commit.version)), str(error).rstrip(".")) from None


def require_declared(declared: Schema, history: History, snapshot: Snapshot) -> None:
    """Raise unless a config's declared attributes match. It may declare those from before or after an edit."""
    with suppress(SchemaError):
        return require_same_schema(declared, snapshot.schema, "")
    schemas: set[frozenset[Any]] = set()
    for commit in history.commits:
        if commit.change.op == REPLACE:
            if commit.version > snapshot.version:
                break
            schemas.clear()
        if commit.change.writes:
            schemas.add(frozenset(commit.change.schema))
    if frozenset(declared) not in schemas:
        require_same_schema(declared, snapshot.schema, history.store.url())


def checked_version(history: History, version: int | str | None) -> int:
    if version is None:
        return history.version
    where = history.store.url()
    if isinstance(version, str) and version and not version.isdigit():
        if version not in history.tags:
            others = f", only {sorted(history.tags)!r:.400}" if history.tags else ""
            raise NotFoundError(f"{where} has no tag {version!r:.200}{others}.")
        return history.tags[version]
    if isinstance(version, bool) or not isinstance(version, int | np.integer) or version < 1:
        raise ConfigError(f"version is a whole number from 1 up, or the name of a tag, not {version!r}.")
    if version > history.version:
        raise NotFoundError(
            f"{where} has no version {version}: its latest is {history.version}. If it had one, its newest "
            "commits were lost, or it was deleted and made again."
        )
    if history.is_retired(int(version)):
        raise NotFoundError(
            f"Version {version} of {where} was removed by `objds gc`; the oldest left is {history.retired_before}"
            + (f", besides the tags {sorted(history.tags)!r:.400}." if history.tags else ".")
        )
    return int(version)


def _changes(change: Change, before: Schema) -> dict[str, Any]:
    """What a commit did, beyond adding rows."""
    if change.compaction:
        removed = sum(stop - start for start, stop, _ in change.compaction.replaced)
        return {
            "shards_replaced": removed,
            "shards_written": len(change.shards),
            "shuffled": change.compaction.shuffled,
        }
    if change.edit is None:
        changes: dict[str, Any] = {"tagged": dict(change.tags), "source": change.extra.get("source")}
        return {name: value for name, value in changes.items() if value}
    names = list(zip(change.edit.was, (one.name for one in change.schema), strict=True))
    changes = {
        "added": [name for was, name in names if was is None],
        "renamed": {was: name for was, name in names if was not in (None, name)},
        "dropped": [one.name for one in before if one.name not in change.edit.was],
        "updated": dict(change.edit.updated),
        "deleted": change.edit.deleted,
    }
    return {name: value for name, value in changes.items() if value}
