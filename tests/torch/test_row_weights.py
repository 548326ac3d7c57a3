"""Rows drawn by weight."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from objds.errors import ConfigError
from objds.torch import DataLoader, Dataset
from tests.support.mixes import flat, steps_of
from tests.support.numbered import joined, numbers_in, save_numbered
from tests.support.proxy import Proxy

ROWS = 600
LABELS = np.repeat([0, 1, 2], [540, 50, 10])
BALANCING = 1 / np.bincount(LABELS)[LABELS]


@pytest.fixture
def dataset(folder_location):
    return Dataset(save_numbered(folder_location, ROWS, 16))


def test_classes_are_balanced_with_new_draws_each_epoch(dataset):
    loader = DataLoader(dataset, 50, weights=torch.from_numpy(BALANCING))
    epochs = [joined(numbers_in(loader)) for _ in range(30)]
    for numbers in epochs:
        assert np.bincount(LABELS[numbers]).tolist() == pytest.approx([200] * 3, abs=1)
        assert np.abs(np.bincount(numbers, minlength=ROWS) - BALANCING * 200).max() < 2
    assert all(len(set(LABELS[epochs[0][at : at + 50]])) == 3 for at in range(0, ROWS, 50))
    assert set(epochs[0]) != set(epochs[1])
    assert set(joined(epochs)) == set(range(ROWS))


def test_weights_go_by_the_index_in_a_view(dataset):
    view = dataset.select([500, 3, 77, 20])
    for weights in ([3, 0, 0, 1], torch.tensor([3, 0, 0, 1], dtype=torch.bfloat16)):
        assert Counter(joined(numbers_in(DataLoader(view, 4, weights=weights)))) == {500: 3, 20: 1}


def test_a_resume_from_every_step_on_other_ranks(dataset):
    whole = flat(steps_of(dataset, 60, weights=BALANCING)[0])
    loader = DataLoader(dataset, 60, True, weights=BALANCING)
    for step, _ in enumerate(islice(loader, 9), 1):
        rest, _ = steps_of(dataset, 10, 3, loader.state_dict(), weights=BALANCING)
        assert sorted(flat(rest)) == sorted(whole[60 * step :])
    with pytest.raises(ConfigError, match="other weights"):
        steps_of(dataset, 10, state=loader.state_dict(), weights=np.ones(ROWS))


@pytest.mark.slow
def test_a_small_cache_downloads_once(s3_location):
    config, size = save_numbered(s3_location, 6400, 64, width=1016), 6400 * 1024
    weights = np.random.default_rng(0).random(6400)
    with Proxy(s3_location) as proxy:
        dataset = Dataset(config.replace(endpoint=proxy.endpoint), cache_limit=size // 4)
        assert len(joined(numbers_in(DataLoader(dataset, 16, weights=weights, lanes=8)))) == 6400
        assert size <= proxy.received("GET", "/shards/") <= 1.25 * size


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (np.ones(5), "each of 600 rows"),
        (np.zeros(ROWS), "All weights are zero"),
        (np.r_[np.ones(ROWS - 1), -1], "row 599 has -1"),
        (np.r_[np.nan, np.ones(ROWS - 1)], "row 0 has nan"),
        ({"cat": 1}, "an array"),
    ],
)
def test_bad_weights_are_refused_at_once(dataset, weights, cause):
    with pytest.raises(ConfigError, match=cause):
        DataLoader(dataset, 4, weights=weights)
