"""Bare stores for the `location` fixtures."""

from pathlib import Path

from objds.store import DEFAULT_TIMEOUT, FolderStore
from objds.store.s3.settings import S3Settings
from objds.store.s3.store import S3Store


def open_store(location, timeout=DEFAULT_TIMEOUT, **changes):
    """The store at `location`, with any of its keywords or of `S3Settings` changed."""
    options = {"secure": False} | location | changes
    if "bucket" not in options:
        return FolderStore(Path(options["endpoint"]), timeout)
    host, prefix = options.pop("endpoint"), options.pop("prefix")
    return S3Store(S3Settings(host=host, **options), prefix, timeout)


def read_stream(store, key, size):
    return b"".join(bytes(piece) for piece in store.stream(key, size))
