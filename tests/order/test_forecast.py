import re

import numpy as np
import pytest

from objds.errors import ConfigError
from objds.order.forecast import forecast, review
from objds.order.orders import make_order
from objds.order.residency import Residency
from objds.order.state import State
from objds.order.steps import Steps
from objds.ranks import Cluster

SIZE = 1000


def plan(shards, lanes, nodes=1, ranks=1, shuffle="lanes"):
    ends = np.arange(1, shards + 1) * 100
    state = State("id", 1, "content", "view", int(ends[-1]), shuffle, 0, lanes)
    return ends, np.full(shards, SIZE), state, Cluster(0, (ranks,) * nodes)


def advice(shards, lanes, nodes=1, limit=None, shuffle="lanes"):
    ends, sizes, state, cluster = plan(shards, lanes, nodes, shuffle=shuffle)
    return review(ends, sizes, state, 32, cluster, limit)


def named(name, message):
    return int(re.findall(rf"{name}=(\d+)", str(message))[-1])


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 16), (1, 50), (3, 7), (8, 32)])
@pytest.mark.parametrize("nodes", range(1, 13))
def test_20_shards_a_lane_and_5_lanes_a_node_waste_little(nodes, ranks, batch_size):
    ends, sizes, state, cluster = plan(1301, 64, nodes, ranks)
    tenth = int(sizes.sum()) // 10
    need, download, _ = forecast(ends, sizes, state, 64, batch_size, cluster, tenth)
    assert need <= tenth
    assert sizes.sum() <= download <= sizes.sum() * (1.1 if nodes == 1 else 1.2)


def test_the_forecast_is_what_the_nodes_really_touch():
    ends, sizes, state, cluster = plan(90, 16, nodes=5)
    order, touched = make_order(ends, "lanes", 0, 0, 16), 0
    for rank in range(5):
        blocks = Steps(order.size, 0, 10, Cluster(rank, cluster.nodes), 16, True).blocks()
        touched += len(
            np.unique(np.concatenate([order.rows(block.positions.ravel()) for block in blocks]) // 100)
        )
    assert forecast(ends, sizes, state, 16, 10, cluster, None).download == pytest.approx(
        touched * SIZE, rel=0.02
    )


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
    [(5000, 64, 16, None, "under 8 lanes"), (5000, 64, 128, None, "2.0"), (203, 128, 1, 150 * SIZE, "1.")],
)
def test_a_warning_names_lanes_that_silence_it(shards, lanes, nodes, limit, said):
    warning = advice(shards, lanes, nodes, limit)
    assert said in warning
    assert advice(shards, named("lanes", warning), nodes, limit) is None


def test_steps_larger_than_the_cache_get_a_warning():
    ends, sizes, state, cluster = plan(1000, 8)
    warning = review(ends, sizes, state, 2000, cluster, 20 * SIZE)
    assert review(ends, sizes, state, 2000, cluster, named("cache_limit", warning)) is None


def test_no_warning_where_nothing_is_to_be_gained():
    assert advice(1, 64, nodes=2) is None
    assert advice(1000, 64, nodes=32, limit=SIZE, shuffle="none") is None


@pytest.mark.parametrize("room", [10, 16, 60, None])
def test_the_window_holds_the_open_shards_within_the_limit_and_drops_none_early(room):
    ends, sizes, _, _ = plan(163, 8)
    order = make_order(ends, "lanes", 0, 0, 8)
    window, ask_at, held, fetched = Residency(order.spans(range(8)), sizes), 0, set(), 0
    for position, shard in enumerate(order.rows(np.arange(order.size)) // 100):
        if position >= ask_at:
            shards, _, ask_at = window.at(position, 1, 16, room and room * SIZE)
            assert len(shards) <= (room or 163)
            fetched += len(set(shards) - held)
            held = set(shards)
        assert shard in held
    assert fetched <= 163 + 7
