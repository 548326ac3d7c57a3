"""The attribute that each extension gives, and the value that each file gives."""

import io
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.importers.files.places import Place
from objds.importers.formats.masks import is_named_as_mask, type_of_mask
from objds.importers.formats.npy_arrays import Header, read_header
from objds.importers.options import flags
from objds.importers.registry import FORMAT_OF
from objds.importers.surveying.nulls import MASK_ENDING, filler_of, nulls_refused
from objds.importers.surveying.survey import Misfit, Survey, Unreadable
from objds.schema import MAX_ATTRIBUTES, DataAttribute

KEY = "__key__"
_TYPES = {
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "int64"),
    **dict.fromkeys(("txt", "text", "transcript"), "str"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **{ending[1:]: "image" for ending, kind in FORMAT_OF.items() if kind == "images"},
    **{ending[1:]: "audio" for ending, kind in FORMAT_OF.items() if kind == "audio"},
}

ListRows = Callable[[], Iterator[tuple[Place, str, frozenset[str]]]]
"""Gives the tar, the key and the extensions of all rows."""


class Members:
    def __init__(self, survey: Survey, list_rows: ListRows) -> None:
        self.survey, self._list_rows = survey, list_rows
        self.found: dict[str, DataAttribute] = {}
        self.kinds: dict[str, str | None] = {}
        """The type that each is decoded as. None for an array, whose file tells."""
        self._in_every_row: set[str] | None = None
        self._are_neighbours = False

    def add(self, name: str, start: bytes, size: int, origin: str) -> None:
        """Note a file of `size` bytes. Of an array or a mask, only the header in `start` is read."""
        kind = self._type_of(name)
        if kind_of(kind).has_pixels and is_named_as_mask(name):
            kind = self.kinds.get(name) or type_of_mask(name, start, origin, self.survey)
        self.kinds[name] = kind
        found = DataAttribute(name, kind or "bytes")
        if kind is None:
            with _decoding(origin, name, None):
                header, _ = array_header(start, size)
            found = DataAttribute(name, header.dtype, [size or None for size in header.shape])
        known = self.found.setdefault(name, found)
        if known.type != found.type or len(known.shape) != len(found.shape):
            raise DataError(
                f"{origin} is {found.type} {found.shape}, and earlier ones are {known.type} {known.shape}. To keep "
                f"the files as they are, pass {flags('--type', [f'{name}=bytes'])}"
            )
        varies = kind is None and name in self.survey.options.vary
        shape = [one if one == other else None for one, other in zip(known.shape, found.shape, strict=True)]
        self.found[name] = DataAttribute(name, known.type, [None, *shape[1:]] if varies and shape else shape)
        if len(self.found) > MAX_ATTRIBUTES:
            raise DataError(
                f"{origin} is one of over {MAX_ATTRIBUTES:,} extensions. A key ends at its name's first dot."
            )

    def choose(self, first: Place) -> None:
        if not self.found:
            raise DataError(f"{first} holds no files named KEY.EXTENSION, so there is nothing to import.")
        options = self.survey.options
        offered = [*self.found.values(), DataAttribute(KEY, "str")]
        self.wanted = {attribute.name: attribute for attribute in offered if options.wants(attribute.name)}
        self.masked = [name for name in self.wanted if name in options.mask]
        masks = (DataAttribute(name + MASK_ENDING, "bool") for name in self.masked)
        self.schema = (*self.wanted.values(), *masks)

    @staticmethod
    def holds(endings: Collection[str], name: str) -> bool:
        return name in endings or name == KEY

    def require_present(self, endings: Collection[str], path: Place, key: str) -> None:
        if absent := [
            name for name in self.wanted if not self.holds(endings, name) and name not in self.masked
        ]:
            raise nulls_refused(str(path), absent, f", first at the key {key!r}")

    def require_whole_row(self, endings: Collection[str]) -> None:
        """While all rows share an extension, none is the half of another, and no keys need be remembered."""
        if self._in_every_row is None:
            self._in_every_row = set(endings)
        self._in_every_row.intersection_update(endings)
        if not self._in_every_row and not self._are_neighbours:
            _require_neighbours(self._list_rows)
            self._are_neighbours = True

    def value(self, name: str, data: bytes | None, path: Place, key: str) -> Any:
        if name == KEY:
            return key
        attribute, kind = self.wanted[name], self.kinds[name]
        if data is None:
            return (
                filler_of(attribute)
                if kind
                else np.zeros([size or 0 for size in attribute.shape], attribute.dtype)
            )
        with _decoding(f"{path}: {key}.{name}", name, kind):
            value = decoded(data, kind)
        if kind is None and not _fits(value, attribute):
            raise Misfit(path)
        return value

    def _type_of(self, name: str) -> str | None:
        if kind_of(expected := self.survey.expected_type(name)).is_blob:
            return expected
        return "bytes" if self.survey.options.raw or name in self.survey.options.skip else usual_type(name)


def usual_type(name: str) -> str | None:
    """The type for an extension, or None for an array. Unknown ones stay bytes, pickles too."""
    ending = name.rpartition(".")[2]
    return None if ending == "npy" else _TYPES.get(ending, "bytes")


def array_header(start: bytes, size: int) -> tuple[Header, int]:
    """The header of a .npy file, and the header's length."""
    header = read_header(stream := io.BytesIO(start), size)
    if header.dtype.kind not in "biufc":
        raise Unreadable(f"holds {header.dtype}, not numbers")
    return header, stream.tell()


def decoded(data: bytes, kind: str | None) -> Any:
    if kind is None:
        header, length = array_header(data, len(data))
        values = np.frombuffer(data, header.dtype, offset=length)
        return values.reshape(header.shape, order="F" if header.fortran else "C")
    if kind_of(kind).is_binary:
        return data
    text = data.decode("utf-8-sig")
    return int(text) if kind == "int64" else json.loads(text) if kind == "json" else text


@contextmanager
def _decoding(origin: str, name: str, kind: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError, Unreadable) as error:
        raise DataError(
            f"{origin} is no valid {kind or 'array'} ({error!s:.200}). To keep such files as they are, pass "
            f"{flags('--type', [f'{name}=bytes'])}"
        ) from None


def _fits(array: np.ndarray, attribute: DataAttribute) -> bool:
    sizes = zip(attribute.shape, array.shape, strict=False)
    is_alike = array.dtype.name == attribute.type and array.ndim == len(attribute.shape)
    return is_alike and all(size in (None, its) for size, its in sizes)


def _require_neighbours(rows: ListRows) -> None:
    """Refuses a key that comes again with other extensions only, in one tar or in two."""
    hashes = np.sort(np.fromiter((hash(key) for _, key, _ in rows()), np.int64))
    repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    firsts: dict[str, frozenset[str]] = {}
    for path, key, endings in rows() if repeated else ():
        if hash(key) in repeated and firsts.setdefault(key, endings).isdisjoint(endings):
            raise DataError(
                f"{path}: {key}.{min(endings)} is apart from {key}.{min(firsts[key])}, and a row's files must be "
                "neighbours. Unpack them into one folder, and pack that with `tar --sort=name`."
            )
