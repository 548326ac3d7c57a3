"""An HTTP proxy in front of MinIO that counts requests and injects faults.

    proxy.status(503, method="GET", path="/shards/", times=3)
    gate = proxy.block(method="PUT", path="/commits/"); ...; gate.wait(); ...; gate.release()
    assert len(proxy.requests("GET", "/shards/")) == 4

Every rule takes `method`, `path` (a regular expression, searched in the decoded path and query), `skip`
(matches to let pass first) and `times` (None for every match), and returns a `Rule` that counts its `hits`.
It runs on threads of the test process; forked children close their copies of its sockets and can use it.
"""

import http.client
import re
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from objds.process import after_fork, no_fork

_PATIENCE = 120
_CODES = {429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}

_sockets = weakref.WeakSet()


def _close_inherited():
    # A copy left open in a child would keep resets and refusals from reaching clients.
    for inherited in list(_sockets):
        with suppress(OSError):
            socket.close(inherited.detach())


after_fork(_close_inherited)


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    """Lower-case names."""
    body: bytes = field(repr=False)
    """Emptied once the request is over."""
    sent: int
    """Body bytes from the client."""
    received: int = 0
    """Body bytes to the client."""
    status: int | None = None
    reply: Callable | None = field(default=None, repr=False)
    """Set by a rule to answer in the server's stead."""
    deliver: Callable | None = field(default=None, repr=False)
    """Set by a rule to mishandle the reply. Takes a socket, head and body; true keeps the connection."""

    forwards: int = 1
    """How often the server gets it, as from a proxy that retries. The last reply counts."""

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    def matches(self, method, path):
        return method in (None, self.method) and re.search(path, unquote(self.target)) is not None

    def flip(self, at=None):
        """Change one bit of the reply's body, in the byte at `at` or `at(body)` (default: the middle)."""

        def deliver(client, head, body):
            changed = bytearray(body)
            if body:
                changed[len(body) // 2 if at is None else at(body) if callable(at) else at] ^= 1
            client.sendall(head + changed)
            return True

        self.deliver = deliver

    def answer(self, status, body=b"", headers=()):
        """Answer with anything, without forwarding."""
        headers = [*headers, ("Content-Length", len(body))]
        self.reply = lambda _: (status, headers, b"" if self.method == "HEAD" else body)

    def fail(self, status, code=None, headers=()):
        """Answer with an S3 error, without forwarding."""
        code = code or _CODES.get(status, "Injected")
        body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>"
        self.answer(status, body.encode(), [("Content-Type", "application/xml"), *headers])

    def double_reply(self):
        """Send the reply twice."""

        def deliver(client, head, body):
            client.sendall(2 * (head + body))
            return True

        self.deliver = deliver

    def reset(self):
        """Reset the connection, without forwarding."""
        self.reply = _refuse


@dataclass
class Rule:
    action: Callable
    method: str | None = None
    path: str = ""
    times: int | None = 1
    skip: int = 0
    hits: int = 0

    def claims(self, request):
        if self.hits == self.times or not request.matches(self.method, self.path):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits += 1
        return True


class Gate:
    """Holds requests until released."""

    def __init__(self):
        self.reached = threading.Event()
        self._open = threading.Event()

    def wait(self, timeout=60):
        assert self.reached.wait(timeout), "no request reached the gate"

    def release(self):
        self._open.set()

    def hold(self, seconds=None):
        self.reached.set()
        self._open.wait(seconds or _PATIENCE)


class Proxy:
    def __init__(self, location):
        self._upstream = location["endpoint"]
        self._lock = threading.Lock()
        self._rules = []
        self._gates = []
        self._clients = set()
        self._listener = self._bind(0)
        self._port = self._listener.getsockname()[1]
        self._acceptor = None
        self.endpoint = f"127.0.0.1:{self._port}"
        self.location = location | {"endpoint": self.endpoint}
        self.log = []
        self.connections = 0

    def __enter__(self):
        self.back()
        return self

    def __exit__(self, *_):
        self.away()
        self.heal()
        self._listener.close()

    def requests(self, method=None, path=""):
        return [request for request in list(self.log) if request.matches(method, path)]

    def received(self, method=None, path=""):
        """Body bytes that clients were sent."""
        return sum(request.received for request in self.requests(method, path))

    def sent(self, method=None, path=""):
        """Body bytes that clients sent."""
        return sum(request.sent for request in self.requests(method, path))

    def hook(self, action, **match):
        """Call `action(request)` before forwarding. It may block, or change the request."""
        rule = Rule(action, **match)
        with self._lock:
            self._rules.append(rule)
        return rule

    def block(self, forwarded=False, **match):
        """Hold a request, or with `forwarded` its reply, until the returned gate is released."""
        gate = self._gate()

        def deliver(client, head, body):
            gate.hold()
            client.sendall(head + body)
            return True

        if forwarded:
            self._deliver(deliver, match)
        else:
            self.hook(lambda request: gate.hold(), **match)
        return gate

    def delay(self, seconds, times=None, **match):
        gate = self._gate()
        return self.hook(lambda request: gate.hold(seconds), times=times, **match)

    def status(self, status, code=None, headers=(), **match):
        return self.hook(lambda request: request.fail(status, code, headers), **match)

    def answer(self, status, body=b"", headers=(), **match):
        return self.hook(lambda request: request.answer(status, body, headers), **match)

    def reset(self, **match):
        return self.hook(Request.reset, **match)

    def lose_reply(self, **match):
        """Forward the request, then reset the connection."""
        return self._deliver(lambda client, head, body: False, match)

    def cut(self, after=None, **match):
        """Close the connection after `after` bytes of the reply's body (default: half)."""

        def deliver(client, head, body):
            client.sendall(head + body[: len(body) // 2 if after is None else after])
            client.shutdown(socket.SHUT_WR)
            client.recv(1)

        return self._deliver(deliver, match)

    def flip(self, at=None, **match):
        return self.hook(lambda request: request.flip(at), **match)

    def stall(self, after=None, **match):
        """Forward the request, then go silent: at once, or after `after` bytes of the reply's body."""

        def deliver(client, head, body):
            if after is not None:
                client.sendall(head + body[:after])
            client.recv(1)

        return self._deliver(deliver, match)

    def ignore_range(self, **match):
        return self.hook(lambda request: request.headers.pop("range", None), **{"method": "GET"} | match)

    def drop_if_none_match(self, times=None, **match):
        """Act as a store that ignores create-if-absent."""
        return self.hook(lambda request: request.headers.pop("if-none-match", None), times=times, **match)

    def wait_until_idle(self):
        """Until all that clients sent before they hung up has reached the server."""
        deadline = time.monotonic() + _PATIENCE
        while self._clients or _is_readable(self._listener):
            assert time.monotonic() < deadline, "a client is still connected"
            time.sleep(0.002)

    def heal(self):
        """Drop every rule and release every held request."""
        with self._lock:
            self._rules.clear()
        for gate in self._gates:
            gate.release()

    def away(self):
        """Cut all connections and refuse new ones, until `back()`."""
        acceptor, self._acceptor = self._acceptor, None
        if acceptor is None:
            return
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        acceptor.join(10)
        self._listener.close()
        self._listener = self._bind(self._port)  # keeps the port ours
        for client in list(self._clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def back(self):
        if self._acceptor is None:
            self._listener.listen(512)
            self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)
            self._acceptor.start()

    def _gate(self):
        self._gates.append(gate := Gate())
        return gate

    def _deliver(self, deliver, match):
        return self.hook(lambda request: setattr(request, "deliver", deliver), **match)

    def _bind(self, port):
        with no_fork:
            _sockets.add(listener := socket.socket())
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.setblocking(False)
        return listener

    def _accept(self):
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        while self._acceptor:
            poll.poll(200)
            with suppress(OSError):
                with no_fork:
                    client, _ = self._listener.accept()
                    _sockets.add(client)
                self._clients.add(client)
                self.connections += 1
                threading.Thread(target=self._serve, args=(client,), name="proxy", daemon=True).start()

    def _serve(self, client):
        upstream = http.client.HTTPConnection(self._upstream, timeout=_PATIENCE)
        with suppress(OSError, http.client.HTTPException), client.makefile("rb") as reader:
            client.settimeout(_PATIENCE)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (request := _read_request(reader)) and self._handle(request, client, upstream):
                pass
        self._clients.discard(client)
        with suppress(OSError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        upstream.close()

    def _handle(self, request, client, upstream):
        with self._lock:
            self.log.append(request)
            rules = [rule for rule in self._rules if rule.claims(request)]
        for rule in rules:
            rule.action(request)
        for _ in range(request.forwards - 1):
            _forward(request, upstream)
        request.status, headers, body = (
            request.reply(request) if request.reply else _forward(request, upstream)
        )
        request.body, request.received = b"", len(body)
        lines = [f"HTTP/1.1 {request.status} -", *(f"{name}: {value}" for name, value in headers), "", ""]
        head = "\r\n".join(lines).encode("latin-1")
        if request.deliver:
            return request.deliver(client, head, body)
        client.sendall(head + body)
        return True


def _refuse(request):
    raise ConnectionResetError


def _read_request(reader):
    if reader.peek(1)[:1] == b"\x16":  # a TLS greeting, which has no line end to wait for
        return None
    words = reader.readline().decode("latin-1").split()
    if len(words) != 3:
        return None
    headers = {}
    while line := reader.readline().decode("latin-1").strip():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    size = int(headers.get("content-length", 0))
    body = reader.read(size)
    return Request(words[0], words[1], headers, body, size) if len(body) == size else None


def _forward(request, upstream):
    if upstream.sock and _is_readable(upstream.sock):  # closed by the server
        upstream.close()
    # The Host header goes unchanged, because it is signed.
    upstream.request(request.method, request.target, request.body or None, request.headers)
    response = upstream.getresponse()
    body = response.read()
    dropped = {"connection", "transfer-encoding"}
    headers = [(name, value) for name, value in response.getheaders() if name.lower() not in dropped]
    if response.getheader("Content-Length") is None:
        headers.append(("Content-Length", len(body)))
    return response.status, headers, body


def _is_readable(connection):
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
