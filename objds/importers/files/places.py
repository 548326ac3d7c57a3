"""Where a source file lies: on disk, or in a bucket behind the few methods of `Path` that importers use."""

import gzip
import io
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from objds.errors import AccessError, NotFoundError, import_extra
from objds.importers.files.ranged_file import RangedFile
from objds.store import Store
from objds.store.base import ObjectInfo

PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
"""The name of a folder that gives a column's value."""

_COMPRESSED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class BucketPath:
    """An object or a prefix. What a listing has told of it is not asked again."""

    def __init__(self, store: Store, key: str, listed_in: "BucketPath | None" = None) -> None:
        self.store, self.key, self._listed_in = store, key, listed_in
        self._files: dict[str, BucketPath] = {}
        self.name = posixpath.basename(key)
        self.stem, self.suffix = posixpath.splitext(self.name)

    @cached_property
    def info(self) -> ObjectInfo | None:
        try:
            return self.store.stat(self.key) if self.key else None
        except AccessError:  # Rights to `data/*` don't cover the key `data`.
            if self._entries:
                return None
            raise

    @cached_property
    def _entries(self) -> list["BucketPath"]:
        folder, entries = self.store.child(self.key), []
        # Not the empty object that stands for a folder.
        files = [(info.key, info) for info in folder.objects("") if info.key]
        for name, info in [*files, *((name, None) for name in folder.folders())]:
            entries.append(BucketPath(self.store, posixpath.join(self.key, name), self))
            entries[-1].info = info
        self._files = {entry.name: entry for entry in entries if entry.info}
        return entries

    @property
    def parent(self) -> "BucketPath":
        return self._listed_in or BucketPath(self.store, posixpath.dirname(self.key))

    def __truediv__(self, name: str) -> "BucketPath":
        return self._files.get(name) or BucketPath(self.store, posixpath.join(self.key, name))

    def is_file(self) -> bool:
        return self.info is not None

    def is_dir(self) -> bool:
        return self.info is None and bool(self._entries)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["BucketPath"]:
        return iter(self._entries)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(RangedFile(self.store, self.key, file_size(self)))

    def __str__(self) -> str:
        return self.store.url(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and (self.key, self.store.identity) == (
            other.key,
            other.store.identity,
        )

    def __hash__(self) -> int:
        return hash(self.key)


Place = Path | BucketPath


class SourceFile(NamedTuple):
    path: Place
    name: str
    """Its path below the folder that was given, or below a glob's first wildcard; else its own name."""
    named: bool = False
    """Whether it was given by itself."""
    split: str = ""
    """The split that a manifest gives it, which is then the wanted one."""

    @property
    def top(self) -> Place:
        """The folder that its name starts from."""
        folder = absolute(self.path)
        for _ in self.name.split("/"):
            folder = folder.parent
        return folder


def absolute(place: Place) -> Place:
    """The absolute path, without resolving symbolic links."""
    return Path(os.path.abspath(place)) if isinstance(place, Path) else place


def left_of_globs(name: str, patterns: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """What is left of each pattern below an entry. An empty one has matched."""
    left: list[tuple[str, ...]] = []
    for first, *rest in patterns:
        if first == "**":
            left += [(first, *rest), *(left_of_globs(name, [tuple(rest)]) if rest else [()])]
        elif fnmatchcase(name, first):
            left.append(tuple(rest))
    return list(dict.fromkeys(left))


def glob_matches(pattern: str, name: str) -> bool:
    """As in a shell: `*` stays within a folder's name, and `**` is any number of them."""
    left = [tuple(pattern.split("/"))]
    for part in name.split("/"):
        left = left_of_globs(part, list(filter(None, left)))
    return () in left


def entries_if_visible(folder: Place) -> list[Place]:
    """A folder's entries, or none if the user has no right to list it."""
    with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
        return list(folder.iterdir())
    return []


def file_size(place: Place) -> int:
    return state_of(place)[0]


def state_of(place: Place, fresh: bool = False) -> tuple[int, int]:
    """A file's size and time of change."""
    if isinstance(place, Path):
        status = place.stat()
        return status.st_size, status.st_mtime_ns
    info = place.store.stat(place.key) if fresh else place.info
    if info is None:
        raise NotFoundError(f"The source {place} does not exist.")
    return info.size, int(info.modified)  # Only listings tell fractions of a second.


def read_whole(places: Sequence[Place]) -> list[bytes]:
    """Small files; those of one bucket are fetched side by side."""
    remote = [place for place in places if isinstance(place, BucketPath)]
    if len(remote) == len(places) and len({id(place.store) for place in remote}) == 1:
        return remote[0].store.get_many([place.key for place in remote], max(map(file_size, remote)))
    return [place.read_bytes() if isinstance(place, Path) else read_whole([place])[0] for place in places]


def split_ending(name: str) -> tuple[str, bool]:
    """A file's extension in lower case, and whether one of a compressor follows it."""
    stem, ending = posixpath.splitext(name.lower())
    return (posixpath.splitext(stem)[1], True) if ending in _COMPRESSED_ENDINGS else (ending, False)


@contextmanager
def decompressed(place: Place) -> Iterator[Any]:
    """A file's bytes from start to end, inflated if they are gzip, zstd, bzip2 or xz."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(place.open("rb"))
        start = file.peek(10)
        if start.startswith(b"\x28\xb5\x2f\xfd"):
            arrow = import_extra("pyarrow", "parquet", "Reading zstd")
            file = stack.enter_context(io.BufferedReader(arrow.CompressedInputStream(file, "zstd")))
        elif start.startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        elif start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
            import bz2  # Some builds of Python lack these two.

            file = stack.enter_context(bz2.open(file))
        elif start.startswith(b"\xfd7zXZ"):
            import lzma

            file = stack.enter_context(lzma.open(file))
        yield file


def table_folder(path: Place) -> Place:
    """The folder above a file's partitions."""
    folder = absolute(path).parent
    while PARTITION.fullmatch(folder.name):
        folder = folder.parent
    return folder
