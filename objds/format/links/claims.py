"""How many bytes a filter would allocate for a chunk, by the chunk's header or the filter's parameters.

Filters believe both, so they are read here first. A header that points past the chunk's end is a `struct.error`.
"""

import struct
from collections.abc import Callable

from objds.store import Bytes

Parameters = tuple[int, ...]

FLETCHER32, SZIP, NBIT, SCALE_OFFSET = 3, 4, 5, 6
LZF, BLOSC, LZ4, BITSHUFFLE, ZFP, ZSTD, BLOSC2 = 32000, 32001, 32004, 32008, 32013, 32015, 32026

_ZSTD_MAGIC = 0xFD2FB528
_MOST_BLOSC2_PADDING = 16


def claimed_size(code: int, parameters: Parameters, stored: Bytes) -> int:
    """0 for a filter that is not known here."""
    try:
        return _CLAIMS[code](stored, parameters) if code in _CLAIMS else 0
    except (struct.error, IndexError, ZeroDivisionError):
        raise ValueError(f"it is cut short, or is not data of the HDF5 filter {code}") from None


def _number(layout: str, stored: Bytes, offset: int = 0) -> int:
    number: int = struct.unpack_from(layout, stored, offset)[0]
    return number


def _require_length(stored: Bytes, length: int) -> None:
    if length > len(stored):
        raise struct.error


def _fletcher32(stored: Bytes, _: Parameters) -> int:
    _require_length(stored, 5)
    return len(stored) - 4


def _szip(stored: Bytes, _: Parameters) -> int:
    return _number("<I", stored)


def _items(_: Bytes, parameters: Parameters) -> int:
    return parameters[2] * parameters[4]


def _lzf(_: Bytes, parameters: Parameters) -> int:
    """Its first buffer. LZF has no header, and inflates to at most 88 times its input."""
    return parameters[2] if len(parameters) > 2 else 0


def _blosc(stored: Bytes, _: Parameters) -> int:
    _require_length(stored, max(16, _number("<I", stored, 12)))
    return _number("<I", stored, 4)


def _blosc2(stored: Bytes, parameters: Parameters) -> int:
    _require_length(stored, _number(">Q", stored, 16))
    in_frame = max(_number(">Q", stored, 30), _number("<I", stored, _number(">I", stored, 11) + 4))
    has_shape = len(parameters) > 8  # Its blocks are then padded along each axis.
    return max(parameters[3], in_frame // (_MOST_BLOSC2_PADDING if has_shape else 1))


def _in_blocks(stored: Bytes, unit: int) -> int:
    """A size, a block size, and blocks that each begin with their length. Less than a `unit` is left as it is."""
    size, block_size = struct.unpack_from(">QI", stored)
    end = 12
    for _ in range(-(-(size - size % unit) // block_size)):
        end += 4 + _number(">I", stored, end)
    _require_length(stored, end + size % unit)
    return int(size)


def _lz4(stored: Bytes, _: Parameters) -> int:
    return _in_blocks(stored, 1)


def _bitshuffle(stored: Bytes, parameters: Parameters) -> int:
    is_compressed = len(parameters) > 4 and parameters[4]
    return _in_blocks(stored, 8 * parameters[2]) if is_compressed else len(stored)


def _zfp(_: Bytes, parameters: Parameters) -> int:
    """The parameters hold zfp's header: 2 bits of type, 2 of rank, and 48 shared among the axes."""
    meta = parameters[2] | parameters[3] << 32
    size, rank = (4, 8, 4, 8)[meta & 3], (meta >> 2 & 3) + 1
    bits = 48 // rank
    for axis in range(rank):
        size *= (meta >> (4 + axis * bits)) % (1 << bits) + 1
    return int(size)


def _zstd(stored: Bytes, _: Parameters) -> int:
    magic, flags = struct.unpack_from("<IB", stored)
    kind, is_one_segment = flags >> 6, flags >> 5 & 1
    if magic != _ZSTD_MAGIC or not (kind or is_one_segment):  # The filter needs the size stated.
        raise struct.error
    offset = 5 + (not is_one_segment) + (0, 1, 2, 4)[flags & 3]
    return _number("<" + "BHIQ"[kind], stored, offset) + (256 if kind == 1 else 0)


_CLAIMS: dict[int, Callable[[Bytes, Parameters], int]] = {
    FLETCHER32: _fletcher32,
    SZIP: _szip,
    NBIT: _items,
    SCALE_OFFSET: _items,
    LZF: _lzf,
    BLOSC: _blosc,
    LZ4: _lz4,
    BITSHUFFLE: _bitshuffle,
    ZFP: _zfp,
    ZSTD: _zstd,
    BLOSC2: _blosc2,
}
