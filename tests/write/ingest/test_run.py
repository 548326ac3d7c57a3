"""What a job publishes: every row once, in input order, in shards of a proper size."""

import os
import subprocess
import sys
import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest

import objds
from objds.errors import ConfigError, DataError, IngestError, ObjdsWarning, SchemaError
from tests.support.ingestion import assert_holds, config_for, first_time, rows_of, shards_of, stored_keys


@pytest.mark.parametrize("compressor", [None, {"complib": "zlib", "complevel": 1}])
def test_rows_come_in_input_order_in_shards_that_are_neither_tiny_nor_too_large(location, compressor):
    config = config_for(location, compressor=compressor)
    counts = np.random.default_rng(0).choice([0, 1, 2, 3, 150], 60, p=[0.2, 0.3, 0.2, 0.2, 0.1]).tolist()

    def convert(number):
        time.sleep(0.1 * (number == 0))  # The first input ends after later ones.
        return rows_of(number, counts[number])

    objds.ingest(convert, range(60), config, workers=3)

    assert_holds(config, range(60), counts.__getitem__)
    sizes = [shard.values_size for shard in shards_of(config)]
    assert len(sizes) > 5
    assert max(sizes) <= config.max_object_size + 16  # Each list of offsets starts with a zero.
    assert min(sizes[:-1]) >= config.max_object_size / 4
    assert config.history(10).version == 1
    assert stored_keys(config) == {shard.key for shard in shards_of(config)}


def test_thousands_of_tiny_inputs_make_one_shard(folder_location):
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("n", "int64", ())])
    objds.ingest(lambda n: {"n": n}, (n for n in range(3000)), config, workers=2)
    assert objds.Reader(config)[:]["n"].tolist() == list(range(3000))
    assert len(shards_of(config)) == 1


def test_workers_run_side_by_side_and_upload_for_themselves(folder_location, tmp_path):
    config = config_for(folder_location)

    def convert(number):
        (tmp_path / f"pid-{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.glob("pid-*"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return rows_of(number)

    objds.ingest(convert, range(4), config, workers=2, retries=0)
    assert not (tmp_path / f"pid-{os.getpid()}").exists()
    assert_holds(config, range(4))


def test_appending_refreshing_and_no_inputs(folder_location):
    config = config_for(folder_location)
    objds.ingest(rows_of, [], config)
    assert len(objds.Reader(config)) == 0
    objds.ingest(rows_of, [1, 2], config, workers=1)
    objds.ingest(rows_of, np.array([3]), objds.DataConfig(**folder_location, dataset_name="d"))
    assert_holds(config, [1, 2, 3])
    objds.ingest(rows_of, [9], config, refresh=True)
    assert_holds(config, [9])


def test_a_generator_may_reuse_its_buffer(folder_location):
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("x", "int16", (2,))])

    def convert(number):
        buffer = np.zeros((3, 2), "int16")
        for step in range(2):
            buffer[:] = 2 * number + step
            yield {"x": buffer}

    objds.ingest(convert, range(3), config, workers=1)
    assert objds.Reader(config)[:]["x"][:, 0].tolist() == np.arange(6).repeat(3).tolist()


@pytest.mark.parametrize("fault", ["raises", "dies"])
def test_a_retried_input_adds_no_duplicates(location, tmp_path, fault):
    config = config_for(location)

    def convert(number):
        for place, row in enumerate(rows_of(number, 200 if number == 17 else 3)):
            if place == 150 and first_time(tmp_path):  # By now, some of its rows are uploaded.
                raise OSError("flaky disk") if fault == "raises" else os._exit(3)
            yield row

    with pytest.warns(ObjdsWarning, match="Input 17.*flaky disk") if fault == "raises" else nullcontext():
        objds.ingest(convert, range(30), config, workers=2)
    assert not first_time(tmp_path)
    assert_holds(config, range(30), lambda number: 200 if number == 17 else 3)
    assert stored_keys(config) == {shard.key for shard in shards_of(config)}


