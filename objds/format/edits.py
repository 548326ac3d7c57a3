"""What a commit says of an edit, a compaction or a tag."""

import re
from typing import Any, NamedTuple

from objds.format.entries import Shard, count, matching, typed
from objds.schema import DataAttribute, Schema

EDITS, TAGS = "edits", "tags"
"""The features: readers must know the first, and writers the second."""
MAX_ROWS = 2**62
MAX_PATCH_BYTES = 32 * 2**20
"""The limit on the values in all patches of one attribute, which a reader holds in memory."""
PATCH_ROW, PATCH_VALUE = "row", "value"
TAG_NAME = re.compile(r"(?![0-9]+\Z)\w[\w.+/-]{0,127}")


class Edit(NamedTuple):
    was: tuple[str | None, ...]
    """For each attribute, its name in the version before; None if it is new."""
    superseded: tuple[str, ...]
    """The keys of patches and masks that no longer apply."""
    deleted: int
    updated: dict[str, int]
    """The number of updated rows, by attribute. Like `deleted_from`, it is only reported."""
    deleted_from: tuple[str, ...]
    """The sources of the linked rows among the deleted."""

    @classmethod
    def from_dict(cls, entry: Any) -> "Edit":
        return cls(
            tuple(None if name is None else typed(name, str) for name in typed(entry["was"], list)),
            tuple(typed(key, str) for key in typed(entry["superseded"], list)),
            count(entry["deleted"], 0, MAX_ROWS),
            {name: count(rows, 0, MAX_ROWS) for name, rows in typed(entry["updated"], dict).items()},
            tuple(typed(source, str) for source in typed(entry["deleted_from"], list)),
        )


class Compaction(NamedTuple):
    replaced: tuple[tuple[int, int, int], ...]
    """`(start, stop, count)`: the shards from `start` to `stop` are replaced by `count` of the commit's own."""
    next_id: int
    shuffled: bool

    @classmethod
    def from_dict(cls, entry: Any) -> "Compaction":
        runs = (
            [count(one, 0, MAX_ROWS) for one in typed(run, list)] for run in typed(entry["replaced"], list)
        )
        return cls(
            tuple((start, stop, shards) for start, stop, shards in runs),
            count(entry["next_id"], 0, MAX_ROWS),
            typed(entry["shuffled"], bool),
        )


class ColumnFile(NamedTuple):
    """A shard's format, holding one attribute of the stored rows from `first` on."""

    shard: Shard
    first: int
    attribute: DataAttribute
    """The attribute under the name that it has inside the file."""

    @property
    def stop(self) -> int:
        return self.first + self.shard.rows

    def entry(self, name: str) -> Shard:
        """The file's entry in a commit whose schema gives the attribute this name."""
        return self.shard._replace(
            extra={"attribute": name, "name": self.attribute.name, "first": self.first}
        )


def patch_entry(shard: Shard, name: str) -> Shard:
    return shard._replace(extra={"attribute": name})


def parse_column(shard: Shard, schema: Schema) -> tuple[DataAttribute, ColumnFile | None]:
    """The attribute that an edit's entry belongs to, and its file unless it is a patch."""
    extra = shard.extra or {}
    attribute = next((one for one in schema if one.name == extra["attribute"]), None)
    if attribute is None or shard.linked:
        raise ValueError(f"{shard.key} can't be a column of this dataset")
    if "first" not in extra:
        count(shard.values_size, 1, MAX_PATCH_BYTES)
        return attribute, None
    first, name = count(extra["first"], 0, MAX_ROWS), typed(extra["name"], str)
    return attribute, ColumnFile(shard._replace(extra=None), first, renamed(attribute, name))


def patch_schema(attribute: DataAttribute) -> Schema:
    return DataAttribute(PATCH_ROW, "int64"), renamed(attribute, PATCH_VALUE)


def renamed(attribute: DataAttribute, name: str) -> DataAttribute:
    if name == attribute.name:
        return attribute
    return DataAttribute(name, attribute.type, attribute.shape, attribute.itemsize)


def parse_tags(entry: Any, version: int) -> dict[str, int | None]:
    return {
        matching(name, TAG_NAME): None if target is None else count(target, 1, version - 1)
        for name, target in typed(entry, dict).items()
    }
