"""An object's buffers, regrouped into the parts of an upload without being copied."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from objds.store.base import Bytes

DEFAULT_PART_SIZE = 64 * 2**20

# S3's limits, which are within Azure's and Google's, but for Azure's largest block.
_SMALLEST_PART = 5 * 2**20
_LARGEST_PART = 4000 * 2**20
_MOST_PARTS = 10_000


@contextmanager
def in_parts(buffers: Sequence[Bytes], part_size: int | None) -> Iterator[list[list[memoryview]]]:
    """One part or more, valid inside the block."""
    # Every view is released here: one kept by a traceback would stop its owner closing a memory map.
    with ExitStack() as views:
        whole = [views.enter_context(memoryview(buffer)) for buffer in buffers]
        flat = [views.enter_context(view.cast("B")) for view in whole if view.nbytes]
        size = sum(map(len, flat))
        part_size = max(part_size or DEFAULT_PART_SIZE, _SMALLEST_PART, -(-size // _MOST_PARTS))
        part_size = min(part_size, _LARGEST_PART)
        yield [flat] if size <= part_size else list(_regroup(flat, part_size, views))


def _regroup(flat: list[memoryview], part_size: int, views: ExitStack) -> Iterator[list[memoryview]]:
    part: list[memoryview] = []
    room = part_size
    for view in flat:
        start = 0
        while start < len(view):
            part.append(piece := views.enter_context(view[start : start + room]))
            start += len(piece)
            room -= len(piece)
            if not room:
                yield part
                part, room = [], part_size
    if part:
        yield part
