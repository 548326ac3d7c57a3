"""Bare GETs: URLs signed beforehand, kept-alive connections, no checksums and no retries."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

THREADS = 8

_local = threading.local()


class Signed(NamedTuple):
    key: str
    size: int
    url: str


def get_range(item: Signed, offset: int, length: int) -> None:
    reply = _get(item, 206, headers={"Range": f"bytes={offset}-{offset + length - 1}"})
    _require_size(item, len(reply.read()), length)


def download(items: list[Signed], folder: Path, threads: int = THREADS) -> None:
    def one(item: Signed) -> None:
        reply, buffer, received = _get(item, 200), memoryview(bytearray(2**20)), 0
        (folder / item.key).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / item.key, "wb") as file:
            while count := reply.readinto(buffer):
                received += file.write(buffer[:count])
        _require_size(item, received, item.size)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one, items))


def _get(item: Signed, status: int, **options) -> http.client.HTTPResponse:
    parts = urlsplit(item.url)
    if not hasattr(_local, "connection"):
        _local.connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    _local.connection.request("GET", f"{parts.path}?{parts.query}", **options)
    reply = _local.connection.getresponse()
    if reply.status != status:
        raise OSError(f"GET {parts.path} was answered with {reply.status}, not {status}.")
    return reply


def _require_size(item: Signed, received: int, expected: int) -> None:
    if received != expected:
        raise OSError(f"{item.key}: received {received:,} bytes of {expected:,}.")
