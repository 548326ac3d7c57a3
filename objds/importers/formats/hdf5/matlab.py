"""MATLAB 7.3 files: HDF5 in which every array is transposed, and cells are references."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from objds.datatypes.registry import kind_of
from objds.importers.formats.hdf5.files import require_readable, text_attribute
from objds.importers.surveying.batches import RawBatch, careful_reads, even_reads
from objds.importers.surveying.fields import AsType
from objds.importers.surveying.survey import Array, PartBuilder, Survey, Unreadable
from objds.schema import DataAttribute

Reopen = Callable[[], Any]

_TYPES = {
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    "char": "str",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def is_matlab(node: Any) -> bool:
    """The fields of a struct array have no class of their own."""
    if "MATLAB_class" in node.attrs:
        return True
    is_references = node.id.get_type().get_class() == h5py.h5t.REFERENCE
    return is_references and text_attribute(node.parent, "MATLAB_class") == "struct"


def add_variables(table: PartBuilder, variables: Sequence[tuple[str, Any, Reopen]], survey: Survey) -> None:
    wanted = [variable for variable in variables if table.options.wants(variable[0])]
    axis = table.options.row_axis or _guess_axis([node for _, node, _ in wanted])
    for name, node, reopen in wanted:
        with table.trying(name):
            if _is_cell(node):
                table.arrays.append(_cells(name, node, reopen))
                continue
            table.arrays.append(_matrix(name, node, reopen, axis))
            if not table.options.row_axis and _row_axis(node, "first") != _row_axis(node, "last"):
                survey.note(f"Rows run along MATLAB's {axis} dimension. --row-axis chooses first or last.")


def _guess_axis(nodes: list[Any]) -> str:
    arrays = [node for node in nodes if isinstance(node, h5py.Dataset) and node.shape and node.size > 1]
    first, last = ({node.shape[_row_axis(node, axis)] for node in arrays} for axis in ("first", "last"))
    return "last" if len(last) < len(first) else "first"


def _row_axis(node: Any, axis: str) -> int:
    """The rows' axis in the file's order of dimensions, which is the reverse of MATLAB's."""
    if text_attribute(node, "MATLAB_class") == "char":
        return -1
    if _is_vector(node.shape):
        return 0 if node.shape[0] > 1 else -1
    return -1 if axis == "first" else 0


