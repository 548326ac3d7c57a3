"""What a server's refusals mean, and how to tell the user."""

import html
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from objds.errors import AccessError, NotFoundError, ObjdsError, StoreError
from objds.store.keys import archived, missing
from objds.store.outages import BadReply, Route, printable
from objds.store.retry import THROTTLING_CODES, asked_wait, is_passing, is_throttling
from objds.store.s3.connection import Connection
from objds.store.s3.signer import Request, Signer

_BODY_LIMIT = 2**16
_PASSING_CODES = THROTTLING_CODES | {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "RequestTimeoutException",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_EXPIRED = {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
_WRONG_KEYS = {
    "InvalidAccessKeyId": "doesn't know the access key",
    "SignatureDoesNotMatch": "refused the secret key",
}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "InvalidRegion"}
_ARCHIVED = "InvalidObjectState"
_ACTIONS = {"GET": "read", "HEAD": "read", "DELETE": "delete"}
_WANTS_VIRTUAL_HOST = {"PathStyleRequestNotAllowed", "SecondLevelDomainForbidden"}
_MAY_WANT_CHECKSUM = {"InvalidRequest", "MissingContentMD5"}


def xml_text(body: str, tag: str) -> str:
    start = body.find(f"<{tag}>")
    return "" if start < 0 else html.unescape(body[start + len(tag) + 2 :].partition("<")[0])


def _what_arrives(reply: Connection) -> bytes:
    """An error's body, as far as it comes. A server that hasn't read the request may reset right after sending it."""
    rest = body = memoryview(bytearray(_BODY_LIMIT))
    with suppress(BadReply, ConnectionError):
        while rest and (count := reply.read_into(rest)):
            rest = rest[count:]
    return bytes(body[: len(body) - len(rest)])


class Refusal(Exception):
    """An error reply. Only its code and message are kept: the rest can echo a session token."""

    def __init__(self, reply: Connection, request: Request, body: bytes | None = None) -> None:
        text = (_what_arrives(reply) if body is None else body).decode(errors="replace")

        def header(name: bytes) -> str:
            return (reply.header(name) or b"").decode("latin-1")

        self.request = request
        self.status = reply.status
        self.code = printable(xml_text(text, "Code") or header(b"x-minio-error-code"))
        self.region = printable(header(b"x-amz-bucket-region") or xml_text(text, "Region"))
        self.wants_tls = self.status == 400 and bool(re.search("HTTP request .{0,20}HTTPS", text))
        self.wants_tls |= 300 <= self.status < 400 and header(b"location").startswith("https:")
        self.retry_after = asked_wait(header(b"retry-after"))
        self.date = header(b"date")
        message = printable(xml_text(text, "Message"))
        super().__init__(f"HTTP {self.status} {self.code}".strip() + (f": {message}" if message else ""))

    @property
    def passing(self) -> bool:
        return is_passing(self.status) or (self.status < 500 and self.code in _PASSING_CODES)

    @property
    def throttling(self) -> bool:
        return is_throttling(self.status, self.code)

    @property
    def stale_signature(self) -> bool:
        """Whether fresh keys or a fresh signature could help."""
        return self.code in _EXPIRED or self.code in _WRONG_KEYS or self.code == "RequestTimeTooSkewed"

    @property
    def wrong_region(self) -> bool:
        return bool(self.region) and (self.code in _WRONG_REGION or self.status in (301, 307))

    @property
    def wants_virtual_host(self) -> bool:
        return self.code in _WANTS_VIRTUAL_HOST

    @property
    def may_want_checksum(self) -> bool:
        """How a bucket with Object Lock refuses an upload without one. The code has other uses too."""
        return self.request.method == "PUT" and self.code in _MAY_WANT_CHECKSUM

    @property
    def denied(self) -> bool:
        has_other_cause = self.stale_signature or self.wants_virtual_host or self.code == _ARCHIVED
        return self.status in (401, 403) and not has_other_cause


def describe(request: Request, bucket: str) -> str:
    """Such as "read s3://bucket/key"."""
    if request.query and "list-type" in request.query:
        return f"list s3://{bucket}/{request.query['prefix']}"
    return f"{_ACTIONS.get(request.method, 'write')} s3://{bucket}/{request.key}"


def explain(refusal: Refusal, signer: Signer) -> ObjdsError:
    settings, code, keys = signer.settings, refusal.code, signer.source.origin
    server = settings.endpoint
    cannot = f"Can't {describe(refusal.request, settings.bucket)}"
    if code == "NoSuchKey":
        return missing(f"s3://{settings.bucket}/{refusal.request.key}")
    if code == _ARCHIVED:
        return archived(f"s3://{settings.bucket}/{refusal.request.key}", code)
    if code == "NoSuchBucket":
        return NotFoundError(f"{server} has no bucket {settings.bucket!r}. Check bucket= and the endpoint.")
    if signer.origin.proxy and not refusal.code and refusal.status in (401, 403, 407):
        advice = Route(server, signer.origin.proxy).proxy_advice
        return AccessError(f"{cannot}: the proxy or {server} answered {refusal}.{advice}")
    if refusal.wants_virtual_host:
        return StoreError(
            f"{cannot}: {server} wants the bucket in the host's name ({refusal.code}). Leave addressing= out, "
            "and use a host name and a bucket of a-z, 0-9 and '-'."
        )
    if refusal.wants_tls and not settings.secure:
        return StoreError(f"{cannot}: {settings.host} expects TLS. Use the endpoint https://{settings.host}.")
    if refusal.wrong_region:
        return StoreError(
            f"{cannot}: the bucket is in region {refusal.region!r}, not {signer.region!r}. "
            "Correct region=, or leave it out."
        )
    if code == "RequestTimeTooSkewed":
        return AccessError(f"{cannot}: this machine's clock {_skew(refusal.date)} {server}'s. Set the clock.")
    if code in _WRONG_KEYS:
        return AccessError(
            f"{cannot}: {server} {_WRONG_KEYS[code]} ({code}). The keys are wrong or have expired: "
            f"check {keys}."
        )
    if code in _EXPIRED:
        return AccessError(
            f"{cannot}: the session token from {keys} has expired or is wrong ({code}). Get new keys, "
            "or pass credentials= a provider that renews them."
        )
    if refusal.denied and signer.anonymous:
        return AccessError(
            f"{cannot}: no keys were found, and {server} denies anonymous access. Pass access_key= and "
            "secret_key=, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE. A config that "
            "was saved or pickled to a file holds no keys. An EC2 instance's role is used only with "
            'credentials="iam" or --iam.'
        )
    if refusal.denied:
        return AccessError(
            f"{cannot}: the keys from {keys} lack the rights ({refusal}). Check the bucket and prefix, "
            f"or ask the administrator of {server} for access. A bucket that bills its readers needs "
            "requester_pays=True, and one that demands a KMS key kms_key=."
        )
    if code.startswith(("KMS.", "kms:")):
        return StoreError(
            f"{cannot}: {server} can't use the KMS key ({refusal}). Check kms_key= and its policy."
        )
    if refusal.status == 507 or "Quota" in code:
        return StoreError(f"{cannot}: {server} is full ({refusal}). Free some space, then try again.")
    if refusal.status == 501 and b"If-None-Match" in refusal.request.headers:
        return StoreError(
            f"{cannot}: {server} has no create-if-absent ({refusal}). If only one process writes at a time, "
            "pass single_writer=True or --single-writer."
        )
    return StoreError(
        f"{cannot}: {server} answered {refusal}. Check that this endpoint is the store's S3 API."
    )


def _skew(date: str) -> str:
    try:
        ahead = time.time() - parsedate_to_datetime(date).timestamp()
    except ValueError:
        return "is too far from"
    return f"is {abs(ahead) / 60:.0f} minutes {'ahead of' if ahead > 0 else 'behind'}"
