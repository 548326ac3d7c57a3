"""How saves are stored: a shard has one row for each, and its entry in the commit says whose they are."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from objds.errors import SchemaError
from objds.format import keys
from objds.format.arrays import fixed_row_bytes
from objds.format.digest import damaged
from objds.format.entries import Shard, count, matching, typed
from objds.format.history import History
from objds.format.shard_writer import encode_shard
from objds.ranks import MAX_RANKS
from objds.samplelog.ranks import Ranks
from objds.samplelog.saves import EVAL, TRAIN, VALUES, Column, Save, SaveOrigin
from objds.samplelog.sizes import MAX_STEP, EpochSizes
from objds.schema import NUMBER_TYPES, DataAttribute, Schema, parse_schema
from objds.store import Bytes
from objds.write.batch import convert_batch
from objds.write.packer import Packer

MAX_STAMP = 2**63 - 1
DIRECTORY = tuple(DataAttribute(name, "int64") for name in ("step", "stamp", "samples"))


class LogShard(NamedTuple):
    entry: Shard
    source: SaveOrigin
    writer: str
    first_step: int
    last_step: int
    last_stamp: int


def schema_of(columns: Sequence[Column]) -> Schema:
    return (*DIRECTORY, *(column.attribute for column in columns))


def encode_saves(
    saves: Sequence[Save], new_keys: Iterator[str], max_object_size: int, compressor: dict[str, Any]
) -> Iterator[tuple[Shard, list[Bytes]]]:
    """The entry and the bytes of each shard that saves of one source fill."""
    saves = sorted(saves, key=lambda save: save.step)
    source = saves[0].source
    schema = schema_of(source.columns)
    steps, stamps, samples = np.array([(save.step, save.stamp, save.rows) for save in saves], np.int64).T
    values = {VALUES + name: [save.values[name] for save in saves] for name, _, _ in source.columns}
    batch = convert_batch({"step": steps, "stamp": stamps, "samples": samples, **values}, schema)
    packer, start = Packer(schema, max_object_size), 0
    for filled in (packer.add(batch), packer.flush()):
        for rows, data in filled:
            shard, parts = encode_shard(next(new_keys), rows, packer.arrays, data, compressor, inmemory=True)
            extra = {
                "schema": [attribute.to_dict() for attribute in schema],
                "part": source.part,
                **source.ranks._asdict(),
                "update_by": source.update_by,
                "writer": saves[0].writer,
                "first_step": int(steps[start]),
                "last_step": int(steps[start + rows - 1]),
                "last_stamp": int(stamps[start : start + rows].max()),
            }
            start += rows
            yield shard._replace(extra=extra), parts


def stored_epoch_sizes(history: History) -> EpochSizes:
    commit = next(commit for commit in history.commits if commit.change.writes)
    with _checking(history.store.url(keys.commit_key(commit.version))):
        return EpochSizes.from_dict(commit.change.extra["layout"])


def parse_shard(entry: Shard, where: str) -> LogShard:
    """`where` is the commit that lists it."""
    with _checking(where):
        extra = entry.extra or {}
        columns, row_bytes = _parse_columns(json.dumps(typed(extra["schema"], list)))
        if entry.rows * row_bytes > entry.values_size:
            raise ValueError(f"{entry.key} can't hold {entry.rows:,} saves in {entry.values_size:,} bytes")
        part, update_by = extra["part"], extra["update_by"]
        if part not in (TRAIN, EVAL):
            raise ValueError(f"{part!r:.60} is not a part of a log")
        if update_by is not None and not (part == EVAL and is_index(columns, update_by)):
            raise ValueError(f"{entry.key} can't update rows by {update_by!r:.60}")
        world_size = count(extra["world_size"], 1, MAX_RANKS)
        first_step = count(extra["first_step"], 0, MAX_STEP)
        return LogShard(
            entry,
            SaveOrigin(part, Ranks(count(extra["rank"], 0, world_size - 1), world_size), columns, update_by),
            matching(extra["writer"], keys.ID),
            first_step,
            count(extra["last_step"], first_step, MAX_STEP),
            count(extra["last_stamp"], 0, MAX_STAMP),
        )


def is_index(columns: Sequence[Column], name: str) -> bool:
    """Whether there is such a column, with one number a sample."""
    return any(column.name == name and column.shape in ((), (1,)) for column in columns)


@lru_cache(maxsize=64)
def _parse_columns(text: str) -> tuple[tuple[Column, ...], int]:
    schema = parse_schema(json.loads(text))
    columns = tuple(
        Column(one.name.removeprefix(VALUES), one.type, tuple(size or 0 for size in one.shape[1:]))
        for one in schema[len(DIRECTORY) :]
    )
    if not columns or any(one.type not in NUMBER_TYPES for one in columns) or schema_of(columns) != schema:
        raise ValueError("a shard's schema is not that of a log")
    return columns, fixed_row_bytes(schema)


@contextmanager
def _checking(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise damaged(where, f"it lacks the key {error}") from None
    except (SchemaError, ValueError, TypeError) as error:
        raise damaged(where, str(error).rstrip(".")) from None
