"""Keeps the cache folder within its limit. Everything here runs under the folder's lock."""

import math
import os
import shutil
import time
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from objds.cache import evictions
from objds.cache.folder import (
    CHECKED,
    CREDIT,
    DATA,
    EVICTED,
    LEASES,
    PART,
    PARTIAL,
    CacheFolder,
    LeaseTerms,
    room_taken,
)
from objds.cache.locks import LockedFile, remove_if_unlocked
from objds.format.keys import new_id
from objds.process import after_fork

# Freeing a little more than is needed spares most downloads a scan of the folder, and a wait for readers to unmap.
_SPARE_SHARE, _SPARE_SHARE_IF_SMALL, _ENOUGH_SPARE_BYTES = 0.02, 0.125, 64 * 2**20
_NEAR_PINS = 4
_STALE_FROM = 1.5
# The pages of a copy that was just begun. If those made it stale, tiny shards would evict each other for ever.
_FRESH_COPY_BYTES = 16 * 1024
_EXTRA_SHARE, _ADVANCE_SHARE = 1 / 128, 1 / 32
# What is left free without a cache_limit: a tenth of the disk up to this, but at most half of what there is.
_MOST_MARGIN_BYTES = 16 * 2**30
_MANY_DATASETS = 100
_KEPT_SECONDS = 1.0


class Room(Enum):
    GRANTED = "granted"
    SOON = "once readers have dropped the evicted maps"
    NONE = "none"


class _Entry(NamedTuple):
    dataset: str
    name: str
    size: int
    changed: int

    @property
    def pin(self) -> tuple[str, str]:
        return self.dataset, self.name.removesuffix(PARTIAL)


class _Contents(NamedTuple):
    entries: list[_Entry]
    """The copies that can be evicted."""
    used: int
    leaving: int
    """The bytes that were evicted, but are still mapped."""
    written: int
    """The bytes that the disk has given out, which is less than `used` while downloads are under way."""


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


def limit_for(folder: CacheFolder, wanted: int) -> int:
    """The smallest limit, or else what the disk can spare. That is exact only if it is less than `wanted`."""
    if (limit := smallest_limit(folder)) is not None:
        return limit
    return spare if (spare := _spare(folder, 0)) >= wanted else _spare(folder, _scan(folder).written)


def reserve(
    folder: CacheFolder, account: LockedFile, dataset: str, name: str, size: int, urgent: bool, extra: int = 0
) -> tuple[Room, int]:
    """Count `size` more bytes as used, evicting if need be, and as much of `extra` as is given back with the answer.

    Shards of datasets in use are evicted only for one that is `urgent` or pinned: doing so for the reads of a
    random sampler would download a shard for every row.
    """
    given, room = smallest_limit(folder), Room.GRANTED
    # The count may be too high, after a kill or a clearing, and is never too low.
    used, spare = _numbers_in(account)
    if (
        spare < 0
        or used + size > (limit := given or spare)
        or not (given or _spare(folder, used) >= used + size)
    ):
        entries, used, leaving, written = _scan(folder)
        spare = _spare(folder, written)
        if used + size > (limit := given or spare):
            leases = {one: folder.live_leases(one) for one in folder.datasets()}
            unpinned, pinned = _victims(entries, leases, (dataset, name), urgent)
            excess = used - leaving + size - limit
            if excess > _bytes(unpinned + pinned):
                room = Room.NONE
            else:
                slack = max(limit * _SPARE_SHARE, min(limit * _SPARE_SHARE_IF_SMALL, _ENOUGH_SPARE_BYTES))
                more = min(excess + int(slack), _bytes(unpinned)) if excess > 0 else 0
                used -= _evict(folder, unpinned + pinned, max(excess, more))
                room = Room.GRANTED if used + size <= limit else Room.SOON
    extra = max(0, min(extra, limit - used - size, int(limit * _EXTRA_SHARE)))
    account.rewrite(b"%20d %20d" % (used + (size + extra) * (room is Room.GRANTED), spare))
    return room, extra


def advance(folder: CacheFolder, account: LockedFile, least: int, most: int) -> int:
    """Reserve bytes for coming downloads, if that is a small share of the free room. Returns how many."""
    used, spare = _numbers_in(account)
    if (size := min(most, int(((smallest_limit(folder) or spare) - used) * _ADVANCE_SHARE))) < least:
        return 0
    account.rewrite(b"%20d %20d" % (used + size, spare))
    return size


