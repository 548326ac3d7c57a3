"""What the loader downloads, counted at the server, and what the cache holds, seen from outside."""

import functools
import gc
import multiprocessing
import os
import re
import sys
import time
import warnings
from itertools import islice

import pytest
import torch

from objds import DataEditor, Reader
from objds.errors import ObjdsWarning
from objds.fetching.lookahead import Lookahead
from objds.torch import BatchSampler, DataLoader, Dataset
from tests.support.children import FORK, Child, peak_disk_use, results
from tests.support.numbered import joined, numbers_in, save_numbered
from tests.support.proxy import Proxy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SHARDS, ROWS_PER_SHARD = 99, 512
ROWS = SHARDS * ROWS_PER_SHARD
VALUES = ROWS * 1024
NARROW = {"shuffle_shards": 1}  # A hundredth is open, as by default in a large dataset.
NOTES = 2**15  # The limit leaves out the cache's own notes.


@functools.cache
def save_shards(minio, shards):
    location = minio.location()
    config = save_numbered(location, shards * ROWS_PER_SHARD, ROWS_PER_SHARD, width=1016)
    objects = minio.client.list_objects(bucket_name=minio.bucket, prefix=location["prefix"], recursive=True)
    sizes = [one.size for one in objects if "/shards/" in one.object_name]
    assert len(sizes) == shards
    return location, config, sum(sizes)


@pytest.fixture
def served(minio):
    """A proxy, the dataset's config through it, and the dataset's size."""
    location, config, size = save_shards(minio, SHARDS)
    with Proxy(location) as proxy:
        yield proxy, config.replace(endpoint=proxy.endpoint), size


def downloaded(proxy):
    return proxy.received("GET", "/shards/")


