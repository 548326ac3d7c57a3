from fractions import Fraction

import numpy as np
import pytest

from objds.sampling.blend import Blend


def draws_of(blend, start, count):
    """The source of each position, and how many items it has given before."""
    sources, given = np.full((2, count), -1)
    for source, draws in blend.draws(start + np.arange(count)).items():
        sources[draws.places], given[draws.places] = source, draws.given
    return sources, given


def shares(weights):
    return [Fraction(one) / sum(map(Fraction, weights)) for one in map(float, weights)]


def worst_error(schedule, count):
    """Over every prefix and source, against the shares summed position by position."""
    sources, draws = draws_of(Blend(schedule), 0, count)
    phase = np.searchsorted([start for start, _ in schedule], np.arange(count), "right") - 1
    worst = 0
    for source, wanted in enumerate(np.array([some for _, some in schedule], float).T):
        assert draws[sources == source].tolist() == list(range((sources == source).sum()))
        assert wanted[phase][sources == source].all()
        worst = max(worst, np.abs(np.cumsum((sources == source) - wanted[phase])).max())
    return worst


@pytest.mark.parametrize(
    "weights",
    [[0.7, 0.3], [1, 1e-5], [1, 1, 1], [999] + [1] * 99, [1, 1, 2, 3, 5, 8, 13, 21, 34, 55], [0, 2, 0]],
)
def test_every_prefix_is_within_two_items(weights):
    assert worst_error([(0, shares(weights))], 250_000 if len(weights) < 5 else 20_000) < 2


def test_errors_do_not_add_up_over_a_schedule():
    random = np.random.default_rng(0)
    for _ in range(60):
        sources, starts = random.integers(2, 9), np.append(0, random.integers(1, 80, 30).cumsum()).tolist()
        weights = random.random((len(starts), sources)) ** 3 * (random.random((len(starts), sources)) > 0.2)
        weights[:, 0] += 1e-3
        assert worst_error(list(zip(starts, map(shares, weights), strict=True)), starts[-1] + 50) < 2


@pytest.mark.parametrize("start", [0, 990, 10**14])
def test_any_stretch_is_found_directly(start):
    blend = Blend([(0, shares([5, 3, 1e-2, 2])), (1000, shares([1, 0, 1, 7]))], origin=0)
    sources, draws = draws_of(blend, start, 500)
    assert (np.bincount(sources, minlength=4) + blend.counts(start)).tolist() == blend.counts(start + 500)
    assert (draws_of(blend, start + 123, 77)[1] == draws[123:200]).all()
    for position, (source, draw) in enumerate(zip(sources.tolist(), draws.tolist(), strict=True), start):
        assert blend.position_of(source, draw, position) == position


def test_shares_by_size_give_each_item_once_an_epoch():
    sizes = [10**9 + 7, 1, 12_345, 999]
    for epochs in (1, 2, 1000):
        assert Blend([(0, shares(sizes))]).counts(epochs * sum(sizes)) == [epochs * size for size in sizes]


def test_the_blend_never_changes():
    sources, _ = draws_of(Blend([(0, shares([0.5, 0.3, 0.2])), (7, shares([1, 1, 4]))]), 0, 16)
    assert sources.tolist() == [0, 1, 0, 2, 0, 1, 0, 2, 2, 1, 2, 2, 0, 2, 2, 1]


def test_scattered_positions_are_drawn_as_the_counts_around_them_say():
    start = 2**60
    blend = Blend([(0, shares([3, 7, 11, 1e-3])), (start + 2**30, shares([1, 0, 4, 9]))])
    positions = start + np.random.default_rng(0).integers(2**34, size=300).repeat(2)
    drawn = blend.draws(positions)
    assert sorted(np.concatenate([one.places for one in drawn.values()])) == list(range(600))
    for source, (places, given) in drawn.items():
        for position, count in zip(positions[places].tolist(), given.tolist(), strict=True):
            assert [blend.counts(position + step)[source] for step in (0, 1)] == [count, count + 1]
