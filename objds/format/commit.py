"""One commit, to and from its JSON."""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from objds.datatypes.registry import FEATURES as TYPE_FEATURES
from objds.errors import DataError, FormatError
from objds.format.arrays import fixed_row_bytes
from objds.format.digest import damaged, digest_of
from objds.format.edits import EDITS, TAGS, Compaction, Edit, parse_column, parse_tags, patch_schema
from objds.format.entries import (
    BREAKS,
    LINK_FEATURES,
    LINKS,
    SOURCES,
    SPLIT_ROWS,
    Shard,
    StoredFile,
    count,
    matching,
    parse_shards,
    typed,
)
from objds.format.keys import ID, new_id
from objds.schema import DataAttribute, Schema, parse_schema

FORMAT = 1
MAX_COMMIT_BYTES = 2**27
MAX_JSON_DEPTH = 32
DATASET, SAMPLE_LOG, RUN = "dataset", "sample_log", "checkpoints"
KINDS = (DATASET, SAMPLE_LOG, RUN)
APPEND, REPLACE, GC, REMOVE = "append", "replace", "gc", "remove"
EDIT, COMPACT = "edit", "compact"
READER_FEATURES = frozenset({LINKS, *LINK_FEATURES, SPLIT_ROWS, EDITS, RUN, *TYPE_FEATURES})
WRITER_FEATURES = frozenset({TAGS, BREAKS, SOURCES})

_WRITES = (APPEND, REPLACE, EDIT, COMPACT)
_ONLY_IF_USED = ("edit", "compaction", "tags")
_SEAL = b'{"digest":"%s",'
_SEAL_BYTES = len(_SEAL % (b"0" * 32))
_KNOWN_KEYS = {
    *("digest", "format", "version", "parent", "dataset_id", "time", "reader_features", "writer_features"),
    *("op", "kind", "attempt", "write_id", "name", "additional", "schema", "compressor"),
    *("shards", "files", "tables", "retired_attempts", "retired_before"),
    *_ONLY_IF_USED,
}


@dataclass(frozen=True)
class Change:
    """What a writer wants to publish."""

    op: str
    kind: str = DATASET
    attempt: str = field(default_factory=new_id)
    write_id: str | None = None
    name: str = ""
    additional: dict[str, Any] = field(default_factory=dict)
    schema: Schema = ()
    compressor: dict[str, Any] = field(default_factory=dict)
    shards: tuple[Shard, ...] = ()
    files: tuple[StoredFile, ...] = ()
    tables: tuple[StoredFile, ...] = ()
    retired_attempts: tuple[str, ...] = ()
    retired_before: int = 0
    """Versions below this one no longer open."""
    extra: dict[str, Any] = field(default_factory=dict)
    edit: Edit | None = None
    compaction: Compaction | None = None
    tags: dict[str, int | None] = field(default_factory=dict)
    """The version that each tag names from now on. None removes the tag."""

    @property
    def writes(self) -> bool:
        """Whether it comes from a writer, and so describes the dataset."""
        return self.op in _WRITES

    @property
    def reader_features(self) -> list[str]:
        """The features that a reader needs. Only those in use are listed, so that older releases read all else."""
        own = {EDITS} if self.op in (EDIT, COMPACT) else set()
        own |= {one.datatype.feature for one in self.schema if one.datatype.feature}
        return sorted(own | {feature for shard in self.shards for feature in shard.features})

    @property
    def writer_features(self) -> list[str]:
        return sorted(
            ({TAGS} if self.tags else set()) | {table.name for table in self.tables} & {BREAKS, SOURCES}
        )

    def schema_of(self, shard: Shard) -> Schema:
        """The attributes that one of its shards, column files or patches holds."""
        if self.op != EDIT:
            return self.schema
        attribute, file = parse_column(shard, self.schema)
        return patch_schema(attribute) if file is None else (file.attribute,)

    @property
    def objects(self) -> tuple[Shard | StoredFile, ...]:
        return (*self.shards, *self.files, *self.tables)


@dataclass(frozen=True)
class Commit:
    change: Change
    version: int
    digest: str
    parent: str | None
    dataset_id: str
    time: str
    writer_features: tuple[str, ...]
    raw: bytes = field(repr=False)


def encode_commit(change: Change, version: int, parent: str | None, dataset_id: str, time: str) -> bytes:
    document = {
        "format": FORMAT,
        "reader_features": [RUN] if change.kind == RUN else change.reader_features,
        "writer_features": change.writer_features,
        "version": version,
        "parent": parent,
        "dataset_id": dataset_id,
        "time": time,
        **{name: value for name, value in vars(change).items() if name not in ("extra", *_ONLY_IF_USED)},
        **({"edit": change.edit._asdict()} if change.edit else {}),
        **({"compaction": change.compaction._asdict()} if change.compaction else {}),
        **({"tags": change.tags} if change.tags else {}),
        "schema": [{"id": number, **attribute.to_dict()} for number, attribute in enumerate(change.schema)],
        **{
            name: [entry.to_dict() for entry in getattr(change, name)]
            for name in ("shards", "files", "tables")
        },
        **change.extra,
    }
    raw = seal(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())
    if len(raw) > MAX_COMMIT_BYTES or _too_many_brackets(raw):
        raise DataError(
            f"One write of {len(change.shards):,} shards and {len(change.files):,} files is more than a commit "
            f"can list ({MAX_COMMIT_BYTES:,} bytes). Raise max_object_size, or write in several parts."
        )
    return raw


def seal(document: bytes) -> bytes:
    """Puts the digest of all that follows it at the head of a JSON object."""
    return _SEAL % digest_of([document[1:]]).encode() + document[1:]


