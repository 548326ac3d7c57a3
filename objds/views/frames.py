"""Finds the packets that the stored rows of a video refer to, in earlier rows that may have been deleted."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from objds.datatypes.frames.groups import Frame, FrameRow, frame_at, parse_row
from objds.fetching.columns import Plan
from objds.fetching.edited import EditedRows
from objds.fetching.storage import RowStorage
from objds.schema import DataAttribute


def completed(storage: RowStorage, plan: Plan, rows: np.ndarray, columns: Sequence[Any]) -> list[Any]:
    """The columns that were read for these global rows, with each video's as a list of `Frame`s."""
    return [
        _frames(storage, attribute, rows, column)
        if attribute.datatype.needs_earlier_rows and plan.has_values
        else column
        for attribute, column in zip(plan.attributes, columns, strict=True)
    ]


def _frames(storage: RowStorage, attribute: DataAttribute, rows: np.ndarray, column: Any) -> list[Frame]:
    mask, stored = storage.mask, storage.mask.stored(rows)
    numbers, plan = stored.tolist(), Plan(storage.shards, [attribute])
    known = _parsed(numbers, column)
    needed = {number - back for number, row in known.items() for back, _ in row.references if back <= number}
    missing = np.array(sorted(needed - known.keys()), np.int64)
    is_deleted = mask.holds(missing)
    if len(live := missing[~is_deleted]):
        # No shard is downloaded for the one group that its neighbour's first rows need.
        known |= _parsed(live.tolist(), *storage.read_ranged(plan, mask.rows_before(live)))
    if len(deleted := missing[is_deleted]):
        known |= _parsed(deleted.tolist(), *cast(EditedRows, storage.backend()).read_stored(plan, deleted))
    frames = [frame_at(number, known) for number in numbers]
    if mask.count and frames:
        spans = [_span(number, frame, known[number]) for number, frame in zip(numbers, frames, strict=True)]
        for frame, holds in zip(frames, _has_deleted(storage, np.array(spans)).tolist(), strict=True):
            frame.holds_deleted = holds
    return frames


def _parsed(numbers: list[int], column: Any) -> dict[int, FrameRow]:
    data, bounds = column.data.data, zip(numbers, column.starts.tolist(), column.stops.tolist(), strict=True)
    return {number: parse_row(data[start:stop]) for number, start, stop in bounds}


def _span(number: int, frame: Frame, row: FrameRow) -> tuple[int, int]:
    """The stored rows of all the frames in its groups."""
    if not frame.groups:
        return number, number + 1
    own, farthest = frame.groups[-1], max(back for back, _ in row.references)
    before = frame.index + own.frames_before * (len(frame.groups) > 1)
    return max(0, number - max(before, farthest)), number - frame.index + own.frames


def _has_deleted(storage: RowStorage, spans: np.ndarray) -> np.ndarray:
    mask = storage.mask
    found: np.ndarray = mask.stops.searchsorted(spans[:, 0], "right") < mask.starts.searchsorted(spans[:, 1])
    return found


def shards_near_deleted_frames(storage: RowStorage, shards: np.ndarray) -> np.ndarray:
    """The further shards that must be rewritten with these, because they share a group of frames with a deleted one."""
    videos = [one for one in storage.snapshot.schema if one.datatype.needs_earlier_rows]
    chosen, layout = shards.copy(), storage.shards
    if videos and storage.mask.count:
        for step, edges in ((1, layout.starts), (-1, layout.ends - 1)):
            for shard in range(len(chosen))[::step][1:]:
                if chosen[shard - step] and not chosen[shard]:
                    chosen[shard] = any(_is_stored_anew(storage, one, int(edges[shard])) for one in videos)
    return chosen


def _is_stored_anew(storage: RowStorage, attribute: DataAttribute, row: int) -> bool:
    """Whether a row's frame must be encoded again, because its packets, or the row that holds them, can't be kept."""
    plan = Plan(storage.shards, [attribute])

    def holds_deleted(rows: np.ndarray) -> bool:
        (column,) = storage.read_ranged(plan, rows)
        return any(one.holds_deleted for one in _frames(storage, attribute, rows, column))

    own = np.array([row])
    (stored,) = _parsed([row], *storage.read_ranged(plan, own)).values()
    return holds_deleted(own) or holds_deleted(
        np.array([max(0, row - back) for back, _ in stored.references], int)
    )
