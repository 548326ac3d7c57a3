"""Blosc, on the calling thread and without the GIL.

python-blosc does that only through settings for the whole process, and numcodecs' own functions fix multiprocessing's
start method. So this calls the c-blosc inside numcodecs, whose `_ctx` functions take every setting as an argument.
"""

import ctypes
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.process import preload
from objds.store import Bytes

_MODULE = "numcodecs.blosc"
_HEADER_BYTES = 16
_SHUFFLE, _AUTOMATIC_BLOCKS, _THREADS = 1, 0, 1


@cache
def c_library() -> Any:
    """The c-blosc library inside numcodecs.

    None where it exports no symbols, as on Windows: numcodecs' functions serve.
    """
    library = ctypes.CDLL(preload(_MODULE).__file__)
    if not hasattr(library, "blosc_compress_ctx"):
        return None
    library.blosc_compress_ctx.argtypes = (
        *(c_int, c_int, c_size_t),  # level, shuffle and item size
        *(c_size_t, c_void_p, c_void_p, c_size_t),  # size, source, destination and room
        *(c_char_p, c_size_t, c_int),  # compressor, block size and threads
    )
    library.blosc_decompress_ctx.argtypes = (c_void_p, c_void_p, c_size_t, c_int)
    return library


def compress(block: np.ndarray, item_bytes: int, level: int, compressor: str) -> bytes:
    if (library := c_library()) is None:
        return bytes(preload(_MODULE).compress(block, compressor.encode(), level, typesize=item_bytes))
    source, out = np.ascontiguousarray(block), np.empty(block.nbytes + _HEADER_BYTES, np.uint8)
    buffers = source.nbytes, source.ctypes.data, out.ctypes.data, out.nbytes
    size = library.blosc_compress_ctx(
        level, _SHUFFLE, item_bytes, *buffers, compressor.encode(), _AUTOMATIC_BLOCKS, _THREADS
    )
    if size <= 0:
        raise ConfigError(f"This build of numcodecs can't compress with blosc:{compressor}. Choose another.")
    return out[:size].tobytes()


def decompress(stored: Bytes, size: int) -> Bytes:
    """Exactly `size` bytes, or a ValueError."""
    if int.from_bytes(stored[4:8], "little") != size:
        raise ValueError(f"it does not inflate to its stated {size:,} bytes")
    # c-blosc takes the header's word for how far it may read.
    is_whole = _HEADER_BYTES <= len(stored) == int.from_bytes(stored[12:16], "little")
    if is_whole and (library := c_library()) is not None:
        source, out = np.frombuffer(stored, np.uint8), np.empty(size, np.uint8)
        if library.blosc_decompress_ctx(source.ctypes.data, out.ctypes.data, size, _THREADS) == size:
            return out.data
    elif is_whole:
        with suppress(RuntimeError):
            return bytes(preload(_MODULE).decompress(stored))
    raise ValueError("it is not valid blosc data")
