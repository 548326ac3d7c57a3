"""What the stores on a server have in common: a root below a bucket, and a create that may be repeated."""

import copy
import importlib
import re
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self, SupportsIndex

from objds.errors import ConfigError, IntegrityError, NotFoundError, import_extra
from objds.store.base import DEFAULT_TIMEOUT, Store
from objds.store.keys import check_key
from objds.store.outages import answered
from objds.store.retry import Patience
from objds.store.secrecy import is_being_sent
from objds.store.settings import BucketSettings
from objds.store.transfers import Traffic, traffic_to

_CREATE_ATTEMPTS = 3


class Kind(NamedTuple):
    scheme: str
    store: str
    """The store's class, as `module.Class`."""
    settings: frozenset[str]
    """The optional fields of `BucketSettings` that it heeds."""
    bucket_pattern: str
    bucket_rule: str
    extra: str = ""
    packages: tuple[str, ...] = ()
    account_in_path: bool = False
    """An endpoint may end in `/account`."""

    def load(self) -> "type[BucketStore]":
        module, _, name = self.store.rpartition(".")
        for package in self.packages:
            import_extra(package, self.extra, f"A location on {self.scheme}://")
        store: type[BucketStore] = getattr(importlib.import_module(module), name)
        return store

    def check_bucket(self, bucket: object) -> str:
        if not isinstance(bucket, str) or not re.fullmatch(self.bucket_pattern, bucket, re.ASCII):
            raise ConfigError(f"{bucket!r:.80} can't name a bucket: use {self.bucket_rule}.")
        return bucket


class BucketStore(Store):
    kind: ClassVar[Kind]

    def __init__(self, settings: BucketSettings, prefix: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.settings = settings
        self.timeout = timeout
        self._bucket = self.kind.check_bucket(settings.bucket)
        self._root = as_folder(prefix)

    @classmethod
    @abstractmethod
    def default_endpoint(cls, profile: str | None, access_key: str | None) -> str:
        """Where a bucket is when no endpoint is given. Makes no request."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.identity!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Only a worker gets the keys and tokens that the store has found. A file gets its settings."""
        if is_being_sent():
            return super().__reduce_ex__(protocol)
        return type(self), (self.settings, self._root, self.timeout)

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        # A worker that starts during an outage should wait as its parent would.
        return vars(self), self.settings.endpoint in answered

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        if state[1]:
            answered.add(self.settings.endpoint)

    def child(self, path: str) -> Self:
        child = copy.copy(self)
        child._root += f"{check_key(path)}/" if path else ""
        return child

    def url(self, key: str = "") -> str:
        return self._url(self._root + key).rstrip("/")

    @property
    def identity(self) -> str:
        return f"{self.settings.endpoint.lower()}/{self._bucket}/{self._root}".rstrip("/")

    @property
    def traffic(self) -> Traffic:
        return traffic_to(self.settings.endpoint)

    def create(self, key: str, data: bytes) -> bool:
        patience = Patience(self.timeout)
        for _ in range(_CREATE_ATTEMPTS):
            if self._put_if_absent(key, data, patience):
                return True
            if not patience.retried:
                return False
            try:
                return self.get(key, len(data)) == data
            except IntegrityError:  # longer than ours
                return False
            except NotFoundError:  # deleted since
                continue
        return False

    @abstractmethod
    def _put_if_absent(self, key: str, data: bytes, patience: Patience) -> bool:
        """Create an object. False if the key is taken, perhaps by an earlier attempt of this call."""

    def _full(self, key: str) -> str:
        return self._root + check_key(key)

    def _url(self, name: str) -> str:
        return f"{self.kind.scheme}://{self._bucket}/{name}"


def as_folder(path: str) -> str:
    path = path.strip("/")
    return f"{check_key(path)}/" if path else ""
