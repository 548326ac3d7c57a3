import gc
import os
import threading
import time
import warnings
from itertools import islice

import pytest
import torch

from objds.errors import ClosedError, ConfigError, ObjdsWarning
from objds.fetching.columns import Plan
from objds.torch import DataLoader, Dataset
from tests.support.children import Child
from tests.support.numbered import joined, numbers_in, save_numbered
from tests.support.tampering import shards_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_numbered({"endpoint": tmp_path_factory.mktemp("store")}, 1000, 30)


@pytest.fixture
def dataset(config):
    return Dataset(config)


def on_ranks(dataset, world_size, batch_size, **options):
    options = {"shuffle": True} | options
    return [
        DataLoader(dataset, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def steps_of(loaders):
    return [sorted(joined(step)) for step in zip(*map(numbers_in, loaders), strict=True)]


def test_101_rows_in_one_shard_on_4_ranks_of_3_workers(s3_location):
    dataset = Dataset(save_numbered(s3_location, 101, 101))
    loaders = on_ranks(dataset, 4, 8, num_workers=3)
    steps = steps_of(loaders)
    assert sorted(joined(steps)) == list(range(101))
    assert [len(loader) for loader in loaders] == [len(steps)] * 4 == [4] * 4


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_a_step_holds_the_same_rows_for_any_ranks_and_workers(dataset, shuffle, monkeypatch):
    alone = steps_of(on_ranks(dataset, 1, 24, shuffle=shuffle))
    assert sorted(joined(alone)) == list(range(1000))
    assert (joined(alone) == list(range(1000))) is (shuffle is False)
    assert steps_of(on_ranks(dataset, 2, 12, shuffle=shuffle, num_workers=2)) == alone
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert steps_of(on_ranks(dataset, 6, 4, shuffle=shuffle)) == alone


def test_a_rank_without_a_last_row_repeats_one_and_warns_once(dataset):
    loader = on_ranks(dataset.select(range(97)), 4, 8)[3]
    with pytest.warns(ObjdsWarning, match="rank 3.*with_mask") as caught:
        epochs = [numbers_in(loader), numbers_in(loader)]
    assert len(caught) == 1
    assert [[len(batch) for batch in epoch] for epoch in epochs] == [[8, 8, 8, 1]] * 2


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"device": "cpu"}])
@pytest.mark.parametrize(("rows", "last"), [(2, 1), (96, 8), (97, 1), (101, 2)])
def test_masks_count_each_row_once(dataset, rows, last, options):
    counted = []
    with warnings.catch_warnings(action="error", category=ObjdsWarning):
        for loader in on_ranks(dataset.select(range(rows)), 4, 8, with_mask=True, **options):
            for (numbers, _), mask in loader:
                counted += numbers[mask].tolist()
            assert len(numbers) == len(mask) == last
    assert sorted(counted) == list(range(rows))


def test_drop_last_drops_the_incomplete_global_step(dataset):
    loaders = on_ranks(dataset, 3, 16, drop_last=True)
    assert steps_of(loaders) == steps_of(on_ranks(dataset, 3, 16))[:20]
    assert len(loaders[0]) == 20


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_the_order_changes_each_epoch_and_set_epoch_brings_it_back(dataset, options):
    loader = DataLoader(dataset, 100, shuffle=True, **options)
    first, second = numbers_in(loader), numbers_in(loader)
    assert first != second and sorted(joined(first)) == sorted(joined(second))
    loader.set_epoch(0)
    assert numbers_in(islice(loader, 3)) == first[:3]
    assert numbers_in(loader) == second, "leaving an epoch early ends it"
    early = iter(loader)
    loader.set_epoch(0)
    assert numbers_in(early) == first


def test_a_pass_that_lost_its_persistent_workers_says_so(dataset):
    loader = DataLoader(dataset, 500, num_workers=1, persistent_workers=True, device="cpu")
    old = iter(loader)
    next(old)
    assert joined(numbers_in(loader)) == list(range(1000))
    with pytest.raises(ClosedError, match="newer pass"):
        next(old)


