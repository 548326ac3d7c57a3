import tracemalloc

import numpy as np
import pytest

from objds.order.orders import make_order
from objds.order.steps import Steps
from objds.ranks import Cluster

UNEVEN = np.cumsum([70, 1, 130, 45, 45, 200, 9])


def epoch(ends, mode="lanes", *, nodes=(1,), batch_size=8, start=0, lanes=8, drop_last=False, pad=False):
    """For each rank, its (batch, real rows) at each step."""
    order = make_order(ends, mode, 0, 0, lanes)
    return [
        [
            (order.rows(line), block.real)
            for block in Steps(
                order.size, start, batch_size, Cluster(rank, nodes), order.lanes, drop_last
            ).blocks(pad)
            for line in block.positions
        ]
        for rank in range(sum(nodes))
    ]


def by_step(ranks):
    steps = zip(*ranks, strict=True)
    return [sorted(row for rows, real in step for row in rows[:real].tolist()) for step in steps]


@pytest.mark.parametrize("mode", ["none", "lanes", "global"])
def test_any_cluster_reads_the_rest_of_an_epoch_once(mode):
    random = np.random.default_rng(0)
    for _ in range(120):
        ends = np.cumsum(random.integers(1, 60, random.integers(1, 12)))
        nodes = tuple(random.integers(1, 4, random.integers(1, 4)).tolist())
        size, lanes, pad = int(ends[-1]), 2 ** int(random.integers(5)), bool(random.integers(2))
        start, batch_size = int(random.integers(size + 1)), int(random.integers(1, 12))
        ranks = epoch(ends, mode, nodes=nodes, batch_size=batch_size, start=start, lanes=lanes, pad=pad)

        whole = make_order(ends, mode, 0, 0, lanes).rows(np.arange(size)).tolist()
        assert sorted(whole) == list(range(size))
        stride = batch_size * sum(nodes)
        assert by_step(ranks) == [sorted(whole[at : at + stride]) for at in range(start, size, stride)]
        if start < size:
            real = [rank[-1][1] for rank in ranks]
            assert max(real) - min(real) <= 1
            lengths = [max(real) if pad else max(count, 1) for count in real]
            assert [len(rank[-1][0]) for rank in ranks] == lengths


def test_drop_last_drops_the_incomplete_global_step():
    assert by_step(epoch(UNEVEN, nodes=(3,), drop_last=True)) == by_step(epoch(UNEVEN, nodes=(3,)))[:-1]


def test_unshuffled_batches_join_in_index_order():
    steps = zip(*epoch(UNEVEN, "none", nodes=(2, 1)), strict=True)
    assert np.concatenate([rows for step in steps for rows, _ in step]).tolist() == list(range(500))


@pytest.mark.parametrize("mode", ["lanes", "global"])
@pytest.mark.parametrize("ends", [[50], [101], [1000], UNEVEN * 4])
def test_seed_and_epoch_each_change_the_order(mode, ends):
    positions = np.arange(ends[-1])
    orders = [make_order(np.array(ends), mode, *key, 64).rows(positions) for key in [(0, 1), (1, 0), (0, 0)]]
    for one, other in zip(orders, orders[1:] + orders[:1], strict=True):
        assert (one == other).mean() < 0.15


@pytest.mark.parametrize(("shards", "nodes"), [(200, (1,)), (200, (8,)), (1000, (8,))])
def test_class_sorted_data_is_mixed(shards, nodes):
    ends = np.arange(1, shards + 1) * 64
    for rank in epoch(ends, nodes=nodes, batch_size=32, lanes=64):
        assert np.mean([len(set(rows * 10 // ends[-1])) for rows, _ in rank]) >= 9


def test_each_rank_sees_all_the_shards_of_its_node_and_few_others():
    ranks = epoch(np.arange(1, 129) * 64, nodes=(4, 4), lanes=64)
    seen = [{shard for rows, _ in rank for shard in rows // 64} for rank in ranks]
    assert seen == [seen[0]] * 4 + [set(range(128)) - seen[0]] * 4


@pytest.mark.parametrize(("nodes", "batch_size"), [((2, 2, 2), 5), ((4,) * 5, 8), ((1, 3), 3)])
def test_bands_and_spans_tell_when_a_node_reads_each_shard(nodes, batch_size):
    ends = np.cumsum(np.random.default_rng(1).integers(20, 60, 100))
    order = make_order(ends, "lanes", 0, 0, 16)
    for rank in range(sum(nodes)):
        cluster = Cluster(rank, nodes)
        steps = Steps(order.size, 7, batch_size, cluster, 16, True)
        shard, first, last = order.spans(steps.bands()[cluster.node])
        positions = np.concatenate([block.positions.ravel() for block in steps.blocks()])[:, None]
        read = np.searchsorted(ends, order.rows(positions.ravel()), "right")[:, None]
        assert ((shard == read) & (first <= positions) & (positions <= last)).any(axis=1).all()


def test_planning_takes_memory_per_shard():
    ends = np.arange(1, 100_001) * 10_000
    tracemalloc.start()
    try:
        order = make_order(ends, "lanes", 0, 0, 64)
        block = next(Steps(order.size, 0, 256, Cluster(), 64, False).blocks())
        assert len(set(order.rows(block.positions[0]) // 10_000)) == 64
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


def test_golden_orders():
    positions = np.array([0, 1, 2, 3, 250, 498, 499])
    assert make_order(UNEVEN, "lanes", 7, 3, 8).rows(positions).tolist() == [46, 70, 74, 399, 224, 221, 368]
    assert make_order(UNEVEN, "global", 7, 3, 8).rows(positions).tolist() == [
        462,
        230,
        493,
        432,
        429,
        461,
        402,
    ]
    assert make_order(UNEVEN, "lanes", 7, 3, 64).rows(positions).tolist() == [
        462,
        230,
        493,
        432,
        429,
        461,
        402,
    ]
