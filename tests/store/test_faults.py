"""The S3 store behind a proxy that misbehaves."""

import mmap
import multiprocessing
import os
import random
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from objds.errors import AccessError, IntegrityError, StoreError, UnavailableError
from objds.store import Range
from tests.support.retries import GAVE_UP, RETRIED, failed_attempts, giving_up_soon
from tests.support.stores import open_store, read_stream

DATA = random.Random(0).randbytes(2**20 + 300_000)
LARGE = DATA * 9
RANGES = [Range("data", offset, 700) for offset in range(0, 100_000, 1000)]
PIECES = [DATA[offset : offset + length] for _, offset, length in RANGES]

FAULTS = {
    "reset": lambda proxy, **match: proxy.reset(**match),
    "lost reply": lambda proxy, **match: proxy.lose_reply(**match),
    "cut": lambda proxy, **match: proxy.cut(**match),
    "429": lambda proxy, **match: proxy.status(429, **match),
    "500": lambda proxy, **match: proxy.status(500, **match),
    "503": lambda proxy, **match: proxy.status(503, **match),
    "booting": lambda proxy, **match: proxy.status(503, "XMinioServerNotInitialized", **match),
    "gateway page": lambda proxy, **match: proxy.answer(502, b"<html>Bad gateway</html>", **match),
}


@pytest.fixture
def stored(faulty, proxy):
    faulty.put("data", [DATA])
    proxy.log.clear()
    return faulty


def uploads_left(minio, location):
    listed = minio.client._list_multipart_uploads(
        bucket_name=minio.bucket, prefix=f"{location['prefix']}/large"
    )
    return listed.uploads


@pytest.mark.parametrize("fault", FAULTS)
def test_every_operation_outlasts(fault, stored, proxy):
    operations = [
        (lambda: stored.get("data", len(DATA)), DATA),
        (lambda: stored.get_ranges(RANGES[:9]), PIECES[:9]),
        (lambda: read_stream(stored, "data", len(DATA)), DATA),
        (lambda: stored.put("more", [b"put"]), None),
        (lambda: stored.create("new", b"created"), True),
        (lambda: stored.get_many(["more", "new"], 9), [b"put", b"created"]),
        (lambda: stored.stat("more").size, 3),
        (lambda: stored.delete(["more", "new"]), None),
        (lambda: [info.key for info in stored.objects("")], ["data"]),
    ]
    for operation, expected in operations:
        rule = FAULTS[fault](proxy, times=2)
        assert operation() == expected
        assert rule.hits
        proxy.heal()


def test_stalls_are_given_up_long_before_the_timeout(stored, proxy):
    stored.timeout = 8
    stalls = proxy.stall(times=40), proxy.stall(after=10, skip=40)
    assert stored.get_ranges(RANGES) == PIECES
    assert [rule.hits for rule in stalls] == [40, 1]


def test_an_ignored_range_is_never_taken_for_the_range(stored, proxy):
    rule = proxy.ignore_range(times=5)
    assert stored.get_ranges(RANGES) == PIECES
    assert rule.hits == 5
    proxy.hook(lambda request: request.headers.update(range="bytes=1-700"))
    assert stored.get_ranges(RANGES[:1]) == PIECES[:1]
    proxy.ignore_range(times=None)
    with giving_up_soon(), pytest.raises(UnavailableError, match="ignored the range"):
        stored.get_ranges(RANGES[:2])


def test_a_cut_stream_resumes_where_it_stopped(stored, proxy):
    proxy.cut(after=400_000, times=3)
    assert read_stream(stored, "data", len(DATA)) == DATA
    ranges = [request.headers.get("range") for request in proxy.log]
    assert ranges == [None] + [f"bytes={start}-{len(DATA) - 1}" for start in (400_000, 800_000, 1_200_000)]


def test_a_resumed_stream_takes_neither_a_fresh_start_nor_another_object(stored, proxy, s3):
    proxy.cut()
    proxy.ignore_range(skip=1)
    assert read_stream(stored, "data", len(DATA)) == DATA
    proxy.cut()
    proxy.hook(lambda request: s3.put("data", [DATA[::-1]]), skip=1)
    with pytest.raises(IntegrityError, match="replaced"):
        read_stream(stored, "data", len(DATA))


def test_a_stream_carries_on_in_both_sides_of_a_fork(stored):
    stream = stored.stream("data", len(DATA))
    start = bytes(next(stream))

    def finish():
        assert start + b"".join(map(bytes, stream)) == DATA

    child = multiprocessing.get_context("fork").Process(target=finish)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    finish()


def test_a_create_whose_reply_is_lost_knows_who_won(faulty, proxy, s3):
    proxy.lose_reply(method="PUT")
    assert faulty.create("ours", b"mine")
    for number, theirs in enumerate([b"same", b"longer than ours", b""]):
        s3.create(f"theirs{number}", theirs)
        proxy.lose_reply(method="PUT")
        assert not faulty.create(f"theirs{number}", b"mine")
    proxy.status(409, "ConditionalRequestConflict", method="PUT")
    assert faulty.create("contended", b"mine")
    proxy.status(501, "NotImplemented", method="PUT")
    with pytest.raises(StoreError, match="single_writer"):
        faulty.create("unsupported", b"mine")


def test_the_proxy_can_play_a_store_without_create_if_absent(faulty, proxy):
    proxy.drop_if_none_match()
    assert faulty.create("key", b"1") and faulty.create("key", b"2")


