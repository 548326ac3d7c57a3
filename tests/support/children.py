"""Forked processes that hand back what a function returned, and a watch on the disk that they use."""

import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

PATIENCE = 120
FORK = multiprocessing.get_context("fork")


def forked(workers):
    """A loader's options for local functions and patches, which reach no worker under Python 3.14's default."""
    return {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}


class Child:
    """Runs `function(*arguments)` in a process group of its own, which is killed at the end of a `with`."""

    def __init__(self, function, *arguments):
        self._answer, sender = FORK.Pipe(duplex=False)
        self._process = FORK.Process(target=_run, args=(sender, function, arguments))
        self._process.start()
        sender.close()
        self.pid = self._process.pid
        os.setpgid(self.pid, self.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def done(self, wait=0):
        return self._answer.poll(wait)

    def result(self):
        with self:
            assert self.done(PATIENCE), "the child hangs"
            failure, value = self._answer.recv()
            assert failure is None, failure
            self._process.join(PATIENCE)
            return value

    def kill(self):
        if self._process.exitcode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.join(PATIENCE)


def _run(sender, function, arguments):
    if torch := sys.modules.get("torch"):  # OpenMP hangs in a child whose parent has used its threads.
        torch.set_num_threads(1)
    try:
        sender.send((None, function(*arguments)))
    except BaseException:
        sender.send((traceback.format_exc(), None))


def results(children):
    try:
        return [child.result() for child in children]
    finally:
        for child in children:
            child.kill()


def peak_disk_use(folder, children):
    """The most bytes seen in `folder` until the children end, with the deleted files that they still map."""
    peak, before = 0, {}
    while waiting := [child for child in children if not child.done()]:
        now = _files(folder) | _deleted_maps(folder, [child.pid for child in children])
        # A scan is not instant. What two in a row saw did exist at one time.
        peak = max(peak, sum(min(size, before.get(file, 0)) for file, size in now.items()))
        before = now
        waiting[0].done(0.05)  # Any sooner, and a proxy in this process would hardly get the GIL.
    return peak


def bytes_on_disk(name, status):
    """Partial copies are sparse, and a credit is empty."""
    return status.st_blocks * 512 if ".partial" in name or name.endswith(".credit") else status.st_size


def _files(folder):
    found = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(os.path.join(parent, name))
                found[status.st_ino, name.partition(".")[0]] = bytes_on_disk(name, status)
    return found


def _deleted_maps(folder, pids):
    found = {}
    for pid in pids:
        with suppress(OSError):
            for task in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    pids += (task / "children").read_text().split()
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if str(folder) in line and line.endswith("(deleted)"):
                    addresses, _, _, _, inode, path = line.split(maxsplit=5)
                    start, stop = (int(address, 16) for address in addresses.split("-"))
                    found[int(inode), Path(path).name.partition(" ")[0].partition(".")[0]] = stop - start
    return found
