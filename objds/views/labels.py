"""A label for each item, to stratify or to group by."""

from typing import Any

import numpy as np

from objds.errors import ConfigError, UnknownNameError
from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.arrays import Ragged
from objds.schema import DataAttribute
from objds.views.base import Items
from objds.views.view import View


def labels_in(items: Items, given: Any, option: str) -> np.ndarray:
    """Each item's label, from an attribute's name or from the labels themselves. Errors name the argument `option`."""
    if isinstance(given, str):
        return items.stored_labels(lambda view: _stored(view, attribute_of(view.storage, given), option))
    try:
        labels = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        labels = np.asarray(None)
    if labels.dtype == object and all(isinstance(one, str) for one in labels.flat):
        labels = labels.astype(str)
    if labels.shape not in ((len(items),), (len(items), 1)) or labels.dtype.kind not in "biufSU":
        raise ConfigError(
            f"{option} is an attribute's name, or a number or a text for each of the {len(items):,} rows, not "
            f"{given!r:.80}."
        )
    return labels.reshape(-1)


def attribute_of(storage: RowStorage, name: object) -> DataAttribute:
    stored = {attribute.name: attribute for attribute in storage.snapshot.schema}
    if not isinstance(name, str) or name not in stored:
        raise UnknownNameError(f"{storage.store.url()} has no attribute {name!r}, only {list(stored)}.")
    return stored[name]


def _stored(view: View, attribute: DataAttribute, option: str) -> np.ndarray:
    is_text = attribute.datatype.is_label
    if not is_text and (attribute.varies or any(size != 1 for size in attribute.shape)):
        raise ConfigError(f"{option} needs one number or text for each row, and not {attribute!r}.")
    numbers: dict[Any, int] = {}
    pieces = []
    for _, (column,) in view.scan(Plan(view.storage.shards, [attribute])):
        if isinstance(column, Ragged):
            bounds = zip(column.starts.tolist(), column.stops.tolist(), strict=True)
            texts = (column.data[start:stop].tobytes() for start, stop in bounds)
            column = np.array([numbers.setdefault(one, len(numbers)) for one in texts], np.int64)
        pieces.append(column.reshape(-1))
    return np.concatenate(pieces) if pieces else np.empty(0, np.int64)
