"""A partial copy: a sparse file with some of a shard's bytes at their places, and then a journal that says which.

Values are written before the record that names them, and never taken back. So a kill leaves no record without its
values, and a reader needs no lock. Eviction takes the whole file, which lasts as long as anyone maps it.
"""

import os
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from objds.format.digest import block_checksum
from objds.format.shard_reader import file_matches
from objds.store import Bytes

if sys.platform != "win32":
    import fcntl

# A power of two in size, so that a write which a full disk cuts at a page's end leaves whole records.
_FIELDS, _SEAL = struct.Struct("<5q2Q"), struct.Struct("<Q")
_RECORD_BYTES = _FIELDS.size + _SEAL.size
_READ_BYTES = 2**13


class Record(NamedTuple):
    """A journal entry: some rows of an array are in the file, or with a `claim`, are being fetched."""

    array: int
    first: int
    stop: int
    offset: int = 0
    size: int = 0
    checksum: int = 0
    """The checksum of those bytes. In a claim, the time at which it lapses, in milliseconds."""
    claim: int = 0


class Gone(Exception):
    """A partial copy has been evicted, or is whole by now."""


class PartialCopy:
    """Open for one thread. Not on Windows, whose files aren't sparse unless they are told to be."""

    def __init__(self, path: str, size: int, same_as: os.stat_result | None = None) -> None:
        """`size` is that of a whole copy. Raises FileNotFoundError if the path no longer leads to `same_as`."""
        self.path, self._size, self._start = path, size, journal_start(size)
        self._descriptor, self._appends = os.open(path, os.O_RDWR | os.O_APPEND), True
        if same_as is not None and not os.path.samestat(same_as, self.status()):
            self.close()
            raise FileNotFoundError(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)

    def status(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def records(self, skipped: int = 0) -> list[Record]:
        """The journal's records after the first `skipped`, up to the first incomplete one."""
        raw, start = b"", self._start + skipped * _RECORD_BYTES
        while len(more := self.read(_READ_BYTES, start + len(raw))) == _READ_BYTES:
            raw += more
        raw += more
        found = []
        for at in range(0, len(raw) - _RECORD_BYTES + 1, _RECORD_BYTES):
            fields = raw[at : at + _FIELDS.size]
            if _SEAL.unpack_from(raw, at + _FIELDS.size)[0] != block_checksum(fields):
                break
            found.append(Record(*_FIELDS.unpack(fields)))
        return found

    def append(self, records: Iterable[Record]) -> None:
        packed = [_FIELDS.pack(*one) for one in records]
        self._require_partial()
        self._set_appending(True)
        rest = memoryview(b"".join(one + _SEAL.pack(block_checksum(one)) for one in packed))
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def write(self, offset: int, values: Bytes) -> int:
        """Write values at an offset, and return their checksum."""
        if self._appends:
            self._require_partial()
        self._set_appending(False)
        write_at(self._descriptor, offset, values)
        return block_checksum(values)

    def is_sound(self) -> bool:
        """Whether the journal is whole, and all that it names is as it was written."""
        records = self.records()
        return self.status().st_size == self._start + len(records) * _RECORD_BYTES and all(
            one.claim or block_checksum(self.read(one.size, one.offset)) == one.checksum for one in records
        )

    def matches(self, parts: Sequence[tuple[int, str]]) -> bool:
        with open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(0)
            return file_matches(file, parts)

    def flush(self) -> None:
        os.fsync(self._descriptor)

    def cut_journal(self) -> None:
        os.ftruncate(self._descriptor, self._size)

    def read(self, size: int, offset: int) -> bytes:
        assert sys.platform != "win32"
        return os.pread(self._descriptor, size, offset)

    def _require_partial(self) -> None:
        """Raise if another process has finished this copy, since any write would then count as damage."""
        if self.status().st_size == self._size:
            raise Gone

    def _set_appending(self, appends: bool) -> None:
        if appends != self._appends and sys.platform != "win32":
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND * appends)
            self._appends = appends


def journal_start(size: int) -> int:
    """The journal's offset. It is past the shard's end, so that the size tells a partial copy from a whole one."""
    return (size // _RECORD_BYTES + 1) * _RECORD_BYTES


def write_at(descriptor: int, offset: int, values: Bytes) -> None:
    assert sys.platform != "win32"
    rest = memoryview(values)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
