"""A DataLoader with one order for any number of ranks, and a state that resumes exactly."""

import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
import torch.utils.data

from objds.errors import ClosedError, ConfigError
from objds.process import PerProcess
from objds.read.loading.cursor import Epoch
from objds.torch.device import BATCHES_AHEAD, ReadAhead, checked_device
from objds.torch.sampler import AlreadySplit, BatchSampler
from objds.torch.workers.throttle import Gate, Ticket

_PARTING_SECONDS = 1.0


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Reads each row of an objds dataset once an epoch, over all ranks, downloading ahead of the loop.

    Args:
        batch_size: rows for each rank in a step.
        shuffle: `True` mixes `lanes` shards at a time; `"global"` is a full permutation.
        lanes: a power of two. More mix better and need more cache.
        drop_last: drop the last step if it is incomplete on any rank.
        with_mask: yield `(batch, mask)`. The ranks' last batches are padded to one length, and the mask is
            false for the padding.
        rank, world_size: by default those of the process group, else of torchrun's variables.
        device: read ahead on a thread, and deliver the batches on this device.
        options: those of torch's `DataLoader`, but for `sampler` and `batch_sampler`.
    """

    # Makes Accelerate's prepare() leave the loader as it is, rather than split its rows again.
    _is_accelerate_prepared = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | Literal["global"] | None = False,
        *,
        seed: int = 0,
        lanes: int = 64,
        drop_last: bool = False,
        with_mask: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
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
        self.device = None if device is None else checked_device(device)
        self._order = BatchSampler(
            dataset,
            batch_size,
            shuffle,
            seed=seed,
            lanes=lanes,
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
        )
        self._latest: PerProcess[weakref.ref[_Pass]] = PerProcess()
        self._persistent_gate: PerProcess[Gate] = PerProcess()
        super().__init__(dataset, batch_sampler=self._order, **options)
        # torch blanks these when it is given a batch sampler, and then forbids setting them.
        vars(self).update(batch_size=batch_size, drop_last=drop_last, sampler=AlreadySplit(self._order))

    def __iter__(self) -> "_Pass":  # type: ignore[override]
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. Naming the epoch of a state just loaded keeps its position."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, as small JSON. It is the same on every rank."""
        return self._order.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch, which is empty after its last step."""
        self._order.load_state_dict(state_dict)

    def _read(self, epoch: Epoch, gate: Gate | None) -> Iterator[Any]:
        if gate is not None and self.num_workers:
            number = gate.pass_number
            tickets = (Ticket(number, step, indices.tolist()) for step, indices in enumerate(epoch.batches()))
            return self._read_with_torch(tickets, partial(gate.enter_worker, self.worker_init_fn))
        admit: Callable[[Any], Iterator[Any]] = iter if gate is None else gate.admit
        # By the type, so that a wrapper which forwards unknown names still sees its rows.
        direct = self.collate_fn is torch.utils.data.default_collate and hasattr(
            type(self.dataset), "batch_reads"
        )
        if not direct or self.pin_memory or self.timeout:
            lists = (indices.tolist() for indices in admit(epoch.batches()))
            return self._read_with_torch(lists, self.worker_init_fn)
        # torch draws a seed for each pass; do likewise, so that the model's random numbers don't change.
        torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        reads = chain.from_iterable(map(self.dataset.batch_reads, epoch.blocks()))  # type: ignore[attr-defined]
        return map(operator.call, admit(reads))

    def _read_with_torch(self, batches: Iterator[Any], worker_init_fn: Any) -> Iterator[Any]:
        own_init_fn = self.worker_init_fn
        self._order._handed_over, self.worker_init_fn = batches, worker_init_fn
        try:
            return super().__iter__()
        finally:
            self._order._handed_over, self.worker_init_fn = None, own_init_fn


class _Pass:
    """One iteration over a loader. It counts a batch when the loop takes it."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._ended = self._replaced = self._failed = False
        if loader.persistent_workers:
            earlier = loader._latest.value and loader._latest.value()
            if earlier:
                earlier._give_way()
            loader._latest.value = weakref.ref(self)
        self._start()

    def _start(self) -> None:
        loader = self._loader
        lead = loader.num_workers * (loader.prefetch_factor or 0) + BATCHES_AHEAD * (
            loader.device is not None
        )
        self._epoch = loader._order._begin(loader.with_mask, lead, lag=0)
        self._gate = None
        if lead:
            self._gate = loader._persistent_gate.get(Gate) if loader.persistent_workers else Gate()
            self._gate.allow(self._epoch.readable)
        self._batches = loader._read(self._epoch, self._gate)
        ahead = None
        if loader.device is not None:
            self._batches = ahead = ReadAhead(self._batches, loader.device)
        # Persistent workers go on to the next pass, so this one's thread must be done with them.
        wait = None if loader.persistent_workers else _PARTING_SECONDS
        self._close = weakref.finalize(self, _close, os.getpid(), self._epoch, self._gate, ahead, wait)

    def _advance(self) -> None:
        self._epoch.advance()
        if self._gate is not None:
            self._gate.allow(self._epoch.readable)

    def _give_way(self) -> None:
        self._replaced = not self._ended
        self._close()

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._replaced:
            raise ClosedError("A newer pass over this loader has taken its persistent workers. Use that one.")
        if self._ended:
            raise StopIteration
        if self._failed:
            # As with torch's loader, a loop that goes on after an error has skipped that batch.
            self._failed = False
            self._advance()
        elif self._epoch.outdated:
            self._close()
            self._start()
        epoch = self._epoch
        try:
            batch = next(self._batches)
        except StopIteration:
            self._ended = True
            self._close()
            epoch.finish()
            raise
        except Exception as error:
            # When torch gives up waiting for a worker, the batch is still to come.
            self._failed = not (type(error) is RuntimeError and str(error).startswith("DataLoader "))
            raise
        self._advance()
        return (batch, self._mask()) if self._loader.with_mask else batch

    def _mask(self) -> torch.Tensor:
        epoch, device = self._epoch, self._loader.device
        if epoch.left:
            return torch.ones(self._loader._order._feed.batch_size, dtype=torch.bool, device=device)
        return torch.arange(epoch.last_length, device=device) < epoch.last_real


def _close(pid: int, epoch: Epoch, gate: Gate | None, ahead: ReadAhead | None, wait: float | None) -> None:
    if pid == os.getpid():
        if gate is not None:
            gate.end_pass()
        if ahead is not None:
            ahead.stop(wait)
        epoch.abandon()
