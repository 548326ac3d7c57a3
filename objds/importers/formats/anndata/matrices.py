"""Matrices with a row for each cell: CSR, CSC and dense ones, with their columns moved to the joined genes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from objds.datatypes.casts import Refused
from objds.datatypes.sparse import Sparse
from objds.errors import DataError
from objds.format.arrays import Ragged
from objds.importers.files.places import Place
from objds.importers.formats.anndata.frames import encoding_of, variable_in
from objds.importers.linking.ragged import RaggedAddress, SparseRows
from objds.importers.surveying import batches
from objds.importers.surveying.addresses import Address
from objds.importers.surveying.batches import RaggedColumn, RawBatch
from objds.importers.surveying.fields import AsType
from objds.importers.surveying.survey import Array, Unreadable
from objds.importers.variables.base import Group, ReadBox, Variable
from objds.schema import DataAttribute

SPARSE = ("csr_matrix", "csc_matrix")
_TRANSPOSED_ENTRIES = 2**24
"""The entries that one pass over a CSC matrix gathers."""
_SCANNED_ENTRIES = 2**21


@dataclass(frozen=True)
class SparseMatrix:
    rows: int
    width: int
    dtype: np.dtype[Any]
    count: int
    is_csr: bool
    data: Callable[[], ReadBox]
    indices: Callable[[], ReadBox]
    indptr: Callable[[], ReadBox]
    addresses: tuple[Address, Address] | str
    """The addresses of its indices and its data, or the reason why they are copied."""
    place: Place | None

    @classmethod
    def of(cls, group: Group, is_link: bool) -> "SparseMatrix":
        data, indices, indptr = (variable_in(group, key) for key in ("data", "indices", "indptr"))
        shape, is_csr = np.asarray(group.attribute("shape")), encoding_of(group) == "csr_matrix"
        if (
            shape.shape != (2,)
            or {one.dtype.kind for one in (shape, indices, indptr)} - {"i", "u"}
            or data.dtype.kind not in "biuf"
            or indptr.size != shape[0 if is_csr else 1] + 1
            or indices.size != data.size
        ):
            raise Unreadable("is a sparse matrix whose shape, data, indices and indptr don't fit each other")
        if is_link and not is_csr:
            raise Unreadable(
                "is stored by column (CSC), so its rows lie nowhere: import it, or save it as CSR"
            )
        addresses = _addresses(indices, data) if is_link and data.size else "empty"
        rows, width = shape.tolist()
        openers = data.opener, indices.opener, indptr.opener
        return cls(rows, width, data.dtype, data.size, is_csr, *openers, addresses, group.place)

    def array(self, attribute: DataAttribute, places: np.ndarray | None) -> Array:
        """`places` are those of its columns in the attribute."""
        sparse = attribute.datatype
        assert isinstance(sparse, Sparse)
        blocks = self._row_blocks if self.is_csr else self._transposed_blocks

        def read(share: float) -> Iterator[RawBatch]:
            return (_packed(block, attribute, places) for block in blocks(sparse.scipy, share))

        address: RaggedAddress | str = self.addresses if isinstance(self.addresses, str) else ""
        if not isinstance(linked := self.addresses, str):
            address = RaggedAddress(lambda: SparseRows(*linked, self._bounds(), sparse.value_type, places))
        size = self.count * sparse.entry.itemsize
        return Array(
            attribute.name,
            (attribute,),
            self.rows,
            size,
            read,
            addresses={attribute.name: address},
            place=self.place,
        )

    def _bounds(self) -> np.ndarray:
        bounds = self.indptr()(()).astype(np.int64)
        if bounds[0] or bounds[-1] > self.count or (np.diff(bounds) < 0).any():
            raise ValueError("the indptr of a sparse matrix doesn't ascend from 0 through its entries")
        return bounds

    def _stretches(self, entries: int) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Some rows or columns at a time: the first, their bounds, their checked indices and their values."""
        bounds, read_indices, read_data = self._bounds(), self.indices(), self.data()
        limit = self.width if self.is_csr else self.rows
        for first, last in pairwise(_cuts(bounds, entries)):
            box = (slice(int(bounds[first]), int(bounds[last])),)
            indices, values = read_indices(box), read_data(box)
            if indices.size and not 0 <= indices.min() <= indices.max() < limit:
                raise ValueError("a sparse matrix has indices outside its shape")
            native = values.astype(
                np.float32 if values.dtype == np.float16 else values.dtype.name, copy=False
            )
            yield first, bounds[first : last + 1] - bounds[first], indices.astype(np.int64), native

    def _row_blocks(self, scipy: Any, share: float) -> Iterator[Any]:
        for _, bounds, indices, values in self._stretches(int(batches.BATCH_BYTES * share) // 8 + 1):
            yield scipy.csr_array((values, indices, bounds), (len(bounds) - 1, self.width))

    def _transposed_blocks(self, scipy: Any, share: float) -> Iterator[Any]:
        counts = np.zeros(self.rows, np.int64)
        for _, _, indices, _ in self._stretches(_SCANNED_ENTRIES):
            counts += np.bincount(indices, minlength=self.rows)
        for start, stop in pairwise(_cuts(np.append(0, counts.cumsum()), _TRANSPOSED_ENTRIES)):
            columns = [
                scipy.csc_array((values, indices, bounds), (self.rows, len(bounds) - 1))[start:stop]
                for _, bounds, indices, values in self._stretches(_SCANNED_ENTRIES)
            ]
            yield scipy.hstack(columns, "csc").tocsr()


def dense_as_sparse(array: Array, attribute: DataAttribute, places: np.ndarray | None) -> Array:
    sparse = attribute.datatype
    assert isinstance(sparse, Sparse)

    def read(share: float) -> Iterator[RawBatch]:
        for batch in array.read(share):
            values = batch[array.name]
            widened = values.astype(np.float32) if values.dtype == np.float16 else values
            yield _packed(sparse.scipy.csr_array(widened), attribute, places)

    return Array(array.name, (attribute,), array.rows, None, read)


def dense_with_columns(array: Array, places: np.ndarray, width: int) -> Array:
    """NaN where it lacks a gene, as in AnnData's own `concat`."""
    dtype = array.schema[0].dtype
    dtype = dtype if len(places) == width else np.promote_types(dtype, np.float32)

    def read(share: float) -> Iterator[RawBatch]:
        for batch in array.read(share * len(places) / width):
            moved = np.full((len(batch[array.name]), width), 0 if len(places) == width else np.nan, dtype)
            moved[:, places] = batch[array.name]
            yield {array.name: moved}

    schema, size = (DataAttribute(array.name, dtype, width),), (array.rows or 0) * width * dtype.itemsize
    return replace(
        array, schema=schema, size=size, read=read, addresses={array.name: "dense, with other genes"}
    )


def _packed(block: Any, attribute: DataAttribute, places: np.ndarray | None) -> RawBatch:
    sparse = attribute.datatype
    assert isinstance(sparse, Sparse)
    if places is not None:
        shape = block.shape[0], sparse.width
        block = sparse.scipy.csr_array((block.data, places[block.indices], block.indptr), shape)
    block.sum_duplicates()
    try:
        entries = sparse.entries_of(block)
    except Refused as refused:
        raise DataError(
            f"In {attribute.name!r}, {refused.cause.partition('. ')[0]}. Choose a type that holds it with --type"
        ) from None
    bounds = block.indptr.astype(np.int64) * entries.itemsize
    return {
        attribute.name: RaggedColumn(attribute, Ragged(entries.view(np.uint8), bounds[:-1], bounds[1:], None))
    }


def _cuts(bounds: np.ndarray, entries: int) -> list[int]:
    """Row numbers that cut the matrix into stretches of about `entries` entries."""
    inner = bounds.searchsorted(np.arange(entries, bounds[-1], entries))
    return sorted({0, *inner.tolist(), len(bounds) - 1})


def _addresses(*variables: Variable) -> tuple[Address, Address] | str:
    found = []
    for variable in variables:
        attribute = DataAttribute("values", variable.dtype.name)
        leaves = {"values": ((), AsType(attribute.type))}
        array = Array("values", (attribute,), variable.size, None, _unread, leaves=leaves)
        if not isinstance(address := variable.addresses(array).get("values", "converted"), Address):
            return str(address)
        found.append(address.from_group())
    return found[0], found[1]


def _unread(_: float) -> Iterator[RawBatch]:
    return iter(())
