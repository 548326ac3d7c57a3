"""Files on a web server that honours ranges. They can only be read, and no keys are ever sent."""

import copy
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NoReturn
from urllib.parse import quote, urljoin, urlsplit

import urllib3

from objds.errors import AccessError, StoreError
from objds.process import PerProcess
from objds.store.base import DEFAULT_TIMEOUT, Bytes, ObjectInfo, Range, Store
from objds.store.keys import check_key, check_range, missing, too_large, too_short, wrong_size
from objds.store.network import Proxies, chosen_ca_file, socket_budget
from objds.store.outages import BadReply, Route, answered
from objds.store.pools import spreading
from objds.store.ranges import WHOLE_BYTES, stream_in_ranges
from objds.store.retry import Patience, is_throttling
from objds.store.tls import TlsContext
from objds.store.transfers import Traffic, count_moved, traffic_to

_MOST_REDIRECTS = 5
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,20})-(\d{1,20})|\*)/(\d{1,20})")


class HttpStore(Store):
    """A read-only store on a web server. `may_follow` is called before each redirect, and raises to refuse it."""

    stream_memory = WHOLE_BYTES

    def __init__(
        self,
        server: str,
        timeout: float = DEFAULT_TIMEOUT,
        may_follow: Callable[[str, str], None] | None = None,
    ) -> None:
        self.timeout = timeout
        self._server, self._root, self._may_follow = server, "", may_follow
        self._ca_file, self._proxies = chosen_ca_file(), Proxies()
        self._pools: PerProcess[dict[str, Any]] = PerProcess()

    def child(self, path: str) -> "HttpStore":
        child = copy.copy(self)
        child._root += f"{check_key(path)}/" if path else ""
        return child

    def url(self, key: str = "") -> str:
        return f"{self._server}/{quote(self._root + key)}".rstrip("/")

    @property
    def identity(self) -> str:
        return self.url()

    @property
    def traffic(self) -> Traffic:
        return traffic_to(self._server)

    def get_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        def fetch(wanted: Range) -> bytes:
            key, offset, length = wanted
            check_range(key, offset, length)
            if not length:
                return b""
            info, data = self._get(key, offset, length)
            if info.size < offset + length:
                raise too_short(self.url(key), offset + length)
            return data

        found = self.traffic.on_threads(fetch, ranges)
        count_moved(sum(map(len, found)))
        return found

    def get_many(self, keys: Sequence[str], limit: int) -> list[bytes]:
        sizes = [self._get(key, 0, 1)[0].size for key in keys]
        for key, size in zip(keys, sizes, strict=True):
            if size > limit:
                raise too_large(self.url(key), size, limit)
        return self.get_ranges([Range(key, 0, size) for key, size in zip(keys, sizes, strict=True)])

    def stream(self, key: str, size: int, into: memoryview | None = None) -> Generator[Bytes, None, None]:
        def read(start: int, stop: int, target: memoryview | None) -> Generator[Bytes, None, None]:
            if start == stop:
                return
            info, data = self._get(key, start, stop - start)
            if info.size != size:
                raise wrong_size(self.url(key), info.size, size)
            if target:
                target[: len(data)] = data
            yield target[: len(data)] if target else data

        return stream_in_ranges(self.traffic, read, size, into)

    def stat(self, key: str) -> ObjectInfo | None:
        try:
            return self._get(key, 0, 1)[0]  # Not a HEAD, which would not show whether ranges work.
        except FileNotFoundError:
            return None

    def objects(self, folder: str, start_after: str = "") -> Iterator[ObjectInfo]:
        return iter(())

    def folders(self) -> Iterator[str]:
        return iter(())

    def _refuse_writing(self, *_: Any, **__: Any) -> NoReturn:
        raise StoreError(f"{self.url()} is on a web server, where objds only reads.")

    put = create = delete = prepare = _refuse_writing

    def _get(self, key: str, offset: int, length: int) -> tuple[ObjectInfo, bytes]:
        url, patience = self.url(check_key(key)), Patience(self.timeout)
        while True:
            try:
                ask = partial(self._follow, url, f"bytes={offset}-{offset + length - 1}", patience.stall)
                reply = self.traffic.lateness.first_reply(ask, _release)
                try:
                    if is_throttling(reply.status):
                        self.traffic.note_throttling()
                    return _read(reply, url, key, offset, length)
                finally:
                    _release(reply)
            except (urllib3.exceptions.HTTPError, BadReply) as fault:
                Route(self._server, None).outlast(_plain_fault(fault), f"read {url}", patience)

    def _follow(self, url: str, byte_range: str, stall: float) -> Any:
        at = url
        for _ in range(_MOST_REDIRECTS + 1):
            reply = self._pool_for(at).request(
                "GET",
                at,
                headers={"Range": byte_range, "Accept-Encoding": "identity"},
                retries=False,
                redirect=False,
                timeout=stall,
                preload_content=False,
                decode_content=False,
            )
            answered.add(self._server)
            if not (target := reply.get_redirect_location()):
                return reply
            _release(reply)
            before, at = at, urljoin(at, target)
            if not at.startswith(("https://", "https://" if before.startswith("https") else "http://")):
                raise StoreError(f"{url} redirects to an address that is not of the web, or is without TLS.")
            if self._may_follow:
                self._may_follow(url, re.split("[?#]", at)[0])
        raise StoreError(f"{url} redirects more than {_MOST_REDIRECTS} times.")

    def _pool_for(self, url: str) -> Any:
        parts, pools = urlsplit(url), self._pools.get(dict)
        if (name := f"{parts.scheme}://{parts.netloc}") not in pools:
            secure = parts.scheme == "https"
            options: dict[str, Any] = {"maxsize": socket_budget()}
            if secure:
                options["ssl_context"] = TlsContext(self._ca_file)
            if proxy := self._proxies.for_host(parts.netloc, secure):
                header, _, login = proxy.authorization.strip().partition(": ")
                headers = {header: login} if login else None
                pools[name] = urllib3.ProxyManager(f"http://{proxy.host}", proxy_headers=headers, **options)
            else:
                pools[name] = spreading(urllib3.PoolManager(**options))
        return pools[name]


