"""The arrays of an HDF5 file that `objds export` wrote."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import h5py

from objds.exporters import layout
from objds.importers.formats.hdf5.files import follow, require_readable
from objds.importers.surveying.batches import ReadRows
from objds.importers.surveying.survey import Unreadable
from objds.schema import DataAttribute


class HDF5Export:
    def __init__(self, file: Callable[[], Any]) -> None:
        self._file = file

    @staticmethod
    def wrote(file: Any) -> bool:
        return layout.MANIFEST in file

    def names(self) -> list[str]:
        names: list[str] = []
        self._file().visititems(
            lambda name, node: names.append(name) if isinstance(node, h5py.Dataset) else None
        )
        return names

    def length(self, name: str) -> int:
        return len(self._dataset(name))

    def rows_of(self, attribute: DataAttribute) -> int:
        return self.length(attribute.name)

    def open(self, name: str) -> AbstractContextManager[ReadRows]:
        dataset = self._dataset(name)
        return nullcontext(lambda start, stop: dataset[start:stop])

    def open_varying(self, attribute: DataAttribute) -> AbstractContextManager[Callable[[int, int], Any]]:
        return self.open(attribute.name)

    def _dataset(self, name: str) -> Any:
        node = self._file()
        try:
            for key in name.split("/"):
                if node.get(key, getlink=True) is None:
                    raise Unreadable("is in the manifest, but is missing")
                node = follow(node, key)
            require_readable(node)
        except Unreadable as problem:
            raise ValueError(f"{name!r} {problem}") from None
        return node
