"""A store under one prefix of an S3 or MinIO bucket."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from objds.errors import AccessError, IntegrityError
from objds.store.base import DEFAULT_TIMEOUT, Bytes, ObjectInfo, Range
from objds.store.bucket import BucketStore, as_folder
from objds.store.buffers import transient_buffer
from objds.store.keys import MissingObject, check_range, missing, too_large, too_short, wrong_size
from objds.store.outages import BadReply
from objds.store.ranges import stream_in_ranges
from objds.store.registry import S3
from objds.store.retry import Patience
from objds.store.s3.client import FAULTS, Client, read_body
from objds.store.s3.connection import Connection, TooLarge
from objds.store.s3.listing import list_entries
from objds.store.s3.profiles import Profile
from objds.store.s3.refusals import Refusal, explain
from objds.store.s3.signer import Request
from objds.store.s3.upload import upload
from objds.store.settings import BucketSettings
from objds.store.transfers import count_moved

_PIECE = 2**21  # a huge page, which the cache writes as it is
_RANGE = b"Range: bytes=%d-%d\r\n"
_CONTENT_RANGE = re.compile(rb"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})")
_IF_ABSENT = b"If-None-Match: *\r\n"
_PAST_THE_END = (416,)


class S3Store(BucketStore):
    kind = S3

    def __init__(self, settings: BucketSettings, prefix: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__(settings, prefix, timeout)
        self._client = Client(settings)

    @classmethod
    def default_endpoint(cls, profile: str | None, access_key: str | None) -> str:
        return Profile(profile).endpoint() or "https://s3.amazonaws.com"

    def connection(self) -> dict[str, str]:
        signer = self._client.signer
        proxy = signer.origin.proxy
        return {
            "endpoint": f"{'https' if self.settings.secure else 'http'}://{''.join(signer.address)}",
            "region": signer.region,
            "keys": "none (anonymous)" if signer.anonymous else signer.source.origin,
            "proxy": proxy.host if proxy else "none",
        }

    def get_many(self, keys: Sequence[str], limit: int) -> list[bytes]:
        def read(reply: Connection, request: Request) -> bytes:
            if reply.status != 200:
                raise BadReply(f"the reply has status {reply.status}")
            try:
                return reply.read(limit)
            except TooLarge as error:
                raise too_large(self._url(request.key), error.size, limit) from None

        requests = [Request("GET", self._full(key)) for key in keys]
        with self._explained():
            return self._client.call_many(requests, read, Patience(self.timeout))

    def get_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._ranges(ranges, self._read_range)

    def get_large_ranges(self, ranges: Sequence[Range]) -> Sequence[Bytes]:
        for wanted in ranges:
            check_range(*wanted)
        free = transient_buffer(sum(length for _, _, length in ranges)).data
        places: dict[int, memoryview] = {}

        def read(reply: Connection, request: Request) -> Bytes:
            nonlocal free
            size = self._checked_length(reply, request)
            if id(request) not in places:  # A retry fills the same place.
                places[id(request)], free = free[:size], free[size:]
            rest = places[id(request)]
            while rest:
                if not (count := reply.read_into(rest)):
                    raise BadReply("the reply was cut short")
                rest = rest[count:]
            if reply.read_into(memoryview(bytearray(1))):
                raise BadReply("the reply is longer than it says")
            return places[id(request)]

        return self._ranges(ranges, read)

    def _ranges(self, ranges: Sequence[Range], read: Callable[[Connection, Request], Any]) -> list[Any]:
        names = {key: self._full(key) for key in {wanted[0] for wanted in ranges}}
        requests = []
        for key, offset, length in ranges:
            check_range(key, offset, length)
            if length:
                header = _RANGE % (offset, offset + length - 1)
                requests.append(Request("GET", names[key], header, None, (), _PAST_THE_END))
        with self._explained():
            found = self._client.call_many(requests, read, Patience(self.timeout))
        count_moved(sum(map(len, found)))
        if len(found) == len(ranges):
            return found
        pieces = iter(found)
        return [next(pieces) if length else b"" for _, _, length in ranges]

    def _read_range(self, reply: Connection, request: Request) -> bytes:
        data = reply.read(size := self._checked_length(reply, request))
        if len(data) != size:
            raise BadReply("the reply was cut short")
        return data

    def _checked_length(self, reply: Connection, request: Request) -> int:
        first, last = map(int, request.headers[13:].split(b"-"))
        start, end, size = _extent(reply)
        if reply.status == 416 or (size is not None and size <= last):
            raise too_short(self._url(request.key), last + 1)
        if start != first or end != last + 1:
            raise BadReply("the server ignored the range")
        return end - start

    def stream(self, key: str, size: int, into: memoryview | None = None) -> Generator[Bytes, None, None]:
        return stream_in_ranges(self.traffic, partial(self._stream_range, key, size, set()), size, into)

    def _stream_range(
        self, key: str, size: int, tags: set[bytes | None], start: int, stop: int, into: memoryview | None
    ) -> Generator[Bytes, None, None]:
        client, patience, name, length = self._client, Patience(self.timeout), self._full(key), stop - start
        buffer = into[:_PIECE] if into else memoryview(bytearray(max(1, min(length, _PIECE))))
        received = filled = 0
        with self._explained():
            while True:
                header = _RANGE % (start + received, stop - 1) if received or length < size else b""
                request = Request("GET", name, header, expect=_PAST_THE_END)
                try:
                    reply = client.begin(request, patience)
                    try:
                        self._check_stream(reply, key, start + received, stop, size, tags)
                        while received < length:
                            if filled == len(buffer):
                                yield buffer
                                buffer, filled = into[received : received + _PIECE] if into else buffer, 0
                            count = reply.read_into(buffer[filled : filled + length - received])
                            if not count:
                                raise BadReply("the reply was cut short")
                            filled += count
                            received += count
                            patience.moved()
                        with suppress(OSError, BadReply):  # every byte is here; only the ending can fail
                            if reply.read_into(memoryview(bytearray(1))):
                                received += 1
                        break
                    finally:
                        client.end(reply)
                except FAULTS as fault:
                    client.recover(fault, request, patience)
        if received > length:
            raise too_large(self.url(key), size + 1, size)
        if filled:
            yield buffer[:filled]

    def _check_stream(
        self, reply: Connection, key: str, at: int, stop: int, size: int, tags: set[bytes | None]
    ) -> None:
        if reply.status == 416:
            raise too_short(self.url(key), size)
        start, end, actual = _extent(reply)
        if actual not in (None, size):
            raise wrong_size(self.url(key), actual or 0, size)
        if start != at or end not in (None, stop):
            raise BadReply("the server ignored the range")
        tags.add(reply.header(b"etag"))
        if len(tags - {None}) > 1:
            raise IntegrityError(f"{self.url(key)} was replaced while it was being read. Read it again.")

    def put(self, key: str, parts: Sequence[Bytes], part_size: int | None = None) -> None:
        with self._explained():
            upload(self._client, self._full(key), parts, part_size, self.timeout)

    def _put_if_absent(self, key: str, data: bytes, patience: Patience) -> bool:
        # A single writer asks too, since a server that heeds the condition then guards against a second one.
        expect = (412, 501) if self.single_writer else (412,)
        request = Request("PUT", self._full(key), _IF_ABSENT, body=[memoryview(data)], expect=expect)
        with self._explained():
            status = self._client.call(request, _read_status, patience)
        if status != 501:
            return status != 412
        if self.stat(key):
            return False
        self.put(key, [data])
        return True

    def race_creates(self, key: str, racers: int) -> int:
        # Connections are opened first, and all requests are sent before any reply is read.
        requests = [
            Request("PUT", self._full(key), _IF_ABSENT, body=[memoryview(b"%d" % racer)], expect=(409, 412))
            for racer in range(racers)
        ]
        with self._explained():
            statuses = self._client.call_many(requests, _read_status, Patience(self.timeout))
        return sum(status < 300 for status in statuses)

    def stat(self, key: str) -> ObjectInfo | None:
        def read(reply: Connection, request: Request) -> ObjectInfo:
            read_body(reply, request)
            size = _extent(reply)[2]
            with suppress(ValueError):
                modified = parsedate_to_datetime((reply.header(b"last-modified") or b"").decode())
                if size is not None:
                    tag = (reply.header(b"etag") or b"").decode("latin-1")
                    return ObjectInfo(key, size, modified.timestamp(), tag)
            raise Refusal(reply, request, b"")

        name = self._full(key)
        try:
            with self._explained():
                try:
                    return self._client.call(Request("HEAD", name), read, Patience(self.timeout))
                except Refusal as refusal:
                    if refusal.code in ("NoSuchKey", "NoSuchBucket"):
                        raise
                # The reply to a HEAD has no body to give the reason in.
                return self._client.call(Request("GET", name, _RANGE % (0, 0)), read, Patience(self.timeout))
        except MissingObject:
            return None

    def objects(self, folder: str, start_after: str = "") -> Iterator[ObjectInfo]:
        prefix = self._root + as_folder(folder)
        after = self._root + start_after
        with self._explained():
            hint = after if after.startswith(prefix) and after != prefix else ""
            for entry in list_entries(self._client, prefix, self.timeout, hint):
                name = entry.object_name or ""
                if not entry.is_dir and name > after:
                    modified = entry.last_modified.timestamp() if entry.last_modified else 0.0
                    yield ObjectInfo(name[len(self._root) :], entry.size or 0, modified)

    def folders(self) -> Iterator[str]:
        with self._explained():
            paths = [
                e.object_name or "" for e in list_entries(self._client, self._root, self.timeout) if e.is_dir
            ]
        return iter(sorted({path[len(self._root) : -1] for path in paths} - {""}))

    def delete(self, keys: Sequence[str]) -> None:
        requests = [Request("DELETE", self._full(key), expect=(404,)) for key in keys]
        with self._explained():
            self._client.call_many(requests, read_body, Patience(self.timeout))

    def delete_if(self, key: str, condition: Callable[[], bool]) -> None:
        request, patience = Request("DELETE", self._full(key), expect=(404,)), Patience(self.timeout)
        while condition():
            with self._explained():
                try:
                    self._client.attempt(request, read_body, patience)
                    return
                except FAULTS as fault:
                    self._client.recover(fault, request, patience)

    def prepare(self) -> None:
        with self._explained():
            try:
                next(list_entries(self._client, self._root, self.timeout, page_size=1), None)
            except Refusal as refusal:
                if refusal.code == "NoSuchBucket":
                    self._make_bucket()
                elif not refusal.denied:
                    raise

    def _make_bucket(self) -> None:
        region = self._client.signer.region
        where = f"<LocationConstraint>{region}</LocationConstraint>"
        xml = f"<CreateBucketConfiguration>{where}</CreateBucketConfiguration>".encode()
        request = Request("PUT", "", body=[] if region == "us-east-1" else [memoryview(xml)])
        try:
            self._client.call(request, read_body, Patience(self.timeout))
        except Refusal as refusal:
            if refusal.denied:
                raise AccessError(
                    f"{self._client.settings.endpoint} has no bucket {self._bucket!r}, and the keys lack the "
                    "right to make one. Check bucket=, or ask the administrator to make it."
                ) from None
            if refusal.code not in ("BucketAlreadyOwnedByYou", "BucketAlreadyExists"):
                raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if refusal.denied and self._is_unlisted(refusal.request):
                raise missing(self._url(refusal.request.key)) from None
            raise explain(refusal, self._client.signer) from None

    def _is_unlisted(self, request: Request) -> bool:
        """S3 denies reading a missing object to users who may list only a prefix; a listing tells them."""
        if request.method in ("GET", "HEAD") and request.key:
            with suppress(Refusal):
                first = next(list_entries(self._client, request.key, self.timeout, page_size=1), None)
                return first is None or first.object_name != request.key
        return False


def _extent(reply: Connection) -> tuple[int | None, int | None, int | None]:
    """Where the reply's body starts and ends in the object, and the object's size, as far as it says."""
    if reply.status == 200:
        return 0, reply.length, reply.length
    if reply.status == 206 and (stated := _CONTENT_RANGE.fullmatch(reply.header(b"content-range") or b"")):
        return int(stated[1]), int(stated[2]) + 1, int(stated[3])
    return None, None, None


def _read_status(reply: Connection, request: Request) -> int:
    read_body(reply, request)
    # After the reply to a race's loser, MinIO takes some 30 ms to read that connection's next request.
    reply.ready &= reply.status < 300
    return reply.status
