"""Where an exported file goes. It appears there whole or not at all."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from objds.config import DataConfig, StorageConfig
from objds.config.location import is_bucket, url_text
from objds.errors import ConfigError, ObjdsError, StoreError
from objds.store import Store
from objds.store.new_file import new_file

Destination = str | os.PathLike[str] | StorageConfig

_PART_BYTES = 16 * 2**20


class ExportTarget:
    def __init__(self, path: Destination, config: DataConfig) -> None:
        """A bucket's URL is reached with the dataset's server and keys."""
        if not isinstance(path, StorageConfig) and is_bucket(url := url_text("path", path)):
            path = config.beside(url)
        self._place = path
        self.name = path.prefix if isinstance(path, StorageConfig) else Path(path).name

    @contextmanager
    def written(self, overwrite: bool, timeout: float) -> Iterator[Path]:
        """A local path in a scratch folder, whose file is published if the block succeeds."""
        if not isinstance(self._place, StorageConfig):
            with new_file(self._place, overwrite) as temporary:
                yield temporary
            return
        store, key = self._place.replace(prefix="").root_store(timeout), self._place.prefix
        store.prepare()
        _require_free(store, key, overwrite)
        try:
            with tempfile.TemporaryDirectory(prefix="objds-") as folder:
                yield (temporary := Path(folder, f"export{Path(key).suffix}"))
                _require_free(store, key, overwrite)
                store.put(key, [_mapped(temporary)], _PART_BYTES)
        except OSError as error:
            if isinstance(error, ObjdsError):
                raise
            raise StoreError(
                f"Can't write a copy of {store.url(key)} in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Set TMPDIR to a folder with room for it."
            ) from error


def _require_free(store: Store, key: str, overwrite: bool) -> None:
    if not overwrite and store.stat(key) is not None:
        raise ConfigError(f"{store.url(key)} exists already. Pass --overwrite to replace it.")


def _mapped(path: Path) -> bytes | memoryview:
    with open(path, "rb") as file:
        return (
            memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if path.stat().st_size else b""
        )
