"""Measures a loader's epoch, without reading data or disturbing its order. Imports no framework."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError
from objds.loading.epochs import Epochs
from objds.samplelog.ranks import Ranks, checked_ranks, job_ranks
from objds.samplelog.sizes import EpochSizes


class Measured(NamedTuple):
    epoch_sizes: EpochSizes
    ranks: Ranks
    own_batches: list[int] | None = None
    """The size of each of this rank's batches, where they are not regular."""
    assumed: bool = False
    """Whether the ranks were assumed to be the job's, because no sampler names them."""


def measure(loader: Any, given: Ranks | None) -> Measured:
    """A loader's epoch sizes and ranks. `given` are the ranks to assume if no sampler names any."""
    if not all(hasattr(loader, name) for name in ("dataset", "sampler", "batch_sampler")):
        raise ConfigError(f"data_loader is a PyTorch DataLoader, not a {type(loader).__name__}.")
    data = sys.modules["torch.utils.data"]
    batches, sampler = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if batches is None:
        # With batch_size=None, what the sampler yields goes to the dataset as it is: maybe a whole batch.
        single = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
        if isinstance(loader.sampler, single) or isinstance(loader.dataset, data.IterableDataset):
            sampler = loader.sampler
        else:
            batches, sampler = loader.sampler, getattr(loader.sampler, "sampler", None)
    if isinstance(epochs := getattr(batches, "_epochs", None), Epochs):
        return _lanes(epochs)
    splitters = [one for one in (batches, sampler) if hasattr(one, "num_replicas") and hasattr(one, "rank")]
    named: Any = splitters[0] if splitters else None
    ranks = checked_ranks(named.rank, named.num_replicas) if splitters else given or job_ranks()
    if batches is not None and type(batches).__iter__ is not data.BatchSampler.__iter__:
        return _counted(_batch_sizes(batches, loader.dataset), ranks)._replace(assumed=not splitters)
    own = _length(loader.dataset if isinstance(loader.dataset, data.IterableDataset) else sampler)
    samples = own * ranks.world_size
    batch_size, drop_last = (1, False) if batches is None else (batches.batch_size, batches.drop_last)
    source = _length(named.dataset) if isinstance(named, data.DistributedSampler) else samples
    epoch_sizes = _regular(samples, batch_size * ranks.world_size, drop_last, source)
    return Measured(epoch_sizes, ranks, assumed=not splitters)


def _lanes(epochs: Epochs) -> Measured:
    cursor, placement = epochs.cursor, epochs.placement
    ranks, rows = Ranks(placement.rank, placement.world_size), cursor.sampler.length
    epoch_sizes = _regular(rows, cursor.batch_size * ranks.world_size, cursor.tail == "drop", rows)
    return Measured(epoch_sizes, ranks, assumed=placement.given_size is None)


def _regular(samples: int, batch_size: int, drop_last: bool, source: int) -> EpochSizes:
    samples -= samples % batch_size if drop_last else 0
    if not samples:
        raise ConfigError(
            "The loader gives no batch, so there is nothing to log. Check its data and drop_last."
        )
    return EpochSizes(batch_size, -(-samples // batch_size), samples, source, regular=True)


def _counted(sizes: list[int], ranks: Ranks) -> Measured:
    largest, samples = max(sizes, default=1) * ranks.world_size, sum(sizes) * ranks.world_size
    if not samples or (sizes[-1] and all(size == max(sizes[0], sizes[-1]) for size in sizes[:-1])):
        return Measured(_regular(samples, largest, False, samples), ranks)
    return Measured(EpochSizes(largest, len(sizes), samples, samples, regular=False), ranks, sizes)


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except TypeError:
        raise ConfigError(
            f"A log needs the length of an epoch, and the loader's {type(sized).__name__} has none. Give it "
            "a __len__."
        ) from None


def _batch_sizes(batches: Any, dataset: Any) -> list[int]:
    """The size of each batch. It runs a copy of the batch sampler, since a pass may advance its epoch or generator."""
    length = _length(batches)
    try:
        twin = copy.deepcopy(batches, {id(dataset): dataset})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ConfigError(
            f"The batch sampler can't be copied to count its batches ({error}). Make the log from a loader "
            "of the same sizes with torch's own BatchSampler."
        ) from error
    with _same_random_numbers_after():
        return [len(batch) if np.ndim(batch) else 1 for batch in islice(twin, length)]


@contextmanager
def _same_random_numbers_after() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with sys.modules["torch"].random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
