"""Publishing: create the next commit if it is absent, and on losing the race check the winner and go on."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from objds.errors import AccessError, ConflictError, FormatError, StoreError, UnavailableError
from objds.format import keys
from objds.format.commit import APPEND, REMOVE, Change, Commit, encode_commit, parse_commit
from objds.format.history import History
from objds.schema import require_same_schema
from objds.store import Store

_jitter = random.SystemRandom()  # Leaves the user's seeded generator alone, and differs after a fork.


def publish(history: History, propose: Callable[[History], Change | None]) -> Commit | None:
    """Commit what `propose` asks for. It is asked again, with the newer history, after each lost race.

    Everything that the change names must be uploaded. If its attempt or `write_id` was published before, that
    commit is returned and nothing is written.
    """
    store = history.store
    deadline = time.monotonic() + store.timeout
    longest_pause = 0.005
    while True:
        history.update()
        change = propose(history)
        if change is None:
            return None
        if earlier := history.attempts.get(change.attempt) or history.write_ids.get(change.write_id or ""):
            return earlier
        commit = _try_to_commit(history, _fitted(change, history))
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
    if history.writer_features:
        raise FormatError(
            f"Writing to {where} needs the features {sorted(history.writer_features)}, which this objds lacks. "
            "Upgrade objds."
        )
    if history.kind not in (None, kind):
        raise ConflictError(f"{where} is a {history.kind}, not a {kind}. Use another name.")


def require_create_if_absent(store: Store) -> None:
    """Refuse a store on which racing writers would overwrite each other's commits."""
    key = keys.file_key(keys.new_id(), 0)
    if store.local_path(key) is not None:
        return
    store.create(key, b"first")
    overwrote = store.create(key, b"second")
    with suppress(AccessError):
        store.delete([key])
    if overwrote:
        raise StoreError(
            f"The store of {store.url()} ignores create-if-absent (If-None-Match), so two writers could lose "
            "each other's rows. If only one writes at a time, pass single_writer=True."
        )


def _fitted(change: Change, history: History) -> Change:
    """The change as it can follow this history."""
    where = history.store.url()
    require_writable(history, change.kind)
    objects = [entry.key for entries in (change.shards, change.files, change.tables) for entry in entries]
    attempts = {change.attempt, *map(keys.attempt_of, objects)}
    # `rm` takes the commits too, so a dataset that was new to this writer leaves no other trace of it.
    if attempts & history.retired_attempts or (objects and history.store.stat(objects[0]) is None):
        raise ConflictError(
            f"`objds gc` or `objds rm` removed what this write had uploaded to {where}, so nothing was "
            "published. Write it again."
        )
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
    key = keys.commit_key(version)
    # A commit that readers would refuse must never reach the store, where it would stay for good.
    commit = parse_commit(raw, history.store.url(key))
    if not history.store.create(key, raw):
        return None
    if change.op != REMOVE:
        history.add(raw)
        if version % keys.COMMITS_PER_CHECKPOINT == 0:
            history.write_checkpoint(version)
    return commit
