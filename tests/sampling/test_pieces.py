"""Order version 3."""

import tracemalloc

import numpy as np
import pytest

from objds.sampling.pieces import PieceOrder


def shapes():
    random = np.random.default_rng(0)
    yield from [(1, 1, 1), (7, 8, 3), (64, 64, 1), (65, 64, 1), (4096, 4, 16), (1000, 1, 7), (999, 16, 1000)]
    for _ in range(40):
        yield int(random.integers(1, 30_000)), 2 ** int(random.integers(8)), int(random.integers(1, 60))


@pytest.mark.parametrize(("size", "lanes", "piece"), list(shapes()))
def test_it_is_a_permutation_whose_visits_say_what_is_read_when(size, lanes, piece):
    order, positions = PieceOrder(size, 5, 1, lanes, piece), np.arange(size)
    places = order.rows(positions)
    assert (np.sort(places) == positions).all()
    assert (order.rows(positions[::97]) == places[::97]).all()

    low, high, first, last = order.visits(range(lanes), 0, size)
    assert (high - low).sum() == size and (high - low).max() <= piece
    by_place = low.argsort()
    own = by_place[low[by_place].searchsorted(places, "right") - 1]
    assert ((places < high[own]) & (first[own] <= positions) & (positions <= last[own])).all()

    start, stop = size // 3, size // 2 + 1
    assert set(order.visits(range(lanes), start, stop).low) >= set(low[own[start:stop]])
    some = np.unique(places[::11])
    assert (order.positions_of(some) == np.flatnonzero(np.isin(places, some))).all()


def test_the_order_never_changes():
    """Saved states count on these."""
    positions = np.array([0, 1, 2, 64, 5000, 99_999])
    assert PieceOrder(100_000, 7, 2, 64, 9).rows(positions).tolist() == [
        7350,
        56571,
        93669,
        7354,
        78937,
        39387,
    ]
    assert PieceOrder(10**13, 0, 0, 4096, 512).rows(positions * 10**8).tolist() == [
        9844365977428,
        9991811168652,
        628077494017,
        4493678922216,
        6466571603739,
        6516896015140,
    ]


def test_sorted_classes_come_steadily():
    """A class's count varies by its mean in a full permutation, and 9 times that by random pieces."""
    size = 1_000_000
    classes = PieceOrder(size, 0, 0, 1024, 9).rows(np.arange(size)) // 1000
    counts = np.array([np.bincount(some, minlength=1000) for some in classes.reshape(50, -1)])
    assert counts.var() < 2.5 * counts.mean()


def test_a_lane_keeps_its_rows_and_reads_them_in_a_new_order():
    first, second = (
        PieceOrder(64_000, 3, epoch, 64, 10).rows(np.arange(64_000)).reshape(-1, 64) for epoch in (0, 1)
    )
    assert (np.sort(first, axis=0) == np.sort(second, axis=0)).all()
    assert abs(np.corrcoef(first.ravel().argsort(), second.ravel().argsort())[0, 1]) < 0.05


def test_the_open_pieces_lie_evenly_over_the_stored_order_and_close_in_turn():
    size, lanes = 1_000_000, 1024
    order = PieceOrder(size, 0, 0, lanes, 9)
    for start in range(0, size - lanes, 50_000):
        counts = np.bincount(order.rows(start + np.arange(lanes)) * 16 // size)
        assert 40 < counts.min() <= counts.max() < 90
    first = order.visits(range(lanes), 20 * lanes, size // 2).first
    assert np.bincount(first[first > 20 * lanes] // lanes).max() < 1.5 * lanes / 9


def test_a_band_of_lanes_sees_all_parts_of_the_stored_order():
    low, high, _, _ = PieceOrder(1_000_000, 0, 0, 1024, 9).visits(range(8), 0, 1_000_000)
    shares = np.bincount(low * 4 // 1_000_000, high - low) / (high - low).sum()
    assert shares.min() > 0.15


def test_a_hundred_terabytes_take_little_memory():
    tracemalloc.start()
    try:
        order = PieceOrder(12 * 10**9, 0, 0, 4096, 128)
        assert len(np.unique(order.rows(6 * 10**9 + np.arange(16_384)))) == 16_384
        assert len(order.visits(range(32), 6 * 10**9, 6 * 10**9 + 10**6).low) < 200
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
