import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from objds import DataConfig, SampleLog
from objds.errors import AccessError
from objds.maintain.gc import collect_garbage
from objds.samplelog.outbox import import_hdf5
from tests.samplelog.helpers import INDEX, evaluated, loader, rows, trained
from tests.support.children import FORK, PATIENCE, Child, results


def elsewhere(config):
    """What another process reads."""
    return Child(lambda: trained(SampleLog(config))).result()


@pytest.fixture
def proxied(proxy):
    return DataConfig(**proxy.location, dataset_name="log")


@pytest.mark.slow
def test_16_processes_create_and_flush_one_log_together(config):
    import_hdf5()  # Once here, rather than in every child.
    together = FORK.Barrier(16)

    def work(rank):
        together.wait(PATIENCE)
        with SampleLog(config, loader(32, 16, rank, 16)) as log:
            for step in range(2):
                log.save_train_tensors(rows(16 * step + rank), step)
                log.save_eval_tensors(rows(16 * step + rank), 0)
                together.wait(PATIENCE)
                log.flush()

    results([Child(work, rank) for rank in range(16)])
    log = SampleLog(config)
    assert trained(log) == list(range(32))
    assert [index for index, _ in evaluated(log)] == [
        rank + 16 * step for rank in range(16) for step in range(2)
    ]


def test_threads_save_flush_and_read_at_once(folder):
    def work(first):
        for step in range(first, 200, 4):
            log.save_train_tensors(rows(step), step)
            log.save_eval_tensors(rows(step), 0)
            if step % 25 == 0:
                log.flush()
            assert trained(log, step_idx=step) == [step]

    with SampleLog(DataConfig.from_url(folder, max_object_size=4000), loader(200, 1)) as log:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert [index for index, _ in evaluated(log, sort_by=INDEX)] == list(range(200))
    assert elsewhere(folder) == list(range(200))


@pytest.mark.parametrize("path", ["/shards/", "/commits/"])
def test_a_kill_during_a_flush_leaves_it_whole_or_absent(proxy, proxied, path):
    def work():
        log = SampleLog(proxied)
        log.save_train_tensors(rows(0), 0)
        log.flush()
        log.save_train_tensors(rows(1), 1)
        log.save_train_tensors({INDEX: [2]}, 2)
        log.flush()

    SampleLog(proxied, loader())
    gate = proxy.block(forwarded=True, method="PUT", path=path, skip=1)
    with Child(work) as child:
        gate.wait()
        os.kill(child.pid, signal.SIGKILL)
    proxy.heal()
    with SampleLog(proxied) as log:
        assert trained(log) == ([0] if path == "/shards/" else [0, 1, 2])
        log.save_train_tensors(rows(9), 1)
    assert elsewhere(proxied)[:2] == [0, 9]


@pytest.mark.parametrize("forwarded", [False, True])
def test_saves_and_reads_go_on_during_an_upload(proxy, proxied, forwarded):
    log = SampleLog(proxied, loader(), flush_interval=0.01)
    gate = proxy.block(forwarded, method="PUT", path="/commits/")
    log.save_eval_tensors(rows(0), 0)
    gate.wait()
    log.save_eval_tensors(rows(2), 0)
    assert evaluated(log) == [(0, 0), (2, 1)]
    gate.release()
    log.close()
    assert evaluated(log) == [(0, 0), (2, 1)]


def test_a_full_buffer_leaves_without_a_flush(proxy, proxied):
    with SampleLog(proxied.replace(max_object_size=100), loader()) as log:
        gate = proxy.block(method="PUT", path="/shards/")
        log.save_train_tensors(rows(0, 1, 2, 3), 0)
        gate.wait(30)
        gate.release()


@pytest.mark.parametrize("path", ["/shards/", "/commits/"])
def test_a_failed_flush_keeps_its_saves_and_can_be_repeated(proxy, proxied, path):
    log = SampleLog(proxied, loader())
    log.save_eval_tensors(rows(0), 0)
    proxy.status(403, "AccessDenied", method="PUT", path=path, times=None)
    with pytest.raises(AccessError):
        log.close()
    assert evaluated(log) == [(0, 0)]
    proxy.heal()
    proxy.lose_reply(method="PUT", path="/commits/")
    log.close()
    assert Child(lambda: evaluated(SampleLog(proxied))).result() == [(0, 0)]


