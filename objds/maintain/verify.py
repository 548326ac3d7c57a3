"""Reads every commit and object of a dataset, and reports all that is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from objds.errors import IntegrityError, NotFoundError, SchemaError
from objds.fetching.patches import Patches
from objds.format import keys, logs
from objds.format.checkpoints.manifest import read_manifest
from objds.format.checkpoints.series import Series
from objds.format.commit import DATASET, REMOVE, RUN, Commit
from objds.format.digest import check_stored, checked_bytes, damaged, missing
from objds.format.entries import Shard
from objds.format.history import History, pack_commits, read_commit
from objds.format.links.sources import NO_SOURCES, Sources
from objds.format.refetch import holds
from objds.format.snapshot import snapshot_of
from objds.maintain import inventory
from objds.maintain.inventory import Amount, Entry
from objds.maintain.structure import check_linked_shard, check_shard
from objds.progress import progress_bar
from objds.schema import Schema, parse_schema
from objds.store import Store


class Fault(NamedTuple):
    key: str
    message: str


class Verdict(NamedTuple):
    commits: int
    checked: Amount
    faults: list[Fault]


def verify_dataset(store: Store, workers: int | None = None, sources: Sources = NO_SOURCES) -> Verdict:
    """Covers every version that `gc` has not retired, and the chunks that it is linked to."""
    return _Check(store, workers, sources).run()


class _Check:
    def __init__(self, store: Store, workers: int | None, sources: Sources) -> None:
        self._store, self._transfers, self._sources = store, store.traffic.downloads(workers), sources
        self._faults: list[Fault] = []
        self._commits: dict[int, Commit] = {}
        self._history = History(store)

    def run(self) -> Verdict:
        # Listed first, so that a writer can't make one seem ahead of the commits.
        checkpoints = inventory.stored_versions(self._store, keys.CHECKPOINTS)
        versions = inventory.stored_versions(self._store)
        if not versions and not checkpoints:
            raise inventory.nothing_at(self._store)
        self._check_commits(versions)
        for last in checkpoints:
            self._check_checkpoint(last, max(versions, default=0))
        is_whole = self._history.version == len(versions) > 0
        with inventory.holding(self._history) if is_whole else nullcontext():
            commits = self._history.commits if is_whole else list(self._commits.values())
            checked = self._check_objects(commits)
            if is_whole and self._history.kind == RUN:
                self._check_manifests()
        if not self._faults and self._history.kind == DATASET:
            self._check_tables()
        if is_whole and self._faults:
            self._forget_what_was_freed()
        return Verdict(len(versions), checked, sorted(self._faults))

    def _check_objects(self, commits: list[Commit]) -> Amount:
        oldest = max((commit.change.retired_before for commit in commits), default=0)
        needed = inventory.needed_objects(self._store, commits, oldest).values()
        self._sources.require_allowed(entry for entry, _ in needed if isinstance(entry, Shard))
        checked = Amount.of([entry for entry, _ in needed])
        with progress_bar("Verifying", checked.size, None) as bar:
            for size in self._transfers.each(
                lambda pair: self._check_object(*pair), needed, lambda pair: _memory_for(pair[0])
            ):
                bar.update(size)
        return checked

    @contextmanager
    def _noting(self, key: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError:
            self._faults.append(Fault(key, str(missing(self._store.url(key)))))
        except IntegrityError as error:
            self._faults.append(Fault(key, str(error)))

    def _check_commits(self, versions: list[int]) -> None:
        before = 0
        for version, commit in zip(versions, self._transfers.each(self._read_commit, versions), strict=True):
            if version > before + 1:
                key = keys.commit_key(before + 1)
                others = f", as are those up to {version - 1}" if version > before + 2 else ""
                message = f"{self._store.url(key)} is missing{others}. Restore the commits from a copy."
                self._faults.append(Fault(key, message))
            before = version
            if commit is None:
                continue
            if commit.change.op == REMOVE:
                raise NotFoundError(f"{self._store.url()} is being removed. `objds rm` finishes that.")
            with self._noting(keys.commit_key(version)):
                self._check_link(version, commit)
                self._commits[version] = commit

    def _read_commit(self, version: int) -> Commit | None:
        with self._noting(keys.commit_key(version)):
            return read_commit(self._store, version)
        return None

    def _check_link(self, version: int, commit: Commit) -> None:
        if self._history.version == version - 1:
            self._history.add(commit.raw)
            return
        # Past a fault, each commit can still be held against the one before it.
        where, parent = self._store.url(keys.commit_key(version)), self._commits.get(version - 1)
        if commit.version != version:
            raise damaged(where, f"it calls itself version {commit.version}")
        if parent is not None and commit.parent != parent.digest:
            raise damaged(where, f"it does not follow from {keys.commit_key(version - 1)}")

    def _check_checkpoint(self, last: int, latest: int) -> None:
        key, versions = keys.checkpoint_key(last), range(last - keys.COMMITS_PER_CHECKPOINT + 1, last + 1)
        with self._noting(key):
            if last > latest:
                raise inventory.lost_commits(self._store, last, latest)
            if all(version in self._commits for version in versions):
                pack = pack_commits([self._commits[version] for version in versions])
                if not holds(self._store, key, pack):
                    raise IntegrityError(f"{self._store.url(key)} is damaged. `objds gc` rebuilds it.")

    def _check_object(self, entry: Entry, commit: Commit) -> int:
        where = self._store.url(entry.key)
        with self._noting(entry.key):
            if isinstance(entry, Shard) and entry.linked:
                check_linked_shard(
                    self._fetch(entry), entry, commit.change.schema, self._store, self._sources
                )
            elif isinstance(entry, Shard):
                check_shard(self._fetch(entry), entry, _schema_of(entry, commit, where), where)
            else:
                check_stored(self._store, entry.key, entry.size, entry.digest)
        return entry.size

    def _forget_what_was_freed(self) -> None:
        """Drop the faults of objects that `gc` freed meanwhile, or a job whose checkpoints we couldn't hold."""
        version = self._history.version
        if self._history.update().version == version:
            return
        with suppress(IntegrityError):  # Behind a damaged manifest, nobody can tell.
            needed = inventory.needed_now(self._history)
            self._faults = [
                one
                for one in self._faults
                if one.key in needed or not one.key.startswith(inventory.DATA_FOLDERS)
            ]

    def _check_manifests(self) -> None:
        for saved in Series(self._history).kept():
            if all(fault.key != saved.file.key for fault in self._faults):
                with self._noting(saved.file.key):
                    read_manifest(self._store, saved.file)

    def _check_tables(self) -> None:
        """Check side tables and patches against each other, as a reader of the latest version would."""
        store, last_read = self._store, [keys.COMMITS]

        def fetch(file: Entry) -> bytes:
            last_read[0] = file.key
            return bytes(self._fetch(file))

        try:
            snapshot = snapshot_of(self._history)
            found = logs.read_logs(snapshot.tables, store, fetch)
            for name in logs.anchor_names(snapshot.tables):
                logs.read_anchors(name, snapshot.tables, found, store, fetch)
            snapshot.mask(store, fetch)
            snapshot.row_ids(store, fetch)
            for attribute in snapshot.schema:
                Patches(snapshot.contents, store, fetch).of(attribute)
        except IntegrityError as error:
            self._faults.append(Fault(last_read[0], str(error)))

    def _fetch(self, entry: Entry) -> bytearray:
        return checked_bytes(self._store, entry.key, entry.size, entry.digest)


def _schema_of(shard: Shard, commit: Commit, where: str) -> Schema:
    if commit.change.kind == DATASET:
        return commit.change.schema_of(shard)
    try:
        return parse_schema((shard.extra or {}).get("schema"))
    except SchemaError as error:
        raise damaged(where, f"its commit gives it no valid schema ({error})") from None


def _memory_for(entry: inventory.Entry) -> int:
    return entry.values_size if isinstance(entry, Shard) else 0
