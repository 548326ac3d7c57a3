"""File locks that the OS frees when their process dies, and that a forked child doesn't inherit."""

import errno
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from objds.errors import CacheError
from objds.format.keys import new_id
from objds.locks import reading_lock
from objds.process import after_fork, forks_delayed

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
_OWNER = re.compile(r"(\d{1,9})-[0-9a-f]{32}(\.part)?\Z")

if sys.platform == "win32":
    import msvcrt

    def try_lock(descriptor: int, shared: bool = False) -> bool | None:
        if shared:  # Windows itself refuses to delete a mapped file.
            return True
        # A byte far past the contents, which stay readable.
        os.lseek(descriptor, 2**31 - 2, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        finally:
            os.lseek(descriptor, 0, os.SEEK_SET)
        return True
else:
    import fcntl

    def try_lock(descriptor: int, shared: bool = False) -> bool | None:
        """Try to lock a file, and return whether that worked, or None where the file system has no locks."""
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return None
        return True


_held: set["LockedFile"] = set()


class LockedFile:
    """An open file that this process has locked exclusively, as far as its file system has locks."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor
        self.staying_open = reading_lock()
        """Held by another thread that uses the descriptor."""

    @classmethod
    def try_open(cls, path: str, create: bool = True) -> Self | None:
        """Open and lock a file. None if someone else holds it, or has just renamed or removed it."""
        with forks_delayed():
            descriptor = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0) | (os.O_CREAT * create), 0o600)
            file = cls(path, descriptor)
            _held.add(file)
        try:
            got = try_lock(descriptor)
            if got is None:
                got = create or not _owner_lives(path)
            if got and file.has_its_name():
                return file
        except BaseException:
            file.close()
            raise
        file.close()
        return None

    def has_its_name(self) -> bool:
        """Whether the path still leads to this file, which may have been removed or renamed."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False

    def read(self) -> bytes:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return os.read(self.descriptor, os.fstat(self.descriptor).st_size)

    def rewrite(self, contents: bytes) -> None:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        os.write(self.descriptor, contents)
        os.ftruncate(self.descriptor, len(contents))

    def rename(self, path: str) -> None:
        if sys.platform == "win32":  # It can't rename or remove an open file.
            self.close()
        os.replace(self.path, path)
        self.close()

    def remove(self) -> None:
        if sys.platform == "win32":
            self.close()
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        self.close()

    def close(self) -> None:
        with forks_delayed(), self.staying_open:
            if self in _held:
                _held.remove(self)
                os.close(self.descriptor)

    @property
    def is_open(self) -> bool:
        return self in _held


def owned_name() -> str:
    """A new name for a file of this process. Without locks, it tells others whether the file is abandoned."""
    return f"{os.getpid()}-{new_id()}"


def _owner_lives(path: str) -> bool:
    with suppress(OSError):
        if owner := _OWNER.search(path):
            os.kill(int(owner[1]), 0)
            return True
    return False


def remove_if_unlocked(path: str) -> bool:
    """Remove a file that nobody holds, and return whether it is gone."""
    try:
        file = LockedFile.try_open(path, create=False)
        if file is not None:
            file.remove()
    except FileNotFoundError:
        return True
    except PermissionError:
        return False
    return file is not None


@contextmanager
def locked(path: str, timeout: float) -> Iterator[LockedFile]:
    deadline, pause = time.monotonic() + timeout, 0.0005
    while (file := LockedFile.try_open(path)) is None:
        if time.monotonic() > deadline:
            raise CacheError(
                f"Another process has held {path} for {timeout:g} s; it may be suspended. Resume or end it, or "
                "use another cache folder."
            )
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
    try:
        yield file
    finally:
        file.close()


def _close_inherited() -> None:
    while _held:
        os.close((file := _held.pop()).descriptor)
        file.staying_open = reading_lock()


after_fork(_close_inherited)
