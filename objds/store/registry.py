"""The kinds of bucket, by the scheme of their URLs. Each is imported on first use, since SDKs are slow to."""

from objds.store.bucket import Kind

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
    """The kind of bucket at a location. None for a folder, and for a scheme that no store has."""
    scheme, is_url, _ = location.partition("://")
    return KINDS.get(scheme.lower()) if is_url else None
