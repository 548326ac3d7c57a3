"""urllib3's connection pools, with their connections spread over a host's addresses."""

import socket
from typing import TypeVar

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from objds.store.network import open_socket

M = TypeVar("M", bound=urllib3.PoolManager)


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:  # The method that urllib3's own SOCKS support overrides.
        return open_socket(self.host.strip("[]"), self.port, self.timeout)  # type: ignore[arg-type]


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


def spreading(manager: M) -> M:
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return manager
