"""A loopback relay that holds each HTTP request back, as the way to a real bucket does.

It runs as a process of its own and moves bodies inside the kernel, so it takes little from those measured.
"""

import fcntl
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from benchmarks import ROOT

_REQUEST_STARTS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
_TLS_DATA = b"\x17\x03\x03"
_COUNT = b"COUNT"
_PIPE_BYTES = 2**20
_PIECE_BYTES = 2**16
_CREDIT_SECONDS = 0.002  # Makes up for sleeps that end late.


class Link(NamedTuple):
    """Rates are bytes a second, in each direction; 0 is no limit."""

    delay: float
    rate: float = 0
    connection_rate: float = 0
    slow_share: float = 0
    """This share of the requests, drawn at random, waits `slow_delay` instead."""
    slow_delay: float = 0


@contextmanager
def delayed(endpoint: str, link: Link) -> Iterator[str]:
    """A way to the loopback `endpoint` over `link`."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        arguments = [listener.fileno(), endpoint.rpartition(":")[2], json.dumps(link)]
        command = [sys.executable, "-m", "benchmarks.proxy", *map(str, arguments)]
        with subprocess.Popen(
            command, cwd=ROOT, pass_fds=[listener.fileno()], stdin=subprocess.PIPE
        ) as relay:
            try:
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                relay.kill()


class Carried(NamedTuple):
    requests: int
    reply_bytes: int


def carried_so_far(endpoint: str) -> Carried:
    with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])), timeout=60) as relay:
        relay.sendall(_COUNT)
        return Carried(*map(int, relay.recv(64).split()))


def _starts_request(start: bytes) -> bool:
    """Under TLS, a request's head is the only record of a few hundred bytes."""
    if start.startswith(_TLS_DATA):
        return 200 < int.from_bytes(start[3:5]) < 2000
    return start.startswith(_REQUEST_STARTS)


class _Pace:
    """Its users take turns, a small piece each."""

    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()
        self.carried = 0

    def arrival(self, size: int) -> float:
        if not self._rate:
            return 0.0
        with self._lock:
            self.carried += size
            self._free_at = max(self._free_at, time.monotonic() - _CREDIT_SECONDS) + size / self._rate
            return self._free_at


class _Relay:
    def __init__(self, port: int, link: Link) -> None:
        self._port, self._link = port, link
        self._up, self._down = _Pace(link.rate), _Pace(link.rate)
        self._random = random.Random(0)
        self._delays: list[float] = []

    def accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pump, args=(server, client, self._down), daemon=True)
            replies.start()
            self._pump(client, server, self._up)
            replies.join()

    def _pump(self, source: socket.socket, sink: socket.socket, shared: _Pace) -> None:
        link, own = self._link, _Pace(self._link.connection_rate)
        piece = _PIECE_BYTES if link.rate or link.connection_rate else _PIPE_BYTES
        outlet, inlet = os.pipe()
        with suppress(PermissionError):  # Past the user's allowance, the pipe stays small.
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, piece)
        with suppress(OSError):
            while True:
                # Clients wait for a reply before they ask again, so a request starts a read of its own.
                start = source.recv(8, socket.MSG_PEEK) if shared is self._up else b""
                if start == _COUNT:
                    source.sendall(b"%d %d" % (len(self._delays), self._down.carried))
                    source.recv(8)
                    break
                if _starts_request(start):
                    delay = link.slow_delay if self._random.random() < link.slow_share else link.delay
                    self._delays.append(delay)
                    time.sleep(delay)
                waiting = os.splice(source.fileno(), inlet, piece)
                if not waiting:
                    break
                if (early := max(own.arrival(waiting), shared.arrival(waiting)) - time.monotonic()) > 0:
                    time.sleep(early)
                while waiting:
                    waiting -= os.splice(outlet, sink.fileno(), waiting)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        os.close(outlet)
        os.close(inlet)


if __name__ == "__main__":
    relay = _Relay(int(sys.argv[2]), Link(*json.loads(sys.argv[3])))
    threading.Thread(target=relay.accept, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True).start()
    sys.stdin.read()  # Ends with the harness, however that ends.
