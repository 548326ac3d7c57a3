import numpy as np
import pytest

from objds.sampling.permutation import Permutations, random_keys


def permute(size, values, seed=0):
    values = np.asarray(values, np.int64)
    return Permutations(np.array([size]), random_keys(1, seed)).apply(np.zeros_like(values), values)


def test_every_size_is_permuted():
    sizes = np.array([*range(1, 300), 1023, 1024, 1025, 65537])
    which = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate([np.arange(size) for size in sizes])
    moved = Permutations(sizes, random_keys(len(sizes), 1)).apply(which, values)
    assert (moved[np.lexsort((moved, which))] == values).all()


@pytest.mark.parametrize("size", [2**32 - 1, 2**32 + 1, 10**13, 2**61 + 3])
def test_huge_ranges_are_covered_evenly(size):
    moved = permute(size, [*range(5000), *range(size - 5000, size)])
    assert len(set(moved.tolist())) == 10000
    assert moved.min() >= 0 and moved.max() < size
    assert np.histogram(moved / size, 10, (0, 1))[0].min() > 880


@pytest.mark.parametrize("size", [2, 3, 5, 12, 40])
def test_a_value_lands_anywhere_equally_often(size):
    draws = 500 * size
    permutations = Permutations(np.full(draws, size), random_keys(draws, 2))
    counts = np.bincount(permutations.apply(np.arange(draws), np.zeros(draws, np.int64)), minlength=size)
    assert counts.min() > 410 and counts.max() < 590


def test_neighbours_are_unrelated():
    moved = permute(20000, range(20000))
    for lag in (1, 2, 128):
        assert abs(np.corrcoef(moved[:-lag], moved[lag:])[0, 1]) < 0.03
    assert len(np.unique(np.diff(moved))) > 13000


def test_words_are_not_summed():
    assert len({int(random_keys(1, seed, epoch)[0]) for seed in range(30) for epoch in range(30)}) == 900


def test_golden_numbers():
    assert random_keys(2, 1, 2).tolist() == [9233991763900458559, 5634180208911690838]
    assert permute(10, range(10)).tolist() == [0, 5, 1, 6, 2, 9, 8, 3, 4, 7]
    assert permute(10**12, [0, 1, 10**12 - 1]).tolist() == [513051583308, 791564754790, 948769922839]
