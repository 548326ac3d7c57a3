"""Fields shaped (trajectory, time, ...), and the coordinates and constants that lie beside them."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import h5py
import numpy as np

from objds.errors import DataError
from objds.importers.surveying.batches import ReadRows
from objds.importers.surveying.survey import Log, Part, PartBuilder, Survey, Unreadable
from objds.importers.variables import cf
from objds.importers.variables.base import ReadBox, Variable, all_values
from objds.importers.variables.constants import MAX_CONSTANT_BYTES, without_marks
from objds.views.constants import EACH, SHARED, constants_file

_KEPT_BYTES = 2**16


def fields_of(
    variables: Mapping[str, Variable], stem: str, table: PartBuilder, survey: Survey
) -> tuple[dict[str, Variable], int]:
    """The fields, and their number of trajectories. All else goes into the file of constants of `stem`."""
    wanted = {name: one for name, one in variables.items() if table.options.wants(name) or one.dtype.names}
    varying = {
        name: one
        for name, one in wanted.items()
        if len(one.shape) > 1 and one.size and False not in _varies(one)
    }
    if not varying:
        raise DataError(
            f"{table.origin} holds no field shaped (trajectory, time, ...). Check --log-per and --select."
        )
    shape = max(varying.values(), key=lambda one: one.size).shape
    fields = {name: one for name, one in varying.items() if one.shape[:2] == shape[:2]}
    constants: dict[str, Callable[[], np.ndarray]] = {}
    size = 0
    for name, variable in wanted.items():
        if name in fields or variable.is_null or not table.options.wants(name):
            continue
        with table.trying(name):
            variable.require_readable()
            if variable.dtype.hasobject and not h5py.check_string_dtype(variable.dtype):
                raise Unreadable("is no field of (trajectory, time, ...), and holds neither numbers nor text")
            if (size := size + variable.nbytes) > MAX_CONSTANT_BYTES:
                raise Unreadable(f"is not shaped {shape[:2]} + ..., and is too large to keep as a constant")
            kind = EACH if _is_per_log(name, variable, shape, survey) else SHARED
            is_raw = survey.options.raw
            constants[kind + name] = (
                partial(all_values, variable.opener) if is_raw else cf.values_of(variable)
            )
            survey.tally(
                "don't run along both trajectory and time, and are kept as constants", name, "arrays"
            )
    if constants:
        # Small ones are read now, since opening a remote file again takes several round trips.
        kept = _packed(constants) if size <= _KEPT_BYTES else None
        survey.add_file(constants_file(stem), table.origin, lambda: [kept or _packed(constants)])
        survey.constant_bytes += size
    return fields, shape[0]


def logs_of(part: Part, stem: str) -> list[Log]:
    count = part.arrays[0].logs
    length = (part.rows or 0) // count
    return [Log(f"{stem}/{log}", log * length, (log + 1) * length) for log in range(count)]


def flat_rows(read_box: ReadBox, length: int) -> ReadRows:
    """A field's time steps, one trajectory after the other."""

    def read(start: int, stop: int) -> np.ndarray:
        blocks = []
        while start < stop:
            log, step = divmod(start, length)
            if step or stop - start < length:
                blocks.append(read_box((slice(log, log + 1), slice(step, step + stop - start)))[0])
            else:
                block = read_box((slice(log, stop // length),))
                blocks.append(block.reshape(-1, *block.shape[2:]))
            start += len(blocks[-1])
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    return read


def note_if_field(variable: Variable, survey: Survey) -> None:
    """For a variable whose trajectories are about to become rows."""
    if _varies(variable) == (True, True):
        survey.note("Each row is a whole trajectory. --log-per axis makes each time step a row.")


def _varies(variable: Variable) -> tuple[bool | None, ...]:
    """Whether it has an axis of trajectories and one of time, where it says so as The Well's files do."""
    told = (variable.attribute(key) for key in ("sample_varying", "time_varying"))
    return tuple(bool(one) if isinstance(one, bool | np.bool_ | np.integer) else None for one in told)


def _is_per_log(name: str, variable: Variable, fields: tuple[int, ...], survey: Survey) -> bool:
    by_log = _varies(variable)[0]
    if variable.shape[:1] != fields[:1] or by_log is not None:
        return bool(by_log) and variable.shape[:1] == fields[:1]
    if (
        variable.shape == fields[1 : 1 + len(variable.shape)]
        or variable.shape == fields[2 : 2 + len(variable.shape)]
        or (len(variable.shape) == 1 and variable.size in fields[1:])
    ):
        survey.note(
            f"{name!r} may run along trajectories or along another axis, so every log gets all of it."
        )
        return False
    return True


def _packed(constants: Mapping[str, Callable[[], np.ndarray]]) -> bytes:
    arrays: dict[str, Any] = {name: without_marks(read()) for name, read in constants.items()}
    np.savez(memory := io.BytesIO(), **arrays)
    return memory.getvalue()
