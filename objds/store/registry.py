"""The kinds of bucket, by the scheme of their URLs. Each is imported on first use, since SDKs are slow to."""

import importlib
import re
from typing import TYPE_CHECKING, NamedTuple

from objds.errors import ConfigError, import_extra

if TYPE_CHECKING:
    from objds.store.bucket import BucketStore


class Kind(NamedTuple):
    scheme: str
    store: str
    """`module.Class`."""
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
            import_extra(package, self.extra, f"A {self.scheme}:// location")
        store: type[BucketStore] = getattr(importlib.import_module(module), name)
        return store

    def check_bucket(self, bucket: object) -> str:
        if not isinstance(bucket, str) or not re.fullmatch(self.bucket_pattern, bucket, re.ASCII):
            raise ConfigError(f"{bucket!r:.80} can't name a bucket: use {self.bucket_rule}.")
        return bucket


_COMMON = frozenset({"session_token", "credentials", "ca_file"})
_KEYS = {"access_key", "secret_key"}

S3 = Kind(
    "s3",
    "objds.store.s3.store.S3Store",
    _COMMON | _KEYS | {"profile", "region", "addressing", "requester_pays", "kms_key"},
    # Wider than AWS allows for a new bucket: old ones, and Ceph's `tenant:bucket`.
    r"(?:[\w.-]{0,63}:)?[A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9]",
    "3 or more letters, digits, '.', '-' and '_', with 'tenant:' in front if it has a tenant",
)
AZURE = Kind(
    "az",
    "objds.store.azure.AzureStore",
    _COMMON | _KEYS,
    r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]",
    "the container's name, 3 to 63 lower-case letters, digits and '-'",
    extra="azure",
    packages=("azure.storage.blob", "azure.identity"),
    account_in_path=True,
)
GOOGLE = Kind(
    "gs",
    "objds.store.gcs.GcsStore",
    _COMMON | {"requester_pays", "kms_key"},
    r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]",
    "3 or more lower-case letters, digits, '.', '-' and '_'",
    extra="gcs",
    packages=("google.cloud.storage",),
)

KINDS = {kind.scheme: kind for kind in (S3, AZURE, GOOGLE)}
SCHEMES = ", ".join(f"{scheme}://" for scheme in KINDS)


def kind_of(location: str) -> Kind | None:
    """None for a folder, and for a scheme that no store has."""
    scheme, is_url, _ = location.partition("://")
    return KINDS.get(scheme.lower()) if is_url else None
