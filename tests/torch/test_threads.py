"""The loader's threads: side by side, in order, and within bounds."""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from objds import ImageDecoder
from objds.errors import ConfigError, TransformError
from objds.fetching.columns import Plan
from objds.ranks import Cluster, decoding_threads, usable_cores
from objds.torch import DataLoader, Dataset
from tests.support.numbered import joined, numbers_in, save_numbered
from tests.support.photos import save_photos
from tests.support.programs import run_python


@pytest.fixture
def config(folder_location):
    return save_numbered(folder_location, 120, 10)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_come_in_order_however_long_each_takes(config, workers):
    def slow(batch):
        time.sleep(random.random() / 200)
        return batch[0], batch[1]

    loader = DataLoader(Dataset(config), 4, True, batch_transform=slow, num_threads=4, num_workers=workers)
    assert numbers_in(loader) == numbers_in(DataLoader(Dataset(config), 4, True))


@pytest.mark.skipif(sys.platform == "win32", reason="torch's OpenMP is out of reach there")
def test_torch_takes_one_core_on_a_loaders_thread_and_keeps_its_own_elsewhere(config):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        loader = DataLoader(Dataset(config), 40, batch_transform=lambda _: torch.get_num_threads())
        assert list(loader) == [1, 1, 1]
        with ThreadPoolExecutor(1) as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("stage", ["decode", "transform", "collate_fn", "batch_transform"])
def test_three_threads_are_inside_each_stage_at_once(folder_location, stage):
    barrier = threading.Barrier(3)

    def meet(value):
        barrier.wait(30)
        return 0

    dataset = Dataset(save_photos(folder_location, 6), decode={"image": meet if stage == "decode" else False})
    dataset.transform = meet if stage == "transform" else None
    options = {stage: meet} if stage in ("collate_fn", "batch_transform") else {}
    assert len(list(DataLoader(dataset, 1, num_threads=3, **options))) == 6


def test_three_threads_gather_large_batches_at_once(folder_location, monkeypatch):
    dataset = Dataset(save_numbered(folder_location, 7, 7, width=2**21 + 1), columns=["payload"])
    barrier, gather, calls = threading.Barrier(3), Plan.gather, count()
    dataset.prefetch()

    def meet(*given):
        if next(calls):  # The first batch is gathered alone.
            barrier.wait(30)
        return gather(*given)

    monkeypatch.setattr(Plan, "gather", meet)
    assert len(list(DataLoader(dataset, 1, num_threads=3))) == 7


def test_shards_may_be_unmapped_while_threads_gather(folder_location):
    dataset = Dataset(save_numbered(folder_location, 2048, 256, width=8192))
    mapped, done = dataset.view.storage.files().mapped, threading.Event()

    def unmap():
        while not done.wait(0.002):
            mapped.drop(random.randrange(8))

    (thread := threading.Thread(target=unmap)).start()
    try:
        loader = DataLoader(dataset, 512, True, num_threads=3)  # Large enough to release the GIL.
        for _ in range(6):
            assert sorted(joined(numbers_in(loader))) == list(range(2048))
    finally:
        done.set()
        thread.join()


def test_threads_keep_an_index_mode_scan_in_large_requests(s3_location):
    config = save_numbered(s3_location, 4000, 2000, width=1024)
    costs = []
    for threads in (0, 4):
        dataset = Dataset(config, index=True)
        assert joined(numbers_in(DataLoader(dataset, 20, num_threads=threads))) == list(range(4000))
        costs.append(dataset.stats["requests"])
    assert costs[1] == costs[0] < 20


def test_a_pass_that_was_left_stops_retrying(s3_location, proxy):
    config = save_numbered(s3_location, 200, 50).replace(endpoint=proxy.endpoint)
    others = set(threading.enumerate())
    with Dataset(config, index=True) as dataset:
        proxy.status(500, path="/shards/", times=None)
        batches = iter(DataLoader(dataset, 10, num_threads=1))
        (thread,) = (one for one in set(threading.enumerate()) - others if one.name == "objds-loader")
        time.sleep(0.2)
        del batches
        thread.join(30)
        assert not thread.is_alive()


def test_threads_stay_within_a_tight_cache(s3_location):
    config = save_numbered(s3_location, 16_000, 1000, width=1024)
    dataset = Dataset(config, cache_limit="6MB")
    loader = DataLoader(dataset, 50, True, shuffle_shards=1, num_threads=8)
    assert sorted(joined(numbers_in(loader))) == list(range(16_000))
    assert dataset.stats["bytes_downloaded"] < 1.2 * 16_000 * 1032


