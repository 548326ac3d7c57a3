"""Uploads straight from the caller's buffers, in one request or in parts."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from xml.sax.saxutils import escape

from isal import isal_zlib

from objds.errors import ObjdsError
from objds.store.base import Bytes
from objds.store.outages import BadReply
from objds.store.parts import in_parts, send_parts, size_of
from objds.store.retry import Patience
from objds.store.s3.client import Client, read_body
from objds.store.s3.connection import Connection
from objds.store.s3.refusals import Refusal, xml_text
from objds.store.s3.signer import CRC32_HEADER, Request
from objds.store.transfers import count_moved, traffic_to

_ABORT_SECONDS = 1.0
_LEAST_CRC32_BYTES = 2**20


def upload(client: Client, key: str, parts: Sequence[Bytes], part_size: int | None, timeout: float) -> None:
    with in_parts(parts, part_size) as groups:
        if len(groups) > 1:
            _upload_parts(client, key, groups, timeout)
            return
        if not _upload_with_crc32(client, key, groups[0], timeout):
            client.call(Request("PUT", key, body=groups[0]), read_body, Patience(timeout))
        count_moved(size_of(groups[0]))


def _upload_with_crc32(client: Client, key: str, body: list[memoryview], timeout: float) -> bool:
    """Whether the server confirmed the checksum. SHA-256 takes twenty times as long, at both ends."""
    if not client.checks_crc32 or size_of(body) < _LEAST_CRC32_BYTES:
        return False
    crc32 = 0
    for view in body:
        crc32 = isal_zlib.crc32(view, crc32)
    request = Request("PUT", key, body=body, crc32=base64.b64encode(crc32.to_bytes(4)).decode())
    with suppress(Refusal):  # A bucket's policy may forbid unsigned bodies.
        if client.call(request, _read_crc32, Patience(timeout)) == request.crc32:
            return True
    client.checks_crc32 = False
    return False


def _upload_parts(client: Client, key: str, parts: list[list[memoryview]], timeout: float) -> None:
    size = sum(map(size_of, parts))
    start = Request("POST", key, query={"uploads": ""})
    this_upload = {"uploadId": client.call(start, _read_upload_id, Patience(timeout))}

    def send(index: int, part: list[memoryview]) -> str:
        request = Request("PUT", key, query=this_upload | {"partNumber": str(index + 1)}, body=part)
        tag = client.call(request, _read_tag, Patience(timeout))
        return f"<Part><PartNumber>{index + 1}</PartNumber><ETag>{escape(tag)}</ETag></Part>"

    try:
        listed = send_parts(traffic_to(client.settings.endpoint), parts, send)
        body = f"<CompleteMultipartUpload>{''.join(listed)}</CompleteMultipartUpload>".encode()
        _complete(client, Request("POST", key, query=this_upload, body=[memoryview(body)]), size, timeout)
    except BaseException:
        # Parts cost money and no listing shows them. Briefly, so that Ctrl-C stays prompt.
        with suppress(ObjdsError, Refusal):
            client.call(Request("DELETE", key, query=this_upload), read_body, Patience(_ABORT_SECONDS))
        raise


def _complete(client: Client, request: Request, size: int, timeout: float) -> None:
    patience = Patience(timeout)
    try:
        client.call(request, _read_completion, patience)
    except Refusal as refusal:
        # The upload is gone if an earlier attempt completed it and lost its reply.
        if not (refusal.code == "NoSuchUpload" and patience.retried):
            raise
        if client.call(Request("HEAD", request.key, expect=(404,)), _read_size, Patience(timeout)) != size:
            raise


def _read_upload_id(reply: Connection, request: Request) -> str:
    if upload_id := xml_text(read_body(reply, request).decode(errors="replace"), "UploadId"):
        return upload_id
    raise BadReply("the reply names no upload")


def _read_crc32(reply: Connection, request: Request) -> str:
    read_body(reply, request)
    return (reply.header(CRC32_HEADER.encode()) or b"").decode("latin-1")


def _read_tag(reply: Connection, request: Request) -> str:
    read_body(reply, request)
    if tag := reply.header(b"etag"):
        return tag.decode("latin-1")
    raise BadReply("the reply has no ETag")


def _read_completion(reply: Connection, request: Request) -> None:
    body = read_body(reply, request)
    if b"<Error>" in body:  # S3 sends its 200 before it knows the outcome
        raise Refusal(reply, request, body)
    if b"<CompleteMultipartUploadResult" not in body:
        raise BadReply("the reply doesn't confirm the upload")


def _read_size(reply: Connection, request: Request) -> int | None:
    read_body(reply, request)
    return reply.length if reply.status == 200 else None
