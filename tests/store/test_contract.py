"""What every store promises."""

import mmap
import multiprocessing
import os
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from objds.errors import ConfigError, IntegrityError
from objds.store import MissingObject, Range
from objds.store.registry import S3
from tests.support.servers import find_program
from tests.support.stores import open_store, read_stream

DATA = random.Random(0).randbytes(3 * 2**20 + 17)


@pytest.fixture(scope="module", params=["folder", "s3", "azure", "gcs", "seaweedfs"])
def kind(request):
    if find_program("weed"):  # Started first and used last: for its first 15 s it holds uploads back.
        request.getfixturevalue("seaweedfs")
    return request.param


@pytest.fixture
def store(kind, request):
    return open_store(request.getfixturevalue(f"{kind}_location"))


def check_ranges(store, seed, count=100):
    rng = random.Random(seed)
    ranges = [Range("data", rng.randrange(len(DATA) - 5000), rng.randrange(5000)) for _ in range(count)]
    assert store.get_ranges(ranges) == [DATA[offset : offset + length] for _, offset, length in ranges]


@pytest.mark.slow
def test_every_way_of_reading_gives_what_was_put(store):
    store.put("data", [DATA[:10], b"", bytearray(DATA[10:99]), memoryview(DATA)[99:]])
    assert store.get("data", len(DATA)) == DATA
    assert read_stream(store, "data", len(DATA)) == DATA
    into = bytearray(len(DATA))
    assert b"".join(list(store.stream("data", len(DATA), memoryview(into)))) == into == DATA
    check_ranges(store, 0, count=300)
    edges = [Range("data", 0, len(DATA)), Range("data", 5, 0), Range("data", len(DATA) - 1, 1)]
    assert store.get_ranges(edges) == [DATA, b"", DATA[-1:]]
    info = store.stat("data")
    assert (info.key, info.size) == ("data", len(DATA))
    assert abs(info.modified - time.time()) < 120


def test_empty_objects_and_empty_requests(store):
    store.put("empty", [])
    assert store.get("empty", 0) == read_stream(store, "empty", 0) == b""
    assert store.stat("empty").size == 0
    assert store.get_many([], 1) == store.get_ranges([]) == []
    store.delete([])
    with pytest.raises(IntegrityError):
        store.get_ranges([Range("empty", 0, 1)])


def test_an_object_of_a_shards_size_goes_up_whole(store):
    store.put("shard", [DATA] * 3)  # Google's SDK sends over 8 MiB in another way.
    assert read_stream(store, "shard", 3 * len(DATA)) == DATA * 3


def test_many_objects_come_back_in_the_order_asked(store):
    for number in range(10):
        store.put(f"o/{number}", [b"%d" % number])
    order = random.Random(1).choices(range(10), k=200)
    assert store.get_many([f"o/{number}" for number in order], 1) == [b"%d" % number for number in order]


def test_missing_objects_are_named(store):
    store.put("here", [b"x"])
    assert store.stat("gone") is None
    assert store.stat("here/below") is None
    for read in (
        lambda: store.get_many(["here", "gone", "here"], 9),
        lambda: store.get_ranges([Range("here", 0, 1), Range("gone", 0, 1)]),
        lambda: read_stream(store, "gone", 1),
    ):
        with pytest.raises(MissingObject) as caught:
            read()
        assert store.url("gone") in str(caught.value)
        assert caught.value.url == store.url("gone")
    assert store.get("here", 1) == b"x"


def test_sizes_that_differ_are_refused(store):
    store.put("ten", [b"0123456789"])
    for read in (
        lambda: store.get("ten", 9),
        lambda: store.get_ranges([Range("ten", 5, 6)]),
        lambda: store.get_ranges([Range("ten", 0, 1), Range("ten", 10, 1)]),
        lambda: store.get_ranges([Range("ten", 0, 2**60)]),
        lambda: store.get_ranges([Range("ten", -1, 1)]),
        lambda: store.get_ranges([Range("ten", 2**70, 1)]),
        lambda: read_stream(store, "ten", 9),
        lambda: read_stream(store, "ten", 11),
    ):
        with pytest.raises(IntegrityError, match="ten"):
            read()
    assert store.get("ten", 10) == b"0123456789"


def test_one_of_racing_creates_wins(store, kind):
    turns = 1 if kind == "seaweedfs" else 5  # Its losers poll a lock for seconds.
    with ThreadPoolExecutor(8) as pool:
        for turn in range(turns):
            key = f"commits/{turn}"
            won = list(pool.map(store.create, [key] * 8, [b"%d" % number for number in range(8)]))
            assert won.count(True) == 1
            assert store.get(key, 1) == b"%d" % won.index(True)
    assert len(list(store.objects("commits"))) == turns


