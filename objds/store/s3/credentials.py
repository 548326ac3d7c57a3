"""Where a store's keys come from, and how long they are kept."""

import math
import os
import re
import time
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from minio.credentials.credentials import Credentials

from objds.errors import ConfigError
from objds.process import PerProcess
from objds.store.outages import ProviderSilent
from objds.store.providers import GivenProvider
from objds.store.s3.profiles import Profile
from objds.store.settings import ANONYMOUS, IAM, BucketSettings
from objds.threads import DaemonPool

if TYPE_CHECKING:
    from objds.store.s3.chain import Issued

_HEADER_SAFE = re.compile(r"[ -~]*")
_EXPIRY_MARGIN = 10.0  # when minio's providers renew
_UNDATED_SECONDS = 120.0
_SSO_SETTINGS = {"sso_session", "sso_start_url"}
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class Lease:
    """Keys, or None for anonymous requests, and when to look again."""

    def __init__(self, keys: Credentials | None, until: float | None = None) -> None:
        self.keys = keys
        if until is None and keys and keys.expiration:
            until = keys.expiration.replace(tzinfo=UTC).timestamp() - _EXPIRY_MARGIN
        self.until = time.time() + _UNDATED_SECONDS if until is None else until


class KeySource:
    """Gives the current keys. Which source applies is settled here, so the environment may change later."""

    def __init__(self, settings: BucketSettings) -> None:
        self.profile = Profile(settings.profile)
        self._explicit_profile = bool(settings.profile)
        self._provider: GivenProvider | None = None
        self._wants_machine = False
        self._fixed: Lease | None = None
        self._lease: Lease | None = None  # crosses forks and pickles, so that workers needn't ask again
        self._refused: set[str] = set()
        self._fetching: PerProcess[Future[Lease]] = PerProcess()
        environment = os.environ.get
        if settings.access_key or settings.secret_key:
            keys = _keys(settings.access_key, settings.secret_key, settings.session_token, "arguments")
            self._fixed, self.origin = Lease(keys, math.inf), "access_key= and secret_key="
        elif settings.credentials == ANONYMOUS:
            self._fixed, self.origin = Lease(None, math.inf), 'credentials="anonymous"'
        elif settings.credentials == IAM:
            self._wants_machine, self.origin = True, 'credentials="iam"'
        elif settings.credentials is not None:
            self._provider, self.origin = GivenProvider(settings.credentials), "credentials="
        elif not settings.profile and environment("AWS_ACCESS_KEY_ID"):
            names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
            access_key, secret_key, token = map(environment, names)
            self._fixed = Lease(_keys(access_key, secret_key, token, "AWS_* variables"), math.inf)
            self.origin = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        else:
            self.origin = self._profile_origin

    def lease(self, timeout: float) -> Lease:
        if lease := self._current():
            return lease
        # On a thread, since providers have no deadline of their own. All callers wait for the same fetch, and so
        # does the next attempt if this one runs out of time.
        future = self._fetching.get(lambda: DaemonPool(1, "credentials").submit(self._renew))
        if not wait([future], timeout).done:
            raise ProviderSilent(f"{self.origin} gave no keys in time")
        return future.result()

    def distrust(self) -> None:
        if (lease := self._lease) and lease.keys:
            self._refused.add(lease.keys.access_key)
        self._lease = None
        if self._provider:
            self._provider.distrust()

    @property
    def _profile_origin(self) -> str:
        return f"the AWS profile {self.profile.name or 'default'!r}"

    def _current(self) -> Lease | None:
        lease = self._fixed or self._lease
        return lease if lease and time.time() < lease.until else None

    def _renew(self) -> Lease:
        try:
            lease = self._lease = self._current() or self._fetch()  # Another fetch may just have ended.
            return lease
        finally:
            self._fetching = PerProcess()

    def _fetch(self) -> Lease:
        if self._provider:
            found = self._provider.retrieve()
            _keys(found.access_key, found.secret_key, found.session_token, "keys from credentials=")
            return Lease(found)
        if self._wants_machine:
            from objds.store.s3.chain import from_machine  # botocore is slow to import

            return self._adopt(from_machine())
        full_config = self.profile.full_config()
        values = self.profile.values(full_config)
        plain = [
            values.get(f"aws_{name}") for name in ("access_key_id", "secret_access_key", "session_token")
        ]
        # Tools copy an SSO login's keys into its profile, where they may outlive the login, or go stale.
        is_stale = plain[0] in self._refused and _SSO_SETTINGS & values.keys()
        if any(plain) and "role_arn" not in values and not is_stale:
            return Lease(_keys(plain[0], plain[1], plain[2], f"settings of {self._profile_origin}"))
        if values or any(map(os.environ.get, _ROLE_VARIABLES)):
            from objds.store.s3.chain import from_profile

            if issued := from_profile(
                self.profile, full_config, self._explicit_profile, self._profile_origin
            ):
                return self._adopt(issued)
        return Lease(None)

    def _adopt(self, issued: "Issued") -> Lease:
        self.origin = issued.origin
        return Lease(_keys(*issued[:3], f"keys from {self.origin}", issued.expiration))


def _keys(
    access_key: str | None,
    secret_key: str | None,
    token: str | None,
    where: str,
    expiration: datetime | None = None,
) -> Credentials:
    if not access_key or not secret_key:
        absent = "secret key" if access_key else "access key"
        raise ConfigError(f"The {where} hold no {absent}. Give both keys, or neither.")
    if not _HEADER_SAFE.fullmatch(access_key + (token or "")) or not secret_key.isprintable():
        raise ConfigError(
            f"The {where} hold a line break or another character that no key has. Copy the keys again."
        )
    return Credentials(access_key, secret_key, token or None, expiration)
