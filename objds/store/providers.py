"""minio's credential providers, as `credentials=` takes them: made safe to fork, pickle and retry."""

import copy
import re
from typing import Any

import urllib3
from minio.credentials.credentials import Credentials
from minio.credentials.providers import Provider

from objds.errors import AccessError, ConfigError, ObjdsError
from objds.process import PerProcess
from objds.store.outages import ProviderAway, ProviderBusy, without_secrets
from objds.store.retry import THROTTLING_CODES

PROVIDER_TIMEOUT = 10.0
_PASSING_CODES = THROTTLING_CODES | {"IDPCommunicationError"}


def is_throttle(status: int, code: str) -> bool:
    return status >= 500 or status == 429 or code in _PASSING_CODES


class GivenProvider:
    """A provider, or a function or class that makes one in each process."""

    def __init__(self, given: Any) -> None:
        if not (hasattr(given, "retrieve") or callable(given)):
            raise ConfigError(
                'credentials= must be a minio Provider, a function that returns one, "iam" or "anonymous".'
            )
        self._given = portable(given)
        self._provider: PerProcess[Provider] = PerProcess()

    def retrieve(self) -> Credentials:
        try:
            return self._provider.get(self._make).retrieve()
        except ObjdsError:
            raise
        except Exception as error:
            failure = f"credentials= gave no keys ({without_secrets(error)})"
            if isinstance(error, _Throttled):
                raise ProviderBusy(failure) from None
            if isinstance(error, urllib3.exceptions.HTTPError | ConnectionError | TimeoutError):
                raise ProviderAway(failure) from None
            raise AccessError(f"{failure}. Check its settings.") from None

    def distrust(self) -> None:
        """Start afresh next time: providers hand out their keys until the stated expiry, even if revoked."""
        self._provider = PerProcess()
        self._given = _without_kept_keys(self._given)

    def _make(self) -> Provider:
        made = hasattr(self._given, "retrieve") and not isinstance(self._given, type)
        provider: Provider = self._given if made else portable(self._given())
        if not hasattr(provider, "retrieve"):
            raise ConfigError(f"credentials= returned a {type(provider).__name__}, not a minio Provider.")
        return provider


def _without_kept_keys(provider: Any) -> Any:
    if type(provider).__module__ != Provider.__module__:  # not one of minio's own
        return provider
    provider = copy.copy(provider)
    provider._credentials = None
    if hasattr(provider, "_providers"):  # a chain
        provider._provider = None
        provider._providers = [_without_kept_keys(link) for link in provider._providers]
    return provider


class _Throttled(ValueError):
    """A `ValueError`, on which a chain of providers tries its next."""


class _OwnHttp:
    """Stands in for a provider's `PoolManager`, with one of the same settings in each process."""

    def __init__(self, original: urllib3.PoolManager) -> None:
        self._options = {"timeout": PROVIDER_TIMEOUT, "headers": original.headers}
        self._options |= original.connection_pool_kw
        self._manager: PerProcess[urllib3.PoolManager] = PerProcess()

    def _own(self) -> urllib3.PoolManager:
        return self._manager.get(lambda: urllib3.PoolManager(**self._options))  # type: ignore[arg-type]

    def urlopen(self, *args: Any, **kwargs: Any) -> Any:
        reply = self._own().urlopen(*args, **kwargs)
        if reply.status >= 400:
            code = re.search(rb"<Code>(\w+)", reply.data)
            if is_throttle(reply.status, code[1].decode() if code else ""):
                raise _Throttled(f"HTTP {reply.status}")
        return reply

    def request(self, *args: Any, **kwargs: Any) -> Any:
        return self._own().request(*args, **kwargs)


def portable(value: Any) -> Any:
    """A `credentials=` value that can cross a fork or a pickle: minio's providers hold sockets and locks."""
    if type(value) is urllib3.PoolManager:
        return _OwnHttp(value)
    if type(value) is list and value and all(isinstance(item, Provider) for item in value):
        items = [portable(item) for item in value]
        return items if any(new is not old for new, old in zip(items, value, strict=True)) else value
    if isinstance(value, Provider):
        changed = {name: new for name, old in vars(value).items() if (new := portable(old)) is not old}
        if changed:
            value = copy.copy(value)
            vars(value).update(changed)
    return value
