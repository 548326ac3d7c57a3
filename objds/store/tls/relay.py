"""The program that does TLS for the process that started it, and for that one's forks.

Each message on its standard input brings two sockets: one that is connected to a server, and one for the plain
text. It answers on the second with `SECURED` or a pickled error, and then carries bytes between the two. It ends
when no process holds its input open. It imports only the standard library, so that it starts in milliseconds.
"""

import functools
import os
import pickle
import select
import socket
import ssl
import sys
from contextlib import suppress
from typing import NamedTuple

READY = SECURED = b"\0"
_CHUNK = 2**18
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Trust(NamedTuple):
    ca_file: str
    with_system: bool
    """Whether the system's authorities count too."""


def verifying_context(trust: Trust) -> ssl.SSLContext:
    return _load(trust, os.stat(trust.ca_file).st_mtime_ns)


@functools.lru_cache(16)
def _load(trust: Trust, modified: int) -> ssl.SSLContext:
    if trust.with_system:
        context = ssl.create_default_context()
        context.load_verify_locations(trust.ca_file)
    else:
        context = ssl.create_default_context(cafile=trust.ca_file)
        # From 3.13, Python asks for extensions that `openssl req -x509` leaves out of a home-made authority.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class _Flow:
    """One direction of a tunnel."""

    _buffer = memoryview(bytearray(_CHUNK))

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source, self._sink = source, sink
        self._unsent = memoryview(b"")
        self._source_ended = False

    def advance(self) -> bool:
        """Carries bytes until a socket would block. False once the source has no more."""
        drained = False
        while True:
            try:
                while self._unsent:
                    self._unsent = self._unsent[self._sink.send(self._unsent) :]
            except _WOULD_BLOCK:
                if self._unsent.obj is self._buffer.obj:  # All flows share it.
                    self._unsent = memoryview(bytes(self._unsent))
                return True
            if drained or self._source_ended:
                return not self._source_ended
            self._unsent = self._receive()
            drained = len(self._unsent) < _CHUNK

    def _receive(self) -> memoryview:
        filled = 0
        try:
            while filled < _CHUNK:
                if not (count := self._source.recv_into(self._buffer[filled:])):
                    raise ConnectionResetError
                filled += count
        except _WOULD_BLOCK:
            pass
        except OSError:
            self._source_ended = True
        return self._buffer[:filled]


class _Tunnel:
    def __init__(self, server: ssl.SSLSocket, client: socket.socket) -> None:
        self.server, self.client = server, client
        self._requests: _Flow | None = _Flow(client, server)
        self._replies = _Flow(server, client)
        self._secured = False

    def advance(self) -> bool:
        """False when it is over."""
        if not self._secured:
            try:
                self.server.do_handshake()
            except _WOULD_BLOCK:
                return True
            except OSError as error:
                _refuse(self.client, error)
                return False
            self._secured = True
            self.client.send(SECURED)
        try:
            if self._requests and not self._requests.advance():
                return False
        except OSError:
            # A server that refuses an upload answers early and hangs up. Its answer must still get through.
            self._requests = None
            self.client.shutdown(socket.SHUT_RD)
        return self._replies.advance()


def _refuse(client: socket.socket, error: Exception) -> None:
    with suppress(OSError):
        client.send(pickle.dumps(error))


def _open_tunnel(message: bytes, descriptors: list[int]) -> _Tunnel | None:
    ends = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    if len(ends) < 2:  # Past the limit of open files. The client sees its connection drop.
        return None
    for end in ends:
        end.setblocking(False)
    (server, client), (host, *trust) = ends, pickle.loads(message)
    try:
        context = verifying_context(Trust(*trust))
        secure = context.wrap_socket(server, server_hostname=host, do_handshake_on_connect=False)
    except (OSError, ValueError) as error:
        _refuse(client, error)
        return None
    return _Tunnel(secure, client)


def _serve(control: socket.socket) -> None:
    if sys.platform != "linux":
        return
    poller, tunnels = select.epoll(), dict[int, _Tunnel]()
    poller.register(control, select.EPOLLIN)
    control.send(READY)
    while True:
        # New tunnels come last, since they may reuse the descriptors of those that end in this round.
        events = dict(poller.poll())
        for descriptor, event in events.items():
            if tunnel := tunnels.get(descriptor):
                with suppress(OSError):
                    abandoned = descriptor == tunnel.client.fileno() and event & select.EPOLLHUP
                    if not abandoned and tunnel.advance():
                        continue
                for end in (tunnel.server, tunnel.client):
                    del tunnels[end.fileno()]
                    poller.unregister(end)
                    with end, suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)  # A fork of the client may hold a copy.
        if control.fileno() in events:
            message, descriptors, _, _ = socket.recv_fds(control, 2**14, 2)
            if not message:
                return
            if tunnel := _open_tunnel(message, descriptors):
                for end in (tunnel.server, tunnel.client):
                    tunnels[end.fileno()] = tunnel
                    poller.register(end, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)


def _leave_the_parents_things() -> None:
    if sys.platform == "linux":
        import resource

        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for name in os.listdir("/proc/self/fd"):
            if int(name) > 2:
                with suppress(OSError):
                    os.close(int(name))
        os.chdir("/")


if __name__ == "__main__":
    _leave_the_parents_things()
    _serve(socket.socket(fileno=0))
