"""One user's hold on a dataset in the cache. A run of overlapping leases is a job."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from enum import Enum
from functools import cached_property, partial
from typing import NamedTuple

from objds.cache import heartbeat, room
from objds.cache.folder import CHECKED, CREDIT, DATA, KEPT, LEASES, PART, PARTIAL, CacheFolder, touch
from objds.cache.locks import LockedFile, owned_name
from objds.cache.mapping import Mapping as FileMap
from objds.cache.partial import PartialCopy, journal_start, write_at
from objds.cache.room import Room
from objds.errors import CacheError, ClosedError, ObjdsError
from objds.format.shard_reader import file_matches
from objds.locks import reading_lock
from objds.store import Bytes

_HUGE_PAGE = 2**21
_START_ATTEMPTS = 20
# Renewing a credit takes dozens of system calls, each of which waits for the GIL, and holds up all downloads.
_LEAST_CREDIT_BYTES, _FIRST_CREDIT_BYTES, _MOST_CREDIT_BYTES = 16 * 2**20, 64 * 2**20, 2**30
_CREDIT_GROWTH = 4
_PAGES_BYTES = 8192  # What a write may take beyond its own bytes.


class Item(NamedTuple):
    """Something to keep in the cache, or to check where it lies."""

    name: str
    parts: Sequence[tuple[int, str]]
    """The size and digest of each stretch of its bytes."""
    in_place: str | None = None

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.parts)

    @property
    def partial(self) -> "Item":
        return Item(self.name + PARTIAL, self.parts)


class Outcome(Enum):
    READY = "ready"
    ARRIVING = "a running process is at it, and gives up by its own timeout"
    BUSY = "someone else holds it, or room is being made"
    NO_ROOM = "no room"


_REFUSALS = {Room.SOON: Outcome.BUSY, Room.NONE: Outcome.NO_ROOM}


class Lease:
    def __init__(self, folder: CacheFolder, dataset_id: str, limit: int | None, keep: bool) -> None:
        self.folder, self._dataset, self._limit, self._keep = folder, dataset_id, limit, keep
        self._pins: list[str] = []
        self._held: set[str] = set()
        self._claims = heartbeat.for_claims()
        self._crediting = reading_lock(crowded=True)
        self._credit = self._writing = self._written = 0
        self._kept_elsewhere: dict[str, str] | None = None
        with folder.clear_errors():
            folder.create()
            folder.warn_if_on_network()
            with folder.lock():
                if not folder.live_leases(
                    dataset_id
                ):  # A new job may use what is there, but trusts none of it.
                    shutil.rmtree(self._at(CHECKED), ignore_errors=True)
                self._file = self._open_lease()
                self._file.rewrite(json.dumps([limit, [], []]).encode())
                room.smallest_limit(folder, joining=(dataset_id, limit))
        if folder.is_on_network:
            heartbeat.for_leases().add(self._file)

    def release(self) -> None:
        """End the lease. A dataset's last lease removes what no run asked to keep."""
        if not self._file.is_open:
            return
        try:
            with suppress(OSError), self.folder.lock():
                with suppress(FileNotFoundError):
                    os.unlink(self._credit_path)
                self._file.remove()
                if not self.folder.live_leases(self._dataset):
                    self.folder.tidy(self._dataset)
        finally:
            self._file.close()

    def pin(self, sizes: Mapping[str, int]) -> None:
        """Replace this lease's pins. A pinned copy is evicted only for one that another loader needs much sooner."""
        pins = [f"{name} {size}" for name, size in sizes.items()]
        if pins != self._pins:
            self._pins = pins
            self._write_terms()

    def hold(self, name: str) -> None:
        """Protect a file from eviction for as long as the lease lasts."""
        self._held.add(name)
        self._write_terms()

    def smallest_limit(self) -> int | None:
        with self.folder.clear_errors(), self.folder.lock():
            return room.smallest_limit(self.folder)

    def room(self, wanted: int) -> int:
        with self.folder.clear_errors(), self.folder.lock():
            return room.limit_for(self.folder, wanted)

    def advice_for_room(self) -> str:
        if self.smallest_limit() is not None:
            return "Raise cache_limit."
        return f"Free some space for {self.folder.root}, or choose another cache_folder_path."

    @cached_property
    def takes_parts(self) -> bool:
        with self.folder.clear_errors():
            return self.folder.has_sparse_files()

    def path(self, item: Item) -> str:
        return item.in_place or self._at(DATA, item.name)

    def map(self, item: Item, is_partial: bool = False) -> FileMap | None:
        """The item's bytes, if it is there and this job has checked it."""
        item = item.partial if is_partial else item
        with self.folder.clear_errors():
            try:
                mapping = FileMap(
                    self.path(item), item.size, partial(self._is_checked, item), not item.in_place
                )
                self._mark_kept(item)
            except FileNotFoundError:
                return None
            return mapping

    def ensure(
        self, item: Item, fetch: Callable[[], Iterable[Bytes]], urgent: bool, or_partial: bool = False
    ) -> Outcome:
        """Check the item, or fetch it, unless that was done. Never waits for another process.

        `fetch` gives the item's bytes, and raises before its end if they are wrong. With `or_partial`, a partial copy
        that is there already will do.
        """
        with self.unless_cleared():
            if self.is_ready(item, or_partial):
                return Outcome.READY
            with self.claim_on(item) as refusal:
                if outcome := refusal or self.take_over(item, or_partial):
                    return outcome
                return (
                    self._check_in_place(item, fetch)
                    if item.in_place
                    else self._download(item, fetch, urgent)
                )
        return Outcome.BUSY

    def is_ready(self, item: Item, or_partial: bool) -> bool:
        return self._is_ready(item) or (or_partial and not item.in_place and self._is_ready(item.partial))

    def take_over(self, item: Item, or_partial: bool) -> Outcome | None:
        """Check a copy that another process, job or host has left, under a claim. None if there is no valid one."""
        if self.is_ready(item, or_partial):
            return Outcome.READY
        if item.in_place:
            return None
        if outcome := Outcome.READY if self._check_copy(item) else self._borrow(item):
            return outcome
        return Outcome.READY if or_partial and self._check_partial(item.partial) else None

    def finish(self, item: Item, copy: PartialCopy, complete: Callable[[], None]) -> Outcome:
        """Give a partial copy the item's own name, once `complete` has added all that it lacks, and checked it."""
        with self.unless_cleared(), self.claim_on(item) as refusal:
            if refusal or self._is_ready(item):
                return refusal or Outcome.READY
            complete()
            if self.folder.is_on_network:
                copy.flush()
            with self.folder.lock():
                self._require_held()
                if os.path.samestat(copy.status(), os.stat(copy.path)):
                    self._mark_kept(item)
                    self._pass_on_kept(item)
                    os.replace(copy.path, self.path(item))
                    copy.cut_journal()
                    self._mark_checked(item, copy.status())
                    return Outcome.READY
        return Outcome.BUSY

    def discard_partial(self, item: Item) -> None:
        with self.folder.clear_errors(), self.folder.lock():
            room.retire(self.folder, self._dataset, item.partial.name)

    @contextmanager
    def room_for(self, name: str, size: int, urgent: bool) -> Iterator[Outcome | None]:
        """Gives None if that many bytes may be written to a partial copy meanwhile.

        Room is taken for many parts at once, as a credit: an empty file whose size others count.
        """
        size += _PAGES_BYTES
        with self._crediting:
            self._require_held()
            refusal = None if size <= self._credit else self._renew_credit(name, size, urgent)
            if refusal is None:
                self._credit, self._writing = self._credit - size, self._writing + size
        try:
            yield refusal
        finally:
            if refusal is None:
                with self._crediting:
                    self._writing, self._written = self._writing - size, self._written + size

    def _renew_credit(self, name: str, size: int, urgent: bool) -> Outcome | None:
        with self.folder.lock() as account, open(self._credit_path, "ab") as credit:
            self._require_held()
            self._credit = 0
            credit.truncate(self._writing)
            wish = self._credit_wanted
            granted, extra = room.reserve(self.folder, account, self._dataset, name, size, urgent, wish)
            if granted is Room.GRANTED:
                credit.truncate(self._writing + size + extra)
                self._credit = size + extra
            return _REFUSALS.get(granted)

    @property
    def _credit_wanted(self) -> int:
        grown = _CREDIT_GROWTH * (self._written + self._writing)
        return min(max(grown, _FIRST_CREDIT_BYTES), _MOST_CREDIT_BYTES)

    @property
    def _credit_path(self) -> str:
        return self._at(DATA, os.path.basename(self._file.path) + CREDIT)

    @contextmanager
    def unless_cleared(self) -> Iterator[None]:
        """Leaves the block if the folder was cleared, by hand or by a process that can't see this lease's lock."""
        with self.folder.clear_errors():
            self._require_held()
            try:
                yield
            except ObjdsError:
                self._kept_elsewhere = None  # It may be pulled before the next attempt.
                raise
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                self._require_held()
                self._make_folders()

    @contextmanager
    def claim_on(self, item: Item) -> Iterator[Outcome | None]:
        """Claim the item. Yields None unless someone else has it. Claims only avoid duplicate downloads."""
        path = self._at(DATA, item.name + PART)
        if heartbeat.claim_is_beating(path):
            yield Outcome.ARRIVING
        elif (claim := LockedFile.try_open(path)) is None:
            yield Outcome.BUSY
        else:
            try:
                self._claims.add(claim)
                yield None
            finally:
                # A download may outlast its lease, and a new job may have claimed the same name by then.
                with closing(claim), suppress(OSError):
                    if claim.has_its_name():
                        claim.remove()

    def _check_partial(self, item: Item) -> bool:
        """Adopt a partial copy that an earlier job left, if it is valid."""
        with suppress(FileNotFoundError, PermissionError), PartialCopy(self.path(item), item.size) as copy:
            if copy.is_sound():
                self._mark_checked(item, copy.status())
                return True
            with self.folder.lock():
                room.retire(self.folder, self._dataset, item.name)
        return False

    def begin_partial(self, item: Item, ending: Bytes, urgent: bool) -> Outcome:
        """Create a partial copy that has only the item's last bytes, `ending`. Hold the item's claim."""
        name, item = item.name, item.partial
        with self.room_for(name, len(ending), urgent) as refusal:
            if refusal or not (
                file := LockedFile.try_open(self._at(DATA, f"{item.name}.{owned_name()}{PART}"))
            ):
                return refusal or Outcome.BUSY
            try:
                os.ftruncate(file.descriptor, journal_start(item.size))
                write_at(file.descriptor, item.size - len(ending), ending)
                self._mark_checked(item, os.fstat(file.descriptor))
                file.rename(self.path(item))
            except BaseException:
                file.remove()
                raise
        return Outcome.READY

    def _open_lease(self) -> LockedFile:
        for _ in range(
            _START_ATTEMPTS
        ):  # Where locks don't work, a job that ends may clear the folder meanwhile.
            self._make_folders()
            with suppress(FileNotFoundError):
                if file := LockedFile.try_open(self._at(LEASES, owned_name())):
                    return file
        raise CacheError(f"{self.folder.root} doesn't support file locks. Choose a local cache folder.")

    def _make_folders(self) -> None:
        for part in (DATA, CHECKED, KEPT, LEASES):
            with suppress(FileNotFoundError, FileExistsError):  # Being cleared; the caller tries again.
                os.makedirs(self._at(part), exist_ok=True)

    def _at(self, *parts: str) -> str:
        return self.folder.at(self._dataset, *parts)

    def _write_terms(self) -> None:
        with self.folder.clear_errors(), self.folder.lock():
            if self._file.is_open:
                self._file.rewrite(json.dumps([self._limit, self._pins, list(self._held)]).encode())

    def _require_held(self) -> None:
        if not self._file.is_open:
            raise ClosedError("This reader was closed.")

    def _is_checked(self, item: Item, status: os.stat_result) -> bool:
        has_size = status.st_size == item.size or item.name.endswith(PARTIAL)
        return has_size and os.path.exists(self._at(CHECKED, self.folder.check_mark(item.name, status)))

    def _is_ready(self, item: Item) -> bool:
        try:
            ready = self._is_checked(item, os.stat(self.path(item)))
        except FileNotFoundError:
            return False
        if ready:
            self._mark_kept(item)
        return ready

    def _mark_checked(self, item: Item, status: os.stat_result) -> None:
        touch(self._at(CHECKED, self.folder.check_mark(item.name, status)))

    def _mark_kept(self, item: Item) -> None:
        if self._keep and not item.in_place:
            touch(self._at(KEPT, item.name))

    def _pass_on_kept(self, item: Item) -> None:
        """If an earlier run kept the partial copy, mark the whole copy as kept too."""
        with suppress(FileNotFoundError):
            os.replace(self._at(KEPT, item.partial.name), self._at(KEPT, item.name))

    def _check_copy(self, item: Item) -> bool:
        """Hash the cached copy, if there is one."""
        with suppress(FileNotFoundError, PermissionError), open(self.path(item), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size == item.size and file_matches(file, item.parts):
                self._mark_checked(item, status)
                self._mark_kept(item)
                return True
        return False

    def _check_in_place(self, item: Item, fetch: Callable[[], Iterable[Bytes]]) -> Outcome:
        status = None
        with suppress(OSError):  # The store's own error, below, says what is wrong.
            status = os.stat(self.path(item))
        for _ in fetch():
            self._require_held()
        if status is None:
            return Outcome.BUSY
        self._mark_checked(item, status)
        return Outcome.READY

    def _make_room(self, item: Item, account: LockedFile, urgent: bool) -> Outcome | None:
        """Evict to make room for the item, and return None on success. Hold the folder's lock."""
        if os.path.lexists(self.path(item)):
            room.retire(self.folder, self._dataset, item.name)
        if os.path.lexists(self.path(item.partial)):
            self._pass_on_kept(item)
            room.retire(self.folder, self._dataset, item.partial.name)
        return _REFUSALS.get(
            room.reserve(self.folder, account, self._dataset, item.name, item.size, urgent)[0]
        )

    def _make_room_and_credit(self, item: Item, account: LockedFile, urgent: bool) -> Outcome | None:
        """Make room for the item, and for the next ones too if there is plenty. Hold both locks."""
        self._require_held()
        self._credit = 0
        with suppress(FileNotFoundError):
            os.truncate(self._credit_path, self._writing)
        if refusal := self._make_room(item, account, urgent):
            return refusal
        if size := room.advance(self.folder, account, _LEAST_CREDIT_BYTES, self._credit_wanted):
            with open(self._credit_path, "ab") as credit:
                credit.truncate(self._writing + size)
            self._credit = size
        return None

    def _borrow(self, item: Item) -> Outcome | None:
        """Link to a copy that another host keeps. None if there is no sound one."""
        if (elsewhere := self._kept_elsewhere) is None:
            elsewhere = self._kept_elsewhere = self.folder.kept_elsewhere(self._dataset)
        if (theirs := elsewhere.get(item.name)) is None:
            return None
        with self.folder.lock() as account:
            # A link costs no download, so it is always worth an eviction.
            if refusal := self._make_room(item, account, urgent=True):
                return refusal
            try:
                os.link(theirs, self.path(item))  # It outlasts their eviction, which would break our maps.
            except OSError:
                with suppress(OSError):
                    os.symlink(theirs, self.path(item))
        return Outcome.READY if self._check_copy(item) else None

    def _download(self, item: Item, fetch: Callable[[], Iterable[Bytes]], urgent: bool) -> Outcome:
        """Download into a file with a unique name, so that nobody else writes to it, even if locks don't work."""
        replaces = os.path.lexists(self.path(item)) or os.path.lexists(self.path(item.partial))
        with ExitStack() as cleanup:
            with ExitStack() as locks:
                # Beside a thread that runs Python, only a few downloads a second would get the folder's lock.
                with self._crediting:
                    if on_credit := not replaces and item.size + _PAGES_BYTES <= self._credit:
                        refusal = cleanup.enter_context(self.room_for(item.name, item.size, urgent))
                    else:
                        refusal = self._make_room_and_credit(
                            item, locks.enter_context(self.folder.lock()), urgent
                        )
                if refusal:
                    return refusal
                part = LockedFile.try_open(self._at(DATA, f"{item.name}.{owned_name()}{PART}"))
                if part is None:
                    return Outcome.BUSY
                cleanup.callback(part.remove)
                os.ftruncate(part.descriptor, item.size)  # So that a scan counts all of it from the start.
            with open(part.descriptor, "wb", closefd=False) as file:
                for piece in _in_huge_pages(fetch()):
                    self._require_held()
                    file.write(piece)
            if self.folder.is_on_network:  # A failed write shows only here, and the server sets the mtime.
                os.fsync(part.descriptor)
            # A scan must count the credit, or see the file under one name or the other.
            with nullcontext() if on_credit else self.folder.lock():
                self._require_held()
                if not part.has_its_name():
                    return Outcome.BUSY
                self._mark_kept(item)
                written = os.fstat(part.descriptor)
                part.rename(self.path(item))
                if os.path.samestat(written, status := os.stat(self.path(item))):
                    self._mark_checked(item, status)
        return Outcome.READY


def _in_huge_pages(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """Linux keeps a file written this way in huge pages, which take far fewer faults to map and read."""
    pending = bytearray()
    for piece in pieces:
        view = memoryview(piece)
        if pending:
            lacking = _HUGE_PAGE - len(pending)
            pending += view[:lacking]
            if len(pending) < _HUGE_PAGE:
                continue
            yield pending
            view = view[lacking:]
        if whole := len(view) - len(view) % _HUGE_PAGE:
            yield view[:whole]
        pending = bytearray(view[whole:])
    yield pending