def _numbers_in(account: LockedFile) -> tuple[int, int]:
    """The bytes in use, and what the disk could spare when that was last looked at; -1 if never."""
    numbers = [int(one) for one in account.read().split() if one.isdigit()]
    return (numbers[0], numbers[1]) if len(numbers) == 2 else (0, -1)


def _spare(folder: CacheFolder, used: int) -> int:
    """What the cache may take of its disk, on which it has `used` bytes already."""
    disk = shutil.disk_usage(folder.path)
    return used + disk.free - min(disk.total // 10, _MOST_MARGIN_BYTES, (used + disk.free) // 2)


def retire(folder: CacheFolder, dataset: str, name: str) -> None:
    _take_out(folder, dataset, name)
    evictions.announce(folder, [name])


def _take_out(folder: CacheFolder, dataset: str, name: str) -> bool:
    """Evict a file. Returns False while someone is known to map it, since its bytes count until then."""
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


def _scan(folder: CacheFolder) -> _Contents:
    entries, used, leaving, written = [], 0, 0, 0
    for dataset in folder.datasets():
        for name in folder.names(dataset, DATA):
            path = folder.at(dataset, DATA, name)
            if name.endswith((PART, EVICTED)) and remove_if_unlocked(path):
                continue
            evicted = name.endswith(EVICTED) or name.startswith(".nfs")  # NFS renames what is deleted in use.
            with suppress(FileNotFoundError):
                if name.endswith(CREDIT) and remove_if_unlocked(
                    folder.at(dataset, LEASES, name[: -len(CREDIT)])
                ):
                    os.unlink(path)
                size = room_taken(name, status := os.stat(path))
                used, leaving = used + size, leaving + size * evicted
                written += min(size, getattr(status, "st_blocks", size) * 512)
                if not (evicted or name.endswith((PART, CREDIT))):
                    entries.append(_Entry(dataset, name, size, status.st_mtime_ns))
    return _Contents(entries, used, leaving, written)


def _victims(
    entries: list[_Entry], leases: dict[str, list[LeaseTerms]], newcomer: tuple[str, str], urgent: bool
) -> tuple[list[_Entry], list[_Entry]]:
    """What may go for `newcomer`, best first: what nobody has pinned, and some pinned copies.

    Those are partial copies with much that has been read already, and then what is needed far later than the
    newcomer. The last kind keeps a loader that has filled the cache with its lead from starving another.
    """
    places: dict[tuple[str, str], int] = {}
    wanted: dict[tuple[str, str], float] = {}
    for dataset, terms in leases.items():
        for lease in terms:
            for place, pin in [*enumerate(lease.pins), *((0, name) for name in lease.held)]:
                name, _, size = pin.partition(" ")
                places[dataset, name] = min(place, places.get((dataset, name), place))
                wanted[dataset, name] = max(float(size or math.inf), wanted.get((dataset, name), 0))
    any_dataset = urgent or newcomer in places
    unpinned = [
        one for one in entries if one.pin not in places and (any_dataset or not leases.get(one.dataset))
    ]
    unpinned.sort(key=lambda entry: (bool(leases.get(entry.dataset)), entry.changed))
    if newcomer not in places:
        return unpinned, []
    pinned = [one for one in entries if one.pin in places]
    stale = [
        one
        for one in pinned
        if one.name.endswith(PARTIAL) and one.size > _STALE_FROM * wanted[one.pin] + _FRESH_COPY_BYTES
    ]
    stale.sort(key=lambda entry: wanted[entry.pin] / entry.size)
    distant = [one for one in pinned if places[one.pin] > 2 * places[newcomer] + _NEAR_PINS]
    return unpinned, list(dict.fromkeys(stale + sorted(distant, key=lambda entry: -places[entry.pin])))


def _bytes(entries: list[_Entry]) -> int:
    return sum(entry.size for entry in entries)


def _evict(folder: CacheFolder, victims: list[_Entry], wanted: int) -> int:
    """Evict `wanted` bytes, and return how many of them are free already."""
    freed, names = 0, []
    for dataset, name, size, _ in victims:
        if wanted <= 0:
            break
        wanted -= size
        freed += size * _take_out(folder, dataset, name)
        names.append(name)
    if names:  # Even those that seem unused: only on Linux does a map keep its lock.
        evictions.announce(folder, names)
    return freed
