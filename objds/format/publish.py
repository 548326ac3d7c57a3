"""Publishing: create the next commit if it is absent, and on losing the race check the winner and go on."""

import operator
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile

from objds.errors import (
    AccessError,
    ConflictError,
    FormatError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from objds.format import keys
from objds.format.commit import (
    APPEND,
    REMOVE,
    RUN,
    WRITER_FEATURES,
    Change,
    Commit,
    encode_commit,
    parse_commit,
)
from objds.format.history import History, read_commit
from objds.format.refetch import exists, holds
from objds.schema import require_same_schema
from objds.store import Store

_RACERS = 2  # Each further one waits some 30 ms for MinIO's lock.
_jitter = random.SystemRandom()  # Leaves the user's seeded generator alone, and differs after a fork.


def publish(
    history: History, propose: Callable[[History], Change | None], ready: Callable[[], None] | None = None
) -> Commit | None:
    """Commit what `propose` asks for. It is asked again, with the newer history, after each lost race.

    Everything that the change names must be uploaded. If its attempt or `write_id` was published before, that
    commit is returned and nothing is written. `ready` is called last before a commit, and raises to refuse it.
    """
    store = history.store
    deadline = time.monotonic() + store.timeout
    longest_pause = 0.005
    would_see_removal = False
    while True:
        history.update()
        change = propose(history)
        if change is None:
            return None
        if earlier := history.attempts.get(change.attempt) or history.write_ids.get(change.write_id or ""):
            return earlier
        change = _fitted(change, history)
        if not would_see_removal:
            # `rm` takes the commits too, so only a history that holds one can tell that it ran.
            require_uploaded(store, [entry.key for entry in change.objects])
            would_see_removal = bool(history.commits)
        if ready is not None:
            ready()
        commit = _try_to_commit(history, change)
        if commit is not None:
            return commit
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"Other writers took every next version of {store.url()} for {store.timeout:g} s, so nothing "
                "was published. Raise timeout, or publish less often."
            )
        time.sleep(_jitter.uniform(0, longest_pause))
        longest_pause = min(2 * longest_pause, 0.25)


def require_writable(history: History, kind: str) -> None:
    where = history.store.url()
    if unknown := history.writer_features - WRITER_FEATURES:
        raise FormatError(
            f"Writing to {where} needs the features {sorted(unknown)}, which this objds lacks. Upgrade objds."
        )
    if history.kind not in (None, kind):
        theirs, ours = ("run of checkpoints" if one == RUN else one for one in (history.kind, kind))
        raise ConflictError(f"{where} is a {theirs}, not a {ours}. Use another name.")


def require_create_if_absent(
    store: Store, tidy: Callable[[Callable[[], None]], object] = operator.call
) -> None:
    """Refuse a store on which racing writers would overwrite each other's commits.

    `tidy` is given the removal of the test object, to run now or later.
    """
    if store.atomic_create:
        return
    key = keys.file_key(keys.new_id(), 0)
    # Some servers look and then write, and so refuse a second create only once the first has ended.
    overwrote = store.race_creates(key, _RACERS) > 1

    def remove() -> None:
        with suppress(AccessError):
            store.delete([key])

    tidy(remove)
    if overwrote:
        raise StoreError(
            f"The store of {store.url()} ignores create-if-absent (If-None-Match), at least when requests race, "
            "so two writers could lose each other's rows. If only one writes at a time, pass "
            "single_writer=True or --single-writer."
        )


def require_uploaded(store: Store, uploaded: Sequence[str]) -> None:
    """Refuse to go on if any of these shards and files is gone."""
    if len(uploaded) == 1:  # More are quicker to list than to ask for one by one.
        found = set(filter(store.stat, uploaded))
    else:
        found = set()
        for folder in (keys.SHARDS, keys.FILES):
            if wanted := sorted(key for key in uploaded if key.startswith(folder)):
                listed = (one.key for one in store.objects(folder, wanted[0].partition("-")[0]))
                found.update(takewhile(wanted[-1].__ge__, listed))
    if not all(key in found or exists(store, key) for key in uploaded):
        raise _uploads_removed(store)


def create_commit(history: History, raw: bytes, uploaded: str | None) -> Commit | None:
    """Store the next commit, unless its number is taken. `uploaded` is any object that was stored for it."""
    store, key = history.store, keys.commit_key(history.version + 1)
    # A commit that readers would refuse must never reach the store, where it would stay for good.
    commit = parse_commit(raw, store.url(key))
    if not store.create(key, raw):
        return None
    if _removed_meanwhile(history, commit, uploaded):
        delete_commit(store, commit)
        raise _uploads_removed(store)
    if commit.change.op != REMOVE:
        history.add(raw)
        if commit.version % keys.COMMITS_PER_CHECKPOINT == 0:
            history.write_checkpoint(commit.version)
    return commit


def is_stored(store: Store, commit: Commit) -> bool:
    return holds(store, keys.commit_key(commit.version), commit.raw)


def delete_commit(store: Store, commit: Commit) -> None:
    """Its number is free from then on, so a blind retry could delete the commit of a new dataset."""
    store.delete_if(keys.commit_key(commit.version), lambda: is_stored(store, commit))


def _fitted(change: Change, history: History) -> Change:
    """The change as it can follow this history."""
    where = history.store.url()
    require_writable(history, change.kind)
    if {change.attempt, *(keys.attempt_of(entry.key) for entry in change.objects)} & history.retired_attempts:
        raise _uploads_removed(history.store)
    if change.op == APPEND and history.described_by is not None:
        require_same_schema(change.schema, history.described_by.schema, where)
        return replace(change, schema=history.described_by.schema)
    return change


def _try_to_commit(history: History, change: Change) -> Commit | None:
    head = history.commits[-1] if history.commits else None
    version = history.version + 1
    now = datetime.now(UTC).isoformat(timespec="seconds")
    raw = encode_commit(
        change, version, head.digest if head else None, head.dataset_id if head else keys.new_id(), now
    )
    return create_commit(history, raw, change.objects[0].key if change.objects else None)


def _removed_meanwhile(history: History, commit: Commit, uploaded: str | None) -> bool:
    """Whether `rm` ran while this commit was on its way, and so freed its number again.

    A wrong yes deletes a published commit, so it takes proof. Damage proves nothing, and is raised.
    """
    store = history.store
    parent = history.commits[-1] if history.commits else None
    if parent is not None and is_stored(store, parent):
        return False
    if parent is None and (uploaded is None or exists(store, uploaded)):
        return False
    # Others have built on it. If its uploads are gone, a refresh and `gc` were among them.
    if (child := _stored_commit(store, commit.version + 1)) and child.parent == commit.digest:
        return False
    return parent is None or _stored_commit(store, parent.version) != parent


def _stored_commit(store: Store, version: int) -> Commit | None:
    with suppress(NotFoundError):
        return read_commit(store, version)
    return None


def _uploads_removed(store: Store) -> ConflictError:
    return ConflictError(
        f"`objds gc` or `objds rm` removed what this write had uploaded to {store.url()}, so nothing was "
        "published. Write it again."
    )
