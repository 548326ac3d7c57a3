"""Compression of one block, byte for byte as HDF5's own filters do it."""

import bz2
import zlib
from functools import cache
from typing import Any

import numpy as np

from objds.store import Bytes

NONE = "none"
CODECS = (NONE, "zlib", "bzip2", "blosc")
BLOSC_LIBRARIES = ("blosclz", "lz4", "lz4hc", "zlib", "zstd")
COMPLIBS = ("zlib", "bzip2", "blosc", *(f"blosc:{name}" for name in BLOSC_LIBRARIES))


def codec_of(compressor: dict[str, Any]) -> str:
    return str(compressor["complib"]).partition(":")[0] if compressor["complevel"] else NONE


def encode_block(block: np.ndarray, item_bytes: int, compressor: dict[str, Any]) -> bytes:
    """Compress a uint8 array. Its items' bytes are shuffled first, which is what makes numbers shrink."""
    codec, _, library = compressor["complib"].partition(":")
    level = compressor["complevel"]
    if codec == "blosc":
        return bytes(_blosc().compress(block.data, item_bytes, level, cname=library or "blosclz"))
    shuffled = np.ascontiguousarray(block.reshape(-1, item_bytes).T).reshape(-1).data
    return zlib.compress(shuffled, level) if codec == "zlib" else bz2.compress(shuffled, level)


def decode_block(stored: Bytes, size: int, item_bytes: int, codec: str) -> Bytes:
    """Exactly `size` bytes, or a ValueError. Never inflates further than that."""
    if codec == NONE:
        return stored
    if codec == "blosc":
        return _decode_blosc(stored, size)
    inflater = zlib.decompressobj() if codec == "zlib" else bz2.BZ2Decompressor()
    try:
        shuffled = inflater.decompress(stored, size + 1)
    except (zlib.error, OSError) as error:
        raise ValueError(f"it is not valid {codec} data") from error
    if len(shuffled) != size or not inflater.eof:
        raise ValueError(f"it does not inflate to its stated {size:,} bytes")
    if item_bytes == 1:
        return shuffled
    planes = np.frombuffer(shuffled, np.uint8).reshape(item_bytes, -1)
    return np.stack(list(planes), axis=1).reshape(-1).data


def _decode_blosc(stored: Bytes, size: int) -> bytes:
    blosc = _blosc()
    if int.from_bytes(stored[4:8], "little") != size:
        raise ValueError(f"it does not inflate to its stated {size:,} bytes")
    try:
        return bytes(blosc.decompress(stored))
    except blosc.blosc_extension.error as error:
        raise ValueError("it is not valid blosc data") from error


@cache
def _blosc() -> Any:
    import blosc

    # Blocks are small and our own threads run them side by side; blosc's pool would not survive a fork.
    blosc.set_nthreads(1)
    blosc.set_releasegil(True)
    return blosc
