"""Which rank a log saves for."""

import os
import sys
from typing import Any, NamedTuple

from objds.config.options import whole_number
from objds.errors import ConfigError

MAX_RANKS = 2**24


class Ranks(NamedTuple):
    rank: int
    world_size: int


def checked_ranks(rank: Any, world_size: Any) -> Ranks:
    world_size = whole_number("world_size", world_size, 1, MAX_RANKS)
    return Ranks(whole_number("rank", rank, 0, world_size - 1), world_size)


def job_ranks() -> Ranks:
    """Those of the process group, else of torchrun's variables."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if world_size in ("", "-1", "1"):
        return Ranks(0, 1)
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ConfigError(
            f"WORLD_SIZE is {world_size!r} and RANK is {rank!r}, so this process doesn't know its rank. Start "
            "the process group first, or pass rank= and world_size=."
        )
    return checked_ranks(int(rank), int(world_size))
