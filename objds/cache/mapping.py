"""A read-only map of a file that holds no file descriptor, so that thousands can be open at once."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from objds.cache.folder import PARTIAL
from objds.cache.locks import try_lock
from objds.process import after_fork, forks_delayed

_open: "weakref.WeakSet[Mapping]" = weakref.WeakSet()


def map_budget() -> int:
    """How many shards a process may map. A quarter of what Linux allows is left to libraries and malloc."""
    allowed = 65_530
    with suppress(OSError, ValueError), open("/proc/sys/vm/max_map_count", "rb") as file:
        allowed = int(file.read())
    return allowed * 3 // 4


class Mapping:
    """Mapped until closed or dropped; a forked child starts without it.

    On Linux the map keeps the file's shared lock alive, which tells evictors that its bytes are in use.
    """

    def __init__(self, path: str, size: int, accept: Callable[[os.stat_result], bool], lock: bool) -> None:
        """Maps the first `size` bytes. Raises FileNotFoundError unless `accept` agrees to the very file opened."""
        with forks_delayed(), open(path, "rb", buffering=0) as file:
            held = not lock or try_lock(file.fileno(), shared=True) is not False
            status = os.fstat(file.fileno())
            if not (held and status.st_nlink and status.st_size >= size and accept(status)):
                raise FileNotFoundError(path)
            self.address, unmap = _map(file.fileno(), size)
            self.path, self.size, self.status = path, size, status
            self.name = os.path.basename(path)
            self.close = weakref.finalize(self, unmap)
            self.close.atexit = False  # Daemon threads may still be reading.
            _open.add(self)

    def tail(self, size: int) -> bytes:
        return ctypes.string_at(self.address + self.size - size, size)

    def is_among(self, names: set[str]) -> bool:
        """Whether its file has one of these names, also if it was a partial copy and has become whole since."""
        return self.name in names or self.name.removesuffix(PARTIAL) in names

    def was_removed(self) -> bool:
        try:
            return not os.path.samestat(self.status, os.stat(self.path))
        except OSError:
            return True


def will_need(starts: np.ndarray, stops: np.ndarray) -> None:
    """Have the OS start reading the mapped pages between these addresses."""
    if sys.platform != "win32":
        advise, starts = _libc().madvise, starts & -mmap.PAGESIZE
        for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
            advise(start, size, mmap.MADV_WILLNEED)


def _map(descriptor: int, size: int) -> tuple[int, Callable[[], object]]:
    if sys.platform == "win32":
        mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.uint8).ctypes.data, mapped.close
    # Before Python 3.13, the mmap module keeps a descriptor for every map.
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address, lambda: libc.munmap(address, size)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int64,
    ]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _close_inherited() -> None:
    for mapping in list(_open):
        mapping.close()


after_fork(_close_inherited)
