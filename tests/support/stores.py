"""Bare stores for the `location` fixtures."""

from pathlib import Path

from objds.store import DEFAULT_TIMEOUT, FolderStore
from objds.store.registry import KINDS
from objds.store.settings import BucketSettings


def open_store(location, timeout=DEFAULT_TIMEOUT, **changes):
    """The store at `location`, with any of its keywords or of `BucketSettings` changed."""
    options = {"secure": False} | location | changes
    if "bucket" not in options:
        return FolderStore(Path(options["endpoint"]), timeout)
    kind, host, prefix = KINDS[options.pop("scheme", "s3")], options.pop("endpoint"), options.pop("prefix")
    return kind.load()(BucketSettings(host=host, **options), prefix, timeout)


def read_stream(store, key, size):
    return b"".join(bytes(piece) for piece in store.stream(key, size))