def _release(reply: Any) -> None:
    if not reply.isclosed():
        reply.close()
    reply.release_conn()


def _read(reply: Any, url: str, key: str, offset: int, length: int) -> tuple[ObjectInfo, bytes]:
    """The bytes are fewer than asked for only where the file ends."""
    headers, status = reply.headers, reply.status
    if status in (404, 410):
        raise missing(url)
    if status in (401, 403):
        raise AccessError(f"{url} is refused (HTTP {status}). objds sends no keys to web servers.")
    if status in (408, 429) or status >= 500:
        raise BadReply(f"the reply has status {status}")
    stated = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    if status == 200 and not offset and headers.get("Content-Length") == str(length):
        stated = _CONTENT_RANGE.fullmatch(f"bytes 0-{length - 1}/{length}")
    elif status not in (206, 416) or not stated or headers.get("Content-Encoding", "identity") != "identity":
        raise StoreError(
            f"The server of {url} doesn't honour ranges (HTTP {status}). Download the file instead."
        )
    assert stated
    size, data, modified = int(stated[3]), b"", 0.0
    if status != 416:
        stop = min(offset + length, size)
        if stated.group(1, 2) != (str(offset), str(stop - 1)):
            raise BadReply("the server sent another range")
        if len(data := reply.read(stop - offset + 1)) != stop - offset:
            raise BadReply("the reply was cut short")
    elif offset < size:
        raise BadReply("the server refused a range within the file")
    with suppress(ValueError):
        modified = parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()
    return ObjectInfo(key, size, modified, headers.get("ETag") or headers.get("Last-Modified", "")), data


def _plain_fault(fault: BaseException) -> BaseException:
    """urllib3 wraps the system's error, which tells an absent server from a slow one."""
    causes = (fault.__cause__, *fault.args)
    if isinstance(fault, urllib3.exceptions.ReadTimeoutError):
        return TimeoutError()
    return next((one for one in causes if isinstance(one, OSError)), BadReply(type(fault).__name__))
