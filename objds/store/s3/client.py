"""Sends requests to one bucket, many at a time, until they succeed or can't."""

import errno
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from objds.errors import ObjdsError, UnavailableError
from objds.store.s3.connection import BadReply, Connection
from objds.store.s3.credentials import ProviderAway
from objds.store.s3.pool import shared_pool
from objds.store.s3.refusals import Refusal, describe, explain_handshake
from objds.store.s3.retry import Patience
from objds.store.s3.settings import S3Settings
from objds.store.s3.signer import Request, Signer

T = TypeVar("T")

FAULTS = (OSError, BadReply, Refusal)
"""What an attempt can raise, to be passed to `Client.recover`."""

WINDOW = 128
_FIRST_CONTACT_SECONDS = 2.0
_MOMENT = 0.002
_REPLY_LIMIT = 2**24
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EADDRNOTAVAIL)

# Endpoints known to exist, which are worth waiting for. Forked children inherit the knowledge.
_answered: set[str] = set()


def read_body(reply: Connection, request: Request) -> bytes:
    return reply.read(_REPLY_LIMIT)


class Client:
    """Raises objds errors, and `Refusal` for a server's last word."""

    def __init__(self, settings: S3Settings) -> None:
        self.settings = settings
        self.signer = Signer(settings)
        self._endpoint = settings.endpoint

    def __getstate__(self) -> tuple[Signer, bool]:
        # A worker that starts during an outage should wait as its parent would.
        return self.signer, self._endpoint in _answered

    def __setstate__(self, state: tuple[Signer, bool]) -> None:
        self.signer, answered = state
        self.settings = self.signer.settings
        self._endpoint = self.settings.endpoint
        if answered:
            _answered.add(self._endpoint)

    def call(self, request: Request, read: Callable[[Connection, Request], T], patience: Patience) -> T:
        while True:
            try:
                return self.attempt(request, read, patience)
            except FAULTS as fault:
                self.recover(fault, request, patience)

    def attempt(self, request: Request, read: Callable[[Connection, Request], T], patience: Patience) -> T:
        reply = self.begin(request, patience)
        try:
            return read(reply, request)
        finally:
            self.end(reply)

    def begin(self, request: Request, patience: Patience) -> Connection:
        """One attempt, up to the reply's headers. Pass the result to `end`."""
        head = self.signer.head(request, patience.stall)
        [connection] = shared_pool().take(self.signer.origin, 1, patience.stall)
        try:
            connection.set_timeout(patience.stall)
            connection.send(head, request.body)
            self._read_head(connection, request)
        except BaseException:
            self.end(connection)
            raise
        return connection

    def end(self, connection: Connection) -> None:
        shared_pool().give([connection])

    def call_many(
        self, requests: Sequence[Request], read: Callable[[Connection, Request], T], patience: Patience
    ) -> list[T]:
        if len(requests) == 1:
            return [self.call(requests[0], read, patience)]
        results: list[Any] = [None] * len(requests)
        waiting = deque(range(len(requests)))
        while waiting:
            before = len(waiting)
            failure = self._round(requests, read, waiting, results, patience.stall)
            if len(waiting) < before:
                patience.moved()
            if failure:
                self.recover(*failure, patience)
        return results

    def _round(
        self,
        requests: Sequence[Request],
        read: Callable[[Connection, Request], Any],
        waiting: deque[int],
        results: list[Any],
        stall: float,
    ) -> tuple[Exception, Request] | None:
        """Keep one request in flight on each connection, reading the replies oldest first.

        A connection that fails is out for the round, so a struggling server gets fewer requests at once.
        Failed requests go back to `waiting`, and the gravest fault is returned.
        """
        pool, head = shared_pool(), self.signer.head
        try:
            connections = pool.take(self.signer.origin, min(len(waiting), WINDOW), stall)
        except OSError as fault:
            return fault, requests[waiting[0]]
        free = connections.copy()
        flying: deque[tuple[Connection, int, float]] = deque()
        failed: list[int] = []
        failure: tuple[Exception, Request] | None = None
        try:
            while flying or (free and waiting):
                try:
                    if free and waiting:
                        connection, index = free.pop(), waiting.popleft()
                        connection.set_timeout(stall)
                        connection.send(head(requests[index], stall), requests[index].body)
                        flying.append((connection, index, time.monotonic()))
                        continue
                    connection, index, sent = flying.popleft()
                    if failure:
                        # Requests that stalled together have waited together.
                        connection.set_timeout(max(sent + stall - time.monotonic(), _MOMENT))
                    self._read_head(connection, requests[index])
                    connection.set_timeout(stall)
                    results[index] = read(connection, requests[index])
                    if connection.ready:
                        free.append(connection)
                except FAULTS as fault:
                    failed.append(index)
                    if isinstance(fault, ObjdsError) or (isinstance(fault, Refusal) and not fault.passing):
                        failure = fault, requests[index]
                        failed += [index for _, index, _ in flying]
                        break
                    if not failure or isinstance(fault, TimeoutError):
                        failure = fault, requests[index]
                    if isinstance(fault, TimeoutError | ProviderAway):
                        free.clear()
        finally:
            pool.give(connections)
        waiting.extend(failed)
        return failure

    def _read_head(self, connection: Connection, request: Request) -> None:
        connection.read_head(request.method)
        _answered.add(self._endpoint)
        if connection.status >= 300 and connection.status not in request.expect:
            raise Refusal(connection, request)

    def recover(self, fault: Exception, request: Request, patience: Patience) -> None:
        """Get ready for another attempt, or raise."""
        if isinstance(fault, ObjdsError):
            raise fault
        if isinstance(fault, Refusal) and not fault.passing:
            self._sign_differently(fault, patience)
            return
        answered = self._endpoint in _answered
        if error := explain_handshake(fault, self.settings.host, answered):
            raise error from None
        if isinstance(fault, OSError):
            shared_pool().close_idle(self.signer.origin)  # they are likely to be as dead
        absent = not answered and _nobody_there(fault)
        if not (absent and patience.waited() > _FIRST_CONTACT_SECONDS):
            at_least = fault.retry_after if isinstance(fault, Refusal) else 0.0
            if patience.pause(isinstance(fault, TimeoutError), at_least):
                return
        cannot = f"Can't {describe(request, self.settings.bucket)}"
        reason = str(fault) or "timed out"
        if isinstance(fault, ProviderAway):
            raise UnavailableError(f"{cannot}: {reason}. Check that its service can be reached.") from None
        if absent:
            raise UnavailableError(
                f"{cannot}: nothing answers at {self._endpoint} ({reason}). Check the endpoint, and that the "
                "server is running. If a folder was meant, start it with ./ or /."
            ) from None
        raise UnavailableError(
            f"{cannot}: {self._endpoint} gave no proper answer within {patience.timeout:g} s "
            f"(last: {reason}). Check the server and the network, or raise timeout=."
        ) from None

    def _sign_differently(self, refusal: Refusal, patience: Patience) -> None:
        # Twice, since a request may need both the right region and new keys.
        if patience.renewals < 2:
            patience.renewals += 1
            if refusal.wrong_region and not self.settings.region:
                self.signer.move_to(refusal.region)
                return
            if refusal.stale_signature:
                self.signer.renew()
                return
        raise refusal


def _nobody_there(fault: Exception) -> bool:
    absent = isinstance(fault, ConnectionRefusedError | socket.gaierror | ProviderAway)
    return absent or getattr(fault, "errno", None) in _NO_ROUTE
