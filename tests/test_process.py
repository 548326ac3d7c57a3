"""objds is a guest in its process, and forks no worker in the middle of an import on one of its threads."""

import importlib
import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import objds
from objds import process
from objds.threads import DaemonPool
from objds.torch import DataLoader, Dataset
from tests.support.children import Child
from tests.support.ingestion import config_for, rows_of
from tests.support.numbered import save_numbered
from tests.support.programs import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

# Like h5py and logging, it holds a lock of its own across a fork, and its import needs that lock.
SLOW = """
import os, threading, time
from objds.process import no_fork
import probe

lock = threading.Lock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
probe.began.set()
time.sleep(0.3)
with lock, no_fork:
    import nested
done = True
"""

TWO_LOADERS = """
import sys
from objds import DataConfig
from objds.torch import DataLoader, Dataset

dataset = Dataset(DataConfig(endpoint=sys.argv[1], dataset_name="numbered"))
loaders = DataLoader(dataset, 8, device="cpu"), DataLoader(dataset, 8, num_workers=1, timeout=30)
print(sum(first[0].equal(second[0]) for first, second in zip(*loaders)))
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text("import threading\nbegan, end = threading.Event(), threading.Event()")
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "nested.py").write_text("")
    (tmp_path / "endless.py").write_text("import probe\nprobe.began.set()\nprobe.end.wait(60)")
    monkeypatch.syspath_prepend(tmp_path)


def in_child(function):
    """In a process of its own, which what it imports and registers dies with."""
    with Child(function) as child:
        assert child.done(30), "it hangs"
        return child.result()


def fork_and(function):
    with process.starting_workers():
        if not (pid := os.fork()):
            with suppress(BaseException):
                function()
                os._exit(0)
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def read_on_a_worker(dataset, location):
    loader = DataLoader(dataset, 8, num_workers=1, timeout=20, collate_fn=lambda _: import_slow())
    return all(loader)


def ingest_on_a_worker(dataset, location):
    objds.ingest(lambda one: import_slow() and rows_of(one), [1], config_for(location), workers=1)
    return True


def import_slow():
    return importlib.import_module("slow").done


@pytest.mark.parametrize("fork", [read_on_a_worker, ingest_on_a_worker])
def test_workers_wait_for_a_transform_whose_import_needs_the_locks_of_forks(modules, folder_location, fork):
    dataset = Dataset(save_numbered(folder_location, 16, 8))

    def run():
        probe = importlib.import_module("probe")
        running = iter(DataLoader(dataset, 8, batch_transform=lambda _: import_slow()))
        assert probe.began.wait(20)
        return fork(dataset, folder_location) and all(running)

    assert in_child(run)


def test_threads_that_import_all_the_time_neither_starve_a_fork_nor_hang_its_child():
    def try_to_import():
        with suppress(ImportError):
            import not_installed_anywhere  # noqa: F401

    def forever():
        while True:
            process.run_between_forks(try_to_import)

    def run():
        pool = DaemonPool(4, "test")
        for _ in range(4):
            pool.submit(forever)
        return all(fork_and(try_to_import) for _ in range(10))

    assert in_child(run)


def test_a_users_thread_is_not_waited_for_and_ours_only_until_the_deadline(modules):
    def run():
        probe = importlib.import_module("probe")
        threading.Thread(target=importlib.import_module, args=["endless"], daemon=True).start()
        assert probe.began.wait(20) and fork_and(time.time)
        process._FORK_SECONDS, began = 0.2, threading.Event()
        DaemonPool(1, "test").submit(process.run_between_forks, lambda: began.set() or probe.end.wait(60))
        assert began.wait(20)
        with pytest.warns(RuntimeWarning, match="importing a module.*may hang"):
            return fork_and(time.time)

    assert in_child(run)


def test_a_users_fork_waits_for_a_thread_of_ours_that_needs_h5pys_lock():
    program = """
import faulthandler, os, threading, time
from objds.process import no_fork, preload

faulthandler.dump_traceback_later(30, exit=True)
h5py, began = preload("h5py"), threading.Event()

def check_a_shard():
    with no_fork:
        began.set()
        time.sleep(0.2)
        h5py.is_hdf5("absent"), h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        print("checked", flush=True)

threading.Thread(target=check_a_shard).start()
began.wait()
if not os.fork():
    os._exit(0)
print("forked")
"""
    assert run_python("-c", program).split() == ["checked", "forked"]


@pytest.mark.slow
def test_a_loader_forks_its_worker_while_another_starts_in_a_fresh_process(folder_location):
    save_numbered(folder_location, 64, 16)
    assert run_python("-c", TWO_LOADERS, folder_location["endpoint"]).split() == ["8"]


@pytest.mark.slow
def test_using_objds_changes_nothing_in_the_process_and_our_threads_import_nothing(s3_location):
    report = run_python(Path(__file__).with_name("guest.py"), json.dumps(s3_location))
    assert json.loads(report) == {"changed": [], "imported": []}


def test_more_datasets_than_the_open_file_limit_allows_are_refused_with_advice(folder_location):
    config = save_numbered(folder_location, 10, 5)

    def run():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with pytest.raises(objds.ObjdsError, match="ulimit -n"):
            [objds.Reader(config) for _ in range(200)]
        return True

    assert in_child(run)
