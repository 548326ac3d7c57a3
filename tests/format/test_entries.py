"""Shard entries are checked a field at a time, and one bad entry among good ones is still found."""

import json

import pytest

from objds.format.entries import MAX_SHARD_BYTES, Link, Shard, parse_shards

ID = "0123456789abcdef" * 2
GOOD = Shard(10, f"shards/{ID}-0.h5", 2**28, ID, "none", 80, ID, 2**28 - 50, ID)


def test_entries_of_every_kind_come_back_as_they_were():
    linked = GOOD._replace(codec="links", values_digest="", link=Link(5, True, ["s3://a/b"]))
    shards = [GOOD, linked, GOOD._replace(extra={"note": [1]})]
    stored = json.dumps([one.to_dict() for one in shards])
    assert parse_shards(json.loads(stored)) == shards and parse_shards([]) == []


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("rows", [0, 81, True, 10.0, "10", None]),
        ("key", [f"../{ID}-0.h5", f"{GOOD.key}\n", 7]),
        ("size", [GOOD.table_offset, MAX_SHARD_BYTES + 1, 2**29, -1]),
        ("codec", ["other", ["none"]]),
        ("values_size", [9, GOOD.table_offset + 1, 10**30]),
        ("table_offset", [-1, 100, GOOD.size]),
        *(
            (field, [ID[1:], ID + "0", ID.upper(), "é" + ID[1:], "", list(ID), None])
            for field in ("digest", "values_digest", "table_digest")
        ),
    ],
)
def test_one_bad_field_is_refused(field, values):
    for value in values:
        with pytest.raises(ValueError):
            parse_shards([GOOD.to_dict(), GOOD._replace(**{field: value}).to_dict(), GOOD.to_dict()])
