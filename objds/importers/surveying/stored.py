"""The dataset that an import appends to."""

import io
import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from objds import cf_units
from objds.config import DataConfig
from objds.errors import ConflictError, DataError, NotFoundError
from objds.format.digest import checked_bytes
from objds.format.entries import StoredFile
from objds.format.history import History
from objds.format.snapshot import snapshot_of
from objds.importers.surveying.record import EarlierImports
from objds.schema import Schema
from objds.views.classes import CLASSES_FILE, LABEL
from objds.views.coordinates import METADATA_FILE


class StoredDataset:
    """Empty if there is no such dataset, or if the import replaces it."""

    def __init__(self, config: DataConfig, history: History | None) -> None:
        self.url, self._history = config.url, history
        snapshot = snapshot_of(history) if history and history.described_by else None
        self.exists = snapshot is not None
        self.past = EarlierImports(None if history is None else history.store, snapshot)
        self.rows = snapshot.rows if snapshot else 0
        self.schema: Schema = snapshot.schema if snapshot else ()
        self.types = {attribute.name: attribute for attribute in self.schema}
        self.files: dict[str, StoredFile] = dict(snapshot.files) if snapshot else {}
        self._versions = [entry["version"] for entry in snapshot.log] if snapshot else []
        self._parsed: dict[str, Any] = {}

    @cached_property
    def meanings(self) -> dict[str, dict[str, Any]]:
        """By attribute, what the stored numbers stand for."""
        meanings = dict(self.json(METADATA_FILE, dict).get("meanings", {}))
        # Earlier releases kept units only among each source's HDF5 attributes.
        for name in self.types:
            if "units" not in meanings.get(name, {}):
                found = [units for source in self.sources if (units := _units(source.get(name)))]
                if found and all(units == found[0] for units in found):
                    meanings[name] = meanings.get(name, {}) | found[0]
        return meanings

    @cached_property
    def sources(self) -> list[dict[str, Any]]:
        """What each earlier source held besides rows."""
        kept = self.json(METADATA_FILE, dict).get("sources", {})
        return [source for source in kept.values() if isinstance(source, dict)]

    @property
    def classes(self) -> Collection[str]:
        """The attributes that have any."""
        found = self.json(CLASSES_FILE, object)
        return found if isinstance(found, dict) else [LABEL] * isinstance(found, list)

    def array(self, name: str) -> np.ndarray:
        assert self._history is not None
        file = self.files[name]
        raw = checked_bytes(self._history.store, file.key, file.size, file.digest)
        try:
            return np.lib.format.read_array(io.BytesIO(raw), allow_pickle=False)
        except (ValueError, EOFError):
            raise self.foreign_file(name) from None

    def json(self, name: str, kind: type) -> Any:
        """The JSON in one of the dataset's files, or an empty `kind` if there is no such file."""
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


def _units(attributes: Any) -> dict[str, Any]:
    def text(key: str) -> str | None:
        value = attributes.get(key)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        return value if isinstance(value, str) else None

    return cf_units.spelled(text("units"), text("calendar")) if isinstance(attributes, dict) else {}
