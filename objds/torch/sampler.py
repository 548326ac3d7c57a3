"""The lane order as a batch sampler, for loaders other than ours."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import DistributedSampler, Sampler

from objds.errors import ConfigError
from objds.read.loading.cursor import Epoch, Feed
from objds.torch.distributed import Placement

# Another loader takes indices some steps before its workers read them, and doesn't say how many.
_UNKNOWN_PREFETCH = 16


class BatchSampler(Sampler[list[int]]):
    """Yields this rank's batches of indices, in the order of `objds.torch.DataLoader`.

    Its state counts the batches handed out. With workers that is ahead of the loop, so save the state of
    torchdata's `StatefulDataLoader`, which allows for it, rather than the sampler's.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool | Literal["global"] | None = False,
        *,
        seed: int = 0,
        lanes: int = 64,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not hasattr(getattr(dataset, "view", None), "grouped"):
            raise ConfigError(
                f"The order follows the shards of an objds dataset, and a {type(dataset).__name__} is none. "
                "For a subset use dataset.select(indices); for anything else, torch's own DataLoader."
            )
        self._feed = Feed(dataset.view, batch_size, shuffle, seed, lanes, drop_last)
        self._placement = Placement(rank, world_size)
        self._agreed = False
        self._handed_over: Iterator[list[int]] | None = None
        if cluster := self._placement.guess():
            self._feed.place(cluster)

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        return self._feed.steps(self._placement.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        return self._handed_over or self._batches()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. Naming the epoch of a state just loaded keeps its position."""
        self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._feed.load_state_dict(state_dict)
        self._agreed = False

    def _batches(self) -> Iterator[list[int]]:
        epoch = self._begin(pad=False, lead=0, lag=_UNKNOWN_PREFETCH)
        try:
            for indices in epoch.batches():
                epoch.advance()
                yield indices.tolist()
        except BaseException:
            epoch.abandon()
            raise
        epoch.finish()

    def _begin(self, pad: bool, lead: int, lag: int) -> Epoch:
        feed = self._feed
        if not self._placement.is_whole_group:
            feed.place(self._placement.alone())
        elif self._agreed:
            feed.place(feed.cluster)
        else:
            options = {"batch_size": feed.batch_size, "drop_last": feed.drop_last, "with_mask": pad}
            feed.place(self._placement.agree(feed.upcoming.to_dict() | options))
            self._agreed = True
        return feed.begin(pad, lead, lag)


class AlreadySplit(DistributedSampler[int]):
    """Our loader's `sampler`. Frameworks see from its type that they need not split the rows again."""

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches
        self.shuffle = batches._feed.upcoming.shuffle != "none"

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self._batches for index in batch)

    def __len__(self) -> int:
        """The most rows that a rank reads in an epoch."""
        feed, world_size = self._batches._feed, self._batches._placement.world_size
        return min(len(self._batches) * feed.batch_size, -(-feed.upcoming.rows // world_size))
