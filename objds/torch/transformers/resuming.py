"""Keeps the loader's state in each checkpoint, and counts a resumed run's steps and epochs from it.

Transformers works out its place from the number of steps, which holds only for the same ranks and rows.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from objds.errors import ConfigError
from objds.torch.transformers.base import TrainerPart
from objds.torch.transformers.loader import BatchLoader

STATE_FILE = "objds_loader.json"


class Resuming(TrainerPart):
    _checkpoint: str | None = None
    """The checkpoint that this run resumed from."""
    _loader: BatchLoader | None = None
    _resumed_epoch: int | None = None
    _before_step: tuple[int, dict[str, Any]] | None = None
    """The latest step's number and first state, for a checkpoint that a signal asks for in the middle of it."""
    _has_generators = False

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        self._loader = self._resumed_epoch = self._before_step = None
        self._has_generators = False
        return super()._inner_training_loop(batch_size, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, updates, *counts, max_steps = super().set_initial_training_values(args, dataloader)
        self._loader = loader = dataloader if isinstance(dataloader, BatchLoader) else None
        if loader is not None and self._checkpoint is not None and not args.ignore_data_skip:
            saved = _read_state(self._checkpoint)
            loader.load_state_dict(saved["loader"])
            self._resumed_epoch = epoch = loader.state_dict()["epoch"]
            left = math.ceil(loader._order._steps_left() / args.gradient_accumulation_steps)
            # How many more steps lie before the end of this epoch than with today's ranks and rows from the start.
            extra = saved["global_step"] + left - (epoch + 1) * updates
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - extra) / updates)
            else:
                max_steps += extra
            if saved["global_step"] >= max_steps:
                epochs = min(epochs, epoch)
        return epochs, updates, *counts, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        place = super()._init_training_state(*args, **kwargs)
        return place if self._resumed_epoch is None else (self._resumed_epoch, 0)

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        if self._loader is not None and epoch == self._resumed_epoch:
            order, accumulated = self._loader._order, self.args.gradient_accumulation_steps
            done = math.ceil(order._epochs.upcoming.position / order._epochs.cursor.stride / accumulated)
            batches = done * accumulated + order._steps_left()
            kwargs |= {
                "steps_trained_in_current_epoch": done * accumulated,
                "steps_in_epoch": batches,
                "num_update_steps_per_epoch": math.ceil(batches / accumulated),
            }
            # Transformers would load them after the first batches, for which a collator may draw from them.
            self._load_rng_state(self._checkpoint)
            self._has_generators = True
        super()._run_epoch(epoch=epoch, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._has_generators:
            super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if dataloader is self._loader:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        if self._loader is not None:
            self._before_step = self.state.global_step, self._loader.state_dict()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None and self.args.should_save:
            step, before = self.state.global_step, self._before_step
            state = before[1] if before and before[0] == step else self._loader.state_dict()
            # First, so that it is there once the trainer's own last file is.
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps({"global_step": step, "loader": state}), "utf-8")
        super()._save_checkpoint(model, trial)


def _read_state(checkpoint: str) -> Any:
    try:
        return json.loads(Path(checkpoint, STATE_FILE).read_text("utf-8"))
    except FileNotFoundError:
        raise ConfigError(
            f"{checkpoint} has no {STATE_FILE}, so it doesn't say which rows have been seen. Set "
            "ignore_data_skip=True to go on from the start of an epoch."
        ) from None
