import json
from itertools import islice

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from objds import DataSaver, Reader
from objds.errors import ConfigError, FormatError, ObjdsWarning
from objds.torch import BatchSampler, DataLoader, Dataset, Windows
from tests.support.children import forked
from tests.support.numbered import joined, numbers_in, save_numbered

ROWS = 530


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_numbered({"endpoint": tmp_path_factory.mktemp("store")}, ROWS, 25)


@pytest.fixture
def dataset(config):
    return Dataset(config)


def real_rows(loaders):
    return [
        number for loader in loaders for (numbers, _), mask in loader for number in numbers[mask].tolist()
    ]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_resuming_from_every_step_on_another_cluster(dataset, shuffle):
    loader = DataLoader(dataset, 40, shuffle, seed=5)
    following = DataLoader(dataset, 21, shuffle, seed=5)
    following.set_epoch(1)
    next_epoch = [sorted(batch) for batch in numbers_in(following)]

    seen, stops = [], [([], json.dumps(loader.state_dict()))]
    for numbers, _ in loader:
        seen = seen + numbers.tolist()
        stops.append((seen, json.dumps(loader.state_dict())))
    assert loader.state_dict()["epoch"] == 1

    for step, (seen, saved) in enumerate(stops):
        assert len(saved) < 500
        ranks = [
            DataLoader(dataset, 7, shuffle, seed=5, rank=rank, world_size=3, with_mask=True)
            for rank in range(3)
        ]
        for rank in ranks:
            rank.load_state_dict(json.loads(saved))
            if step % 2:
                rank.set_epoch(0)
            assert rank.state_dict() == json.loads(saved)
        assert sorted(seen + real_rows(ranks)) == list(range(ROWS))
        assert [sorted(real_rows([batches])) for batches in zip(*ranks, strict=True)] == next_epoch


@pytest.mark.parametrize("options", [{"num_workers": 2, "prefetch_factor": 4}, {"device": "cpu"}])
def test_the_state_counts_what_the_loop_consumed(dataset, options):
    loader = DataLoader(dataset, 10, True, **options)
    seen = numbers_in(islice(loader, 3))
    assert loader.state_dict()["position"] == 30
    loader.load_state_dict(loader.state_dict())
    assert seen + numbers_in(loader) == numbers_in(DataLoader(dataset, 10, True))


def test_resuming_reads_none_of_the_skipped_rows(config):
    read = []
    loader = DataLoader(Dataset(config, transform=lambda row: read.append(1) or row), 10, True)
    loader.load_state_dict(loader.state_dict() | {"position": 500})
    assert len(joined(numbers_in(loader))) == len(read) == 30


@pytest.mark.parametrize("options", [{}, forked(1), {"device": "cpu"}])
def test_a_failed_batch_is_read_again(config, options, tmp_path):
    def fail_once(row):
        if row[0] == 15 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise ZeroDivisionError
        return row

    batches = iter(loader := DataLoader(Dataset(config, transform=fail_once), 10, **options))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.state_dict()["position"] == 10
    assert joined(numbers_in(batches)) == list(range(10, ROWS))


def test_the_states_seed_and_lanes_win_with_a_warning(dataset):
    original = DataLoader(dataset, 10, True, seed=3, lanes=16)
    resumed = DataLoader(dataset, 10, True)
    with pytest.warns(ObjdsWarning, match="seed=3"):
        resumed.load_state_dict(original.state_dict())
    assert numbers_in(resumed) == numbers_in(original)


def test_other_rows_are_refused_naming_the_version(folder_location, dataset):
    config = save_numbered(folder_location, ROWS, 25)
    state = DataLoader(Dataset(config), 10, True).state_dict()
    with DataSaver(config, refresh=True) as saver:
        saver(Reader(config, version=1)[::-1])
    with pytest.raises(ConfigError, match=r"other rows.*version=1"):
        DataLoader(Dataset(config), 10, True).load_state_dict(state)
    with pytest.raises(ConfigError, match=r"another dataset.*version=1"):
        DataLoader(dataset, 10, True).load_state_dict(state)

    old = Dataset(config, version=1)
    DataLoader(old, 10, True).load_state_dict(state)
    with pytest.raises(ConfigError, match="another view"):
        DataLoader(old.select(range(ROWS - 1, -1, -1)), 10, True).load_state_dict(state)
    with pytest.raises(ConfigError, match=r"shuffle=True.*shuffle=False"):
        DataLoader(old, 10).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize(
    "choose",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.filter(lambda columns: columns["number"] % 3 > 0),
        lambda dataset: dataset.select(range(90, 0, -1)),
        lambda dataset: Windows(dataset, {"payload": (0, 4), "number": 0}, stride=2),
    ],
    ids=["whole", "filtered", "selected", "windows"],
)
def test_a_state_from_before_an_append_finishes_its_epoch_over_the_old_rows(folder_location, choose, shuffle):
    def make():
        return DataLoader(choose(Dataset(config, as_dict=True)), 9, shuffle, lanes=4, shuffle_shards=8)

    def numbers(batches):
        return [batch["number"].tolist() for batch in batches]

    config = save_numbered(folder_location, ROWS, 25)
    batches = iter(loader := make())
    next(batches)
    state, rest = loader.state_dict(), numbers(batches)
    for first in (ROWS, ROWS + 40):
        save_numbered(folder_location, 40, 25, first=first)
    resumed, again, fresh = make(), make(), make()
    resumed.load_state_dict(state)
    batches = iter(resumed)
    assert numbers([next(batches)]) == rest[:1]
    again.load_state_dict(resumed.state_dict())
    assert numbers(batches) == numbers(again) == rest[1:]
    fresh.set_epoch(1)
    assert resumed.state_dict() == fresh.state_dict()
    assert numbers(resumed) == numbers(fresh)


