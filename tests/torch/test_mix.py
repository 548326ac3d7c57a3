"""Which rows a mix gives, and how it goes on from a state."""

import json
import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from objds import DataSaver
from objds.errors import ConfigError
from objds.torch import BatchSampler, DataLoader, Dataset, Mix
from tests.support.mixes import APART, flat, opened, passes_in, save_sources, steps_of, worst_error
from tests.support.numbered import joined, numbers_in, payload

SIZES = {"web": 300, "code": 70, "math": 9}
WEIGHTS = {"web": 0.5, "code": 0.3, "math": 0.2}
EVERY_ROW = [source * APART + row for source, rows in enumerate(SIZES.values()) for row in range(rows)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return opened(save_sources({"endpoint": str(tmp_path_factory.mktemp("mix"))}, SIZES))


def state_after(mix, steps, batch_size=10, state=None):
    """The rows of `steps` steps, and the state as it comes back from a file."""
    loader = DataLoader(mix, batch_size, True)
    if state is not None:
        loader.load_state_dict(state)
    return joined(numbers_in(islice(loader, steps))), json.loads(json.dumps(loader.state_dict()))


def test_shares_hold_over_every_prefix_and_passes_differ(sources):
    mix = Mix(sources, WEIGHTS, length=700)
    loader = DataLoader(mix, 1, True)
    numbers = joined(numbers_in(loader)) + joined(numbers_in(loader))
    assert len(numbers) == 1400
    assert worst_error(numbers, lambda _: WEIGHTS.values()) < 2
    for source, (name, size) in enumerate(SIZES.items()):
        passes = passes_in(numbers, source, size)
        assert len(set(map(tuple, passes))) == len(passes) > 1
        assert mix.passes(1400)[name] == sum(map(len, passes)) / size
    assert mix.passes() == pytest.approx({"web": 350 / 300, "code": 3, "math": 140 / 9}, rel=0.01)


def test_drop_last_loses_no_item_of_a_pass(sources):
    unbroken, _ = state_after(Mix(sources, WEIGHTS, 1000), 1, 1000)
    mix = Mix(sources, WEIGHTS, 107)
    loader = DataLoader(mix, 10, True, drop_last=True)
    numbers = joined(numbers_in(loader)) + joined(numbers_in(loader)) + joined(numbers_in(islice(loader, 3)))
    resumed = DataLoader(mix, 16, True, drop_last=True)
    resumed.load_state_dict(loader.state_dict())
    numbers += joined(numbers_in(resumed)) + joined(numbers_in(resumed))
    assert numbers == unbroken[: 230 + 64 + 96]
    jumped = DataLoader(mix, 10, True, drop_last=True)
    jumped.set_epoch(2)
    assert joined(numbers_in(jumped)) == unbroken[200:300]


def test_a_weight_of_one_in_a_hundred_thousand(sources):
    mix = Mix(sources, {"web": 1 - 1e-5, "code": 1e-5, "math": 0}, length=500_000)
    batches = list(BatchSampler(mix, 100_000, True))
    assert [Counter(name for name, _ in mix.locate(batch))["code"] for batch in batches] == [1] * 5


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    weights=st.none() | st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any),
    before=st.tuples(st.integers(5, 12), st.integers(1, 3)),
    after=st.tuples(st.integers(3, 40), st.integers(1, 3)),
    shuffle=st.sampled_from([True, True, False, "global"]),
)
def test_a_resume_from_every_step_on_another_cluster_gives_the_rest(sources, weights, before, after, shuffle):
    small = {name: one.select(range(min(len(one), 40))) for name, one in sources.items()}
    mix = Mix(small, weights and dict(zip(SIZES, weights, strict=True)))
    order = joined(BatchSampler(mix, 1, shuffle))
    sampler = BatchSampler(mix, before[0], shuffle, rank=0, world_size=before[1])
    for step, _ in enumerate(sampler, 1):
        done, stride = step * math.prod(before), math.prod(after)
        if len(order) - done < after[1]:
            break
        ranks = [
            BatchSampler(mix, after[0], shuffle, rank=one, world_size=after[1]) for one in range(after[1])
        ]
        for one in ranks:
            one.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        for start, batches in zip(range(done, len(order), stride), zip(*ranks, strict=True), strict=True):
            wanted = order[start : start + stride]
            if len(wanted) >= after[1]:
                assert sorted(joined(batches)) == sorted(wanted)
            else:
                assert set(joined(batches)) == set(wanted)


