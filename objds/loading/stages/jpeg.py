"""What a JPEG's markers tell, and allow, without a decoder."""

from collections.abc import Callable, Iterator

import numpy as np

_APP1, _START_OF_SCAN, _END = 0xE1, 0xDA, b"\xff\xd9"
_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_TALLEST_BLOCK = 32
_LEAST_SAVING = 0.05
_UNWRITTEN = np.frombuffer(bytes.fromhex("9d02f46b1ce8a73550cf7e1188d3269ab441fd07"), np.uint8)


def may_have_exif(jpeg: bytes | memoryview) -> bool:
    """A quick test that saves asking Pillow, which holds the GIL for a twentieth of the decoding time."""
    markers = [marker for marker, _ in _segments(jpeg)]
    return _APP1 in markers or _START_OF_SCAN not in markers


def top_of(
    jpeg: bytes | memoryview, decode: Callable[..., np.ndarray], shape: tuple[int, int, int], factor: int
) -> np.ndarray | None:
    """At least the first `shape[0]` lines, `factor` times smaller. None where the whole has to be decoded.

    Most of the work is Huffman decoding, which can't start in the middle but can stop there. It does if the
    header says that the image ends.
    """
    at = next((at for marker, at in _segments(jpeg) if marker in _FRAMES), None)
    if at is None or jpeg[-2:] != _END:  # A file that was cut short must fail, whatever the crop.
        return None
    # Colours are interpolated between lines, so the last ones differ from the whole image's.
    height = ((shape[0] + 2) * factor // _TALLEST_BLOCK + 1) * _TALLEST_BLOCK
    if height > (1 - _LEAST_SAVING) * int.from_bytes(jpeg[at + 5 : at + 7]) or shape[1] < len(_UNWRITTEN):
        return None
    shortened = bytearray(jpeg)
    shortened[at + 5 : at + 7] = height.to_bytes(2)
    pixels = np.empty((height // factor, *shape[1:]), np.uint8)
    # The rest of the data draws a warning, which may then hide an error. So see that the last line was written.
    last = pixels.reshape(-1)[-len(_UNWRITTEN) :]
    last[:] = _UNWRITTEN
    got = decode(shortened, min_height=len(pixels), min_width=shape[1], buffer=pixels, strict=False)
    return pixels if got.shape == pixels.shape and last.tobytes() != _UNWRITTEN.tobytes() else None


def _segments(jpeg: bytes | memoryview) -> Iterator[tuple[int, int]]:
    """Each marker and its offset, up to the first scan or to anything irregular."""
    at = 2
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] != 0xFF:
        yield jpeg[at + 1], at
        if jpeg[at + 1] == _START_OF_SCAN:
            return
        at += 2 + (jpeg[at + 2] << 8 | jpeg[at + 3])
