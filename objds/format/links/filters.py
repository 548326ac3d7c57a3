"""Undoes a chunk's HDF5 filters, one at a time and each within a bound on its output."""

import bz2
from typing import Any

import numpy as np
from isal import isal_zlib

from objds.format.links.claims import NBIT, SCALE_OFFSET, ZFP, Parameters, claimed_size
from objds.format.links.plugins import run_filter
from objds.store import Bytes

DEFLATE, SHUFFLE, BZIP2 = 1, 2, 307
_UNBOUNDED_READERS = (NBIT, SCALE_OFFSET, ZFP)
_HEADER_BYTES = 2**16

Filter = tuple[int, Parameters]
"""HDF5's number for it, and its parameters."""


def most_filtered_bytes(size: int) -> int:
    """The most that a chunk of `size` bytes takes in its file, or between two of its filters."""
    return 4 * size + _HEADER_BYTES


def unfiltered(stored: Bytes, filters: tuple[Filter, ...], skipped: int, size: int) -> Bytes:
    """Exactly `size` bytes, or a ValueError. `skipped` has a bit for each filter that this chunk went without."""
    for place in reversed(range(len(filters))):
        if not skipped >> place & 1:
            stored = _undone(*filters[place], stored, most_filtered_bytes(size))
    if len(stored) != size:
        raise ValueError(f"it holds {len(stored):,} bytes, not its stated {size:,}")
    return stored


def _undone(code: int, parameters: Parameters, stored: Bytes, limit: int) -> Bytes:
    # The usual ones do without HDF5, whose lock would keep threads from working side by side.
    if code == DEFLATE:
        return inflated(isal_zlib.decompressobj(), "gzip", stored, limit)  # about twice as fast as zlib
    if code == BZIP2:
        return inflated(bz2.BZ2Decompressor(), "bzip2", stored, limit)
    if code == SHUFFLE:
        return _unshuffled(stored, parameters)
    if code == NBIT and parameters[1:2] == (1,):  # It found no bits to leave out.
        return stored
    if (claimed := claimed_size(code, parameters, stored)) > limit:
        raise ValueError(f"the HDF5 filter {code} would inflate it to {claimed:,} bytes")
    if code not in _UNBOUNDED_READERS:
        return run_filter(code, parameters, stored, limit)
    # These read on past the end of a short chunk. Their output then depends on what lies there.
    first, second = (
        run_filter(code, parameters, bytes(stored).ljust(limit, filler), limit) for filler in (b"\0", b"\xff")
    )
    if first != second:
        raise ValueError("it is cut short")
    return first


def inflated(inflater: Any, name: str, stored: Bytes, limit: int) -> bytes:
    try:
        data: bytes = inflater.decompress(stored, limit)
    except (isal_zlib.error, OSError) as error:  # type: ignore[misc]  # Its stub calls the class an instance.
        raise ValueError(f"it is not valid {name} data") from error
    if not inflater.eof:
        raise ValueError("it is cut short, or inflates to more than its stated size")
    return data


def _unshuffled(shuffled: Bytes, parameters: Parameters) -> Bytes:
    if len(parameters) != 1 or not parameters[0]:
        raise ValueError("its items were shuffled by no size")
    width, count = parameters[0], len(shuffled) // parameters[0]
    if width == 1 or count <= 1:
        return shuffled
    source = np.frombuffer(shuffled, np.uint8)
    items, whole = np.empty_like(source), width * count
    for place, plane in enumerate(source[:whole].reshape(width, count)):
        items[place:whole:width] = plane
    items[whole:] = source[whole:]  # Such as a checksum that was added before the shuffle.
    return items.data
