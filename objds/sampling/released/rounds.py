"""When a lane reads its pieces. A round mixes a slice of each piece that is open.

Saved states depend on these exact numbers, so all of them are whole.
"""

from typing import NamedTuple

import numpy as np

from objds.sampling.permutation import Ints, Keys, random_keys

_TIMES, _JITTER = 5, 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NEIGHBOURS = 64
_ROUNDS_A_PIECE = 4
_TICKS = 64


class Rounds(NamedTuple):
    sizes: Ints
    """The number of rows in each round, lane after lane."""
    first: Ints
    last: Ints
    """For each piece, the rounds in which it is open."""
    piece: Ints
    offset: Ints
    slice_sizes: Ints
    """For each slice, round after round: its piece, how many of that piece's rows came before, and its own."""


def spread_times(shards: int, seed: int, epoch: int) -> Keys:
    """When in the epoch each shard is due. Steps of the golden ratio keep neighbours far apart in time.

    So the shards that are open are spread evenly over the stored order. Chosen at random they would leave gaps,
    and in class-sorted data a gap is a class that the model forgets.
    """
    numbers = np.arange(shards)
    starts = random_keys(shards // _NEIGHBOURS + 1, _TIMES, seed, epoch)
    return starts[numbers // _NEIGHBOURS] + numbers.astype(np.uint64) * _GOLDEN


def single_rounds(sizes: Ints) -> Rounds:
    """A round for each piece."""
    each = np.arange(len(sizes))
    return Rounds(sizes, each, each, each, np.zeros_like(each), sizes)


def mixed_rounds(sizes: Ints, counts: Ints, width: Ints, seed: int, epoch: int) -> Rounds:
    """Each lane has `counts` pieces, and keeps `width` of them open.

    Each round closes the oldest quarter and opens as many, so downloads are steady. The first and last rounds are
    longer, or the pieces that are open in those alone would flood them.
    """
    waiting = counts - width
    moves = np.minimum(waiting, -(-waiting * _ROUNDS_A_PIECE // width))
    lane, number = _repeated(moves + 2)
    # Each lane's first move is cut short by its own share, so that the lanes never move together.
    early = (random_keys(len(counts), _JITTER, seed, epoch) % np.uint64(_TICKS)).astype(np.int64)
    oldest = (number * _TICKS - early[lane]) * waiting[lane] // (np.maximum(moves, 1)[lane] * _TICKS)
    oldest = np.clip(oldest, 0, waiting[lane])
    moved = (number == 0) | (oldest != np.roll(oldest, 1))
    lane, number, oldest, width = lane[moved], number[moved], oldest[moved], width[lane[moved]]

    # In this time, a lane reads a piece every 2 units, and keeps each open for twice `width`.
    starts = width + oldest + np.roll(oldest, 1)
    starts[number == 0] = 0
    stops = np.where(np.roll(number, -1) == 0, counts[lane] * 2, np.roll(starts, -1))

    oldest += (np.cumsum(counts) - counts)[lane]
    pieces = np.arange(len(sizes))
    first, last = (oldest + width).searchsorted(pieces, "right"), oldest.searchsorted(pieces, "right") - 1
    of_slice, piece = _repeated(width)
    piece += oldest[of_slice]
    opens, life = starts[first], stops[last] - starts[first]
    before, after = (
        sizes[piece] * (edge[of_slice] - opens[piece]) // life[piece] for edge in (starts, stops)
    )
    after -= before
    return Rounds(np.add.reduceat(after, np.cumsum(width) - width), first, last, piece, before, after)


def _repeated(counts: Ints) -> tuple[Ints, Ints]:
    """Each index `i` repeated `counts[i]` times, and the number of each repeat."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
