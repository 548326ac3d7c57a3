"""A view's stored values on their way to other tools."""

from collections.abc import Iterator, Sequence

import numpy as np

from objds.fetching.columns import Plan
from objds.format.arrays import Column
from objds.schema import DataAttribute
from objds.views.view import View

StoredBatch = tuple[np.ndarray, list[Column]]
"""Some global rows, and their columns."""


def stored_batches(
    view: View, attributes: Sequence[DataAttribute], to_decode: bool = True
) -> Iterator[StoredBatch]:
    """All rows in their order, in batches of bounded size. Only these attributes are fetched, and none is cached."""
    return view.scan(Plan(view.storage.shards, attributes), to_decode)
