"""Keys from botocore's chain: SSO, roles, `credential_process`, web identity, containers and instances.

Each fetch has a session of its own, so no socket or lock of botocore's crosses a fork.
"""

import os
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from botocore import exceptions
from botocore.config import Config
from botocore.configprovider import ConstantProvider
from botocore.session import Session

from objds.errors import AccessError, ConfigError, ObjdsError
from objds.store.outages import ProviderAway, ProviderBusy, without_secrets
from objds.store.providers import PROVIDER_TIMEOUT, is_throttle
from objds.store.s3.profiles import Profile

_INSTANCE = "iam-role"
_MACHINE_ROLES = {
    "assume-role-with-web-identity": "the web identity token",
    "container-role": "this container's role",
    _INSTANCE: "this instance's role",
}
_PLAIN_KEYS = ("env", "shared-credentials-file", "config-file")  # which the caller has looked for
_MISTAKES = (exceptions.InvalidConfigError, exceptions.PartialCredentialsError, exceptions.ConfigParseError)


class Issued(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None
    expiration: datetime | None
    origin: str


class _Session(Session):  # type: ignore[misc]
    def __init__(self, full_config: dict[str, Any]) -> None:
        self._given_config = full_config
        super().__init__()
        # The store retries, within its own deadline.
        once = {"total_max_attempts": 1}
        self.set_default_client_config(
            Config(connect_timeout=PROVIDER_TIMEOUT, read_timeout=PROVIDER_TIMEOUT, retries=once)
        )
        if region := os.environ.get("AWS_REGION"):
            self.set_config_variable("region", region)

    @property
    def full_config(self) -> dict[str, Any]:
        return self._given_config

    def default_to(self, profile: str | None) -> None:
        """As AWS_PROFILE does; a profile that is set outright also hides the pod's web identity."""
        self.get_component("config_store").set_config_provider("profile", ConstantProvider(profile))


def from_profile(profile: Profile, full_config: dict[str, Any], explicit: bool, origin: str) -> Issued | None:
    """Everything but the instance's role, which only a `credential_source` in the profile leads to."""
    _refuse_mfa(profile.name or "default", full_config["profiles"])
    session = _Session(full_config)
    session.default_to(profile.name)
    if explicit:
        session.set_config_variable("profile", profile.name)
    session.set_config_variable("config_file", profile.config_file)
    session.set_config_variable("credentials_file", profile.credentials_file)
    return _resolve(session, lambda method: method not in (_INSTANCE, *_PLAIN_KEYS), origin)


def from_machine() -> Issued:
    """The role of this pod, container or instance."""
    session = _Session({"profiles": {}})
    session.default_to(None)
    if not os.environ.get("AWS_ENDPOINT_URL_STS"):  # AWS_ENDPOINT_URL is there for the bucket.
        session.set_config_variable("ignore_configured_endpoint_urls", True)
    if issued := _resolve(session, _MACHINE_ROLES.__contains__, 'credentials="iam"'):
        return issued
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise ConfigError('credentials="iam" needs the metadata service: unset AWS_EC2_METADATA_DISABLED.')
    raise ProviderAway('credentials="iam" got no role from the metadata service')


def _resolve(session: Session, wanted: Callable[[str], bool], origin: str) -> Issued | None:
    source = origin
    try:
        if not session.get_config_variable("region"):  # which a request to STS must name
            session.set_config_variable("region", "us-east-1")
        for provider in session.get_component("credential_provider").providers:
            source = _MACHINE_ROLES.get(provider.METHOD, f"{origin} ({provider.METHOD})")
            if wanted(provider.METHOD) and (found := provider.load()):
                keys = found.get_frozen_credentials()
                # Without the expiry, which botocore keeps to itself, keys are fetched every two minutes.
                expiration = getattr(found, "_expiry_time", None)
                return Issued(keys.access_key, keys.secret_key, keys.token, expiration, source)
    except Exception as error:
        raise _translated(error, source) from None
    return None


def _translated(error: Exception, source: str) -> Exception:
    failure = f"{source} gave no keys ({without_secrets(error)})"
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if is_throttle(status, error.response.get("Error", {}).get("Code", "")):
            return ProviderBusy(failure)
    unreachable = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    if isinstance(error.__context__, exceptions.MetadataRetrievalError) or (
        unreachable and not isinstance(error, exceptions.SSLError)
    ):
        return ProviderAway(failure)
    kind: type[ObjdsError] = ConfigError if isinstance(error, _MISTAKES) else AccessError
    logged_out = isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError)
    advice = "Run `aws sso login`" if logged_out else "Check its settings"
    return kind(
        f'{failure[0].upper()}{failure[1:]}. {advice}; a public bucket takes credentials="anonymous".'
    )


def _refuse_mfa(name: str, profiles: dict[str, Any]) -> None:
    """botocore would prompt for the code, in whichever thread or worker next needs keys."""
    seen = set()
    while name in profiles and name not in seen:
        if {"role_arn", "mfa_serial"} <= profiles[name].keys():
            raise ConfigError(
                f"The AWS profile {name!r} needs an MFA code, which workers can't ask for. Put its keys in the "
                f"environment with `aws configure export-credentials --profile {name} --format env`."
            )
        seen.add(name)
        name = profiles[name].get("source_profile")