@pytest.mark.parametrize(("nodes", "ranks_per_node"), [(1, 3), (3, 1), (3, 2), (3, 4), (6, 1)])
@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_no_rank_is_stuck_with_one_source(sources, monkeypatch, nodes, ranks_per_node, batch_size):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_per_node))
    twins, ranks = (
        dict.fromkeys(["often", "seldom"], sources["web"].select(range(256))),
        nodes * ranks_per_node,
    )
    mix = Mix(twins, {"often": 2, "seldom": 1}, length=600 * ranks)
    for rank in range(ranks):
        drawn = joined(BatchSampler(mix, batch_size, True, rank=rank, world_size=ranks))
        assert 140 < Counter(name for name, _ in mix.locate(drawn))["seldom"] < 330


def test_without_weights_each_row_comes_once_an_epoch(sources):
    web, code, rare = sources.values()
    for mix in (Mix(sources), web + code + rare):
        loader = DataLoader(mix, 16, True)
        first, second = joined(numbers_in(loader)), joined(numbers_in(loader))
        assert first != second and sorted(first) == sorted(second) == EVERY_ROW
        assert {number // APART for number in first[:64]} == {0, 1, 2}
        assert joined(numbers_in(DataLoader(mix, 16))) == EVERY_ROW
    assert joined(numbers_in(torch.utils.data.DataLoader(Mix(sources), 16))) == EVERY_ROW


def test_other_loaders_give_each_row_once_or_need_our_sampler(sources):
    plain = joined(numbers_in(torch.utils.data.DataLoader(Mix(sources), 16, True)))
    assert sorted(plain) == joined(numbers_in(DataLoader(Mix(sources), 16)))
    mix = Mix(sources, WEIGHTS, length=400)
    with pytest.raises(ConfigError, match=r"batch_sampler=objds\.torch\.BatchSampler"):
        next(iter(torch.utils.data.DataLoader(mix, 16, True)))
    sampled = torch.utils.data.DataLoader(mix, batch_sampler=BatchSampler(mix, 16, True), num_workers=1)
    assert numbers_in(sampled) == numbers_in(DataLoader(mix, 16, True))


def test_a_schedule_goes_by_items_drawn_through_epochs(sources):
    schedule = [(0, {"web": 1, "code": 0, "math": 0}), (130, WEIGHTS), (450, {"code": 3, "math": 1})]
    loader = DataLoader(Mix(sources, schedule, length=300), 1, True)
    numbers = joined(numbers_in(loader)) + joined(numbers_in(loader))

    def shares_at(position):
        return [1, 0, 0] if position < 130 else WEIGHTS.values() if position < 450 else [0, 0.75, 0.25]

    assert worst_error(numbers, shares_at) < 2
    assert [len(passes_in(numbers, source, size)) for source, size in enumerate(SIZES.values())] == [1, 3, 12]


def test_a_resume_may_change_weights_and_sources(sources):
    two = {name: sources[name] for name in ("web", "code")}
    numbers, state = state_after(Mix(two, {"web": 3, "code": 1}, 2000), 11)
    changes = [
        (two, {"web": 1, "code": 1}, [0.5, 0.5, 0]),
        (sources, WEIGHTS, [0.5, 0.3, 0.2]),
        ({name: sources[name] for name in ("math", "web")}, {"web": 1, "math": 4}, [0.2, 0, 0.8]),
        (sources, WEIGHTS, [0.5, 0.3, 0.2]),
    ]
    for some, weights, shares in changes:
        more, state = state_after(Mix(some, weights, 2000), 13, state=state)
        assert worst_error(more, lambda _, shares=shares: shares) < 2
        numbers += more
    unbroken, _ = state_after(Mix(sources, WEIGHTS, 2000), 1, 2000)
    for source, size in enumerate(SIZES.values()):
        own = joined(passes_in(numbers, source, size))
        assert own == joined(passes_in(unbroken, source, size))[: len(own)]
    mix = Mix(sources, WEIGHTS, 2000)
    whole, _ = state_after(mix, 8, state=state)
    first, middle = state_after(mix, 3, state=state)
    assert first + state_after(mix, 5, state=middle)[0] == whole


def test_a_source_added_in_mid_epoch_without_weights_comes_once(sources):
    before, state = state_after(Mix({name: sources[name] for name in ("web", "code")}), 20)
    rest, state = steps_of(Mix(sources), 10, state=state)
    assert sorted(before + flat(rest)) == EVERY_ROW
    loader = DataLoader(Mix(sources), 10, True)
    loader.load_state_dict(state)
    assert sorted(joined(numbers_in(loader)) or joined(numbers_in(loader))) == EVERY_ROW


def test_rows_appended_to_a_source_join_its_next_pass(folder_location):
    configs = save_sources(folder_location, {"web": 50, "code": 20})
    before, state = state_after(Mix(opened(configs), {"web": 1, "code": 1}, 200), 3)
    added = np.arange(APART + 20, APART + 30)
    with DataSaver(configs["code"]) as saver:
        saver({"number": added, "payload": payload(added, 8)})
    after, _ = state_after(Mix(opened(configs), {"web": 1, "code": 1}, 200), 7, state=state)
    code = [number - APART for number in before + after if number >= APART]
    assert (sorted(code[:20]), sorted(code[20:])) == (list(range(20)), list(range(30)))


def test_a_far_step_is_reached_without_replaying(sources):
    mix = Mix(sources, WEIGHTS, length=10**10)
    loader = DataLoader(mix, 32, True)
    loader.skip(10**8)
    state = loader.state_dict()
    assert len(json.dumps(state)) < 500
    resumed = DataLoader(mix, 32, True)
    resumed.load_state_dict(state)
    wanted = [mix.sources[name][index][0].item() for name, index in mix.locate(loader.indices_at(10**8))]
    assert numbers_in(islice(resumed, 1)) == [wanted]


def test_states_are_pinned(sources):
    """Saved states count on this order."""
    assert state_after(Mix(sources, WEIGHTS), 1, 8)[0] == [
        46,
        1000013,
        188,
        2000003,
        192,
        1000051,
        263,
        2000000,
    ]


def test_states_of_other_things_are_refused(sources):
    _, state = state_after(Mix(sources, WEIGHTS), 3)
    single = DataLoader(sources["web"], 10, True)
    with pytest.raises(ConfigError, match="from a mix"):
        single.load_state_dict(state)
    with pytest.raises(ConfigError, match="reads a mix"):
        state_after(Mix(sources), 1, state=single.state_dict())
    swapped = sources | {"code": sources["code"].select(range(5))}
    with pytest.raises(ConfigError, match="'code' can't resume"):
        state_after(Mix(swapped, WEIGHTS), 1, state=state)
    for key in state.keys() - {"order_version", "sources"}:
        with pytest.raises(ConfigError, match=key):
            state_after(Mix(sources, WEIGHTS), 1, state=state | {key: None})


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (WEIGHTS | {"web": -1}, "'web' has -1"),
        (WEIGHTS | {"code": math.nan}, "'code' has nan"),
        (WEIGHTS | {"code": math.inf}, "'code' has inf"),
        (WEIGHTS | {"code": "0.3"}, "'code' has '0.3'"),
        (dict.fromkeys(SIZES, 0), "All weights are zero"),
        (WEIGHTS | {"wbe": 1}, "'wbe'"),
        ({"web": 1, "code": 1}, "'math' has no weight"),
        ([0.5, 0.3, 0.2], "a dict by source"),
        ([(5, WEIGHTS)], "starts at 0"),
        ([(0, WEIGHTS), (9, WEIGHTS), (9, WEIGHTS)], "ascends"),
    ],
)
def test_bad_weights_are_refused_at_once(sources, weights, cause):
    with pytest.raises(ConfigError, match=cause):
        Mix(sources, weights)


def test_bad_sources_are_refused_at_once(sources):
    web = sources["web"]
    for bad, cause in [
        ({}, "a dict of datasets"),
        ([web], "a dict of datasets"),
        ({"web": web, "none": web.select([])}, "'none' is empty"),
        ({"web": web, "part": torch.utils.data.Subset(web, [1])}, "'part' is a .*Subset"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Mix(bad)
    with pytest.raises(ConfigError, match=r"to Mix\(\)"):
        DataLoader(Mix(sources), 4, weights=np.ones(379))


def test_sources_come_from_any_store_and_mode(s3_location, folder_location):
    remote = save_sources(s3_location, SIZES)
    local = save_sources(folder_location, SIZES)
    mix = Mix(
        {
            "web": Dataset(remote["web"]),
            "code": Dataset(local["code"]),
            "math": Dataset(remote["math"], index=True),
        }
    )
    steps, _ = steps_of(mix, 19, ranks=2)
    assert sorted(flat(steps)) == EVERY_ROW