def test_a_failure_in_the_background_reaches_a_later_save(proxy, proxied):
    log = SampleLog(proxied, loader(), flush_interval=0.01)
    proxy.status(403, "AccessDenied", method="PUT", times=None)
    deadline = time.monotonic() + PATIENCE
    with pytest.raises(AccessError):
        while time.monotonic() < deadline:
            log.save_train_tensors(rows(0), 0)
            time.sleep(0.02)
    proxy.heal()
    log.close()
    assert elsewhere(proxied) == [0]


def test_a_block_that_raises_still_keeps_its_saves(folder):
    with pytest.raises(FloatingPointError), SampleLog(folder, loader()) as log:
        log.save_train_tensors(rows(3), 0)
        raise FloatingPointError
    assert elsewhere(folder) == [3]


def test_a_resume_wins_over_a_machine_whose_clock_was_ahead(folder):
    def ahead():
        tomorrow = time.time_ns() + 86_400 * 10**9
        time.time_ns = lambda: tomorrow
        with SampleLog(folder, loader()) as log:
            log.save_train_tensors(rows(1), 0)

    Child(ahead).result()
    with SampleLog(folder) as log:
        log.save_train_tensors(rows(2), 0)
    assert elsewhere(folder) == [2]


def test_copies_in_other_processes_send_only_their_own_saves(folder):
    with SampleLog(folder, loader()) as log:
        log.save_eval_tensors(rows(0), 0)
        pickled = pickle.dumps(log)
        # Neither child flushes: the end of its process does.
        Child(lambda: log.save_eval_tensors(rows(2), 0)).result()
        Child(lambda: pickle.loads(pickled).save_eval_tensors(rows(4), 0)).result()
    assert evaluated(log) == [(0, 0), (2, 1), (4, 2)]


def test_a_script_without_torch_saves_and_its_exit_flushes(folder):
    SampleLog(folder, loader())
    script = f"""
import sys, objds
objds.SampleLog(sys.argv[1]).save_train_tensors({{{INDEX!r}: [7]}}, 0)
assert objds.SampleLog(sys.argv[1]).read_train_tensors(step_idx=0, as_numpy=True)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script, folder], check=True, timeout=PATIENCE)
    assert trained(SampleLog(folder)) == [7]


def test_reading_a_step_fetches_little_and_writes_nothing(proxy, proxied):
    with SampleLog(proxied.replace(max_object_size="1MB"), loader(100_000, 500)) as log:
        for epoch in range(4):
            log.save_train_tensors(rows(*range(100_000)), epoch_idx=epoch)
        log.save_eval_tensors(rows(1, 0), 0)
    assert 4 < len(proxy.requests("PUT", "/shards/")) < 12, "800 saves share a few shards"
    stored = proxy.sent("PUT", "/shards/")
    proxy.log.clear()
    with SampleLog(proxied, loader(100_000, 500)) as log:
        assert trained(log, epoch_idx=2, batch_idx=10) == list(range(5000, 5500))
        assert len({request.path for request in proxy.requests("GET", "/shards/")}) == 1
        assert proxy.received() < stored / 50
        assert evaluated(log, sort_by=INDEX) == [(0, 0), (1, 0.5)]
    assert {request.method for request in proxy.log} <= {"GET", "HEAD"}


def test_saves_in_order_make_no_request(proxy, proxied):
    with SampleLog(proxied, loader(1000, 1)) as log:
        log.save_train_tensors(rows(0), 0)
        log.flush()
        proxy.log.clear()
        for step in range(1, 1000):
            log.save_train_tensors(rows(step), step)
            log.save_train_tensors({INDEX: [step], "energy": np.ones(1)}, step)
        assert not proxy.log


def test_saves_whose_shards_were_collected_are_uploaded_again(proxy, proxied):
    log = SampleLog(proxied, loader())
    log.save_train_tensors(rows(0), 0)
    log.flush()
    log.save_train_tensors(rows(1), 1)
    proxy.status(403, "AccessDenied", method="PUT", path="/commits/", times=None)
    with pytest.raises(AccessError):
        log.flush()
    proxy.heal()
    assert len(collect_garbage(proxied.store(), min_age=0, keep_versions=1).orphans) == 1
    log.close()
    assert elsewhere(proxied) == [0, 1]
