"""The cache folder's layout, its lock, and who is using it.

<cache>/user-<uid>/lock                  held for every change of the accounts; holds the bytes in use
                  /evictions             names the latest evicted files, whose maps readers drop
                  /<dataset id>/data/    checked copies, named by digest, `.part` and `.evicted` files
                               /checked/ a mark for each file that this job has hashed
                               /kept/    a mark for each file that a `clear=False` run used
                               /leases/  a locked file for each live user
"""

import errno
import getpass
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

import platformdirs

from objds.cache.locks import LockedFile, locked, remove_if_unlocked
from objds.errors import CacheError, ObjdsError
from objds.format.keys import ID, encode_name

DATA, CHECKED, KEPT, LEASES = "data", "checked", "kept", "leases"
PART, EVICTED = ".part", ".evicted"


class LeaseTerms(NamedTuple):
    limit: int | None
    pins: list[str]
    """What a loader will read, soonest first."""
    held: list[str]


class CacheFolder:
    """One user's part of a cache. Users don't share files, so none can read, break or block another's."""

    def __init__(self, root: str | os.PathLike[str] | None, timeout: float) -> None:
        chosen = root or os.environ.get("OBJDS_CACHE") or platformdirs.user_cache_dir("objds")
        self.root = os.path.abspath(os.path.expanduser(chosen))
        user = os.geteuid() if hasattr(os, "geteuid") else encode_name(getpass.getuser())
        self.path = os.path.join(self.root, f"user-{user}")
        self.timeout = timeout

    def at(self, *parts: str) -> str:
        return os.sep.join((self.path, *parts))

    def create(self) -> None:
        _make_shared(self.root)
        with suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        if hasattr(os, "geteuid") and os.lstat(self.path).st_uid != os.geteuid():
            raise CacheError(f"{self.path} belongs to another user. Choose another cache folder.")

    def lock(self) -> AbstractContextManager[LockedFile]:
        return locked(self.at("lock"), self.timeout)

    def datasets(self) -> list[str]:
        return [name for name in self.names() if ID.fullmatch(name)]

    def names(self, *parts: str) -> list[str]:
        try:
            return os.listdir(self.at(*parts))
        except FileNotFoundError:
            return []

    def live_leases(self, dataset: str) -> list[LeaseTerms]:
        """Under the lock. Removes the leases of dead processes on the way."""
        terms = []
        for name in self.names(dataset, LEASES):
            path = self.at(dataset, LEASES, name)
            if not remove_if_unlocked(path):
                with suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
                    terms.append(LeaseTerms(*json.load(file)))
        return terms

    def tidy(self, dataset: str, *, even_kept: bool = False) -> None:
        """Under the lock, for a dataset that nobody uses: remove what no run asked to keep."""
        kept = set() if even_kept else set(self.names(dataset, KEPT)) & set(self.names(dataset, DATA))
        if not kept:
            shutil.rmtree(self.at(dataset), ignore_errors=True)
            return
        shutil.rmtree(self.at(dataset, CHECKED), ignore_errors=True)
        for part in (DATA, KEPT):
            for name in set(self.names(dataset, part)) - kept:
                with suppress(OSError):
                    os.unlink(self.at(dataset, part, name))

    @contextmanager
    def clear_errors(self) -> Iterator[None]:
        """Turns the disk's errors into ones that say what to do."""
        try:
            yield
        except ObjdsError:
            raise
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise CacheError(
                    f"The disk of the cache folder {self.root} is full ({error.strerror}). Set cache_limit below "
                    "its free space, choose another cache_folder_path, or read with index=True."
                ) from error
            if error.errno == errno.ENOMEM:
                raise CacheError(
                    "This process can't map another shard: it is out of address space, or of memory maps. Raise "
                    "`ulimit -v` or vm.max_map_count, close other readers, or read with index=True."
                ) from error
            raise CacheError(
                f"The cache folder {self.root} can't be used: {error}. Choose another with cache_folder_path "
                "or OBJDS_CACHE, or read with index=True."
            ) from error


def check_mark(name: str, status: os.stat_result) -> str:
    """Names a file as it is now. Any write changes its ctime, which, unlike mtime, can't be set back."""
    return f"{name}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


def _make_shared(path: str) -> None:
    """Below a folder that anyone may write to, such as /tmp, the first user leaves room for the next."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent != path:
        _make_shared(parent)
    with suppress(FileExistsError):
        os.mkdir(path)
        mode = stat.S_IMODE(os.stat(parent).st_mode)
        if mode & (stat.S_IWOTH | stat.S_IWGRP):
            os.chmod(path, mode | stat.S_ISVTX)
