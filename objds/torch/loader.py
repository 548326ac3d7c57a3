"""A DataLoader with one order for any number of ranks, and a state that resumes exactly."""

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate

from objds.errors import ClosedError, ConfigError
from objds.order.state import State
from objds.order.steps import Steps
from objds.prefetch import Prefetch
from objds.process import PerProcess
from objds.read.loading.passes import Pass
from objds.torch.batched import Batched
from objds.torch.device import Transfer, checked_device
from objds.torch.sampler import AlreadySplit, BatchSampler
from objds.torch.workers.throttle import Throttle

_BATCHES_AHEAD = 2
_PARTING_SECONDS = 1.0


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Reads each row of an objds dataset once an epoch, over all ranks, downloading ahead of the loop.

    Args:
        batch_size: rows for each rank in a step.
        shuffle: `True` mixes `shuffle_shards` shards at a time; `"global"` is a full permutation.
        seed: the same on every rank.
        lanes: the shares that nodes divide the shards in, a power of two. By default 64.
        shuffle_shards: how many shards are mixed at once, over all nodes. By default 4,096, or as many as the
            dataset's `cache_limit` holds.
        drop_last: drop the last step if it is incomplete on any rank.
        with_mask: yield `(batch, mask)`. The ranks' last batches are padded to one length, and the mask is
            false for the padding.
        rank, world_size: by default those of the process group, else of torchrun's variables.
        device: read ahead on a thread, and deliver the batches on this device.
        options: those of torch's `DataLoader`, but for `sampler` and `batch_sampler`.

    Example:
        >>> loader = DataLoader(Dataset(config), batch_size=256, shuffle=True)
        >>> for images, labels in loader:
        ...     checkpoint = loader.state_dict()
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
        lanes: int | None = None,
        shuffle_shards: int | None = None,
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
            shuffle_shards=shuffle_shards,
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
        )
        if with_mask and not drop_last:
            self._order._epochs.cursor.tail = "pad"
        self._latest: PerProcess[weakref.ref[_Pass]] = PerProcess()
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
        """Go on with the rest of the saved epoch: from the next batch of a pass under way, or in the next pass."""
        self._order.load_state_dict(state_dict)

    def skip(self, steps: int) -> None:
        """Jump over so many batches without reading them, into later epochs if need be. Call it on every rank."""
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

    def _reads(self, first: State, throttle: Throttle) -> Iterator[Callable[[], Any]]:
        """For each step from `first` on, a call that gives its batch."""
        blocks = (block.indices for block in self._order._epochs.cursor.blocks(first))
        if self._is_direct:
            assert isinstance(self.dataset, Batched)
            return chain.from_iterable(map(self.dataset._batch_reads, blocks))
        lists = (line.tolist() for lines in blocks for line in lines)
        self._order._handed_over = throttle.admit(lists) if self.num_workers else lists
        try:
            results = super().__iter__()
        finally:
            self._order._handed_over = None
        return repeat(partial(throttle.take if self.num_workers else next, results))

    @property
    def _is_direct(self) -> bool:
        """Whether torch's own machinery would change nothing."""
        if self.num_workers or self.pin_memory or self.timeout or self.collate_fn is not default_collate:
            return False
        # By the type, so that a wrapper which forwards unknown names still sees its rows.
        return issubclass(type(self.dataset), Batched)


class _Pass(Pass[Any]):
    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._replaced = loader, False
        if loader.persistent_workers:
            if earlier := loader._latest.value and loader._latest.value():
                earlier._replaced = not earlier._ended
                earlier.close()
            loader._latest.value = weakref.ref(self)
        if loader._is_direct:
            # torch draws a seed for each pass; do likewise, so that the model's random numbers don't change.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        ahead = loader.num_workers * (loader.prefetch_factor or 0) + _BATCHES_AHEAD * bool(loader.device)
        super().__init__(loader._order._epochs, lead=ahead)

    def __len__(self) -> int:
        return len(self._loader)

    def _catch_up(self) -> None:
        if self._replaced:
            raise ClosedError("A newer pass over this loader has taken its persistent workers. Use that one.")
        super()._catch_up()

    def _prepare(self) -> None:
        self._loader._order._place()

    def _drop_readers(self) -> None:
        self._loader._iterator = None  # Ctrl-C ends workers, or may have cut a message of theirs in two.

    def _open(self, first: State, readable: int, cleanup: ExitStack) -> Iterator[Any]:
        loader, self._throttle = self._loader, Throttle(readable)
        reads = loader._reads(first, self._throttle)
        batches: Iterator[Any] = map(operator.call, reads)
        if loader.device is not None:
            transfer = Transfer(loader.device)
            sent = Prefetch((partial(transfer.send, read) for read in reads), 1, 0, "device")
            self._sent = weakref.proxy(sent)  # It holds the workers, which must end with the batches.
            # Persistent workers go on to the next pass, so this one's thread must be done with them.
            cleanup.callback(sent.stop, None if loader.persistent_workers else _PARTING_SECONDS)
            sent.ask(min(_BATCHES_AHEAD, readable))
            batches = map(transfer.receive, sent)
        if not loader.with_mask:
            return batches
        return zip(batches, _masks(self._epochs.cursor.steps(first), loader), strict=False)

    def _allow(self, taken: int, readable: int) -> None:
        self._throttle.readable = readable
        if self._loader.device is not None:
            self._sent.depth = min(_BATCHES_AHEAD, readable - taken - 1)


def _masks(steps: Steps, loader: DataLoader) -> Iterator[torch.Tensor]:
    for _ in range(len(steps) - 1):
        yield torch.ones(loader.batch_size or 1, dtype=torch.bool, device=loader.device)
    length, real = steps.last_batch(pad=True)
    yield torch.arange(length, device=loader.device) < real
