"""Bare GETs and PUTs: URLs signed beforehand, kept-alive connections, no checksums and no retries."""

import base64
import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from isal import isal_zlib

THREADS = 8
OBJECT_BYTES = 16 * 2**20

_local = threading.local()


class Signed(NamedTuple):
    key: str
    size: int
    url: str


def get_range(item: Signed, offset: int, length: int) -> None:
    reply = _request("GET", item.url, 206, headers={"Range": f"bytes={offset}-{offset + length - 1}"})
    _require_size(item, len(reply.read()), length)


def download(items: list[Signed], folder: Path | None, threads: int = THREADS) -> None:
    """Into files under `folder`, or nowhere."""

    def one(item: Signed) -> None:
        reply, buffer, received = _request("GET", item.url, 200), memoryview(bytearray(2**20)), 0
        with ExitStack() as stack:
            if folder:
                (folder / item.key).parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(folder / item.key, "wb"))
            while count := reply.readinto(buffer):
                received += count
                if folder:
                    file.write(buffer[:count])
        _require_size(item, received, item.size)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one, items))


def fetch(items: list[Signed], buffers: list[memoryview]) -> None:
    def one(item: Signed, buffer: memoryview) -> None:
        _require_size(item, _request("GET", item.url, 200).readinto(buffer), item.size)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(one, items, buffers))


def upload(urls: list[str], bodies: list[memoryview], checked: bool = False) -> None:
    """If `checked`, each body carries a CRC32, which the server verifies."""

    def one(pair: tuple[str, memoryview]) -> None:
        url, body = pair
        headers = (
            {"x-amz-checksum-crc32": base64.b64encode(isal_zlib.crc32(body).to_bytes(4))} if checked else {}
        )
        _request("PUT", url, 200, body=body, headers=headers).read()

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(one, zip(urls, bodies, strict=True)))


def _request(method: str, url: str, status: int, **options) -> http.client.HTTPResponse:
    parts = urlsplit(url)
    if not hasattr(_local, "connection"):
        _local.connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    _local.connection.request(method, f"{parts.path}?{parts.query}", **options)
    reply = _local.connection.getresponse()
    if reply.status != status:
        raise OSError(f"{method} {parts.path} was answered with {reply.status}, not {status}.")
    return reply


def _require_size(item: Signed, received: int, expected: int) -> None:
    if received != expected:
        raise OSError(f"{item.key}: received {received:,} bytes of {expected:,}.")
