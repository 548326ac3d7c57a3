import gc
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from objds import DataConfig, DataSaver, ObjdsWarning, Reader
from objds.errors import AccessError, ClosedError, ConfigError, NotFoundError, UnknownNameError
from objds.format.snapshot import snapshot_of
from tests.support.children import Child, results
from tests.support.numbered import save_numbered


def config_of(location, shape=(), **options):
    return DataConfig(**location, dataset_name="d", attributes=("x", "int64", shape), **options)


def stored(config):
    return Reader(config, index=True)[:]["x"].tolist()


def shard_rows(config):
    return [shard.rows for shard in snapshot_of(config.history()).shards]


@pytest.mark.parametrize("inmemory", [False, True])
def test_shards_are_full_whatever_the_batch_sizes(location, inmemory):
    config = config_of(location, max_object_size=87)
    with DataSaver(config, inmemory=inmemory) as saver:
        for batch in np.split(np.arange(47), [1, 4, 4, 37, 40]):
            saver({"x": batch})
    assert shard_rows(config) == [10, 10, 10, 10, 7]
    assert stored(config) == list(range(47))


def test_a_larger_row_gets_a_shard_to_itself(folder_location):
    config = config_of(folder_location, (100,), max_object_size=64)
    with DataSaver(config) as saver:
        saver({"x": np.ones((3, 100), int)})
    assert shard_rows(config) == [1, 1, 1]


def test_the_callers_buffer_is_neither_kept_nor_changed(folder_location):
    config, buffer = config_of(folder_location, max_object_size=32), np.zeros(4, ">i8")
    with DataSaver(config) as saver:
        for value in range(1, 4):
            buffer[:] = value
            saver({"x": buffer})
            assert buffer.tolist() == [value] * 4
    assert stored(config) == [1] * 4 + [2] * 4 + [3] * 4


def test_memory_stays_near_workers_plus_two_shards(s3_location):
    shard = 2**21
    config, batch = config_of(s3_location, max_object_size=shard), np.arange(shard // 32)

    def peak():
        save_numbered(s3_location, 1, 1)  # Imports what a saver needs.
        tracemalloc.start()
        with DataSaver(config, num_worker_threads=2, inmemory=True) as saver:
            for _ in range(4 * 20):
                saver({"x": batch})
        return tracemalloc.get_traced_memory()[1]

    assert Child(peak).result() < 6 * shard
    assert len(shard_rows(config)) == 20


def test_nothing_shows_before_publishing_or_after_an_exception(location):
    config = config_of(location, max_object_size=16)
    with pytest.raises(KeyError), DataSaver(config) as saver:
        saver({"x": range(9)})
        assert config.get_length == 0
        raise KeyError
    with pytest.raises(ClosedError, match="nothing was published"):
        saver.disconnect()
    assert config.get_length == 0


def test_disconnect_publishes_once(folder_location):
    config = config_of(folder_location)
    with DataSaver(config) as saver:
        saver({"x": [1]})
        saver.disconnect()
        with pytest.raises(ClosedError, match="disconnect"):
            saver({"x": [2]})
    assert (stored(config), Reader(config).version) == ([1], 1)


def test_refresh_takes_only_a_bool(folder_location):
    with pytest.raises(ConfigError, match="True or False"):
        DataSaver(config_of(folder_location), refresh="false")


def test_a_dropped_saver_warns(folder_location):
    saver = DataSaver(config_of(folder_location))
    saver({"x": [1]})
    with pytest.warns(ObjdsWarning, match="published nothing"):
        del saver
        gc.collect()


def test_a_workers_error_reaches_the_caller(proxy):
    config = config_of(proxy.location, max_object_size=8)
    proxy.status(403, method="PUT", path=r"/shards/.*-1\.h5")
    with pytest.raises(AccessError, match=r"-1\.h5"), DataSaver(config) as saver:
        saver({"x": [1, 2, 3]})
    assert config.get_length == 0


def test_a_saver_that_fails_at_once_leaves_nothing_behind(proxy):
    config = config_of(proxy.location)
    proxy.delay(0.2, method="DELETE")
    with pytest.raises(KeyError), DataSaver(config):
        raise KeyError
    assert list(config.store().objects("files/")) == []


def test_savers_in_many_processes_all_survive_in_any_attribute_order(location):
    def save(number):
        attributes = [("x", "int64", ()), ("y", "int64", ())][:: 1 if number % 2 else -1]
        with DataSaver(DataConfig(**location, dataset_name="d", attributes=attributes)) as saver:
            saver({"x": [number], "y": [-number]})

    results([Child(save, number) for number in range(4)])
    rows = Reader(DataConfig(**location, dataset_name="d"))[:]
    assert sorted(rows["x"]) == [0, 1, 2, 3]
    assert (rows["x"] == -rows["y"]).all()


def test_threads_share_a_saver(folder_location):
    config = config_of(folder_location, max_object_size=400)
    with DataSaver(config) as saver:
        threads = [threading.Thread(target=saver, args=({"x": range(n, 400, 4)},)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(stored(config)) == list(range(400))


def test_refresh_replaces_rows_and_attributes_at_once(location):
    old = save_numbered(location, 5, 2, name="d")
    with DataSaver(config_of(location), refresh=True) as saver:
        saver({"x": [8, 9]})
        assert old.get_length == 5
    assert stored(config_of(location)) == [8, 9]
    assert len(Reader(old, version=1)) == 5


def test_multipart_upload_size(proxy):
    config = config_of(proxy.location)
    with DataSaver(config, multipart_upload_size=5 * 2**20) as saver:
        saver({"x": np.arange(800_000)})
    assert len(proxy.requests("PUT", "partNumber")) == 2
    assert (Reader(config)[:]["x"] == np.arange(800_000)).all()


@pytest.mark.parametrize("index", [False, True])
def test_whole_files(location, index, tmp_path):
    config, name = config_of(location), "../vocab é.txt"
    (tmp_path / "vocab").write_bytes(b"a\nb")
    (tmp_path / "empty").touch()
    with DataSaver(config) as saver:
        saver({name: tmp_path / "vocab", "empty": str(tmp_path / "empty")}, filetype=True)
        with pytest.raises(NotFoundError, match="nowhere"):
            saver({"other": tmp_path / "vocab", "bad": tmp_path / "nowhere"}, filetype=True)
    reader = Reader(config, index=index, cache_folder_path=tmp_path / "cache")
    assert (len(reader), reader.get_filetype_list) == (0, [name, "empty"])
    copy = Path(reader.get_filetype_from_key(name))
    assert (copy.read_bytes(), copy.suffix) == (b"a\nb", ".txt")
    assert copy.resolve().is_relative_to(tmp_path / "cache")
    assert Path(Reader(config).get_filetype_from_key("empty")).read_bytes() == b""
    with pytest.raises(UnknownNameError, match="no file 'vocab'"):
        reader.get_filetype_from_key("vocab")
