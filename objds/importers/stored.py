"""The dataset that an import appends to."""

import json
from contextlib import suppress
from typing import Any

from objds.config import DataConfig
from objds.errors import ConflictError, DataError, NotFoundError
from objds.format.digest import checked_bytes
from objds.format.entries import StoredFile
from objds.format.history import History
from objds.format.snapshot import snapshot_of
from objds.schema import Schema


class Stored:
    """Empty if there is no such dataset, or if the import replaces it."""

    def __init__(self, config: DataConfig, history: History | None) -> None:
        self.url, self._history = config.url, history
        snapshot = snapshot_of(history) if history and history.described_by else None
        self.exists = snapshot is not None
        self.rows = snapshot.rows if snapshot else 0
        self.schema: Schema = snapshot.schema if snapshot else ()
        self.types = {attribute.name: attribute for attribute in self.schema}
        self.files: dict[str, StoredFile] = dict(snapshot.files) if snapshot else {}
        self._versions = [entry["version"] for entry in snapshot.log] if snapshot else []
        self._parsed: dict[str, Any] = {}

    def json(self, name: str, kind: type) -> Any:
        """One of its files, or else an empty value of that type."""
        if name not in self.files:
            return kind()
        with suppress(ValueError, RecursionError):
            if name not in self._parsed:
                self._parsed[name] = self._parse(self.files[name])
            if isinstance(self._parsed[name], kind):
                return self._parsed[name]
        raise self.foreign_file(name)

    def dropped_json(self, name: str) -> Any:
        """The file as the last few versions had it, if any did."""
        for version in self._versions[:-20:-1]:
            with suppress(OSError, ValueError):
                if self._history and (file := snapshot_of(self._history, version).files.get(name)):
                    return self._parse(file)
        return None

    def foreign_file(self, name: str) -> DataError:
        return DataError(f"{self.url} has a file {name!r} that no import wrote. Import to another dataset.")

    def require_unchanged(self, name: str, digest: str) -> None:
        """Another import may have numbered classes of its own meanwhile."""
        if self._history is None:
            return
        with suppress(NotFoundError):
            self._history.update()
        now = snapshot_of(self._history).files.get(name) if self._history.described_by else None
        if now is not None and now != self.files.get(name) and now.digest != digest:
            raise ConflictError(f"The file {name!r} of {self.url} changed during the import. Import again.")

    def _parse(self, file: StoredFile) -> Any:
        assert self._history is not None
        return json.loads(checked_bytes(self._history.store, file.key, file.size, file.digest))
