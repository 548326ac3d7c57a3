"""Turns requests into signed HTTP."""

import base64
import hashlib
import os
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import SplitResult, quote

from minio.credentials.credentials import Credentials
from minio.signer import sign_v4_s3

from objds.errors import ConfigError
from objds.process import PerProcess
from objds.store.network import Proxies, chosen_ca_file
from objds.store.s3.address import Endpoint
from objds.store.s3.connection import Origin
from objds.store.s3.credentials import KeySource, Lease
from objds.store.s3.profiles import nested
from objds.store.settings import BucketSettings

CRC32_HEADER = "x-amz-checksum-crc32"
_REUSE_SECONDS = 120.0  # servers accept a signature for 15 minutes
_MOST_KEPT = 20_000
_REGION = re.compile(r"[A-Za-z0-9](?:[\w-]{0,61}[A-Za-z0-9])?", re.ASCII)


class Request(NamedTuple):
    method: str
    key: str
    """From the bucket's root; empty for the bucket itself."""
    headers: bytes = b""
    """Whole lines. They go unsigned, so one signature serves every range of an object."""
    query: dict[str, str] | None = None
    body: Sequence[memoryview] = ()
    expect: tuple[int, ...] = ()
    """Statuses from 300 up that the caller deals with."""
    crc32: str | None = None
    """Of the body. It is signed in the place of the body's SHA-256."""

    @property
    def starts_object(self) -> bool:
        """A whole upload, or the first step of one in parts."""
        if self.method == "PUT":
            return bool(self.key) and not self.query
        return self.method == "POST" and "uploads" in (self.query or ())


class _Session:
    """Keys, and the reads already signed with them."""

    def __init__(self, lease: Lease) -> None:
        self.keys = lease.keys
        self.reads: dict[str, bytes] = {}
        self.until = min(time.time() + _REUSE_SECONDS, lease.until)


class Signer:
    def __init__(self, settings: BucketSettings) -> None:
        self.settings = settings
        self.endpoint = Endpoint(settings.host, settings.secure, settings.bucket)
        self.source = KeySource(settings)
        self.sends_md5 = False
        """Set once the bucket asks for it: MD5 is slower than all the rest of an upload."""
        self._proxies = Proxies()
        # A profile that gives neither the keys nor a name may well be about another server.
        own_keys = (settings.access_key or settings.credentials) and not settings.profile
        profile = {} if own_keys else self.source.profile.settings()
        environment = os.environ.get
        ca_file = chosen_ca_file(settings.ca_file, environment("AWS_CA_BUNDLE"), profile.get("ca_bundle"))
        self._ca_file = ca_file if settings.secure else None
        style = nested(profile, "s3", "addressing_style")
        self._addressing = settings.addressing or (style if style in ("path", "virtual") else None)
        if settings.addressing == "virtual" and not self.endpoint.allows_virtual:
            raise ConfigError(
                f'addressing="virtual" puts the bucket in the host\'s name, which {settings.bucket!r} and '
                f"{settings.host} don't allow. Use a host name, and a bucket of a-z, 0-9 and '-'."
            )
        guess = environment("AWS_REGION") or environment("AWS_DEFAULT_REGION") or profile.get("region")
        self.move_to(settings.region or self.endpoint.region or guess or "us-east-1")

    def move_to(self, region: str) -> None:
        if not _REGION.fullmatch(region):
            raise ConfigError(f"{region!r} can't name a region. Check region= and AWS_REGION.")
        self.region = region
        self.address = self.endpoint.address(region, self._addressing)
        host, secure = self.address.host, self.settings.secure
        self.origin = Origin(host, secure, self._ca_file, self._proxies.for_host(host, secure))
        self._session: PerProcess[_Session] = PerProcess()

    def use_virtual_host(self) -> None:
        self._addressing = "virtual"
        self.move_to(self.region)

    def renew(self) -> None:
        self.source.distrust()
        self._session = PerProcess()

    @property
    def anonymous(self) -> bool:
        session = self._session.value
        return session is not None and session.keys is None

    def require_keys(self, timeout: float) -> _Session:
        session = self._session.value
        if session is None or time.time() > session.until:
            session = self._session.value = _Session(self.source.lease(timeout))
        return session

    def head(self, request: Request, timeout: float) -> bytes:
        """The request line and headers."""
        session = self.require_keys(timeout)
        if request.method != "GET" or request.query:
            return b"%b%b\r\n" % (self._sign(request, session.keys), request.headers)
        signed = session.reads.get(request.key)
        if signed is None:
            if len(session.reads) >= _MOST_KEPT:
                session.reads.clear()
            signed = session.reads[request.key] = self._sign(request, session.keys)
        return b"%b%b\r\n" % (signed, request.headers)

    def _url(self, request: Request) -> SplitResult:
        # Every request goes to the host that serves the bucket's objects, making the bucket included.
        host, root = self.address
        path = f"{root}/{quote(request.key)}" if request.key else root or "/"
        pairs = sorted((request.query or {}).items())
        query = "&".join(f"{quote(name, '')}={quote(value, '')}" for name, value in pairs)
        return SplitResult("https" if self.settings.secure else "http", host, path, query, "")

    def _sign(self, request: Request, keys: Credentials | None) -> bytes:
        url = self._url(request)
        digest = "UNSIGNED-PAYLOAD" if request.crc32 else _digest("sha256", request.body).hex()
        now = datetime.fromtimestamp(time.time(), UTC)
        headers = {"Host": url.netloc, "x-amz-content-sha256": digest, "x-amz-date": f"{now:%Y%m%dT%H%M%SZ}"}
        headers |= self._optional_headers(request)
        if keys:
            if keys.session_token:
                headers["x-amz-security-token"] = keys.session_token
            signed = sign_v4_s3(
                method=request.method,
                url=url,
                region=self.region,
                headers=dict(headers),
                credentials=keys,
                content_sha256=digest,
                date=now,
            )
            headers["Authorization"] = str(signed["Authorization"])
        if request.method in ("PUT", "POST"):
            headers["Content-Length"] = str(sum(map(len, request.body)))
        headers |= {"User-Agent": "objds", "Accept-Encoding": "identity"}
        target = f"{url.path}?{url.query}" if url.query else url.path
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        if (proxy := self.origin.proxy) and not self.settings.secure:  # TLS goes through a tunnel instead.
            target, lines = f"http://{url.netloc}{target}", lines + proxy.authorization
        return f"{request.method} {target} HTTP/1.1\r\n{lines}".encode("ascii")

    def _optional_headers(self, request: Request) -> dict[str, str]:
        headers = {CRC32_HEADER: request.crc32} if request.crc32 else {}
        if self.settings.requester_pays:
            headers["x-amz-request-payer"] = "requester"
        if self.settings.kms_key and request.starts_object:
            headers["x-amz-server-side-encryption"] = "aws:kms"
            headers["x-amz-server-side-encryption-aws-kms-key-id"] = self.settings.kms_key
        if self.sends_md5 and request.method == "PUT":
            headers["Content-MD5"] = base64.b64encode(_digest("md5", request.body)).decode()
        return headers


def _digest(algorithm: str, body: Sequence[memoryview]) -> bytes:
    hasher = hashlib.new(algorithm, usedforsecurity=algorithm != "md5")
    for view in body:
        hasher.update(view)
    return hasher.digest()
