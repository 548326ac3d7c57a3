"""What the cache holds, and clearing what no live process uses."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from objds.cache.folder import DATA, LEASES, CacheFolder
from objds.cache.locks import LockedFile
from objds.cache.offline import OFFLINE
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
    """Its files in the `offline` folder."""


def list_cache(folder: CacheFolder, only: Sequence[str] = ()) -> list[Cached]:
    """`only` holds names, or the starts of ids. Changes nothing."""
    if not os.path.isdir(folder.path):
        return _chosen([], only, folder)
    with folder.clear_errors(), folder.lock():
        return _chosen(_scan(folder), only, folder)


def clear_cache(folder: CacheFolder, only: Sequence[str] = ()) -> list[Cached]:
    """Remove those of `list_cache` that are not in use, and give them all."""
    if not os.path.isdir(folder.path):
        return _chosen([], only, folder)
    # A process takes its lease under this lock too, so none can start between the look and the removal.
    with folder.clear_errors(), folder.lock():
        found = _chosen(_scan(folder), only, folder)
        for one in found:
            if not one.in_use:
                _remove(folder, one)
        return found


def _scan(folder: CacheFolder) -> list[Cached]:
    found: dict[str | None, Cached] = {}
    for dataset in folder.datasets():
        sizes = [_size(folder.at(dataset, DATA, name)) for name in folder.names(dataset, DATA)]
        found[dataset] = Cached(dataset, None, len(sizes), sum(sizes), _is_in_use(folder, dataset))
    anything_in_use = any(one.in_use for one in found.values())
    for record in folder.names(OFFLINE):
        dataset_id, name = _read_record(folder.at(OFFLINE, record))
        one = found.setdefault(dataset_id, Cached(dataset_id))
        one.name = name or one.name
        one.size += _size(folder.at(OFFLINE, record))
        one.records.append(record)
        if dataset_id is None and not record.endswith(".jsonl"):  # It may be half written.
            one.in_use |= anything_in_use
    return sorted(found.values(), key=lambda one: (one.name or "", one.dataset_id or ""))


def _is_in_use(folder: CacheFolder, dataset: str) -> bool:
    """Leaves the leases of dead processes, by which the next job knows to clean up after them."""
    for name in folder.names(dataset, LEASES):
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
            os.unlink(folder.at(OFFLINE, record))
    if cached.dataset_id is not None:
        folder.tidy(cached.dataset_id, even_kept=True)
        if os.path.exists(path := folder.at(cached.dataset_id)):
            raise CacheError(f"{path} could not be removed. Check its permissions.")


def _size(path: str) -> int:
    with suppress(FileNotFoundError):
        return os.stat(path).st_size
    return 0
