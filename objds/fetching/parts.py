"""Parts: the rows and arrays of one shard that one transfer fetches, and how runs of rows are cut into them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from objds.fetching.shards import ShardSet
from objds.sampling.arrays import edges_of_equal
from objds.sampling.units import RowRuns

_NEAR_BYTES = 32 * 1024
_PIECES_A_SHARD, _WORTH_A_REQUEST_BYTES = 16, 128 * 1024
# Besides its rows, a part takes the rest of the blocks and pages at their ends, and its shard's table and small arrays.
_RUN_BYTES, _PART_BYTES = 8 * 1024, 8 * 1024


class Part(NamedTuple):
    shard: int
    arrays: tuple[int, ...]
    """The arrays' numbers in the dataset."""
    runs: tuple[tuple[int, int], ...]
    """Half-open ranges of rows in that shard."""
    size: int
    """About how many bytes it takes."""
    is_whole: bool


def whole_part(shards: ShardSet, number: int) -> Part:
    shard = shards.entries[number]
    return Part(
        number, tuple(sorted(shards.run_of(number).places)), ((0, shard.rows),), shard.cached_size, True
    )


def no_rows_of(number: int) -> Part:
    """An empty part. Fetching it creates the shard's copy, or checks the existing one."""
    return Part(number, (), (), 0, False)


def all_rows_of(shards: ShardSet, numbers: np.ndarray) -> RowRuns:
    return RowRuns(shards.starts[numbers], shards.ends[numbers], np.arange(len(numbers)))


def parts_of(
    shards: ShardSet,
    arrays: tuple[int, ...],
    runs: RowRuns,
    joined: int = 0,
    skipped: np.ndarray | None = None,
) -> Iterator[tuple[int, Part]]:
    """One for each owner and shard, with that owner, but none for the shards that `skipped` marks.

    Runs that are short beside `joined` pieces take their neighbours along.
    """
    (starts, stops, owners), numbers = runs.cut_at(shards.ends)
    if skipped is not None:
        starts, stops, owners, numbers = (one[~skipped[numbers]] for one in (starts, stops, owners, numbers))
    if not len(numbers):
        return
    firsts, row_bytes = shards.starts[numbers], shards.bytes_a_row(arrays, numbers)
    starts, stops, rows = starts - firsts, stops - firsts, shards.ends[numbers] - firsts
    if joined:
        piece = np.maximum(rows // _PIECES_A_SHARD, _WORTH_A_REQUEST_BYTES // row_bytes).astype(np.int64)
        enough = joined * piece
        grain = np.where(2 * (stops - starts) < enough, enough, 1)
        grain[enough >= rows] = rows[enough >= rows]
        starts, stops = starts // grain * grain, np.minimum(-(-stops // grain) * grain, rows)

    keys = owners * len(shards.entries) + numbers
    order = np.lexsort((starts, keys))
    keys, starts, stops, row_bytes = keys[order], starts[order], stops[order], row_bytes[order]
    # Lifting each part above the one before lets one running maximum serve them all.
    lift = (np.diff(keys, prepend=keys[0]) > 0).cumsum() * int(rows.max())
    stops = np.maximum.accumulate(stops + lift) - lift
    begins = np.append(
        True, (keys[1:] > keys[:-1]) | ((starts[1:] - stops[:-1]) * row_bytes[1:] > _NEAR_BYTES)
    )
    keys, starts, stops = keys[begins], starts[begins], stops[np.roll(begins, -1)]

    edges = edges_of_equal(keys)
    sizes = np.add.reduceat((stops - starts) * row_bytes[begins] + _RUN_BYTES, edges[:-1]) + _PART_BYTES
    pairs = list(zip(starts.tolist(), stops.tolist(), strict=True))
    for (first, stop), key, size in zip(
        pairwise(edges.tolist()), keys[edges[:-1]].tolist(), sizes.tolist(), strict=True
    ):
        owner, number = divmod(key, len(shards.entries))
        shard = shards.entries[number]
        if pairs[first] == (0, shard.rows) and len(arrays) == len(shards.run_of(number).arrays):
            yield owner, whole_part(shards, number)
        else:
            size = min(int(size) + shard.table_size, shard.cached_size)
            yield owner, Part(number, arrays, tuple(pairs[first:stop]), size, False)
