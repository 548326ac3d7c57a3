"""What the loader does to each batch, and on which thread.

A step is a call that gives its batch. Its first part needs no code of the user's but decoders: gathering and
decoding, or taking the batch from a worker. The rest transforms, collates and moves it.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, repeat, starmap
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from objds.loading.cursor import Cursor
from objds.loading.keys import keyed_blocks
from objds.loading.stages.buffers import Reused
from objds.loading.stages.context import Context, KeyedIndices, Use
from objds.loading.stages.functions import Stage
from objds.ranks import Cluster, decoding_threads
from objds.sampling.state import State
from objds.torch.batched import Batched, one_by_one
from objds.torch.device import Transfer, callers_gpu

STEPS_KEPT = 2
"""With reused buffers, a batch is intact until the loop asks for the one that comes so many steps later."""

# torch.set_num_threads would change the whole process. Windows doesn't find the symbol through torch's library.
_limit_this_threads_team = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


class Options(NamedTuple):
    batch_transform: Callable[..., Any] | None
    num_threads: int | None
    seed_transforms: bool
    reuse_buffers: bool
    device: torch.device | None


class Stages:
    def __init__(self, loader: DataLoader[Any], options: Options, cluster: Cluster) -> None:
        dataset: Any = loader.dataset
        transform = options.batch_transform
        self._dataset, self._collate, self._options = dataset, loader.collate_fn, options
        self._has_workers = loader.num_workers > 0
        self._pins = loader.pin_memory and not self._has_workers and _can_pin()
        # By the type, so that a wrapper which forwards unknown names still sees its rows.
        self._is_plain = issubclass(type(dataset), Batched) and dataset._is_plain
        self.seeded = options.seed_transforms or getattr(dataset, "seed_transforms", False)
        self._transform = (
            None if transform is None else Stage(transform, "The batch_transform", Use.BATCH_TRANSFORM)
        )
        self._transfer = None if options.device is None else Transfer(options.device)
        self._loops_gpu = callers_gpu()

        decodes = not self._has_workers and getattr(dataset, "_decodes", False)
        asked = options.num_threads is not None or transform is not None or options.device is not None
        # The global generators are the model's too, so code that may draw from them stays on the loop's thread:
        # always if they are seeded for it, and else unless something that was asked for runs ahead.
        if self.seeded:
            changes_rows = not self._has_workers and (not self._is_plain or dataset.transform is not None)
            self._finishes_in_loop = changes_rows or transform is not None
        else:
            self._finishes_in_loop = not (asked or getattr(dataset, "_has_decoders", False))
        if self._finishes_in_loop and not (self._is_plain or self._has_workers):
            self.threads = 0
        elif options.num_threads is not None:
            self.threads = options.num_threads
        else:
            self.threads = decoding_threads(cluster) if decodes else int(asked)
        self.depth = self.threads + min(self.threads, 4)
        """How many batches are under way beyond the one asked for."""

    def tasks(
        self, cursor: Cursor, first: State, from_workers: Iterator[Any] | None
    ) -> Iterator[Callable[[], Any]]:
        """For each step from `first` on, what may run ahead. They must be drawn in order, and by one thread at once."""
        reuse = self._options.reuse_buffers
        buffers = cycle([Reused() if reuse else None for _ in range(self.depth + STEPS_KEPT)])
        then = _unfinished if self.threads and self._finishes_in_loop else self._finish
        run = self._run_on_thread if self.threads else _run
        for lines, keys in keyed_blocks(cursor, first):
            contexts = list(map(Context, keys, repeat(self.seeded), buffers))
            if from_workers is not None:
                reads: Iterator[Callable[[], Any]] = (partial(_same, next(from_workers)) for _ in lines)
            elif self._is_plain:
                reads = self._dataset._reads(lines, contexts)
            else:
                reads = (partial(_same, one) for one in map(KeyedIndices.of, lines, contexts))
            yield from map(partial, repeat(run), repeat(then), reads, contexts)

    def batches(self, results: Iterator[Any]) -> Iterator[Any]:
        """From the tasks' results, on the loop's thread."""
        if self.threads and self._finishes_in_loop:
            results = starmap(self._finish, results)
        return results if self._transfer is None else map(self._transfer.receive, results)

    def _run_on_thread(
        self, then: Callable[[Any, Context], Any], read: Callable[[], Any], context: Context
    ) -> Any:
        # One core, as in torch's workers. Else each thread would start a team of its own, as large as the model's.
        if _limit_this_threads_team and torch.get_num_threads() > 1:
            _limit_this_threads_team(1)
        with self._loops_gpu():
            return then(read(), context)

    def _finish(self, read: Any, context: Context) -> Any:
        if self._has_workers:
            batch = read
        elif not self._is_plain:
            batch = self._collate(_rows_at(self._dataset, read))
        elif self._collate is default_collate:
            batch = self._dataset._collated(read, context)
        else:
            batch = self._collate(self._dataset._rows_of(read, context))
        if self._transform is not None:
            batch = self._transform.whole(batch, context)
        if self._transfer is not None:
            return self._transfer.send(batch)
        return pin_memory(batch) if self._pins else batch  # type: ignore[no-untyped-call]


def _run(then: Callable[[Any, Context], Any], read: Callable[[], Any], context: Context) -> Any:
    return then(read(), context)


def _unfinished(read: Any, context: Context) -> tuple[Any, Context]:
    return read, context


def _same(value: Any) -> Any:
    return value


def _rows_at(dataset: Any, indices: KeyedIndices) -> Any:
    """As torch's loader gets them."""
    whole = getattr(dataset, "__getitems__", None)
    return whole(indices) if whole else one_by_one(dataset, indices, indices.context)


def _can_pin() -> bool:
    accelerator = getattr(torch, "accelerator", torch.cuda)
    return bool(accelerator.is_available()) and not torch.backends.mps.is_available()
