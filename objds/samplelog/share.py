"""One rank's share of each batch: how many rows it may save, and how its epoch is cut."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from objds.errors import ConfigError, DataError
from objds.samplelog.loaders import Measured
from objds.samplelog.ranks import Ranks, job_ranks
from objds.samplelog.sizes import EpochSizes


@dataclass(frozen=True)
class Share:
    epoch_sizes: EpochSizes
    ranks: Ranks
    own_batches: list[int] | None = None

    def require_fit(self, rows: int, step: int) -> None:
        if rows > self._most(step):
            epoch, batch = divmod(step, self.epoch_sizes.n_batches_per_epoch)
            raise DataError(
                f"Step {step} (epoch {epoch}, batch {batch}) holds at most {self._most(step)} rows"
                f"{self._for_rank}, and {rows} were given. Save one batch at a time, or a whole epoch with "
                "epoch_idx alone. Nothing was saved."
            )

    def cut_epoch(self, rows: int) -> list[slice]:
        """The rows of each batch, out of this rank's rows of a whole epoch."""
        epoch_sizes, world_size = self.epoch_sizes, self.ranks.world_size
        if self.own_batches is None and (not epoch_sizes.regular or epoch_sizes.batch_size % world_size):
            raise DataError(
                f"Without its loader, the log can't tell where batches end{self._for_rank}. Open it with the "
                "loader, or save batch by batch. Nothing was saved."
            )
        sizes = self.own_batches or list(map(self._most, range(epoch_sizes.n_batches_per_epoch)))
        # A last batch that doesn't divide by the ranks leaves some of them a row short.
        spare = self.own_batches is None and world_size > 1
        if not sum(sizes) - spare <= rows <= sum(sizes):
            raise DataError(
                f"An epoch has {sum(sizes)} rows{self._for_rank}, and {rows} were given. For one batch, pass "
                "batch_idx or step_idx too. Nothing was saved."
            )
        return [slice(start, min(stop, rows)) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _most(self, step: int) -> int:
        return -(-self.epoch_sizes.samples_in(step) // self.ranks.world_size)

    @property
    def _for_rank(self) -> str:
        return f" for rank {self.ranks.rank} of {self.ranks.world_size}" if self.ranks.world_size > 1 else ""


def find_share(stored: EpochSizes, measured: Measured | None, given: Ranks | None) -> Share:
    if measured is None:
        return Share(stored, given or job_ranks())
    if given is None and measured.assumed and (now := job_ranks()) != measured.ranks:
        # Left alone, every rank would save as rank 0 and replace the others' rows.
        raise ConfigError(
            f"The log measured its loader as rank {measured.ranks.rank} of {measured.ranks.world_size}, and this "
            f"process is now rank {now.rank} of {now.world_size}. Open the log in each rank, after the process "
            "group has started."
        )
    if given is None or given == measured.ranks:
        return Share(measured.epoch_sizes, measured.ranks, measured.own_batches)
    return Share(measured.epoch_sizes, given)
