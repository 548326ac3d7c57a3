"""Rows in pieces of bounded size, however uneven they are."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from objds.read.columns import Plan

if TYPE_CHECKING:
    from objds.read.rows import Rows

_PIECE_BYTES = 32 * 2**20


def bounded_pieces(rows: "Rows", plan: Plan) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """(global rows, columns). Sizes are read first, since earlier rows say nothing of the next ones'."""
    varying = [attribute.name for attribute in plan.attributes if attribute.varies]
    if not varying:
        yield from rows._scan(plan)
        return
    for global_rows, columns in rows._scan(rows._plan_for(varying, values=False)):
        sizes = plan.row_bytes + sum(column.stops - column.starts for column in columns)
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _PIECE_BYTES)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(global_rows)]):
            yield global_rows[start:stop], rows.view.source.read_ranged(plan, global_rows[start:stop])
