import re

import numpy as np
import pytest

from objds.errors import ConfigError
from objds.ranks import Cluster
from objds.sampling.forecast import default_shuffle_shards, forecast, review
from objds.sampling.residency import Residency
from objds.sampling.state import State
from objds.sampling.steps import Steps

SIZE = 1000


def plan(shards, lanes, nodes=1, ranks=1, shuffle="lanes", mixed=None):
    ends = np.arange(1, shards + 1) * 100
    state = State("id", 1, "content", "view", int(ends[-1]), shuffle, 0, lanes, shuffle_shards=mixed or lanes)
    return ends, np.full(shards, SIZE), state, Cluster(0, (ranks,) * nodes)


def advice(shards, lanes, nodes=1, limit=None, shuffle="lanes", mixed=None):
    ends, sizes, state, cluster = plan(shards, lanes, nodes, shuffle=shuffle, mixed=mixed)
    return review(ends, sizes, state, 32, cluster, limit)


def named(name, message):
    return int(re.findall(rf"{name}=(\d+)", str(message))[-1])


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 16), (1, 50), (3, 7), (8, 32)])
@pytest.mark.parametrize("nodes", range(1, 13))
@pytest.mark.parametrize("share", [0.1, 0.4, 1])
def test_20_shards_a_lane_and_5_lanes_a_node_waste_little(nodes, ranks, batch_size, share):
    limit = int(1301 * SIZE * share)
    mixed = default_shuffle_shards(np.full(1301, SIZE), limit, 64)
    ends, sizes, state, cluster = plan(1301, 64, nodes, ranks, mixed=mixed)
    need, download, _ = forecast(ends, sizes, state, batch_size, cluster, limit)
    assert need <= limit
    assert sizes.sum() <= download <= sizes.sum() * (1.1 if nodes == 1 else 1.2)


def test_the_forecast_is_what_the_nodes_really_touch():
    ends, sizes, state, cluster = plan(90, 16, nodes=5)
    order, touched = state.order(ends), 0
    for rank in range(5):
        blocks = Steps(order.size, 0, 10, Cluster(rank, cluster.nodes), 16, True).blocks()
        touched += len(
            np.unique(np.concatenate([order.rows(block.positions.ravel()) for block in blocks]) // 100)
        )
    assert forecast(ends, sizes, state, 10, cluster, None).download == pytest.approx(touched * SIZE, rel=0.02)


def test_a_refusal_names_a_limit_and_lanes_that_work():
    with pytest.raises(ConfigError) as refusal:
        advice(1000, 64, limit=20 * SIZE)
    assert advice(1000, named("lanes", refusal.value), limit=20 * SIZE) is None
    assert advice(1000, 64, limit=named("cache_limit", refusal.value)) is None
    with pytest.raises(ConfigError):
        advice(1000, 64, limit=named("cache_limit", refusal.value) - 1)
    with pytest.raises(ConfigError, match="index=True"):
        advice(1000, 64, limit=SIZE)
    with pytest.raises(ConfigError, match=r"shuffle=True, or cache_limit=1000000"):
        advice(1000, 64, limit=999 * SIZE, shuffle="global")


@pytest.mark.parametrize(
    ("shards", "lanes", "nodes", "limit", "said"),
    [(5000, 64, 16, None, "under 8 shards"), (5000, 64, 128, None, "2.0"), (203, 128, 1, 150 * SIZE, "1.")],
)
def test_a_warning_names_lanes_that_silence_it(shards, lanes, nodes, limit, said):
    warning = advice(shards, lanes, nodes, limit)
    assert said in warning
    assert advice(shards, named("lanes", warning), nodes, limit) is None


def test_the_default_mix_fits_the_limit_whatever_the_shards_sizes():
    random = np.random.default_rng(0)
    for _ in range(40):
        ends = np.cumsum(rows := random.integers(1, 200, random.integers(100, 900)))
        sizes, limit = rows * 10, int(random.integers(20 * 2000, 12 * ends[-1]))
        state = State(
            "id", 1, "", "", int(ends[-1]), "lanes", 0, 16, 0, 0, default_shuffle_shards(sizes, limit, 16)
        )
        assert forecast(ends, sizes, state, 32, Cluster(), limit).need <= limit
        assert (state.shuffle_shards >= len(ends)) == (limit >= sizes.sum())


def test_a_mix_too_wide_is_refused_naming_one_that_fits():
    with pytest.raises(ConfigError, match="too small for shuffle_shards=500") as refusal:
        advice(2000, 64, limit=300 * SIZE, mixed=500)
    assert advice(2000, 64, limit=300 * SIZE, mixed=named("shuffle_shards", refusal.value)) is None


def test_steps_larger_than_the_cache_get_a_warning():
    ends, sizes, state, cluster = plan(1000, 8)
    warning = review(ends, sizes, state, 2000, cluster, 20 * SIZE)
    assert review(ends, sizes, state, 2000, cluster, named("cache_limit", warning)) is None


def test_no_warning_where_nothing_is_to_be_gained():
    assert advice(1, 64, nodes=2) is None
    assert advice(1000, 64, nodes=32, limit=SIZE, shuffle="none") is None


@pytest.mark.parametrize("room", [10, 16, 60, None])
def test_the_window_holds_the_open_shards_within_the_limit_and_drops_none_early(room):
    ends, sizes, state, _ = plan(
        163, 8, mixed=default_shuffle_shards(np.full(163, SIZE), room and room * SIZE, 8)
    )
    order = state.order(ends)
    window, ask_at, held, fetched = Residency(order.spans(range(8)), sizes), 0, set(), 0
    for position, shard in enumerate(order.rows(np.arange(order.size)) // 100):
        if position >= ask_at:
            shards, _, ask_at = window.at(position, 1, 16, room and room * SIZE)
            assert len(shards) <= (room or 163)
            fetched += len(set(shards) - held)
            held = set(shards)
        assert shard in held
    assert fetched <= 163 + 7
