"""The cache folder's layout, its lock, and who is using it.

<cache>/user-<uid>/lock                  held for every change of the accounts; holds the bytes in use
                  /evictions             names the latest evicted files, whose maps readers drop
                  /<dataset id>/data/    copies, named by digest; `.partial`, `.part`, `.credit` and `.evicted` files
                               /checked/ a mark for each file that this job has hashed
                               /kept/    a mark for each file that a `clear=False` run used
                               /leases/  a locked file for each live user
                  /offline/              the commits and versions that `clear=False` runs opened
                  /plans/                best-fit plans, named by dataset and digest
                  /hosts/<host>/         on a network file system: each host's own lock, evictions and datasets
"""

import copy
import errno
import getpass
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, Self

import platformdirs

from objds.cache.locks import LockedFile, locked, remove_if_unlocked
from objds.cache.network import network_file_system
from objds.errors import CacheError, ObjdsError, ObjdsWarning
from objds.format.keys import ID, encode_name
from objds.process import PerProcess

DATA, CHECKED, KEPT, LEASES = "data", "checked", "kept", "leases"
PART, PARTIAL, CREDIT, EVICTED = ".part", ".partial", ".credit", ".evicted"
_HOSTS = "hosts"
_PROBE_BYTES = 2**16

_warned_of: set[str] = set()


class LeaseTerms(NamedTuple):
    limit: int | None
    pins: list[str]
    """What a loader will read, soonest first: each a name, a space, and the bytes that it wants of it."""
    held: list[str]


class CacheFolder:
    """One user's part of a cache. Users don't share files, so none can read, break or block another's.

    On a network file system it is this host's part of that, since locks may not reach from host to host.
    """

    def __init__(self, root: str | os.PathLike[str] | None, timeout: float) -> None:
        chosen = root or os.environ.get("OBJDS_CACHE") or platformdirs.user_cache_dir("objds")
        self.root = os.path.abspath(os.path.expanduser(chosen))
        user = os.geteuid() if hasattr(os, "geteuid") else encode_name(getpass.getuser())
        self.user_path = os.path.join(self.root, f"user-{user}")
        self.timeout = timeout
        self._path: PerProcess[str] = PerProcess()  # A pickled reader may wake up on another host.
        self._has_warned = False

    @property
    def path(self) -> str:
        return self._path.get(self._choose_path)

    @property
    def is_on_network(self) -> bool:
        return self.path != self.user_path

    def other_hosts(self) -> list[Self]:
        """The same user's folders of other hosts. Their locks can't be relied on from here."""
        paths = [self.user_path]
        with suppress(FileNotFoundError), os.scandir(os.path.join(self.user_path, _HOSTS)) as hosts:
            paths += [host.path for host in hosts if host.is_dir()]
        return [self._at_path(path) for path in paths if path != self.path]

    def at(self, *parts: str) -> str:
        return os.sep.join((self.path, *parts))

    def create(self) -> None:
        _make_shared(self.root)
        with suppress(FileExistsError):
            os.mkdir(self.user_path, 0o700)
        if hasattr(os, "geteuid") and os.lstat(self.user_path).st_uid != os.geteuid():
            raise CacheError(f"{self.user_path} belongs to another user. Choose another cache folder.")
        os.makedirs(self.path, exist_ok=True)

    def warn_if_on_network(self) -> None:
        """Warn once for a process and the workers that it starts."""
        if self.is_on_network and not self._has_warned and self.root not in _warned_of:
            _warned_of.add(self.root)
            warnings.warn(
                f"The cache folder {self.root} is on a network file system ({network_file_system(self.root)}), "
                "which is slow to read from, and where each host downloads copies of its own. Point OBJDS_CACHE "
                "or cache_folder_path at a local disk, unless this is where `objds pull` keeps data for other hosts.",
                ObjdsWarning,
                stacklevel=1,
            )
        self._has_warned = True

    def lock(self) -> AbstractContextManager[LockedFile]:
        return locked(self.at("lock"), self.timeout)

    def datasets(self) -> list[str]:
        return [name for name in self.names() if ID.fullmatch(name)]

    def names(self, *parts: str) -> list[str]:
        try:
            return os.listdir(self.at(*parts))
        except FileNotFoundError:
            return []

    def kept(self, dataset: str) -> set[str]:
        marks = set(self.names(dataset, KEPT))
        return marks and marks & set(self.names(dataset, DATA))

    def kept_elsewhere(self, dataset: str) -> dict[str, str]:
        """The path of each file that another host keeps."""
        return {name: one.at(dataset, DATA, name) for one in self.other_hosts() for name in one.kept(dataset)}

    def has_sparse_files(self) -> bool:
        if sys.platform == "win32":
            return False
        with tempfile.TemporaryFile(dir=self.path) as probe:
            probe.truncate(_PROBE_BYTES)
            return os.fstat(probe.fileno()).st_blocks * 512 < _PROBE_BYTES

    def check_mark(self, name: str, status: os.stat_result) -> str:
        """The name of the mark that a file was checked. It includes the ctime, which any write changes for good."""
        if name.endswith(PARTIAL):  # It keeps changing.
            return f"{name}-{status.st_ino}"
        # But on Windows stat and fstat disagree about it, and on a network another host's link changes it.
        changed = 0 if sys.platform == "win32" or self.is_on_network else status.st_ctime_ns
        return f"{name}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{changed}"

    def live_leases(self, dataset: str) -> list[LeaseTerms]:
        """The live leases, after removing those of dead processes. Hold the folder's lock."""
        terms = []
        for name in self.names(dataset, LEASES):
            path = self.at(dataset, LEASES, name)
            if not remove_if_unlocked(path):
                with suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
                    terms.append(LeaseTerms(*json.load(file)))
        return terms

    def tidy(self, dataset: str, *, even_kept: bool = False) -> None:
        """Remove what no run asked to keep, of a dataset that nobody uses. Hold the folder's lock."""
        kept = set() if even_kept else self.kept(dataset)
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
            if error.errno == errno.EMFILE:
                raise CacheError(
                    "This process has too many open files, and each open dataset keeps one. Raise `ulimit -n`, or "
                    "close the readers that you no longer need."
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

    def _choose_path(self) -> str:
        if network_file_system(self.root) is None:
            return self.user_path
        return os.path.join(self.user_path, _HOSTS, encode_name(socket.gethostname() or "unnamed"))

    def _at_path(self, path: str) -> Self:
        other = copy.copy(self)
        other._path = PerProcess()
        other._path.value = path
        return other


def room_taken(name: str, status: os.stat_result) -> int:
    """A partial copy takes only what was written, and any other file its full size from the start."""
    is_sparse = PARTIAL in name and sys.platform != "win32"
    return status.st_blocks * 512 if is_sparse else status.st_size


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
