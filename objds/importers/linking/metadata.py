"""Fetches the metadata of remote HDF5 files ahead of h5py, which would ask for it one small read at a time.

It follows the addresses in HDF5's default structures, a level of all files' trees in each round trip. Only speed
depends on that: what it misses or misreads, h5py asks for in the ordinary way.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

from objds.errors import IntegrityError
from objds.format.refetch import checked_replies
from objds.importers.files.places import BucketPath, file_size
from objds.importers.files.ranged_file import RangedFile
from objds.store import Range, Store

_PAGE = 4096
_NEAR_PAGES = 16
_REQUEST_PAGES = 512
_MOST_PAGES = 2**16
_FILES_AT_ONCE = 64
_FIRST_BYTES, _LAST_BYTES = 2**16, 2**15
_KEPT_PAGES = 256
_MOST_ROUNDS = 64
_SIGNATURE = b"\x89HDF\r\n\x1a\n\0"
_CHUNK_TREE = re.compile(rb"TREE\x01[^\0].{26}((?:\0{8}){2,33})", re.DOTALL)
"""A node above the leaves. Its first key is the origin, whose zeros tell the number of dimensions."""
_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x08, 0x10, 0x11
_HEADER_BYTES, _GROUP_NODE_BYTES, _SYMBOLS_BYTES, _HEAP_BYTES = 512, 544, 328, 512


class _Node(NamedTuple):
    offset: int
    length: int
    children: Callable[["_Node", bytes], Iterator["_Node"]] | None


class _Pages(dict[int, bytes]):
    def __init__(self, path: BucketPath) -> None:
        super().__init__()
        self.path, self.size = path, file_size(path)

    def of(self, offset: int, length: int) -> range:
        return range(offset // _PAGE, -(-min(offset + length, self.size) // _PAGE))

    def read(self, offset: int, length: int) -> bytes | None:
        if not all(page in self for page in self.of(offset, length)):
            return None
        return b"".join(self[page] for page in self.of(offset, length))[offset % _PAGE :][:length]


class Scout:
    """Holds the metadata of a few files at a time, and expects them to be opened in order."""

    def __init__(self) -> None:
        self._waiting: dict[BucketPath, None] = {}
        self._found: dict[BucketPath, _Pages] = {}

    def path_for(self, path: BucketPath) -> BucketPath:
        self._waiting[path] = None
        return _ScoutedPath(path, self)

    def pages(self, path: BucketPath) -> _Pages:
        if path in self._waiting:
            some = [one for one, _ in zip(self._waiting, range(_FILES_AT_ONCE), strict=False)]
            self._found = {one: _Pages(one) for one in some if one.store is path.store}
            for one in self._found:
                del self._waiting[one]
            _follow([(pages, end) for pages in self._found.values() for end in _ends(pages.size)])
        return self._found.get(path) or _Pages(path)


class _ScoutedPath(BucketPath):
    def __init__(self, path: BucketPath, scout: Scout) -> None:
        super().__init__(path.store, path.key, path.parent)
        self.info, self._scout = path.info, scout

    def open(self, mode: str = "rb") -> IO[bytes]:
        file: Any = _ScoutedFile(self._scout.pages(self))
        return file  # type: ignore[no-any-return]


class _ScoutedFile(RangedFile):
    def __init__(self, pages: _Pages) -> None:
        super().__init__(pages.path.store, pages.path.key, pages.size)
        self._pages = pages

    def readinto(self, buffer: Any) -> int:
        into, offset = memoryview(buffer).cast("B"), self.tell()
        if (data := self._pages.read(offset, len(into))) is not None:
            into[: len(data)] = data
            self.seek(len(data), io.SEEK_CUR)
            return len(data)
        count = super().readinto(into)
        if count <= _PAGE and len(self._pages) < _KEPT_PAGES:  # The file is opened again for what is copied.
            self._keep(offset, count)
        if bytes(into[:5]) == b"TREE\1":
            _follow([(self._pages, _Node(offset, count, _tree))])
        return count

    def _keep(self, offset: int, length: int) -> None:
        position = self.tell()
        for page in self._pages.of(offset, length):
            self.seek(page * _PAGE)
            self._pages[page] = bytes((data := bytearray(_PAGE))[: super().readinto(data)])
        self.seek(position)

    def _get(self, ranges: list[Range]) -> list[bytes]:
        return _confirmed(self._pages.path.store, ranges)


def _confirmed(store: Store, ranges: list[Range]) -> list[bytes]:
    """Each is asked for twice, side by side. A changed bit in an address would link the wrong bytes for good."""

    def fetch(some: Sequence[Range]) -> list[tuple[bytes, bytes]]:
        bodies = store.get_ranges([*some, *some])
        return list(zip(bodies[: len(some)], bodies[len(some) :], strict=True))

    def check(wanted: Range, bodies: tuple[bytes, bytes]) -> bytes:
        if bodies[0] != bodies[1]:
            raise IntegrityError(
                f"Reads of {store.url(wanted.key)} differ. Link it when nothing is writing it."
            )
        return bodies[0]

    return list(checked_replies(ranges, fetch, check))


def _follow(nodes: list[tuple[_Pages, _Node]]) -> None:
    room, seen = _MOST_PAGES, set[tuple[int, int, int]]()
    for _ in range(_MOST_ROUNDS):
        waiting = []
        while nodes and len(seen) < 16 * _MOST_PAGES:
            pages, node = nodes.pop()
            if node.length > _REQUEST_PAGES * _PAGE or (key := (id(pages), *node[:2])) in seen:
                continue
            if (data := pages.read(node.offset, node.length)) is None:
                waiting.append((pages, node))
                continue
            seen.add(key)
            with suppress(struct.error, IndexError):
                nodes += [(pages, child) for child in node.children(node, data)] if node.children else []
        if not waiting or room <= 0:
            return
        room -= _fetch(waiting, room)
        nodes = waiting


def _fetch(nodes: Sequence[tuple[_Pages, _Node]], room: int) -> int:
    """Returns the number of pages that it has added."""
    files = {id(pages): pages for pages, _ in nodes}
    absent = {(id(pages), page) for pages, node in nodes for page in pages.of(*node[:2]) if page not in pages}
    runs: list[tuple[int, list[int]]] = []
    for file, page in sorted(absent)[:room]:
        run = runs[-1][1] if runs and runs[-1][0] == file else None
        if run and page - run[-1] <= _NEAR_PAGES and page - run[0] < _REQUEST_PAGES:
            run.append(page)
        else:
            runs.append((file, [page]))
    for first in range(0, len(runs), 256):
        some = [(files[file], run) for file, run in runs[first : first + 256]]
        ranges = [
            Range(pages.path.key, run[0] * _PAGE, min((run[-1] + 1) * _PAGE, pages.size) - run[0] * _PAGE)
            for pages, run in some
        ]
        for (pages, run), body in zip(some, _confirmed(some[0][0].path.store, ranges), strict=True):
            pages.update((page, body[(page - run[0]) * _PAGE : (page + 1 - run[0]) * _PAGE]) for page in run)
    return min(len(absent), room)


def _number(data: bytes, at: int) -> int:
    return int(struct.unpack_from("<Q", data, at)[0])


def _ends(size: int) -> tuple[_Node, _Node]:
    """xarray writes the coordinates last."""
    return _Node(0, _FIRST_BYTES, _superblock), _Node(max(0, size - _LAST_BYTES), _LAST_BYTES, None)


def _superblock(_: _Node, data: bytes) -> Iterator[_Node]:
    if data.startswith(_SIGNATURE) and data[13:15] == b"\10\10":  # with addresses of eight bytes
        yield _Node(_number(data, 64), _HEADER_BYTES, _header)
    for root in _CHUNK_TREE.finditer(data):  # netCDF-4 has newer groups, and still these trees of chunks.
        yield _Node(root.start(), _chunk_node_bytes(len(root[1]) // 8), _tree)


def _chunk_node_bytes(numbers_in_key: int) -> int:
    """It has room for 64 children and 65 keys."""
    return 24 + 64 * 8 + 65 * (8 + 8 * numbers_in_key)


def _header(node: _Node, data: bytes) -> Iterator[_Node]:
    if data[0] == 1:
        yield _Node(node.offset + 16, struct.unpack_from("<I", data, 8)[0], _messages)


def _messages(_: _Node, data: bytes) -> Iterator[_Node]:
    at = 0
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<HH", data, at)
        body, at = data[at + 8 : at + 8 + size], at + 8 + size
        if kind == _CONTINUATION:
            yield _Node(_number(body, 0), _number(body, 8), _messages)
        elif kind == _SYMBOL_TABLE:
            yield _Node(_number(body, 0), _GROUP_NODE_BYTES, _tree)
            yield _Node(_number(body, 8), _HEAP_BYTES, _heap)
        elif kind == _LAYOUT and body[:2] == b"\3\2":  # chunked
            yield _Node(_number(body, 3), _chunk_node_bytes(body[2]), _tree)


def _tree(node: _Node, data: bytes) -> Iterator[_Node]:
    signature, of_chunks, level, used = struct.unpack_from("<4sBBH", data)
    if signature == b"TREE" and (level or not of_chunks):
        key = (node.length - 24 - 64 * 8) // 65 if of_chunks else 8
        for child in range(used):
            offset = _number(data, 24 + key + child * (key + 8))
            yield _Node(offset, node.length, _tree) if level else _Node(offset, _SYMBOLS_BYTES, _symbols)


def _symbols(_: _Node, data: bytes) -> Iterator[_Node]:
    if data.startswith(b"SNOD"):
        for entry in range(struct.unpack_from("<H", data, 6)[0]):
            yield _Node(_number(data, 16 + 40 * entry), _HEADER_BYTES, _header)


def _heap(_: _Node, data: bytes) -> Iterator[_Node]:
    if data.startswith(b"HEAP"):
        yield _Node(_number(data, 24), _number(data, 8), None)
