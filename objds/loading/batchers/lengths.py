"""A budget's arguments, and the lengths that it counts, as whole numbers."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.schema import NUMBER_TYPES, DataAttribute
from objds.views.documents import lengths_of
from objds.views.labels import labels_in
from objds.views.view import View

MOST_TOKENS = 2**31 - 1
_FRACTION_BITS = 30


class Budget(NamedTuple):
    given: float
    """The user's `max_tokens`."""
    room: int
    """The limit on a batch's rows times its longest length, in ticks."""
    multiple: int
    max_rows: int | None
    ticks: float = 1
    """Ticks for each unit of length. More than one where lengths have fractions, as seconds do."""
    columns: int = 1

    def shown(self, ticks: int) -> str:
        return f"{ticks:,}" if self.ticks == 1 else f"{ticks / self.ticks:,.6g}"


def checked_max_tokens(given: Any) -> float:
    if (
        isinstance(given, Real)
        and not isinstance(given, int | np.integer)
        and 0 < float(given) <= MOST_TOKENS
    ):
        return int(number) if (number := float(given)).is_integer() else number
    return whole_number("max_tokens", given, 1, MOST_TOKENS)


def measured(
    view: View, max_tokens: float, length: Any, multiple_of: int, max_rows: int | None
) -> tuple[Budget, DataAttribute | np.ndarray]:
    """The budget, and the attribute or the array that gives each row's length."""
    names = [length] if isinstance(length, str) else length if names_attributes(length) else []
    columns = max(1, len(names))
    # Several columns are each as wide as the longest, which bounds them padded together or apart.
    budget = Budget(max_tokens, max(1, int(max_tokens // columns)), multiple_of, max_rows, columns=columns)
    attributes = [_measurable(view, name) for name in names]
    if len(attributes) == 1 and attributes[0].varies and attributes[0].datatype.length_unit != "seconds":
        return budget, attributes[0]
    lengths = np.max([_stored(view, one) for one in attributes], axis=0) if names else _given(view, length)
    if len(bad := np.flatnonzero(~((lengths >= 0) & (lengths < math.inf)))):
        raise ConfigError(f"A length is finite and not negative, and row {bad[0]} has {lengths[bad[0]]}.")
    if lengths.dtype.kind == "f":
        # A power of two, so that whole lengths still fill a budget exactly.
        ticks = 2.0 ** (_FRACTION_BITS - math.frexp(max_tokens)[1])
        multiple = math.ceil(multiple_of * ticks) if multiple_of > 1 else 1
        budget = budget._replace(room=int(max_tokens / columns * ticks), multiple=multiple, ticks=ticks)
        lengths = np.ceil(lengths.astype(np.float64) * ticks)
    return budget, np.minimum(lengths, np.float64(2**52)).astype(np.int64)  # So that none wraps.


def names_attributes(given: Any) -> bool:
    """Whether an argument names attributes, rather than giving a value for each row."""
    return isinstance(given, str) or (
        isinstance(given, list | tuple) and bool(given) and all(isinstance(one, str) for one in given)
    )


def _measurable(view: View, name: str) -> DataAttribute:
    usable = {
        one.name: one
        for one in view.storage.snapshot.schema
        if one.varies or (one.type in NUMBER_TYPES and one.dtype.kind in "iufV" and set(one.shape) <= {1})
    }
    if name not in usable:
        raise ConfigError(
            f"length names a variable-length attribute or one with a number for each row, one of {list(usable)}, "
            f"and not {name!r:.80}."
        )
    return usable[name]


def _stored(view: View, attribute: DataAttribute) -> np.ndarray:
    if attribute.varies:
        return np.concatenate(
            [np.empty(0, int), *(lengths_of(view.storage, attribute, one) for one in view.chunks())]
        )
    numbers = labels_in(view, attribute.name, "length")
    return numbers if numbers.dtype.kind in "iu" else numbers.astype(np.float64)


def _given(view: View, length: Any) -> np.ndarray:
    try:
        lengths = np.asarray(length)
    except (TypeError, ValueError, RuntimeError):
        lengths = np.asarray(None)
    if lengths.shape != (len(view),) or lengths.dtype.kind not in "iuf":
        raise ConfigError(
            f"With max_tokens, length is the name of an attribute, several names, or a number from 0 up for each of "
            f"the {len(view):,} rows, not {length!r:.80}."
        )
    return lengths
