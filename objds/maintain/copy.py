"""Copying a dataset: its checked objects first, then its commits byte for byte."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from objds.config import DataConfig
from objds.errors import CacheError, ConfigError, ConflictError, IntegrityError, ObjdsError, UnavailableError
from objds.format import keys
from objds.format.commit import RUN, Commit
from objds.format.digest import check_stored, checked_bytes
from objds.format.history import History
from objds.format.publish import create_commit, require_create_if_absent, require_uploaded, require_writable
from objds.maintain import inventory
from objds.maintain.inventory import Amount, Entry
from objds.progress import progress_bar
from objds.store import DEFAULT_TIMEOUT, Bytes, Store

_IN_MEMORY_BYTES = 64 * 2**20
_TRIES = 20


class Copied(NamedTuple):
    version: int
    commits: int
    copied: Amount
    present: Amount
    """What the destination held already."""


def copy_dataset(
    source: DataConfig,
    destination: DataConfig,
    *,
    workers: int | None = None,
    repair: bool = False,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Copied:
    """Make `destination` a copy of `source`, or bring such a copy up to date.

    Objects that the destination has published are taken as right if their size is; `repair` hashes them too.
    """
    original, store = source.history(timeout), destination.store(timeout)
    store.single_writer = single_writer
    _require_known_features(original)
    require_fitting_name(original, store)
    store.prepare()
    copy = History(store).update()
    _require_same_past(original, copy)
    if not copy.commits:
        require_unused(store)

    copied: dict[str, Entry] = {}
    for _ in range(_TRIES):
        with suppress(_FreedError), inventory.holding(original):
            _require_known_features(original)  # Both holding and trying again read newer commits.
            if not single_writer and copy.version < original.version:
                require_create_if_absent(store)
            wanted = _copy_objects(original, copy, copied, workers, repair)
            break
    else:
        raise UnavailableError(
            f"What {original.store.url()} holds is freed faster than it can be copied. Use keys that may write "
            "there, so that checkpoints can be held, or keep more of them."
        )
    commits = _copy_commits(original, copy, [entry.key for entry in wanted])
    if outdated := copied.keys() - {entry.key for entry in wanted}:  # From an earlier try.
        store.delete(sorted(outdated))
    new, present = ([entry for entry in wanted if (entry.key in copied) == was] for was in (True, False))
    return Copied(copy.version, commits, Amount.of(new), Amount.of(present))


class _FreedError(Exception):
    """The source has moved on, and freed an object that was yet to be copied."""


def _copy_objects(
    original: History, copy: History, copied: dict[str, Entry], workers: int | None, repair: bool
) -> list[Entry]:
    """Copy the missing objects. Returns all that the copy needs, and notes in `copied` what was sent."""
    store, oldest = copy.store, max(original.retired_before, copy.retired_before)
    newer = max(original, copy, key=lambda history: history.version)
    needed = inventory.needed_objects(newer.store, newer.commits, oldest)
    wanted = [(entry, commit) for entry, commit in needed.values() if commit.version <= original.version]
    sizes = {one.key: one.size for one in inventory.own_objects(store, *inventory.DATA_FOLDERS)}
    trusted_up_to = 0 if repair else copy.version
    failed: list[str] = []

    def bring(entry: Entry, commit: Commit) -> int:
        is_there = sizes.get(entry.key) == entry.size and (
            commit.version <= trusted_up_to or entry.key in copied or _is_intact(store, entry)
        )
        # If a new manifest can't be read at the source, its tensors are not among the wanted.
        is_new_manifest = (
            original.kind == RUN and commit.version > copy.version and entry in commit.change.files
        )
        if is_new_manifest or not is_there:
            try:
                with checked_contents(original.store, entry) as contents:
                    store.put(entry.key, [contents])
            except IntegrityError:
                failed.append(entry.key)
                raise
            copied[entry.key] = entry
        return entry.size

    def memory(pair: tuple[Entry, Commit]) -> int:
        return min(pair[0].size, _IN_MEMORY_BYTES)

    try:
        with progress_bar("Copying", sum(entry.size for entry, _ in wanted), None) as bar:
            for size in store.traffic.uploads(workers).each(lambda pair: bring(*pair), wanted, memory):
                bar.update(size)
    except IntegrityError as error:
        if failed and inventory.needed_now(original).isdisjoint(failed):
            raise _FreedError from error
        raise
    return [entry for entry, _ in wanted]


def _copy_commits(original: History, copy: History, uploaded: list[str]) -> int:
    """Copy the new commits. A `gc` or a writer at the destination takes the next number, and so stops this safely."""
    made = 0
    while True:
        _require_same_past(original, copy.update())
        if copy.version >= original.version:
            return made
        require_uploaded(copy.store, uploaded)
        before = copy.version
        for commit in original.commits[before:]:
            if create_commit(copy, commit.raw, uploaded[0] if uploaded else None) is None:
                break
            made += 1
        if copy.version >= original.version:
            return made
        if copy.version == before == copy.update().version:
            raise ConflictError(
                f"{copy.store.url(keys.commit_key(before + 1))} can't be made, yet holds no commit. Look at "
                "what is there, then copy again."
            )


def _require_known_features(original: History) -> None:
    """Refuse commits with unknown features, which may name objects that we don't see."""
    require_writable(original, original.kind or "")


def _require_same_past(original: History, copy: History) -> None:
    pairs = zip(original.commits, copy.commits, strict=False)
    parted = next((ours.version for ours, theirs in pairs if ours.raw != theirs.raw), None)
    if parted is None:
        return
    source, destination = original.store.url(), copy.store.url()
    raise ConflictError(
        (
            f"{destination} holds another dataset than {source}."
            if parted == 1
            else f"{destination} is a copy of {source}, but they have differed since version {parted}."
        )
        + " Copy to another name, or `objds rm` the destination first."
    )


def require_fitting_name(original: History, store: Store) -> None:
    if store.identity == original.store.identity:
        raise ConfigError(f"{store.url()} is both the source and the destination.")
    additional = original.described_by.additional if original.described_by else {}
    match = keys.NAME_WITH_DIGEST.fullmatch(os.path.basename(store.url()))
    if match and match[2] != keys.additional_digest(additional):
        raise ConfigError(
            f"The digest in {store.url()} doesn't stand for the source's additional={additional}. Keep the "
            "source's digest, or leave it out."
        )


def require_unused(store: Store) -> None:
    """Refuse a destination that holds other things: it was probably meant as the parent folder."""
    files = (one.key for one in store.objects("") if one.key and not one.key.startswith("."))
    if others := [*(set(store.folders()) - set(inventory.PATTERNS)), *islice(files, 1)]:
        raise ConfigError(
            f"{store.url()} holds other things, such as {min(others)!r}. End the destination with '/' to copy "
            "into it, or name a new folder."
        )


def _is_intact(store: Store, entry: Entry) -> bool:
    try:
        check_stored(store, entry.key, entry.size, entry.digest)
    except IntegrityError:
        return False
    return True


@contextmanager
def checked_contents(store: Store, entry: Entry) -> Iterator[Bytes]:
    if entry.size <= _IN_MEMORY_BYTES:
        yield checked_bytes(store, entry.key, entry.size, entry.digest)
        return
    with tempfile.TemporaryFile() as file:
        try:
            check_stored(store, entry.key, entry.size, entry.digest, file)
            file.flush()
        except ObjdsError:
            raise
        except OSError as error:
            raise CacheError(
                f"{store.url(entry.key)} ({entry.size:,} bytes) passes through {tempfile.gettempdir()}: "
                f"{error.strerror}. Point TMPDIR at a folder with room."
            ) from error
        yield memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
