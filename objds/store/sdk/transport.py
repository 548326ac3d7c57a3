"""The HTTP layer below an SDK. Its faults pass through the SDK untouched, so that only objds retries."""

import io
import re
import sys
from functools import partial
from typing import Any, TypeVar

import requests
import urllib3
from requests.adapters import HTTPAdapter

from objds.store.network import socket_budget
from objds.store.outages import BadReply, Route, answered
from objds.store.pools import spreading
from objds.store.tls import TlsContext
from objds.store.transfers import traffic_to

_SEND = 2**18
_NO_TUNNEL = re.compile(r"Tunnel connection failed: (\d+)")  # http.client gives the status only as text.
_ASKED = re.compile(r"bytes=(\d+)-(\d+)")
_GIVEN = re.compile(r"bytes (\d+)-(-?\d+)/(\d+)")

S = TypeVar("S", bound=requests.Session)


class Lost(Exception):
    """No whole reply came. Of a type that no SDK catches."""

    def __init__(self, fault: BaseException) -> None:
        self.fault = fault


def routed(session: S, route: Route, ca_file: str | None) -> S:
    session.trust_env = False  # The route has what the environment says.
    adapter = _Adapter(route, ca_file)
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session


class _Adapter(HTTPAdapter):
    def __init__(self, route: Route, ca_file: str | None) -> None:
        self._route = route
        self._options: dict[str, Any] = {"blocksize": _SEND}
        if route.endpoint.startswith("https:"):
            self._options["ssl_context"] = TlsContext(ca_file)
        super().__init__(pool_maxsize=socket_budget())

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        super().init_poolmanager(*args, **options | self._options)
        spreading(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return super().proxy_manager_for(proxy, **options | self._options)

    def cert_verify(self, *args: Any, **options: Any) -> None:
        """The context checks certificates. requests would add certifi's to those that it trusts."""

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        proxy, handling = self._route.proxy, sys.exception()
        sent = request.copy()
        if isinstance(sent.body, bytes) and len(sent.body) > _SEND:
            sent.body = io.BytesIO(sent.body)  # Sent whole, all of it would have to go within one timeout.
        ask = partial(
            super().send, sent, True, options.get("timeout"), proxies={"all": proxy.url} if proxy else {}
        )
        lateness = traffic_to(self._route.endpoint).lateness
        try:
            reply = lateness.first_reply(ask, requests.Response.close) if _asked_range(request) else ask()
            answered.add(self._route.endpoint)
            with reply:
                _check_range(request, reply)
                body = reply.raw.read(decode_content=False)
        except BadReply as fault:
            raise Lost(fault) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause = _root_cause(error, handling)
            refused = _NO_TUNNEL.match(str(cause))
            raise Lost(proxy.tunnel_error(int(refused[1])) if proxy and refused else cause) from None
        headers = {name: value for name, value in reply.headers.items() if name.lower() == "content-encoding"}
        reply.raw = urllib3.HTTPResponse(io.BytesIO(body), headers, reply.status_code, preload_content=False)
        reply.request = request
        return reply


def _asked_range(request: requests.PreparedRequest) -> re.Match[str] | None:
    """Every download names a range."""
    return _ASKED.fullmatch(str(request.headers.get("x-ms-range") or request.headers.get("range")))


def _check_range(request: requests.PreparedRequest, reply: requests.Response) -> None:
    """SDKs take whatever comes for the range that they asked for."""
    asked = _asked_range(request)
    if not asked or reply.status_code >= 300:
        return
    first, last = map(int, asked.groups())
    length = reply.headers.get("content-length", "")
    if reply.status_code == 200 and length.isdecimal():
        reply.headers["Content-Range"] = f"bytes 0-{int(length) - 1}/{length}"
    given = _GIVEN.fullmatch(reply.headers.get("content-range", ""))
    if not given or int(given[1]) != first or int(given[2]) != min(last, int(given[3]) - 1):
        raise BadReply("the server ignored the range")


def _root_cause(error: BaseException, handling: BaseException | None) -> BaseException:
    """The socket's own error, from below the wrappers of requests and urllib3."""
    cause: BaseException | None = error
    while cause is not None and cause is not handling:
        if isinstance(cause, OSError) and not isinstance(cause, requests.RequestException):
            return cause
        cause = cause.__cause__ or cause.__context__
    return BadReply("the reply was cut short or malformed")
