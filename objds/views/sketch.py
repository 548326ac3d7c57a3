"""A sketch of a set of numbers, from which a few unknown members can be worked out once all the others are known.

A state has one of its view, since nothing else tells which of the rows that were deleted later had been in it.
It is linear: the XOR of a random word for each member, in one of 64 places. Saved states depend on all of this.
"""

import base64
import binascii
import zlib
from collections.abc import Sequence

import numpy as np

from objds.sampling.arrays import by_value
from objds.sampling.permutation import GOLDEN, scrambled

_WORDS, _BITS = 64, 64
_BYTES = _WORDS * _BITS // 8


def sketch_of(numbers: np.ndarray) -> int:
    """The sketch of a set of numbers. A number that occurs twice cancels out."""
    mixed, words = scrambled((numbers.astype(np.uint64) + np.uint64(1)) * GOLDEN), np.zeros(_WORDS, "<u8")
    for word, places in by_value(_word_of(mixed)) if len(numbers) else ():
        words[word] = np.bitwise_xor.reduce(mixed[places])
    return int.from_bytes(words.tobytes(), "little")


def solve(sketch: int, unknowns: np.ndarray) -> np.ndarray | None:
    """Which rows of `unknowns` together have this sketch, as a mask. None if none do, or if it is ambiguous."""
    if len(unknowns) > _WORDS * _BITS:
        return None
    mixed = scrambled((unknowns.astype(np.uint64) + np.uint64(1)) * GOLDEN)
    basis: dict[int, tuple[int, int]] = {}

    def reduced(vector: int, chosen: int) -> tuple[int, int]:
        while pivot := basis.get(vector.bit_length()):
            vector, chosen = vector ^ pivot[0], chosen ^ pivot[1]
        return vector, chosen

    for place, (values, words) in enumerate(zip(mixed.tolist(), _word_of(mixed).tolist(), strict=True)):
        vector, chosen = reduced(_vector(values, words), 1 << place)
        if not vector:
            return None
        basis[vector.bit_length()] = vector, chosen
    rest, chosen = reduced(sketch, 0)
    return None if rest else np.array([chosen >> place & 1 for place in range(len(unknowns))], bool)


def as_text(sketch: int) -> str:
    return base64.b64encode(zlib.compress(sketch.to_bytes(_BYTES, "little"))).decode()


def from_text(text: str) -> int | None:
    try:
        return int.from_bytes(zlib.decompressobj().decompress(base64.b64decode(text), _BYTES), "little")
    except (binascii.Error, ValueError, zlib.error):
        return None


def _word_of(mixed: np.ndarray) -> np.ndarray:
    words: np.ndarray = (scrambled(mixed) % np.uint64(_WORDS)).astype(np.int64)
    return words


def _vector(values: Sequence[int], words: Sequence[int]) -> int:
    vector = 0
    for value, word in zip(values, words, strict=True):
        vector ^= value << _BITS * word
    return vector
