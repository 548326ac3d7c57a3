"""Sends requests to one bucket, many at a time, until they succeed or can't."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from objds.errors import ObjdsError
from objds.store.network import is_loopback
from objds.store.outages import BadReply, ProviderFault, Route, answered
from objds.store.retry import Patience
from objds.store.s3.connection import Connection
from objds.store.s3.flight import Flight
from objds.store.s3.pool import shared_pool
from objds.store.s3.refusals import Refusal, describe
from objds.store.s3.signer import Request, Signer
from objds.store.settings import BucketSettings
from objds.store.transfers import traffic_to

T = TypeVar("T")

FAULTS = (OSError, BadReply, Refusal)
"""What an attempt can raise, to be passed to `Client.recover`."""

_REPLY_LIMIT = 2**24
_CHECK_CRC32 = (b"AmazonS3", b"MinIO")


def read_body(reply: Connection, request: Request) -> bytes:
    return reply.read(_REPLY_LIMIT)


class Client:
    """Raises objds errors, and `Refusal` for a server's last word."""

    def __init__(self, settings: BucketSettings) -> None:
        self.settings = settings
        self.signer = Signer(settings)
        self._endpoint = settings.endpoint
        # Anyone on the path could forge a body to fit a CRC, so there must be TLS or no path.
        self.checks_crc32: bool | None = None if settings.secure or is_loopback(settings.host) else False
        """Whether the server is taken to check an upload's CRC32. None until it has named itself."""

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
        self.signer.require_keys(patience.stall)
        flight, reply = self._flight([request], 1, patience), None
        try:
            flight.send(0)
            reply = self._read_head(flight.next_reply()[1], request, 1)
            return reply
        finally:
            flight.close(but=reply)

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
            failure = self._round(requests, read, waiting, results, patience)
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
        patience: Patience,
    ) -> tuple[Exception, Request] | None:
        """Keep one request in flight on each connection, reading the replies as they come.

        A connection that fails is out for the round, so a struggling server gets fewer requests at once.
        Failed requests go back to `waiting`, and the gravest fault is returned.
        """
        try:
            flight = self._flight(requests, len(waiting), patience)
        except OSError as fault:
            return fault, requests[waiting[0]]
        width, failed = len(flight.free), list[int]()
        failure: tuple[Exception, Request] | None = None
        try:
            while flight or (flight.free and waiting):
                try:
                    if flight.free and waiting:
                        flight.send(index := waiting.popleft())
                        continue
                    index, connection = flight.next_reply()
                    reply = self._read_head(connection, requests[index], width)
                    results[index] = read(reply, requests[index])
                    if reply.ready:
                        flight.free.append(reply)
                    if waiting and not failed:
                        flight.widen(len(waiting) - len(flight.free))
                except FAULTS as fault:
                    failed.append(index)
                    if isinstance(fault, ObjdsError) or (isinstance(fault, Refusal) and not fault.passing):
                        failure = fault, requests[index]
                        failed += flight.numbers()
                        break
                    if not failure or isinstance(fault, TimeoutError):
                        failure = fault, requests[index]
                    if isinstance(fault, TimeoutError | ProviderFault):
                        flight.free.clear()
        finally:
            flight.close()
        waiting.extend(failed)
        return failure

    def _flight(self, requests: Sequence[Request], count: int, patience: Patience) -> Flight:
        traffic = traffic_to(self._endpoint)
        return Flight(
            requests, self.signer, traffic.lateness, min(count, traffic.small_requests.now), patience
        )

    def _read_head(self, connection: Connection | None, request: Request, in_flight: int) -> Connection:
        if connection is None:
            raise TimeoutError("timed out")
        connection.read_head(request.method)
        answered.add(self._endpoint)
        if self.checks_crc32 is None and (server := connection.header(b"server")):
            self.checks_crc32 = server in _CHECK_CRC32
        if connection.status >= 300 and connection.status not in request.expect:
            refusal = Refusal(connection, request)
            if refusal.throttling:
                traffic_to(self._endpoint).note_throttling(in_flight)
            raise refusal
        return connection

    def recover(self, fault: Exception, request: Request, patience: Patience) -> None:
        """Get ready for another attempt, or raise."""
        if isinstance(fault, ObjdsError):
            raise fault
        if isinstance(fault, Refusal) and not fault.passing:
            self._sign_differently(fault, patience)
            return
        if isinstance(fault, OSError):
            shared_pool().close_idle(self.signer.origin)  # they are likely to be as dead
        at_least = fault.retry_after if isinstance(fault, Refusal) else 0.0
        route = Route(self._endpoint, self.signer.origin.proxy)
        route.outlast(fault, describe(request, self.settings.bucket), patience, at_least)

    def _sign_differently(self, refusal: Refusal, patience: Patience) -> None:
        signer = self.signer
        may_move = signer.endpoint.allows_virtual and not self.settings.addressing
        if refusal.wants_virtual_host and may_move and "host" not in patience.adapted:
            patience.adapted.add("host")
            signer.use_virtual_host()
        elif refusal.may_want_checksum and "checksum" not in patience.adapted:
            patience.adapted.add("checksum")
            signer.sends_md5 = True
        # Twice, since a request may need both the right region and new keys.
        elif refusal.wrong_region and not self.settings.region and patience.renewals < 2:
            patience.renewals += 1
            signer.move_to(refusal.region)
        elif refusal.stale_signature and patience.renewals < 2:
            patience.renewals += 1
            signer.renew()
        else:
            raise refusal
