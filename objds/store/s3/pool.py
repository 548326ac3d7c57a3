"""The connections of this process, shared by all its stores and threads."""

import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import wait

from objds.locks import reading_lock
from objds.process import PerProcess, after_fork
from objds.store.network import socket_budget
from objds.store.s3.connection import Connection, Origin
from objds.store.tls import TlsContext
from objds.threads import DaemonPool

_IDLE_SECONDS = 15.0  # servers drop idle connections soon after this


class Pool:
    """Keeps sockets to a quarter of the open-file limit.

    A caller that finds none free still gets one, which is closed after use, so nobody waits or deadlocks.
    """

    def __init__(self) -> None:
        self.open: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = reading_lock(crowded=True)
        self._idle: defaultdict[Origin, deque[tuple[float, Connection]]] = defaultdict(deque)
        self._budget = socket_budget()
        self._contexts: dict[str | None, TlsContext] = {}
        self._connectors = DaemonPool(32, "connect")

    def take(self, origin: Origin, wanted: int, timeout: float, least: int = 1) -> list[Connection]:
        """Between `least`, which is 0 or 1, and `wanted` connections, for the caller alone until it gives them back."""
        with self._lock:
            idle = self._idle[origin]
            stale = time.monotonic() - _IDLE_SECONDS
            while idle and idle[0][0] < stale:
                self._close(idle.popleft()[1])
            taken = [idle.pop()[1] for _ in range(min(wanted, len(idle)))]
            # The server has closed these, or a doubled reply on them would pass for the next request's.
            for spoilt in [connection for connection in taken if connection.has_reply()]:
                taken.remove(spoilt)
                self._close(spoilt)
            if len(taken) == wanted:
                return taken
            room = self._make_room(wanted - len(taken))
            fresh = [Connection(origin) for _ in range(max(room, 0 if taken else least))]
            self.open.update(fresh)
        try:
            return taken + self._connect(fresh, timeout)
        except OSError:
            if not taken:
                raise
            return taken

    def give(self, connections: Iterable[Connection]) -> None:
        """Keep those that can carry another request, and close the rest."""
        now = time.monotonic()
        with self._lock:
            for connection in connections:
                if connection.ready and len(self.open) <= self._budget:
                    self._idle[connection.origin].append((now, connection))
                else:
                    self._close(connection)

    def close_idle(self, origin: Origin) -> None:
        with self._lock:
            for _, connection in self._idle.pop(origin, ()):
                self._close(connection)

    def _close(self, connection: Connection) -> None:
        connection.close()
        self.open.discard(connection)

    def _make_room(self, wanted: int) -> int:
        self._budget = socket_budget()
        for idle in list(self._idle.values()):
            while idle and len(self.open) + wanted > self._budget:
                self._close(idle.popleft()[1])
        return min(wanted, self._budget - len(self.open))

    def _connect(self, fresh: list[Connection], timeout: float) -> list[Connection]:
        """Those that connect, or the reason why none did."""
        if not fresh:
            return []
        origin = fresh[0].origin
        tls = self._context(origin.ca_file) if origin.secure else None
        try:
            if origin.host.partition(":")[0] == "127.0.0.1" and not (origin.proxy or tls):
                for connection in fresh:
                    connection.connect(timeout, tls)
                return fresh
            return self._connect_far(fresh, timeout, tls)
        except OSError:
            with self._lock:
                for connection in fresh:
                    self._close(connection)
            raise

    def _connect_far(
        self, fresh: list[Connection], timeout: float, tls: TlsContext | None
    ) -> list[Connection]:
        # On threads, since handshakes take round trips, and a name lookup heeds neither deadline nor Ctrl-C.
        futures = {self._connectors.submit(each.connect, timeout, tls): each for each in fresh}
        try:
            done = wait(futures, timeout).done
        finally:
            for future in futures:
                future.cancel()
        connected = [futures[future] for future in done if not future.exception()]
        if not connected:
            for future in done:
                future.result()
            raise TimeoutError("no connection was made")
        self.give(futures[future] for future in done if future.exception())
        return connected

    def _context(self, ca_file: str | None) -> TlsContext:
        if ca_file not in self._contexts:
            self._contexts[ca_file] = TlsContext(ca_file)
        return self._contexts[ca_file]


_pool: PerProcess[Pool] = PerProcess()
_latest: list[Pool] = []


def shared_pool() -> Pool:
    return _pool.get(_new_pool)


def _new_pool() -> Pool:
    _latest[:] = [Pool()]
    return _latest[0]


def _close_inherited() -> None:
    # A child that read from its parent's sockets would get the replies to other requests.
    while _latest:
        for connection in list(_latest.pop().open):
            connection.close()


after_fork(_close_inherited)
