"""Memory for downloads that are soon dropped."""

import mmap
import sys
from contextlib import suppress

import numpy as np

_LARGE_BYTES = 3 * 2**20


def transient_buffer(size: int) -> np.ndarray:
    """A large one goes back to the system. malloc would keep one or two for every thread that ever ran."""
    if size < _LARGE_BYTES:
        return np.empty(size, np.uint8)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":  # Huge pages take far fewer faults to fill.
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
