"""Where datasets are kept."""

import inspect
import json
import os
import warnings
from pathlib import Path
from typing import Any, Self

import platformdirs

from objds.config import location
from objds.config.options import distinct_keys, seconds
from objds.errors import (
    AccessError,
    ConfigError,
    FormatError,
    IntegrityError,
    NotFoundError,
    ObjdsWarning,
    StoreError,
)
from objds.format.history import History
from objds.format.keys import identity_in
from objds.format.snapshot import Snapshot, snapshot_of
from objds.store import DEFAULT_TIMEOUT, FolderStore, Store
from objds.store.registry import KINDS, S3
from objds.store.secrecy import KEYS, is_being_sent, with_keys, without_keys
from objds.store.settings import ANONYMOUS, IAM, BucketSettings, portable_credentials

_SERVER_OPTIONS = ("endpoint", "bucket", "access_key", "credentials", "profile")
_BUCKET_OPTIONS = (
    *KEYS,
    "credentials",
    "profile",
    "region",
    "ca_file",
    "addressing",
    "requester_pays",
    "kms_key",
)
_MAX_JSON_BYTES = 2**24


class StorageConfig:
    """A bucket or a folder that holds datasets. Building one makes no request.

    Args:
        endpoint: "host:port", "http(s)://host", or a folder: a `Path`, or text that starts with `/`, `./` or `~`.
            By default the user's data folder, or, given a bucket or keys, the cloud's.
        access_key, secret_key, session_token: keys. By default, those that the cloud's own command would find.
        credentials: a provider of keys or a function that returns one; "iam"; or "anonymous".
        profile: an AWS profile.
        secure: TLS, for an endpoint without a scheme. By default on for port 443 and a host without a port.
        region: the bucket's, if it shouldn't be looked up.
        ca_file: the PEM file of a private certificate authority.
        bucket, prefix: where datasets live. The bucket is "objds" by default, and required on a cloud.
        scheme: the kind of bucket: "s3", "az" or "gs".
        addressing: "virtual" puts the bucket in the host's name, and "path" in the path.
        requester_pays: accept the charges for every request.
        kms_key: have the server encrypt what is written with this key.

    Example:
        >>> StorageConfig.from_url("s3://bucket/team", profile="lab").get_datasets()
    """

    def __init__(
        self,
        endpoint: str | os.PathLike[str] | None = None,
        access_key: str | None = None,
        secret_key: str | None = None,
        *,
        session_token: str | None = None,
        credentials: Any = None,
        profile: str | None = None,
        secure: bool | None = None,
        region: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        bucket: str | None = None,
        prefix: str = "",
        scheme: str = S3.scheme,
        addressing: str | None = None,
        requester_pays: bool = False,
        kms_key: str | None = None,
    ) -> None:
        texts = dict(zip(KEYS, (access_key, secret_key, session_token), strict=True))
        texts.update(profile=profile, region=region, kms_key=kms_key)
        for name, text in texts.items():
            if text is not None and not (isinstance(text, str) and text.isprintable()):
                raise ConfigError(f"{name} must be text on one line; look for a line break at its end.")
        if bool(access_key) != bool(secret_key):
            raise ConfigError("Give both access_key and secret_key, or neither.")
        if secure not in (None, True, False):
            raise ConfigError(f"secure is True, False or None, not {secure!r}.")
        if requester_pays not in (True, False):
            raise ConfigError(f"requester_pays is True or False, not {requester_pays!r:.80}.")
        if addressing not in (None, "path", "virtual"):
            raise ConfigError(f'addressing is "path", "virtual" or None, not {addressing!r:.80}.')
        if kms_key and not kms_key.isascii():
            raise ConfigError(f"kms_key is a key's id, alias or full name, not {kms_key!r:.80}.")
        if not isinstance(scheme, str) or scheme not in KINDS:
            raise ConfigError(f"scheme is one of {list(KINDS)}, not {scheme!r:.80}.")
        kind = KINDS[scheme]
        if endpoint is None:
            wants_server = bucket or access_key or credentials or profile or kind is not S3
            endpoint = (
                kind.load().default_endpoint(profile, access_key)
                if wants_server
                else platformdirs.user_data_path("objds")
            )
        place = self._place = location.parse_endpoint(endpoint, secure, kind)
        if isinstance(place, Path):
            self.endpoint, self.secure, self.bucket = str(place), None, None
        else:
            if (place.is_aws or kind is not S3) and not bucket:
                raise ConfigError("A cloud has no default bucket, as its names are shared: pass bucket=.")
            self.endpoint, self.secure = place
            self.bucket = kind.check_bucket("objds" if bucket is None else bucket)
        self.prefix = location.check_prefix(prefix)
        self.access_key, self.secret_key, self.session_token = access_key, secret_key, session_token
        self.credentials, self.profile, self.region = portable_credentials(credentials), profile, region
        self.ca_file = (
            None if ca_file is None else str(location.absolute(location.path_text("ca_file", ca_file)))
        )
        self.scheme, self.addressing = scheme, addressing
        self.requester_pays, self.kms_key = requester_pays, kms_key
        if unheeded := [
            name for name in _BUCKET_OPTIONS if getattr(self, name) and name not in kind.settings
        ]:
            raise ConfigError(f"{unheeded[0]}= doesn't apply to {scheme}:// buckets. Leave it out.")

    @classmethod
    def from_url(cls, url: str | os.PathLike[str], **options: Any) -> Self:
        """From `s3://bucket/prefix`, the same with `az://` or `gs://`, or a folder."""
        kind, (bucket, path) = location.kind_in(url), location.split_url(url)
        if kind is None:
            require_plain_folder(url, options)
            return cls(**{**options, "endpoint": path})
        named = {"scheme": kind.scheme, "bucket": kind.check_bucket(bucket), "prefix": path}
        for name, value in named.items():
            if options.get(name) and options[name] != value:
                raise ConfigError(f"The URL gives the {name} {value!r}, and {name}= is {options[name]!r}.")
        config = cls(**{**options, **named})
        if isinstance(config._place, Path):
            raise ConfigError(
                f"A bucket's URL needs a server as its endpoint, not the folder {config.endpoint}."
            )
        return config

    @classmethod
    def from_json_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read what `to_json_file` wrote. Keywords, such as the keys, replace what the file says."""
        path = os.path.expanduser(location.path_text("path", path))
        try:
            with open(path, "rb") as file:
                text = file.read(_MAX_JSON_BYTES + 1)
            if len(text) > _MAX_JSON_BYTES:
                raise ValueError(f"it is over {_MAX_JSON_BYTES:,} bytes")
            settings = json.loads(text, object_pairs_hook=distinct_keys)
        except FileNotFoundError:
            raise NotFoundError(f"There is no config file {path!r}.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"{path!r} can't be read as a JSON config: {error}.") from None
        if not isinstance(settings, dict):
            raise ConfigError(f"{path!r} must hold one JSON object of settings.")
        return cls._from_settings(cls._changed(settings, overrides))

    def to_json_file(self, path: str | os.PathLike[str], *, include_secrets: bool = False) -> None:
        """Write the settings. The keys are left out unless asked for; then only the owner can read the file."""
        settings = self._settings() if include_secrets else self._public_settings()
        if not isinstance(settings.get("credentials"), str):
            settings.pop("credentials", None)
        if not all(isinstance(one, str) for one in settings.get("allow_sources", ())):
            raise ConfigError(
                "A config file can hold allow_sources as URLs and folders, not as StorageConfigs."
            )
        path = os.path.expanduser(location.path_text("path", path))
        try:
            with open(path, "w", encoding="utf-8", opener=_open_private if include_secrets else None) as file:
                file.write(json.dumps(settings, indent=2) + "\n")
        except OSError as error:
            raise StoreError(f"The config can't be written to {path!r}: {error.strerror}.") from None

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return self._from_settings(self._changed(self._settings(), changes))

    def get_datasets(self) -> list[dict[str, Any]]:
        """The name, `additional`, attributes, compressor, size and URL of each dataset under the prefix."""
        root = self.root_store()
        found = []
        for folder in sorted(root.folders()):
            try:
                history = History(root.child(folder)).update()
            except NotFoundError:
                continue
            except (AccessError, FormatError, IntegrityError) as error:
                warnings.warn(f"Left out of the list: {error}", ObjdsWarning, stacklevel=2)
                continue
            if history.described_by is not None:
                found.append(describe(snapshot_of(history), history.store.url()))
        return found

    def root_store(self, timeout: float = DEFAULT_TIMEOUT) -> Store:
        """Internal: the store at the prefix."""
        timeout = seconds("timeout", timeout)
        if isinstance(self._place, Path):
            return FolderStore(self._place / self.prefix, timeout)
        options = {name: getattr(self, name) for name in ("bucket", *_BUCKET_OPTIONS)}
        return KINDS[self.scheme].load()(BucketSettings(*self._place, **options), self.prefix, timeout)

    def beside(self, url: str | os.PathLike[str]) -> "StorageConfig":
        """Internal: another location, with this config's server and keys if it is of the same kind."""
        if isinstance(self._place, Path) or location.kind_in(url) is not KINDS[self.scheme]:
            return StorageConfig.from_url(url)
        settings = StorageConfig._settings(self) | {"bucket": None, "prefix": ""}
        return StorageConfig.from_url(url, **settings)

    @classmethod
    def _changed(cls, settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """The settings with `changes` applied.

        What depended on a changed setting is dropped, but TLS is never turned off.
        """
        stale: dict[str, Any] = {}
        if "endpoint" in changes and not settings.get("secure"):
            stale["secure"] = None
        if "access_key" in changes and changes["access_key"] != settings.get("access_key"):
            stale["session_token"] = None
        return {**settings, **stale, **changes}

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        known = {
            name
            for one in cls.__mro__[:-1]
            for name, parameter in inspect.signature(one).parameters.items()
            if parameter.kind != parameter.VAR_KEYWORD
        }
        if unknown := sorted(settings.keys() - known):
            raise ConfigError(f"{cls.__name__} has no setting named {unknown}.")
        return cls(**settings)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(StorageConfig).parameters}

    def _public_settings(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._settings().items()
            if name not in KEYS and value is not None and (name != "credentials" or value in (IAM, ANONYMOUS))
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if is_being_sent() else without_keys(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_keys(state))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorageConfig) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash((self.endpoint, self.bucket, self.prefix))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._public_settings().items())
        return f"{type(self).__name__}({settings})"


def require_plain_folder(url: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """Refuse `bucket/name` beside a server's settings: it is a mistyped URL, and would be written to a local folder."""
    given = [name for name in _SERVER_OPTIONS if options.get(name)]
    if given and location.could_be_remote(url):
        raise ConfigError(
            f"{given[0]}= is for a server, but {url!r} is a local path. Write a bucket as "
            "s3://bucket/prefix/name, or start a folder with './'."
        )


def describe(snapshot: Snapshot, url: str) -> dict[str, Any]:
    name, additional = identity_in(os.path.basename(url), snapshot.additional)
    return {
        "dataset_name": name,
        "additional": additional,
        "attributes": [attribute.to_dict() for attribute in snapshot.schema],
        "compressor": snapshot.compressor,
        "kind": snapshot.kind,
        "rows": snapshot.rows,
        "version": snapshot.version,
        "url": url,
    }


def _open_private(path: str, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    os.chmod(path, 0o600)  # The file may have been there before.
    return descriptor
