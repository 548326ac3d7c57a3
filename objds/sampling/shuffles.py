"""Chooses how a new shuffle cuts its units into pieces, and how many it keeps open.

Only the data and the user's arguments count, never the cache or the cluster, so all ranks choose alike.
"""

import math
from typing import NamedTuple

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.sampling.state import FEWEST_ROWS_PER_LANE, MOST_LANES
from objds.sampling.units import Grouped, Units

MOST_OPEN = 4096
_FEWEST_OPEN, _FEWEST_OPEN_IN_A_MIX, _SOURCES_AT_FULL_WIDTH = 64, 8, 8
# About a hundredth is open. Sections are far larger than pieces, and so too few for that.
_PIECES_FOR_EACH_OPEN, _SECTIONS_FOR_EACH_OPEN = 96, 16
_PIECES_A_SHARD, _FEWEST_PIECES_A_SHARD = 16, 4
# A small dataset gets smaller pieces, so that it has enough of them.
_ENOUGH_PIECES, _SMALL_PIECE_BYTES = 4096, 128 * 1024
# What a piece shares with its neighbours is fetched twice, so it should be many times as long.
_TIMES_THE_OVERLAP, _MOST_SHARDS_A_PIECE = 8, 4
_TINY_PIECE_BYTES = 32 * 1024
_MOST_LISTED = 2**22


class Wishes(NamedTuple):
    """The user's shuffle arguments, or a source's part of those of its mix."""

    seed: int
    lanes: int | None = None
    shuffle_shards: float | None = None
    share: float = 1.0
    """The source's fraction of its mix's draws."""

    @classmethod
    def checked(cls, seed: int, lanes: int | None, shuffle_shards: int | None) -> "Wishes":
        if lanes is not None and (whole_number("lanes", lanes) > MOST_LANES or lanes & (lanes - 1)):
            raise ConfigError(f"lanes must be a power of two from 1 to {MOST_LANES}, not {lanes}.")
        return cls(
            whole_number("seed", seed, -(2**63), 2**64 - 1),
            lanes and int(lanes),
            None if shuffle_shards is None else whole_number("shuffle_shards", shuffle_shards, 1, 2**62),
        )


class Shuffle(NamedTuple):
    """The chosen shuffle settings, with the meanings that they have in a `State`."""

    lanes: int
    shuffle_shards: int | None
    piece: int | None


def shuffle_for(units: Units, grouped: Grouped, wishes: Wishes) -> Shuffle:
    if not len(units):
        return Shuffle(wishes.lanes or 1, None, 1)
    stored = grouped.totals(units.storage.values_sizes).astype(np.float64) + 1
    # The size of the shard that an average byte lies in, which a few small appends hardly change.
    shard_bytes = float((stored * stored).sum() / stored.sum())
    if units.fills_sections:
        per_shard = len(stored) / len(grouped.members())
        return _listed(len(stored), None, per_shard, _SECTIONS_FOR_EACH_OPEN, wishes)

    unit_bytes = units.bytes_each(float(stored.sum()) / len(units))
    total = unit_bytes * len(units)
    piece_bytes = min(shard_bytes / _PIECES_A_SHARD, max(total / _ENOUGH_PIECES, _SMALL_PIECE_BYTES))
    if wishes.shuffle_shards is None:  # A huge dataset can afford larger requests.
        affordable = total / (_PIECES_FOR_EACH_OPEN * MOST_OPEN)
        piece_bytes = max(piece_bytes, min(affordable, shard_bytes / _FEWEST_PIECES_A_SHARD))
    long_enough = min(_TIMES_THE_OVERLAP * units.overlap, _MOST_SHARDS_A_PIECE * shard_bytes / unit_bytes)
    piece = max(1, int(piece_bytes / unit_bytes), int(long_enough))

    counts = np.diff(grouped.ends, prepend=0)
    if (chunk := _units_in_a_chunk(units, grouped)) > 1 and _TIMES_THE_OVERLAP * chunk > piece:
        piece = chunk * math.ceil(max(piece, len(units) / _MOST_LISTED) / chunk)
        pieces = int((-(-counts // piece)).sum())
        return _listed(pieces, piece, pieces / len(counts), _PIECES_FOR_EACH_OPEN, wishes)

    pieces = -(-len(units) // piece)
    if wishes.shuffle_shards is None:
        # Nodes share the lanes at the edges of their bands in a mix, so there they get twice as many.
        lanes = _default_open(pieces / _PIECES_FOR_EACH_OPEN * (2 if wishes.share < 1 else 1), wishes)
        if unit_bytes >= _SMALL_PIECE_BYTES:  # With more lanes, a few large rows would be permuted whole.
            lanes = min(lanes, _power_of_two(len(units) / FEWEST_ROWS_PER_LANE))
        # Tiny pieces take many times their size in a cache, so with those the user may ask for fewer.
        if wishes.lanes and piece * unit_bytes < _TINY_PIECE_BYTES:
            lanes = min(lanes, _power_of_two(pieces / _PIECES_FOR_EACH_OPEN))
        return Shuffle(max(wishes.lanes or 1, lanes), None, piece)
    window = min(math.ceil(wishes.shuffle_shards * shard_bytes / unit_bytes), len(units))
    most = min(window / piece, len(units) / FEWEST_ROWS_PER_LANE, MOST_LANES)
    lanes = max(wishes.lanes or 1, _power_of_two(most))
    return Shuffle(lanes, None, -(-window // lanes) if window == len(units) else max(1, window // lanes))


def _listed(pieces: int, piece: int | None, per_shard: float, for_each_open: int, wishes: Wishes) -> Shuffle:
    """The shuffle for pieces that must keep to the borders of sections or chunks."""
    usual = _default_open(pieces / for_each_open, wishes)
    if wishes.shuffle_shards is None:
        lanes = wishes.lanes or usual
        return Shuffle(lanes, max(lanes, usual), piece)
    most = min(max(1, int(wishes.shuffle_shards * per_shard)), 2**62)
    lanes = wishes.lanes or min(usual, _power_of_two(most))
    return Shuffle(lanes, max(lanes, most), piece)


def _default_open(wanted: float, wishes: Wishes) -> int:
    """The default number of open pieces. The sources of a large mix divide it among them."""
    share = 2.0 ** math.ceil(math.log2(max(wishes.share, 1 / MOST_OPEN)))
    fewest = max(_FEWEST_OPEN * min(1, _SOURCES_AT_FULL_WIDTH * share), _FEWEST_OPEN_IN_A_MIX)
    return _power_of_two(max(min(wanted, MOST_OPEN * share), fewest))


def _units_in_a_chunk(units: Units, grouped: Grouped) -> int:
    """The number of units in a linked chunk, which is fetched whole or not at all."""
    rows = units.storage.chunk_rows(int(grouped.shards[0]))
    if rows == 1:
        return 1
    held = np.array([units.storage.snapshot.shards[one].rows for one in grouped.shards.tolist()])
    return math.ceil(rows * float(np.median(np.diff(grouped.ends, prepend=0) / held)))


def _power_of_two(at_most: float) -> int:
    return 1 << max(0, int(at_most).bit_length() - 1)
