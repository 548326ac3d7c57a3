"""What an epoch will download and how much cache it needs, and which settings would do better."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.ranks import Cluster
from objds.sampling.orders import GlobalOrder
from objds.sampling.permutation import Ints
from objds.sampling.residency import Residency
from objds.sampling.state import MOST_LANES, State
from objds.sampling.steps import Steps

DEFAULT_LANES = 64
DEFAULT_SHUFFLE_SHARDS = 4096
_SHARE_AHEAD = 8
LARGE_WASTE = 1.2
_FEWEST_SHARDS_PER_NODE = 8
NEGLIGIBLE_BYTES = 2**30


class Forecast(NamedTuple):
    need: int
    """The bytes of cache that the neediest node must have."""
    download: int
    """The bytes that all nodes together fetch in a cold epoch."""
    per_step: int
    """The bytes of the shards that one node reads in an average step."""


def checked_lanes(seed: int, lanes: int | None, shuffle_shards: int | None) -> tuple[int, int, int | None]:
    """The same three as a user gave them, with the default for `lanes`."""
    if shuffle_shards is not None:
        shuffle_shards = whole_number("shuffle_shards", shuffle_shards)
    if lanes is None:
        lanes = min(DEFAULT_LANES, 2 ** ((shuffle_shards or DEFAULT_LANES).bit_length() - 1))
    return whole_number("seed", seed, -(2**63), 2**64 - 1), whole_number("lanes", lanes), shuffle_shards


def shards_held(sizes: Ints, limit: int) -> int:
    """How many of these shards always fit, counting further ones like the largest."""
    totals = np.cumsum(np.sort(sizes)[::-1])
    return int(totals.searchsorted(limit, "right") + max(0, limit - totals[-1]) // totals[0])


def default_shuffle_shards(sizes: Ints, limit: int | None, lanes: int) -> int:
    """As many as the limit holds beside those on their way. The cluster has no say: it may change on a resume."""
    most = DEFAULT_SHUFFLE_SHARDS
    if limit is not None and sizes.any():
        held = shards_held(sizes, limit)
        most = min(most, max(held - max(lanes, held // _SHARE_AHEAD), len(sizes) * (held >= len(sizes))))
    return max(most, lanes)


def forecast(
    ends: Ints, sizes: Ints, state: State, batch_size: int, cluster: Cluster, limit: int | None
) -> Forecast:
    order = replace(state, epoch=0).order(ends)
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
    few = (state.shuffle_shards or state.lanes) < _FEWEST_SHARDS_PER_NODE * nodes
    mixing = f"a node mixes under {_FEWEST_SHARDS_PER_NODE} shards at a time, which is poor"
    enough = _lane_counts(min(_FEWEST_SHARDS_PER_NODE * nodes, MOST_LANES))
    if not total:  # Nothing is cached: the rows are read in place, or by range.
        return (
            f"With lanes={state.lanes} on {nodes} node(s), {mixing}. Use {_settings(state, enough[0])}."
            if few
            else None
        )
    if limit is None and nodes == 1 and not few:  # Each shard is fetched once, whatever the order.
        return None

    def outlook(lanes: int, shuffle_shards: int | None = state.shuffle_shards) -> Forecast:
        changed = replace(state, lanes=lanes, shuffle_shards=shuffle_shards and max(shuffle_shards, lanes))
        return forecast(ends, sizes, changed, batch_size, cluster, limit)

    now = outlook(state.lanes)
    if limit is not None and now.need > limit:
        raise ConfigError(_refusal(state, sizes, now.need, limit, outlook))
    if limit is not None and now.per_step > limit:
        return (
            f"A step reads shards of {now.per_step} bytes on a node, more than the cache_limit of {limit}, so "
            f"rows will be fetched twice. Use smaller batches, or cache_limit={2 * now.per_step}."
        )
    if not few and now.download <= LARGE_WASTE * total:
        return None

    problem = (
        f"With lanes={state.lanes} on {nodes} node(s), an epoch downloads {now.download / total:.2f} times "
        "the dataset"
    )
    if few:
        problem += f", and {mixing}"
    options: dict[int, Forecast] = {}
    for lanes in enough:
        if options and isinstance(replace(state, lanes=lanes, shuffle_shards=None).order(ends), GlobalOrder):
            break
        options[lanes] = option = outlook(lanes)
        if option.download <= LARGE_WASTE * total and (limit is None or option.need <= limit):
            return f"{problem}. Use {_settings(state, lanes)} ({option.download / total:.2f} times)."
    lanes, best = min(options.items(), key=lambda option: option[1].download)
    if not few and best.download >= 0.9 * now.download:
        if now.download - total < NEGLIGIBLE_BYTES:
            return None
        return f"{problem}, and no other lanes do much better. Write it with a smaller max_object_size."
    room = f" with cache_limit={best.need} or more" if limit is not None and best.need > limit else ""
    return f"{problem}. Use {_settings(state, lanes)}{room} ({best.download / total:.2f} times)."


def _lane_counts(fewest: int) -> list[int]:
    return [2**bits for bits in range(MOST_LANES.bit_length()) if 2**bits >= fewest]


def _settings(state: State, lanes: int) -> str:
    return f"lanes={lanes}" + (f", shuffle_shards={lanes}" if lanes > (state.shuffle_shards or lanes) else "")


def _refusal(
    state: State, sizes: Ints, need: int, limit: int, outlook: Callable[[int, int | None], Forecast]
) -> str:
    def mixed(lanes: int) -> int | None:
        return state.shuffle_shards and default_shuffle_shards(sizes, limit, lanes)

    fewer = (count for count in reversed(_lane_counts(1)) if count <= state.lanes)
    lanes = next((count for count in fewer if outlook(count, mixed(count)).need <= limit), None)
    cause = f"lanes={state.lanes}: each lane keeps a shard open"
    remedy = f"lanes={lanes}" if lanes else "index=True: not even one lane fits"
    if lanes and (state.shuffle_shards or 0) > state.lanes:
        cause = f"shuffle_shards={state.shuffle_shards}"
        remedy = f"shuffle_shards={mixed(lanes)}" + (f" and {remedy}" if lanes < state.lanes else "")
    return (
        f"cache_limit is {limit} bytes, too small for {cause}. Use cache_limit={need} or more (more leaves room "
        f"to download ahead), or {remedy}."
    )
