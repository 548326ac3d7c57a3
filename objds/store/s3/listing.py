"""Lists one folder of a bucket, page by page."""

from collections.abc import Iterator

from minio.datatypes import Object, parse_list_objects
from urllib3 import HTTPResponse

from objds.store.outages import BadReply
from objds.store.retry import Patience
from objds.store.s3.client import Client, read_body
from objds.store.s3.connection import Connection
from objds.store.s3.refusals import Refusal
from objds.store.s3.signer import Request

PAGE_SIZE = 1000


def list_entries(
    client: Client, prefix: str, timeout: float, start_after: str = "", page_size: int | None = None
) -> Iterator[Object]:
    """The objects and folders whose names continue `prefix` with no further `/`."""
    query = {"list-type": "2", "prefix": prefix, "delimiter": "/", "encoding-type": "url"}
    query["max-keys"] = str(page_size or PAGE_SIZE)
    position = {"start-after": start_after} if start_after else {}
    while True:
        request = Request("GET", "", query=query | position)
        entries, token = client.call(request, _read_page, Patience(timeout))
        # A page has no checksum, and a changed name outside the range asked for would be dropped unseen.
        if not all(_is_within(entry, prefix, start_after) for entry in entries):
            entries, token = client.call(request, _read_page, Patience(timeout))
        yield from entries
        if token is None:
            return
        position = {"continuation-token": token}


def _is_within(entry: Object, prefix: str, start_after: str) -> bool:
    name = entry.object_name or ""
    return name.startswith(prefix) and (entry.is_dir or name > start_after)


def _read_page(reply: Connection, request: Request) -> tuple[list[Object], str | None]:
    body = read_body(reply, request)
    if (
        b"<ListBucketResult" not in body[:1000] and b"</ListBucketResult>" not in body[-100:]
    ):  # a web page, say
        raise Refusal(reply, request, body)
    try:
        entries, more, token, _ = parse_list_objects(HTTPResponse(body))
    except (SyntaxError, ValueError) as error:
        raise BadReply("the listing is malformed") from error
    if more and (not token or token == (request.query or {}).get("continuation-token")):
        raise BadReply("the listing doesn't advance")
    return entries, token if more else None
