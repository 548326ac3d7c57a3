"""What a mix downloads, counted at the server, and what its cache holds, seen from outside."""

import functools
import os
import re
import sys
import warnings
from itertools import islice

import pytest

from objds.errors import ObjdsWarning
from objds.torch import DataLoader, Mix
from tests.support.children import Child, peak_disk_use, results
from tests.support.mixes import opened, save_sources
from tests.support.numbered import joined, numbers_in
from tests.support.proxy import Proxy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

NOTES = 2**15  # The limit leaves out the cache's own notes.
ROWS_PER_SHARD = 512
SIZES = {"web": 60 * ROWS_PER_SHARD, "code": 24 * ROWS_PER_SHARD, "math": 12 * ROWS_PER_SHARD}


@functools.cache
def save_all(minio):
    location = minio.location()
    configs = save_sources(location, SIZES, ROWS_PER_SHARD, width=1016)
    objects = minio.client.list_objects(bucket_name=minio.bucket, prefix=location["prefix"], recursive=True)
    return location, configs, sum(one.size for one in objects if "/shards/" in one.object_name)


@pytest.fixture
def served(minio):
    location, configs, size = save_all(minio)
    with Proxy(location) as proxy:
        through = {name: config.replace(endpoint=proxy.endpoint) for name, config in configs.items()}
        yield lambda: proxy.received("GET", "/shards/"), through, size


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "workers"), [(None, 0), (SIZES, 1)])
def test_an_epoch_through_a_quarter_of_the_sources(served, tmp_path, weights, workers):
    downloaded, configs, size = served

    def read():
        warnings.simplefilter("error", ObjdsWarning)
        mix = Mix(opened(configs, cache_folder_path=tmp_path, cache_limit=size // 4), weights)
        return joined(numbers_in(DataLoader(mix, 128, True, shuffle_shards=3, num_workers=workers)))

    child = Child(read)
    assert size // 10 < peak_disk_use(tmp_path, [child]) <= size // 4 + NOTES
    assert len(set(child.result())) == sum(SIZES.values())
    assert 1024 * sum(SIZES.values()) <= downloaded() <= 1.2 * size


@pytest.mark.slow
def test_nodes_download_their_own_parts(served, tmp_path):
    downloaded, configs, size = served

    def read(rank):
        os.environ["LOCAL_WORLD_SIZE"] = "1"
        mix = Mix(opened(configs, cache_folder_path=tmp_path / str(rank)))
        return joined(numbers_in(DataLoader(mix, 256, True, lanes=16, rank=rank, world_size=2)))

    assert len(set(joined(results([Child(read, rank) for rank in range(2)])))) == sum(SIZES.values())
    assert 1024 * sum(SIZES.values()) <= downloaded() <= 1.4 * size


def test_a_source_that_is_not_drawn_yet_is_not_downloaded(served):
    downloaded, configs, size = served
    schedule = [(0, {"web": 0, "code": 0, "math": 1}), (10**6, {"web": 1, "code": 1})]
    assert len(numbers_in(islice(DataLoader(Mix(opened(configs), schedule), 64, True), 40))) == 40
    assert downloaded() <= 1.2 * size / 8


def test_a_cache_that_is_too_small_warns_of_one_that_will_do(served):
    _, configs, size = served

    def read(limit):
        sources = opened(configs, cache_limit=limit)
        assert len(numbers_in(islice(DataLoader(Mix(sources), 4, True), 50))) == 50
        for one in sources.values():
            one.close()

    with pytest.warns(ObjdsWarning, match="cache_limit=") as caught:
        read(size // 128)
    enough = int(re.search(r"cache_limit=(\d+)", str(caught[0].message))[1])
    assert enough < size // 4
    with warnings.catch_warnings(action="error", category=ObjdsWarning):
        read(enough)
