"""A store under one prefix of a Google Cloud Storage bucket."""

import base64
import os
import secrets
import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import google.auth
import google_crc32c
from google.api_core.exceptions import GoogleAPICallError
from google.auth import compute_engine
from google.auth.credentials import AnonymousCredentials, Credentials, with_scopes_if_required
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Bucket, Client
from google.oauth2.credentials import Credentials as Token

from objds.errors import AccessError, ConfigError, NotFoundError, ObjdsError
from objds.store.base import ObjectInfo
from objds.store.outages import ProviderAway, ProviderBusy, without_secrets
from objds.store.registry import GOOGLE
from objds.store.sdk.refusals import Reason, Refusal
from objds.store.sdk.store import NO_KEYS, Login, Page, SdkStore
from objds.store.sdk.transport import routed
from objds.store.settings import ANONYMOUS, IAM

_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_MOST_COMPOSED = 32
_TIDY_SECONDS = 1.0


class GcsStore(SdkStore[Bucket]):
    kind = GOOGLE
    how_to_log_in = (
        f"Run `gcloud auth application-default login`, or set {_KEY_FILE}. The service account of a VM or a GKE "
        'pod is used only with credentials="iam" or --iam.'
    )

    @classmethod
    def default_endpoint(cls, profile: str | None, access_key: str | None) -> str:
        return os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"

    def _find_login(self) -> Login:
        """The Google login to use. Its source is the file of application default credentials, if those apply."""
        if self.settings.session_token:
            return Login("session_token=")
        if self.settings.credentials is not None:
            named = {ANONYMOUS: NO_KEYS, IAM: "this machine's service account"}
            return Login(named.get(str(self.settings.credentials), "credentials="))
        # google.auth would go on to ask the metadata address. A user's token never goes without TLS.
        path = os.environ.get(_KEY_FILE) or _gcloud_login()
        return Login(f"the file {path}", path) if path and self.settings.secure else Login(NO_KEYS)

    def _connect(self) -> tuple[Bucket, str]:
        credentials, project = self._credentials()
        project = (
            os.environ.get("GOOGLE_CLOUD_PROJECT") or project or getattr(credentials, "project_id", None)
        )
        project = project or getattr(credentials, "quota_project_id", None)
        if self.settings.requester_pays and not project:
            raise ConfigError("requester_pays=True needs a project to bill. Set GOOGLE_CLOUD_PROJECT.")
        # A bare token can't be renewed, and a try would hide the server's refusal.
        renewals = 0 if self.settings.session_token or self._login.origin == NO_KEYS else 1
        session = AuthorizedSession(credentials, max_refresh_attempts=renewals)
        client = Client(
            project,
            credentials,
            routed(session, self._route, self._ca_file),
            client_options={"api_endpoint": self.settings.endpoint},
        )
        client._bucket_metadata_cache = None  # It only labels traces, with threads and requests of its own.
        return client.bucket(
            self._bucket, project if self.settings.requester_pays else None
        ), self._login.origin

    def _credentials(self) -> tuple[Any, str | None]:
        given = self.settings.credentials
        if self.settings.session_token:
            return Token(self.settings.session_token), None
        if self._login.source:
            return google.auth.default(_SCOPES)  # type: ignore[no-any-return]
        if self._login.origin == NO_KEYS:
            return AnonymousCredentials(), None
        if given == IAM:
            return compute_engine.Credentials(), None
        made = given() if callable(given) else given
        if not isinstance(made, Credentials):
            raise ConfigError(
                'For gs://, credentials= is google-auth credentials, a function that returns them, "iam" or '
                '"anonymous".'
            )
        return with_scopes_if_required(made, _SCOPES), None

    def _translate(self, error: Exception) -> Exception | None:
        if isinstance(error, GoogleAPICallError) and (response := error.response) is not None:
            message = ""
            with suppress(ValueError, LookupError, TypeError):
                message = str(response.json()["error"]["message"])
            return Refusal(response.status_code, response.headers, message, _special_reason(response))
        if not isinstance(error, GoogleAuthError):
            return None
        failure = f"{self._login.origin} gave no keys ({without_secrets(error)})"
        if error.retryable:
            return ProviderBusy(failure)
        if isinstance(error, TransportError) or isinstance(error.__cause__, TransportError):
            return ProviderAway(failure)
        return AccessError(f"Can't log in to {self.settings.endpoint}: {failure}. {self.how_to_log_in}")

    def _download(self, name: str, offset: int, length: int, stall: float) -> tuple[bytes, Hashable]:
        blob = self._client.blob(name)
        data = blob.download_as_bytes(
            start=offset,
            end=offset + length - 1,
            raw_download=True,
            single_shot_download=True,
            checksum=None,
            **_once(stall),
        )
        return data, blob.generation

    def _upload(self, name: str, data: bytes, only_if_absent: bool, stall: float) -> None:
        blob = self._client.blob(name, kms_key_name=self.settings.kms_key)
        # Stated beforehand, so that the server refuses damaged bytes. The SDK would store them, then delete them.
        blob.crc32c = base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
        condition = 0 if only_if_absent else None
        blob.upload_from_string(
            data, "application/octet-stream", if_generation_match=condition, checksum=None, **_once(stall)
        )

    def _upload_parts(self, name: str, parts: list[list[memoryview]]) -> None:
        """Parts are objects, named as temporary files so that `objds gc` finds those of a killed writer."""

        def temporary(number: int) -> str:
            return names.setdefault(number, f"{name}.{secrets.token_hex(8)}.tmp")

        def send(number: int, data: bytes, stall: float) -> None:
            self._upload(temporary(number), data, False, stall)

        names: dict[int, str] = {}
        tidy = self.child("")
        tidy.timeout = _TIDY_SECONDS  # after a failure, so that Ctrl-C stays prompt
        try:
            self._send_parts(name, parts, send)
            sources = [temporary(number) for number in range(len(parts))]
            while len(sources) > _MOST_COMPOSED:
                joined = temporary(len(names))
                self._write(name, partial(self._compose, joined, sources[:_MOST_COMPOSED]))
                sources[:_MOST_COMPOSED] = [joined]
            self._write(name, partial(self._compose, name, sources))
            tidy.timeout = self.timeout
        finally:
            with suppress(ObjdsError):
                tidy.delete([one.removeprefix(self._root) for one in list(names.values())])

    def _compose(self, name: str, sources: list[str], stall: float) -> None:
        blob = self._client.blob(name, kms_key_name=self.settings.kms_key)
        blob.content_type = "application/octet-stream"
        blob.compose([self._client.blob(source) for source in sources], **_once(stall))

    def _look(self, name: str, stall: float) -> ObjectInfo:
        blob = self._client.blob(name)
        blob.reload(**_once(stall))
        return _info(blob)._replace(tag=str(blob.generation))

    def _list(self, prefix: str, after: str, token: str | None, size: int, stall: float) -> Page:
        listing = self._client.list_blobs(
            prefix=prefix,
            delimiter="/",
            start_offset=after or None,
            page_token=token,
            page_size=size,
            **_once(stall),
        )
        page = next(listing.pages)
        return Page(sorted(map(_info, page)), list(page.prefixes), listing.next_page_token)

    def _remove(self, name: str, stall: float) -> None:
        self._client.delete_blob(name, **_once(stall))

    def _make_bucket(self, stall: float) -> None:
        if not self._client.client.project:
            raise NotFoundError(
                f"{self.settings.endpoint} has no bucket {self._bucket!r}. Check its name, or to have it made, set "
                "GOOGLE_CLOUD_PROJECT."
            )
        self._client.client.create_bucket(self._bucket, **_once(stall))


def _special_reason(response: Any) -> Reason | None:
    status, target = response.status_code, response.request.path_url
    if status == 409 and target.startswith("/storage/v1/b?"):
        return Reason.TAKEN
    # Google has lost the session of a resumable upload. The next attempt starts a new one.
    is_lost = status == 410 or (status == 404 and "upload_id=" in target)
    return Reason.PASSING if is_lost and target.startswith("/upload/") else None


def _once(stall: float) -> dict[str, Any]:
    return {"timeout": stall, "retry": None}


def _info(blob: Any) -> ObjectInfo:
    return ObjectInfo(blob.name, blob.size, blob.updated.timestamp())


def _gcloud_login() -> str | None:
    usual = os.environ.get("APPDATA", "") if sys.platform == "win32" else os.path.expanduser("~/.config")
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.join(usual, "gcloud")
    path = os.path.join(folder, "application_default_credentials.json")
    return path if os.path.isfile(path) else None