def test_an_upload_damaged_on_the_way_is_sent_again(faulty, proxy):
    proxy.hook(lambda request: setattr(request, "body", request.body[::-1]), method="PUT")
    faulty.put("data", [DATA])
    assert [request.status for request in proxy.log] == [400, 200]
    assert faulty.get("data", len(DATA)) == DATA


def test_an_ordinary_shard_is_one_request(faulty, proxy):
    faulty.put("large", [LARGE, DATA])
    assert [(request.method, request.sent) for request in proxy.log] == [("PUT", len(LARGE) + len(DATA))]


def test_an_upload_in_parts_outlasts_a_fault_at_each_step(faulty, proxy, s3):
    rules = [
        proxy.status(503, method="POST", path=r"\?uploads"),
        proxy.reset(path="partNumber=1"),
        proxy.lose_reply(path="partNumber=3"),
        proxy.answer(200, b"<Error><Code>InternalError</Code></Error>", method="POST", path="uploadId"),
        proxy.lose_reply(method="POST", path="uploadId", skip=1),
    ]
    faulty.put("large", [DATA] * 9, part_size=1)
    assert [rule.hits for rule in rules] == [1] * 5
    assert s3.get("large", len(LARGE)) == LARGE


def test_a_failed_upload_leaves_no_parts_and_frees_the_buffer(faulty, proxy, minio):
    proxy.hook(lambda request: pending.extend(uploads_left(minio, proxy.location)), path="partNumber=2")
    proxy.status(403, "AccessDenied", path="partNumber=2")
    pending = []
    with mmap.mmap(-1, len(LARGE)) as mapped, pytest.raises(AccessError):
        faulty.put("large", [mapped], part_size=1)
    assert len(pending) == 1
    assert uploads_left(minio, proxy.location) == []
    assert faulty.stat("large") is None


def test_a_full_server_is_not_retried(faulty, proxy):
    proxy.status(507, "XMinioStorageFull")
    with pytest.raises(StoreError, match="is full"):
        faulty.put("data", [b"x"])


@pytest.mark.slow
def test_it_waits_for_a_server_that_is_away(stored, proxy):
    proxy.away()
    threading.Timer(3.5, proxy.back).start()  # longer than an unknown endpoint is given
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(stored.put, "more", [DATA])
        assert stored.get_ranges(RANGES) == PIECES
        writing.result()
    assert stored.stat("more").size == len(DATA)


@pytest.mark.parametrize("fault", ["away", "stall", "503"])
def test_a_server_that_stays_away_is_an_error_at_the_timeout(stored, proxy, fault):
    {"away": proxy.away, "stall": lambda: proxy.stall(times=None)}.get(
        fault, lambda: proxy.status(503, times=None)
    )()
    stored.timeout = 1
    with failed_attempts() as failed, pytest.raises(UnavailableError, match=r"read s3://.*/data.*within 1 s"):
        stored.get_ranges(RANGES[:30])
    assert RETRIED in failed and GAVE_UP in failed


def test_pauses_grow_vary_and_heed_the_server(stored, proxy, monkeypatch):
    pauses = []
    monkeypatch.setattr("objds.store.retry.time.sleep", pauses.append)
    state = random.getstate()
    for _ in range(2):
        proxy.status(503, times=6)
        stored.get("data", len(DATA))
    assert pauses[:6] == sorted(pauses[:6]) != pauses[6:]
    assert pauses[5] > 10 * pauses[0]
    assert random.getstate() == state
    proxy.status(429, headers=[("Retry-After", "3")])
    stored.get("data", len(DATA))
    assert pauses[-1] == 3


@pytest.mark.parametrize("fault", ["stall", "away"])
def test_ctrl_c_is_prompt_and_harms_no_later_read(stored, proxy, fault):
    stored.timeout = 120
    proxy.away() if fault == "away" else proxy.block(forwarded=True, times=None)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    try:
        with failed_attempts() as failed, pytest.raises(KeyboardInterrupt):
            stored.get_ranges(RANGES)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert GAVE_UP not in failed if fault == "away" else not failed
    proxy.heal()
    proxy.back()
    assert stored.get_ranges(RANGES[::-1]) == PIECES[::-1]


def test_requests_fly_together_on_connections_that_stores_share(stored, proxy):
    together = threading.Barrier(32, timeout=10)
    proxy.hook(lambda request: together.wait(), times=32)
    assert stored.get_ranges(RANGES[:32]) == PIECES[:32]
    assert open_store(proxy.location).get_ranges(RANGES[:32]) == PIECES[:32]
    assert (len(proxy.log), proxy.connections) == (64, 32)


def test_many_stores_and_threads_keep_within_a_low_open_file_limit(stored, proxy, s3_location):
    def read(location):
        assert open_store(location, timeout=20).get_ranges(RANGES) == PIECES
        return len(os.listdir("/dev/fd"))

    def run():
        before = len(os.listdir("/dev/fd"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with ThreadPoolExecutor(8) as pool:
            most = max(pool.map(read, [s3_location, proxy.location] * 4))
        assert most - before <= 64 + 2 * 8  # each thread may have a socket of its own, and a listing

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_proxy_still_resets_and_refuses_while_a_forked_child_lives(stored, proxy):
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start()
    try:
        proxy.reset()
        assert stored.get_ranges(RANGES[:1]) == PIECES[:1]
        proxy.away()
        with giving_up_soon(), pytest.raises(UnavailableError, match="refused"):
            stored.get_ranges(RANGES[:1])
    finally:
        child.kill()
        child.join(60)
