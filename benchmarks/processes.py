"""Starts jobs in worker processes, asks them for samples, and watches their memory from outside."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks import ROOT
from benchmarks.setting import Setting

DEADLINE = 180.0


class JobFailed(Exception):
    pass


def checkout(revision: str, folder: Path) -> Path:
    """A folder with that revision's package and today's benchmarks, for a worker to run in."""
    folder.mkdir()
    archive = subprocess.run(
        ["git", "archive", revision, "objds"], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    for name in ("benchmarks", "tests"):
        (folder / name).symlink_to(ROOT / name)
    return folder


class Worker:
    """An interpreter with `modules` imported, which forks for each job."""

    def __init__(
        self, log: Path, modules: Sequence[str], python: Path | str = sys.executable, root: Path = ROOT
    ) -> None:
        self._log, self._modules, self._python, self._root = log, modules, python, root
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = self._start(theirs)

    def _start(self, end: socket.socket) -> subprocess.Popen:
        # The user's own AWS settings, and any proxy, must not lead a client away from the local server.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("AWS_", "MINIO_")) and not name.lower().endswith("_proxy")
        }
        isolated = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "LITDATA_DISABLE_VERSION_CHECK": "1",
        }
        with open(self._log, "ab") as log:
            return subprocess.Popen(
                [self._python, "-m", "benchmarks.worker", str(end.fileno()), *self._modules],
                cwd=self._root,
                env=inherited | isolated,
                pass_fds=[end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_for_imports(self) -> None:
        """If they failed, `connect` says why."""
        select.select([self._control], [], [], DEADLINE)

    def connect(self) -> tuple[Connection, int]:
        """A line to a new job process, and its id."""
        ours, theirs = socket.socketpair()
        line = Connection(ours.detach())
        with suppress(OSError, EOFError):
            with theirs:
                socket.send_fds(self._control, [b"j"], [theirs.fileno()])
            if line.poll(DEADLINE):
                return line, line.recv()
        line.close()
        raise JobFailed(f"The worker did not start.\n{self.last_output()}")

    def last_output(self) -> str:
        return self._log.read_text(errors="replace")[-2000:]

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait(30)


class RunningJob:
    def __init__(self, worker: Worker, name: str, setting: Setting, options: dict) -> None:
        self._worker = worker
        self._line, self._pid = worker.connect()
        self._memory_at_start = self._peak_memory = self._private_memory()
        self._line.send((name, setting, options))

    @property
    def memory_growth(self) -> int:
        return self._peak_memory - self._memory_at_start

    def sample(self) -> dict:
        deadline = time.monotonic() + DEADLINE
        try:
            self._line.send(True)
            while not self._line.poll(0.02):
                self._peak_memory = max(self._peak_memory, self._private_memory())
                if time.monotonic() > deadline:
                    raise JobFailed(f"No sample came within {DEADLINE:.0f} s.")
            reply = self._line.recv()
        except (EOFError, OSError):
            raise JobFailed(f"The job's process died.\n{self._worker.last_output()}") from None
        if isinstance(reply, str):
            raise JobFailed(reply)
        self._peak_memory = max(self._peak_memory, self._private_memory())
        return reply

    def _private_memory(self) -> int:
        """In bytes; 0 once the process has ended."""
        try:
            lines = Path(f"/proc/{self._pid}/status").read_text().splitlines()
        except OSError:
            return 0
        return sum(
            int(line.split()[1]) * 1024 for line in lines if line.startswith(("RssAnon:", "RssShmem:"))
        )

    def close(self) -> None:
        """Lets the job clean up, then ends whatever is left of its process group."""
        deadline = time.monotonic() + 10
        with suppress(OSError):
            self._line.send(False)
        self._line.close()
        while self._private_memory() and time.monotonic() < deadline:
            time.sleep(0.005)
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
