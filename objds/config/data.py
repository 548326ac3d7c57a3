"""One dataset: its name, its attributes and how its shards are made."""

import difflib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import numpy as np

from objds.config import location
from objds.config.options import byte_count, distinct_keys, parse_compressor
from objds.config.sources import AllowedSources, parse_prefixes
from objds.config.storage import StorageConfig, require_plain_folder
from objds.errors import ConfigError, NotFoundError, ObjdsError
from objds.format import keys
from objds.format.commit import check_depth
from objds.format.history import History
from objds.format.snapshot import snapshot_of
from objds.schema import DataAttribute, parse_schema
from objds.store import DEFAULT_TIMEOUT, Store

MAX_OBJECT_BYTES = 2**32
_MAX_ENCODED_NAME = 238  # With its digest, the 255 bytes that file systems allow.
_MAX_ADDITIONAL_BYTES = 2**16
_MOST_FOLDERS_COMPARED = 5000


class DataConfig(StorageConfig):
    """Where a dataset lives, and what its rows hold. Building one makes no request.

    Args:
        endpoint, access_key, secret_key, storage: as for `StorageConfig`.
        dataset_name, additional: identify the dataset. `additional` is a JSON-like dict.
        attributes: `DataAttribute`s, or `(name, type, shape)` tuples. Optional once they are stored.
        compressor: such as `{"complib": "blosc:zstd", "complevel": 4}`. It applies to writes through this config.
        max_object_size: the uncompressed bytes of a shard's rows, as a number or as text such as "64MB".
        allow_sources: prefixes outside its own bucket or store folder that a linked dataset may read.

    Example:
        >>> config = DataConfig.from_url("s3://bucket/digits", attributes=[("image", "uint8", (28, 28))])
    """

    def __init__(
        self,
        endpoint: str | os.PathLike[str] | None = None,
        access_key: str | None = None,
        secret_key: str | None = None,
        *,
        dataset_name: str = "",
        additional: Mapping[str, Any] | None = None,
        attributes: Any = None,
        compressor: Mapping[str, Any] | None = None,
        max_object_size: int | str = 16 * 2**20,
        allow_sources: Any = None,
        **storage: Any,
    ) -> None:
        super().__init__(endpoint, access_key, secret_key, **storage)
        self.dataset_name = _check_name(dataset_name)
        if endpoint is None and isinstance(self._place, Path) and location.is_bucket(dataset_name):
            raise ConfigError("dataset_name is a name, not a URL. For a URL use DataConfig.from_url.")
        self.additional = _parse_additional(additional)
        self.attributes: list[DataAttribute] | None = (
            None if attributes is None else list(parse_schema(attributes))
        )
        self.compressor = parse_compressor(compressor)
        self.max_object_size = byte_count("max_object_size", max_object_size, 1, MAX_OBJECT_BYTES)
        self.allow_sources = parse_prefixes(allow_sources)
        self._folder_from_url: str | None = None

    @classmethod
    def from_url(cls, url: str | os.PathLike[str], **options: Any) -> Self:
        """From `s3://bucket/prefix/name`, the same with `az://` or `gs://`, or a dataset's own folder."""
        kind, (bucket, path) = location.kind_in(url), location.split_url(url)
        require_plain_folder(url, options)
        parent, folder = os.path.split(path) if kind is None else path.rpartition("/")[::2]
        if not folder:
            raise ConfigError(
                f"{os.fspath(url)!r} names no dataset. Use s3://bucket/prefix/name or its folder."
            )
        with_digest = keys.NAME_WITH_DIGEST.fullmatch(folder)
        name = unquote(with_digest[1] if with_digest else folder)
        if options.get("dataset_name", name) != name:
            raise ConfigError(
                f"The URL names the dataset {name!r}, and dataset_name= is {options['dataset_name']!r}. For a "
                "dataset in a bucket or folder, use DataConfig(...)."
            )
        parent_url = parent if kind is None else f"{kind.scheme}://{bucket}/{parent}"
        config = super().from_url(parent_url, **{**options, "dataset_name": name})
        if with_digest and config.additional and keys.additional_digest(config.additional) != with_digest[2]:
            raise ConfigError(f"additional={config.additional} is not that of the dataset {folder!r}.")
        if not config.additional:
            config._stay_in(folder)
        return config

    @property
    def url(self) -> str:
        """Where the dataset lives, as `from_url` and the command take it."""
        return self.store().url()

    @property
    def get_length(self) -> int:
        """The number of published rows; 0 if there is no such dataset yet."""
        try:
            history = History(self.store()).update()
        except NotFoundError:
            return 0
        return snapshot_of(history).rows if history.described_by else 0

    def store(self, timeout: float = DEFAULT_TIMEOUT) -> Store:
        """Internal: the `Store` rooted at the dataset's folder."""
        return self.root_store(timeout).child(self._folder_from_url or self._own_folder())

    def sources(self, timeout: float = DEFAULT_TIMEOUT) -> AllowedSources:
        """Internal: access to the source files of a linked dataset."""
        return AllowedSources(self, self.allow_sources, timeout)

    def history(self, timeout: float = DEFAULT_TIMEOUT) -> History:
        """Internal: the commits of a dataset that must exist."""
        history = History(self.store(timeout)).update()
        if history.described_by is None:
            wanted = f"{self.dataset_name!r}" + (
                f" with additional={self.additional}" if self.additional else ""
            )
            raise NotFoundError(
                f"There is no dataset {wanted} at {history.store.url()}. {self._near_names(timeout)}"
            )
        return history

    def identity(self, history: History) -> tuple[str, dict[str, Any]]:
        """Internal: the name and `additional` to commit, which a URL may give only as a digest."""
        if self._folder_from_url and history.described_by:
            return history.described_by.name, history.described_by.additional
        if self._folder_from_url and keys.NAME_WITH_DIGEST.fullmatch(self._folder_from_url):
            raise ConfigError(
                f"To create {history.store.url()}, pass the additional= that its digest stands for."
            )
        return self.dataset_name, self.additional

    def _own_folder(self) -> str:
        digest = keys.additional_digest(self.additional)
        return keys.encode_name(self.dataset_name) + (f"@{digest}" if digest else "")

    def _stay_in(self, folder: object) -> None:
        """Pin the config to the folder that a URL named, even one that was renamed or whose `additional` is unknown."""
        if folder != self._own_folder():
            if "/" in location.check_prefix(folder) or not folder:
                raise ConfigError(f"{folder!r} is not the name of one folder.")
            self._folder_from_url = str(folder)

    def _near_names(self, timeout: float) -> str:
        root = self.root_store(min(timeout, 5))
        near = []
        with suppress(ObjdsError):
            names = {
                one: unquote(one.partition("@")[0]) for one in islice(root.folders(), _MOST_FOLDERS_COMPARED)
            }
            close = difflib.get_close_matches(
                self.dataset_name.lower(), {n.lower() for n in names.values()}, 5
            )
            for folder in [one for name in close for one in names if names[one].lower() == name][:8]:
                with suppress(ObjdsError):
                    if found := History(root.child(folder)).update().described_by:
                        name, additional = keys.identity_in(folder, found.additional)
                        near.append(f"{name!r} with additional={additional} ({folder!r})")
        return (
            f"Near it: {'; '.join(near)}."
            if near
            else "Check its name, additional and prefix, or save it first."
        )

    @classmethod
    def _changed(cls, settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        if changes.keys() & {"dataset_name", "additional"}:
            settings = {**settings, "folder": None}
        return super()._changed(settings, changes)

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        folder = settings.pop("folder", None)
        config = super()._from_settings(settings)
        if folder is not None:
            config._stay_in(folder)
        return config

    def _settings(self) -> dict[str, Any]:
        return {
            **super()._settings(),
            "dataset_name": self.dataset_name,
            "additional": self.additional,
            "attributes": None if self.attributes is None else [one.to_dict() for one in self.attributes],
            "compressor": self.compressor,
            "max_object_size": self.max_object_size,
            "folder": self._folder_from_url,
            "allow_sources": self.allow_sources,
        }


def require_config(config: object) -> None:
    if not isinstance(config, DataConfig):
        raise ConfigError(
            f"Expected a DataConfig, got {type(config).__name__}. For a URL use DataConfig.from_url."
        )


def _check_name(name: object) -> str:
    with suppress(UnicodeError):
        if isinstance(name, str) and 0 < len(keys.encode_name(name)) <= _MAX_ENCODED_NAME:
            return name
    raise ConfigError(
        f"dataset_name is required: text of up to {_MAX_ENCODED_NAME} letters once percent-encoded, not "
        f"{name!r:.80}."
    )


def _parse_additional(given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"additional is a dict, not {given!r:.80}.")
    try:
        check_depth(dict(given or {}))
        text = json.dumps(dict(given or {}), allow_nan=False, default=_plain_number)
        if len(text) > _MAX_ADDITIONAL_BYTES:
            raise ValueError(f"it takes over {_MAX_ADDITIONAL_BYTES:,} bytes")
        return dict(json.loads(text, object_pairs_hook=distinct_keys))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"additional can't be stored as JSON: {error}.") from None


def _plain_number(value: object) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")
