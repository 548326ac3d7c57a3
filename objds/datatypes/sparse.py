"""The type sparse: a row of fixed width, stored as the column and the value of each entry."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from objds.datatypes.arrays import LISTS, to_array
from objds.datatypes.base import Blob, DataType, to_json
from objds.datatypes.casts import Refused, cast
from objds.datatypes.numbers import Numbers
from objds.datatypes.previews import Code, Preview, briefly
from objds.datatypes.shapes import Shape
from objds.errors import DataError, SchemaError, import_extra

COLUMN = np.dtype("<i4")
VALUE_TYPES = tuple(
    name for name in Numbers.names if name not in ("float16", "bfloat16", "complex64", "complex128")
)
_SHOWN_ENTRIES = 12


def entry_dtype(value_type: str) -> np.dtype[Any]:
    return np.dtype([("column", COLUMN), ("value", value_type)])


def sparse_name(value_type: str) -> str:
    return "sparse" if value_type == "float32" else f"sparse[{value_type}]"


class Sparse(Blob):
    names = tuple(map(sparse_name, VALUE_TYPES))
    feature = "sparse"
    is_sparse = True
    length_unit = "entries"

    def __init__(self, attribute: str, name: str, shape: Shape, itemsize: int) -> None:
        if len(shape) != 1 or shape[0] is None or shape[0] > np.iinfo(COLUMN).max:
            raise SchemaError(
                f"Attribute {attribute!r}: type {name} takes shape (width,), below 2**31, not {shape}."
            )
        DataType.__init__(self, attribute, name, shape, itemsize)
        self.width, self.value_type = shape[0], name.partition("[")[2][:-1] or "float32"
        self.entry = entry_dtype(self.value_type)

    @cached_property
    def shape_width(self) -> int:
        return 0

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def scipy(self) -> Any:
        return import_extra("scipy.sparse", "sparse", f"The sparse attribute {self.attribute!r}")

    def lengths(self, sizes: np.ndarray, shapes: Any) -> np.ndarray:
        return np.asarray(sizes // self.entry.itemsize)

    # Storing

    def encode_rows(self, given: Any, unsafe: bool) -> Any:
        if isinstance(given, LISTS) or getattr(given, "dtype", None) == np.dtype(object):
            return [row for one in self._each(given) for row in self._encoded(one, unsafe)]
        return self._encoded(self._matrix(given, 2), unsafe)

    def encode(self, value: Any) -> bytes:
        return bytes(self.encode_rows([value], False)[0])

    def entries_of(self, matrix: Any, unsafe: bool = False) -> np.ndarray:
        """The stored entries of a CSR array, in the order of their rows."""
        entries = np.empty(matrix.nnz, self.entry)
        entries["column"] = matrix.indices[: matrix.nnz]
        try:
            entries["value"] = cast(matrix.data[: matrix.nnz], self.entry["value"], unsafe)
        except Refused as refused:
            raise Refused(
                refused.cause, int(matrix.indptr.searchsorted(refused.row or 0, "right")) - 1
            ) from None
        return entries

    def _each(self, rows: Iterable[Any]) -> Iterable[Any]:
        for place, row in enumerate(rows):
            try:
                yield self._matrix(row, 1)
            except Refused as refused:
                raise Refused(refused.cause, place) from None

    def _encoded(self, matrix: Any, unsafe: bool) -> list[memoryview]:
        data = self.entries_of(matrix, unsafe).view(np.uint8).data
        bounds = matrix.indptr.astype(np.int64) * self.entry.itemsize
        return [data[start:stop] for start, stop in pairwise(bounds.tolist())]

    def _matrix(self, given: Any, dimensions: int) -> Any:
        """A checked CSR array, of a batch or of one row."""
        scipy = self.scipy
        if type(given).__module__.startswith("torch") and "sparse" in str(given.layout):
            pairs = given.detach().cpu().to_sparse_coo().coalesce()
            given = scipy.coo_array(
                (to_array(pairs.values()), tuple(pairs.indices().numpy())), tuple(given.shape)
            )
        elif not scipy.issparse(given):
            given = to_array(given)
            if given.dtype.name not in VALUE_TYPES:
                given = cast(given, self.entry["value"], False)
        shapes = [(self.width,), (1, self.width)] if dimensions == 1 else [(*given.shape[:1], self.width)]
        if given.shape not in shapes:
            raise Refused(f"its shape is {given.shape}, and the declared shape of a row is {self.shape}")
        try:
            matrix = scipy.csr_array(given if given.ndim == 2 else given.reshape(1, -1))
            matrix.check_format()
        except ValueError as error:
            raise Refused(f"it is no valid sparse array: {error}") from None
        return matrix

    # Decoding

    def batch(self, data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Any:
        """A CSR array of these stored rows, in canonical form: a linked file's columns may come in any order."""
        if len(starts) and np.array_equal(starts[1:], stops[:-1]):
            data = data[starts[0] : stops[-1]]
        else:
            data = np.concatenate(
                [data[:0], *(data[start:stop] for start, stop in zip(starts, stops, strict=True))]
            )
        counts, beyond = np.divmod(stops - starts, self.entry.itemsize)
        if beyond.any():
            raise DataError(f"A row of {self.attribute!r} is no whole number of entries.")
        entries = data.view(self.entry)
        columns, bounds = entries["column"].copy(), np.append(0, counts.cumsum())
        if columns.view(np.uint32).max(initial=0) >= self.width:  # SciPy and torch would write there.
            raise DataError(f"A row of {self.attribute!r} has a column outside its width of {self.width:,}.")
        bounds = bounds.astype(np.int32) if len(columns) < 2**31 else bounds
        matrix = self.scipy.csr_array((entries["value"].copy(), columns, bounds), (len(starts), self.width))
        matrix.sum_duplicates()
        return matrix

    def rows_of(self, batch: Any) -> list[Any]:
        """A batch's rows, as CSR arrays of one dimension."""
        return [
            self.scipy.csr_array(
                (batch.data[start:stop], batch.indices[start:stop], [0, stop - start]), self.shape
            )
            for start, stop in pairwise(batch.indptr.tolist())
        ]

    def decode(self, stored: Any) -> Any:
        return self.rows_of(
            self.batch(np.frombuffer(stored, np.uint8), np.array([0]), np.array([len(stored)]))
        )[0]

    def savable(self, stored: bytes) -> Any:
        return self.decode(stored)

    # Previewing and exporting

    def preview(self, raw: Any) -> Preview:
        entries = np.frombuffer(raw, self.entry)
        shown = ", ".join(f"{column}: {value!s}" for column, value in entries[:_SHOWN_ENTRIES])
        return Code(shown + ", …" * (len(entries) > _SHOWN_ENTRIES), f"{len(entries):,} of {self.width:,}")

    def brief(self, raw: Any) -> str:
        return briefly(f"{len(raw) // self.entry.itemsize:,} entries")

    def plain(self, raw: Any) -> Any:
        row = self.decode(raw)
        return {"indices": row.indices.tolist(), "values": row.data.tolist()}

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        return (to_json(self.plain(raw)) for raw in raws)

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        raws = values.to_pylist()
        bounds = np.cumsum([0, *map(len, raws)])
        batch = self.batch(np.frombuffer(b"".join(raws), np.uint8), bounds[:-1], bounds[1:])
        lists = (pa.ListArray.from_arrays(batch.indptr, one) for one in (batch.indices, batch.data))
        return pa.StructArray.from_arrays(list(lists), ["indices", "values"])
