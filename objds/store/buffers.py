"""Memory for downloads, which goes back to the system once it is dropped."""

import mmap
import sys
from contextlib import suppress

import numpy as np

_LARGE_BYTES = 3 * 2**20


def transient_buffer(size: int) -> np.ndarray:
    """A large one goes back to the system. malloc would keep one or two for every thread that ever ran."""
    return np.empty(size, np.uint8) if size < _LARGE_BYTES else own_pages(size, huge=True)


def own_pages(size: int, huge: bool) -> np.ndarray:
    """Memory straight from the system. Huge pages take far fewer faults to fill, but a write takes a whole one."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)
