"""Removing a dataset: commit its end, delete its data, then its commits from the oldest on."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from objds.errors import ConflictError, IntegrityError, NotFoundError, UnavailableError
from objds.format import keys
from objds.format.commit import DATASET, REMOVE, Change, Commit, encode_commit, parse_commit
from objds.format.history import History, read_commit
from objds.format.publish import delete_commit, is_stored, publish
from objds.maintain import inventory
from objds.maintain.room import making_room
from objds.store import ObjectInfo, Store

_DELETE_AT_ONCE = 500
_LAST_VERSION = 10**10 - 1


def find_contents(store: Store) -> list[ObjectInfo]:
    """What `remove_dataset` would delete. Changes nothing."""
    contents = list(inventory.own_objects(store, *inventory.PATTERNS))
    if not contents:
        raise inventory.nothing_at(store)
    return contents


def remove_dataset(store: Store) -> list[ObjectInfo]:
    """Works on a damaged dataset too, and finishes an interrupted removal. Gives what the dataset held."""
    contents = find_contents(store)
    store.single_writer = True  # A server without create-if-absent has one writer, or none.
    end, _ = making_room(store, lambda: _commit_the_end(store), lambda: _smallest_data(store))
    end_key = keys.commit_key(end.version)
    for folders in ((*inventory.DATA_FOLDERS, keys.CHECKPOINTS), (keys.COMMITS,)):
        doomed = [one.key for one in inventory.own_objects(store, *folders) if one.key != end_key]
        for start in range(0, len(doomed), _DELETE_AT_ONCE):
            if not is_stored(store, end):  # Another removal has finished, so these may be a new dataset's.
                return contents
            store.delete(doomed[start : start + _DELETE_AT_ONCE])
    delete_commit(store, end)
    return contents


def _smallest_data(store: Store) -> list[ObjectInfo]:
    stored = inventory.own_objects(store, *inventory.DATA_FOLDERS, keys.CHECKPOINTS)
    return sorted(stored, key=lambda one: one.size)


def _commit_the_end(store: Store) -> Commit:
    deadline = time.monotonic() + store.timeout
    while time.monotonic() < deadline:
        latest = max(inventory.stored_versions(store), default=0)
        with suppress(IntegrityError, NotFoundError):
            if latest and (commit := read_commit(store, latest)).change.op == REMOVE:
                return commit
        try:
            end = publish(History(store), lambda history: Change(REMOVE, history.kind or DATASET))
        except (IntegrityError, NotFoundError):
            end = _end_a_damaged_chain(store, latest)
        except ConflictError:  # Another removal got there first.
            end = None
        if end is not None:
            return end
    raise UnavailableError(f"{store.url()} kept changing for {store.timeout:g} s. Stop its writers first.")


def _end_a_damaged_chain(store: Store, latest: int) -> Commit | None:
    """There is no parent to name; readers and writers go by the last commit's `op` alone."""
    version, now = min(latest + 1, _LAST_VERSION), datetime.now(UTC).isoformat(timespec="seconds")
    key, raw = (
        keys.commit_key(version),
        encode_commit(Change(REMOVE), version, keys.new_id(), keys.new_id(), now),
    )
    if version == latest:
        store.delete([key])
    return parse_commit(raw, store.url(key)) if store.create(key, raw) else None
