"""What a dataset's folder holds, and what its versions need."""

import re
from collections.abc import Iterator, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import NamedTuple

from objds.errors import IntegrityError, NotFoundError
from objds.format import keys
from objds.format.checkpoints.series import Series
from objds.format.commit import RUN, Commit
from objds.format.contents import Contents
from objds.format.entries import Shard, StoredFile
from objds.format.history import History, retagged
from objds.format.refetch import confirmed_listing
from objds.maintain import checkpoints
from objds.store import ObjectInfo, Store

DATA_FOLDERS = (keys.SHARDS, keys.FILES)
PATTERNS = {
    keys.SHARDS: keys.SHARD_KEY,
    keys.FILES: keys.FILE_KEY,
    keys.CHECKPOINTS: keys.CHECKPOINT_KEY,
    keys.COMMITS: keys.COMMIT_KEY,
}
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp\Z")

Entry = Shard | StoredFile


class Amount(NamedTuple):
    objects: int
    size: int

    @classmethod
    def of(cls, objects: Sequence[ObjectInfo] | Sequence[Entry]) -> "Amount":
        return cls(len(objects), sum(one.size for one in objects))


def own_objects(store: Store, *folders: str) -> Iterator[ObjectInfo]:
    """The objects that objds names, with what a folder store's killed writes left of them. Nothing else."""
    for folder in folders:
        for one in confirmed_listing(store, folder):
            if PATTERNS[folder].fullmatch(_TEMPORARY.sub("", one.key)):
                yield one


def is_temporary(key: str) -> bool:
    return _TEMPORARY.search(key) is not None


def stored_versions(store: Store, folder: str = keys.COMMITS) -> list[int]:
    """The numbers of the commits, or of the checkpoints, in order."""

    def listed() -> list[int]:
        matches = (PATTERNS[folder].fullmatch(one.key) for one in confirmed_listing(store, folder))
        return [int(match[1]) for match in matches if match]

    versions = listed()
    if folder == keys.COMMITS and versions and len(versions) < versions[-1]:
        # A folder that grows while it is read may show a commit and not the one before.
        return [version for version in listed() if version <= versions[-1]]
    return versions


def needed_objects(store: Store, commits: Sequence[Commit], oldest: int) -> dict[str, tuple[Entry, Commit]]:
    """Every object of the tagged versions and those from `oldest` on, by key, with the commit that added it."""
    if any(commit.change.kind == RUN for commit in commits):
        return checkpoints.needed_objects(store, commits, oldest)
    tagged = set(reduce(retagged, (commit.change for commit in commits), dict[str, int]()).values())
    contents, needed = Contents(), set[str]()
    for commit in commits:
        if commit.version <= oldest:
            try:
                contents.apply(commit.change)
            except ValueError:  # After a lost commit nobody can tell what is outdated.
                oldest = 0
        if commit.version > oldest:
            needed.update(entry.key for entry in commit.change.objects)
        elif commit.version in tagged:
            needed.update(entry.key for entry in contents.objects())
    added = ((entry, commit) for commit in commits for entry in commit.change.objects)
    needed.update(entry.key for entry in contents.objects())
    return {entry.key: (entry, commit) for entry, commit in added if entry.key in needed}


def holding(history: History) -> AbstractContextManager[None]:
    """Keeps a running job from freeing a run's checkpoints meanwhile. It updates the history of a run."""
    return Series(history).holding_all() if history.kind == RUN else nullcontext()


def needed_now(history: History) -> Set[str]:
    """The keys that are needed after updating the history. A missing object that isn't among them was freed."""
    if history.kind == RUN:
        return Series(history).needed()
    return needed_objects(history.store, history.update().commits, history.retired_before).keys()


def lost_commits(store: Store, checkpoint: int, latest: int) -> IntegrityError:
    return IntegrityError(
        f"{store.url(keys.checkpoint_key(checkpoint))} sums up version {checkpoint}, but the commits end at "
        f"{latest}, so the newest were lost. Restore them from a copy, or delete the checkpoint to give them up."
    )


def nothing_at(store: Store) -> NotFoundError:
    return NotFoundError(f"There is no dataset at {store.url()}. `objds ls` lists those beside it.")
