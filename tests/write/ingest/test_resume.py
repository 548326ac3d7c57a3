"""Jobs that are killed, interrupted or fail, and what their `write_id` then keeps."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import objds
from objds.errors import ConfigError, ConflictError, IngestError
from objds.format import keys
from objds.maintain.gc import collect_garbage
from objds.write.ingest.records import fingerprint_of
from tests.support.children import Child, results
from tests.support.ingestion import assert_holds, config_for, rows_of, shards_of, stored_keys, wait_until

INPUTS = range(20)


class Logged:
    """Notes each input that it is called with."""

    def __init__(self, folder):
        self._path = folder / "calls"
        self._path.write_text("")

    def __call__(self, number):
        with open(self._path, "a") as file:
            file.write(f"{number}\n")
        return rows_of(number)

    @property
    def calls(self):
        return sorted(map(int, self._path.read_text().split()))


def fail_at_12(config):
    def convert(number):
        yield from rows_of(number)
        assert number != 12

    with pytest.raises(IngestError, match="Input 12"):
        objds.ingest(convert, INPUTS, config, workers=1, write_id="job", retries=0)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def records_of(config):
    return sorted(key for key in stored_keys(config) if keys.FILE_KEY.fullmatch(key))


@pytest.mark.filterwarnings("ignore:write_id .* is already published")
def test_a_failed_job_resumes_at_the_input_that_failed(location, tmp_path):
    config, convert = config_for(location), Logged(tmp_path)
    fail_at_12(config)
    assert all(keys.SHARD_KEY.fullmatch(key) or keys.FILE_KEY.fullmatch(key) for key in stored_keys(config))

    for _ in range(2):  # The second run finds it published.
        objds.ingest(convert, list(INPUTS), config, workers=2, write_id="job")
        assert convert.calls == list(range(12, 20))
        assert_holds(config, INPUTS)
        assert stored_keys(config) == {shard.key for shard in shards_of(config)}


@pytest.mark.parametrize("stop", ["kill", "ctrl-c"])
def test_a_stopped_job_leaves_no_worker_and_resumes(location, tmp_path, stop):
    config = config_for(location)

    def convert(number):
        if number >= 2:  # A job's first tasks have one input each.
            (tmp_path / f"pid-{os.getpid()}").touch()
            time.sleep(200)
        return rows_of(number)

    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            objds.ingest(convert, INPUTS, config, workers=2, write_id="job")

    with Child(job) as child:
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
        workers = [int(path.name[4:]) for path in tmp_path.glob("pid-*")]
        if stop == "kill":
            os.kill(child.pid, signal.SIGKILL)
        else:
            os.killpg(child.pid, signal.SIGINT)
        wait_until(lambda: all(map(is_gone, workers)))
        if stop == "ctrl-c":
            child.result()

    assert not any(config.store(10).objects("commits"))
    resumed = Logged(tmp_path)
    objds.ingest(resumed, INPUTS, config, workers=3, write_id="job")
    assert resumed.calls == list(range(2, 20))
    assert_holds(config, INPUTS)


def test_a_slow_stretch_is_recorded_before_its_task_ends(folder_location, tmp_path):
    """Quick inputs make tasks long; one slow input must not put all that follows at risk."""
    config, logged = config_for(folder_location), Logged(tmp_path)

    def convert(number):
        time.sleep(1.5 * (number == 2))
        return os._exit(1) if number == 3 else logged(number)

    with pytest.raises(IngestError, match="Input 3"):
        objds.ingest(convert, INPUTS, config, workers=1, write_id="job", retries=0)
    objds.ingest(logged, INPUTS, config, write_id="job")
    assert logged.calls == list(INPUTS)


@pytest.mark.parametrize(
    "other", [{"inputs": range(21)}, {"inputs": INPUTS[::-1]}, {"inputs": range(5)}, {"cast": "unsafe"}]
)
def test_another_job_under_the_same_write_id_is_refused(folder_location, other):
    config = config_for(folder_location)
    fail_at_12(config)
    before = stored_keys(config)
    with pytest.raises(ConfigError, match=r"'job'.* had other inputs"):
        objds.ingest(**{"fn": rows_of, "inputs": INPUTS, "config": config, "write_id": "job", **other})
    assert stored_keys(config) == before


def test_what_gc_retired_is_done_again(location, tmp_path):
    config, convert = config_for(location), Logged(tmp_path)
    fail_at_12(config)
    store = config.store(10)
    kept = {key: store.get(key, 2**20) for key in stored_keys(config)}
    collect_garbage(store, min_age=0)
    assert not stored_keys(config)
    for key, data in kept.items():  # As if gc had committed, and had yet to delete.
        store.put(key, [data])

    fail_at_12(config)
    assert len({keys.attempt_of(key) for key in stored_keys(config)}) == 2
    objds.ingest(convert, INPUTS, config, write_id="job")
    collect_garbage(store, min_age=0)

    assert convert.calls == list(range(12, 20))
    assert_holds(config, INPUTS)


def test_gc_during_a_job_stops_it_from_publishing(folder_location):
    config = config_for(folder_location)

    def convert(number):
        if number == 1:
            collect_garbage(config.store(10), min_age=0)
        return rows_of(number, 40)

    with pytest.raises((ConflictError, objds.errors.IntegrityError)):
        objds.ingest(convert, range(2), config, workers=1, write_id="job")
    objds.ingest(rows_of, range(2), config, write_id="job")
    assert_holds(config, range(2))


@pytest.mark.parametrize("harm", ["changed record", "lost shards", "record twice"])
def test_records_are_checked_before_they_are_believed(folder_location, tmp_path, harm):
    config, convert = config_for(folder_location), Logged(tmp_path)
    fail_at_12(config)
    store = config.store(10)
    for key in records_of(config):
        raw = store.get(key, 2**20)
        if harm == "changed record":
            store.put(key, [raw.replace(b'"stop": ', b'"stop": 1')])
        elif harm == "record twice":
            store.put(keys.file_key(keys.attempt_of(key), keys.random_number()), [raw])
    if harm == "lost shards":
        store.delete([key for key in stored_keys(config) if keys.SHARD_KEY.fullmatch(key)])

    objds.ingest(convert, INPUTS, config, write_id="job")

    assert convert.calls == list(range(12 if harm == "record twice" else 0, 20))
    assert_holds(config, INPUTS)


def test_two_runs_of_one_job_publish_it_once(location):
    config = config_for(location)
    config.store(10).prepare()
    results(
        [Child(lambda: objds.ingest(rows_of, INPUTS, config, workers=2, write_id="job")) for _ in range(2)]
    )
    assert_holds(config, INPUTS)
    assert config.history(10).version == 1


def test_equal_inputs_are_recognised_in_another_process():
    inputs = "[{'a', 'b', 'c', 'd'}, Path('x'), {'k': (1, 2.5, None)}, np.arange(3)]"
    script = (
        "import numpy as np; from pathlib import Path; from objds.write.ingest.records import fingerprint_of;"
        f"print(fingerprint_of({inputs}))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert printed.strip() == fingerprint_of(eval(inputs, {"np": np, "Path": Path}))


def test_fingerprints_go_by_value():
    import torch

    word = "word"
    assert fingerprint_of([word, word]) == fingerprint_of([word, "".join(["wo", "rd"])])
    assert fingerprint_of([torch.arange(3)]) == fingerprint_of([torch.arange(4)[:3]])
    assert fingerprint_of([torch.arange(3)]) != fingerprint_of([torch.arange(1, 4)])
    assert fingerprint_of([np.zeros(5000)]) != fingerprint_of([np.eye(1, 5000, 2500)[0]])
