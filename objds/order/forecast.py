"""What an epoch will download and how much cache it needs, and which `lanes` would do better."""

from collections.abc import Callable
from typing import NamedTuple

from objds.errors import ConfigError
from objds.order.orders import GlobalOrder, make_order
from objds.order.permutation import Ints
from objds.order.residency import Residency
from objds.order.state import MOST_LANES, State
from objds.order.steps import Steps
from objds.ranks import Cluster

_LARGE_WASTE = 1.2
_FEWEST_LANES_PER_NODE = 8
_NEGLIGIBLE_BYTES = 2**30


class Forecast(NamedTuple):
    need: int
    """The bytes of cache that the neediest node must have."""
    download: int
    """The bytes that all nodes together fetch in a cold epoch."""
    per_step: int
    """The bytes of the shards that one node reads in an average step."""


def forecast(
    ends: Ints, sizes: Ints, state: State, lanes: int, batch_size: int, cluster: Cluster, limit: int | None
) -> Forecast:
    order = make_order(ends, state.shuffle, state.seed, 0, lanes)
    bands = Steps(order.size, 0, batch_size, cluster, order.lanes, False).bands()
    residencies = {band: Residency(order.spans(band), sizes) for band in set(bands)}
    return Forecast(
        max(residency.need for residency in residencies.values()),
        sum(residencies[band].download(limit) for band in bands),
        max(residency.per_step(batch_size * cluster.world_size) for residency in residencies.values()),
    )


def review(
    ends: Ints, sizes: Ints, state: State, batch_size: int, cluster: Cluster, limit: int | None
) -> str | None:
    """Refuse a cache that is too small for the order. Return a warning if it is wasteful or poorly mixed."""
    total = int(sizes.sum())
    if state.shuffle == "none" or not state.rows:
        return None
    if state.shuffle == "global":
        if limit is not None and limit < total:
            raise ConfigError(
                f"shuffle='global' needs all {total} bytes in the cache, and cache_limit is {limit}. "
                f"Use shuffle=True, or cache_limit={total}."
            )
        return None

    nodes = len(cluster.nodes)
    few = state.lanes < _FEWEST_LANES_PER_NODE * nodes
    mixing = f"a node draws on under {_FEWEST_LANES_PER_NODE} lanes, which mixes its batches poorly"
    enough = _lane_counts(min(_FEWEST_LANES_PER_NODE * nodes, MOST_LANES))
    if not total:  # Nothing is cached: the rows are read in place, or by range.
        return (
            f"With lanes={state.lanes} on {nodes} node(s), {mixing}. Use lanes={enough[0]}." if few else None
        )

    def outlook(lanes: int) -> Forecast:
        return forecast(ends, sizes, state, lanes, batch_size, cluster, limit)

    now = outlook(state.lanes)
    if limit is not None and now.need > limit:
        raise ConfigError(_refusal(state.lanes, now.need, limit, outlook))
    if limit is not None and now.per_step > limit:
        return (
            f"A step reads shards of {now.per_step} bytes on a node, more than the cache_limit of {limit}, so "
            f"rows will be fetched twice. Use smaller batches, or cache_limit={2 * now.per_step}."
        )
    if not few and now.download <= _LARGE_WASTE * total:
        return None

    problem = (
        f"With lanes={state.lanes} on {nodes} node(s), an epoch downloads {now.download / total:.2f} times "
        "the dataset"
    )
    if few:
        problem += f", and {mixing}"
    options: dict[int, Forecast] = {}
    for lanes in enough:
        if options and isinstance(make_order(ends, "lanes", state.seed, 0, lanes), GlobalOrder):
            break
        options[lanes] = option = outlook(lanes)
        if option.download <= _LARGE_WASTE * total and (limit is None or option.need <= limit):
            return f"{problem}. Use lanes={lanes} ({option.download / total:.2f} times)."
    lanes, best = min(options.items(), key=lambda option: option[1].download)
    if not few and best.download >= 0.9 * now.download:
        if now.download - total < _NEGLIGIBLE_BYTES:
            return None
        return f"{problem}, and no other lanes do much better. Write it with a smaller max_object_size."
    room = f" with cache_limit={best.need} or more" if limit is not None and best.need > limit else ""
    return f"{problem}. Use lanes={lanes}{room} ({best.download / total:.2f} times)."


def _lane_counts(fewest: int) -> list[int]:
    return [2**bits for bits in range(MOST_LANES.bit_length()) if 2**bits >= fewest]


def _refusal(lanes: int, need: int, limit: int, outlook: Callable[[int], Forecast]) -> str:
    fewer = (count for count in reversed(_lane_counts(1)) if count < lanes and outlook(count).need <= limit)
    fitting = next(fewer, None)
    return (
        f"cache_limit is {limit} bytes, too small for lanes={lanes}: each lane keeps a shard open. "
        f"Use cache_limit={need} or more (twice that leaves room to download ahead), or "
        + (f"lanes={fitting}." if fitting else "index=True: not even one lane fits.")
    )
