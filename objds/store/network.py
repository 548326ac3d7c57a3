"""The way to a server: through which proxy, and trusting which certificates."""

import base64
import ipaddress
import itertools
import os
import socket
import sys
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, SupportsIndex
from urllib.parse import unquote, urlsplit

from objds.errors import AccessError, ConfigError
from objds.store.secrecy import is_being_sent

_MOST_SOCKETS = 256
_TRIAL_SECONDS = 2.0
_SHUNNED_SECONDS = 60.0

_turns = itertools.count()
_failed_at: dict[Any, float] = {}


@dataclass(frozen=True)
class Proxy:
    host: str
    """`host:port`."""
    url: str = field(repr=False)
    """The proxy's URL, with its user and password."""

    @property
    def authorization(self) -> str:
        """A whole header line, or nothing."""
        parts = urlsplit(self.url)
        if parts.username is None:
            return ""
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"

    def tunnel_error(self, status: int) -> OSError:
        """The error for a proxy's refusal of a CONNECT: a transient fault, or an objds error."""
        if status >= 500:
            return ConnectionError(f"the proxy answered HTTP {status}")
        return AccessError(
            f"The proxy {self.host} refused to connect to the server (HTTP {status}). Check HTTPS_PROXY with its "
            "user and password, or add the server to NO_PROXY."
        )


class Proxies:
    """`HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, as they were when this was built."""

    def __init__(self) -> None:
        # Not the system's settings too: on macOS, asking for them can crash a forked process.
        self._variables = urllib.request.getproxies_environment()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A proxy's URL may hold a password."""
        return super().__reduce_ex__(protocol) if is_being_sent() else (Proxies, ())

    def for_host(self, host: str, secure: bool) -> Proxy | None:
        scheme = "https" if secure else "http"
        given = self._variables.get(scheme)
        if not given or is_loopback(host) or self._excludes(host):
            return None
        url = given if "://" in given else f"http://{given}"
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme == "http" and parts.hostname and parts.path in ("", "/"):
                address = parts.netloc.rpartition("@")[2]
                return Proxy(address if parts.port else f"{address}:80", url)
        # Not quoted, as it may hold a password.
        raise ConfigError(
            f"{scheme.upper()}_PROXY must be http://[user:password@]host[:port]; SOCKS and https:// proxies "
            f"are not supported. To go without it, add {urlsplit(f'//{host}').hostname} to NO_PROXY."
        )

    def _excludes(self, host: str) -> bool:
        if urllib.request.proxy_bypass_environment(host, self._variables):  # type: ignore[attr-defined]
            return True
        address = ip_address(host)
        for entry in self._variables.get("no", "").split(","):
            with suppress(ValueError):  # Clusters list whole networks, which urllib doesn't understand.
                if address and address in ipaddress.ip_network(entry.strip(), strict=False):
                    return True
        return False


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(urlsplit(f"//{host}").hostname or "")
    return None


def is_loopback(host: str) -> bool:
    if address := ip_address(host):
        return address.is_loopback
    return (urlsplit(f"//{host}").hostname or "").rpartition(".")[2] == "localhost"


def socket_budget() -> int:
    """The most connections that a process keeps: a quarter of its open-file limit."""
    if sys.platform == "win32":
        return _MOST_SOCKETS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_SOCKETS if files == resource.RLIM_INFINITY else min(_MOST_SOCKETS, files // 4)


def open_socket(host: str, port: int, timeout: float) -> socket.socket:
    """Connects to the host's addresses in turn, since each of a cloud's has limited bandwidth."""
    *others, last = _in_turn(socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM))
    for entry in others:
        with suppress(OSError):
            return _connected(entry, min(timeout / 2, _TRIAL_SECONDS), timeout)
    return _connected(last, timeout, timeout)


def _in_turn(entries: list[Any]) -> list[Any]:
    """The system's preferred family comes first, and addresses that have just failed last."""
    preferred = [entry for entry in entries if entry[0] == entries[0][0]]
    first = next(_turns) % len(preferred)
    ordered = preferred[first:] + preferred[:first] + [entry for entry in entries if entry not in preferred]
    since = time.monotonic() - _SHUNNED_SECONDS
    return sorted(ordered, key=lambda entry: _failed_at.get(entry[4], since) > since)


def _connected(entry: Any, connect_timeout: float, timeout: float) -> socket.socket:
    family, kind, protocol, _, address = entry
    connection = socket.socket(family, kind, protocol)
    try:
        connection.settimeout(connect_timeout)
        connection.connect(address)
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except BaseException:
        connection.close()
        _failed_at[address] = time.monotonic()
        raise
    return connection


def chosen_ca_file(*candidates: str | None) -> str | None:
    """The CA file: the first of those given that is set, or else `SSL_CERT_FILE`."""
    chosen = next(filter(None, candidates), os.environ.get("SSL_CERT_FILE"))
    return os.path.abspath(os.path.expanduser(chosen)) if chosen else None
