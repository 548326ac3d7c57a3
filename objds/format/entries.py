"""What a commit says about each object that it adds."""

import re
from typing import Any, NamedTuple

from objds.format.codecs import CODECS, NONE
from objds.format.keys import FILE_KEY, ID, SHARD_KEY

MAX_SHARD_BYTES = 2**36
MAX_TABLE_BYTES = 2**27
MAX_FILE_BYTES = 5 * 2**40
SEAL_BYTES = 32
LINKS = "links"
"""The codec of a linked shard, and the feature that its commit names."""
_SHARD_CODECS = (*CODECS, LINKS)


class Link(NamedTuple):
    """What a commit says of a linked shard's sources."""

    size: int
    """The stored bytes of its chunks."""
    checked: bool
    under: list[str]
    """For each server or disk, the folder that holds them all."""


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
        """What a reader must know to read it."""
        return (LINKS,) if self.link else ()

    @property
    def download_size(self) -> int:
        return self.size + self.link.size if self.link else self.size

    @property
    def cached_size(self) -> int:
        """A compressed shard is cached as its decoded values, followed by its table."""
        return self.values_size + SEAL_BYTES * self.linked + self.table_size if self.compressed else self.size

    def to_dict(self) -> dict[str, Any]:
        file = self._asdict()
        if link := file.pop("link"):
            file["link"] = link._asdict()
            del file["values_digest"]
        return {**(file.pop("extra") or {}), "rows": file.pop("rows"), "files": [file]}

    @classmethod
    def from_dict(cls, entry: Any) -> "Shard":
        (file,) = entry["files"]
        link = _parse_link(file["link"]) if file["codec"] == LINKS else None
        shard = cls(
            count(entry["rows"], 1, MAX_SHARD_BYTES),
            matching(file["key"], SHARD_KEY),
            count(file["size"], 1, MAX_SHARD_BYTES),
            matching(file["digest"], ID),
            _SHARD_CODECS[_SHARD_CODECS.index(file["codec"])],
            count(file["values_size"], entry["rows"], MAX_SHARD_BYTES),
            "" if link else matching(file["values_digest"], ID),
            count(file["table_offset"], max(0, file["size"] - MAX_TABLE_BYTES), file["size"] - 1),
            matching(file["table_digest"], ID),
            {key: entry[key] for key in entry.keys() - {"rows", "files"}} if len(entry) > 2 else None,
            link,
        )
        if not shard.compressed and shard.values_size > shard.table_offset:
            raise ValueError(f"{shard.key} is smaller than its values")
        return shard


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
    return Link(count(entry["size"], 0, MAX_FILE_BYTES), typed(entry["checked"], bool), under)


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