@pytest.mark.slow
def test_class_sorted_rows_are_mixed_on_every_rank(folder_location):
    dataset = Dataset(save_numbered(folder_location, 4000, 20))
    for loader in on_ranks(dataset, 1, 32) + on_ranks(dataset, 8, 32):
        classes = [
            len({number // 400 for number in batch}) for batch in numbers_in(loader) if len(batch) == 32
        ]
        assert sum(classes) / len(classes) >= 9


@pytest.mark.slow
def test_views_keep_the_guarantees(dataset):
    chosen = [*range(999, 0, -1), 6, 6]
    view = dataset.select(chosen).filter(lambda columns: columns["number"] % 3 != 1, columns=["number"])
    expected = [number for number in chosen if number % 3 != 1]
    assert joined(numbers_in(DataLoader(view, 50))) == expected
    steps = steps_of(on_ranks(view, 3, 10))
    assert sorted(joined(steps)) == sorted(expected)
    assert steps == steps_of(on_ranks(view, 1, 30))


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_an_empty_view_has_no_steps(dataset, shuffle):
    loader = DataLoader(dataset.select([]), 4, shuffle)
    assert (len(loader), list(loader)) == (0, [])


class Doubled(Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * 2


def test_skipping_torchs_machinery_changes_nothing_visible(config):
    def read(loader_type, dataset):
        torch.manual_seed(0)
        return list(loader_type(dataset, 400)), torch.rand(1)

    datasets = [Dataset(config), Dataset(config, as_dict=True), Doubled(config)]
    for dataset in [*datasets, Dataset(config, transform=lambda row: (row[0] + 1, torch.rand(2)))]:
        ours, stock = read(DataLoader, dataset), read(torch.utils.data.DataLoader, dataset)
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)
        assert type(ours[0][0]) is type(stock[0][0])


def test_a_wrapper_that_forwards_unknown_names_still_sees_its_rows(dataset):
    class Forwarding:
        __getitems__ = None

        def __getattr__(self, name):
            return getattr(dataset, name)

        def __getitem__(self, index):
            return -dataset[index][0]

    assert next(iter(DataLoader(Forwarding(), 3))).tolist() == [0, -1, -2]


@pytest.mark.parametrize("width", [2**15, 3 * 224 * 224, 65_537], ids=["even", "image", "prime"])
def test_wide_rows(folder_location, width):
    dataset = Dataset(save_numbered(folder_location, 21, 4, width=width))
    loader = DataLoader(dataset, 4, shuffle=True)
    for _ in range(2):
        assert sorted(joined(numbers_in(loader))) == list(range(21))


def test_a_pass_outlives_the_maps_that_it_began_with(dataset):
    loader = DataLoader(dataset, 10, shuffle=True)
    list(loader)
    batches = iter(loader)
    seen = numbers_in(islice(batches, 5))
    dataset.view.storage.files().mapped.drop_where(lambda _: True)
    seen += numbers_in(islice(batches, 5))
    assert len(Child(numbers_in, batches).result()) == 90
    assert len(set(joined(seen))) == 100
    dataset.close()
    with pytest.raises(ClosedError):
        list(loader)


def test_an_index_mode_scan_takes_few_requests_and_stays_in_its_view(proxy, s3_location):
    config = save_numbered(s3_location, 30_000, 2000, width=1000).replace(endpoint=proxy.endpoint)
    batches = list(DataLoader(Dataset(config, index=True).select(range(4000, 26_000)), 70))
    assert joined(numbers_in(batches)) == list(range(4000, 26_000))
    requests = proxy.requests("GET", "/shards/")
    assert len({one.path for one in requests}) == 11
    assert len(requests) <= 3 * 11  # A shard's table, and each of its arrays.


def test_an_index_mode_scan_of_one_column_leaves_the_others(proxy, s3_location):
    config = save_numbered(s3_location, 40_000, 4000, width=1000).replace(endpoint=proxy.endpoint)
    loader = DataLoader(Dataset(config, index=True, columns=["number"]), 70)
    assert torch.cat([numbers for (numbers,) in loader]).tolist() == list(range(40_000))
    assert proxy.received("GET", "/shards/") < 1_000_000


def test_index_mode_scans_that_take_turns_fetch_little_twice(folder_location):
    dataset = Dataset(save_numbered(folder_location, 300_000, 20_000, width=56), index=True)
    halves = dataset.select(range(150_000)), dataset.select(range(150_000, 300_000))
    for batches in zip(*(DataLoader(half, 500) for half in halves), strict=True):
        numbers_in(batches)
    assert dataset.stats["bytes_downloaded"] < 1.1 * 300_000 * 64


@pytest.mark.parametrize("index", [False, True])
def test_a_closed_dataset_fails_every_batch_and_ends_no_epoch(config, index):
    dataset = Dataset(config, index=index)
    batches = iter(DataLoader(dataset, 10))
    dataset.close()
    for _ in range(3):
        with pytest.raises(ClosedError):
            next(batches)


def test_closing_during_an_index_mode_read_leaves_its_batch_whole(folder_location, monkeypatch):
    dataset = Dataset(save_numbered(folder_location, 5000, 1100, width=1000), index=True)
    gather, closing = Plan.gather, threading.Thread(target=dataset.close)

    def close_and_gather(*arguments):
        if closing.ident is None:
            closing.start()
            closing.join(0.1)
        return gather(*arguments)

    monkeypatch.setattr(Plan, "gather", close_and_gather)
    batches = iter(DataLoader(dataset, 1500))
    assert numbers_in([next(batches)]) == [list(range(1500))]
    closing.join(30)
    with pytest.raises(ClosedError):
        next(batches)


def test_closing_starts_no_more_downloads(proxy, s3_location):
    config = save_numbered(s3_location, 24_000, 2000, width=1000).replace(endpoint=proxy.endpoint)
    gate = proxy.block(method="GET", path=shards_of(config)[3].key, skip=1)
    with Dataset(config, index=True, num_worker_threads=1) as dataset:
        batches = iter(DataLoader(dataset, 70))
        next(batches)
        gate.wait()
    before = dataset.stats["bytes_downloaded"]
    gate.release()
    time.sleep(0.5)
    # Of the 12 shards of 2 MB, only what was under way may still come.
    assert before < 14_000_000 and dataset.stats["bytes_downloaded"] < before + 7_000_000


def test_dropping_a_dataset_in_mid_scan_ends_its_threads(s3_location):
    dataset = Dataset(save_numbered(s3_location, 20_000, 2000, width=1000), index=True)
    others = set(threading.enumerate())
    batches = iter(DataLoader(dataset, 100))
    next(batches)
    started = [thread for thread in set(threading.enumerate()) - others if thread.name.startswith("objds")]
    del dataset, batches
    gc.collect()
    deadline = time.monotonic() + 20
    for thread in started:
        thread.join(deadline - time.monotonic())
    assert started and not any(thread.is_alive() for thread in started)


def test_dropping_a_loader_in_mid_epoch_frees_its_cache_without_the_collector(s3_location, tmp_path):
    loader = DataLoader(Dataset(save_numbered(s3_location, 100, 10), cache_folder_path=tmp_path), 10)
    gc.disable()
    try:
        next(iter(loader))
        assert list(tmp_path.rglob("data/*.h5"))
        del loader
        deadline = time.monotonic() + 10  # The planner's thread is the last to let go.
        while any(files for parent, _, files in os.walk(tmp_path) if parent.endswith("data")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        gc.enable()


def test_it_is_a_torch_loader_and_takes_its_options(dataset):
    loader = DataLoader(dataset, 300, drop_last=True, collate_fn=lambda rows: [int(row[0]) for row in rows])
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (loader.batch_size, loader.drop_last, len(loader.sampler)) == (300, True, 900)
    assert joined(loader) == joined(loader.batch_sampler) == list(loader.sampler) == list(range(900))


@pytest.mark.slow
def test_spawned_workers(dataset):
    spawned = DataLoader(dataset, 250, True, num_workers=1, multiprocessing_context="spawn")
    assert numbers_in(spawned) == numbers_in(DataLoader(dataset, 250, True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"shuffle": torch.arange(2).numpy()}, "shuffle must be"),
        ({"lanes": 48}, "power of two"),
        ({"seed": 1.5}, "seed"),
        ({"seed": 2**64}, "seed is a whole number"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"sampler": range(3)}, "no sampler"),
        ({"in_order": False}, "in_order"),
        ({"device": "nowhere"}, "nowhere"),
    ],
)
def test_bad_options_are_refused(dataset, options, message):
    with pytest.raises(ConfigError, match=message):
        DataLoader(dataset, **options)


def test_other_datasets_are_refused(dataset):
    with pytest.raises(ConfigError, match=r"Subset.*select"):
        DataLoader(torch.utils.data.Subset(dataset, [1]), 2)
