"""A DataLoader with one order for any number of ranks, and a state that resumes exactly."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from objds.errors import ClosedError, ConfigError
from objds.fetching.planner import Planner
from objds.loading.iterator import Pass
from objds.loading.reading import indices_in
from objds.loading.stages.functions import checked_function
from objds.prefetch import checked_threads
from objds.process import PerProcess, end_with_parent, forget_tokenizer_threads, starting_workers
from objds.sampling.cursor import Block
from objds.sampling.state import State
from objds.torch.accelerate import Accelerated
from objds.torch.device import checked_device
from objds.torch.executor import LoaderExecutor
from objds.torch.padding import multiple_in
from objds.torch.sampler import AlreadySplit, BatchSampler
from objds.torch.sources import as_mix
from objds.torch.workers.throttle import WorkerGate


class DataLoader(Accelerated):
    """Reads each row of an objds dataset once an epoch, over all ranks, downloading ahead of the loop.

    Args:
        dataset: a `Dataset` or a view of one, `Windows`, `Packed`, a `Mix`, or a sum of them.
        batch_size: rows for each rank in a step.
        shuffle: `True` mixes many pieces of shards at a time; `"global"` is a full permutation.
        seed: the same on every rank.
        lanes: at least this many pieces are open at once, and nodes divide them. A power of two.
        shuffle_shards: how many shards' worth is open at once, over all nodes. By default about a hundredth of the
            dataset.
        weights: a number for each row. An epoch then draws as many rows as there are, in these proportions, and
            shuffles them.
        group_by: an attribute's name, or a key for each row. Every batch then holds one group. The batches are
            shuffled unless `shuffle=False`.
        max_tokens: in place of a `batch_size`, make batches of similar lengths that stay within this budget,
            padding included. They are shuffled unless `shuffle=False`.
        length: with `max_tokens`, the attributes whose length or number counts, or a length for each row.
        max_rows: with `max_tokens`, the most rows in a batch.
        drop_last: drop the last step if it is incomplete on any rank.
        with_mask: yield `(batch, mask)`. The ranks' last batches are padded to one length, and the mask is
            false for the padding.
        rank, world_size: by default the data-parallel ones of Lightning or Accelerate, else those of the process
            group, else of torchrun's variables.
        mesh: instead of `rank` and `world_size`, the data-parallel dimension of a `DeviceMesh`.
        batch_transform: a function of each collated batch, which runs ahead of the loop.
        num_threads: how many batches are read, decoded and transformed side by side. By default this rank's
            share of the cores where there is decoding to do, else one for a `batch_transform` or a `device`.
        seed_transforms: seed the global generators of torch, NumPy and `random` for each transformed row and
            batch, and put them back afterwards.
        reuse_buffers: let a batch be overwritten once the loop asks for the second batch after it.
        device: deliver the batches on this device.
        options: further arguments of torch's `DataLoader`, except `sampler` and `batch_sampler`.

    Example:
        >>> loader = DataLoader(Dataset(config), batch_size=256, shuffle=True)
        >>> for images, labels in loader:
        ...     checkpoint = loader.state_dict()
    """

    _order: BatchSampler
    _has_loaded_state = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | Literal["global"] | None = None,
        *,
        seed: int = 0,
        lanes: int | None = None,
        shuffle_shards: int | None = None,
        weights: Any = None,
        group_by: Any = None,
        max_tokens: float | None = None,
        length: Any = None,
        max_rows: int | None = None,
        drop_last: bool = False,
        with_mask: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: DeviceMesh | None = None,
        batch_transform: Callable[..., Any] | None = None,
        num_threads: int | None = None,
        seed_transforms: bool = False,
        reuse_buffers: bool = False,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        for name in ("sampler", "batch_sampler"):
            if options.pop(name, None) is not None:
                raise ConfigError(
                    f"objds.torch.DataLoader makes its own order and splits it over the ranks, so it takes "
                    f"no {name}. Leave it out, or use torch's own DataLoader."
                )
        if not options.get("in_order", True):
            raise ConfigError("in_order=False would break the order and the saved state. Leave it out.")
        self.with_mask = with_mask
        self.batch_transform = checked_function("batch_transform", batch_transform, "one batch")
        self.num_threads = checked_threads(num_threads)
        self.seed_transforms, self.reuse_buffers = bool(seed_transforms), bool(reuse_buffers)
        self.device = None if device is None else checked_device(device)
        dataset = as_mix(dataset)
        self._order = BatchSampler(
            dataset,
            batch_size,
            shuffle,
            seed=seed,
            lanes=lanes,
            shuffle_shards=shuffle_shards,
            weights=weights,
            group_by=group_by,
            max_tokens=max_tokens,
            length=length,
            max_rows=max_rows,
            multiple_of=1 if max_tokens is None else multiple_in(options.get("collate_fn")),
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
            mesh=mesh,
        )
        if with_mask and not drop_last:
            self._order._end_with("pad")
        self._latest: PerProcess[weakref.ref[_Pass]] = PerProcess()
        super().__init__(dataset, batch_sampler=self._order, **options)
        # torch blanks these when it is given a batch sampler, and then forbids setting them.
        size = batch_size if max_tokens is None else None
        vars(self).update(batch_size=size, drop_last=drop_last, sampler=AlreadySplit(self._order))

    def __iter__(self) -> Any:
        return self._accelerated(partial(_Pass, self))

    @property
    def stats(self) -> dict[str, float]:
        """Where the loop's time went: its `seconds`, the fraction that it `waited` for batches, and what it waited for.

        The shares `store`, `disk`, `decoding`, `transforms` and `workers` add up to at most `waited`.

        Example:
            >>> loader.stats
            {'seconds': 61.2, 'waited': 0.31, 'store': 0.02, 'disk': 0.01, 'decoding': 0.27, ...}
        """
        return self._order._epochs.timings.shares()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. Naming the epoch of a state just loaded keeps its position."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The loader's position, as a small JSON-compatible dict. It is the same on every rank."""
        return self._order.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume the saved epoch: from the next batch if a pass is under way, or else in the next pass."""
        self._order.load_state_dict(state_dict)
        self._has_loaded_state = True

    def skip(self, steps: int) -> None:
        """Jump over batches without reading them. Call it on every rank.

        Args:
            steps: the number of batches, which runs into later epochs if need be.

        Example:
            >>> loader.skip(1)  # Pass over a batch that always fails.
        """
        self._order._epochs.skip(steps)

    def indices_at(self, step: int, epoch: int | None = None) -> np.ndarray:
        """The global rows that all ranks together take in a step, without reading them.

        Args:
            step: counted from 0 at the start of its epoch.
            epoch: by default that of `state_dict()`.

        Example:
            >>> suspects = Reader(config)[loader.indices_at(4711)]
        """
        return self._order._epochs.rows_at(step, epoch)

    def _from_workers(self, first: State, seeded: bool, throttle: WorkerGate) -> Callable[[], Any]:
        """A function that gives the workers' next batch, from the state `first` on, through torch's own iterator."""
        self._order._handed_over = throttle.admit(
            indices_in(self._order._epochs.cursor.blocks(first), seeded)
        )
        # Only for the moment: Lightning seeds the workers of a loader that has no function of its own.
        given, self.worker_init_fn = self.worker_init_fn, partial(_start_worker, self.worker_init_fn)
        # torch draws the workers' seed as they start. A run that was never stopped would not start any here.
        is_restart = first.position or (self.persistent_workers and first.epoch and self._has_loaded_state)
        generator = self.generator or torch.default_generator
        before = generator.get_state()
        try:
            with starting_workers():
                return partial(throttle.take, super().__iter__())
        finally:
            if is_restart:
                generator.set_state(before)
            self._order._handed_over, self.worker_init_fn = None, given


def _start_worker(given: Callable[[int], None] | None, number: int) -> None:
    forget_tokenizer_threads()
    end_with_parent()
    if given is not None:
        given(number)


class _Pass(Pass[Any]):
    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._replaced = loader, False
        if loader.persistent_workers:
            if earlier := loader._latest.value and loader._latest.value():
                earlier._replaced = not earlier.has_ended
                earlier.close()
            loader._latest.value = weakref.ref(self)
        epochs = loader._order._epochs
        if not loader.num_workers and (epochs.running is not None or not epochs.upcoming.position):
            # torch draws a seed for each pass; do likewise, so that the model's random numbers don't change.
            # The rest of an epoch has had its draw.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        super().__init__(epochs)

    def __len__(self) -> int:
        return len(self._loader._order)

    @property
    def steps_left(self) -> int:
        return (self._end - self._position) // self._stride

    @property
    def is_filled(self) -> bool:
        return self._progress.cursor.tail == "fill"

    def last_step(self) -> tuple[int, int]:
        """The number of real rows in the epoch's last step: over all ranks, and on this rank."""
        cursor, last = self._progress.cursor, replace(self._first, position=self._end - self._stride)
        return len(cursor.whole_step(last).items), cursor.steps(last).last_batch(pad=False)[1]

    def _catch_up(self) -> None:
        if self._replaced:
            raise ClosedError("A newer pass over this loader has taken its persistent workers. Use that one.")
        super()._catch_up()

    def _prepare(self) -> None:
        loader = self._loader
        loader._order._place()
        self._executor = executor = LoaderExecutor(loader, self._progress.cursor.cluster)
        self._lead, self._lag, self._is_keyed = executor.lead, executor.lag, executor.is_keyed
        self._reads_here = not executor.has_workers

    def _drop_readers(self) -> None:
        self._loader._iterator = None  # Ctrl-C ends workers, or may have cut a message of theirs in two.

    def _open(
        self, first: State, blocks: Iterator[Block], planner: Planner, cleanup: ExitStack
    ) -> Iterator[Any]:
        executor = self._executor
        if executor.has_workers:
            throttle = WorkerGate(planner, first.position, self._stride)
            executor.take_from_workers = self._loader._from_workers(first, executor.seeded, throttle)
        return executor.batches(blocks, planner, self._stride, self._progress.timings, cleanup)
