"""Undoes a chunk's HDF5 filters."""

import io
import struct
from functools import lru_cache

import numpy as np
from isal import isal_zlib

from objds.errors import FormatError, import_extra
from objds.process import no_fork
from objds.store import Bytes

DEFLATE, SHUFFLE = 1, 2
_STAND_IN = 0xFEC0
_OPTIONAL = 1

Filter = tuple[int, tuple[int, ...]]
"""HDF5's number for it, and its parameters."""


def unfiltered(stored: Bytes, filters: tuple[Filter, ...], skipped: int, size: int) -> Bytes:
    """Exactly `size` bytes, or a ValueError. `skipped` has a bit for each filter that this chunk went without."""
    if skipped:
        filters = tuple(one for place, one in enumerate(filters) if not skipped >> place & 1)
    codes = [code for code, _ in filters]
    if codes not in ([], [DEFLATE], [SHUFFLE], [SHUFFLE, DEFLATE]):
        return _through_hdf5(stored, filters, size)
    # The usual ones do without HDF5, whose lock would keep threads from working side by side.
    if DEFLATE in codes:
        stored = _inflated(stored, size)
    if len(stored) != size:
        raise ValueError(f"it does not hold its stated {size:,} bytes")
    return _unshuffled(stored, filters[0][1]) if SHUFFLE in codes else stored


def _inflated(stored: Bytes, size: int) -> bytes:
    inflater = isal_zlib.decompressobj()  # about twice as fast as zlib
    try:
        inflated = inflater.decompress(stored, size + 1)
    except isal_zlib.error as error:  # type: ignore[misc]  # Its stub calls the class an instance.
        raise ValueError("it is not valid gzip data") from error
    if not inflater.eof:
        raise ValueError(f"it does not inflate to its stated {size:,} bytes")
    return inflated


def _unshuffled(shuffled: Bytes, parameters: tuple[int, ...]) -> Bytes:
    if len(parameters) != 1 or not parameters[0] or len(shuffled) % parameters[0]:
        raise ValueError("its items were shuffled by a size that doesn't divide it")
    if parameters[0] == 1:
        return shuffled
    planes = np.frombuffer(shuffled, np.uint8).reshape(parameters[0], -1)
    items = np.empty(planes.shape[::-1], np.uint8)
    for place, plane in enumerate(planes):
        items[:, place] = plane
    return items.reshape(-1).data


def _through_hdf5(stored: Bytes, filters: tuple[Filter, ...], size: int) -> Bytes:
    import h5py

    values = np.empty(size, np.uint8)
    with no_fork:
        try:
            with h5py.File(io.BytesIO(_empty_file(filters, size)), "r+", rdcc_nbytes=0) as file:
                dataset = h5py.h5d.open(file.id, b"chunk")
                dataset.write_direct_chunk((0,), bytes(stored))
                dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        except (OSError, RuntimeError, KeyError) as error:
            raise ValueError(f"HDF5 can't undo its filters ({error})") from error
    return values.data


@lru_cache(maxsize=256)
def _empty_file(filters: tuple[Filter, ...], size: int) -> bytes:
    """An HDF5 file with room for one chunk, and exactly these filters.

    A filter rewrites its parameters when a dataset is made, some so that they no longer describe the stored
    chunk. So the dataset is made with unknown filters, whose numbers are then replaced in the file.
    """
    import h5py

    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((size,))
    for place, (code, parameters) in enumerate(filters):
        if not h5py.h5z.filter_avail(code):
            import_extra("hdf5plugin", "hdf5plugin", f"Reading chunks with the HDF5 filter {code}")
        if not h5py.h5z.filter_avail(code):
            raise FormatError(f"Linked chunks use the HDF5 filter {code}, which is not installed here.")
        settings.set_filter(_STAND_IN + place, _OPTIONAL, parameters)
    memory = io.BytesIO()
    with h5py.File(memory, "w", libver="earliest") as file:  # Its headers have no checksums.
        h5py.h5d.create(file.id, b"chunk", h5py.h5t.NATIVE_UINT8, h5py.h5s.create_simple((size,)), settings)
    image = memory.getvalue()
    for place, (code, parameters) in enumerate(filters):
        old, new = (
            struct.pack("<4H", one, 0, _OPTIONAL, len(parameters)) for one in (_STAND_IN + place, code)
        )
        if image.count(old) != 1:
            raise FormatError(
                f"HDF5 {h5py.version.hdf5_version} can't be given the filter {code} of linked chunks."
            )
        image = image.replace(old, new)
    return image
