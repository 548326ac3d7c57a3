"""Which rank a log saves for."""

from typing import Any, NamedTuple

from objds.checks import whole_number
from objds.ranks import MAX_RANKS, RankFinder


class Ranks(NamedTuple):
    rank: int
    world_size: int


def checked_ranks(rank: Any, world_size: Any) -> Ranks:
    world_size = whole_number("world_size", world_size, 1, MAX_RANKS)
    return Ranks(whole_number("rank", rank, 0, world_size - 1), world_size)


def job_ranks() -> Ranks:
    placement = RankFinder()
    return checked_ranks(placement.rank, placement.world_size)
