"""A pass over each source on the job's workers, for formats that have no index. The store keeps the results.

So a link that was interrupted or refused doesn't read its sources again, and memory doesn't grow with their number.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from objds.errors import IntegrityError, StoreError
from objds.format import keys
from objds.format.digest import damaged, digest_of
from objds.format.entries import SEAL_BYTES
from objds.format.history import History
from objds.format.links.segments import PinnedFile
from objds.format.refetch import with_refetch
from objds.importers.files.places import BucketPath, Place, absolute
from objds.progress import progress_bar
from objds.store import FolderStore, Store
from objds.threads import each
from objds.write.ingest import records
from objds.write.ingest.run import start_engine
from objds.write.ingest.schedule import run_tasks
from objds.write.ingest.shards import Destination
from objds.write.ingest.tasks import IngestJob

_VERSION = 1
_RETRIES = 2
_MOST_BYTES = 2**32
_FILES_PER_TASK = 8
_FETCHED_AT_ONCE, _FETCHED_BYTES = 32, 2**25


class _Scan(NamedTuple):
    """Scans a few files concurrently, since each scan mostly waits."""

    places: dict[str, Place]
    """By the key of its result."""

    def run(self, job: IngestJob) -> None:
        def scan(key: str) -> None:
            found = job.fn(self.places[key])
            job.to.store.put(key, [_seal(key, found), found])

        list(each(scan, list(self.places), len(self.places)))


class _Results:
    """Fetched a few at a time, since they are asked for in order."""

    def __init__(self, store: Store, keys: list[str], sizes: Mapping[str, int]) -> None:
        self._store, self._keys, self._sizes = store, keys, sizes
        self._fetched: dict[int, bytes] = {}

    def get(self, number: int) -> bytes:
        if number not in self._fetched:
            some = self._keys[number : number + _FETCHED_AT_ONCE]
            totals = accumulate(self._sizes.get(key, 0) for key in some)
            some = some[: max(1, sum(total <= _FETCHED_BYTES for total in totals))]
            self._fetched = dict(enumerate(each(partial(_fetch, self._store), some, len(some)), number))
        return self._fetched[number]


@dataclass
class FileScans:
    history: History | None
    """None in a dry run, whose results go to a temporary folder."""
    pins: Mapping[Any, PinnedFile]
    quick: bool
    engine: tuple[str, int | None, Mapping[str, Any]]
    """Its name, its number of workers and Ray's options."""
    timeout: float
    progress: bool | None
    cleanup: ExitStack
    _keys: list[str] = field(default_factory=list)

    def __call__(
        self, scan: Callable[[Place, bool], bytes], places: Sequence[Place]
    ) -> list[Callable[[], bytes]]:
        """Run `scan` on the workers, and return for each place a function that fetches its result."""
        engine, workers, ray_options = self.engine
        if self.history is None:
            folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="objds-"))
            store: Store = FolderStore(Path(folder), self.timeout)
            attempt, engine = keys.new_id(), "processes" if engine == "ray" else engine
        else:
            store, attempt = self.history.store, records.attempt_for("scans", self.history)
        store.prepare()
        wanted = {
            self._key(scan, place, attempt, number): _plain(place) for number, place in enumerate(places)
        }
        self._keys += wanted
        done = records.uploaded_files(store, attempt)
        if left := [(key, place) for key, place in wanted.items() if key not in done]:
            job = IngestJob(
                partial(_apply, scan, self.quick), Destination(store, (), {}, 0, attempt), None, False, None
            )
            workers = workers if engine == "ray" else min(workers or 1, len(left))
            step = min(_FILES_PER_TASK, -(-len(left) // (workers or len(left))))
            tasks = (_Scan(dict(left[at : at + step])) for at in range(0, len(left), step))
            with (
                closing(start_engine(engine, job, workers, ray_options)) as running,
                progress_bar("Reading", len(left), self.progress, " files") as bar,
            ):
                for task, _ in run_tasks(
                    running, tasks, _RETRIES, "read a source", "; what is finished is kept"
                ):
                    bar.update(len(task.places))
            done = records.uploaded_files(store, attempt)
        results = _Results(store, list(wanted), done)
        return [partial(results.get, number) for number in range(len(places))]

    def remove(self) -> None:
        """Once the link is published. A writer need not have the right to delete."""
        if self.history is not None and self._keys:
            with suppress(StoreError):
                self.history.store.delete(self._keys)

    def _key(self, scan: Callable[..., bytes], place: Place, attempt: str, number: int) -> str:
        if not (pin := self.pins[place]).tag:  # Nothing would tell that the file is still the same.
            return keys.file_key(attempt, keys.random_number())
        fingerprint = records.fingerprint_of(pin, number, scan.__qualname__, _VERSION, self.quick)
        return keys.file_key(attempt, int(fingerprint, 16) % 10**18)


def _apply(scan: Callable[[Place, bool], bytes], quick: bool, place: Place) -> bytes:
    return scan(place, quick)


def _plain(place: Place) -> Place:
    """The place in a form that a worker can open, and that doesn't fetch twice as the survey's does."""
    return BucketPath(place.store, place.key) if isinstance(place, BucketPath) else absolute(place)


def _seal(key: str, data: bytes) -> bytes:
    return digest_of([key.encode(), data]).encode()


def _fetch(store: Store, key: str) -> bytes:
    def checked() -> bytes:
        stored = store.get(key, _MOST_BYTES)
        if stored[:SEAL_BYTES] != _seal(key, data := stored[SEAL_BYTES:]):
            raise damaged(store.url(key), "it is not the listing that was stored, and is dropped. Link again")
        return data

    try:
        return with_refetch(checked)
    except IntegrityError:
        with suppress(StoreError):
            store.delete([key])
        raise
