import tracemalloc

import numpy as np
import pytest

from objds.ranks import Cluster
from objds.sampling.state import State
from objds.sampling.steps import Steps

UNEVEN = np.cumsum([70, 1, 130, 45, 45, 200, 9])


def make_order(ends, mode, seed, epoch, lanes, shuffle_shards=None):
    return State("id", 1, "", "", int(ends[-1]), mode, seed, lanes, epoch, 0, shuffle_shards).order(ends)


def epoch(
    ends, mode="lanes", *, nodes=(1,), batch_size=8, start=0, lanes=8, drop_last=False, pad=False, mixed=64
):
    """For each rank, its (batch, real rows) at each step."""
    order = make_order(ends, mode, 0, 0, lanes, mixed)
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
        mixed = [None, lanes + int(random.integers(12))][random.integers(2)]
        ranks = epoch(
            ends, mode, nodes=nodes, batch_size=batch_size, start=start, lanes=lanes, pad=pad, mixed=mixed
        )

        whole = make_order(ends, mode, 0, 0, lanes, mixed).rows(np.arange(size)).tolist()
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
    orders = [
        make_order(np.array(ends), mode, *key, 64, 64).rows(positions) for key in [(0, 1), (1, 0), (0, 0)]
    ]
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
@pytest.mark.parametrize("mixed", [None, 16, 50, 100])
def test_bands_and_visits_tell_when_a_node_reads_each_shard(nodes, batch_size, mixed):
    ends = np.cumsum(np.random.default_rng(1).integers(20, 60, 100))
    order = make_order(ends, "lanes", 0, 0, 16, mixed)
    for rank in range(sum(nodes)):
        cluster = Cluster(rank, nodes)
        steps = Steps(order.size, 7, batch_size, cluster, 16, True)
        low, high, first, last = order.visits(steps.bands()[cluster.node], 0, order.size)
        positions = np.concatenate([block.positions.ravel() for block in steps.blocks()])[:, None]
        read = order.rows(positions.ravel())[:, None]
        assert ((low <= read) & (read < high) & (first <= positions) & (positions <= last)).any(axis=1).all()


def test_planning_takes_memory_per_shard():
    ends = np.arange(1, 100_001) * 10_000
    tracemalloc.start()
    try:
        order = make_order(ends, "lanes", 0, 0, 64, 4096)
        block = next(Steps(order.size, 0, 256, Cluster(), 64, False).blocks())
        assert len(set(order.rows(block.positions[0]) // 10_000)) > 200
        assert tracemalloc.get_traced_memory()[1] < 80e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mixed", [64, 100, 500, 2048])
def test_shuffle_shards_are_open_and_they_retire_steadily(mixed):
    ends = np.arange(1, 6401) * 100
    _, _, first, last = make_order(ends, "lanes", 0, 0, 64, mixed).visits(range(64), 0, ends[-1])
    for position in np.linspace(0, ends[-1] - 64, 50, dtype=int) // 64 * 64:
        assert ((first < position + 64) & (position <= last)).sum() == mixed
    assert np.unique(first[first >= 64] // 64, return_counts=True)[1].max() <= max(64, mixed // 16)


def test_every_class_of_sorted_data_is_there_throughout_the_epoch():
    """ImageNet's proportions: a class lies in about seven shards, and a third of the shards are open."""
    ends = np.arange(1, 6801) * 150
    for epoch in range(2):
        rows = make_order(ends, "lanes", 0, epoch, 64, 2048).rows(np.arange(ends[-1]))
        present = [len(np.unique(some * 1000 // ends[-1])) for some in rows.reshape(50, -1)]
        assert min(present) >= 985


@pytest.mark.parametrize(("shards", "source_rows"), [(200, 150), (6800, 150), (6800, 15), (30_000, 150)])
def test_a_small_appended_source_is_never_absent_for_long(shards, source_rows):
    ends = np.cumsum([150] * shards + [source_rows] * round(shards * 150 * 0.0153 / source_rows))
    rows = make_order(ends, "lanes", 0, 0, 64, 4096).rows(np.arange(ends[-1]))
    steps = np.flatnonzero(rows >= 150 * shards) // 64
    assert np.diff(steps, prepend=-1, append=len(rows) // 64).max() - 1 <= 20


def test_a_slice_of_a_shard_samples_all_of_it():
    rows = make_order(np.arange(1, 41) * 1000, "lanes", 0, 0, 1, 8).rows(np.arange(20_000, 21_000))
    for shard in np.unique(rows // 1000):
        own = rows[rows // 1000 == shard] % 1000
        assert len(own) < 40 or len(np.unique(own // 250)) == 4


def test_golden_orders_of_version_2():
    ends, positions = np.cumsum(np.arange(300) * 37 % 101 + 1), np.array([0, 1, 2, 3, 7000, 15_000])
    found = [make_order(ends, "lanes", 7, 3, 8, mixed).rows(positions).tolist() for mixed in (8, 77, 300)]
    assert found == [
        [9687, 8621, 2096, 14471, 12855, 11319],
        [10435, 6744, 3644, 7646, 14617, 2405],
        [3623, 14046, 122, 2683, 8391, 14151],
    ]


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
