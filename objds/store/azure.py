"""A store under one prefix of an Azure Blob Storage container."""

import os
import secrets
import time
from collections.abc import Hashable
from typing import Any

import requests
from azure.core.credentials import AccessToken, AzureSasCredential
from azure.core.exceptions import (
    ClientAuthenticationError,
    HttpResponseError,
    ServiceRequestError,
    ServiceResponseError,
)
from azure.core.pipeline.transport import RequestsTransport
from azure.identity import DefaultAzureCredential, ManagedIdentityCredential
from azure.storage.blob import BlobBlock, BlobPrefix, BlobServiceClient, ContainerClient

from objds.errors import AccessError, ConfigError
from objds.store.base import ObjectInfo
from objds.store.outages import ProviderAway, without_secrets
from objds.store.registry import AZURE
from objds.store.sdk.refusals import Reason, Refusal
from objds.store.sdk.store import NO_KEYS, Login, Page, SdkStore
from objds.store.sdk.transport import routed
from objds.store.settings import ANONYMOUS, IAM

_CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_ACCOUNT = ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME")
_KEY = ("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
_SAS = "AZURE_STORAGE_SAS_TOKEN"
_SIGNED_IN = "the Entra ID sign-in (az login, a service principal or workload identity)"
_SCOPE = "https://storage.azure.com/.default"
_ONE_REQUEST = 2**33  # The store does the splitting.
_LOGIN_OPTIONS: dict[str, Any] = {"connection_timeout": 10, "read_timeout": 10, "retry_total": 2}
_REASONS = {
    "AuthenticationFailed": Reason.WRONG_KEYS,
    "BlobAlreadyExists": Reason.TAKEN,
    "BlobArchived": Reason.ARCHIVED,
    "BlobBeingRehydrated": Reason.ARCHIVED,
    "ContainerAlreadyExists": Reason.TAKEN,
    "ContainerNotFound": Reason.NO_BUCKET,
    "Md5Mismatch": Reason.PASSING,
    "PublicAccessNotPermitted": Reason.DENIED,
}
_RENEWAL_SECONDS = 300  # before a token's end, as in the SDK

_tokens: dict[Hashable, AccessToken] = {}
"""The latest bearer token of each sign-in. Workers inherit it, since `az` takes a second to give one."""


class _KeptToken:
    """A credential that asks `issuer` only when the kept token is about to expire."""

    def __init__(self, issuer: Any, sign_in: Hashable) -> None:
        self._issuer, self._sign_in = issuer, sign_in

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        token = _tokens.get(self._sign_in)
        is_challenged = options.get("claims") or options.get("tenant_id")  # The server refused that token.
        if token is None or is_challenged or token.expires_on < time.time() + _RENEWAL_SECONDS:
            token = _tokens[self._sign_in] = self._issuer.get_token(*scopes, **options)
        return token


class AzureStore(SdkStore[ContainerClient]):
    kind = AZURE
    how_to_log_in = (
        f"Run `az login`, set {_CONNECTION_STRING}, or pass the account's name and key as access_key= and "
        'secret_key=. A managed identity is used only with credentials="iam" or --iam.'
    )

    @classmethod
    def default_endpoint(cls, profile: str | None, access_key: str | None) -> str:
        service = _from_connection_string()
        if service and access_key in (None, service.account_name):
            return _endpoint_of(service)
        if account := access_key or _variable(*_ACCOUNT):
            return f"https://{account}.blob.core.windows.net"
        raise ConfigError(
            f"An az:// location needs its storage account. Set {_ACCOUNT[0]} or {_CONNECTION_STRING}, or give "
            "the endpoint https://<account>.blob.core.windows.net."
        )

    def __getstate__(self) -> Any:
        return super().__getstate__(), _tokens.get(self._sign_in)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        if state[1]:
            _tokens.setdefault(self._sign_in, state[1])

    @property
    def _sign_in(self) -> Hashable:
        return self.settings.endpoint, self._login.origin, os.environ.get("AZURE_CLIENT_ID")

    def _forget_keys(self) -> None:
        super()._forget_keys()
        _tokens.pop(self._sign_in, None)

    def _find_login(self) -> Login:
        """The Azure login to use. Its source is `(account, key)`, a SAS token, or nothing."""
        settings = self.settings
        if settings.access_key:
            return Login("access_key= and secret_key=", (settings.access_key, settings.secret_key))
        if settings.session_token:
            return Login("session_token=", settings.session_token)
        if settings.credentials is not None:
            named = {ANONYMOUS: NO_KEYS, IAM: "this machine's managed identity"}
            return Login(named.get(str(settings.credentials), "credentials="))
        # The variables' keys are for their own account only.
        service = _from_connection_string()
        if service and _endpoint_of(service).lower() == settings.endpoint.lower():
            if key := getattr(service.credential, "account_key", None):
                return Login(_CONNECTION_STRING, (service.account_name, key))
            if token := service.url.partition("?")[2]:
                return Login(_CONNECTION_STRING, token)
        host, _, path = settings.host.partition("/")
        account = path or host.partition(".")[0]
        if _variable(*_ACCOUNT) in (None, account):
            if key := _variable(*_KEY):
                return Login(_KEY[0], (account, key))
            if sas := _variable(_SAS):
                return Login(_SAS, sas)
        return Login(_SIGNED_IN if settings.secure else NO_KEYS)  # A bearer token never goes without TLS.

    def _connect(self) -> tuple[ContainerClient, str]:
        credential, origin = self._credential()
        session = routed(requests.Session(), self._route, self._ca_file)
        client = ContainerClient(
            self.settings.endpoint,
            self._bucket,
            credential,
            transport=RequestsTransport(
                session=session, session_owner=False, connection_data_block_size=2**25
            ),
            retry_total=0,
            max_single_get_size=_ONE_REQUEST,
            max_single_put_size=_ONE_REQUEST,
            user_agent="objds",
        )
        return client, origin

    def _credential(self) -> tuple[Any, str]:
        (origin, source), given = self._login, self.settings.credentials
        if isinstance(source, tuple):
            return {"account_name": source[0], "account_key": source[1]}, origin
        if isinstance(source, str):
            return AzureSasCredential(source), origin
        if origin == NO_KEYS:
            return None, origin
        if given == IAM:
            client_id = os.environ.get("AZURE_CLIENT_ID")
            return _KeptToken(
                ManagedIdentityCredential(client_id=client_id, **_LOGIN_OPTIONS), self._sign_in
            ), origin
        if given is not None:
            made = given() if callable(given) else given
            if not hasattr(made, "get_token"):
                raise ConfigError(
                    'For az://, credentials= is an azure-identity credential, a function that returns one, "iam" '
                    'or "anonymous".'
                )
            return made, origin
        issuer = DefaultAzureCredential(exclude_managed_identity_credential=True, **_LOGIN_OPTIONS)
        signed_in = _KeptToken(issuer, self._sign_in)
        try:
            signed_in.get_token(_SCOPE)
        except ClientAuthenticationError:
            if os.environ.get("AZURE_CLIENT_ID"):  # A sign-in was set up, and failed.
                raise
            return None, f"{NO_KEYS} (nobody is signed in to Entra ID)"
        return signed_in, origin

    def _translate(self, error: Exception) -> Exception | None:
        response: Any = error.response if isinstance(error, HttpResponseError) else None
        if response is not None and response.request.url.lower().startswith(self.settings.endpoint.lower()):
            code = response.headers.get("x-ms-error-code", "")
            is_hidden = code == "ResourceNotFound" and self.connection()["keys"].startswith(NO_KEYS)
            reason = (
                Reason.DENIED if is_hidden else _REASONS.get(code)
            )  # A private container may deny existing.
            return Refusal(response.status_code, response.headers, code, reason)
        failure = f"{self._login.origin} gave no usable keys ({without_secrets(error)})"
        if isinstance(error, ServiceRequestError | ServiceResponseError):  # The store's own are `Lost`.
            return ProviderAway(failure)
        if isinstance(error, ClientAuthenticationError):
            return AccessError(f"Can't log in to {self.settings.endpoint}: {failure}. Check them.")
        return None

    def _download(self, name: str, offset: int, length: int, stall: float) -> tuple[bytes, Hashable]:
        download = self._client.download_blob(name, offset, length, decompress=False, **_within(stall))
        download.readinto(pieces := _Pieces())  # type: ignore[arg-type]
        return b"".join(pieces), download.properties.etag

    def _upload(self, name: str, data: bytes, only_if_absent: bool, stall: float) -> None:
        self._client.upload_blob(
            name, data, overwrite=not only_if_absent, validate_content=True, **_within(stall)
        )

    def _upload_parts(self, name: str, parts: list[list[memoryview]]) -> None:
        def stage(number: int, data: bytes, stall: float) -> None:
            blob = self._client.get_blob_client(name)
            blob.stage_block(f"{upload}{number:05}", data, validate_content=True, **_within(stall))

        def commit(stall: float) -> None:
            self._client.get_blob_client(name).commit_block_list(blocks, **_within(stall))

        upload = secrets.token_hex(8)
        blocks = [BlobBlock(f"{upload}{number:05}") for number in range(len(parts))]
        self._send_parts(name, parts, stage)
        self._write(name, commit)

    def _look(self, name: str, stall: float) -> ObjectInfo:
        found = self._client.get_blob_client(name).get_blob_properties(**_within(stall))
        if (
            found.metadata.get("hdi_isfolder") == "true"
        ):  # a folder of an account with a hierarchical namespace
            raise Refusal(404, {}, "", None)
        return ObjectInfo(name, found.size, found.last_modified.timestamp(), found.etag)

    def _list(self, prefix: str, after: str, token: str | None, size: int, stall: float) -> Page:
        listing = self._client.walk_blobs(prefix or None, results_per_page=size, **_within(stall))
        pages: Any = listing.by_page(token)
        entries = list(next(pages))
        blobs = [one for one in entries if not isinstance(one, BlobPrefix)]
        return Page(
            [ObjectInfo(one.name, one.size, one.last_modified.timestamp()) for one in blobs],
            [one.name for one in entries if isinstance(one, BlobPrefix)],
            pages.continuation_token,
        )

    def _remove(self, name: str, stall: float) -> None:
        self._client.delete_blob(name, delete_snapshots="include", **_within(stall))

    def _make_bucket(self, stall: float) -> None:
        self._client.create_container(**_within(stall))


class _Pieces(list[bytes]):
    """A file to the SDK. It keeps what it is given, where `readall` would copy it."""

    def write(self, data: bytes) -> int:
        self.append(data)
        return len(data)


def _within(stall: float) -> dict[str, Any]:
    return {"connection_timeout": stall, "read_timeout": stall}


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _from_connection_string() -> BlobServiceClient | None:
    if not (text := _variable(_CONNECTION_STRING)):
        return None
    try:
        return BlobServiceClient.from_connection_string(text)
    except ValueError:
        raise ConfigError(
            f"{_CONNECTION_STRING} is malformed. Copy it again from the account's keys."
        ) from None


def _endpoint_of(service: BlobServiceClient) -> str:
    return service.url.partition("?")[0].rstrip("/")