# With batches of 1024, what workers would read ahead doesn't fit beside the present step.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "batch_size", "options"),
    [(1, 64, {}), (1, 512, {"device": "cpu"}), (1, 1024, {"num_workers": 2}), (2, 512, {"num_workers": 1})],
)
def test_an_epoch_through_a_tenth_of_the_dataset(served, tmp_path, ranks, batch_size, options):
    proxy, config, size = served
    step = FORK.Barrier(ranks)

    def read(rank):
        warnings.simplefilter("error", ObjdsWarning)
        dataset = Dataset(config, cache_folder_path=tmp_path, cache_limit=size // 10)
        loader = DataLoader(dataset, batch_size, True, **NARROW, rank=rank, world_size=ranks, **options)
        return joined(numbers_in(batch for batch in loader if step.wait(60) >= 0))

    children = [Child(read, rank) for rank in range(ranks)]
    peak = peak_disk_use(tmp_path, children)
    assert sorted(joined(results(children))) == list(range(ROWS))
    assert size // 20 < peak <= size // 10 + NOTES
    assert VALUES <= downloaded(proxy) <= 1.2 * size


@pytest.mark.slow
def test_workers_that_were_held_back_end_with_their_pass(served):
    _, config, size = served

    def read():
        gc.disable()
        loader = DataLoader(Dataset(config, cache_limit=size // 10), 1024, True, **NARROW, num_workers=2)
        return len(list(islice(loader, 12))), len(multiprocessing.active_children())

    assert Child(read).result() == (12, 0)


@pytest.mark.slow
@pytest.mark.parametrize("share", [10, 2])
def test_nodes_download_their_own_bands_and_keep_them_if_they_fit(served, tmp_path, share):
    proxy, config, size = served
    rows = list(range(config.get_length))
    between = FORK.Barrier(4)

    def read(rank):
        os.environ["LOCAL_WORLD_SIZE"] = "1"
        dataset = Dataset(config, cache_folder_path=tmp_path / str(rank), cache_limit=size // share)
        loader = DataLoader(dataset, 128, True, shuffle_shards=2, rank=rank, world_size=3)
        first = joined(numbers_in(loader))
        between.wait(60)
        between.wait(60)
        return first, joined(numbers_in(loader)) if share == 2 else []

    children = [Child(read, rank) for rank in range(3)]
    try:
        between.wait(60)
        cold = downloaded(proxy)
        between.wait(60)
    finally:
        first, second = map(joined, zip(*results(children), strict=True))
    assert sorted(first) == rows
    assert VALUES <= cold <= 1.2 * size
    if share == 2:
        assert second != first and sorted(second) == rows
        assert downloaded(proxy) - cold < 0.05 * size


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_sampler_keeps_the_budget_in_the_stock_loader(served, shuffle):
    proxy, config, size = served
    with warnings.catch_warnings(action="error", category=ObjdsWarning):
        dataset = Dataset(config, cache_limit=size // 10)
        sampler = BatchSampler(dataset, 128, shuffle, **(NARROW if shuffle else {}))
        rows = joined(numbers_in(torch.utils.data.DataLoader(dataset, batch_sampler=sampler)))
    assert sorted(rows) == list(range(ROWS))
    assert downloaded(proxy) <= 1.2 * size


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_reordered_view_pins_the_shards_that_it_really_reads(served, stream):
    proxy, config, size = served
    wanted = [*range(ROWS - 1, -1, -2), *range(0, ROWS, 2)]
    if stream:
        batches = Reader(config, cache_limit=size // 10).select(wanted).batches(32, "ordered")
        rows = joined(batch["number"].tolist() for batch, _ in islice(batches, ROWS // 32))
    else:
        rows = joined(numbers_in(DataLoader(Dataset(config, cache_limit=size // 10).select(wanted), 32)))
    assert rows == wanted
    assert len(proxy.requests("GET", "/shards/")) < 10 * SHARDS
    assert downloaded(proxy) <= 2.2 * size


@pytest.mark.slow
def test_a_wide_shuffle_downloads_about_once_through_three_times_its_width(served, tmp_path):
    proxy, config, size = served

    def read():
        warnings.simplefilter("error", ObjdsWarning)
        dataset = Dataset(config, cache_folder_path=tmp_path, cache_limit=size * 3 // 5)
        return joined(numbers_in(DataLoader(dataset, 256, True, shuffle_shards=SHARDS // 5)))

    child = Child(read)
    assert peak_disk_use(tmp_path, [child]) <= size * 3 // 5 + NOTES
    assert sorted(child.result()) == list(range(ROWS))
    assert downloaded(proxy) <= 1.2 * size


@pytest.mark.slow
def test_a_second_epoch_maps_nothing_again(served, monkeypatch):
    monkeypatch.setattr("objds.fetching.lookahead._MOST_AHEAD", 16)
    dataset = Dataset(served[1])
    loader = DataLoader(dataset, 256, True, shuffle_shards=8)
    list(loader)
    dataset.prefetch()  # Until the last copies have become whole.
    maps = dict(dataset.view.storage.files().mapped._maps)
    list(loader)
    assert maps and dataset.view.storage.files().mapped._maps == maps


@pytest.mark.slow
def test_a_limit_too_small_warns_up_front_and_its_advice_works(served):
    proxy, config, size = served
    with pytest.warns(ObjdsWarning, match="too small for the pieces") as caught:
        loader = DataLoader(Dataset(config, cache_limit=size // 30), 64, True)
    assert downloaded(proxy) == 0
    assert len(joined(numbers_in(islice(loader, 20)))) == 20 * 64
    loader.dataset.close()
    advice = re.search(r"cache_limit=(\d+).*shuffle_shards=(\d+)", str(caught[0].message))

    def read(limit, shards):
        warnings.simplefilter("error", ObjdsWarning)
        loader = DataLoader(Dataset(config, cache_limit=limit), 64, True, shuffle_shards=shards)
        return joined(numbers_in(loader))

    for settings in [(int(advice[1]), None), (size // 30, int(advice[2]))]:
        proxy.log.clear()
        assert sorted(Child(read, *settings).result()) == list(range(ROWS))
        assert downloaded(proxy) <= 1.45 * size


@pytest.mark.slow
def test_the_smallest_limit_holds_for_all_jobs_and_datasets(served, s3_location, tmp_path):
    _, config, size = served
    other = save_numbered(s3_location, 12 * ROWS_PER_SHARD, ROWS_PER_SHARD, width=1016)
    limited = Dataset(other, cache_folder_path=tmp_path, cache_limit=size // 8)
    limited[0]

    def read(config, rows):
        dataset = Dataset(config, cache_folder_path=tmp_path).select(range(rows))
        return sorted(joined(numbers_in(DataLoader(dataset, 64, True, shuffle_shards=2)))) == list(
            range(rows)
        )

    children = [Child(read, config, 12_000), Child(read, other, len(limited))]
    peak = peak_disk_use(tmp_path, children)
    assert results(children) == [True, True]
    assert size // 16 < peak <= size // 8 + NOTES


@pytest.mark.parametrize("workers", [0, 2])
def test_a_random_sampler_on_a_small_cache_is_right_and_warns_once(served, tmp_path, capfd, workers):
    _, config, size = served

    def read():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: os.write(2, f"{message}\n".encode())
        dataset = Dataset(config, cache_folder_path=tmp_path, cache_limit=size // 50)
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=160)
        loader = torch.utils.data.DataLoader(dataset, 16, sampler=sampler, num_workers=workers)
        return len(joined(numbers_in(loader) + numbers_in(loader)))

    child = Child(read)
    assert peak_disk_use(tmp_path, [child]) <= size // 50 + NOTES
    assert child.result() == 320
    assert capfd.readouterr().err.count("objds.torch.DataLoader") == 1


@pytest.mark.slow
def test_a_loader_that_filled_the_cache_with_its_lead_does_not_starve_another(served, s3_location):
    proxy, config, size = served
    training = Dataset(config, cache_limit=size // 4)
    batches = iter(DataLoader(training, 128))  # In stored order, it plans furthest ahead.
    seen = numbers_in([next(batches)])
    deadline = time.monotonic() + 60
    while training.stats["bytes_downloaded"] < 0.08 * size:
        assert time.monotonic() < deadline
        time.sleep(0.01)

    other = save_numbered(s3_location, 20 * ROWS_PER_SHARD, ROWS_PER_SHARD, width=1016, name="other")
    with Proxy(s3_location) as second:
        validation = Dataset(other.replace(endpoint=second.endpoint))
        assert joined(numbers_in(DataLoader(validation, 64))) == list(range(len(validation)))
        assert validation.stats["cache_misses"] < len(validation) // 4
    assert sorted(joined(seen + numbers_in(batches))) == list(range(ROWS))
    assert downloaded(proxy) <= 1.2 * size


def test_scattered_deletes_do_not_make_a_dataset_seem_too_large_for_its_cache(s3_location, monkeypatch):
    config = save_numbered(s3_location, 4096, 1024, width=1016)
    with DataEditor(config) as edit:
        edit.add_column(("score", "int64", ()), list(range(4096)))
        edit.delete(list(range(0, 4096, 16)))
    fits, move = [], Lookahead.move
    monkeypatch.setattr(Lookahead, "move", lambda self, *rest: fits.append(self.fits) or move(self, *rest))
    with Dataset(config, cache_limit="6MB") as dataset:
        assert sum(len(batch[0]) for batch in DataLoader(dataset, 64, True)) == 3840
    assert fits and all(fits)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_held_back_by_a_tight_cache_let_go_when_the_loop_leaves(served, persistent):
    _, config, size = served
    dataset = Dataset(config, cache_limit=size // 10)
    loader = DataLoader(dataset, 1024, True, **NARROW, num_workers=2, persistent_workers=persistent)
    others = set(multiprocessing.active_children())
    for _ in range(2):
        batches = iter(loader)
        workers = set(multiprocessing.active_children()) - others
        assert len(joined(numbers_in([next(batches)]))) == 1024
        del batches
        assert [worker.exitcode for worker in workers] == [None if persistent else 0] * 2


def test_the_first_batch_does_not_wait_for_whole_shards(s3_location, proxy):
    config = save_numbered(s3_location, 16 * 1024, 2048, width=1016).replace(endpoint=proxy.endpoint)
    gate = proxy._gate()

    def hold_the_rest(request):
        if downloaded(proxy) > 4 * 2**20:
            gate.hold()

    proxy.hook(hold_the_rest, path="/shards/", times=None)
    batches = iter(DataLoader(Dataset(config, timeout=20, num_worker_threads=1), 8, True))
    first = numbers_in([next(batches)])
    gate.wait()
    assert downloaded(proxy) < 8 * 2**20
    gate.release()
    assert sorted(joined(first + numbers_in(batches))) == list(range(16 * 1024))


def test_a_filter_fetches_only_its_columns_and_a_view_only_its_rows(served):
    proxy, config, size = served
    dataset = Dataset(config)
    view = dataset.filter(lambda columns: columns["number"] % 5120 == 0, columns=["number"])
    assert downloaded(proxy) < 0.05 * size
    assert all("range" in request.headers for request in proxy.requests("GET", "/shards/"))
    assert sorted(joined(numbers_in(DataLoader(view, 4, True)))) == list(range(0, ROWS, 5120))
    assert downloaded(proxy) < 0.08 * size


@pytest.mark.parametrize("reordered", [False, True])
def test_torchs_loader_fetches_only_a_sparse_views_rows(served, reordered):
    proxy, config, size = served
    rows = [row for row in range(ROWS) if row % 400 < 20][:: -1 if reordered else 1]
    loader = torch.utils.data.DataLoader(Dataset(config).select(rows), 64, shuffle=True)
    assert sorted(joined(numbers_in(loader))) == sorted(rows)
    cold = downloaded(proxy)
    assert cold < 0.1 * size
    list(loader)
    assert downloaded(proxy) == cold


def test_a_table_brings_the_small_columns_along(served):
    proxy, config, _ = served
    reader = Reader(config, index=True, columns=["number"])
    assert reader[:]["number"].tolist() == list(range(ROWS))
    assert len(proxy.requests("GET", "/shards/")) == SHARDS


@pytest.mark.slow
def test_pieces_are_joined_once_the_downloads_are_ahead_of_the_loop(served, monkeypatch):
    proxy, config, size = served
    monkeypatch.setattr("objds.fetching.lookahead._MOST_PENDING", 16)
    monkeypatch.setattr("objds.fetching.lookahead._VISITS_AT_ONCE", 8)
    monkeypatch.setattr("objds.fetching.lookahead._LEAD_TO_JOIN", 1)
    dataset = Dataset(config)
    batches = iter(DataLoader(dataset, 8, True, shuffle_shards=2))
    first, deadline = numbers_in([next(batches)]), time.monotonic() + 60
    while dataset.stats["bytes_downloaded"] < VALUES:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert sorted(joined(first + numbers_in(batches))) == list(range(ROWS))
    whole = [one for one in proxy.requests("GET", "/shards/") if "range" not in one.headers]
    assert len(whole) > SHARDS // 4 and downloaded(proxy) < 1.05 * size


def test_stats_match_the_server_with_workers(s3_location, proxy):
    config = save_numbered(s3_location, 640, 64, width=1016).replace(endpoint=proxy.endpoint)
    proxy.delay(0.05, path="/shards/")
    dataset = Dataset(config)
    loader = torch.utils.data.DataLoader(dataset, 16, True, num_workers=2)
    list(loader)
    cold = dataset.stats
    list(loader)
    assert cold["requests"] == len(proxy.requests("GET", "/shards/"))
    assert cold["bytes_downloaded"] == downloaded(proxy)
    assert cold["cache_hits"] + cold["cache_misses"] == 640 and cold["wait_seconds"] > 0
    assert dataset.stats == cold | {"cache_hits": cold["cache_hits"] + 640}
