"""The class of each row of a view, to stratify by."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.fetching.columns import Plan
from objds.format.arrays import Ragged
from objds.loading.stages.decode import ragged_values
from objds.views.view import View


def labels_in(view: View, given: Any, plan_for: Callable[[Sequence[str]], Plan]) -> np.ndarray:
    """From an attribute's name, or from the labels themselves."""
    if isinstance(given, str):
        return _stored(view, plan_for([given]))
    try:
        labels = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        labels = np.asarray(None)
    if labels.dtype == object and all(isinstance(one, str) for one in labels.flat):
        labels = labels.astype(str)
    if labels.shape not in ((len(view),), (len(view), 1)) or labels.dtype.kind not in "biufSU":
        raise ConfigError(
            f"stratify is an attribute's name, or a number or a text for each of the {len(view):,} rows, not "
            f"{given!r:.80}."
        )
    return labels.reshape(-1)


def _stored(view: View, plan: Plan) -> np.ndarray:
    (attribute,) = plan.attributes
    is_text = attribute.type in ("str", "bytes")
    if not is_text and (attribute.varies or any(size != 1 for size in attribute.shape)):
        raise ConfigError(f"stratify needs one number or text for each row, and not {attribute!r}.")
    numbers: dict[Any, int] = {}
    pieces = []
    for rows, (column,) in view.scan(plan):
        if isinstance(column, Ragged):
            texts = ragged_values(column, attribute, rows)
            column = np.array([numbers.setdefault(one, len(numbers)) for one in texts], np.int64)
        pieces.append(column.reshape(-1))
    return np.concatenate(pieces) if pieces else np.empty(0, np.int64)