class Awkward(Exception):
    """Pickles, and fails to unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "message", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero", ZeroDivisionError),
        (lambda: _raise(Awkward(1, 2)), "Awkward: 1 and 2", RuntimeError),
        (lambda: _raise(ValueError(threading.Lock())), "ValueError: <unlocked", RuntimeError),
        (lambda: sys.exit(4), "SystemExit: 4", SystemExit),
        (lambda: os._exit(3), "its worker exited with code 3", type(None)),
        (lambda: os.kill(os.getpid(), 9), "its worker was ended by signal 9.*memory", type(None)),
    ],
)
def test_a_failing_input_is_named_and_nothing_is_published(folder_location, fault, message, cause):
    config = config_for(folder_location)
    names = [f"file-{number}" for number in range(40)]

    with pytest.raises(IngestError, match=rf"Input 29 \('file-29'\) failed: {message}") as raised:
        objds.ingest(lambda name: fault() if name == "file-29" else rows_of(0), names, config, retries=0)

    assert type(raised.value.__cause__) is cause
    if raised.value.__cause__ is not None:
        assert "test_run.py" in raised.value.__cause__.__notes__[0]
    assert not any(config.store(10).objects("commits"))


def test_retries_are_counted(folder_location, tmp_path):
    def convert(_):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        raise KeyError("gone")

    with pytest.warns(ObjdsWarning), pytest.raises(IngestError, match="failed 3 times: KeyError"):
        objds.ingest(convert, [0], config_for(folder_location))
    assert (tmp_path / "calls").read_text() == "xxx"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "not None"),
        ([(1, 2)], "Expected a dict"),
        ({"number": 1}, "missing"),
        ({"number": 0.5, "tokens": [1], "text": ""}, "Attribute 'number'"),
    ],
)
def test_rows_that_do_not_fit_name_their_input(folder_location, result, message):
    with pytest.raises(DataError, match=rf"Input 1 \('b'\).*{message}"):
        objds.ingest(lambda name: result if name == "b" else [], ["a", "b", "c"], config_for(folder_location))


def test_unsafe_casts_are_the_users_choice(folder_location):
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("n", "int8", ())])
    objds.ingest(lambda n: {"n": n}, [1.5], config, cast="unsafe")
    assert objds.Reader(config)[0]["n"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": "name"}, "takes a function"),
        ({"inputs": "data.txt"}, "not one str"),
        ({"inputs": 5}, "not one int"),
        ({"inputs": {1, 2}}, "a set has none"),
        ({"inputs": [threading.Lock()]}, "can't be sent"),
        ({"inputs": [threading.Lock()], "write_id": "w"}, "plain values"),
        ({"workers": 0}, "workers is a whole number"),
        ({"retries": -1}, "retries is a whole number"),
        ({"engine": "dask"}, "engine is one of"),
        ({"batched": "yes"}, "batched is one of"),
        ({"ray_options": {}}, "needs engine='ray'"),
        ({"config": "s3://a/b"}, "Expected a DataConfig"),
    ],
)
def test_bad_arguments_are_refused(folder_location, arguments, message):
    with pytest.raises(ConfigError, match=message):
        objds.ingest(**{"fn": rows_of, "inputs": [1], "config": config_for(folder_location), **arguments})


def test_other_attributes_are_refused_before_any_work(folder_location):
    objds.ingest(rows_of, [1], config_for(folder_location))
    other = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("n", "int8", ())])
    with pytest.raises(SchemaError):
        objds.ingest(lambda _: 1 / 0, [1], other)


def test_forked_workers_draw_their_own_random_numbers_and_can_use_torch(folder_location):
    import torch

    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("x", "float64", (3,))])
    np.random.seed(0)
    torch.ones(2**20).exp()  # Starts the parent's threads.

    def convert(_):
        return {"x": [np.random.rand(), torch.rand(()).item(), torch.ones(2**20).exp()[0].item()]}

    objds.ingest(convert, range(2), config, workers=2)
    first, second = objds.Reader(config)[:]["x"]
    assert (first[:2] != second[:2]).all()


@pytest.mark.slow
def test_spawned_workers_take_a_notebooks_lambda_and_need_no_torch(s3_location):
    config = objds.DataConfig(**s3_location, dataset_name="d", attributes=[("n", "int64", (2,))])
    cell = f"""
import sys, objds
config = objds.DataConfig(**{s3_location!r}, dataset_name="d", attributes=[("n", "int64", (2,))])
factor = 3
objds.ingest(lambda n: dict(n=[factor * n, "torch" in sys.modules]), range(5), config, workers=2, engine="spawn")
"""
    subprocess.run([sys.executable, "-c", cell], check=True, timeout=120)
    assert objds.Reader(config)[:]["n"].tolist() == [[3 * n, 0] for n in range(5)]
