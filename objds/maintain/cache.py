"""What the cache holds, and clearing what no live process uses."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from objds.cache import offline
from objds.cache.folder import CREDIT, DATA, LEASES, CacheFolder, room_taken
from objds.cache.heartbeat import lease_is_beating
from objds.cache.locks import LockedFile
from objds.cache.plans import plans_of
from objds.errors import CacheError, NotFoundError, ObjdsError
from objds.format.commit import parse_commit

_SHORTEST_ID = 8


@dataclass
class Cached:
    dataset_id: str | None
    """None for saved commits that can't be read."""
    name: str | None = None
    """Known only if the commits were saved for offline use."""
    files: int = 0
    size: int = 0
    in_use: bool = False
    records: list[str] = field(default_factory=list)
    """The dataset's files in the `offline` folder."""


def list_cache(folder: CacheFolder, only: Sequence[str] = ()) -> list[Cached]:
    """The cached datasets, or those in `only`, which holds names or the starts of ids. Changes nothing."""
    if not os.path.isdir(folder.user_path):
        return _chosen([], only, folder)
    with _locked(folder):
        return _chosen(_scan(folder), only, folder)


def clear_cache(folder: CacheFolder, only: Sequence[str] = ()) -> list[Cached]:
    """Remove the datasets of `list_cache` that are not in use. Returns all of them, removed or not."""
    if not os.path.isdir(folder.user_path):
        return _chosen([], only, folder)
    # A process takes its lease under this lock too, so none can start between the look and the removal.
    with _locked(folder):
        found = _chosen(_scan(folder), only, folder)
        for one in found:
            if not one.in_use:
                _remove(folder, one)
        return found


@contextmanager
def _locked(folder: CacheFolder) -> Iterator[None]:
    with folder.clear_errors():
        os.makedirs(folder.path, exist_ok=True)  # This host may have no part yet.
        with folder.lock():
            yield


def _scan(folder: CacheFolder) -> list[Cached]:
    found: dict[str | None, Cached] = {}
    counted: set[tuple[str, int]] = set()  # Hosts link to each other's copies.
    for part in (folder, *folder.other_hosts()):
        for dataset in part.datasets():
            one = found.setdefault(dataset, Cached(dataset))
            one.in_use |= _is_in_use(part, dataset, is_elsewhere=part is not folder)
            for name in part.names(dataset, DATA):
                with suppress(FileNotFoundError):
                    status = os.stat(part.at(dataset, DATA, name))
                    if (name, status.st_ino) not in counted and not name.endswith(CREDIT):
                        counted.add((name, status.st_ino))
                        one.files, one.size = one.files + 1, one.size + room_taken(name, status)
    for dataset, paths in plans_of(folder).items():
        one = found.setdefault(dataset, Cached(dataset))
        one.files, one.size = one.files + len(paths), one.size + sum(map(_size, paths))
    anything_in_use = any(one.in_use for one in found.values())
    for record in offline.records(folder):
        path, mark = os.path.join(offline.records_folder(folder), record), offline.version_mark(record)
        dataset_id, known_as = (mark[0], None) if mark else _read_record(path)
        one = found.setdefault(dataset_id, Cached(dataset_id))
        one.name = known_as or one.name
        one.size += _size(path)
        one.records.append(record)
        if dataset_id is None and not record.endswith(".jsonl"):  # It may be half written.
            one.in_use |= anything_in_use
    return sorted(found.values(), key=lambda one: (one.name or "", one.dataset_id or ""))


def _is_in_use(folder: CacheFolder, dataset: str, is_elsewhere: bool) -> bool:
    """Whether a live process has a lease. Dead processes' leases stay, so that the next job cleans up after them."""
    for name in folder.names(dataset, LEASES):
        if is_elsewhere and lease_is_beating(folder.at(dataset, LEASES, name)):
            return True
        with suppress(FileNotFoundError):
            lease = LockedFile.try_open(folder.at(dataset, LEASES, name), create=False)
            if lease is None:
                return True
            lease.close()
    return False


def _read_record(path: str) -> tuple[str | None, str | None]:
    with suppress(OSError, ObjdsError), open(path, "rb") as file:
        for line in file:
            commit = parse_commit(line.rstrip(b"\n"), path)
            if commit.change.writes:
                return commit.dataset_id, commit.change.name
    return None, None


def _chosen(found: list[Cached], only: Sequence[str], folder: CacheFolder) -> list[Cached]:
    def matches(one: Cached, text: str) -> bool:
        return text == one.name or (len(text) >= _SHORTEST_ID and (one.dataset_id or "").startswith(text))

    for text in only:
        if not any(matches(one, text) for one in found):
            raise NotFoundError(
                f"{text!r} is not in the cache at {folder.root}. Give a name or an id from `objds cache ls`."
            )
    return [one for one in found if not only or any(matches(one, text) for text in only)]


def _remove(folder: CacheFolder, cached: Cached) -> None:
    for record in cached.records:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(offline.records_folder(folder), record))
    if cached.dataset_id is not None:
        for plan in plans_of(folder).get(cached.dataset_id, []):
            with suppress(FileNotFoundError):
                os.unlink(plan)
        for part in (folder, *folder.other_hosts()):
            part.tidy(cached.dataset_id, even_kept=True)
            if os.path.exists(path := part.at(cached.dataset_id)):
                raise CacheError(f"{path} could not be removed. Check its permissions.")


def _size(path: str) -> int:
    with suppress(FileNotFoundError):
        return os.stat(path).st_size
    return 0
