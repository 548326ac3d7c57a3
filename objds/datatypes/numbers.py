"""Numbers of any shape."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from objds.datatypes.arrays import LISTS, to_array
from objds.datatypes.base import DataType, to_json
from objds.datatypes.casts import Refused, cast
from objds.datatypes.previews import Pixels, Preview
from objds.datatypes.rows import each_row, require_shape, stacked_rows
from objds.datatypes.sizes import count_of, require_storable

# HDF5 has neither type. PyTables' own bool is a bitfield, which h5py can't read if PyTables 3.12 wrote it.
_STORED_AS: dict[str, np.dtype[Any]] = {"bfloat16": np.dtype("<u2"), "bool": np.dtype("u1")}
_LEAST_PICTURE_SIDE = 8
_CHANNELS = (1, 3, 4)


class Numbers(DataType):
    names = (
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.name)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return _STORED_AS.get(self.name, self.dtype)

    def encode_rows(self, given: Any, unsafe: bool) -> Any:
        if self.varies:
            return each_row(lambda row: self._varying_row(row, unsafe), given)
        dtype, shape = self.dtype, self.fixed_shape
        if isinstance(given, LISTS) and given:
            require_storable(count_of(given[0]) * dtype.itemsize, 0)
        try:
            values = to_array(given)
        except Refused:
            if not isinstance(given, LISTS):
                raise
            values = None
        if values is None or values.dtype.kind == "O":
            rows = given if values is None or isinstance(given, LISTS) or not values.ndim else values
            return stacked_rows(lambda row: self.cast(to_array(row), unsafe), rows, shape, dtype)
        if values.ndim == 0:
            raise Refused("expected one value a row, got a single number; for one row use append")
        if len(values):
            require_shape(values.shape[1:], shape, values.shape)
        return self.cast(values, unsafe).reshape(len(values), *shape)

    def cast(self, values: np.ndarray, unsafe: bool) -> np.ndarray:
        return cast(values, self.dtype, unsafe)

    def _varying_row(self, row: Any, unsafe: bool) -> np.ndarray:
        if type(row) is not np.ndarray:  # It is about to be copied.
            require_storable(count_of(row) * self.dtype.itemsize)
        values = to_array(row)
        if values.shape == (0,):  # An empty list says nothing of the other dimensions.
            return np.empty([size or 0 for size in self.shape], self.dtype)
        if values.ndim != len(self.shape) or any(
            size not in (None, found) for size, found in zip(self.shape, values.shape, strict=True)
        ):
            raise Refused(f"its shape is {values.shape}, and the declared shape is {self.shape}")
        require_storable(values.size * self.dtype.itemsize)
        return self.cast(values, unsafe)

    @property
    def looks_like_picture(self) -> bool:
        """Real numbers whose last dimensions are a height and a width, with or without channels."""
        shape = self.shape[:-1] if self._has_channels_last else self.shape
        if self.dtype.kind == "c" or len(shape) < 2:
            return False
        # (None, 80) is a sequence of vectors, and its plot as a picture is a spectrogram.
        return all(size is None or size >= _LEAST_PICTURE_SIDE for size in shape[-2:])

    @property
    def _has_channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[-1] in _CHANNELS

    def preview(self, raw: Any) -> Preview:
        """Of a clip or a volume, the middle frame."""
        array = self._widened(raw)
        if not (self.looks_like_picture and array.size):
            return array
        if not self._has_channels_last:
            channels_first = array.ndim > 2 and self.shape[-3] in _CHANNELS
            array = np.moveaxis(array, -3, -1) if channels_first else array[..., None]
        return Pixels(array[(*(size // 2 for size in array.shape[:-3]), ...)], raw.shape)

    def brief(self, raw: Any) -> str:
        return super().brief(self._widened(raw))

    def plain(self, raw: Any) -> Any:
        return self._widened(raw).tolist()

    @property
    def exported_dtype(self) -> np.dtype[Any]:
        return self.stored_dtype if self.name == "bfloat16" else self.dtype

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        # Arrays become lists a row at a time, since those take many times the memory.
        if self.shape or self.dtype.kind == "c":
            return (to_json(self._portable(row).tolist()) for row in raws)
        return to_json(self._portable(raws).tolist())[1:-1].split(",")

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        array = pa.array(self._portable(values).reshape(-1))
        return pa.FixedSizeListArray.from_arrays(array, 2) if self.dtype.kind == "c" else array

    def _widened(self, values: Any) -> np.ndarray:
        """bfloat16 as float32, which holds it exactly."""
        return np.asarray(values, np.float32 if self.name == "bfloat16" else None)

    def _portable(self, values: np.ndarray) -> np.ndarray:
        """Arrow and JSON lack complex numbers too, which become a last dimension of two."""
        return (
            np.stack([values.real, values.imag], axis=-1) if self.dtype.kind == "c" else self._widened(values)
        )