def parse_commit(raw: bytes, where: str) -> Commit:
    digest = digest_of([memoryview(raw)[_SEAL_BYTES:]])
    if raw[:_SEAL_BYTES] != _SEAL % digest.encode():
        # A later format may be sealed in another way.
        if declared := re.search(rb'"format": ?([0-9]{1,9})\b', raw[:256]):
            _require_format(int(declared[1]), where)
        raise damaged(where, "its contents do not match its digest")
    try:
        if _too_many_brackets(raw):
            raise ValueError("it holds too many lists and objects")
        return _from_document(json.loads(raw), digest, raw, where)
    except FormatError:
        raise
    except RecursionError:
        raise damaged(where, f"it is nested more than {MAX_JSON_DEPTH} deep") from None
    except KeyError as error:
        raise damaged(where, f"it lacks the key {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise damaged(where, str(error).rstrip(".")) from None


def check_depth(value: Any, limit: int = MAX_JSON_DEPTH) -> None:
    if isinstance(value, dict | list | tuple):
        if not limit:
            raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, limit - 1)


def _too_many_brackets(raw: bytes) -> bool:
    """Whether JSON has too many lists and objects to parse. Empty ones take far more memory than their text."""
    opening = (np.frombuffer(raw, np.uint8) | 0x20) == ord("{")  # That bit turns "[" into "{".
    return int(np.count_nonzero(opening)) > 200_000 + len(raw) // 32


def _require_format(number: int, where: str) -> None:
    if number > FORMAT:
        raise FormatError(
            f"{where} is in format {number}, and this objds reads format {FORMAT}. Upgrade objds."
        )


def _from_document(document: Any, digest: str, raw: bytes, where: str) -> Commit:
    _require_format(count(document["format"], 1, 2**31), where)
    features = _texts(document["reader_features"])
    if unknown := [name for name in features if name not in READER_FEATURES]:
        raise FormatError(f"{where} needs the features {unknown}, which this objds lacks. Upgrade objds.")
    if document["op"] not in (*_WRITES, GC, REMOVE) or document["kind"] not in KINDS:
        raise FormatError(
            f"{where} is a {document['op']!r:.40} of a {document['kind']!r:.40}, which this objds doesn't know. "
            "Upgrade objds."
        )
    version = count(document["version"], 1, 10**10 - 1)
    change = Change(
        op=document["op"],
        kind=document["kind"],
        attempt=matching(document["attempt"], ID),
        write_id=None if document["write_id"] is None else typed(document["write_id"], str),
        name=typed(document["name"], str),
        additional=typed(document["additional"], dict),
        schema=_parse_schema(json.dumps(typed(document["schema"], list))),
        compressor=typed(document["compressor"], dict),
        shards=tuple(parse_shards(typed(document["shards"], list))),
        files=tuple(map(StoredFile.from_dict, typed(document["files"], list))),
        tables=tuple(map(StoredFile.from_dict, typed(document["tables"], list))),
        retired_attempts=tuple(matching(one, ID) for one in typed(document["retired_attempts"], list)),
        retired_before=count(document["retired_before"], 0, version),
        extra={key: document[key] for key in document.keys() - _KNOWN_KEYS},
        edit=Edit.from_dict(document["edit"]) if document["op"] == EDIT else None,
        compaction=Compaction.from_dict(document["compaction"]) if document["op"] == COMPACT else None,
        tags=parse_tags(document["tags"], version) if TAGS in _texts(document["writer_features"]) else {},
    )
    entries = change.objects
    for free_form in (
        change.additional,
        change.compressor,
        change.extra,
        *(e.extra for e in entries if e.extra),
    ):
        check_depth(free_form)
    # Python reads NaN and Infinity, which are not JSON and would break whoever prints these.
    json.dumps([change.additional, change.compressor], allow_nan=False)
    if entries and not change.writes:
        raise ValueError(f"a {change.op} commit can't add objects")
    allowed = set(features) if change.kind == DATASET else {SPLIT_ROWS}.intersection(features)
    if not allowed.issuperset(used := change.reader_features):
        raise ValueError(f"it can't use the features {used}")
    if change.kind == DATASET and change.shards:
        _check_sizes(change)
    return Commit(
        change=change,
        version=version,
        digest=digest,
        parent=None if version == 1 else matching(document["parent"], ID),
        dataset_id=matching(document["dataset_id"], ID),
        time=typed(document["time"], str),
        writer_features=_texts(document["writer_features"]),
        raw=raw,
    )


def _texts(values: Any) -> tuple[str, ...]:
    return tuple(typed(value, str) for value in typed(values, list))


@lru_cache(maxsize=16)
def _parse_schema(text: str) -> Schema:
    """Parse a schema, with a cache, since every commit repeats it."""
    return parse_schema(
        [
            DataAttribute(one["name"], _known_type(one["type"]), one["shape"], one["itemsize"])
            for one in json.loads(text)
        ]
    )


def _known_type(name: Any) -> str:
    return matching(name, re.compile(r"[a-z]+[0-9]*(\[[a-zA-Z]+[0-9]*\])?"))


_row_bytes = lru_cache(maxsize=16)(fixed_row_bytes)


def _check_sizes(change: Change) -> None:
    schema, row_bytes, varies = None, 0, False
    for shard in change.shards:
        if schema is not (schema := change.schema_of(shard)):
            row_bytes, varies = _row_bytes(schema), any(attribute.varies for attribute in schema)
        least = shard.rows * row_bytes
        if shard.values_size < least or (shard.values_size > least and not varies):
            raise ValueError(f"{shard.key} can't hold {shard.rows:,} rows in {shard.values_size:,} bytes")
