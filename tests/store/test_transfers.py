"""Transfers: their order, width and memory; late reads; ranges and parts side by side; a host's addresses."""

import heapq
import multiprocessing
import random
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest

from objds import DataConfig, DataSaver, Reader
from objds.errors import IntegrityError
from objds.store import Range, network
from objds.store.http import HttpStore
from objds.store.transfers import Traffic, Transfers, is_abandoned
from objds.store.transfers.lateness import Lateness
from objds.store.transfers.width import MeasuredWidth, Throttle, Width
from tests.support.clouds import behind_proxy
from tests.support.linking import web_server
from tests.support.retries import failed_attempts
from tests.support.stores import open_store, read_stream

DATA = random.Random(0).randbytes(300_000)


def fixed(width, memory=float("inf")):
    return Transfers("test", Width(width), memory)


class Crowd:
    """Counts how many are inside at once."""

    def __init__(self):
        self.now = self.most = 0
        self._lock = threading.Lock()

    def visit(self, value=None, seconds=0.02):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        time.sleep(seconds)
        with self._lock:
            self.now -= 1
        return value


@pytest.fixture(params=["s3", "azure", "gcs"])
def front(request):
    with behind_proxy(request.getfixturevalue(f"{request.param}_location")) as proxy:
        yield proxy


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr("objds.store.ranges.WHOLE_BYTES", 50_000)
    monkeypatch.setattr("objds.store.ranges.RANGE_BYTES", 40_000)


def as_after_many_reads(store):
    for _ in range(100):
        store.traffic.lateness.note_reply(0.001, False)


