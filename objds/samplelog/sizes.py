"""The sizes of an epoch over all ranks, and the steps that they define."""

from dataclasses import dataclass, fields
from typing import Any

from objds.config.options import whole_number
from objds.errors import ConfigError
from objds.format.entries import count, typed

MAX_STEP = 2**62


@dataclass(frozen=True)
class EpochSizes:
    batch_size: int
    n_batches_per_epoch: int
    n_samples_per_epoch: int
    n_source_samples: int
    """The number of samples before a sampler padded or cut them to fit the ranks and the batches."""
    regular: bool
    """Whether all batches but the last are full."""

    @classmethod
    def from_dict(cls, stored: Any) -> "EpochSizes":
        *sizes, regular = (stored[field.name] for field in fields(cls))
        batch_size, batches, samples, source = (count(size, 1, MAX_STEP) for size in sizes)
        if not (batches - 1) * batch_size * typed(regular, bool) < samples <= batches * batch_size:
            raise ValueError(f"{samples:,} samples don't make {batches:,} batches of {batch_size:,}")
        return cls(batch_size, batches, samples, source, regular)

    def samples_in(self, step: int) -> int:
        """The most samples that a step's batch holds."""
        full = self.n_batches_per_epoch - 1
        if self.regular and step % self.n_batches_per_epoch == full:
            return self.n_samples_per_epoch - full * self.batch_size
        return self.batch_size

    def steps(self, step_idx: Any, epoch_idx: Any, batch_idx: Any) -> range:
        """One step, or with an epoch alone all of its steps."""
        batches = self.n_batches_per_epoch
        if step_idx is not None:
            step = _index("step_idx", step_idx, MAX_STEP)
            return range(step, step + 1)
        if epoch_idx is None:
            raise ConfigError(
                "Say which step is meant: pass step_idx, or epoch_idx with or without batch_idx."
            )
        first = _index("epoch_idx", epoch_idx, MAX_STEP // batches - 1) * batches
        if batch_idx is None:
            return range(first, first + batches)
        step = first + _index("batch_idx", batch_idx, batches - 1)
        return range(step, step + 1)

    def steps_to_read(self, step_idx: Any, epoch_idx: Any, batch_idx: Any) -> range:
        """As `steps`, or every step where none is named."""
        if step_idx is None and epoch_idx is None and batch_idx is None:
            return range(MAX_STEP + 1)
        return self.steps(step_idx, epoch_idx, batch_idx)

    def require_same(self, loader: "EpochSizes", world_size: int, where: str) -> None:
        # Padding depends on the number of ranks, so the same data may give a few samples more or fewer.
        same_samples = (
            self.n_samples_per_epoch == loader.n_samples_per_epoch
            or self.n_source_samples == loader.n_source_samples
        )
        # Where batches vary in size, a rank can't know those of the others.
        unknown = world_size > 1 and not (self.regular and loader.regular)
        same_sizes = unknown or (same_samples and self.batch_size == loader.batch_size)
        if not same_sizes or self.n_batches_per_epoch != loader.n_batches_per_epoch:
            raise ConfigError(
                f"The loader disagrees with the log at {where}. Over all ranks, the log has {self}, and the "
                f"loader has {loader}. Keep the global batch and the data as they were, or start a new log."
            )

    def __str__(self) -> str:
        return (
            f"batch_size={self.batch_size}, n_samples_per_epoch={self.n_samples_per_epoch}, "
            f"n_batches_per_epoch={self.n_batches_per_epoch}"
        )


def _index(name: str, value: Any, most: int) -> int:
    is_scalar_array = getattr(value, "ndim", None) == 0
    return whole_number(name, value.item() if is_scalar_array else value, 0, most)
