"""Keeps the cache folder within its limit. Everything here runs under the folder's lock."""

import math
import os
import time
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from objds.cache import evictions
from objds.cache.folder import CHECKED, DATA, EVICTED, LEASES, PART, CacheFolder, LeaseTerms
from objds.cache.locks import LockedFile, remove_if_unlocked
from objds.format.keys import new_id
from objds.process import after_fork

# Freeing a little more than is needed spares most downloads a scan of the folder.
_SPARE_SHARE = 0.02
_NEAR_PINS = 4
_MANY_DATASETS = 100
_KEPT_SECONDS = 1.0


class Room(Enum):
    GRANTED = "granted"
    SOON = "once readers have dropped the evicted maps"
    NONE = "none"


class _Entry(NamedTuple):
    dataset: str
    name: str
    status: os.stat_result


_limits: dict[str, tuple[float, int | None]] = {}
after_fork(_limits.clear)


def smallest_limit(folder: CacheFolder, joining: tuple[str, int | None] | None = None) -> int | None:
    """Given the dataset and limit of a lease just taken, it also removes what killed jobs left of other datasets.

    With hundreds of datasets open, the answer is kept for up to a second, or each would look at all the others.
    """
    began = time.monotonic()
    until, limit = _limits.get(folder.path, (0.0, None))
    limits = [limit, joining[1] if joining else None]
    if began >= until:
        datasets, limits = folder.datasets(), []
        for dataset in datasets:
            had_leases, leases = folder.names(dataset, LEASES), folder.live_leases(dataset)
            limits += [lease.limit for lease in leases]
            if joining and dataset != joining[0] and had_leases and not leases:
                folder.tidy(dataset)
        until = time.monotonic() + _KEPT_SECONDS * (len(datasets) > _MANY_DATASETS)
    _limits[folder.path] = until, min((one for one in limits if one is not None), default=None)
    return _limits[folder.path][1]


def reserve(
    folder: CacheFolder, account: LockedFile, dataset: str, name: str, size: int, urgent: bool
) -> Room:
    """Count `size` more bytes as used, evicting if need be.

    Shards of datasets in use are evicted only for one that is `urgent` or pinned: doing so for the reads of a
    random sampler would download a shard for every row.
    """
    limit = smallest_limit(folder)
    # The count may be too high, after a kill or a clearing, and is never too low.
    text = account.read()
    used = int(text) if text.strip().isdigit() else None
    room = Room.GRANTED
    if used is None or (limit is not None and used + size > limit):
        entries, used, leaving = _scan(folder)
        if limit is not None and used + size > limit:
            leases = {one: folder.live_leases(one) for one in folder.datasets()}
            unpinned, distant = _victims(entries, leases, (dataset, name), urgent)
            excess = used - leaving + size - limit
            if excess > _bytes(unpinned + distant):
                room = Room.NONE
            else:
                spare = min(excess + int(limit * _SPARE_SHARE), _bytes(unpinned)) if excess > 0 else 0
                used -= _evict(folder, unpinned + distant, max(excess, spare))
                room = Room.GRANTED if used + size <= limit else Room.SOON
    account.rewrite(b"%20d" % (used + size * (room is Room.GRANTED)))
    return room


def retire(folder: CacheFolder, dataset: str, name: str) -> None:
    _take_out(folder, dataset, name)
    evictions.announce(folder, [name])


def _take_out(folder: CacheFolder, dataset: str, name: str) -> bool:
    """False while someone is known to map the file; until then its bytes count."""
    path = folder.at(dataset, DATA, name)
    with suppress(FileNotFoundError):
        status = os.stat(path)
        with suppress(FileNotFoundError):
            os.unlink(folder.at(dataset, CHECKED, folder.check_mark(name, status)))
        if status.st_nlink > 1:  # Another host has it too, and its maps must not hold this one up.
            os.unlink(path)
    if remove_if_unlocked(path):
        return True
    with suppress(FileNotFoundError, PermissionError):
        os.rename(path, f"{path}.{new_id()}{EVICTED}")
    return False


def _scan(folder: CacheFolder) -> tuple[list[_Entry], int, int]:
    """The whole files, all bytes in use, and those of them that were evicted but are still mapped."""
    entries, used, leaving = [], 0, 0
    for dataset in folder.datasets():
        for name in folder.names(dataset, DATA):
            path = folder.at(dataset, DATA, name)
            if name.endswith((PART, EVICTED)) and remove_if_unlocked(path):
                continue
            evicted = name.endswith(EVICTED) or name.startswith(".nfs")  # NFS renames what is deleted in use.
            with suppress(FileNotFoundError):
                status = os.stat(path)
                used += status.st_size
                leaving += status.st_size * evicted
                if not (evicted or name.endswith(PART)):
                    entries.append(_Entry(dataset, name, status))
    return entries, used, leaving


def _victims(
    entries: list[_Entry], leases: dict[str, list[LeaseTerms]], newcomer: tuple[str, str], urgent: bool
) -> tuple[list[_Entry], list[_Entry]]:
    """What may go for `newcomer`, best first: what nobody has pinned, and pins needed far later than it.

    The second kind keeps a loader that has filled the cache with its lead from starving another.
    """
    places: dict[tuple[str, str], int] = {}
    for dataset, terms in leases.items():
        for lease in terms:
            for place, name in [*enumerate(lease.pins), *((0, name) for name in lease.held)]:
                places[dataset, name] = min(place, places.get((dataset, name), place))
    any_dataset = urgent or newcomer in places
    unpinned = [
        one for one in entries if one[:2] not in places and (any_dataset or not leases.get(one.dataset))
    ]
    unpinned.sort(key=lambda entry: (bool(leases.get(entry.dataset)), entry.status.st_mtime_ns))
    far = 2 * places.get(newcomer, math.inf) + _NEAR_PINS
    distant = [entry for entry in entries if places.get(entry[:2], 0) > far]
    return unpinned, sorted(distant, key=lambda entry: -places[entry[:2]])


def _bytes(entries: list[_Entry]) -> int:
    return sum(entry.status.st_size for entry in entries)


def _evict(folder: CacheFolder, victims: list[_Entry], wanted: int) -> int:
    """Evict `wanted` bytes, and tell how many are free already."""
    freed, names = 0, []
    for dataset, name, status in victims:
        if wanted <= 0:
            break
        wanted -= status.st_size
        freed += status.st_size * _take_out(folder, dataset, name)
        names.append(name)
    if names:  # Even those that seem unused: only on Linux does a map keep its lock.
        evictions.announce(folder, names)
    return freed
