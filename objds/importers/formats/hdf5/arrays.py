"""HDF5 datasets as arrays, with the conventions of h5py and PyTables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import h5py
import numpy as np

from objds.importers.batches import ReadRows
from objds.importers.fields import Field, FieldPath, add_array, field_for, ragged_value
from objds.importers.formats.hdf5 import cf, frames
from objds.importers.formats.hdf5.bit_fields import bit_field_paths
from objds.importers.formats.hdf5.files import require_readable, text_attribute
from objds.importers.formats.hdf5.gaps import check_gaps
from objds.importers.formats.hdf5.trajectories import flat_rows, note_if_field
from objds.importers.options import flags
from objds.importers.survey import Survey, Table, Unreadable
from objds.schema import NUMBER_TYPES, DataAttribute

Reopen = Callable[[], Any]
MakeField = Callable[[str, tuple[int, ...]], Field]


def add_dataset(
    table: Table,
    name: str,
    dataset: Any,
    reopen: Reopen,
    survey: Survey,
    logs: int = 0,
    axes: tuple[int, ...] = (),
) -> None:
    """`reopen` gives the dataset again when its rows are read, since its file is closed in between.

    With `logs`, that many lie along its first axis, and their rows along the second. `axes` transposes it first.
    """
    try:
        dtype, shape = dataset.dtype, tuple(dataset.shape or ())
    except (TypeError, ValueError) as error:
        raise Unreadable(f"has a type that h5py can't read ({error})") from None
    if not dtype.base.names and not table.options.wants(name):
        return
    special: dict[FieldPath, MakeField] = {
        path: _bools(dtype if dtype.hasobject and not path else np.dtype("uint8"))
        for path in bit_field_paths(dataset.id.get_type())
    }
    if dtype.kind in "iuf" and dtype.name in NUMBER_TYPES and not special:
        special[()] = partial(cf.number_field, dataset, survey)
    if atom := text_attribute(dataset, "PSEUDOATOM"):
        if atom == "object" and table.options.types.get(name) != "bytes":
            raise Unreadable(
                "holds pickled objects, which are never loaded. "
                f"To keep their bytes, pass {flags('--type', [f'{name}=bytes'])}"
            )
        special[()] = _unicode(h5py.check_vlen_dtype(dtype)) if atom == "vlunicode" else _bytes

    @contextmanager
    def opened() -> Iterator[ReadRows]:
        again = reopen()
        if (again.shape, again.dtype) != (shape, dtype):
            raise ValueError(f"{name!r} changed during the import")
        again = _Transposed(again, axes) if axes else again
        yield flat_rows(again) if logs else lambda start, stop: again[start:stop]

    order = axes or tuple(range(len(shape)))
    as_rows = tuple(shape[axis] for axis in order)
    chunk = tuple(dataset.chunks[axis] for axis in order) if dataset.chunks else (1, 1)
    if logs:
        chunk, as_rows = (chunk[0] * shape[1] if chunk[0] > 1 else chunk[1],), (logs * shape[1], *as_rows[2:])
    add_array(table, name, dtype, as_rows, opened, chunk_rows=chunk[0], special=special)
    if (array := table.arrays[-1]).schema:
        if logs:
            array.logs, array.axes = logs, (1, 0, *order[2:])
        else:
            array.axes = axes
            note_if_field(dataset, survey)
        require_readable(dataset)
        check_gaps(dataset, name, table.origin, survey)
        told = frames.block_meanings(dataset, name, survey)
        array.meanings |= {one.name: told[one.name] for one in array.schema if one.name in told}


class _Transposed:
    """A dataset with its axes in another order, for reading by slices."""

    def __init__(self, dataset: Any, axes: tuple[int, ...]) -> None:
        self._dataset, self._axes = dataset, axes
        self.shape = tuple(dataset.shape[axis] for axis in axes)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        slices = dict(zip(self._axes, key if isinstance(key, tuple) else (key,), strict=False))
        block: np.ndarray = self._dataset[
            tuple(slices.get(axis, slice(None)) for axis in range(len(self._axes)))
        ]
        return block.transpose(*self._axes, *range(len(self._axes), block.ndim))


def _bools(stored: np.dtype[Any]) -> MakeField:
    def make(name: str, shape: tuple[int, ...]) -> Field:
        # The values stay uint8, so that the saver refuses a real bit field rather than flattening it.
        field = field_for(name, stored, shape)
        return field._replace(attribute=DataAttribute(name, "bool", field.attribute.shape))

    return make


def _bytes(name: str, _: tuple[int, ...]) -> Field:
    return Field(DataAttribute(name, "bytes"), lambda block: [value.tobytes() for value in block])


def _unicode(element: np.dtype[Any]) -> MakeField:
    def convert(block: np.ndarray) -> list[str]:
        return [ragged_value(value, element).astype("<u4").tobytes().decode("utf-32-le") for value in block]

    return lambda name, _: Field(DataAttribute(name, "str"), convert)
