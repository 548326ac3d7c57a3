import itertools
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from objds import DataConfig, DataSaver, Reader
from objds.errors import ClosedError, ConfigError, IntegrityError, RowIndexError, UnknownNameError
from objds.fetching import cached, in_memory, mapped, scans
from tests.support.children import Child, results
from tests.support.numbered import payload, save_numbered
from tests.support.tampering import contents, flip, shards_of


@pytest.fixture(params=[False, True], ids=["cached", "index"])
def index(request):
    return request.param


def numbers(batch):
    assert (batch["payload"] == payload(batch["number"], batch["payload"].shape[1])).all()
    return batch["number"].tolist()


def shards_in(folder):
    return sorted(Path(folder).rglob("data/*.h5"))


def test_indices_of_every_kind(location, index):
    save_numbered(location, 13, 5)
    reader = Reader(save_numbered(location, 7, 5, first=13), index=index)
    for key in (3, -17, np.uint8(3), np.array(3), torch.tensor(3)):
        assert (reader[key]["number"].shape, reader[key]["number"]) == ((), 3)
    for key in ([19, 3, -1], (19, 3, 19), np.array([19, 3, 19], ">u2"), torch.tensor([-1, 3, 19])):
        assert numbers(reader[key]) == numbers(reader.take(key)) == [19, 3, 19]
    for key in (slice(None), slice(4, 15), slice(None, None, -3), slice(9, 2), slice(18, 99)):
        assert numbers(reader[key]) == list(range(20))[key]
    assert numbers(reader[np.arange(20) % 9 == 0]) == [0, 9, 18]
    assert [int(row["number"]) for row in reader] == list(range(20))
    for key in (
        20,
        -21,
        [0, 20],
        2**70,
        range(10**10),
        range(-(10**30), 0),
        [2**63],
        np.array([2**64 - 1], "u8"),
        1.0,
        [1, 2.5],
        "a",
        None,
        [[1]],
        True,
    ):
        with pytest.raises(RowIndexError):
            reader[key]
        with pytest.raises(RowIndexError):
            reader.select(key)
    assert numbers(reader.select(range(9, -3, -4))[:]) == [9, 5, 1]


def test_columns_and_the_form_of_a_row(folder_location, index):
    config = save_numbered(folder_location, 4, 3)
    assert list(Reader(config, index=index, columns=["payload", "number"])[0]) == ["payload", "number"]
    assert Reader(config, index=index, columns=["number"], as_dict=False)[2] == [2]
    assert Reader(config, index=index, transform=lambda row: int(row["number"]) * 2)[1:3] == [2, 4]
    with pytest.raises(
        UnknownNameError, match=r"names 'label', and the dataset has only \['number', 'payload'\]"
    ):
        Reader(config, columns=["label"])
    for options in ({"columns": {"number", "payload"}}, {"columns": 5}, {"cache_folder_path": 5}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            Reader(config, **options)


def test_rows_are_the_callers_own(location, index):
    reader = Reader(save_numbered(location, 4, 4), index=index)
    reader[1]["payload"][:] = 0
    reader[:]["number"][:] = 0
    kept = reader[:]
    reader.close()
    assert numbers(kept) == [0, 1, 2, 3]
    with pytest.raises(ClosedError):
        reader[0]


def test_a_reader_and_its_pickle_stay_on_their_version(location, index):
    reader = Reader(save_numbered(location, 4, 3), index=index)
    save_numbered(location, 4, 3, first=4)
    assert numbers(pickle.loads(pickle.dumps(reader))[:]) == numbers(reader[:]) == [0, 1, 2, 3]


def test_threads_share_a_reader(s3_location, index):
    reader = Reader(save_numbered(s3_location, 600, 20), index=index)
    wanted = np.random.default_rng(0).integers(0, 600, (64, 9))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda rows: numbers(reader[rows]), wanted)) == wanted.tolist()


@pytest.mark.parametrize("complevel", [0, 1])
def test_index_mode_fetches_only_the_blocks_needed_and_writes_nothing(
    proxy, s3_location, complevel, tmp_path
):
    config = save_numbered(s3_location, 4000, 4000, width=1000, compressor={"complevel": complevel})
    reader = Reader(config.replace(endpoint=proxy.endpoint), index=True, cache_folder_path=tmp_path / "cache")
    assert numbers(reader[[2500]]) == [2500]
    assert proxy.received("GET", "/shards/") < proxy.requests("GET", "/shards/")[0].received + 40_000
    assert all("range" in request.headers for request in proxy.requests("GET", "/shards/"))
    requests = len(proxy.log)
    assert numbers(reader[[2501]]) == [2501]
    assert len(proxy.log) == requests
    assert not (tmp_path / "cache").exists()
    with pytest.raises(ConfigError, match="index=True"):
        reader.prefetch()


