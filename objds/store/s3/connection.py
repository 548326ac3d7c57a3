"""One keep-alive HTTP/1.1 connection.

`http.client` spends more time parsing a reply's headers than all the rest of a small ranged read takes, so
this reads only the headers that are asked for.
"""

import ssl
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from objds.store.network import Proxy, open_socket
from objds.store.outages import BadReply, NotHttp
from objds.store.s3.wire import Wire, wire_for
from objds.store.tls import TlsContext

_HEAD_LIMIT = 2**16
_RECEIVE = 2**16


class Origin(NamedTuple):
    host: str
    secure: bool
    ca_file: str | None
    proxy: Proxy | None = None


class TooLarge(BadReply):
    def __init__(self, size: int) -> None:
        super().__init__(f"the reply has {size} bytes or more")
        self.size = size


class Connection:
    """Carries one request at a time, and describes the latest reply."""

    _wire: Wire
    status: int
    length: int | None
    """The body's size, if the reply states it."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.connected = False
        self.ready = False
        """Whether the last reply was read to its very end, so that another request may follow."""
        self._buffer = b""

    def connect(self, timeout: float, tls: TlsContext | None) -> None:
        proxy = self.origin.proxy
        url = urlsplit(f"//{self.origin.host}")
        peer = urlsplit(f"//{proxy.host}") if proxy else url
        link = open_socket(peer.hostname or "", peer.port or (443 if tls else 80), timeout)
        self._wire, self.connected = Wire(link), True
        if tls:
            if proxy:
                self._open_tunnel(proxy, self.origin.host if url.port else f"{self.origin.host}:443")
            link = tls.wrap_socket(link, url.hostname)
        self._wire, self.ready = wire_for(link), True

    def _open_tunnel(self, proxy: Proxy, target: str) -> None:
        self.send(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{proxy.authorization}\r\n".encode(), ())
        try:
            self.read_head("CONNECT")
        except BadReply as fault:
            raise ConnectionError(f"the proxy opened no tunnel: {fault}") from None
        if self.status >= 300:
            raise proxy.tunnel_error(self.status)

    def close(self) -> None:
        """Sends nothing itself, so a forked child can close its copy without harming the parent's."""
        self.ready = False
        if self.connected:
            self.connected = False
            self._wire.close()

    __del__ = close

    def set_timeout(self, seconds: float) -> None:
        self._wire.timeout = seconds

    def send(self, head: bytes, body: Sequence[memoryview]) -> None:
        self.ready = False
        self._keep_alive = True
        self._wire.send(head)
        try:
            for view in body:
                self._wire.send(view)
        except (ConnectionError, ssl.SSLError):
            # A server that refuses an upload answers early and hangs up. Its answer says why.
            self._keep_alive = False

    def fileno(self) -> int:
        return self._wire.fileno()

    def has_reply(self) -> bool:
        """Whether a reply, or the connection's end, has come. Doesn't wait."""
        try:
            if (data := self._wire.receive_now()) is None:
                return False
        except OSError:
            return True  # Reading the head meets it again.
        self._buffer += data
        return True

    def read_head(self, method: str) -> None:
        data = self._buffer or self._receive()
        while (end := data.find(b"\r\n\r\n")) < 0 and b"HTTP/".startswith(data[:5]):
            if len(data) > _HEAD_LIMIT:
                raise BadReply("the reply's headers have no end")
            data += self._receive()
        if not data.startswith(b"HTTP/1.") or not data[9:12].isdigit():
            raise NotHttp("the reply is not HTTP")
        self.status = status = int(data[9:12])
        self._head = data[: end + 2]
        self._lowered = lowered = self._head.lower()
        self._buffer = data[end + 4 :]
        if b"\nconnection: close" in lowered or data[7:8] == b"0":
            self._keep_alive = False
        if status < 200:
            raise BadReply(f"the reply has status {status}")
        self._chunked = b"\ntransfer-encoding:" in lowered
        self.length = None if self._chunked else _number(self.header(b"content-length"), 10)
        self._left = 0 if self._chunked else self.length  # of the body, or of its current chunk
        if method == "HEAD" or status in (204, 304):
            self._left, self._chunked = 0, False

    def header(self, name: bytes) -> bytes | None:
        """The value of the header with this lower-case name."""
        start = self._lowered.find(b"\n%b:" % name)
        if start < 0:
            return None
        start += len(name) + 2
        return self._head[start : self._head.index(b"\r", start)].strip()

    def read(self, limit: int) -> bytes:
        """The whole body."""
        left = self._left
        if left is None or self._chunked:
            return self._read_unsized(limit)
        if left > limit:
            raise TooLarge(left)
        data, self._buffer = self._buffer, b""
        if len(data) > left:
            raise BadReply("the reply is longer than it says")
        if len(data) < left:
            # Uninitialised, so that a reply that only claims to be large takes no memory.
            body, filled = np.empty(left, np.uint8).data, len(data)
            body[:filled] = data
            while filled < left:
                if not (count := self._wire.receive_into(body[filled:])):
                    raise ConnectionResetError("the server closed the connection")
                filled += count
            data = body.tobytes()
        self._left = 0
        self.ready = self._keep_alive
        return data

    def read_into(self, view: memoryview) -> int:
        """Some more of the body; 0 at its end."""
        if self._chunked and not self._left:
            self._start_chunk()
        left = self._left
        if left == 0:
            self.ready = self._keep_alive and not self._buffer
            return 0
        count = len(view) if left is None else min(left, len(view))
        if self._buffer:
            count = min(count, len(self._buffer))
            view[:count], self._buffer = self._buffer[:count], self._buffer[count:]
        else:
            count = self._wire.receive_into(view[:count])
        if left is not None:
            if not count:
                raise BadReply("the reply was cut short")
            self._left = left - count
        return count

    def _read_unsized(self, limit: int) -> bytes:
        body = bytearray()
        view = memoryview(bytearray(_RECEIVE))
        while count := self.read_into(view):
            body += view[:count]
            if len(body) > limit:
                raise TooLarge(len(body))
        return bytes(body)

    def _start_chunk(self) -> None:
        line = self._read_line() or self._read_line()  # an empty line ends the chunk before
        self._left = _number(line.partition(b";")[0].strip(), 16)
        if not self._left:
            self._chunked = False
            if self._read_line():  # trailers, which nothing here needs
                self._keep_alive = False

    def _read_line(self) -> bytes:
        while b"\r\n" not in self._buffer:
            if len(self._buffer) > _HEAD_LIMIT:
                raise BadReply("the reply's chunks are malformed")
            self._buffer += self._receive()
        line, _, self._buffer = self._buffer.partition(b"\r\n")
        return line

    def _receive(self) -> bytes:
        data = self._wire.receive()
        if not data:
            raise ConnectionResetError("the server closed the connection")
        return data


def _number(text: bytes | None, base: int) -> int | None:
    if text is None:
        return None
    try:
        if text.isalnum():
            return int(text, base)
    except ValueError:
        pass
    raise BadReply("the reply states no valid size")
