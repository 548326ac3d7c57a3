"""Partial copies: what they fetch, what becomes of them, and what harms them."""

import os
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from objds import DataConfig, DataEditor, DataSaver, Reader
from objds.cache.folder import CacheFolder
from objds.cache.partial import Gone, PartialCopy, Record, journal_start
from objds.errors import CacheError, NotFoundError
from objds.torch import DataLoader, Dataset
from tests.support.children import FORK, Child, results
from tests.support.numbered import joined, numbers_in, payload, save_numbered
from tests.support.tampering import contents, flipped, shards_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")

ROWS, ROW_BYTES = 1024, 8192
SIZE = ROWS * ROW_BYTES
SOME = [*range(40, 60), *range(300, 320), *range(900, 920)]


def save(location, rows=ROWS, **options):
    return save_numbered(location, rows, 256, width=ROW_BYTES - 8, **options)


@pytest.fixture
def config(s3_location, proxy):
    return save(s3_location).replace(endpoint=proxy.endpoint)


def epoch(dataset, **options):
    return sorted(joined(numbers_in(DataLoader(dataset, 16, True, **options))))


def copies(folder, ending):
    return sorted(Path(folder).glob(f"*/*/data/*{ending}"))


def downloaded(proxy):
    return proxy.received("GET", "/shards/")


def keep_some(config, folder):
    with Dataset(config, cache_folder_path=folder, clear=False) as dataset:
        assert epoch(dataset.select(SOME)) == SOME
    assert copies(folder, ".partial") and not copies(folder, ".h5")


def wait_until_whole(folder, count):
    deadline = time.monotonic() + 30
    while len(copies(folder, ".h5")) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_dataset_that_fits_ends_as_its_shards_though_a_reply_was_changed(config, proxy, tmp_path):
    changed = []

    def change_hdf5s_own_bytes(request):
        if request.headers.get("range", "").startswith("bytes=0-") and not changed:
            changed.append(request.flip(at=-1))

    proxy.hook(change_hdf5s_own_bytes, path="/shards/", times=None)
    with Dataset(config, cache_folder_path=tmp_path) as dataset:
        assert epoch(dataset) == list(range(ROWS))
        wait_until_whole(tmp_path, 4)
        assert changed and downloaded(proxy) < 1.1 * SIZE and dataset.stats["cache_misses"] == 0
        for shard in shards_of(config):
            assert copies(tmp_path, f"{shard.digest}.h5")[0].read_bytes() == contents(config, shard.key)


@pytest.mark.parametrize("index", [False, True])
def test_one_column_and_a_sparse_view_fetch_little(config, proxy, index):
    loader = DataLoader(Dataset(config, columns=["number"], index=index), 64, True)
    assert sorted(joined(numbers.tolist() for (numbers,) in loader)) == list(range(ROWS))
    assert downloaded(proxy) < 0.02 * SIZE
    proxy.log.clear()
    assert epoch(Dataset(config, index=index).select(SOME)) == SOME
    assert downloaded(proxy) < 1.5 * len(SOME) * ROW_BYTES


def test_kept_parts_serve_later_jobs_and_offline_reads(config, proxy, tmp_path):
    keep_some(config, tmp_path)
    proxy.log.clear()
    with Dataset(config, cache_folder_path=tmp_path) as dataset:
        assert epoch(dataset.select(SOME)) == SOME
    assert downloaded(proxy) == 0
    proxy.away()
    with Dataset(config, cache_folder_path=tmp_path, offline=True) as dataset:
        assert epoch(dataset.select(SOME)) == SOME
        for read in (lambda: dataset[200], lambda: dataset[600], lambda: epoch(dataset), dataset.prefetch):
            with pytest.raises(NotFoundError, match="objds pull"):
                read()


def test_what_was_kept_stays_when_another_job_makes_it_whole(config, tmp_path):
    keep_some(config, tmp_path)
    with Dataset(config, cache_folder_path=tmp_path) as dataset:
        dataset.prefetch()
    with Dataset(config, cache_folder_path=tmp_path, offline=True) as dataset:
        assert epoch(dataset.select(SOME)) == SOME


def test_offline_prefers_a_whole_version_to_a_newer_one_in_parts(config, s3_location, tmp_path):
    with Dataset(config, cache_folder_path=tmp_path, clear=False) as dataset:
        dataset.prefetch()
    save(s3_location, 256, first=ROWS)
    with Dataset(config, cache_folder_path=tmp_path, clear=False) as dataset:
        assert epoch(dataset.select([ROWS])) == [ROWS]
    assert len(Dataset(config, cache_folder_path=tmp_path, offline=True)) == ROWS


