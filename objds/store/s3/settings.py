"""How to reach one bucket."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class S3Settings:
    host: str
    """`host` or `host:port`."""
    secure: bool
    bucket: str
    region: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    credentials: Any = field(default=None, repr=False)
    """A minio `Provider`, a picklable callable that returns one, or `"iam"`."""
    profile: str | None = None
    ca_file: str | None = None

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.host}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"credentials": portable_credentials(self.credentials)}


def portable_credentials(credentials: Any) -> Any:
    """`credentials` in a form that pickles, which minio's own providers don't."""
    if not hasattr(credentials, "retrieve"):
        return credentials
    from objds.store.s3.credentials import portable

    return portable(credentials)
