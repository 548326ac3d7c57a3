"""Which linked files a reader may open. A stored index names them, and whoever wrote it is not trusted."""

import os
import posixpath
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

from objds.config import location
from objds.config.storage import StorageConfig
from objds.errors import AccessError, ConfigError
from objds.format.entries import Shard
from objds.format.links.sources import Sources
from objds.store import FolderStore, Store
from objds.store.keys import check_key

Prefix = str | StorageConfig


def parse_prefixes(given: Any) -> list[Prefix]:
    if given is None:
        return []
    is_one = isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)
    return [
        one if isinstance(one, StorageConfig) else _normal(location.url_text("Each of allow_sources", one))
        for one in ([given] if is_one else given)
    ]


def folders_above(urls: Iterable[str]) -> list[str]:
    """For each bucket, server or disk, the deepest folder that holds all of these."""
    deepest: dict[str, list[str]] = {}
    for url in urls:
        root, parts = _split(url)
        pairs = zip(deepest.get(root, parts), parts, strict=False)
        deepest[root] = [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return [
        posixpath.join(root, *parts) if "://" in root else os.path.join(root, *parts)
        for root, parts in deepest.items()
    ]


class AllowedSources(Sources):
    """The linked files that may be opened: those in the dataset's bucket or store folder, or under allowed prefixes.

    An index holds no endpoint, so keys reach only the server that they were given for.
    """

    def __init__(self, config: StorageConfig, prefixes: Iterable[Prefix], timeout: float) -> None:
        self._config, self._timeout = config, timeout
        own = config.endpoint if config.bucket is None else f"{config.scheme}://{config.bucket}"
        self._allowed: list[tuple[str, StorageConfig | None]] = [
            (one, None) if isinstance(one, str) else (one.root_store().url(), one) for one in (*prefixes, own)
        ]
        self._stores: dict[tuple[str, int], Store] = {}

    def open(self, url: str) -> tuple[Store, str]:
        place = self._allowing(url)
        if place is None:
            raise self._refusal(url, [parent_of(url)])
        root, parts = _split(url)
        if "://" not in root:
            real = Path(os.path.realpath(url))
            return FolderStore(real.parent, self._timeout), real.name
        if (root, place) not in self._stores:
            self._stores.setdefault((root, place), self._connect(root, self._allowed[place][1]))
        key = location.split_web_url(url)[1] if location.is_web(url) else "/".join(parts)
        return self._stores[root, place], key

    def require_allowed(self, shards: Iterable[Shard]) -> None:
        """Check the sources when a dataset is opened, rather than an hour into training.

        `open` checks each file again.
        """
        if outside := self.outside(folder for shard in shards if shard.link for folder in shard.link.under):
            raise self._refusal(outside[0], outside)

    def outside(self, folders: Iterable[str]) -> list[str]:
        """The prefixes that have yet to be allowed."""
        return folders_above(
            folder
            for folder in sorted(set(folders))
            if self._allowing(folder) is None and not any(_is_below(one, folder) for one, _ in self._allowed)
        )

    def _allowing(self, url: str) -> int | None:
        try:
            if "://" in url:
                url = _normal(url)
            elif "\0" in url or not os.path.isabs(url):
                return None
        except ConfigError:
            return None
        for place, (prefix, _) in enumerate(self._allowed):
            if "://" in prefix or "://" in url:
                if _is_below(url, prefix):
                    return place
                continue
            # By its name first: even looking at a path can reach another host, or mount a disk.
            named, real = os.path.abspath(url), os.path.realpath(prefix)
            if (_is_below(named, prefix) or _is_below(named, real)) and _is_below(
                os.path.realpath(url), real
            ):
                return place
        return None

    def _connect(self, root: str, own: StorageConfig | None) -> Store:
        if location.is_web(root):
            from objds.store.http import HttpStore

            return HttpStore(root.lower(), self._timeout, self._may_follow)
        return (own or self._config).beside(root).root_store(self._timeout)

    def _may_follow(self, url: str, target: str) -> None:
        if self._allowing(target) is None:
            server = _split(target)[0]
            # Another server's path may hold a token.
            place = parent_of(target) if server == _split(url)[0] else server
            raise self._refusal(f"{url}, which redirects to {place}", [parent_of(url), place])

    @staticmethod
    def _refusal(what: str, prefixes: list[str]) -> AccessError:
        return AccessError(
            f"This dataset is linked to files outside its own bucket or store folder ({what!r:.300}). If you "
            f"trust it to read them, pass allow_sources={prefixes!r:.600}, or give the command --allow-source "
            "for each."
        )


def _normal(prefix: str) -> str:
    if location.is_web(prefix):
        return posixpath.join(*location.split_web_url(prefix)).rstrip("/")
    bucket, path = location.split_url(prefix)
    if bucket is None:
        return path
    return f"{prefix.partition(':')[0].lower()}://{bucket}/{path and check_key(path)}".rstrip("/")


def _split(url: str) -> tuple[str, list[str]]:
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        return Path(url).anchor, list(Path(url).parts[bool(Path(url).anchor) :])
    host, *parts = rest.rstrip("/").split("/")
    return f"{scheme}://{host}", parts


def parent_of(url: str) -> str:
    return posixpath.dirname(url) if "://" in url else os.path.dirname(url)


def _is_below(url: str, prefix: str) -> bool:
    (root, parts), (its_root, its_parts) = _split(url), _split(prefix)
    return root == its_root and parts[: len(its_parts)] == its_parts