@pytest.mark.parametrize(("num_threads", "added"), [(None, 1), (0, 0)])
def test_plain_rows_are_gathered_beside_a_slow_loop(folder_location, num_threads, added):
    dataset, collated_on = Dataset(save_numbered(folder_location, 200, 50)), set()

    def collate(rows):
        collated_on.add(threading.current_thread())
        return torch.utils.data.default_collate(rows)

    before, seen, new = set(threading.enumerate()), [], set()
    for batch in DataLoader(dataset, 10, True, collate_fn=collate, num_threads=num_threads):
        time.sleep(0.003)
        seen += numbers_in([batch])
        new |= {one for one in set(threading.enumerate()) - before if one.name == "objds-loader"}
    assert len(new) == added and collated_on == {threading.current_thread()}
    assert seen == numbers_in(DataLoader(dataset, 10, True))


def test_the_default_is_a_thread_a_core_for_decoding_and_none_for_plain_rows(folder_location):
    def threads_used(dataset, **options):
        before = set(threading.enumerate())
        next(batches := iter(DataLoader(dataset, 1, **options)))
        count = sum(thread.name == "objds-loader" for thread in set(threading.enumerate()) - before)
        batches.close()
        return count

    dataset = Dataset(save_photos(folder_location, 40))
    assert threads_used(dataset) == min(usable_cores(), 16)
    assert threads_used(dataset, rank=0, world_size=2) == decoding_threads(Cluster(0, (2,)))
    plain = dataset.with_options(decode={"image": False})
    assert (threads_used(plain), threads_used(plain, batch_transform=len)) == (0, 1)


@pytest.mark.parametrize(
    ("usable", "ranks", "share"), [(64, 8, 8), (8, 8, 8), (16, 2, 8), (64, 1, 16), (2, 4, 1)]
)
def test_a_ranks_share_of_64_cores(monkeypatch, usable, ranks, share):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("objds.ranks.usable_cores", lambda: usable)
    assert decoding_threads(Cluster(0, (ranks, ranks))) == share


def test_an_error_comes_in_its_batchs_place_and_loses_nothing(config):
    failures = [StopIteration(), KeyError("mine")]

    def flaky(batch):
        if batch[0][0] == 20 and failures:
            raise failures.pop()
        return batch

    batches = iter(DataLoader(Dataset(config), 10, batch_transform=flaky, num_threads=3))
    before = [next(batches), next(batches)]
    for error, message in ((KeyError, "mine"), (TransformError, "batch_transform")):
        with pytest.raises(error, match=message):
            next(batches)
    assert joined(numbers_in([*before, *batches])) == list(range(120))


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("kind", ["wide rows", "images"])
def test_reused_buffers_last_two_steps_and_others_for_ever(folder_location, kind, threads):
    if kind == "images":
        dataset = Dataset(
            save_photos(folder_location, 60), decode={"image": ImageDecoder(8)}, columns=["image"]
        )
    else:
        dataset = Dataset(save_numbered(folder_location, 60, 20, width=700_000), columns=["payload"])
    own = [values for (values,) in DataLoader(dataset, 3, num_threads=threads)]
    assert torch.equal(torch.cat(own), dataset[:][0])
    seen = []
    for (values,) in DataLoader(dataset, 3, num_threads=threads, reuse_buffers=True):
        seen.append(values)
        time.sleep(0.005)  # Lets the threads run as far ahead as they may.
        assert all(map(torch.equal, seen[-2:], own[: len(seen)][-2:]))
    assert len({values.data_ptr() for values in seen}) <= 6 < len(seen) == 20


def test_leaving_a_loop_stops_the_decoding_within_a_row(folder_location):
    calls, left = [], threading.Event()

    def decode(data):
        calls.append(data)
        return len(calls) <= 40 or left.wait(0.2)

    batches = iter(
        DataLoader(Dataset(save_photos(folder_location), decode={"image": decode}), 40, num_threads=1)
    )
    next(batches)
    batches.close()
    left.set()
    time.sleep(0.1)
    assert len(calls) < 50


@pytest.mark.slow
def test_a_program_may_end_while_its_threads_decode(folder_location):
    save_photos(folder_location)
    program = f"""
import objds, objds.torch
config = objds.DataConfig(endpoint={folder_location["endpoint"]!r}, dataset_name="photos")
decode = {{"image": objds.ImageDecoder(700)}}
stream = objds.Reader(config, decode=decode).batches(16)
batches = iter(objds.torch.DataLoader(objds.torch.Dataset(config, decode=decode), 16))
print(next(stream)[0]["image"].shape == next(batches)[0].shape)
"""
    assert run_python("-c", program) == "True\n"


@pytest.mark.parametrize("options", [{"num_threads": -1}, {"num_threads": 1.5}, {"batch_transform": "flip"}])
def test_bad_options_are_refused(config, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        DataLoader(Dataset(config), **options)