HARMS = {
    "a value": lambda data, size: flipped(data, data.index(payload([50], 64).tobytes())),
    "the table": lambda data, size: flipped(data, size - 9),
    "a record": lambda data, size: flipped(data, journal_start(size) + 8),
    "half a record": lambda data, size: data[:-30],
    "cut short": lambda data, size: data[: size // 2],
    "lost values": lambda data, size: bytes(size // 2) + data[size // 2 :],
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_partial_copy_is_fetched_again(config, tmp_path, harm):
    keep_some(config, tmp_path)
    shard = shards_of(config)[0]
    (path,) = copies(tmp_path, f"{shard.digest}.h5.partial")
    path.write_bytes(HARMS[harm](path.read_bytes(), shard.size))
    with Dataset(config, cache_folder_path=tmp_path) as dataset:
        assert epoch(dataset.select(SOME)) == SOME


def test_a_late_writer_leaves_a_finished_copy_alone(tmp_path):
    path = tmp_path / "copy"
    path.write_bytes(bytes(journal_start(128)))
    with PartialCopy(str(path), 128) as late, PartialCopy(str(path), 128) as finisher:
        finisher.cut_journal()
        for write in (lambda: late.write(0, b"x"), lambda: late.append([Record(0, 0, 1)])):
            with pytest.raises(Gone):
                write()
    assert path.read_bytes() == bytes(128)


def test_the_cache_may_be_removed_in_mid_epoch(config, tmp_path):
    dataset = Dataset(config, cache_folder_path=tmp_path, cache_limit=SIZE // 2)
    batches = iter(DataLoader(dataset, 16, True, shuffle_shards=1))
    rows = numbers_in(islice(batches, 10))
    for folder in tmp_path.glob("*/*/data"):
        shutil.rmtree(folder, ignore_errors=True)
    assert sorted(joined(rows + numbers_in(batches))) == list(range(ROWS))


@pytest.mark.slow
def test_ranks_and_their_workers_fetch_each_part_once(config, proxy, tmp_path):
    step = FORK.Barrier(3)

    def read(rank):
        dataset = Dataset(config, cache_folder_path=tmp_path)
        loader = DataLoader(dataset, 8, True, rank=rank, world_size=3, num_workers=1, drop_last=True)
        return joined(numbers_in(batch for batch in loader if step.wait(60) >= 0))

    assert len(set(joined(results([Child(read, rank) for rank in range(3)])))) == ROWS - ROWS % 24
    assert downloaded(proxy) < 1.15 * SIZE


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("complevel", [0, 1])
def test_compressed_edited_and_variable_length_rows(s3_location, complevel, index):
    attributes = [("number", "int64"), ("x", "int64", (None,))]
    config = DataConfig(
        **s3_location,
        dataset_name="d",
        attributes=attributes,
        max_object_size=2**20,
        compressor={"complevel": complevel},
    )
    rows = {number: np.arange(number * 37 % 900) + number for number in range(800)}
    with DataSaver(config) as saver:
        saver({"number": list(rows), "x": list(rows.values())})
    with DataEditor(config) as editor:
        editor.update([500], {"x": [np.arange(3)]})
        editor.delete(range(100, 130))
    rows[500] = np.arange(3)
    reader, seen = Reader(config, index=index), []
    for batch, _ in islice(reader.batches(10, "epochs"), 77):
        seen += batch["number"].tolist()
        assert all(np.array_equal(x, rows[n]) for n, x in zip(batch["number"], batch["x"], strict=True))
    assert sorted(seen) == [*range(100), *range(130, 800)]
    assert reader.stats["cache_misses"] == 0


def test_without_sparse_files_shards_come_whole(config, proxy, monkeypatch):
    monkeypatch.setattr(CacheFolder, "has_sparse_files", lambda _: False)
    assert epoch(Dataset(config)) == list(range(ROWS))
    assert len(proxy.requests("GET", "/shards/")) == 4


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("can't mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
def test_a_dataset_larger_than_the_disk_needs_no_limit(s3_location, small_disk):
    with Dataset(save(s3_location, 3 * ROWS), cache_folder_path=small_disk) as dataset:
        assert epoch(dataset, shuffle_shards=1) == list(range(3 * ROWS))
        assert shutil.disk_usage(small_disk).free > 2**19
        assert dataset.stats["bytes_downloaded"] < 1.2 * 3 * SIZE


@pytest.mark.slow
def test_a_disk_that_fills_up_gives_right_rows_or_a_clear_error(config, small_disk):
    with Dataset(config, cache_folder_path=small_disk) as dataset:
        assert epoch(dataset.select(SOME)) == SOME
        with open(small_disk / "other", "wb") as other:
            os.posix_fallocate(other.fileno(), 0, shutil.disk_usage(small_disk).free)
        try:
            assert epoch(dataset, shuffle_shards=1) == list(range(ROWS))
        except CacheError as error:
            assert "is full" in str(error)
        (small_disk / "other").unlink()
        assert epoch(dataset, shuffle_shards=1) == list(range(ROWS))
