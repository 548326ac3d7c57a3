"""How to reach one bucket."""

from dataclasses import dataclass, field
from typing import Any

from objds.store.secrecy import is_being_sent, with_keys, without_keys

IAM, ANONYMOUS = "iam", "anonymous"


@dataclass(frozen=True)
class BucketSettings:
    host: str
    """`host` or `host:port`; on Azure's emulator, with `/account`."""
    secure: bool
    bucket: str
    region: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    credentials: Any = field(default=None, repr=False)
    """The SDK's own credentials, a picklable callable that returns them, `IAM` or `ANONYMOUS`."""
    profile: str | None = None
    ca_file: str | None = None
    addressing: str | None = None
    requester_pays: bool = False
    kms_key: str | None = None

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.host}"

    def __getstate__(self) -> dict[str, Any]:
        if is_being_sent():
            return vars(self) | {"credentials": portable_credentials(self.credentials)}
        return without_keys(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_keys(state))


def portable_credentials(credentials: Any) -> Any:
    """`credentials` in a form that pickles, which minio's own providers don't."""
    if not hasattr(credentials, "retrieve"):
        return credentials
    from objds.store.providers import portable

    return portable(credentials)
