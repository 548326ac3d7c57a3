"""A connected socket, used with as few hand-overs of the GIL as can be.

Python's sockets give it up twice a call, and beside a thread that runs Python it takes 5 ms to get it back.
"""

import ctypes
import errno
import os
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable

import numpy as np

_SEND = 2**18
_SLICE = struct.pack("ll", 0, 100_000)  # A blocking call returns after 0.1 s, so that deadlines are kept.
_MOST_HELD = 2**16


class Wire:
    """Every call raises `TimeoutError` after `timeout` seconds in which nothing moved."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self.timeout = connected.gettimeout() or 0.0
        self.fileno, self.close = connected.fileno, connected.close

    def send(self, data: bytes | memoryview) -> None:
        self._wait_at_most(self.timeout)
        sent = 0
        while sent < len(data):
            # Released at once: a view kept by a traceback would stop its owner closing a memory map.
            with memoryview(data) as whole, whole[sent : sent + _SEND] as piece:
                sent += self._socket.send(piece)

    def receive(self) -> bytes:
        """What has come, or comes next. Empty at the end."""
        self._wait_at_most(self.timeout)
        return self._socket.recv(_MOST_HELD)

    def receive_now(self) -> bytes | None:
        """None if nothing has come, or only a message of TLS itself."""
        self._wait_at_most(0)
        try:
            return self._socket.recv(_MOST_HELD)
        except (BlockingIOError, ssl.SSLWantReadError):
            return None

    def receive_into(self, view: memoryview) -> int:
        """For bytes that are all due: it may wait until `view` is full. 0 at the end."""
        self._wait_at_most(self.timeout)
        return self._socket.recv_into(view)

    def _wait_at_most(self, seconds: float) -> None:
        if self._socket.gettimeout() != seconds:
            self._socket.settimeout(seconds)


Call = Callable[[int, object, int, int], int]


def _from_libc(library: Callable[..., ctypes.CDLL], name: str) -> Call:
    function = library(None, use_errno=True)[name]
    function.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    function.restype = ctypes.c_ssize_t
    return function


if sys.platform == "linux":
    # Functions of a PyDLL keep the GIL, and those of a CDLL give it up.
    _send_now, _recv_now = _from_libc(ctypes.PyDLL, "send"), _from_libc(ctypes.PyDLL, "recv")
    _send, _recv = _from_libc(ctypes.CDLL, "send"), _from_libc(ctypes.CDLL, "recv")
    _NOW, _ALL, _NO_SIGNAL = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL), int(socket.MSG_NOSIGNAL)

    class _LinuxWire(Wire):
        """Short calls that needn't wait keep the GIL, and the others give it up once for all their bytes."""

        def __init__(self, connected: socket.socket) -> None:
            super().__init__(connected)
            connected.setblocking(True)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connected.setsockopt(socket.SOL_SOCKET, option, _SLICE)
            self._received = ctypes.create_string_buffer(_MOST_HELD)
            self._received_view = memoryview(self._received)

        def send(self, data: bytes | memoryview) -> None:
            sent = 0
            if isinstance(data, bytes):
                sent = self._try(_send_now, data, min(len(data), _MOST_HELD), _NOW | _NO_SIGNAL) or 0
            while sent < len(data):
                # The array keeps the memory from being unmapped meanwhile, and no traceback keeps the array.
                pinned = np.frombuffer(data, np.uint8)
                try:
                    sent += self._wait_for(_send, pinned.ctypes.data + sent, len(data) - sent, _NO_SIGNAL)
                finally:
                    del pinned

        def receive(self) -> bytes:
            if (data := self.receive_now()) is not None:
                return data
            return self._received_view[: self._wait_for(_recv, self._received, _MOST_HELD, 0)].tobytes()

        def receive_now(self) -> bytes | None:
            count = self._try(_recv_now, self._received, _MOST_HELD, _NOW)
            return None if count is None else self._received_view[:count].tobytes()

        def receive_into(self, view: memoryview) -> int:
            pinned = ctypes.c_char.from_buffer(view)
            try:
                address, size = ctypes.addressof(pinned), len(view)
                count = self._try(_recv_now, address, size, _NOW) if size <= _MOST_HELD else None
                return self._wait_for(_recv, address, size, _ALL) if count is None else count
            finally:
                del pinned

        def _wait_for(self, call: Call, buffer: object, size: int, flags: int) -> int:
            deadline = time.monotonic() + self.timeout
            while (count := self._try(call, buffer, size, flags)) is None:
                if time.monotonic() >= deadline:
                    raise TimeoutError("timed out")
            return count

        def _try(self, call: Call, buffer: object, size: int, flags: int) -> int | None:
            if (count := call(self.fileno(), buffer, size, flags)) >= 0:
                return count
            if (code := ctypes.get_errno()) in (errno.EAGAIN, errno.EINTR):
                return None
            raise OSError(code, os.strerror(code))


def wire_for(connected: socket.socket) -> Wire:
    if sys.platform == "linux" and not isinstance(connected, ssl.SSLSocket):
        return _LinuxWire(connected)
    return Wire(connected)
