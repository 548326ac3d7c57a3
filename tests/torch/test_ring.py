"""The shared memory that batches leave workers in."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from objds.torch import DataLoader, Dataset
from objds.torch.workers import ring
from objds.torch.workers.ring import MAX_SLOTS
from tests.support.numbered import joined, numbers_in, save_numbered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ROWS = 4 * (MAX_SLOTS + 8)


@pytest.fixture
def config(folder_location):
    return save_numbered(folder_location, ROWS, 40, width=2**15)


def shared(pid="self"):
    """The files of torch's shared memory that a process has mapped."""
    return {
        line.split()[5]
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
        if "/torch_" in line and "/dev/shm" in line
    }


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
def test_a_few_slots_serve_ten_epochs_and_end_with_the_workers(config, kind):
    before, used = shared(), set()
    loader = kind(Dataset(config), 4, True, num_workers=2, persistent_workers=True)
    for _ in range(10):
        assert sorted(joined(numbers_in(loader))) == list(range(ROWS))
        used |= shared() - before
    assert 2 <= len(used) <= 12
    del loader
    wait_until(lambda: not shared() - before)


def test_kept_batches_and_views_of_them_stay_the_callers_own(config):
    loader = DataLoader(Dataset(config), 4, True, num_workers=1, persistent_workers=True)
    views = [
        (numbers[1:], values[1:].numpy()) for step, (numbers, values) in enumerate(loader) if step % 3 == 0
    ]
    kept = list(loader)  # More than the ring holds.
    list(loader)
    del loader
    assert sorted(joined(numbers_in(kept))) == list(range(ROWS))
    assert len(numbers_in((numbers, torch.from_numpy(values)) for numbers, values in views)) == 14


class Remembering:
    """A collate_fn that keeps each batch for three steps, and says whether it was built in shared memory."""

    def __init__(self):
        self.kept = []

    def __call__(self, rows):
        numbers, values = batch = torch.utils.data.default_collate(rows)
        self.kept = [*self.kept[-3:], (numbers, values)]
        numbers_in(self.kept)
        slots = ring._lender.get(ring._Lender)._slots
        batch.append(any(0 <= values.data_ptr() - slot.ctypes.data < len(slot) for slot in slots))
        return batch


def test_wide_rows_are_gathered_in_their_slot_which_is_safe_while_the_worker_keeps_them(config):
    loader = DataLoader(Dataset(config), 4, True, num_workers=1, collate_fn=Remembering())
    seen, in_place = [], 0
    for numbers, values, inside in loader:
        seen += numbers_in([(numbers, values)])
        in_place += inside
    assert sorted(joined(seen)) == list(range(ROWS)) and in_place > len(loader) // 3


def test_a_forked_child_keeps_the_batch_that_its_parent_drops(config):
    batches = iter(DataLoader(Dataset(config), 4, num_workers=1))
    values, (wait, go) = next(batches)[1].numpy(), os.pipe()
    expected = values.copy()
    if (pid := os.fork()) == 0:
        os.close(go)
        os.read(wait, 1)
        os._exit(int((values != expected).any()))
    del values
    try:
        assert len(numbers_in(batches)) == ROWS // 4 - 1
    finally:
        os.write(go, b"!"), os.close(go), os.close(wait)
    assert os.waitpid(pid, 0)[1] == 0


def test_batches_that_grow_get_larger_slots(config):
    sizes = [list(range(count)) for count in (3, 4, 3, 9, 20, 3, 50, 9, 160, 4)]
    assert (
        numbers_in(torch.utils.data.DataLoader(Dataset(config), batch_sampler=sizes, num_workers=1)) == sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize(("start", "helpers"), [("fork", 0), ("forkserver", 2)])
def test_a_kill_leaves_no_shared_memory(config, folder_location, start, helpers):
    program = f"""
import sys, objds, objds.torch
dataset = objds.torch.Dataset(objds.DataConfig(endpoint={folder_location["endpoint"]!r}, dataset_name="numbered"))
for step, _ in enumerate(objds.torch.DataLoader(dataset, 4, num_workers=2, multiprocessing_context={start!r})):
    if step == 20:
        print(flush=True)
        sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        slots, workers = shared(job.pid), psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGKILL)
    assert len(workers) == 2 + helpers and len(slots) >= 2 and not any(map(os.path.exists, slots))
    # Without a name, the memory ends with the workers, which notice that they are orphans.
    wait_until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in workers))