def test_a_split_that_an_append_has_moved_is_refused(folder_location):
    config = save_numbered(folder_location, ROWS, 25)
    state = DataLoader(Dataset(config).split(0.5, 0.2).train, 10, True).state_dict()
    save_numbered(folder_location, 40, 25, first=ROWS)
    with pytest.raises(ConfigError, match="version=1"):
        DataLoader(Dataset(config).split(0.5, 0.2).train, 10, True).load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}, {"device": "cpu"}])
def test_a_state_loaded_during_a_pass_takes_effect_at_the_next_batch(dataset, options):
    loader, plain = DataLoader(dataset, 50, True, **options), DataLoader(dataset, 50, True)
    first, second = numbers_in(plain), numbers_in(plain)
    batches = iter(loader)
    numbers_in(islice(batches, 2))
    state = loader.state_dict()
    for taken in (5, 9):
        numbers_in(islice(batches, taken))
        loader.load_state_dict(state)
    assert numbers_in(batches) == first[2:]
    batches = iter(loader)
    assert numbers_in(islice(batches, 3)) == second[:3]
    loader.load_state_dict(state)
    assert numbers_in(batches) == first[2:]


@pytest.mark.parametrize("drop_last", [False, True])
def test_skipping_gives_the_state_that_taking_would(config, drop_last):
    def make(**options):
        return DataLoader(Dataset(config, **options), 50, True, drop_last=drop_last, rank=1, world_size=2)

    taking = make()
    states = [taking.state_dict()] + [taking.state_dict() for _ in range(3) for _ in taking]
    for steps, state in enumerate(states):
        skipping = make(transform=pytest.fail)
        skipping.skip(steps // 2)
        skipping.skip(steps - steps // 2)
        assert skipping.state_dict() == state
    batches = iter(loader := make())
    next(batches)
    loader.skip(2)
    assert numbers_in(batches) == numbers_in(make())[3:]
    loader.skip(10**15)
    assert loader.state_dict()["epoch"] > 10**14


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_the_rows_of_a_step_are_known_without_reading(config, shuffle):
    view = Dataset(config).select(range(ROWS - 1, 0, -1))
    loader = DataLoader(view, 60, shuffle, lanes=4)
    asking = DataLoader(view, 20, shuffle, lanes=4, rank=2, world_size=3)
    foreseen = [[asking.indices_at(step, epoch).tolist() for step in range(9)] for epoch in range(2)]
    assert view.stats["cache_hits"] + view.stats["cache_misses"] == 0
    assert [numbers_in(loader), numbers_in(loader)] == foreseen
    loader.load_state_dict(loader.state_dict() | {"position": 135})
    assert loader.indices_at(2).tolist() == numbers_in(loader)[0]
    with pytest.raises(IndexError, match="9 steps"):
        loader.indices_at(9)


def test_damaged_states_are_refused_and_change_nothing(dataset):
    loader = DataLoader(dataset, 10, True)
    state = loader.state_dict()
    changes = [{"position": ROWS + 1}, {"position": -1}, {"epoch": "1"}, {"lanes": 3}, {"shuffle": "x"}]
    changes += [{"shuffle_shards": None}, {"shuffle_shards": 8}, {"piece": 0}, {"piece": None}]
    for damaged in [None, {}, {"order_version": 1}, *(state | change for change in changes)]:
        with pytest.raises(ConfigError):
            loader.load_state_dict(damaged)
    with pytest.raises(FormatError, match="Upgrade"):
        loader.load_state_dict(state | {"order_version": 4})
    assert loader.state_dict() == state


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("loader_type", [torch.utils.data.DataLoader, StatefulDataLoader])
def test_the_sampler_gives_other_loaders_the_same_order(dataset, loader_type, options):
    order = {"batch_size": 30, "shuffle": True, "seed": 2, "rank": 1, "world_size": 2}
    ours = DataLoader(dataset, **order)
    theirs = loader_type(dataset, batch_sampler=BatchSampler(dataset, **order), **options)
    assert len(theirs) == len(ours)
    for _ in range(2):
        assert numbers_in(theirs) == numbers_in(ours)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_torchdata_resumes_through_the_sampler(dataset, num_workers):
    def make():
        sampler = BatchSampler(dataset, 140, True)
        return StatefulDataLoader(dataset, batch_sampler=sampler, num_workers=num_workers)

    loader, states = make(), []
    first = numbers_in(states.append(loader.state_dict()) or batch for batch in loader)
    after_the_loop = loader.state_dict()
    second = numbers_in(loader)
    for step, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert (numbers_in(resumed), numbers_in(resumed)) == (first[step:], second)
    resumed = make()
    resumed.load_state_dict(after_the_loop)
    assert numbers_in(resumed) == second
