"""The default shuffle, and the warnings about one that is wasteful."""

import re
import warnings

import numpy as np
import pytest

from objds.errors import ConfigError, ObjdsWarning
from objds.sampling.forecast import review
from objds.sampling.sampler import Demand
from objds.sampling.state import State
from objds.torch import BatchSampler, DataLoader, Dataset
from tests.support.numbered import joined, numbers_in, save_numbered


def named(name, message):
    return int(re.findall(rf"{name}=(\d+)", str(message))[-1])


def test_the_order_depends_on_neither_the_cache_nor_the_cluster(s3_location, monkeypatch):
    config = save_numbered(s3_location, 6400, 64, width=248)
    wanted = np.sort(np.reshape(list(BatchSampler(Dataset(config), 32, True))[:50], (50, 32)))
    for options, ranks_per_node in [({"cache_limit": "1MB"}, 4), ({"index": True}, 4), ({}, 1)]:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_per_node))
        with Dataset(config, **options) as dataset, warnings.catch_warnings(action="ignore"):
            loader = DataLoader(dataset, 8, True, rank=1, world_size=4)
            assert (np.sort([loader.indices_at(step) for step in range(50)]) == wanted).all()


def test_lanes_and_shuffle_shards_say_how_much_is_open(folder_location):
    dataset = Dataset(save_numbered(folder_location, 64_000, 640))

    def shuffle(**options):
        state = DataLoader(dataset, 8, True, **options).state_dict()
        return state["lanes"], state["piece"]

    assert shuffle() == (64, 40)
    assert shuffle(lanes=256) == (256, 40)
    assert shuffle(shuffle_shards=1) == (16, 40)
    assert np.prod(shuffle(shuffle_shards=25)) == pytest.approx(25 * 640, rel=0.02)
    assert np.prod(shuffle(shuffle_shards=4096)) >= 64_000
    with pytest.raises(ConfigError, match="power of two"):
        shuffle(lanes=48)


@pytest.mark.slow
def test_a_small_cache_gets_a_warning_whose_advice_works(s3_location):
    config = save_numbered(s3_location, 2048, 128, width=4088)
    with (
        pytest.warns(ObjdsWarning, match="too small") as caught,
        Dataset(config, cache_limit="1.5MB") as dataset,
    ):
        assert sorted(joined(numbers_in(DataLoader(dataset, 64, True)))) == list(range(2048))
    advice = caught[0].message
    for limit, options in [
        (named("cache_limit", advice), {}),
        ("1.5MB", {"shuffle_shards": named("shuffle_shards", advice)}),
    ]:
        with (
            warnings.catch_warnings(action="error", category=ObjdsWarning),
            Dataset(config, cache_limit=limit) as dataset,
        ):
            assert sorted(joined(numbers_in(DataLoader(dataset, 16, True, **options)))) == list(range(2048))
            assert dataset.stats["cache_misses"] < 100
    with pytest.raises(ConfigError, match="shuffle=True, or cache_limit="):
        DataLoader(Dataset(config, cache_limit="2MB"), 16, "global")


def test_too_few_lanes_for_the_nodes_get_a_warning():
    def advice(total, lanes):
        demand = Demand(None, None, None, total, 1 / min(lanes, 128), 0, 0.01, 5, lanes, True, True)
        return review(State("id", 1, "", "", 10**6, "lanes", 0, lanes, piece=9), [[demand]] * 128, None)

    assert "2.00 times" in advice(2**33, 64)
    assert advice(2**33, named("lanes", advice(2**33, 64))) is None
    assert advice(2**29, 64) is None
