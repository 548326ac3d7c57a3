"""Zarr's chunks: which file holds each, and the codecs that may be run on it. Each is bounded in its output."""

import bz2
import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from objds.errors import import_extra
from objds.format.entries import count, matching, typed
from objds.format.links.claims import BLOSC, claimed_size
from objds.format.links.filters import inflated, most_filtered_bytes
from objds.process import preload
from objds.store import Bytes

_GZIP_WINDOW = 31
_LZMA_MEMORY, _LZMA_RAW = 2**28, 3
_NUMBER = re.compile(r"[<>|=]?[biuf][1248]|bool|u?int(8|16|32|64)|float(16|32|64)")
_PREFIX, _SEPARATOR = re.compile(r"((data|indices)/)?(c[./])?"), re.compile(r"[./]")
_MOST_CODECS = 16

_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": isal_zlib.decompressobj,
    "gzip": lambda: isal_zlib.decompressobj(_GZIP_WINDOW),
    "bz2": bz2.BZ2Decompressor,
}
_FILTERS = {
    "shuffle": ("elementsize",),
    "delta": ("dtype", "astype"),
    "fixedscaleoffset": ("offset", "scale", "dtype", "astype"),
    "quantize": ("digits", "dtype", "astype"),
    "astype": ("encode_dtype", "decode_dtype"),
    "packbits": (),
    **dict.fromkeys(("crc32c", "crc32", "adler32"), ("location",)),
    "fletcher32": (),
}
"""With the settings that decoding needs. None gives over eight times its input."""
_ONLY_ENCODE = ("bitround",)
SAFE_CODECS = frozenset({*_STREAMS, "lzma", "blosc", "zstd", "lz4", *_FILTERS, *_ONLY_ENCODE})
"""By numcodecs' names. The others include pickle."""


class ZarrChunks(NamedTuple):
    """The chunks lie in files beside the array's metadata, each alone or as part of a shard."""

    prefix: str
    separator: str
    grid: tuple[int, ...]
    """The shape of the grid of files, which are numbered in C order."""
    codecs: tuple[str, ...]
    """As `codec_text` gives them, in the order of encoding."""
    per_shard: int = 0
    """How many chunks a shard's index lists; 0 without sharding."""
    index_at_start: bool = False
    index_has_checksum: bool = False

    def key(self, number: int) -> str:
        places = []
        for size in reversed(self.grid):
            number, place = divmod(number, size)
            places.append(str(place))
        return self.prefix + self.separator.join(reversed(places))

    @classmethod
    def from_dict(cls, entry: Any) -> "ZarrChunks":
        count(len(typed(entry["codecs"], list)), 0, _MOST_CODECS)
        count(len(typed(entry["grid"], list)), 1, 32)
        return cls(
            matching(entry["prefix"], _PREFIX),
            matching(entry["separator"], _SEPARATOR),
            tuple(count(size, 1, 2**62) for size in entry["grid"]),
            tuple(codec_text(typed(json.loads(typed(one, str)), dict)) for one in entry["codecs"]),
            count(entry["per_shard"], 0, 2**62),
            typed(entry["index_at_start"], bool),
            typed(entry["index_has_checksum"], bool),
        )


def codec_text(config: Mapping[str, Any]) -> str:
    """What decoding needs of a codec's settings in numcodecs. A ValueError if that codec is not safe."""
    name = config["id"]
    if name not in SAFE_CODECS or (name == "lzma" and config.get("format") == _LZMA_RAW):
        raise ValueError(f"the codec {name!r:.40} is not among the safe ones")
    kept = {key: config[key] for key in _FILTERS.get(name, ()) if config.get(key) is not None}
    for key, value in kept.items():
        if "type" in key:
            matching(value, _NUMBER)
    return json.dumps({"id": name, **kept}, separators=(",", ":"))


def decoded_chunk(stored: Bytes, codecs: tuple[str, ...], size: int) -> Bytes:
    """Exactly `size` bytes, or a ValueError."""
    for text in reversed(codecs):
        stored = _decoder(text)(stored, 2 * most_filtered_bytes(size))
    if len(stored) != size:
        raise ValueError(f"it holds {len(stored):,} bytes, not its stated {size:,}")
    return stored


@lru_cache(256)
def _decoder(text: str) -> Callable[[Bytes, int], Bytes]:
    config = json.loads(text)
    name = config["id"]
    if name in _ONLY_ENCODE:
        return lambda stored, _: stored
    if name in _STREAMS:
        return lambda stored, limit: inflated(_STREAMS[name](), name, stored, limit)
    if name == "lzma":
        return _from_lzma
    numcodecs = preload("numcodecs")
    if name == "crc32c" and name not in numcodecs.registry.codec_registry:  # Else it would pass for damage.
        import_extra("google_crc32c", "zarr", f"Reading linked chunks with the codec {name!r}")

    def decode(stored: Bytes, limit: int) -> Bytes:
        try:
            if (claimed := _claimed(name, stored)) > limit:
                raise ValueError(f"it would inflate to {claimed:,} bytes")
            values = numcodecs.get_codec(config).decode(stored)
        except (RuntimeError, ValueError, TypeError, ArithmeticError, IndexError) as error:
            raise ValueError(f"it is not valid {name} data ({error!s:.100})") from None
        return (
            values if isinstance(values, bytes) else np.ascontiguousarray(values).view(np.uint8).ravel().data
        )

    return decode


def _from_lzma(stored: Bytes, limit: int) -> Bytes:
    import lzma  # Some builds of Python lack it.

    try:
        return inflated(lzma.LZMADecompressor(memlimit=_LZMA_MEMORY), "lzma", stored, limit)
    except lzma.LZMAError as error:
        raise ValueError("it is not valid lzma data") from error


def _claimed(name: str, stored: Bytes) -> int:
    """The most that a codec would give, by the chunk's header."""
    if name == "blosc":
        return claimed_size(BLOSC, (), stored)
    if name == "lz4":
        return int.from_bytes(stored[:4], "little")
    return _zstd_bound(stored) if name == "zstd" else len(stored)


def _zstd_bound(stored: Bytes) -> int:
    """The most bytes that all its frames decode to. A frame without a stated size gives at most 128 KiB a block."""
    at = total = 0
    while at < len(stored):
        if bytes(stored[at : at + 4]) != b"\x28\xb5\x2f\xfd":
            raise ValueError("it is no frame")
        flags = stored[at + 4]
        is_one_segment = flags >> 5 & 1
        at += 5 + (not is_one_segment) + (0, 1, 2, 4)[flags & 3]
        width = (is_one_segment, 2, 4, 8)[flags >> 6]
        stated = int.from_bytes(stored[at : at + width], "little") + 256 * (width == 2)
        at, blocks, is_last = at + width, 0, 0
        while not is_last:
            header = stored[at] | stored[at + 1] << 8 | stored[at + 2] << 16
            is_last, is_run = header & 1, header >> 1 & 3 == 1
            at, blocks = at + 3 + (1 if is_run else header >> 3), blocks + 1
        at += 4 * (flags >> 2 & 1)
        total += stated if width else blocks * 2**17
    return total