def test_an_index_mode_scan_reads_ahead_and_fetches_little_twice(proxy, s3_location):
    config = save_numbered(s3_location, 8000, 2000, width=1000)
    reader = Reader(config.replace(endpoint=proxy.endpoint), index=True)
    assert [n for start in range(0, 8000, 50) for n in numbers(reader[start : start + 50])] == list(
        range(8000)
    )
    assert len(proxy.requests("GET", "/shards/")) < 60
    assert proxy.received("GET", "/shards/") < 1.1 * 8000 * 1008


def test_a_scan_of_whole_shards_keeps_its_batches_and_stops_at_a_damaged_row(location, monkeypatch):
    monkeypatch.setattr(scans, "_MOST_AHEAD_BYTES", 3 * 2**20)
    monkeypatch.setattr(in_memory, "_USUAL_BYTES", 4 * 2**20)  # So that memory is given back.
    config = save_numbered(location, 12_000, 1100, width=1000)
    key = shards_of(config)[-2].key
    flip(config, key, contents(config, key).index(np.int64(10_500).tobytes()))
    reader, kept = Reader(config, index=True), []
    with pytest.raises(IntegrityError, match=key):
        for start in range(0, 12_000, 90):
            kept.append(reader[start : start + 90])
    assert [number for batch in kept for number in numbers(batch)] == list(range(9900))


def test_a_scan_in_uneven_steps_is_right_up_to_a_damaged_row(folder_location):
    config = DataConfig(
        **folder_location, dataset_name="d", attributes=("x", "int64", (None,)), max_object_size=2**21
    )
    rows = [np.full(number % 700, number) for number in range(4000)]
    with DataSaver(config) as saver:
        saver({"x": rows})
    key = shards_of(config)[-1].key
    flip(config, key, contents(config, key).index(rows[3990].tobytes()))
    reader, start = Reader(config, index=True), 0
    with pytest.raises(IntegrityError, match=key):
        for step in itertools.cycle([1, 37, 5, 300, 2]):
            step = step if start < 3600 else 1
            for found, saved in zip(
                reader[start : start + step]["x"], rows[start : start + step], strict=True
            ):
                assert np.array_equal(found, saved)
            start += step
            assert start <= 3990
    assert start > 3980


def test_processes_that_share_a_cache_download_each_shard_once(proxy, s3_location):
    config = save_numbered(s3_location, 120, 10).replace(endpoint=proxy.endpoint)

    def read():
        reader = Reader(config)
        reader.prefetch()
        return numbers(reader[:])

    with Reader(config):
        assert results([Child(read) for _ in range(3)]) == [list(range(120))] * 3
    assert len(proxy.requests("GET", "/shards/")) == 12


def test_clear_follows_the_job_and_spares_what_was_kept(s3_location, tmp_path):
    config, cache = save_numbered(s3_location, 30, 10), tmp_path / "cache"
    with Reader(config, clear=False, cache_folder_path=cache) as keeper:
        keeper.select([0]).prefetch()
    kept = shards_in(cache)
    with Reader(config, cache_folder_path=cache):
        Child(lambda: Reader(config, cache_folder_path=cache).prefetch()).result()
        assert (len(kept), len(shards_in(cache))) == (1, 3)
    assert shards_in(cache) == kept


def test_the_end_of_the_process_or_dropping_the_reader_clears(s3_location, tmp_path, monkeypatch):
    config = save_numbered(s3_location, 30, 10)
    monkeypatch.setenv("OBJDS_CACHE", str(tmp_path))
    held = []

    def hold():
        held.append(Reader(config))
        held[0].prefetch()
        return len(shards_in(tmp_path))

    assert (Child(hold).result(), shards_in(tmp_path)) == (3, [])
    assert hold() == 3
    held.clear()
    assert shards_in(tmp_path) == []


def test_a_folder_store_is_read_in_place_and_never_cleared(folder_location, tmp_path):
    config = save_numbered(folder_location, 30, 10)
    with Reader(config, cache_folder_path=tmp_path / "cache") as reader:
        reader.prefetch()
        assert numbers(reader[:]) == list(range(30))
        assert shards_in(tmp_path / "cache") == []
    assert len(list(Path(config.url).glob("shards/*"))) == 3


@pytest.mark.slow
def test_two_thousand_shards_under_a_low_limit_of_open_files(s3_location):
    def read():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        config = save_numbered(s3_location, 4000, 2)
        order = np.random.default_rng(0).permutation(4000)
        reader = Reader(config)
        reader.prefetch()
        assert numbers(reader[order]) == order.tolist()
        return numbers(Reader(config, index=True)[order[:400]]) == order[:400].tolist()

    assert Child(read).result()


def test_more_shards_than_may_be_mapped(folder_location, monkeypatch):
    for module in (cached, mapped):
        monkeypatch.setattr(module, "MAX_MAPS", 4)
    reader = Reader(save_numbered(folder_location, 60, 3))
    order = np.random.default_rng(0).permutation(60)
    assert numbers(reader[order]) == order.tolist()
    assert Path("/proc/self/maps").read_text().count(folder_location["endpoint"]) <= 4
