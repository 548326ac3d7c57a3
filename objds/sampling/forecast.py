"""What an epoch will download and how much cache it needs, and which settings would do better."""

from collections.abc import Sequence

from objds.errors import ConfigError
from objds.sampling.sampler import Demand
from objds.sampling.state import MOST_LANES, State

_LARGE_WASTE, _LARGE_WASTE_OF_A_MIX = 1.2, 1.4
_NEGLIGIBLE_BYTES = 2**30
_LANES_A_NODE = 8
# The rest of the cache is for the pieces that come next.
_SHARE_ADVISED = 0.85


def review(state: State, demands: Sequence[Sequence[Demand]], limit: int | None) -> str | None:
    """Refuse a cache that is too small for the order, or return a warning if the order is wasteful.

    `demands` has, for each node, those of the datasets that it keeps in its cache.
    """
    if state.shuffle == "none" or not state.rows or not demands[0]:
        return None
    total = sum(one.total for one in demands[0])
    if state.shuffle == "global":
        if limit is not None and limit < total:
            raise ConfigError(
                f"shuffle='global' needs all {total} bytes in the cache, and cache_limit is {limit}. "
                f"Use shuffle=True, or cache_limit={total}."
            )
        return None
    need = max(sum(one.need for one in some) for some in demands)
    if limit is not None and limit < need:
        shards = sum(one.open_shards for one in demands[0])
        open_bytes = max(sum(one.open_bytes for one in some) for some in demands)
        fitting = int(_SHARE_ADVISED * shards * limit / open_bytes)
        fewer = f", or start a new epoch with shuffle_shards={fitting} and no lanes" if fitting else ""
        return (
            f"cache_limit is {limit} bytes, too small for the pieces that the shuffle keeps open, so some rows "
            f"are fetched one by one, which is slow. Use cache_limit={need} or more{fewer}."
        )
    times = sum(one.total * one.share for some in demands for one in some) / total
    if total < _NEGLIGIBLE_BYTES or times <= (
        _LARGE_WASTE if len(demands[0]) == 1 else _LARGE_WASTE_OF_A_MIX
    ):
        return None
    enough = min(1 << (_LANES_A_NODE * len(demands) - 1).bit_length(), MOST_LANES)
    has_few = any(one.lanes < enough for one in demands[0])
    advice = f"Use lanes={enough}." if has_few else "Larger batches would bring that down."
    return f"On {len(demands)} nodes, an epoch downloads about {times:.2f} times what it reads. {advice}"
