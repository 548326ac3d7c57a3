"""A variable as the rows of an array."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from objds.importers.surveying.batches import ReadRows
from objds.importers.surveying.fields import add_array
from objds.importers.surveying.survey import PartBuilder, Survey
from objds.importers.variables import cf
from objds.importers.variables.base import ReadBox, Variable
from objds.importers.variables.trajectories import flat_rows, note_if_field
from objds.schema import NUMBER_TYPES


def add_variable(
    table: PartBuilder,
    name: str,
    variable: Variable,
    survey: Survey,
    logs: int = 0,
    axes: tuple[int, ...] = (),
    is_linked: bool = True,
) -> None:
    """With `logs`, that many lie along its first axis, and their rows along the second. `axes` transposes it first."""
    dtype, opener = variable.dtype, variable.opener
    if not dtype.base.names and not table.options.wants(name):
        return
    special = variable.special_fields(name, table)
    if dtype.kind in "iuf" and dtype.name in NUMBER_TYPES and not special:
        special[()] = partial(cf.number_field, variable, survey)
    order = axes or tuple(range(len(variable.shape)))
    shape = tuple(variable.shape[axis] for axis in order)

    @contextmanager
    def opened() -> Iterator[ReadRows]:
        read = partial(_transposed, opener(), axes) if axes else opener()
        yield flat_rows(read, shape[1]) if logs else lambda start, stop: read((slice(start, stop),))

    as_rows = shape
    chunk = tuple(variable.chunks[axis] for axis in order) if variable.chunks else (1, 1)
    if logs:
        chunk, as_rows = (chunk[0] * shape[1] if chunk[0] > 1 else chunk[1],), (logs * shape[1], *shape[2:])
    add_array(table, name, dtype, as_rows, opened, chunk_rows=chunk[0], special=special)
    if not (array := table.arrays[-1]).schema:
        return
    if logs:
        array.logs, array.axes = logs, (order[1], order[0], *order[2:])
    else:
        array.axes = axes
        note_if_field(variable, survey)
    variable.require_readable()
    variable.inspect(array, table, survey)
    if survey.is_link and is_linked:
        with table.trying(name, always=True):
            array.addresses, array.place = variable.addresses(array), variable.place


def _transposed(read: ReadBox, axes: tuple[int, ...], box: tuple[slice, ...]) -> np.ndarray:
    slices = dict(zip(axes, box, strict=False))
    block = read(tuple(slices.get(axis, slice(None)) for axis in range(len(axes))))
    return block.transpose(*axes, *range(len(axes), block.ndim))