def _is_vector(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or (len(shape) == 2 and 1 in shape)


def _is_cell(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and h5py.check_ref_dtype(node.dtype) is h5py.Reference


def _is_empty(node: Any) -> bool:
    """An empty array's dataset holds its dimensions, not values."""
    return bool(node.attrs.get("MATLAB_empty", 0))


def _type_of(node: Any) -> str:
    kind = text_attribute(node, "MATLAB_class")
    if "MATLAB_sparse" in node.attrs:
        raise Unreadable("is a sparse matrix: save full() of it")
    if kind not in _TYPES or not isinstance(node, h5py.Dataset):
        raise Unreadable(f"holds a MATLAB {kind!r}: save it as numbers, or as a cell array of char")
    require_readable(node)
    if node.dtype.names:
        if kind not in ("single", "double"):
            raise Unreadable("holds complex integers: save them as double")
        return "complex64" if kind == "single" else "complex128"
    return _TYPES[kind]


def _numbers(block: np.ndarray, type_name: str) -> np.ndarray:
    if not block.dtype.names:
        return block.astype(type_name, copy=False)
    values = np.empty(block.shape, type_name)
    values.real, values.imag = block["real"], block["imag"]
    return values


def _text(codes: np.ndarray) -> str:
    return codes.astype("<u2").tobytes().decode("utf-16-le")


def _matrix(name: str, node: Any, reopen: Reopen, chosen_axis: str) -> Array:
    type_name = _type_of(node)
    if _is_empty(node) or not node.shape:
        raise Unreadable("is empty")
    if kind_of(type_name).is_text and node.ndim > 2:
        raise Unreadable("is a char array of more than two dimensions")
    axis = _row_axis(node, chosen_axis)
    rows = node.shape[axis]
    shape = (node.shape[1:] if axis == 0 else node.shape[:-1])[::-1]
    if kind_of(type_name).is_text or _is_vector(node.shape):
        shape = ()
    row_bytes = node.nbytes // rows
    chunk_rows = node.chunks[axis] if node.chunks else 1

    def read(share: float) -> Iterator[RawBatch]:
        again = reopen()

        def batch(start: int, stop: int) -> RawBatch:
            block = np.moveaxis(again[start:stop].T, -1, 0) if axis == 0 else again[..., start:stop].T
            if kind_of(type_name).is_text:  # MATLAB pads the rows of a char matrix with spaces
                return {name: [_text(codes).rstrip(" ") for codes in block]}
            return {name: _numbers(block, type_name).reshape(-1, *shape)}

        return even_reads(batch, rows, row_bytes, share, chunk_rows)

    size = None if kind_of(type_name).is_text else node.nbytes
    array = Array(name, (DataAttribute(name, type_name, shape),), rows, size, read)
    if not kind_of(type_name).is_text:
        others = range(node.ndim)[::-1]
        array.axes = (0, *others[:-1]) if axis == 0 else tuple(others)
        array.leaves, array.complex_pairs = {name: ((), AsType(type_name))}, bool(node.dtype.names)
    return array


def _cells(name: str, node: Any, reopen: Reopen) -> Array:
    if not _is_vector(node.shape):
        raise Unreadable(f"is a cell array of size {node.shape[::-1]}: save each of its columns on its own")
    file, rows = node.file, node.size
    types, shapes, has_empty = set(), set(), False
    for reference in node[()].flat:
        cell = file[reference]
        if _is_empty(cell):
            has_empty = True
        else:
            types.add(_type_of(cell))
            shapes.add(cell.shape[::-1])
    if len(types) != 1:
        raise Unreadable(f"has cells of {len(types)} types {sorted(types)}, and needs exactly one")
    type_name = types.pop()
    if kind_of(type_name).is_text and any(shape[0] != 1 or len(shape) > 2 for shape in shapes):
        raise Unreadable("has cells with several lines of text")
    attribute = DataAttribute(
        name, type_name, () if kind_of(type_name).is_text else _cell_shape(shapes, has_empty)
    )
    value_of = _cell_reader(attribute)

    def read(share: float) -> Iterator[RawBatch]:
        again = reopen()
        file, references = again.file, again[()].reshape(-1)

        def batch(start: int, stop: int) -> RawBatch:
            values = [value_of(file[reference]) for reference in references[start:stop]]
            return {name: values if attribute.varies else np.stack(values)}

        return careful_reads(batch, rows, share)

    return Array(name, (attribute,), rows, None, read)


def _cell_shape(shapes: set[tuple[int, ...]], has_empty: bool) -> tuple[int | None, ...]:
    if shapes == {(1, 1)} and not has_empty:
        return ()
    if all(map(_is_vector, shapes)):
        shapes = {(math.prod(shape),) for shape in shapes}
    rank = max(map(len, shapes))
    padded = [shape + (1,) * (rank - len(shape)) for shape in shapes]  # MATLAB drops trailing ones
    common = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*padded, strict=True)]
    return (None, *common[1:]) if has_empty and None not in common else tuple(common)


def _cell_reader(attribute: DataAttribute) -> Callable[[Any], Any]:
    if attribute.datatype.is_text:
        return lambda cell: "" if _is_empty(cell) else _text(cell[()])
    rank = len(attribute.shape)

    def value_of(cell: Any) -> np.ndarray:
        if _is_empty(cell):
            return np.empty([size or 0 for size in attribute.shape], attribute.type)
        value = _numbers(cell[()].T, attribute.type)
        return value.reshape((-1,) * rank if rank < 2 else value.shape + (1,) * (rank - value.ndim))

    return value_of
