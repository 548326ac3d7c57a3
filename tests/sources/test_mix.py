"""Streams from a mix of readers."""

import json
from itertools import islice

import numpy as np
import pytest

from objds import DataConfig, DataSaver, Mix, Reader
from objds.errors import ConfigError
from objds.torch import Dataset
from tests.support.mixes import opened, passes_in, save_sources, worst_error
from tests.support.numbered import joined, payload

SIZES = {"web": 90, "code": 25}
WEIGHTS = {"web": 0.7, "code": 0.3}


@pytest.fixture
def configs(folder_location):
    return save_sources(folder_location, SIZES)


def take(stream, steps):
    found = []
    for batch, mask in islice(stream, steps):
        assert np.array_equal(batch["payload"], payload(batch["number"], 8))
        found.append(batch["number"][mask].tolist())
    return found


@pytest.mark.parametrize("mode", ["shuffle", "epochs", "ordered"])
def test_a_stream_keeps_the_shares_and_the_passes(configs, mode):
    numbers = joined(take(Mix(opened(configs, Reader), WEIGHTS).batches(8, mode), 50))
    assert worst_error(numbers, lambda _: WEIGHTS.values()) < 2
    assert all(len(passes_in(numbers, source, size)) > 2 for source, size in enumerate(SIZES.values()))


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("mode", ["shuffle", "random"])
def test_a_stream_resumes_from_every_step_on_other_ranks(configs, mode, weights):
    mix = Mix(opened(configs, Reader), weights)
    whole, stream = take(mix.batches(24, mode), 15), mix.batches(24, mode)
    for step in range(12):
        ranks = [mix.batches(8, mode, rank=rank, world_size=3) for rank in range(3)]
        for one in ranks:
            one.load_state_dict(json.loads(json.dumps(stream.state_dict())))
        steps = zip(*(take(one, 3) for one in ranks), strict=True)
        assert [sorted(joined(one)) for one in steps] == [sorted(one) for one in whole[step : step + 3]]
        next(stream)


def test_text_is_decoded_by_its_source(folder_location):
    sources = {}
    for name in "ab":
        config = DataConfig(**folder_location, dataset_name=name, attributes=[("text", "str")])
        with DataSaver(config) as saver:
            saver({"text": [name * (row + 1) for row in range(3)]})
        sources[name] = Reader(config, as_dict=True)
    mix = Mix(sources)
    assert (mix[4], mix[[5, 0]]) == ({"text": "bb"}, {"text": ["bbb", "a"]})
    assert sorted(next(mix.batches(6))[0]["text"]) == ["a", "aa", "aaa", "b", "bb", "bbb"]


def test_torchs_datasets_are_sent_to_their_own_mix(configs):
    with pytest.raises(ConfigError, match=r"objds\.torch\.Mix"):
        Mix(opened(configs, Dataset))
