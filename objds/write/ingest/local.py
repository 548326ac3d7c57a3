"""The engine of local processes. They never outlive the job, however it ends."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import cloudpickle

from objds.errors import ConfigError
from objds.process import WORKER_NAME, end_with_parent, forget_tokenizer_threads, preload, starting_workers
from objds.ranks import usable_cores
from objds.write.ingest.stalls import StallWatch
from objds.write.ingest.tasks import Died, Failure, IngestJob, Task, run_task

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1


class _Worker(NamedTuple):
    process: Any
    pipe: Any


class LocalEngine:
    def __init__(self, job: IngestJob, workers: int | None, start_method: str) -> None:
        self.workers = workers or usable_cores()
        if sys.platform == "win32":  # Before Python 3.13, it can wait on only 63 handles at once.
            self.workers = min(self.workers, 60)
        self._context: Any = multiprocessing.get_context(start_method)
        # A forked worker has the function already, whatever it is. Unlike pickle, cloudpickle takes lambdas.
        self._job = job if start_method == "fork" else _dumps(job, "fn", cloudpickle.dumps)
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, Task] = {}
        self._stalls = StallWatch() if start_method == "fork" else None
        if multiprocessing.current_process().daemon:
            raise ConfigError("ingest starts processes, which a daemon such as a loader's worker may not do.")
        if start_method == "fork":
            preload("tables")  # Once, rather than in every worker.

    @property
    def running(self) -> int:
        return len(self._busy)

    def submit(self, task: Task) -> None:
        message = _dumps(task, "The inputs", pickle.dumps)
        while self._idle and not self._idle[-1].process.is_alive():
            _end(self._idle.pop(), 0)
        worker = self._idle.pop() if self._idle else self._start()
        self._busy[worker] = task
        with suppress(OSError):  # It has just died, which `finished` reports.
            worker.pipe.send_bytes(message)

    def finished(self) -> list[tuple[Any, Any]]:
        wait([worker.pipe for worker in self._busy], _POLL_SECONDS)
        results = []
        for worker in list(self._busy):
            # A child that fn started may hold the pipe open after the worker's death.
            alive = worker.process.is_alive()
            try:
                if worker.pipe.poll():
                    result = worker.pipe.recv()
                    self._idle.append(worker)
                elif alive:
                    continue
                else:
                    raise EOFError
            except (EOFError, OSError):
                result = Died(_cause_of_death(_end(worker, _EXIT_SECONDS)))
            results.append((self._busy.pop(worker), result))
        if self._stalls:
            self._stalls.look({worker.process.pid: task for worker, task in self._busy.items()})
        return results

    def close(self) -> None:
        for worker in self._busy:
            worker.process.kill()
        for worker in self._idle:
            with suppress(OSError):
                worker.pipe.send_bytes(b"")
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in {*self._busy, *self._idle}:
            _end(worker, max(0, deadline - time.monotonic()))
        self._busy, self._idle = {}, []

    def _start(self) -> _Worker:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(
            target=_serve, args=(theirs, self._job, os.getpid()), name=WORKER_NAME
        )
        with starting_workers():
            process.start()
        theirs.close()
        return _Worker(process, ours)


def _serve(pipe: Any, job: IngestJob | bytes, parent: int) -> None:
    # Ctrl-C is the parent's to handle. SIG_IGN would pass on to programs that fn starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    _die_with(parent)
    if torch := sys.modules.get("torch"):
        # The parent's OpenMP threads don't cross a fork, and torch would wait for them for ever.
        torch.set_num_threads(1)
        torch.seed()
    if isinstance(job, IngestJob):
        forget_tokenizer_threads()
    if random := sys.modules.get("numpy.random"):
        random.seed()  # Else all forked workers would draw the same numbers.
    with suppress(EOFError):
        while message := pipe.recv_bytes():
            try:
                job = job if isinstance(job, IngestJob) else pickle.loads(job)
                result = run_task(job, pickle.loads(message))
            except Exception as error:
                result = Failure.of(ConfigError(f"A worker can't load fn or its inputs: {error!r}"))
            pipe.send(result)


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # This works even while fn holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    end_with_parent()


def _end(worker: _Worker, patience: float) -> int | None:
    worker.process.join(patience)
    worker.process.kill()
    worker.process.join(_EXIT_SECONDS)
    worker.pipe.close()
    return worker.process.exitcode  # type: ignore[no-any-return]


def _cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", as happens when memory runs out" if -code == getattr(signal, "SIGKILL", 0) else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def _dumps(value: Any, what: str, dumps: Callable[[Any], bytes]) -> bytes:
    try:
        return dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{what} can't be sent to a worker: {error}. Pass plain values such as paths, and open things in fn."
        ) from error
