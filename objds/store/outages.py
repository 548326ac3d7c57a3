"""Faults on the way to a server: which are worth waiting out, and what to say when the wait is over."""

import errno
import re
import socket
import ssl
from dataclasses import dataclass

from objds.errors import ObjdsError, StoreError, UnavailableError
from objds.store.network import Proxy
from objds.store.retry import Patience

_FIRST_CONTACT_SECONDS = 2.0
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EADDRNOTAVAIL)
_NOT_TLS = {"WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG"}

answered: set[str] = set()
"""Endpoints known to exist, which are worth waiting for. Forked children inherit the knowledge."""


class BadReply(Exception):
    """The reply was cut short, malformed, or not what was asked for."""


class NotHttp(BadReply):
    """The other end speaks another protocol."""


class ProviderFault(ConnectionError):
    """The service that issues keys gave none, for now."""


class ProviderBusy(ProviderFault):
    """It answered, with a throttle or an error of its own."""


class ProviderAway(ProviderFault):
    """It gave no answer."""


class ProviderSilent(ProviderAway, TimeoutError):
    """It took longer than one attempt may."""


@dataclass(frozen=True)
class Route:
    endpoint: str
    proxy: Proxy | None

    def outlast(self, fault: BaseException, action: str, patience: Patience, at_least: float = 0.0) -> None:
        """Pause before another attempt at `action`, such as "read s3://bucket/key", or raise."""
        known = self.endpoint in answered
        if error := self._explain_handshake(fault, known):
            raise error from None
        absent = not known and _nobody_there(fault)
        gave_up = absent and patience.waited() > _FIRST_CONTACT_SECONDS
        if not gave_up and patience.pause(isinstance(fault, TimeoutError), at_least):
            return
        reason = str(fault) or "timed out"
        if isinstance(fault, ProviderFault):
            cause = f"{reason}. Check that its service can be reached."
        elif absent and self.proxy:
            cause = f"nothing answers at the proxy {self.proxy.host} ({reason}).{self.proxy_advice}"
        elif absent:
            cause = (
                f"nothing answers at {self.endpoint} ({reason}). Check the endpoint, and that the server is "
                "running. If a folder was meant, start it with ./ or /."
            )
        else:
            cause = (
                f"{self.endpoint} gave no proper answer within {patience.timeout:g} s (last: {reason}). "
                f"Check the server and the network, or raise timeout=.{self.proxy_advice}"
            )
        raise UnavailableError(f"Can't {action}: {cause}") from None

    @property
    def proxy_advice(self) -> str:
        if self.proxy is None:
            return ""
        variable = f"{self.endpoint.partition(':')[0].upper()}_PROXY"
        return f" Requests go through {self.proxy.host}: check {variable}, or add the server to NO_PROXY."

    def _explain_handshake(self, fault: BaseException, known: bool) -> ObjdsError | None:
        """The error for a connection's failure, if it comes of the settings and no retry can help."""
        host = self.endpoint.partition("://")[2]
        if isinstance(fault, ssl.SSLCertVerificationError):
            return StoreError(
                f"The certificate of https://{host} can't be trusted: {fault.verify_message}. Use the host "
                "name that it was issued for; for a private CA, name its PEM file in ca_file= or SSL_CERT_FILE."
            )
        if isinstance(fault, ssl.SSLError) and getattr(fault, "reason", None) in _NOT_TLS and not known:
            return StoreError(f"{host} doesn't speak TLS. Use the endpoint http://{host}.")
        if isinstance(fault, NotHttp) and not known:
            return StoreError(
                f"{host} doesn't answer in HTTP. Check the port; if it expects TLS, use https://{host}."
            )
        return None


def printable(text: str) -> str:
    """The start of another program's message, on one line."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:300]).strip()


def without_secrets(error: BaseException) -> str:
    """SDKs put tokens and passwords in URLs, and those in their messages."""
    return printable(re.sub(r"\?\S+|(?<=://)[^/\s]+@", "", f"{type(error).__name__}: {error}"))


def _nobody_there(fault: BaseException) -> bool:
    absent = isinstance(fault, ConnectionRefusedError | socket.gaierror | ProviderAway)
    return absent or getattr(fault, "errno", None) in _NO_ROUTE
