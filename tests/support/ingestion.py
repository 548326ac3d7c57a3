"""Inputs whose rows can be told from all others, for the tests of `ingest`."""

import time

import objds
from objds.format.snapshot import snapshot_of
from objds.maintain.inventory import is_temporary

ATTRIBUTES = [("number", "int64", ()), ("tokens", "int32", (None,)), ("text", "str", ())]


def config_for(location, **options):
    return objds.DataConfig(
        **location, dataset_name="d", attributes=ATTRIBUTES, max_object_size=4096, **options
    )


def rows_of(number, count=3):
    return [
        {"number": number, "tokens": [number, row] * (1 + row % 5), "text": f"{number}é{row}"}
        for row in range(count)
    ]


def assert_holds(config, numbers, count_of=lambda _: 3):
    with objds.Reader(config, index=True) as reader:
        found = reader[:]
    rows = zip(
        found["number"].tolist(), (one.tolist() for one in found["tokens"]), found["text"], strict=True
    )
    assert list(rows) == [
        tuple(row.values()) for number in numbers for row in rows_of(number, count_of(number))
    ]


def shards_of(config):
    return snapshot_of(config.history(10), None).shards


def stored_keys(config):
    store = config.store(10)
    found = {one.key for folder in ("shards", "files") for one in store.objects(folder)}
    return {key for key in found if not is_temporary(key)}  # A worker may die in the middle of an upload.


def first_time(folder):
    """True once, among all processes."""
    try:
        (folder / "happened").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
