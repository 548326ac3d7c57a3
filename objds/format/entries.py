"""What a commit says about each object that it adds."""

import re
from functools import partial
from itertools import compress
from operator import itemgetter, not_
from typing import Any, NamedTuple

from objds.format.codecs import CODECS, NONE
from objds.format.keys import FILE_KEY, ID, SHARD_KEY

MAX_SHARD_BYTES = 2**36
MAX_TABLE_BYTES = 2**27
MAX_FILE_BYTES = 5 * 2**40
SEAL_BYTES = 32
LINKS = "links"
"""The codec of a linked shard, and the feature that its commit names."""
LINKED_ZARR, LINKED_PICKS, LINKED_RANGES = "linked_zarr", "linked_picks", "linked_ranges"
LINK_FEATURES = (LINKED_ZARR, LINKED_PICKS, LINKED_RANGES)
"""The features that only some linked shards need."""
SPLIT_ROWS = "split_rows"
"""The feature of a shard that has blocks smaller than a row."""
BREAKS, SOURCES = "breaks", "sources"
"""Side tables, and the features of the same names: a writer that didn't know them would lose them."""
_SHARD_CODECS = (*CODECS, LINKS)


class Link(NamedTuple):
    """What a commit says of a linked shard's sources."""

    size: int
    """The stored bytes of its chunks."""
    checked: bool
    under: list[str]
    """For each server or disk, the folder that holds them all."""
    features: tuple[str, ...] = ()


class Shard(NamedTuple):
    rows: int
    key: str
    size: int
    digest: str
    codec: str
    values_size: int
    values_digest: str
    table_offset: int
    table_digest: str
    extra: dict[str, Any] | None = None
    """Further keys of the entry, such as a sample log's schema for this shard."""
    link: Link | None = None
    split_rows: bool = False

    @property
    def table_size(self) -> int:
        return self.size - self.table_offset

    @property
    def compressed(self) -> bool:
        """Whether its values have to be decoded, as linked ones do too."""
        return self.codec != NONE

    @property
    def linked(self) -> bool:
        return self.link is not None

    @property
    def checked(self) -> bool:
        return self.link is None or self.link.checked

    @property
    def features(self) -> tuple[str, ...]:
        """The features that a reader needs for this shard."""
        return (LINKS, *self.link.features) if self.link else (SPLIT_ROWS,) * self.split_rows

    @property
    def download_size(self) -> int:
        return self.size + self.link.size if self.link else self.size

    @property
    def cached_size(self) -> int:
        """The bytes of the shard in the cache.

        A compressed one is cached as its decoded values, followed by its table.
        """
        return self.values_size + SEAL_BYTES * self.linked + self.table_size if self.compressed else self.size

    def to_dict(self) -> dict[str, Any]:
        file = self._asdict()
        if link := file.pop("link"):
            file["link"] = link._asdict()
            del file["values_digest"]
        if not self.split_rows:
            del file[SPLIT_ROWS]
        return {**(file.pop("extra") or {}), "rows": file.pop("rows"), "files": [file]}


def parse_shards(entries: list[Any]) -> list[Shard]:
    """Parse a commit's shard entries. They are checked field by field, which for thousands is several times quicker."""
    files = [file for (file,) in map(itemgetter("files"), entries)]
    rows = _counts([entry["rows"] for entry in entries])
    keys, sizes, digests, codecs, values_sizes, offsets, table_digests = (
        list(map(itemgetter(name), files))
        for name in ("key", "size", "digest", "codec", "values_size", "table_offset", "table_digest")
    )
    codecs = [_SHARD_CODECS[_SHARD_CODECS.index(codec)] for codec in codecs]
    links = [_parse_link(file["link"]) if file["codec"] == LINKS else None for file in files]
    values_digests = [file["values_digest"] if file["codec"] != LINKS else "" for file in files]
    _require_ids(digests + table_digests + list(compress(values_digests, map(not_, links))))
    for key, least, size, codec, values_size, offset in zip(
        keys, rows, _counts(sizes), codecs, _counts(values_sizes), _counts(offsets, 0), strict=True
    ):
        matching(key, SHARD_KEY)
        if values_size < least or not 0 < size - offset <= MAX_TABLE_BYTES:
            raise ValueError(f"the sizes of {key} don't agree")
        if codec == NONE and values_size > offset:
            raise ValueError(f"{key} is smaller than its values")
    extras = [
        {key: entry[key] for key in entry.keys() - {"rows", "files"}} if len(entry) > 2 else None
        for entry in entries
    ]
    split = [SPLIT_ROWS in file and typed(file[SPLIT_ROWS], bool) for file in files]
    fields = rows, keys, sizes, digests, codecs, values_sizes, values_digests, offsets, table_digests
    return list(map(partial(tuple.__new__, Shard), zip(*fields, extras, links, split, strict=True)))


def _counts(values: list[Any], least: int = 1) -> list[int]:
    for value in (min(values), max(values)) if set(map(type, values)) == {int} else values:
        count(value, least, MAX_SHARD_BYTES)
    return values


def _require_ids(values: list[Any]) -> None:
    are_texts = set(map(type, values)) == {str} and set(map(len, values)) == {32}
    is_ascii = are_texts and (joined := "".join(values)).isascii()
    if not is_ascii or joined.encode().translate(None, b"0123456789abcdef"):
        for value in values:
            matching(value, ID)


class StoredFile(NamedTuple):
    """A user's file, or a side table such as logs and anchors."""

    name: str
    key: str
    size: int
    digest: str
    extra: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            **(self.extra or {}),
            "name": self.name,
            "key": self.key,
            "size": self.size,
            "digest": self.digest,
        }

    @classmethod
    def from_dict(cls, entry: Any) -> "StoredFile":
        return cls(
            typed(entry["name"], str),
            matching(entry["key"], FILE_KEY),
            count(entry["size"], 0, MAX_FILE_BYTES),
            matching(entry["digest"], ID),
            {key: entry[key] for key in entry.keys() - {"name", "key", "size", "digest"}} or None,
        )


def _parse_link(entry: Any) -> Link:
    under = [typed(folder, str) for folder in typed(entry["under"], list)]
    features = tuple(typed(name, str) for name in typed(entry.get("features", []), list))
    return Link(count(entry["size"], 0, MAX_FILE_BYTES), typed(entry["checked"], bool), under, features)


def count(value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r:.60} is not a whole number from {least:,} to {most:,}")
    return value


def matching(value: Any, pattern: re.Pattern[str]) -> str:
    if type(value) is not str or not pattern.fullmatch(value):
        raise ValueError(f"{value!r:.80} is not a name or digest that objds writes")
    return value


def typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.60} is not of type {kind.__name__}")
    return value
