"""Hands TLS connections to the relay process.

`ssl` gives up the GIL for each record of 16 KiB, and beside a thread that runs Python it takes 5 ms to get it back.
The relay has a GIL of its own, and its plain text can be read by the megabyte.
"""

import os
import pickle
import select
import socket
import ssl
import sys
import threading
from contextlib import suppress
from typing import Any, Self

import certifi

from objds.errors import ConfigError
from objds.process import PerProcess, no_fork
from objds.store.tls import relay
from objds.store.tls.relay import Trust, verifying_context

_START_SECONDS = 10.0
_BUFFER_BYTES = 2**20


class TlsContext(ssl.SSLContext):
    """Trusts `ca_file` alone, or else the system's and certifi's authorities. urllib3 takes it too."""

    def __new__(cls, ca_file: str | None) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, ca_file: str | None) -> None:
        self._trust = Trust(ca_file or certifi.where(), with_system=ca_file is None)
        try:
            if ca_file:
                verifying_context(self._trust)
        except OSError as error:
            raise ConfigError(
                f"Can't load certificates from {ca_file} ({error.strerror}). ca_file=, or the variable or "
                "profile that stands in for it, must name a PEM file."
            ) from None

    def wrap_socket(self, sock: socket.socket, server_hostname: str | None) -> Any:  # type: ignore[override]
        """A socket for the plain text, in place of `sock`, once the server has shown its certificate."""
        if not (control := _relay.control()):
            return verifying_context(self._trust).wrap_socket(sock, server_hostname=server_hostname)
        ours, theirs = socket.socketpair()
        try:
            with sock, theirs:
                ours.settimeout(sock.gettimeout())
                for end in (ours, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                message = pickle.dumps((server_hostname, *self._trust))
                socket.send_fds(control, [message], [sock.fileno(), theirs.fileno()])
            if not (answer := ours.recv(1)):
                raise ConnectionResetError("the process that does TLS dropped the connection")
            if answer != relay.SECURED:
                raise pickle.loads(answer + ours.recv(2**16))
        except BaseException:
            ours.close()
            raise
        return ours


class _Relay:
    """The relay process. Forks share their parent's, which lasts until all have ended. A killed one is replaced."""

    def __init__(self) -> None:
        self._control: socket.socket | None = None
        self._pid = 0
        # In a frozen or embedded program, `sys.executable` is no interpreter.
        is_python = os.path.basename(sys.executable or "").startswith("python")
        self._can_start = sys.platform == "linux" and is_python and not hasattr(sys, "frozen")
        self._starting: PerProcess[threading.Lock] = PerProcess()

    def control(self) -> socket.socket | None:
        """The relay's control socket, or None where no relay can run."""
        if not (self._control and _is_open(self._control)):
            with self._starting.get(threading.Lock):
                if self._can_start and not (self._control and _is_open(self._control)):
                    self._control = self._start()
                    self._can_start = self._control is not None
        return self._control

    def _start(self) -> socket.socket | None:
        if sys.platform != "linux":
            return None
        if self._pid:
            with suppress(ChildProcessError):  # It may have been our parent's.
                os.waitpid(self._pid, os.WNOHANG)
        with no_fork:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs, suppress(OSError):
                # In a process group of its own, Ctrl-C doesn't cut off the uploads that follow it.
                self._pid = os.posix_spawn(
                    sys.executable,
                    [sys.executable, "-I", "-S", relay.__file__],
                    os.environ,
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                        (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                        (os.POSIX_SPAWN_DUP2, 1, 2),
                    ],
                    setpgroup=0,
                )
        ours.settimeout(_START_SECONDS)
        with suppress(OSError):
            if ours.recv(1) == relay.READY:
                return ours
        ours.close()
        return None


def _is_open(control: socket.socket) -> bool:
    poller = select.poll()
    poller.register(control, select.POLLHUP)
    return not poller.poll(0)


_relay = _Relay()
