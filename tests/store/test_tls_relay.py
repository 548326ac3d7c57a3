"""The process that does TLS: what it carries, whom it serves, and when it ends."""

import json
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from objds.errors import StoreError
from objds.store import Range
from objds.store.s3.connection import Connection, Origin
from objds.store.tls import TlsContext, context
from tests.support.children import Child, results
from tests.support.programs import ROOT
from tests.support.stores import open_store, read_stream
from tests.support.tls import make_certificates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The relay runs on Linux.")

DATA = random.Random(0).randbytes(5_000_000)

# No guard for `__main__`. It forks, and then only the child reads.
SCRIPT = """
import json, os, sys
from objds.store.tls import context
from tests.support.stores import open_store

store = open_store(json.loads(sys.argv[1]))
store.put("key", [b"value"])
print(context._relay._pid, flush=True)
if os.fork() == 0:
    sys.stdin.readline()
    print(store.get("key", 9).decode(), context._relay._pid, flush=True)
os.read(os.pipe()[0], 1)
"""


@pytest.fixture(autouse=True)
def relay(monkeypatch):
    """The test's own, with no connections from before."""
    monkeypatch.setattr("objds.store.s3.pool._pool.value", None)
    monkeypatch.setattr("objds.store.sdk.store._clients.value", None)
    monkeypatch.setattr(context, "_relay", own := context._Relay())
    yield own
    if own._control:
        own._control.close()
        os.waitpid(own._pid, 0)


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_bytes_cross_it_whole_in_both_directions_and_from_forks(tls, relay):
    store = open_store(tls)
    store.put("data", [DATA])
    ranges = [Range("data", 999 * n, 30_011 * n) for n in range(40)]

    def read():
        assert store.get_ranges(ranges) == [DATA[start : start + size] for _, start, size in ranges]
        assert read_stream(store, "data", len(DATA)) == DATA
        return relay._pid

    children = [Child(read) for _ in range(2)]
    assert results(children) == [read()] * 2 and is_running(relay._pid)


def test_it_serves_the_sdks_too(azure_tls, relay):
    store = open_store(azure_tls)
    store.put("data", [DATA])
    assert read_stream(store, "data", len(DATA)) == DATA and is_running(relay._pid)


@pytest.mark.slow
def test_it_outlives_a_killed_parent_for_its_fork_and_ends_with_the_last(tls):
    command = [sys.executable, "-c", SCRIPT, json.dumps(tls)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as script:
        try:
            pid = int(script.stdout.readline())
            eventually(
                lambda: len(Path(f"/proc/{script.pid}/task/{script.pid}/children").read_text().split()) > 1
            )
            script.kill()
            print(file=script.stdin, flush=True)
            assert script.stdout.readline().split() == ["value", str(pid)] and is_running(pid)
        finally:
            os.killpg(script.pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def test_a_download_outlasts_its_death(tls, relay):
    store = open_store(tls)
    store.put("data", [DATA])
    pieces, first = store.stream("data", len(DATA)), relay._pid
    found = bytes(next(pieces))
    os.kill(first, signal.SIGKILL)
    assert found + b"".join(map(bytes, pieces)) == DATA
    assert relay._pid != first and is_running(relay._pid)


def test_it_holds_none_of_the_programs_files_and_no_abandoned_connection(tls, relay):
    def descriptors():
        return len(os.listdir(f"/proc/{relay._pid}/fd"))

    outlet, inlet = os.pipe()
    os.set_inheritable(inlet, True)
    store = open_store(tls)
    store.put("data", [DATA])
    os.close(inlet)
    os.set_blocking(outlet, False)
    with open(outlet, "rb", 0) as pipe:
        assert pipe.read(1) == b""
    before = descriptors()
    for _ in range(5):
        next(store.stream("data", len(DATA)))
    eventually(lambda: descriptors() == before - 2)


@pytest.mark.parametrize("executable", ["/nowhere/python", "/bin/true", None])
def test_without_an_interpreter_tls_is_done_in_the_process(tls, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(context, "_relay", context._Relay())
    store = open_store(tls)
    store.put("data", [DATA])
    assert store.get_ranges([Range("data", 3, 999_999)] * 3) == [DATA[3:1_000_002]] * 3
    assert not context._relay._pid


def test_it_refuses_another_authority_and_another_name(tls, tmp_path, relay):
    port = tls["endpoint"].rpartition(":")[2]
    for wrong in (
        {"ca_file": make_certificates(tmp_path)},
        {"ca_file": None},
        {"endpoint": f"localhost:{port}"},
    ):
        with pytest.raises(StoreError, match="can't be trusted"):
            open_store(tls, **wrong).stat("key")
    assert is_running(relay._pid)


@contextmanager
def tls_connection(folder, serve):
    def accept():
        with suppress(OSError), server.wrap_socket(listener.accept()[0], server_side=True) as client:
            client.recv(99)
            serve(client)

    ca_file, server = make_certificates(folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "certs/public.crt", folder / "certs/private.key")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        connection = Connection(Origin(f"127.0.0.1:{listener.getsockname()[1]}", True, ca_file))
        connection.connect(30, TlsContext(ca_file))
        yield connection
        connection.close()


def test_an_early_refusal_of_an_upload_gets_through(tmp_path):
    def refuse(client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.sendall(b"HTTP/1.1 403 No\r\nContent-Length: 3\r\n\r\nwhy")

    with tls_connection(tmp_path, refuse) as connection:
        connection.send(b"PUT / HTTP/1.1\r\n\r\n", [memoryview(DATA)] * 8)
        connection.read_head("PUT")
        assert (connection.status, connection.read(9), connection.ready) == (403, b"why", False)


def test_a_body_that_stalls_times_out(tmp_path):
    def stall(client):
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n" + DATA[:200_000])
        client.recv(1)

    with tls_connection(tmp_path, stall) as connection:
        connection.send(b"GET / HTTP/1.1\r\n\r\n", ())
        connection.read_head("GET")
        connection.set_timeout(0.2)
        with pytest.raises(TimeoutError):
            connection.read(10**6)
