"""Garbage collection: commit what is retired, and only then delete it."""

import time
from dataclasses import dataclass, field
from functools import partial

from objds.format import keys
from objds.format.checkpoints.series import Series
from objds.format.commit import DATASET, GC, MAX_COMMIT_BYTES, RUN, Change
from objds.format.history import History, pack_commits
from objds.format.numbering import DELETED, IDS
from objds.format.publish import publish, require_create_if_absent, require_writable
from objds.format.refetch import holds
from objds.maintain import inventory
from objds.maintain.holders import Holders, holders_of
from objds.maintain.room import making_room
from objds.store import ObjectInfo, Store

DEFAULT_MIN_AGE = 24 * 3600.0
_DELETE_AT_ONCE = 1000


@dataclass
class Garbage:
    orphans: list[ObjectInfo]
    """Uploaded and never published."""
    spared: list[ObjectInfo]
    """Orphans whose writer may still be at work."""
    outdated: list[ObjectInfo]
    """Needed only by retired versions."""
    attempts: set[str]
    """The attempts that have yet to be retired."""
    versions: range
    """The versions that have yet to be retired."""
    checkpoints: list[int]
    """The packs of commits that are missing or damaged, and so are to be rebuilt."""
    kept_tags: list[str]
    """The tags that keep a version which would otherwise be retired."""
    holders: Holders = field(init=False)

    def __bool__(self) -> bool:
        return bool(self.orphans or self.outdated or self.versions or self.checkpoints)


def find_garbage(store: Store, min_age: float = DEFAULT_MIN_AGE, keep_versions: int | None = None) -> Garbage:
    """What `collect_garbage` would do now. Changes nothing."""
    history = _open(store)
    garbage = _steady_survey(history, min_age, keep_versions)
    garbage.checkpoints = _bad_checkpoints(history)
    return garbage


def collect_garbage(
    store: Store,
    min_age: float = DEFAULT_MIN_AGE,
    keep_versions: int | None = None,
    single_writer: bool = False,
) -> Garbage:
    """Delete orphans older than `min_age` seconds, and all but the last `keep_versions` writes' versions."""
    store.single_writer = single_writer
    history = _open(store)
    surveys: list[Garbage] = []

    def propose(history: History) -> Change | None:
        # A writer that won the race may have published what was an orphan a moment ago.
        surveys[:] = [garbage := _steady_survey(history, min_age, keep_versions)]
        if not (garbage.attempts or garbage.versions):
            return None
        if not single_writer:
            require_create_if_absent(store)
        return Change(
            op=GC,
            kind=history.kind or DATASET,
            retired_attempts=tuple(sorted(garbage.attempts)),
            retired_before=garbage.versions.stop if garbage.versions else 0,
        )

    _, deleted = making_room(
        store, lambda: publish(history, propose), lambda: [*surveys[0].orphans, *surveys[0].outdated]
    )
    (garbage,) = surveys
    if history.kind == RUN and garbage.versions:  # A load may have begun just before the commit.
        series = Series(history)
        garbage.outdated = series.despite_freeing(series.unneeded)
    doomed = [one.key for one in (*garbage.orphans, *garbage.outdated)]
    for start in range(0, len(doomed), _DELETE_AT_ONCE):
        store.delete(doomed[start : start + _DELETE_AT_ONCE])
    for one in deleted:
        is_outdated = keys.attempt_of(one.key) in history.attempts
        (garbage.outdated if is_outdated else garbage.orphans).append(one)
    garbage.checkpoints = _bad_checkpoints(history)
    for version in garbage.checkpoints:
        store.put(keys.checkpoint_key(version), [_pack(history, version)])
    return garbage


def _open(store: Store) -> History:
    checkpoints = inventory.stored_versions(store, keys.CHECKPOINTS)
    history = History(store).update()
    if checkpoints and checkpoints[-1] > history.version:
        # The shards of lost commits look like orphans.
        raise inventory.lost_commits(store, checkpoints[-1], history.version)
    if not history.commits and not any(inventory.own_objects(store, *inventory.PATTERNS)):
        raise inventory.nothing_at(store)
    return history


def _steady_survey(history: History, min_age: float, keep_versions: int | None) -> Garbage:
    survey = partial(_survey, history, min_age, keep_versions)
    return Series(history).despite_freeing(survey) if history.kind == RUN else survey()


def _survey(history: History, min_age: float, keep_versions: int | None) -> Garbage:
    require_writable(history, history.kind or DATASET)
    writes = [commit.version for commit in history.commits if commit.change.writes]
    if run := history.kind == RUN and Series(history):
        writes = [saved.commit.version for saved in run.kept()]
    oldest = was_oldest = max(1, history.retired_before)
    if keep_versions is not None and len(writes) > keep_versions:
        oldest = max(oldest, writes[-keep_versions])
    needed = {} if run else inventory.needed_objects(history.store, history.commits, oldest)
    # They hold nothing but row numbers, and let a saved state go on after a takedown.
    numbering = {
        table.key
        for commit in history.commits
        for table in commit.change.tables
        if table.name in (DELETED, IDS)
    }
    published = {entry.key for commit in history.commits for entry in commit.change.objects}
    kept = sorted(name for name, version in history.tags.items() if version < oldest)
    garbage = Garbage([], [], [], set(), range(was_oldest, oldest), [], kept)

    def is_young(one: ObjectInfo) -> bool:
        # With no minimum, a store whose clock runs ahead spares nothing either.
        return min_age > 0 and time.time() - one.modified < min_age

    stored = list(inventory.own_objects(history.store, *inventory.DATA_FOLDERS))
    if run:
        garbage.outdated = run.unneeded(stored, oldest)
        stored = [one for one in stored if inventory.is_temporary(one.key) or not run.owns(one.key)]
    at_work = {keys.attempt_of(one.key) for one in stored if is_young(one)} - history.retired_attempts
    for one in stored:
        attempt = keys.attempt_of(one.key)
        if one.key in needed or one.key in numbering:
            continue
        if one.key in published:
            garbage.outdated.append(one)
        elif attempt in at_work:
            garbage.spared.append(one)
        else:
            garbage.orphans.append(one)
            # A write whose temporary file is gone fails by itself.
            if attempt not in history.retired_attempts and not inventory.is_temporary(one.key):
                garbage.attempts.add(attempt)
    garbage.holders = holders_of(history, oldest, [one.key for one in garbage.spared])
    if history.store.in_place:
        for one in inventory.own_objects(history.store, keys.COMMITS, keys.CHECKPOINTS):
            if inventory.is_temporary(one.key):
                (garbage.spared if is_young(one) else garbage.orphans).append(one)
    return garbage


def _bad_checkpoints(history: History) -> list[int]:
    step = keys.COMMITS_PER_CHECKPOINT
    return [last for last in range(step, history.version + 1, step) if _needs_rebuilding(history, last)]


def _needs_rebuilding(history: History, version: int) -> bool:
    pack = _pack(history, version)
    return len(pack) <= MAX_COMMIT_BYTES and not holds(history.store, keys.checkpoint_key(version), pack)


def _pack(history: History, version: int) -> bytes:
    return pack_commits(history.commits[version - keys.COMMITS_PER_CHECKPOINT : version])
