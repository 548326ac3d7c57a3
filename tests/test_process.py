"""A fork never cuts through an import on one of our threads."""

import importlib
import os
import sys
import threading
import time
from contextlib import suppress

import pytest

from objds import process
from objds.threads import DaemonPool
from tests.support.children import Child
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
    if not (pid := os.fork()):
        with suppress(BaseException):
            function()
            os._exit(0)
        os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def test_a_fork_waits_for_an_import_that_needs_the_locks_of_forks(modules):
    def run():
        probe = importlib.import_module("probe")
        DaemonPool(1, "test").submit(importlib.import_module, "slow")
        assert probe.began.wait(20)
        return fork_and(lambda: importlib.import_module("slow").done)

    assert in_child(run)


def test_threads_that_import_all_the_time_neither_starve_a_fork_nor_hang_its_child():
    def try_to_import():
        with suppress(ImportError):
            import not_installed_anywhere  # noqa: F401

    def forever():
        while True:
            try_to_import()

    def run():
        pool = DaemonPool(4, "test")
        for _ in range(4):
            pool.submit(forever)
        return all(fork_and(try_to_import) for _ in range(10))

    assert in_child(run)


def test_a_users_thread_is_not_waited_for_and_ours_only_until_the_deadline(modules):
    def run():
        probe = importlib.import_module("probe")
        thread = threading.Thread(target=importlib.import_module, args=["endless"], daemon=True)
        thread.start()
        assert probe.began.wait(20) and fork_and(time.time)
        thread.name, process._FORK_SECONDS = "objds-test", 0.2
        with pytest.warns(RuntimeWarning, match="importing a module.*may hang"):
            return fork_and(time.time)

    assert in_child(run)


@pytest.mark.slow
def test_a_loader_forks_its_worker_while_another_starts_in_a_fresh_process(folder_location):
    save_numbered(folder_location, 64, 16)
    assert run_python("-c", TWO_LOADERS, folder_location["endpoint"]).split() == ["8"]


def test_looking_for_imports_survives_finalizers_that_let_other_threads_run():
    program = """
import faulthandler, gc, threading, time
from objds.process import _any_of_ours_imports

class Cyclic:
    def __init__(self):
        self.me = self
    def __del__(self):
        time.sleep(0.0002)  # as closing a socket does

def come_and_go():
    while True:
        thread = threading.Thread(target=time.sleep, args=[0.0001], name="objds-test", daemon=True)
        thread.start()
        thread.join()

faulthandler.dump_traceback_later(30, exit=True)
for _ in range(3):
    threading.Thread(target=come_and_go, daemon=True).start()
gc.set_threshold(7)
for _ in range(2000):
    Cyclic()
    _any_of_ours_imports()
print(gc.isenabled())
"""
    assert run_python("-c", program).strip() == "True"
