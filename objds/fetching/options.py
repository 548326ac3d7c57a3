"""How a reader gets its bytes."""

from dataclasses import dataclass

from objds.cache.folder import CacheFolder


@dataclass(frozen=True)
class Options:
    index: bool
    offline: bool
    workers: int | None
    timeout: float
    progress: bool | None
    cache: CacheFolder
    cache_limit: int | None
    clear: bool