def test_the_lowest_priority_starts_first_and_a_cancelled_one_never():
    queue, order, started, go = fixed(1), [], threading.Event(), threading.Event()
    queue.submit(lambda: (started.set(), go.wait(30)))
    assert started.wait(30)
    futures = {n: queue.submit(lambda n=n: order.append(n), priority=n // 10) for n in (31, 12, 20, 11, 30)}
    assert futures[20].cancel()
    go.set()
    futures[30].result(30)
    assert order == [12, 11, 31, 30]


@pytest.mark.parametrize(("memory", "most"), [(0, 6), (30, 3), (500, 2)])
def test_width_and_memory_bound_what_runs(memory, most):
    queue, crowd, together = fixed(6, memory=100), Crowd(), threading.Barrier(most, timeout=30)
    futures = [queue.submit(lambda: crowd.visit(together.wait()), memory) for _ in range(3 * most)]
    for future in futures:
        future.result(30)
    assert crowd.most <= most == queue.at_once(memory)


def test_results_that_wait_for_their_consumer_count_as_memory():
    begun = []
    with closing(
        fixed(16, memory=100).each(lambda n: begun.append(n) or n, range(50), lambda _: 25)
    ) as results:
        assert next(results) == 0
        time.sleep(0.05)
        assert len(begun) <= 4
        assert list(results) == list(range(1, 50))


def test_transfers_that_split_themselves_never_wait_for_each_other():
    queue, crowd = fixed(2), Crowd()
    sums = queue.each(lambda n: sum(queue.each(lambda m: crowd.visit(n * m, 0.002), range(5))), range(8))
    assert list(sums) == [10 * n for n in range(8)] and crowd.most <= 2


def test_after_an_error_no_task_runs_and_no_memory_is_held():
    queue, running, together = fixed(3, memory=100), set(), threading.Barrier(3, timeout=30)

    def task(number):
        if number < 3:
            together.wait()
        if number == 0:
            raise KeyError
        running.add(number)
        while not is_abandoned():
            time.sleep(0.002)
        running.remove(number)

    with pytest.raises(KeyError):
        list(queue.each(task, range(99), lambda _: 30))
    assert not running
    assert sorted(queue.each(lambda _: together.wait(), range(3), lambda _: 30)) == [0, 1, 2]


def simulate(width, link, seconds, start=0.0, size=2_000_000, latency=0.06, connection=10e6):
    """The share of `link` that transfers get, each slowed by those that run when it starts."""
    now, ends, moved, draw = start, [], 0, random.Random(0)
    while now < start + seconds:
        while len(ends) < width.now:
            alone = latency * draw.uniform(0.8, 1.5) + size / connection
            heapq.heappush(ends, (now + max(alone, size * width.now / link), now))
        now, began = heapq.heappop(ends)
        width.note_transfer(size, began, now, len(ends) + 1)
        moved += size
    return moved / (now - start) / link


@pytest.mark.parametrize(("link", "least", "most"), [(10e6, 8, 18), (80e6, 11, 28), (300e6, 42, 64)])
def test_the_width_settles_a_little_above_what_fills_the_link(link, least, most):
    width = MeasuredWidth(8, 64, Throttle())
    assert simulate(width, link, 600) > 0.93
    assert least <= width.now <= most


def test_the_width_follows_a_link_that_changes():
    width = MeasuredWidth(8, 64, Throttle())
    simulate(width, 300e6, 10)
    simulate(width, 40e6, 15, start=10)
    assert width.now <= 18
    assert simulate(width, 10e6, 60, start=25, size=20_000) > 0.6 and width.now > 32


def test_small_transfers_are_not_judged_by_the_rate_of_large_ones():
    width = MeasuredWidth(8, 128, Throttle())
    simulate(width, 80e6, 3)
    assert simulate(width, 80e6, 5, start=3, size=2**17) > 0.8


def test_small_transfers_start_wide_and_large_ones_narrow():
    queue = Transfers("test", MeasuredWidth(2, 16, Throttle(), least_bytes=120))
    assert [queue.at_once(size) for size in (0, 1, 10, 500)] == [2, 16, 12, 2]
    together = threading.Barrier(12, timeout=30)
    assert sorted(queue.each(lambda _: together.wait(), range(12), lambda _: 10)) == list(range(12))


def test_refusals_shrink_the_width_and_time_restores_it(faulty, proxy, monkeypatch):
    faulty.put("data", [DATA])
    traffic, clock = faulty.traffic, [0.0]
    monkeypatch.setattr(
        "objds.store.transfers.width.time", type("Clock", (), {"monotonic": lambda: clock[0]})
    )
    proxy.status(503, times=64)
    assert faulty.get_ranges([Range("data", n, 1) for n in range(32)]) == [DATA[n : n + 1] for n in range(32)]
    assert traffic.small_requests.now < 20 and (
        traffic.downloads().width.now,
        traffic.uploads().width.now,
    ) == (1, 2)
    crowd = Crowd()
    proxy.hook(crowd.visit, times=None)
    faulty.get_ranges([Range("data", 0, 1)] * 32)
    assert crowd.most < 20
    clock[0] += 20
    assert (traffic.small_requests.now, traffic.downloads().width.now) == (128, 8)


def test_a_nodes_ranks_share_the_limits(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    traffic = Traffic()
    width = traffic.downloads().width
    assert (width.now, traffic.small_requests.now) == (2, 64) and width.most <= 64
    assert traffic.downloads(5).width.now == 5


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "allowed"), [(None, range(9, 65)), (3, [3])])
def test_the_saver_and_the_reader_widen_on_a_far_store(proxy, tmp_path, workers, allowed):
    config = DataConfig(**proxy.location, dataset_name="d", attributes=("x", "int64", ()), max_object_size=8)
    up, down, rows = Crowd(), Crowd(), 12 if workers else 60
    proxy.hook(lambda _: up.visit(seconds=0.25), method="PUT", path="/shards/", times=None)
    proxy.hook(lambda _: down.visit(seconds=0.25), method="GET", path="/shards/", times=None)
    with DataSaver(config, num_worker_threads=workers, inmemory=True) as saver:
        saver({"x": np.arange(rows)})
    with Reader(config, workers, cache_folder_path=tmp_path) as reader:
        reader.prefetch()
        assert reader[:]["x"].tolist() == list(range(rows))
    assert up.most in allowed and down.most in allowed


def test_a_late_read_is_asked_again_and_a_late_write_is_not(front):
    store = open_store(front.location, timeout=120)
    store.put("data", [DATA])
    as_after_many_reads(store)
    reads = [
        lambda: (
            store.get_ranges([Range("data", n, 9) for n in range(4)]) == [DATA[n : n + 9] for n in range(4)]
        ),
        lambda: read_stream(store, "data", len(DATA)) == DATA,
    ]
    for read in reads:
        gate = front.block(forwarded=True, method="GET", path="data")
        with failed_attempts() as failed:
            assert read() and gate.reached.is_set()
        assert not failed, "it waited for the stall to time out"
        gate.release()
    assert store.get_ranges([Range("data", 77, 9)] * 6) == [DATA[77:86]] * 6
    front.log.clear()
    front.delay(0.2)
    store.put("more", [b"once"])
    assert len(front.log) - len(front.requests("GET")) == 1


def test_a_late_repeat_is_asked_again_too(proxy):
    store = open_store(proxy.location, timeout=120)
    store.put("data", [DATA])
    as_after_many_reads(store)
    rule = proxy.stall(method="GET", times=2)
    with failed_attempts() as failed:
        assert store.get_ranges([Range("data", 5, 9)]) == [DATA[5:14]]
    assert rule.hits == 2 and not failed


@pytest.mark.parametrize("read", ["ranges", "stream"])
def test_a_body_that_falls_silent_is_asked_again_soon(proxy, monkeypatch, read):
    monkeypatch.setattr("objds.store.transfers.lateness._SILENT_SECONDS", 0.2)
    for limit in ("objds.store.retry._LONGEST_STALL", "tests.support.proxy._PATIENCE"):
        monkeypatch.setattr(limit, 3600)  # Nothing else ends the stall within this test.
    store = open_store(proxy.location, timeout=8 * 3600)
    store.put("data", [DATA])
    as_after_many_reads(store)
    rule = proxy.stall(after=100_000, method="GET")
    if read == "stream":
        assert read_stream(store, "data", len(DATA)) == DATA
    else:
        assert store.get_ranges([Range("data", 1, 200_000)] * 2) == [DATA[1:200_001]] * 2
    assert rule.hits == 1


def test_a_late_read_over_tls_is_asked_again(tls_server, tls):
    """A new TLS connection is readable before any reply, with the server's session tickets."""
    open_store(tls).put("data", [DATA])
    with _relay_that_stalls_once(tls_server.endpoint) as (endpoint, stalled):
        store = open_store(tls, endpoint=endpoint, timeout=120)
        as_after_many_reads(store)
        with failed_attempts() as failed:
            assert store.get_ranges([Range("data", 5, 9)]) == [DATA[5:14]]
        assert stalled.is_set() and not failed


@contextmanager
def _relay_that_stalls_once(upstream):
    """On its first connection, it drops what the client sends after the handshake."""

    def pump(source, sink, stalls):
        with closing(source), suppress(OSError):
            while data := source.recv(2**16):
                if stalls and data[0] != 0x16:  # The handshake ends with one plain and one encrypted record.
                    sink.sendall(data[: 11 + int.from_bytes(data[9:11])])
                    stalled.set()
                    return time.sleep(15)
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            for number in range(99):
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((client, server, number == 0), (server, client, False)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    port, stalled = int(upstream.rpartition(":")[2]), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", stalled


def test_repeats_stay_under_a_tenth_of_the_requests():
    lateness, repeats = Lateness(), 0
    for _ in range(5000):
        if is_repeated := lateness.seconds < float("inf"):  # Every reply is late.
            lateness.note_repeat()
            repeats += 1
        lateness.note_reply(0.06, is_repeated)
    assert 300 < repeats <= 400


def test_only_a_server_that_stalls_is_asked_again_early():
    lateness = Lateness()
    for _ in range(100):
        lateness.note_reply(0.06, False)
    assert lateness.seconds == 0.5
    lateness.note_reply(0.06, True)
    assert lateness.seconds == 0.06
    for _ in range(5000):
        lateness.note_reply(0.06, False)
    assert lateness.seconds == 0.5


def test_a_reply_that_comes_twice_does_not_answer_the_next_request(faulty, proxy):
    def deliver(client, head, body):
        client.sendall(head + body)
        assert answered.wait(30)
        client.sendall(head + body)
        doubled.set()
        return True

    answered, doubled = threading.Event(), threading.Event()
    proxy.hook(lambda request: setattr(request, "deliver", deliver))
    assert faulty.create("key", b"first")
    answered.set()
    assert doubled.wait(30)
    assert not faulty.create("key", b"second")


@pytest.mark.parametrize("into", [False, True])
def test_a_large_download_comes_in_ranges_side_by_side(front, small_ranges, into):
    store, together = open_store(front.location), threading.Barrier(8, timeout=30)
    store.put("data", [DATA])
    front.hook(lambda _: together.wait(), method="GET", times=8)
    memory = memoryview(bytearray(len(DATA))) if into else None
    assert b"".join(map(bytes, store.stream("data", len(DATA), memory))) == DATA
    assert len(front.requests("GET")) == 8 and (not into or memory == DATA)
    for wrong in (len(DATA) - 1, len(DATA) + 1):
        with pytest.raises(IntegrityError, match="should have"):
            read_stream(store, "data", wrong)


def test_ranges_outlast_cuts_and_refuse_two_objects(faulty, proxy, s3, small_ranges):
    faulty.put("data", [DATA])
    proxy.cut(times=5)
    proxy.ignore_range(times=2)
    assert read_stream(faulty, "data", len(DATA)) == DATA
    stream = faulty.stream("data", len(DATA))
    start = bytes(next(stream))

    def finish():
        assert start + b"".join(map(bytes, stream)) == DATA

    child = multiprocessing.get_context("fork").Process(target=finish)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    finish()

    def replace_and_cut(client, head, body):
        s3.put("data", [DATA[::-1]])
        client.sendall(head + body[:99])

    proxy.hook(lambda request: setattr(request, "deliver", replace_and_cut))
    with pytest.raises(IntegrityError, match="replaced"):
        read_stream(faulty, "data", len(DATA))


def test_a_web_servers_file_comes_in_ranges(tmp_path, small_ranges):
    (tmp_path / "data").write_bytes(DATA)
    with web_server(tmp_path) as server:
        assert read_stream(HttpStore(server.url), "data", len(DATA)) == DATA
        assert len(server.requests) == 8


def test_the_parts_of_an_upload_go_side_by_side(faulty, proxy):
    together = threading.Barrier(3, timeout=30)
    proxy.hook(lambda _: together.wait(), path="partNumber", times=3)
    faulty.put("large", [DATA] * 40, part_size=1)
    assert not together.broken and faulty.get("large", 2**24) == DATA * 40


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_connections_spread_over_the_addresses_that_answer(request, monkeypatch, kind):
    """Two proxies and a closed port stand for three addresses of one host."""
    location = request.getfixturevalue(f"{kind}_location")
    open_store(location).put("data", [DATA])
    with behind_proxy(location) as first, behind_proxy(location) as second, behind_proxy(location) as closed:
        closed.away()
        ports = [int(one.endpoint.rpartition(":")[2]) for one in (first, closed, second)]
        look_up, together = socket.getaddrinfo, threading.Barrier(6, timeout=30)

        def addresses(host, port, *rest, **options):
            some = ports if port == ports[0] else [port]
            return [look_up(host, one, *rest, **options)[0] for one in some]

        monkeypatch.setattr(socket, "getaddrinfo", addresses)
        monkeypatch.setattr(network, "_failed_at", {})
        for proxy in (first, second):
            proxy.hook(lambda _: together.wait(), times=None)
        assert open_store(first.location).get_ranges([Range("data", 0, 9)] * 6) == [DATA[:9]] * 6
        assert min(first.connections, second.connections) >= 2
