"""Replies as other servers frame them, delivered a few bytes at a time."""

import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from objds.store.outages import BadReply, NotHttp
from objds.store.s3.connection import Connection, Origin, TooLarge

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@contextmanager
def replying(reply, step):
    def serve():
        with suppress(OSError), listener.accept()[0] as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.recv(99)
            for start in range(0, len(reply), step):
                client.sendall(reply[start : start + step])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        connection = Connection(Origin(f"127.0.0.1:{listener.getsockname()[1]}", False, None))
        connection.connect(30, None)
        connection.send(b"GET / HTTP/1.1\r\n\r\n", ())
        yield connection
        connection.close()


@pytest.mark.parametrize("step", [1, 7, 999])
@pytest.mark.parametrize(
    ("reply", "reusable"),
    [
        (OK + b"X-Content-Length: 1\r\ncontent-LENGTH:5\r\n\r\nhe\r\no", True),
        (CHUNKED + b"2;x=y\r\nhe\r\n3\r\n\r\no\r\n0\r\n\r\n", True),
        (CHUNKED + b"5\r\nhe\r\no\r\n0\r\nTrailer: x\r\n\r\n", False),
        (OK + b"Connection: Close\r\nContent-Length: 5\r\n\r\nhe\r\no", False),
        (b"HTTP/1.0 200 OK\r\n\r\nhe\r\no", False),
    ],
)
def test_framings(reply, reusable, step):
    with replying(reply, step) as connection:
        connection.read_head("GET")
        assert (connection.status, connection.read(5), connection.ready) == (200, b"he\r\no", reusable)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (b"SSH-2.0-server\r\n", NotHttp),
        (OK + b"X: y\r\n" * 30_000, BadReply),
        (OK + b"Content-Length: -1\r\n\r\n", BadReply),
        (OK + b"Content-Length: 1\r\n\r\nand more", BadReply),
        (OK + b"Content-Length: 5\r\n\r\nhe", ConnectionError),
        (OK + b"Content-Length: 99999999999999\r\n\r\n", TooLarge),
        (CHUNKED + b"5\r\nhe", BadReply),
        (CHUNKED + b"zz\r\n", BadReply),
        (CHUNKED + b"6\r\nlonger\r\n0\r\n\r\n", TooLarge),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_malformed_replies_end_the_connection(reply, kind):
    with replying(reply, 2**16) as connection:
        with pytest.raises(kind):
            connection.read_head("GET")
            connection.read(5)
        assert not connection.ready
