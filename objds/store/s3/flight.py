"""Requests in flight together, one on each connection, whose replies are taken as they begin."""

import math
import selectors
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from objds.store.retry import Patience
from objds.store.s3.connection import Connection
from objds.store.s3.pool import shared_pool
from objds.store.s3.signer import Request, Signer
from objds.store.transfers.lateness import Lateness

# Neither takes a file descriptor of its own, which a fork would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_MOST_REPEATS = 2


class _Sent(NamedTuple):
    number: int
    at: float
    repeat: int
    """0 for the original."""


class Flight:
    """A late read is sent again on another connection. The first reply counts, and the other connection is closed.

    If the repeat is late too, one more takes its place.
    """

    def __init__(
        self, requests: Sequence[Request], signer: Signer, lateness: Lateness, width: int, patience: Patience
    ) -> None:
        self._requests, self._signer, self._lateness = requests, signer, lateness
        self._stall = stall = patience.stall
        # Only once, since the link may just be that slow.
        self._body_stall = stall if patience.retried else min(stall, lateness.body_seconds)
        self._connections = shared_pool().take(signer.origin, width, stall)
        self.free, self._width = self._connections.copy(), width
        self._flying: dict[Connection, _Sent] = {}  # oldest first
        self._repeatable: deque[tuple[Connection, _Sent]] = deque()
        self._twins: dict[Connection, Connection] = {}
        self._begun: deque[tuple[Connection, float]] = deque()
        self._selector = _Selector()

    def __len__(self) -> int:
        return len(self._flying)

    def numbers(self) -> set[int]:
        """The requests that await a reply."""
        return {sent.number for sent in self._flying.values()}

    def widen(self, most: int) -> None:
        """Take connections that the pool couldn't spare at first."""
        if (wanted := min(most, self._width - len(self._connections))) > 0:
            with suppress(OSError):
                more = shared_pool().take(self._signer.origin, wanted, self._stall, least=0)
                self._connections += more
                self.free += more

    def send(self, number: int) -> None:
        """On one of the `free` connections."""
        self._send(self.free.pop(), number, 0)

    def next_reply(self) -> tuple[int, Connection | None]:
        """A request's number and the connection on which its reply has begun, or None if it has stalled."""
        while True:
            while self._begun:
                connection, at = self._begun.popleft()
                if connection in self._flying:
                    sent = self._land(connection)
                    if _is_read(self._requests[sent.number]):
                        self._lateness.note_reply(at - sent.at, sent.repeat > 0)
                        connection.set_timeout(self._body_stall)
                    return sent.number, connection
            oldest, sent = next(iter(self._flying.items()))
            stalls_at = sent.at + self._stall
            events = self._selector.select(min(stalls_at, self._next_late_at()) - time.monotonic())
            now, begun = time.monotonic(), [key.data for key, _ in events if key.data.has_reply()]
            self._begun.extend((connection, now) for connection in begun)
            if now >= stalls_at and oldest not in begun:
                return self._land(oldest).number, None
            while self._next_late_at() <= now:
                if (late := self._repeatable.popleft()[0]) not in begun:
                    self._repeat(late)

    def close(self, but: Connection | None = None) -> None:
        shared_pool().give([connection for connection in self._connections if connection is not but])

    def _send(self, connection: Connection, number: int, repeat: int) -> None:
        request = self._requests[number]
        connection.set_timeout(self._stall)
        connection.send(self._signer.head(request, self._stall), request.body)
        self._selector.register(connection.fileno(), selectors.EVENT_READ, connection)
        sent = self._flying[connection] = _Sent(number, time.monotonic(), repeat)
        if _is_read(request) and repeat < _MOST_REPEATS:
            self._repeatable.append((connection, sent))

    def _next_late_at(self) -> float:
        while self._repeatable:
            connection, sent = self._repeatable[0]
            if self._flying.get(connection) is sent:
                return sent.at + self._lateness.seconds
            self._repeatable.popleft()
        return math.inf

    def _repeat(self, late: Connection) -> None:
        self._lateness.note_repeat()
        number, _, repeat = self._flying[late]
        if repeat:
            late = self._twins[late]
            self._close_twin(late)
        with suppress(OSError):  # The first may still be answered.
            if self.free:
                second = self.free.pop()
            else:
                [second] = shared_pool().take(self._signer.origin, 1, self._stall)
                self._connections.append(second)
            self._send(second, number, repeat + 1)
            self._twins |= {late: second, second: late}

    def _close_twin(self, connection: Connection) -> None:
        if twin := self._twins.pop(connection, None):
            del self._twins[twin]
            self._land(twin)
            twin.close()

    def _land(self, connection: Connection) -> _Sent:
        self._close_twin(connection)
        self._selector.unregister(connection.fileno())
        return self._flying.pop(connection)


def _is_read(request: Request) -> bool:
    """Only these are repeated: a write's twin could land after a later delete."""
    return request.method == "GET" and not request.query
