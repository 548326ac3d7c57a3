"""The loader's order as a batch sampler, for loaders other than ours."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal

from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler, Sampler

from objds.errors import ConfigError
from objds.fetching.planner import Planner
from objds.loading.batchers.batcher import batcher_of
from objds.loading.epochs import Epochs
from objds.loading.iterator import Pass
from objds.loading.reading import Reading
from objds.process import PerProcess
from objds.sampling.cursor import Block, Tail
from objds.sampling.shuffles import Wishes
from objds.sampling.state import State, shuffle_mode
from objds.torch.accelerate import refuse_second_split
from objds.torch.callers import frames_in
from objds.torch.distributed import agree
from objds.torch.placement import DataParallel
from objds.torch.sources import as_mix

_LINGER_SECONDS = 3.0
# Another loader takes indices some steps before its workers read them, and doesn't say how many.
_UNKNOWN_PREFETCH = 16


class BatchSampler(Sampler[list[int]]):
    """Yields this rank's batches of indices, in the order of `objds.torch.DataLoader`.

    Its state counts the batches handed out. With workers that is ahead of the loop, so save the state of
    torchdata's `StatefulDataLoader`, which allows for it, rather than the sampler's.

    Args:
        dataset, batch_size, shuffle, seed, lanes, shuffle_shards, weights, group_by, max_tokens, length, max_rows,
            drop_last, rank, world_size, mesh: as for `objds.torch.DataLoader`.
        multiple_of: with `max_tokens`, what the collate rounds lengths up to.

    Example:
        >>> loader = StatefulDataLoader(dataset, batch_sampler=BatchSampler(dataset, 32, shuffle=True))
    """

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
        multiple_of: int = 1,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        dataset = as_mix(dataset)
        if not hasattr(dataset, "make_sampler"):  # A wrapper that forwards unknown names has it too.
            raise ConfigError(
                f"The order follows the shards of an objds dataset, and a {type(dataset).__name__} is none. "
                "For a subset use dataset.select(indices); for anything else, torch's own DataLoader."
            )
        batcher = batcher_of(
            None if max_tokens is not None and batch_size == 1 else batch_size,
            "drop" if drop_last else "short",
            max_tokens=max_tokens,
            length=length,
            multiple_of=multiple_of,
            max_rows=max_rows,
            weights=weights,
            group_by=group_by,
        )
        mode = shuffle_mode(shuffle)
        if mode == "none" and (weights is not None or (shuffle is None and batcher.shuffles)):
            mode = "lanes"
        cursor = batcher.cursor(dataset.make_sampler(batcher))
        first = cursor.sampler.first_state(mode, Wishes.checked(seed, lanes, shuffle_shards))
        self._placement = DataParallel(rank, world_size, mesh)
        self._epochs = Epochs(
            dataset, cursor, first, self._placement, lanes is not None or shuffle_shards is not None
        )
        self._agreed: int | None = None
        """The number of ranks that have compared their plans."""
        self._handed_over: Iterator[Any] | None = None
        self._finished: PerProcess[_Indices] = PerProcess()

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        return self._steps(self._placement.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        return self._handed_over or self._batches()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. Naming the epoch of a state just loaded keeps its position."""
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out, as a small JSON-compatible dict. It is the same on every rank."""
        return self._epochs.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume the saved epoch, on any number of ranks."""
        self._epochs.load(state_dict)
        self._agreed = None

    def _steps(self, world_size: int) -> int:
        cursor = self._epochs.cursor
        return cursor.count(cursor.sampler.length, cursor.batch_size * world_size)

    def _steps_left(self) -> int:
        """The length of the next pass."""
        cursor, state = self._epochs.cursor, self._epochs.upcoming
        return cursor.count(state.rows - state.position, cursor.batch_size * self._placement.world_size)

    def _end_with(self, tail: Tail) -> None:
        self._epochs.cursor.tail = tail

    def _batches(self) -> Iterator[list[int]]:
        """One pass.

        It is a generator, and so starts lazily, since torch's loader asks for iterators that it never uses.
        """
        if self._placement.world_size > 1:
            refuse_second_split()
        if self._finished.value is not None:
            self._finished.value.close()
        yield from (batches := _Indices(self))
        # Workers may still be on the last batches, and nothing tells when they are done.
        self._finished.value = batches
        timer = threading.Timer(_LINGER_SECONDS, batches.close)
        timer.daemon = True
        timer.start()

    def _place(self) -> None:
        epochs, placement = self._epochs, self._placement
        if not placement.is_whole_group:
            if placement.world_size > 1 and not self._agreed and placement.mesh_group is not None:
                agree(self._plan(), placement.mesh_group)
                self._agreed = placement.world_size
            epochs.place(placement.alone())
        elif self._agreed == placement.world_size:
            epochs.place(epochs.cursor.cluster)
        else:
            cluster = agree(self._plan())
            # Under model parallelism, fewer ranks read than have answered.
            epochs.place(cluster if cluster.world_size == placement.world_size else placement.alone())
            self._agreed = placement.world_size

    def _plan(self) -> dict[str, Any]:
        cursor = self._epochs.cursor
        plan = cursor.sampler.saved(self._epochs.upcoming) | {"batch_size": cursor.batch_size}
        return plan | {"drop_last": cursor.tail == "drop", "with_mask": cursor.tail == "pad"}


class _Indices(Pass[list[int]]):
    _lag, _lingers, _reads_here = _UNKNOWN_PREFETCH, True, False

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = weakref.proxy(sampler)  # It keeps its last pass.
        super().__init__(sampler._epochs)

    def _prepare(self) -> None:
        self._sampler._place()

    def _open(
        self, first: State, blocks: Iterator[Block], planner: Planner, cleanup: ExitStack
    ) -> Iterator[list[int]]:
        return Reading(blocks, planner, self._stride, self._progress.timings).indices()


class AlreadySplit(DistributedSampler[int]):
    """Our loader's `sampler`. Frameworks see from its type that they need not split the rows again."""

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches
        self.shuffle = batches._epochs.upcoming.shuffle != "none"

    def set_epoch(self, epoch: int) -> None:
        # Fabric counts passes from 0 in each process, which would undo a loaded state. We count them ourselves.
        if not any(frames_in("lightning.fabric.wrappers", "lightning_fabric.wrappers")):
            self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self._batches for index in batch)

    def __len__(self) -> int:
        """The most rows that a rank reads in an epoch; with `max_tokens`, about as many."""
        cursor, world_size = self._batches._epochs.cursor, self._batches._epochs.placement.world_size
        most = len(self._batches) * cursor.batch_size * cursor.sampler.most_items
        return min(most, -(-cursor.sampler.item_count // world_size))
