"""Random orders that are computed, never drawn or stored.

Saved states depend on these exact numbers, which NumPy's generators don't promise to keep.
Changing any of them needs a new order version.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]
_Words: TypeAlias = NDArray[np.uint32]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_STAGES = 2**33  # Keeps the keys of rows apart from those of the orders.
_ROUNDS = np.array(
    [[0x9E3779B1, 0x85EBCA77], [0xC2B2AE3D, 0x27D4EB2F], [0x165667B1, 0xCC9E2D51]], dtype=np.uint32
)


def random_keys(count: int, *words: int) -> Keys:
    """`count` distinct 64-bit keys. Each word is mixed in on its own, so (1, 2) is unrelated to (2, 1)."""
    return keys_at(np.arange(count), *words)


def keys_at(places: np.ndarray, *words: int) -> Keys:
    """The keys of `random_keys` at these indices."""
    state = np.zeros(1, np.uint64)
    for word in words:
        state = scrambled((state + GOLDEN) ^ np.uint64(word % 2**64))
    return scrambled(state + (places.astype(np.uint64) + np.uint64(1)) * GOLDEN)


def row_keys(seed: int, epoch: int, positions: Ints) -> Keys:
    """The key of the row at each of these positions of an epoch, from which its augmentation draws."""
    return scrambled(random_keys(1, _STAGES, seed, epoch) + positions.astype(np.uint64) * GOLDEN)


def scrambled(x: Keys) -> Keys:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class _Grid(NamedTuple):
    """Lays range(size) out as `height` rows of 2**`bits`, close to a square."""

    bits: _Words
    height: _Words
    first_key: _Words
    second_key: _Words


class Permutations:
    """One permutation of range(size) for each size and key.

    Each is a Feistel network over a grid just larger than `size`. The few values that land outside
    go through it again.
    """

    def __init__(self, sizes: Ints, keys: Keys) -> None:
        self._sizes = sizes
        bits = np.maximum(np.frexp(sizes)[1] // 2, 1).astype(np.int64)
        height = ((sizes - 1) >> bits) + 1
        self._grid = _Grid(*(part.astype(np.uint32) for part in (bits, height, keys, keys >> np.uint64(32))))

    def apply(self, which: Ints, values: Ints) -> Ints:
        """Where permutation `which[i]` sends `values[i]`."""
        result = self._shuffle(which, values)
        outside = np.flatnonzero(result >= self._sizes.take(which))
        while len(outside):
            again = which[outside]
            result[outside] = moved = self._shuffle(again, result[outside])
            outside = outside[moved >= self._sizes[again]]
        return result

    def _shuffle(self, which: Ints, values: Ints) -> Ints:
        bits, height, first_key, second_key = (part.take(which) for part in self._grid)
        wide_bits, wide_height = bits.astype(np.int64), height.astype(np.uint64)
        high = values >> wide_bits
        column = (values - (high << wide_bits)).astype(np.uint32)
        row = high.astype(np.uint32)
        unused_bits = np.uint32(32) - bits
        for first, second in _ROUNDS:
            column ^= _scramble(row, first_key, first) >> unused_bits
            jump = _scramble(column, second_key, second).astype(np.uint64)
            jump *= wide_height
            jump >>= np.uint64(32)
            row += jump.astype(np.uint32)
            # Unsigned wrap-around makes this `row % height`, without a division.
            np.minimum(row, row - height, out=row)
        result: Ints = row.astype(np.int64) << wide_bits
        result |= column
        return result


def _scramble(half: _Words, key: _Words, multiplier: np.uint32) -> _Words:
    mixed = half ^ key
    mixed *= multiplier
    mixed ^= mixed >> np.uint32(15)
    mixed *= np.uint32(0x846CA68B)
    return mixed
