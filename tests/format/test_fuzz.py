"""Seeded fuzzing of the commit and block-table parsers, behind their digests. OBJDS_FUZZ_RUNS makes it longer."""

import json
import os
import random
import struct

import pytest

from objds import DataConfig, DataSaver
from objds.errors import FormatError, IntegrityError
from objds.format.arrays import stored_arrays
from objds.format.commit import seal
from objds.format.digest import digest_of
from objds.format.history import History
from objds.format.snapshot import snapshot_of
from objds.format.table import BlockTable
from tests.support.tampering import image_and_table, shards_of

RUNS = int(os.environ.get("OBJDS_FUZZ_RUNS", 3000))
NUMBERS = [0, 1, 2, 8, 24, 2**20, 2**31, 2**36, 2**63 - 1, 2**63, 2**64 - 1]
VALUES = [
    *NUMBERS,
    -1,
    10**400,
    1.5,
    float("nan"),
    True,
    None,
    "",
    "..",
    "\ud800",
    "gc",
    "replace",
    "int8",
    [],
    {},
    [None],
    [{}],
]


@pytest.fixture(params=[0, 1], ids=["plain", "zlib"])
def config(request, folder_location):
    attributes = [("x", "int16", (2,)), ("points", "float32", (None, 3)), ("text", "str", ())]
    config = DataConfig(
        **folder_location, dataset_name="d", attributes=attributes, compressor={"complevel": request.param}
    )
    with DataSaver(config) as saver:
        saver({"x": [[1, 2]] * 3, "points": [[[0, 0, 0]] * 4000] * 3, "text": ["a", "", "bc"]})
        saver({"file": __file__}, filetype=True)
    return config


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated_commit(raw, draw):
    document = json.loads(raw)
    del document["digest"]
    for _ in range(draw.choice([1, 1, 2, 4])):
        holder, key = draw.choice(list(places(document)))
        if draw.random() < 0.15:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(draw.choice(VALUES)))
    text = bytearray(json.dumps(document).encode())
    if draw.random() < 0.2:
        text[draw.randrange(1, len(text))] = draw.randrange(256)
    return seal(bytes(text))


def test_a_commit_is_refused_or_describes_something_sound(config):
    raw, draw, accepted = config.history().commits[0].raw, random.Random(0), 0
    store = config.store()
    for _ in range(RUNS):
        history = History(store)
        try:
            history.add(mutated_commit(raw, draw))
        except (IntegrityError, FormatError):
            continue
        accepted += 1
        snapshot = snapshot_of(history)
        assert all(
            0 < shard.rows <= shard.values_size and 0 < shard.table_size <= shard.size
            for shard in snapshot.shards
        )
        assert not snapshot.rows or snapshot.schema
        json.dumps([snapshot.additional, snapshot.compressor, snapshot.log], allow_nan=False)
    assert 0 < accepted < RUNS / 2


def test_a_table_is_refused_or_stays_within_its_shard(config):
    (shard,), (image, table) = shards_of(config), image_and_table(config)
    arrays, draw, accepted = stored_arrays(tuple(config.attributes)), random.Random(0), 0
    for _ in range(RUNS):
        raw = bytearray(table)
        for _ in range(draw.choice([1, 1, 2, 4])):
            place = draw.randrange(0, len(raw), 8)
            (number,) = struct.unpack_from("<Q", raw, place)
            struct.pack_into(
                "<Q", raw, place, draw.choice([*NUMBERS, number + 1, number - 1, number * 2]) % 2**64
            )
        if draw.random() < 0.1:
            del raw[draw.randrange(len(raw)) :]
        try:
            parsed = BlockTable(raw, shard._replace(table_digest=digest_of([raw])), arrays, "shard")
            for array, blocks in enumerate(parsed.blocks):
                records = blocks.records.tolist()
                assert all(offset + size <= len(image) for offset, size, _ in records)
                values = [
                    parsed.decode(array, n, image[at : at + size]) for n, (at, size, _) in enumerate(records)
                ]
                assert sum(map(len, values)) == blocks.size
        except IntegrityError:
            continue
        accepted += 1
    assert accepted < RUNS / 2
