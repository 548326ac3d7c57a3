"""A loopback relay that holds each HTTP request back, as the way to a real bucket does.

It runs as a process of its own and moves bodies inside the kernel, so it takes little from those measured.
"""

import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from benchmarks import ROOT

_REQUEST_STARTS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
_PIPE_BYTES = 2**20
_PIECE_BYTES = 2**16


@contextmanager
def delayed(endpoint: str, delay: float, rate: float = 0) -> Iterator[str]:
    """A way to the loopback `endpoint`, `delay` seconds late, with replies at `rate` bytes a second."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        arguments = [listener.fileno(), endpoint.rpartition(":")[2], delay, rate]
        command = [sys.executable, "-m", "benchmarks.proxy", *map(str, arguments)]
        with subprocess.Popen(
            command, cwd=ROOT, pass_fds=[listener.fileno()], stdin=subprocess.PIPE
        ) as relay:
            try:
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                relay.kill()


class _Link:
    """Connections take turns on it, a small piece each."""

    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def carry(self, size: int) -> None:
        with self._lock:
            self._free_at = arrives = max(self._free_at, time.monotonic()) + size / self._rate
        time.sleep(max(0, arrives - time.monotonic()))


def _accept(listener: socket.socket, port: int, delay: float, link: _Link | None) -> None:
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], port, delay, link), daemon=True).start()


def _relay(client: socket.socket, port: int, delay: float, link: _Link | None) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_pump, args=(server, client, 0, link), daemon=True)
        replies.start()
        _pump(client, server, delay)
        replies.join()


def _pump(source: socket.socket, sink: socket.socket, delay: float, link: _Link | None = None) -> None:
    outlet, inlet = os.pipe()
    with suppress(PermissionError):  # Past the user's allowance, the pipe stays small.
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with suppress(OSError):
        while True:
            # Clients wait for a reply before they ask again, so a request starts a read of its own.
            if delay and source.recv(8, socket.MSG_PEEK).startswith(_REQUEST_STARTS):
                time.sleep(delay)
            waiting = os.splice(source.fileno(), inlet, _PIECE_BYTES if link else _PIPE_BYTES)
            if not waiting:
                break
            if link:
                link.carry(waiting)
            while waiting:
                waiting -= os.splice(outlet, sink.fileno(), waiting)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


if __name__ == "__main__":
    serving = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3])
    link = _Link(float(sys.argv[4])) if float(sys.argv[4]) else None
    threading.Thread(target=_accept, args=(*serving, link), daemon=True).start()
    sys.stdin.read()  # Ends with the harness, however that ends.
