"""Turns requests into signed HTTP."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from minio.credentials.credentials import Credentials
from minio.helpers import BaseURL, check_bucket_name
from minio.signer import sign_v4_s3

from objds.errors import ConfigError
from objds.process import PerProcess
from objds.store.s3.connection import Origin
from objds.store.s3.credentials import KeySource
from objds.store.s3.settings import S3Settings

_NOTHING = hashlib.sha256().hexdigest()
_REUSE_SECONDS = 120.0  # servers accept a signature for 15 minutes
_EXPIRY_MARGIN = 10.0  # when minio's providers renew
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


class _Session:
    """Keys, and the reads already signed with them."""

    def __init__(self, keys: Credentials | None) -> None:
        self.keys = keys
        self.reads: dict[str, bytes] = {}
        self.until = time.time() + _REUSE_SECONDS
        if keys and keys.expiration:
            self.until = min(self.until, keys.expiration.replace(tzinfo=UTC).timestamp() - _EXPIRY_MARGIN)


class Signer:
    def __init__(self, settings: S3Settings) -> None:
        self.settings = settings
        self.source = KeySource(settings)
        self._session: PerProcess[_Session] = PerProcess()
        environment = os.environ.get
        ca_file = settings.ca_file or environment("AWS_CA_BUNDLE") or environment("SSL_CERT_FILE")
        self._ca_file = os.path.abspath(os.path.expanduser(ca_file)) if ca_file and settings.secure else None
        try:
            check_bucket_name(settings.bucket)
            if not re.fullmatch(r"[\w.-]+", settings.bucket, re.ASCII):
                raise ValueError("it has characters that no bucket has")
        except ValueError as error:
            raise ConfigError(
                f"{settings.bucket!r} can't name a bucket: use 3 to 63 of a-z, 0-9, '.' and '-'."
            ) from error
        try:
            if not re.fullmatch(r"[\w.:\[\]-]+", settings.host, re.ASCII):
                raise ValueError("it has characters that no host has")
            (urlsplit(settings.endpoint).hostname or "").encode("idna")
            self._base = BaseURL(settings.endpoint, None)
        except ValueError:
            # Not quoted, as it may hold a password.
            raise ConfigError("The endpoint must be a host or host:port, without a user or a path.") from None
        guess = self._base.region or environment("AWS_REGION") or environment("AWS_DEFAULT_REGION")
        self.move_to(settings.region or guess or "us-east-1")

    def move_to(self, region: str) -> None:
        if not _REGION.fullmatch(region):
            raise ConfigError(f"{region!r} can't name a region. Check region= and AWS_REGION.")
        self.region = region
        self.origin = Origin(self._url(Request("GET", "key")).netloc, self.settings.secure, self._ca_file)
        self._session = PerProcess()

    def renew(self) -> None:
        self.source.distrust()
        self._session = PerProcess()

    @property
    def anonymous(self) -> bool:
        session = self._session.value
        return session is not None and session.keys is None

    def head(self, request: Request, timeout: float) -> bytes:
        """The request line and headers."""
        session = self._session.value
        if session is None or time.time() > session.until:
            session = self._start_session(timeout)
        if request.method != "GET" or request.query:
            return b"%b%b\r\n" % (self._sign(request, session.keys), request.headers)
        signed = session.reads.get(request.key)
        if signed is None:
            if len(session.reads) >= _MOST_KEPT:
                session.reads.clear()
            signed = session.reads[request.key] = self._sign(request, session.keys)
        return b"%b%b\r\n" % (signed, request.headers)

    def _start_session(self, timeout: float) -> _Session:
        # Threads may do this side by side: a lock would make them wait out each other's deadlines.
        session = self._session.value = _Session(self.source.fetch(timeout))
        return session

    def _url(self, request: Request) -> SplitResult:
        # Every request goes to the host that serves the bucket's objects, making the bucket included.
        return self._base.build(
            method="GET",
            region=self.region,
            bucket_name=self.settings.bucket,
            object_name=request.key,
            query_params=dict(request.query or {}),
        )

    def _sign(self, request: Request, keys: Credentials | None) -> bytes:
        url = self._url(request)
        digest = _NOTHING
        if request.body:
            hasher = hashlib.sha256()
            for view in request.body:
                hasher.update(view)
            digest = hasher.hexdigest()
        now = datetime.fromtimestamp(time.time(), UTC)
        headers = {"Host": url.netloc, "x-amz-content-sha256": digest, "x-amz-date": f"{now:%Y%m%dT%H%M%SZ}"}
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
        return f"{request.method} {target} HTTP/1.1\r\n{lines}".encode("ascii")
