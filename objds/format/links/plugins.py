"""Runs one of HDF5's own filters, or a plugin's, on bytes in memory.

HDF5 takes whatever a filter returns for a whole chunk, and reads past its end if it is shorter. So a filter of
ours comes last in the pipeline, and takes the output with its true size.
"""

import ctypes
import io
import struct
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from objds.errors import FormatError, import_extra
from objds.prefetch import shielded
from objds.process import no_fork, preload
from objds.store import Bytes

# From the numbers that HDF5 leaves for private use.
_STAND_IN, _CAPTURE = 0xFEC0, 0xFEC1
_OPTIONAL = 1

_FilterFunction = ctypes.CFUNCTYPE(
    ctypes.c_size_t,
    ctypes.c_uint,
    ctypes.c_size_t,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)
_CHUNK = (2**16,)  # Older HDF5 lets a chunk be stored in 4 GiB only from this size on.


class _FilterClass(ctypes.Structure):
    """`H5Z_class2_t`."""

    _fields_ = (
        ("version", ctypes.c_int),
        ("id", ctypes.c_int),
        ("encoder_present", ctypes.c_uint),
        ("decoder_present", ctypes.c_uint),
        ("name", ctypes.c_char_p),
        ("can_apply", ctypes.c_void_p),
        ("set_local", ctypes.c_void_p),
        ("filter", _FilterFunction),
    )


class _Capture:
    """The last filter. It is used under `no_fork`, so by one thread at a time."""

    def __init__(self) -> None:
        h5py = preload("h5py")
        self.limit, self.size, self.output = 0, -1, b""
        self._class = _FilterClass(1, _CAPTURE, 1, 1, b"objds", None, None, _FilterFunction(self._take))
        h5py.h5z.register_filter(ctypes.addressof(self._class))

    def _take(self, _flags: int, _count: int, _values: Any, size: int, _room: Any, buffer: Any) -> int:
        self.size = size
        if size <= self.limit:
            self.output = ctypes.string_at(buffer[0], size)
        return 0  # A failure, so that HDF5 copies nothing.


_capture = cache(_Capture)


def run_filter(code: int, parameters: tuple[int, ...], stored: Bytes, limit: int) -> bytes:
    """What the filter decodes `stored` to. More than `limit` bytes are a ValueError."""
    # Off the main thread, since a callback from C would swallow Ctrl-C.
    return shielded(partial(_run, code, parameters, stored, limit))


def _run(code: int, parameters: tuple[int, ...], stored: Bytes, limit: int) -> bytes:
    h5py = preload("h5py")
    with no_fork:
        capture = _capture()
        capture.limit, capture.size = limit, -1
        image = io.BytesIO(_empty_file(code, parameters))
        with suppress(OSError, RuntimeError, KeyError), h5py.File(image, "r+", rdcc_nbytes=0) as file:
            dataset = h5py.h5d.open(file.id, b"chunk")
            dataset.write_direct_chunk((0,), bytes(stored))
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, np.empty(_CHUNK, np.uint8))
        size, output, capture.output = capture.size, capture.output, b""
    if size < 0:
        raise ValueError(f"the HDF5 filter {code} refuses it")
    if size != len(output):
        raise ValueError(f"the HDF5 filter {code} inflates it to {size:,} bytes")
    return output


@lru_cache(maxsize=256)
def _empty_file(code: int, parameters: tuple[int, ...]) -> bytes:
    """An HDF5 file with room for one chunk, and exactly this filter before the capturing one.

    A filter rewrites its parameters when a dataset is made, some so that they no longer describe the stored
    chunk. So the dataset is made with an unknown filter, whose number is then replaced in the file.
    """
    h5py = preload("h5py")
    if not h5py.h5z.filter_avail(code):
        import_extra("hdf5plugin", "hdf5plugin", f"Reading chunks with the HDF5 filter {code}")
    if not h5py.h5z.filter_avail(code):
        raise FormatError(f"Linked chunks use the HDF5 filter {code}, which is not installed here.")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk(_CHUNK)
    settings.set_filter(_CAPTURE, _OPTIONAL, ())  # Reading undoes filters from last to first.
    settings.set_filter(_STAND_IN, _OPTIONAL, parameters)
    memory = io.BytesIO()
    with h5py.File(memory, "w", libver="earliest") as file:  # Its headers have no checksums.
        h5py.h5d.create(file.id, b"chunk", h5py.h5t.NATIVE_UINT8, h5py.h5s.create_simple(_CHUNK), settings)
    image = memory.getvalue()
    old, new = (struct.pack("<4H", one, 0, _OPTIONAL, len(parameters)) for one in (_STAND_IN, code))
    if image.count(old) != 1:
        raise FormatError(
            f"HDF5 {h5py.version.hdf5_version} can't be given the filter {code} of linked chunks."
        )
    return image.replace(old, new)
