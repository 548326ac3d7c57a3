"""A run's checkpoints as commits: which there are, what they need, and how one is added or dropped."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar

from objds.errors import ConfigError, ConflictError, IntegrityError, NotFoundError, UnavailableError
from objds.format import keys
from objds.format.checkpoints import holds
from objds.format.checkpoints.manifest import ChunkObject, Manifest, read_manifest
from objds.format.commit import APPEND, RUN, Change, Commit
from objds.format.digest import damaged, digest_of
from objds.format.entries import StoredFile, count, typed
from objds.format.history import History
from objds.format.publish import publish, require_uploaded
from objds.format.refetch import confirmed_listing
from objds.store import ObjectInfo, Store

T = TypeVar("T")

_PICKS = 6


class Saved(NamedTuple):
    """A checkpoint. Its name is its step as text, unless the framework that saved it has names of its own."""

    name: str
    step: int
    file: StoredFile
    commit: Commit


def kept(store: Store, commits: Sequence[Commit], oldest: int = 0) -> list[Saved]:
    """The checkpoints that are left after these commits, from version `oldest` on, in the order of saving."""
    found: dict[str, Saved] = {}
    for commit in commits:
        change = commit.change
        oldest = max(oldest, change.retired_before)
        try:
            for name in typed(change.extra.get("drops", []), list):
                found.pop(typed(name, str), None)
            for file in change.files:
                found.pop(file.name, None)
                step = count((file.extra or {}).get("step"), 0, 2**63 - 1)
                found[file.name] = Saved(file.name, step, file, commit)
        except ValueError as error:
            raise damaged(store.url(keys.commit_key(commit.version)), str(error)) from None
    return [saved for saved in found.values() if saved.commit.version >= oldest]


class Series:
    """The checkpoints of one run. It is not thread-safe."""

    def __init__(self, history: History) -> None:
        self.history, self.store = history, history.store
        self._objects: dict[str, frozenset[str]] = {}

    def update(self) -> list[Saved]:
        """The checkpoints that there are now."""
        with suppress(NotFoundError):  # The bucket or the folder is made by the first save.
            self.history.update()
        if self.history.kind not in (None, RUN):
            raise ConfigError(
                f"{self.store.url()} is a {self.history.kind}, and holds no checkpoints. Use another name."
            )
        return self.kept()

    def kept(self, oldest: int = 0) -> list[Saved]:
        return kept(self.store, self.history.commits, oldest)

    def pick(self, name: str | None) -> Saved | None:
        """The checkpoint of this name, or without one the last saved, if there is any."""
        there = self.update()
        if found := [saved for saved in there if name in (None, saved.name)]:
            return found[-1]
        if name is None:
            return None
        others = ", ".join(saved.name for saved in there[-20:]) or "none"
        raise NotFoundError(f"{self.store.url()} has no checkpoint {name}. It has {others}.")

    @contextmanager
    def holding(self, name: str | None) -> Iterator[Saved | None]:
        """As `pick`, and nobody frees it meanwhile."""
        with self._holding(lambda: list(filter(None, [self.pick(name)]))) as chosen:
            yield chosen[0] if chosen else None

    @contextmanager
    def holding_all(self) -> Iterator[None]:
        """Updates the history, and nobody frees the checkpoints that it then has."""
        with self._holding(self.update):
            yield

    def despite_freeing(self, work: Callable[[], T]) -> T:
        """Call `work`, which reads manifests, and retry it if a job has dropped one of them meanwhile."""
        deadline = time.monotonic() + self.store.timeout
        while time.monotonic() < deadline:
            before = {saved.file.key for saved in self.kept()}
            try:
                return work()
            except IntegrityError:
                if before <= {saved.file.key for saved in self.update()}:
                    raise
        raise self._outrun()

    def _outrun(self) -> UnavailableError:
        return UnavailableError(
            f"The checkpoints of {self.store.url()} are dropped faster than they can be read. Use keys that may "
            "write there, so that they can be held, or let the job keep more."
        )

    @contextmanager
    def _holding(self, choose: Callable[[], list[Saved]]) -> Iterator[list[Saved]]:
        """Hold the checkpoints that `choose` gives.

        It updates the history, and is asked again once the holds are stored.
        """
        held: set[int] = set()
        with ExitStack() as stack:
            for tries in range(_PICKS):
                chosen = choose()
                if not (wanted := {saved.commit.version for saved in chosen} - held):
                    yield chosen
                    return
                # To keep up with a job that saves quickly, also hold the versions that it has yet to make.
                wanted |= set(range(self.history.version + 1, self.history.version + 2**tries)) - held
                stack.enter_context(holds.hold(self.store, *wanted))
                held |= wanted
        raise self._outrun()

    def reusable(self, name: str, step: int) -> list[ChunkObject]:
        """The objects whose chunks a save may reuse: the previous checkpoint's.

        A later one's are not, so saving repairs.
        """
        before = [saved for saved in self.update() if saved.name != name and saved.step <= step]
        if before:
            with suppress(IntegrityError):
                objects = read_manifest(self.store, before[-1].file).objects
                sizes = {one.key: one.size for one in self.store.objects(keys.FILES)}
                return [pack for pack in objects if sizes.get(pack.key) == pack.file.size]
        return []

    def add(self, name: str, step: int, manifest: Manifest, attempt: str, keep: int | None) -> None:
        """Publish a checkpoint, and drop all but the last `keep` in the same commit."""
        raw, used = manifest.encode(), {pack.key for pack in manifest.objects}
        file = StoredFile(name, keys.file_key(attempt, 0), len(raw), digest_of([raw]), {"step": step})
        reused = {key for key in used if keys.attempt_of(key) != attempt}
        self.store.put(file.key, [raw])
        require_uploaded(self.store, sorted(used - reused))
        planned_at = self.history.version

        def propose(history: History) -> Change | None:
            if attempt in history.attempts:
                return None
            there = self.kept()
            if history.version != planned_at and not reused <= self._needed_by(there):
                raise ConflictError(
                    f"Another writer dropped the checkpoint of {self.store.url()} that this one shares tensors "
                    "with, so nothing was published. Save it again."
                )
            others = [saved.name for saved in there if saved.name != name]
            drops = others[: max(0, len(others) + 1 - keep)] if keep else []
            return Change(APPEND, RUN, attempt, files=(file,), extra={"drops": drops})

        publish(self.history, propose)
        self._objects[file.key] = frozenset({file.key, *used})

    def drop(self, name: str) -> None:
        def propose(_: History) -> Change | None:
            is_there = any(saved.name == name for saved in self.kept())
            return Change(APPEND, RUN, extra={"drops": [name]}) if is_there else None

        publish(self.history, propose)

    def free(self) -> None:
        """Delete what only dropped checkpoints need."""
        if len(self.kept()) < sum(len(commit.change.files) for commit in self.history.commits):
            self.store.delete([one.key for one in self.despite_freeing(self.unneeded)])

    def needed(self) -> set[str]:
        """The keys that the checkpoints need now."""
        self.update()
        return self.despite_freeing(lambda: self._needed_by(self.kept()))

    def unneeded(self, stored: Sequence[ObjectInfo] | None = None, oldest: int = 0) -> list[ObjectInfo]:
        """Expired holds, and published objects that no checkpoint needs which is kept or held."""
        stored = confirmed_listing(self.store, keys.FILES) if stored is None else stored
        held = {holds.held_version(one.key) for one in stored if not holds.has_expired(one)}
        files = [file for one in self.history.commits if one.version in held for file in one.change.files]
        needed = self._needed_by(self.kept(oldest))
        for file in files:
            with suppress(IntegrityError):  # Its reader came too late, and will find that out.
                needed |= self._objects_of(file)
        return [one for one in stored if one.key not in needed and self._is_done_with(one)]

    def owns(self, key: str) -> bool:
        """Whether an object is a hold or was published, rather than left by an unfinished save."""
        return holds.held_version(key) is not None or keys.attempt_of(key) in self.history.attempts

    def _is_done_with(self, one: ObjectInfo) -> bool:
        if holds.held_version(one.key) is not None:
            return holds.has_expired(one)
        return keys.FILE_KEY.fullmatch(one.key) is not None and self.owns(one.key)

    def _needed_by(self, checkpoints: Iterable[Saved]) -> set[str]:
        self._objects = {saved.file.key: self._objects_of(saved.file) for saved in checkpoints}
        return set().union(*self._objects.values())

    def _objects_of(self, file: StoredFile) -> frozenset[str]:
        return self._objects.get(file.key) or frozenset(
            {file.key, *(pack.key for pack in read_manifest(self.store, file).objects)}
        )
