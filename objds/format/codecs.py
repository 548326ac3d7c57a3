"""Compression of one block, byte for byte as HDF5's own filters do it."""

import bz2
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from objds.format import blosc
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
        return blosc.compress(block, item_bytes, level, library or "blosclz")
    shuffled = np.ascontiguousarray(block.reshape(-1, item_bytes).T).reshape(-1).data
    return zlib.compress(shuffled, level) if codec == "zlib" else bz2.compress(shuffled, level)


def decode_block(stored: Bytes, size: int, item_bytes: int, codec: str) -> Bytes:
    """Exactly `size` bytes, or a ValueError. Never inflates further than that."""
    if codec == NONE:
        return stored
    if codec == "blosc":
        return blosc.decompress(stored, size)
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


def preload_codecs(codecs: Iterable[str]) -> None:
    if "blosc" in codecs:
        blosc.c_library()
