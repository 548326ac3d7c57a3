"""Where a store's keys come from: arguments, the environment, profile files, or nowhere."""

import copy
import os
import re
from collections.abc import Callable
from typing import Any

import urllib3
from minio.credentials.credentials import Credentials
from minio.credentials.providers import IamAwsProvider, Provider

from objds.errors import AccessError, ConfigError, ObjdsError
from objds.process import PerProcess
from objds.store.s3.profiles import Profile
from objds.store.s3.settings import S3Settings
from objds.threads import DaemonPool

_HEADER_SAFE = re.compile(r"[ -~]*")
_PROVIDER_TIMEOUT = 10.0
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class ProviderAway(ConnectionError):
    """The service behind a provider gave no answer, for now."""


class ProviderSilent(ProviderAway, TimeoutError):
    """A provider took longer than one attempt may."""


class KeySource:
    """Gives the current keys. The environment is read once, so changing it affects only later stores."""

    def __init__(self, settings: S3Settings) -> None:
        self._given = portable(settings.credentials)
        self._provider: PerProcess[Provider] = PerProcess()
        self._profile = Profile(settings.profile)
        self._fixed: Credentials | None = None
        environment = os.environ.get
        if settings.access_key or settings.secret_key:
            self._fixed = _keys(settings.access_key, settings.secret_key, settings.session_token, "arguments")
            self._given = None
            self.origin = "access_key= and secret_key="
        elif self._given is not None:
            if not (self._given == "iam" or hasattr(self._given, "retrieve") or callable(self._given)):
                raise ConfigError(
                    'credentials= must be a minio Provider, a function that returns one, or "iam".'
                )
            self.origin = "credentials="
        elif not settings.profile and environment("AWS_ACCESS_KEY_ID"):
            names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
            access_key, secret_key, token = map(environment, names)
            self._fixed = _keys(access_key, secret_key, token, "AWS_* variables")
            self.origin = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        else:
            self.origin = f"the AWS profile {self._profile.name or 'default'!r}"

    def fetch(self, timeout: float) -> Credentials | None:
        """None means anonymous."""
        if self._fixed:
            return self._fixed
        if self._given is None:
            return self._from_profile()
        # On a thread, since providers have no deadline of their own.
        future = DaemonPool(1, "credentials").submit(self._from_provider)
        try:
            return future.result(timeout)
        except TimeoutError:
            raise ProviderSilent("credentials= gave no keys in time") from None

    def distrust(self) -> None:
        """Start afresh next time: providers hand out their keys until the stated expiry, even if revoked."""
        self._provider = PerProcess()
        self._given = _without_kept_keys(self._given)

    def _from_profile(self) -> Credentials | None:
        values = self._profile.read()
        keys = [values.get(f"aws_{name}") for name in ("access_key_id", "secret_access_key", "session_token")]
        if any(keys) and "role_arn" not in values:
            return _keys(keys[0], keys[1], keys[2], f"settings of {self.origin}")
        if self._profile.name:
            raise ConfigError(
                f"objds reads only plain keys from profiles, and {self.origin} has none. For SSO, roles or "
                "credential_process, use `aws configure export-credentials`, or pass credentials=."
            )
        return None

    def _from_provider(self) -> Credentials:
        try:
            found = self._provider.get(self._make_provider).retrieve()
            where = "keys from credentials="
            _keys(found.access_key, found.secret_key, found.session_token, where)
        except ObjdsError:
            raise
        except Exception as error:
            # Providers put tokens and passwords in URLs, and those in their messages.
            reason = re.sub(r"\?\S+", "", f"{type(error).__name__}: {error}")
            passing = isinstance(error, urllib3.exceptions.HTTPError | ConnectionError | TimeoutError)
            if passing or re.search(r"status code (5\d\d|429)", reason):
                raise ProviderAway(f"credentials= gave no keys ({reason})") from None
            raise AccessError(f"credentials= gave no keys ({reason}). Check its settings.") from None
        return found

    def _make_provider(self) -> Provider:
        if self._given == "iam":
            return _instance_role()
        made = hasattr(self._given, "retrieve") and not isinstance(self._given, type)
        provider: Provider = self._given if made else self._given()
        if not hasattr(provider, "retrieve"):
            raise ConfigError(f"credentials= returned a {type(provider).__name__}, not a minio Provider.")
        return provider


def _keys(access_key: str | None, secret_key: str | None, token: str | None, where: str) -> Credentials:
    if not access_key or not secret_key:
        absent = "secret key" if access_key else "access key"
        raise ConfigError(f"The {where} hold no {absent}. Give both keys, or neither.")
    if not _HEADER_SAFE.fullmatch(access_key + (token or "")) or not secret_key.isprintable():
        raise ConfigError(
            f"The {where} hold a line break or another character that no key has. Copy the keys again."
        )
    return Credentials(access_key, secret_key, token or None)


def _without_kept_keys(provider: Any) -> Any:
    if type(provider).__module__ != Provider.__module__:  # not one of minio's own
        return provider
    provider = copy.copy(provider)
    provider._credentials = None
    if hasattr(provider, "_providers"):  # a chain
        provider._provider = None
        provider._providers = [_without_kept_keys(link) for link in provider._providers]
    return provider


def _instance_role() -> Provider:
    endpoint = None
    if not any(map(os.environ.get, _ROLE_VARIABLES)):
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            raise ConfigError(
                'credentials="iam" needs the metadata service: unset AWS_EC2_METADATA_DISABLED.'
            )
        endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "").rstrip("/") or None
    http = urllib3.PoolManager(timeout=urllib3.Timeout(connect=1, read=_PROVIDER_TIMEOUT), retries=False)
    return IamAwsProvider(custom_endpoint=endpoint, http_client=http)


class _OwnHttp:
    """Stands in for a provider's `PoolManager`, with one of the same settings in each process."""

    def __init__(self, original: urllib3.PoolManager) -> None:
        self._options = {"timeout": _PROVIDER_TIMEOUT, "headers": original.headers}
        self._options |= original.connection_pool_kw
        self._manager: PerProcess[urllib3.PoolManager] = PerProcess()

    def _call(self, method: str) -> Callable[..., Any]:
        manager = self._manager.get(lambda: urllib3.PoolManager(**self._options))  # type: ignore[arg-type]
        return getattr(manager, method)  # type: ignore[no-any-return]

    def urlopen(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("urlopen")(*args, **kwargs)

    def request(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("request")(*args, **kwargs)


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
