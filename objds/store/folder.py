"""A store in a local or network folder."""

import errno
import os
import secrets
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from objds.errors import AccessError, ConflictError, IntegrityError, ObjdsError, StoreError
from objds.store.base import DEFAULT_TIMEOUT, Bytes, ObjectInfo, Range, Store
from objds.store.buffers import transient_buffer
from objds.store.keys import check_key, check_range, missing, too_large, too_short, wrong_size
from objds.store.transfers import count_moved

_PIECE = 2**20
_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_NO_HARD_LINKS_ON_WINDOWS = (1, 50)  # ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED, both EINVAL to Python
_FOLDER_ATTEMPTS = 20

_Body = TypeVar("_Body", bytes, memoryview)


class DiskFullError(StoreError):
    """The disk, or the user's quota on it, has no room."""


class FolderStore(Store):
    """Objects are files. The root may be a symbolic link; links below it must stay below it."""

    in_place = True
    atomic_create = True  # by hard links

    def __init__(self, path: Path, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.timeout = timeout
        self._top = self.path  # deletes remove emptied folders below this one

    def __repr__(self) -> str:
        return f"FolderStore({str(self.path)!r})"

    def child(self, path: str) -> "FolderStore":
        child = FolderStore(self.path / check_key(path) if path else self.path, self.timeout)
        child._top = self._top
        return child

    def url(self, key: str = "") -> str:
        return str(self.path / key)

    @property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    def local_path(self, key: str) -> Path:
        path = str(self.path)
        for part in check_key(key).split("/"):
            path = os.path.join(path, part)
            escapes = os.path.splitdrive(part)[0] or (
                os.path.islink(path) and not Path(os.path.realpath(path)).is_relative_to(self.identity)
            )
            if escapes:
                raise IntegrityError(
                    f"{path} is a link that leads outside {self.path}. Put the real file or folder there."
                )
        if _is_special(path):
            raise IntegrityError(f"{path} is not an ordinary file. Restore it from a copy.")
        return Path(path)

    def get_many(self, keys: Sequence[str], limit: int) -> list[bytes]:
        found = []
        for key in keys:
            with self._open(key) as (file, size):
                if size > limit:
                    raise too_large(self.url(key), size, limit)
                found.append(self._read(file, key, 0, size))
        return found

    def get_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._ranges(ranges, self._read)

    def get_large_ranges(self, ranges: Sequence[Range]) -> Sequence[Bytes]:
        return self._ranges(ranges, self._read_large)

    def _ranges(self, ranges: Sequence[Range], read: Callable[[FileIO, str, int, int], _Body]) -> list[_Body]:
        found = []
        for key, run in groupby(ranges, lambda wanted: wanted[0]):
            with self._open(key) as (file, size):
                for _, offset, length in run:
                    check_range(key, offset, length)
                    if length and offset + length > size:
                        raise too_short(self.url(key), offset + length)
                    found.append(read(file, key, offset, length))
        count_moved(sum(map(len, found)))
        return found

    def stream(self, key: str, size: int, into: memoryview | None = None) -> Generator[Bytes, None, None]:
        with self._open(key) as (file, actual):
            if actual != size:
                raise wrong_size(self.url(key), actual, size)
            own = memoryview(bytearray(0 if into else min(size, _PIECE)))
            done = 0
            while done < size:
                buffer = into[done : done + _PIECE] if into else own
                count = file.readinto(buffer[: size - done])
                if not count:
                    raise too_short(self.url(key), size)
                done += count
                count_moved(count)
                yield buffer[:count]

    def put(self, key: str, parts: Sequence[Bytes], part_size: int | None = None) -> None:
        self._write(key, parts, _replace)
        count_moved(sum(memoryview(part).nbytes for part in parts))

    def create(self, key: str, data: bytes) -> bool:
        def link(temporary: Path, path: Path) -> bool:
            try:
                os.link(temporary, path)
            except FileExistsError:
                # NFS repeats a link whose reply was lost, and then reports that the name is taken.
                with suppress(FileNotFoundError):
                    return temporary.samefile(path)
                return False
            except OSError as error:
                if (
                    error.errno in _NO_HARD_LINKS
                    or getattr(error, "winerror", 0) in _NO_HARD_LINKS_ON_WINDOWS
                ):
                    raise StoreError(
                        f"Can't publish {path}: its file system has no hard links, which keep writers from "
                        "overwriting each other. Write to another disk, then copy the folder here."
                    ) from error
                raise
            return True

        return self._write(key, [data], link)

    def stat(self, key: str) -> ObjectInfo | None:
        with self._errors("look at", key), suppress(*_ABSENT):
            info = self.local_path(key).stat()
            if stat.S_ISREG(info.st_mode):
                return ObjectInfo(key, info.st_size, info.st_mtime, str(info.st_mtime_ns))
        return None

    def objects(self, folder: str, start_after: str = "") -> Iterator[ObjectInfo]:
        folder = folder.rstrip("/")
        lead = f"{folder}/" if folder else ""
        with self._errors("list", folder):
            entries = _entries(self.local_path(folder) if folder else self.path)
            for name in sorted(name for name in entries if lead + name > start_after):
                with suppress(*_ABSENT):  # deleted since the folder was read
                    if entries[name].is_file():
                        info = entries[name].stat()
                        yield ObjectInfo(lead + name, info.st_size, info.st_mtime)

    def folders(self) -> Iterator[str]:
        with self._errors("list", ""):
            return iter(sorted(name for name, entry in _entries(self.path).items() if entry.is_dir()))

    def delete(self, keys: Sequence[str]) -> None:
        parents = set()
        for key in keys:
            folder, _, name = check_key(key).rpartition("/")
            parent = self.local_path(folder) if folder else self.path
            parents.add(parent)
            with self._errors("delete", key), suppress(*_ABSENT):
                (parent / name).unlink()
        for parent in parents:
            with suppress(OSError):  # the first folder that still holds something ends the climb
                while parent != self._top:
                    parent.rmdir()
                    parent = parent.parent

    def prepare(self) -> None:
        with self._errors("make the folder", ""):
            _make_folder(self.path)

    @contextmanager
    def _open(self, key: str) -> Iterator[tuple[FileIO, int]]:
        with self._errors("read", key):
            try:
                file = FileIO(self.local_path(key))
            except (*_ABSENT, IsADirectoryError):
                raise missing(self.url(key)) from None
            with file:
                yield file, os.fstat(file.fileno()).st_size

    def _read(self, file: FileIO, key: str, offset: int, length: int) -> bytes:
        file.seek(offset)
        data = file.read(length)
        while len(data) < length:
            more = file.read(length - len(data))
            if not more:
                raise too_short(self.url(key), offset + length)
            data += more
        return data

    def _read_large(self, file: FileIO, key: str, offset: int, length: int) -> memoryview:
        file.seek(offset)
        rest = whole = transient_buffer(length).data
        while rest:
            if not (count := file.readinto(rest)):
                raise too_short(self.url(key), offset + length)
            rest = rest[count:]
        return whole

    def _write(self, key: str, parts: Sequence[Bytes], publish: Callable[[Path, Path], bool]) -> bool:
        path = self.local_path(key)
        temporary = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
        with self._errors("write", key):
            try:
                with open(_create_file(temporary), "wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                try:
                    published = publish(temporary, path)
                except FileNotFoundError:
                    raise ConflictError(
                        f"{self.url(key)} was deleted while it was being written, as by `objds gc` or "
                        "`objds rm`. Write it again."
                    ) from None
            finally:
                with suppress(OSError):
                    temporary.unlink()
            _sync_folder(path.parent)
        return published

    @contextmanager
    def _errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except ObjdsError:
            raise
        except OSError as error:
            what = f"Can't {action} {self.url(key)}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(f"{what}: the disk is full. Free some space, then try again.") from error
            if isinstance(error, PermissionError) or error.errno == errno.EROFS:
                raise AccessError(f"{what}: {error.strerror}. Check the folder's permissions.") from error
            raise StoreError(f"{what}: {error.strerror or error}. Check the path and its disk.") from error


def _replace(temporary: Path, path: Path) -> bool:
    os.replace(temporary, path)
    return True


def _is_special(path: str) -> bool:
    """Whether a path is a device, or a named pipe, which would block for ever whoever opened it."""
    with suppress(OSError):
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    return False


def _entries(folder: Path) -> dict[str, os.DirEntry[str]]:
    with suppress(*_ABSENT), os.scandir(folder) as entries:
        return {entry.name: entry for entry in entries}
    return {}


def _create_file(path: Path) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    # Another process's delete removes empty folders, perhaps the one just made.
    for _ in range(_FOLDER_ATTEMPTS):
        with suppress(FileNotFoundError):
            _make_folder(path.parent)
            return os.open(path, flags, 0o666)
    return os.open(path, flags, 0o666)


def _make_folder(folder: Path) -> None:
    if folder.is_dir() or folder == folder.parent:
        return
    _make_folder(folder.parent)
    try:
        folder.mkdir()
    except FileExistsError:
        if folder.is_file():
            raise NotADirectoryError(errno.ENOTDIR, f"{folder} is a file, not a folder") from None
    _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Make a folder's names durable, where the system offers that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (PermissionError, FileNotFoundError):  # Windows opens no folders; a delete may have removed it
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)
