"""What one pass over a tar finds for a link: where each file lies, its checksums, and the small values.

A tar has no index, so that pass is most of the work. It depends on no option, and so serves a second try too.
"""

import codecs
import io
import json
import tarfile
from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.format.digest import block_checksum
from objds.format.links.ranges import MAX_RANGE_BYTES
from objds.importers.files.places import Place
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.formats.webdataset.members import array_header, decoded, usual_type
from objds.importers.formats.webdataset.tars import is_compressed, rows_in
from objds.importers.surveying.survey import Unreadable, reading

_LEAST_LINKED_TEXT = 4096
"""Captions and labels are copied, so that reading them alone takes no request for each row."""
_MOST_COPIED_BYTES = 2**30
_NUMBERS = ("rows", "starts", "sizes", "head_ends", "checksums")


class Files(NamedTuple):
    """A tar's files of one extension. Each is a head, which is copied, and then a range of the tar."""

    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    heads: list[bytes]
    checksums: np.ndarray


class Listing(NamedTuple):
    keys: list[str]
    files: dict[str, Files]
    notes: list[str]

    @classmethod
    def parse(cls, raw: bytes) -> "Listing":
        with np.load(io.BytesIO(raw)) as arrays:
            keys, endings, notes = json.loads(arrays["names"].tobytes())
            files = {}
            for number, ending in enumerate(endings):
                rows, starts, sizes, ends, checksums = (arrays[f"{name}{number}"] for name in _NUMBERS)
                data = arrays[f"heads{number}"].tobytes()
                heads = [data[start:stop] for start, stop in pairwise([0, *ends.tolist()])]
                files[ending] = Files(
                    rows.astype(np.int64), starts.astype(np.int64), sizes.astype(np.int64), heads, checksums
                )
        return cls(keys, files, notes)

    def endings_by_row(self) -> list[set[str]]:
        found: list[set[str]] = [set() for _ in self.keys]
        for ending, files in self.files.items():
            for row in files.rows.tolist():
                found[row].add(ending)
        return found


def list_tar(path: Place, quick: bool) -> bytes:
    """What `Listing.parse` reads. `quick` passes over the files that need no decoding."""
    refuse_lookalike(path)
    lister, keys, notes = _Lister(path, quick), list[str](), set[str]()
    with reading(path):
        if is_compressed(path):
            raise DataError(
                f"{path} is compressed, so its files have no addresses. Unpack it to .tar, or import it."
            )
        for key, contents in rows_in(path, lister.take, notes.add):
            for ending in contents:
                lister.numbers[ending]["rows"].append(len(keys))
            keys.append(key)
    arrays = {
        "names": np.frombuffer(json.dumps([keys, list(lister.numbers), list(notes)]).encode(), np.uint8)
    }
    for number, (ending, columns) in enumerate(lister.numbers.items()):
        arrays |= {f"{name}{number}": np.array(columns[name], np.uint64) for name in _NUMBERS}
        arrays[f"heads{number}"] = np.frombuffer(lister.heads[ending], np.uint8)
    np.savez(saved := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return saved.getvalue()


class _Lister:
    def __init__(self, path: Place, quick: bool) -> None:
        self._path, self._quick, self._copied = path, quick, 0
        self.numbers: dict[str, dict[str, array[int]]] = defaultdict(
            lambda: {name: array("Q") for name in _NUMBERS}
        )
        self.heads: dict[str, bytearray] = defaultdict(bytearray)
        self._links_text: dict[str, bool] = {}

    def take(self, ending: str, member: tarfile.TarInfo, read: Callable[[], bytes]) -> None:
        kind, numbers = usual_type(ending), self.numbers[ending]
        is_plain = kind_of(kind).is_binary and not member.issparse()
        data = b"" if is_plain and self._quick else read()
        head = 0 if is_plain else self._head_bytes(ending, kind, data, member)
        self.heads[ending] += data[:head]
        numbers["starts"].append(member.offset_data + head)
        numbers["sizes"].append(member.size - head)
        numbers["head_ends"].append(len(self.heads[ending]))
        view = memoryview(data)
        for at in range(head, member.size, MAX_RANGE_BYTES):
            numbers["checksums"].append(0 if self._quick else block_checksum(view[at : at + MAX_RANGE_BYTES]))
        self._copied += head
        if self._copied > _MOST_COPIED_BYTES:
            raise DataError(
                f"{self._path} has over {_MOST_COPIED_BYTES:,} bytes to copy. Split it, or import it."
            )

    def _head_bytes(self, ending: str, kind: str | None, data: bytes, member: tarfile.TarInfo) -> int:
        """An array's header, none of a text that can be read as it lies, or else all."""
        if member.issparse() or kind == "int64":
            return len(data)
        with suppress(ValueError, RecursionError, Unreadable):
            if kind is None:
                return array_header(data, len(data))[1]
            if self._links_text.setdefault(ending, len(data) >= _LEAST_LINKED_TEXT):
                decoded(data, kind)
                return len(data) if data.startswith(codecs.BOM_UTF8) else 0
        return len(data)
