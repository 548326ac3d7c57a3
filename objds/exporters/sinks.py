"""The two kinds of exported file. Both take named arrays a batch of rows at a time."""

import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy_format

from objds.exporters import layout
from objds.schema import DataAttribute


class HDF5Sink:
    def __init__(self, path: Path) -> None:
        self._file = h5py.File(path, "w", track_order=True)
        self._borders: dict[str, list[int]] = {}
        """By array, the first row of each batch that was appended, and the end of the last."""
        self._datasets: dict[str, Any] = {}

    def create(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._datasets[name], self._borders[name] = self._file.create_dataset(name, shape, dtype), [0]

    def append(self, name: str, values: np.ndarray) -> None:
        start = self._borders[name][-1]
        self._borders[name].append(start + len(values))
        if len(values):
            # Unlike assignment, this doesn't take arrays of equal length for one array of more dimensions.
            self._datasets[name].write_direct(
                np.ascontiguousarray(values), None, np.s_[start : start + len(values)]
            )

    def create_varying(self, attribute: DataAttribute, rows: int) -> None:
        is_text = attribute.datatype.is_utf8
        dtype = h5py.string_dtype() if is_text else h5py.vlen_dtype(attribute.datatype.exported_dtype)
        self.create(attribute.name, dtype, (rows,))

    def append_varying(self, attribute: DataAttribute, values: Sequence[np.ndarray]) -> None:
        name = attribute.name
        if h5py.check_string_dtype(self._datasets[name].dtype) and not all(value.all() for value in values):
            self._keep_as_bytes(name)
        dtype = self._datasets[name].dtype
        is_text = h5py.check_string_dtype(dtype)
        self.append(name, _objects([value.tobytes() for value in values] if is_text else values, dtype))

    def finish(self) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def _keep_as_bytes(self, name: str) -> None:
        """An HDF5 string ends at its first NUL, so text that holds one is stored as UTF-8 bytes."""
        texts, borders = self._datasets[name], self._borders[name]
        del self._file[name]
        self.create(name, dtype := h5py.vlen_dtype("uint8"), texts.shape)
        for start, stop in pairwise(borders):
            self.append(name, _objects([np.frombuffer(text, "uint8") for text in texts[start:stop]], dtype))


@dataclass
class _Spooled:
    path: Path
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    rows: int = 0


class NpzSink:
    """A zip file takes one member at a time, so the arrays wait in files beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays: dict[str, _Spooled] = {}

    def create(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._arrays[name] = _Spooled(self._path.with_name(str(len(self._arrays))), dtype, shape[1:])
        self._arrays[name].path.touch()

    def append(self, name: str, values: np.ndarray) -> None:
        array = self._arrays[name]
        with open(array.path, "ab") as file:
            file.write(np.ascontiguousarray(values, array.dtype).data)
        array.rows += len(values)

    def create_varying(self, attribute: DataAttribute, rows: int) -> None:
        self.create(attribute.name, attribute.datatype.exported_dtype, (0,))
        self.create(layout.offsets_name(attribute), np.dtype("int64"), (rows + 1,))
        self.append(layout.offsets_name(attribute), np.zeros(1, "int64"))

    def append_varying(self, attribute: DataAttribute, values: Sequence[np.ndarray]) -> None:
        ends = self._arrays[attribute.name].rows + np.cumsum([len(value) for value in values])
        self.append(layout.offsets_name(attribute), ends)
        self.append(attribute.name, np.concatenate(values))

    def finish(self) -> None:
        with zipfile.ZipFile(self._path, "w") as archive:
            for name, array in self._arrays.items():
                header = {
                    "descr": npy_format.dtype_to_descr(array.dtype),
                    "fortran_order": False,
                    "shape": (array.rows, *array.row_shape),
                }
                with (
                    archive.open(f"{name}.npy", "w", force_zip64=True) as member,
                    open(array.path, "rb") as file,
                ):
                    npy_format.write_array_header_1_0(member, header)
                    shutil.copyfileobj(file, member, 2**20)
                array.path.unlink()

    def close(self) -> None:
        """Nothing stays open between calls."""


def _objects(values: Sequence[Any], dtype: np.dtype[Any]) -> np.ndarray:
    objects = np.empty(len(values), dtype)
    for index, value in enumerate(values):
        objects[index] = value
    return objects