def test_the_probe_sees_one_winner_and_a_delete_heeds_its_condition(store):
    assert store.race_creates("key", 2) == 1
    store.delete_if("key", lambda: False)
    assert store.stat("key")
    store.delete_if("key", lambda: True)
    assert store.stat("key") is None


def test_listing(store, monkeypatch):
    monkeypatch.setattr("objds.store.s3.listing.PAGE_SIZE", 2)
    monkeypatch.setattr("objds.store.sdk.store.PAGE_SIZE", 2)
    assert list(store.objects("a")) == list(store.folders()) == []
    for key in ["a/3", "a/1", "a/2", "a/5", "a/4", "a/deep/1", "a-b/1", "b/1", "top"]:
        store.put(key, [key.encode()])

    def keys(*args):
        return [info.key for info in store.objects(*args)]

    assert keys("a") == keys("a/") == keys("a", "0") == ["a/1", "a/2", "a/3", "a/4", "a/5"]
    assert keys("a", "a/2") == ["a/3", "a/4", "a/5"]
    assert keys("a", "a/5") == keys("a", "b") == []
    assert [(info.key, info.size) for info in store.objects("")] == [("top", 3)]
    assert list(store.folders()) == ["a", "a-b", "b"]
    assert list(store.child("a").folders()) == ["deep"]


def test_delete_leaves_no_trace(store, kind):
    # SeaweedFS lists an emptied folder for a while.
    lingering = {"set", "shards"} if kind == "seaweedfs" else set()
    child = store.child("set")
    child.put("shards/1", [b"x"])
    child.put("commits/1", [b"x"])
    child.delete(["shards/1", "never/there"])
    assert list(child.objects("shards")) == []
    assert set(child.folders()) - lingering == {"commits"}
    child.delete(["commits/1"])
    assert set(store.folders()) <= lingering
    assert child.create("commits/1", b"again")


@pytest.mark.parametrize("name", ["a b+c", "%2F@x", "naïve-数据", "q?x=1&y#z", "<&>'\"~"])
def test_names_stay_text(store, name):
    store.child(name).put(f"{name}/{name}", [b"x"])
    assert list(store.folders()) == [name]
    assert [info.key for info in store.child(name).objects(name)] == [f"{name}/{name}"]
    assert store.get(f"{name}/{name}/{name}", 1) == b"x"


def test_keys_that_could_leave_the_store_are_refused(store):
    for key in ["../x", "a/../../x", "/x", "a//b", "a/", ".", "", "a\\..\\b", "a\r\nb", "a\0"]:
        for use in (
            lambda key: store.get(key, 1),
            lambda key: store.put(key, [b"x"]),
            lambda key: store.delete([key]),
            store.stat,
        ):
            with pytest.raises(ConfigError):
                use(key)
    with pytest.raises(ConfigError):
        store.child("..")


def test_identity_and_pickling(store):
    store.prepare()
    store.put("a/b", [b"x"])
    twin = pickle.loads(pickle.dumps(store.child("a")))
    assert twin.get("b", 1) == b"x"
    assert twin.identity == store.child("a").identity != store.identity
    assert twin.url("b") == store.url("a/b")
    shown = f"{twin!r} {twin.url()} {twin.identity} {twin.connection()}"
    assert store.in_place or (store.settings.secret_key or store.settings.session_token) not in shown


@pytest.mark.slow
def test_threads_and_forked_children_get_their_own_bytes(store):
    store.put("data", [DATA])
    count = 100 if store.in_place or store.kind is S3 else 20  # The emulators are slow.
    check_ranges(store, 0, count)
    fork = multiprocessing.get_context("fork")
    with ThreadPoolExecutor(3) as pool:
        reading = [pool.submit(check_ranges, store, seed, count) for seed in range(6)]
        children = [fork.Process(target=check_ranges, args=(store, seed, count)) for seed in range(10, 13)]
        for child in children:
            child.start()
        for future in reading:
            future.result()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]


def test_a_stream_left_early_harms_no_later_read(store):
    store.put("data", [DATA])
    open_files = []
    for _ in range(5):
        stream = store.stream("data", len(DATA))
        assert DATA.startswith(bytes(next(stream)))
        stream.close()
        check_ranges(store, 0, count=2)
        open_files.append(len(os.listdir("/dev/fd")))
    assert open_files[-1] <= open_files[0] + 1


def test_put_takes_typed_views_and_memory_maps(store, tmp_path):
    array = np.arange(12, dtype="<i4").reshape(3, 4)
    (tmp_path / "file").write_bytes(DATA * 4)
    with (
        open(tmp_path / "file", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        store.put("big", [memoryview(array), mapped, b"end"], part_size=5 * 2**20)
    assert store.get("big", 2**30) == array.tobytes() + DATA * 4 + b"end"
