"""Kills, full disks and other users."""

import os
import resource
import signal
import tempfile
import time
from pathlib import Path

import pytest

from objds.errors import CacheError
from objds.torch import DataLoader, Dataset
from tests.support.children import FORK, Child, bytes_on_disk, results
from tests.support.numbered import joined, numbers_in, save_numbered

ROWS, LIMIT = 40 * 64, 20 * 70_000


@pytest.fixture
def config(s3_location, proxy):
    return save_numbered(s3_location, ROWS, 64, width=1016).replace(endpoint=proxy.endpoint)


def read_all(config, folder, workers=0, **options):
    dataset = Dataset(config, cache_folder_path=folder, timeout=20, **options)
    rows = joined(numbers_in(DataLoader(dataset, 32, True, lanes=8, num_workers=workers)))
    dataset.close()
    return sorted(rows) == list(range(ROWS))


def shards_in(folder):
    return list(Path(folder).glob("*/*/data/*"))


@pytest.mark.slow
def test_a_kill_during_a_download_does_not_block_a_process_that_waits_for_it(config, proxy, tmp_path):
    gate = proxy._gate()
    proxy.hook(lambda request: gate.hold(), path="/shards/", skip=10, times=4)
    with Child(read_all, config, tmp_path) as victim:
        gate.wait()
        with Child(read_all, config, tmp_path) as survivor:
            survivor.done(0.5)
            assert any(path.suffix in (".part", ".partial") for path in shards_in(tmp_path))
            victim.kill()
            assert survivor.result()
    assert shards_in(tmp_path) == []


@pytest.mark.slow
def test_kills_at_any_moment_leave_nothing_behind(config, proxy, tmp_path):
    def forever(workers):
        while read_all(config, tmp_path, workers, cache_limit=LIMIT):
            pass

    left = []
    for attempt, requests in enumerate([1, 3, 5, 9, 16, 27]):
        proxy.log.clear()
        with Child(forever, attempt % 2) as victim:
            deadline = time.monotonic() + 60
            while len(proxy.requests("GET", "/shards/")) < requests:
                assert time.monotonic() < deadline and not victim.done(0.001)
        left.append(sum(bytes_on_disk(path.name, path.stat()) for path in shards_in(tmp_path)))
    assert 0 < max(left) <= LIMIT
    assert read_all(config, tmp_path, cache_limit=LIMIT)
    assert shards_in(tmp_path) == []


def test_a_full_disk_is_a_clear_error_that_leaves_no_part(config, tmp_path):
    def read():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
        with pytest.raises(CacheError, match=rf"{tmp_path} is full.*cache_limit"):
            read_all(config, tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return read_all(config, tmp_path)

    assert Child(read).result()
    assert read_all(config, tmp_path) and shards_in(tmp_path) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two users")
def test_two_users_share_a_cache_folder(config, tmp_path):
    assert read_all(config, tmp_path)  # Imports all that is needed, while the files can be read.
    first_is_reading, second_is_done = FORK.Event(), FORK.Event()

    def become(user):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)

    def first(folder):
        become(61001)
        batches = iter(DataLoader(Dataset(config, cache_folder_path=folder), 32, True, lanes=8))
        rows = numbers_in([next(batches)])
        first_is_reading.set()
        assert second_is_done.wait(60)
        return sorted(joined(rows + numbers_in(batches))) == list(range(ROWS))

    def second(folder):
        become(61002)
        try:
            return first_is_reading.wait(60) and read_all(config, folder, cache_limit=LIMIT)
        finally:
            second_is_done.set()

    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o1777)
        assert results([Child(user, f"{scratch}/cache") for user in (first, second)]) == [True, True]
