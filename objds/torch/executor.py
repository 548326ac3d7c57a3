"""What the loader adds to the executor: torch's workers, its collate, devices and masks."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from objds.fetching.planner import Planner
from objds.loading.executor import Executor
from objds.loading.reading import Finish, Reading, Task
from objds.loading.stages.context import Context
from objds.loading.timings import WORKERS, Timings
from objds.ranks import Cluster
from objds.sampling.cursor import Block
from objds.torch.device import Transfer, callers_gpu

# torch.set_num_threads would change the whole process. Windows doesn't find the symbol through torch's library.
_limit_this_threads_team = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


class LoaderExecutor(Executor):
    take_from_workers: Callable[[], Any] | None = None
    """Gives the workers' next batch. A loader that has workers sets it before calling `batches`."""

    def __init__(self, loader: Any, cluster: Cluster) -> None:
        self.has_workers, self.masked, self.reuses_buffers = (
            loader.num_workers > 0,
            loader.with_mask,
            loader.reuse_buffers,
        )
        if (
            loader.persistent_workers
        ):  # They go on to the next pass, so this one's threads must be done with them.
            self.parting_seconds = None
        self.lead = loader.num_workers * (loader.prefetch_factor or 0)
        self._pins = loader.pin_memory and not self.has_workers and _can_pin()
        self._transfer = None if loader.device is None else Transfer(loader.device)
        self._loops_gpu = callers_gpu()
        super().__init__(
            loader.dataset,
            cluster,
            None if loader.collate_fn is default_collate else loader.collate_fn,
            loader.batch_transform,
            loader.num_threads,
            loader.seed_transforms,
            runs_ahead=loader.device is not None,
        )
        self._delivers = self.masked or self._pins or self._transfer is not None

    def batches(
        self, blocks: Iterator[Block], planner: Planner, stride: int, timings: Timings, cleanup: ExitStack
    ) -> Iterator[Any]:
        batches = super().batches(blocks, planner, stride, timings, cleanup)
        return batches if self._transfer is None else map(self._transfer.receive, batches)

    def _tasks(self, reading: Reading, finish: Finish) -> Iterator[Task]:
        take, self.take_from_workers = self.take_from_workers, None  # The workers must end with the batches.
        if take is None:
            return super()._tasks(reading, finish)
        return (
            partial(finish, self._timings.timed(WORKERS, take), indices.context)
            for indices in reading.indices()
        )

    def _run_on_thread(self, task: Task) -> Any:
        # One core, as in torch's workers. Else each thread would start a team of its own, as large as the model's.
        if _limit_this_threads_team and torch.get_num_threads() > 1:
            _limit_this_threads_team(1)
        with self._loops_gpu():
            return task()

    def _delivered(self, batch: Any, context: Context) -> Any:
        if context.mask is not None:
            batch = batch, torch.from_numpy(context.mask)
        if self._transfer is not None:
            return self._transfer.send(batch)
        return pin_memory(batch) if self._pins else batch  # type: ignore[no-untyped-call]


def _can_pin() -> bool:
    accelerator = getattr(torch, "accelerator", torch.cuda)
    return bool(accelerator.is_available()) and not torch.backends.mps.is_available()
