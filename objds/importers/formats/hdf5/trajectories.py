"""Fields shaped (trajectory, time, ...), and the coordinates and constants that lie beside them."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import h5py
import numpy as np

from objds.errors import DataError
from objds.importers.batches import ReadRows
from objds.importers.formats.hdf5 import cf
from objds.importers.formats.hdf5.bit_fields import attribute
from objds.importers.formats.hdf5.files import require_readable
from objds.importers.survey import Survey, Table, Unreadable
from objds.views.constants import EACH, SHARED, constants_file

_MAX_CONSTANT_BYTES = 2**30
_KEPT_BYTES = 2**16


def fields_of(
    found: Sequence[cf.Found], stem: str, reopen: Callable[[str], Any], table: Table, survey: Survey
) -> tuple[list[cf.Found], int]:
    """The fields, and their number of trajectories. All else goes into the file of constants of `stem`."""
    wanted = [
        one
        for one in cf.with_values(found, table, survey)
        if isinstance(one[1], h5py.Dataset) and (table.options.wants(one[0]) or one[1].dtype.names)
    ]
    varying = [
        node
        for _, node, _ in wanted
        if len(node.shape or ()) > 1 and node.size and False not in _varies(node)
    ]
    if not varying:
        raise DataError(
            f"{table.origin} holds no field shaped (trajectory, time, ...). Check --log-per and --select."
        )
    shape = max(varying, key=lambda node: node.size).shape
    fields = [one for one in wanted if one[1] in varying and one[1].shape[:2] == shape[:2]]
    constants: dict[str, str] = {}
    size = 0
    for name, node, location in wanted:
        if (name, node, location) in fields or node.shape is None or not table.options.wants(name):
            continue
        with table.trying(name):
            require_readable(node)
            if node.dtype.hasobject and not h5py.check_string_dtype(node.dtype):
                raise Unreadable("is no field of (trajectory, time, ...), and holds neither numbers nor text")
            if (size := size + node.nbytes) > _MAX_CONSTANT_BYTES:
                raise Unreadable(f"is not shaped {shape[:2]} + ..., and is too large to keep as a constant")
            constants[(EACH if _is_per_log(name, node, shape, survey) else SHARED) + name] = location
            survey.tally(
                "don't run along both trajectory and time, and are kept as constants", name, "arrays"
            )
    if constants:
        contents = partial(_packed, constants, reopen, survey.options.raw)
        # Small ones are read now, since opening a remote file again takes several round trips.
        kept = contents() if size <= _KEPT_BYTES else None
        survey.add_file(constants_file(stem), table.origin, lambda: [kept or contents()])
        survey.constant_bytes += size
    return fields, shape[0]


def flat_rows(dataset: Any) -> ReadRows:
    """Its time steps, one trajectory after the other."""
    length = dataset.shape[1]

    def read(start: int, stop: int) -> np.ndarray:
        blocks = []
        while start < stop:
            log, step = divmod(start, length)
            if step or stop - start < length:
                blocks.append(dataset[log : log + 1, step : step + stop - start][0])
            else:
                block = dataset[log : stop // length]
                blocks.append(block.reshape(-1, *block.shape[2:]))
            start += len(blocks[-1])
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    return read


def note_if_field(dataset: Any, survey: Survey) -> None:
    """For a dataset whose trajectories are about to become rows."""
    if _varies(dataset) == (True, True):
        survey.note("Each row is a whole trajectory. --log-per axis makes each time step a row.")


def _varies(node: Any) -> tuple[bool | None, ...]:
    """Whether it has an axis of trajectories and one of time, where it says so as The Well's files do."""
    told = (attribute(node, key) for key in ("sample_varying", "time_varying"))
    return tuple(bool(one) if isinstance(one, np.bool_ | np.integer) else None for one in told)


def _is_per_log(name: str, node: Any, fields: tuple[int, ...], survey: Survey) -> bool:
    by_log = _varies(node)[0]
    if node.shape[:1] != fields[:1] or by_log is not None:
        return bool(by_log) and node.shape[:1] == fields[:1]
    if (
        node.shape == fields[1 : 1 + node.ndim]
        or node.shape == fields[2 : 2 + node.ndim]
        or (node.ndim == 1 and len(node) in fields[1:])
    ):
        survey.note(
            f"{name!r} may run along trajectories or along another axis, so every log gets all of it."
        )
        return False
    return True


def _packed(constants: dict[str, str], reopen: Callable[[str], Any], raw: bool) -> bytes:
    arrays: dict[str, Any] = {}
    for name, location in constants.items():
        node = reopen(location)
        values = np.asarray(node.asstr()[()], str) if node.dtype.hasobject else np.asarray(node[()])
        if values.dtype.kind in "iuf" and not raw:
            values = cf.decoded(node, values)
        arrays[name] = (
            values if values.dtype.names else values.astype(np.dtype(values.dtype.str).newbyteorder("="))
        )
    np.savez(memory := io.BytesIO(), **arrays)
    return memory.getvalue()
