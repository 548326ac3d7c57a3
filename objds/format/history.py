"""A dataset's commits, read from its store and checked as one chain."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from objds.errors import ConflictError, FormatError, IntegrityError, NotFoundError, StoreError
from objds.format import keys
from objds.format.commit import APPEND, COMPACT, EDIT, MAX_COMMIT_BYTES, REMOVE, Change, Commit, parse_commit
from objds.format.digest import damaged
from objds.format.refetch import checked_replies, confirmed_listing, holds, with_refetch
from objds.store import Store

_PER_CHECKPOINT = keys.COMMITS_PER_CHECKPOINT
_FETCH_AT_ONCE = 256


class History:
    """Commits 1..N of the dataset at `store`. Empty until `update()`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.commits: list[Commit] = []
        self.described_by: Change | None = None
        """The latest write, which gives the kind, name and schema; None if nothing was ever written."""
        self.write_ids: dict[str, Commit] = {}
        self.attempts: dict[str, Commit] = {}
        self.retired_attempts: set[str] = set()
        self.retired_before = 0
        self.writer_features: set[str] = set()
        self.tags: dict[str, int] = {}

    @property
    def version(self) -> int:
        return len(self.commits)

    @property
    def kind(self) -> str | None:
        return self.described_by.kind if self.described_by else None

    def is_retired(self, version: int) -> bool:
        return version < self.retired_before and version not in self.tags.values()

    def update(self) -> "History":
        """Read the commits made since the last call."""
        if self.commits:
            self._require_same_dataset()
        listed = self._list_next()
        if len(listed) == _PER_CHECKPOINT and not self.commits:
            self._load_checkpoints()
            listed = self._list_next()
        last = self._latest_version(listed)
        try:
            self._fetch_up_to(last)
        except IntegrityError:
            self._refuse_if_removed(last)
            raise
        return self

    def add(self, raw: bytes) -> Commit:
        """Take the next commit, if it continues the chain."""
        where = self.store.url(keys.commit_key(self.version + 1))
        commit = parse_commit(raw, where)
        change, before = commit.change, self.described_by
        if commit.version != self.version + 1:
            raise damaged(where, f"it calls itself version {commit.version}")
        if self.commits and (commit.parent, commit.dataset_id) != (
            self.commits[-1].digest,
            self.commits[0].dataset_id,
        ):
            raise damaged(where, f"it does not follow from {keys.commit_key(self.version)}")
        if change.op == REMOVE:
            raise self._removed()
        if change.op in (EDIT, COMPACT) and self.kind != change.kind and (before or change.op == EDIT):
            raise damaged(where, "it changes a dataset that there isn't")
        if change.op == APPEND and before and (before.kind, before.schema) != (change.kind, change.schema):
            raise damaged(where, "it appends rows with other attributes")
        self.commits.append(commit)
        self.attempts[change.attempt] = commit
        if change.writes:
            self.described_by = change
        if change.write_id is not None:
            self.write_ids[change.write_id] = commit
        self.retired_attempts.update(change.retired_attempts)
        self.retired_before = max(self.retired_before, change.retired_before)
        self.writer_features.update(commit.writer_features)
        if change.tags:
            self.tags = retagged(self.tags, change)
        return commit

    def write_checkpoint(self, last_version: int) -> None:
        """Pack the hundred commits that end here. Readers manage without, so failing is fine."""
        pack = pack_commits(self.commits[last_version - _PER_CHECKPOINT : last_version])
        if len(pack) <= MAX_COMMIT_BYTES:
            with suppress(StoreError):
                self.store.put(keys.checkpoint_key(last_version), [pack])

    def add_pack(self, pack: bytes) -> None:
        start = 0
        while start < len(pack):
            end = pack.find(b"\n", start)
            end = len(pack) if end < 0 else end
            self.add(pack[start:end])
            start = end + 1

    def _list_next(self) -> list[str]:
        listing = self.store.objects(keys.COMMITS, keys.commit_key(self.version))
        return [one.key for one in islice(listing, _PER_CHECKPOINT)]

    def _latest_version(self, listed: list[str]) -> int:
        """The newest commit's number.

        Only a short listing of exactly the next numbers is trusted without a second look.
        """
        following = range(self.version + 1, self.version + 1 + len(listed))
        if len(listed) < _PER_CHECKPOINT and listed == list(map(keys.commit_key, following)):
            return self.version + len(listed)
        confirmed = confirmed_listing(self.store, keys.COMMITS, keys.commit_key(self.version))
        matches = (keys.COMMIT_KEY.fullmatch(one.key) for one in confirmed)
        return max((int(match[1]) for match in matches if match), default=self.version)

    def _fetch_up_to(self, last: int) -> None:
        def fetch(versions: Sequence[int]) -> list[bytes]:
            try:
                return self.store.get_many(list(map(keys.commit_key, versions)), MAX_COMMIT_BYTES)
            except NotFoundError as error:
                raise IntegrityError(
                    f"There is a gap in the commits of {self.store.url()}, which go up to version {last}: "
                    f"{error} Restore that commit from a copy."
                ) from error

        while self.version < last:
            versions = range(self.version + 1, min(last, self.version + _FETCH_AT_ONCE) + 1)
            list(checked_replies(versions, fetch, lambda _, raw: self.add(raw)))

    def _load_checkpoints(self) -> None:
        """Read the packs of commits. They only save requests: unless they lead to a real commit, they are ignored."""
        names = [
            one.key for one in self.store.objects(keys.CHECKPOINTS) if keys.CHECKPOINT_KEY.fullmatch(one.key)
        ]
        trial = History(self.store)
        with suppress(IntegrityError, NotFoundError, ConflictError, FormatError):
            for start in range(0, len(names), _FETCH_AT_ONCE):
                some = names[start : start + _FETCH_AT_ONCE]
                for name, pack in zip(some, self.store.get_many(some, MAX_COMMIT_BYTES), strict=True):
                    trial._fetch_up_to(int(name.partition("/")[2].partition(".")[0]) - _PER_CHECKPOINT)
                    trial.add_pack(pack)
            if trial.commits:
                trial._require_same_dataset()
                vars(self).update(vars(trial))

    def _require_same_dataset(self) -> None:
        if holds(self.store, keys.commit_key(self.version), self.commits[-1].raw):
            return
        raise ConflictError(
            f"{self.store.url()} was deleted, or its commit {self.version} changed, since it was opened. "
            "Open it again."
        )

    def _refuse_if_removed(self, last: int) -> None:
        """Raise if the dataset is being removed. A removal deletes commits from the oldest on, which leaves a gap."""
        with suppress(IntegrityError):
            if read_commit(self.store, last).change.op == REMOVE:
                raise self._removed() from None

    def _removed(self) -> NotFoundError:
        return NotFoundError(
            f"{self.store.url()} is being removed. If its removal was interrupted, finish it with `objds rm`."
        )


def retagged(tags: dict[str, int], change: Change) -> dict[str, int]:
    return {name: version for name, version in {**tags, **change.tags}.items() if version is not None}


def read_commit(store: Store, version: int) -> Commit:
    key = keys.commit_key(version)
    return with_refetch(lambda: parse_commit(store.get(key, MAX_COMMIT_BYTES), store.url(key)))


def pack_commits(commits: Sequence[Commit]) -> bytes:
    """Commits as they are stored, one a line."""
    return b"".join(commit.raw + b"\n" for commit in commits)
