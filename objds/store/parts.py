"""An object's buffers, regrouped into the parts of an upload without being copied."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from objds.store.base import Bytes
from objds.store.transfers import Traffic, count_moved
from objds.store.transfers.queue import current_queue

R = TypeVar("R")

_WHOLE_BYTES = 64 * 2**20
_PART_BYTES = (
    16 * 2**20
)  # So that an object just too large for one request already takes several connections.

# S3's limits, which are within Azure's and Google's, but for Azure's largest block.
_SMALLEST_PART = 5 * 2**20
_LARGEST_PART = 4000 * 2**20
_MOST_PARTS = 10_000


@contextmanager
def in_parts(buffers: Sequence[Bytes], part_size: int | None) -> Iterator[list[list[memoryview]]]:
    """One part or more, valid inside the block."""
    # Every view is released here: one kept by a traceback would stop its owner closing a memory map.
    with ExitStack() as views:
        whole = [_until_exit(memoryview(buffer), views) for buffer in buffers]
        flat = [_until_exit(view.cast("B"), views) for view in whole if view.nbytes]
        size = sum(map(len, flat))
        default = _WHOLE_BYTES if size <= _WHOLE_BYTES else _PART_BYTES
        part_size = max(part_size or default, _SMALLEST_PART, -(-size // _MOST_PARTS))
        part_size = min(part_size, _LARGEST_PART)
        yield [flat] if size <= part_size else list(_regroup(flat, part_size, views))


def send_parts(
    traffic: Traffic,
    parts: list[list[memoryview]],
    send: Callable[[int, list[memoryview]], R],
    copies: bool = False,
) -> list[R]:
    """Calls `send` with each part's number and buffers, side by side. It takes memory only if it `copies` them."""

    def counted(number: int) -> R:
        result = send(number, parts[number])
        count_moved(size_of(parts[number]))
        return result

    queue = current_queue() or traffic.uploads()
    return list(queue.each(counted, range(len(parts)), lambda number: copies * size_of(parts[number])))


def size_of(part: list[memoryview]) -> int:
    return sum(map(len, part))


def _until_exit(view: memoryview, views: ExitStack) -> memoryview:
    def release() -> None:
        with suppress(BufferError):  # After Ctrl-C, a thread may still be hashing or sending it.
            view.release()

    views.callback(release)
    return view


def _regroup(flat: list[memoryview], part_size: int, views: ExitStack) -> Iterator[list[memoryview]]:
    part: list[memoryview] = []
    room = part_size
    for view in flat:
        start = 0
        while start < len(view):
            part.append(piece := _until_exit(view[start : start + room], views))
            start += len(piece)
            room -= len(piece)
            if not room:
                yield part
                part, room = [], part_size
    if part:
        yield part
