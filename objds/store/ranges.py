"""A large download, as ranges side by side."""

from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from contextlib import closing

from objds.store.base import Bytes
from objds.store.transfers import Traffic, count_moved, is_abandoned
from objds.store.transfers.queue import current_queue

WHOLE_BYTES = 24 * 2**20
"""The largest download that is made as one request. A shard of the default size is below it."""
RANGE_BYTES = 8 * 2**20

ReadRange = Callable[[int, int, memoryview | None], Generator[Bytes, None, None]]
"""An object's bytes from a start to a stop, as `Store.stream` gives them."""


def stream_in_ranges(
    traffic: Traffic, read: ReadRange, size: int, into: memoryview | None
) -> Generator[Bytes, None, None]:
    def counted(start: int, stop: int, target: memoryview | None) -> Generator[Bytes, None, None]:
        with closing(read(start, stop, target)) as pieces:
            for piece in pieces:
                if is_abandoned():
                    raise CancelledError
                count_moved(len(piece))
                yield piece

    def fetch(start: int) -> memoryview:
        stop = min(start + RANGE_BYTES, size)
        target = into[start:stop] if into else memoryview(bytearray(stop - start))
        for _ in counted(start, stop, target):
            pass
        return target

    if size <= WHOLE_BYTES:
        return counted(0, size, into)
    queue = current_queue() or traffic.downloads()
    return queue.each(fetch, range(0, size, RANGE_BYTES), lambda _: RANGE_BYTES)
