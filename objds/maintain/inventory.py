"""What a dataset's folder holds, and what its versions need."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from objds.errors import IntegrityError, NotFoundError
from objds.format import keys
from objds.format.commit import REPLACE, Commit
from objds.format.entries import Shard, StoredFile
from objds.format.refetch import confirmed_listing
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
    matches = (PATTERNS[folder].fullmatch(one.key) for one in confirmed_listing(store, folder))
    return [int(match[1]) for match in matches if match]


def needed_objects(commits: Sequence[Commit], oldest: int) -> dict[str, tuple[Entry, Commit]]:
    """Every object of the versions from `oldest` on, by key, with the commit that added it."""
    needed: dict[str, tuple[Entry, Commit]] = {}
    named: dict[str, str] = {}
    for commit in commits:
        change = commit.change
        if commit.version <= oldest:
            if change.op == REPLACE:
                needed, named = {}, {}
            for file in change.files:
                needed.pop(named.get(file.name, ""), None)
                named[file.name] = file.key
        needed.update((entry.key, (entry, commit)) for entry in change.objects)
    return needed


def lost_commits(store: Store, checkpoint: int, latest: int) -> IntegrityError:
    return IntegrityError(
        f"{store.url(keys.checkpoint_key(checkpoint))} sums up version {checkpoint}, but the commits end at "
        f"{latest}, so the newest were lost. Restore them from a copy, or delete the checkpoint to give them up."
    )


def nothing_at(store: Store) -> NotFoundError:
    return NotFoundError(f"There is no dataset at {store.url()}. `objds ls` lists those beside it.")
