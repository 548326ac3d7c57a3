"""Lightning's checkpoints in an objds store."""

import os
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.fabric.utilities.apply_func import move_data_to_device

from objds.config import DataConfig
from objds.errors import ConfigError
from objds.torch.checkpoints.api import Checkpoints
from objds.torch.checkpoints.saving import free_or_warn


class CheckpointIO(plugins.CheckpointIO):
    """Keeps what Lightning would write to files in one run's `Checkpoints`, each named by its path.

    Args:
        location: as for `Checkpoints`. `ModelCheckpoint` decides which stay.
        blocking: `False` uploads in the background.
        options: `num_worker_threads`, `single_writer` and `timeout`, as for `Checkpoints`.

    Example:
        >>> io = CheckpointIO("s3://bucket/runs/a")
        >>> Trainer(plugins=[io]).fit(model, ckpt_path=io.latest)
    """

    def __init__(
        self, location: str | os.PathLike[str] | DataConfig, *, blocking: bool = True, **options: Any
    ) -> None:
        # Lightning gathers the state, and calls this on one rank.
        self._checkpoints, self._blocking = Checkpoints(location, distributed=False, **options), blocking

    @property
    def latest(self) -> str | None:
        """The path that was saved last, for `ckpt_path=`; or `None`."""
        return next(reversed(self._names()), None)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Store `checkpoint` under the name `path`. `storage_options` are refused."""
        if storage_options is not None:
            raise ConfigError("objds takes no storage_options. Give a DataConfig as the location instead.")
        step = checkpoint.get("global_step")
        self._checkpoints._save(str(path), step if type(step) is int else 0, checkpoint, self._blocking)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The checkpoint named `path`. A bare file name stands for the last path that ends in it.

        Args:
            map_location: a device to move its tensors to.
            weights_only: ignored, since nothing is unpickled.
        """
        matches = [name for name in self._names() if str(path) in (name, os.path.basename(name))]
        checkpoint: dict[str, Any] = self._checkpoints._use(
            matches[-1] if matches else str(path), lambda load: load.values([None])[0]
        )
        if isinstance(map_location, str | torch.device):
            checkpoint = move_data_to_device(checkpoint, map_location)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        """Drop the checkpoint named `path`, and free what no other shares."""
        self._checkpoints.wait()  # The one that replaces it must be there first.
        series = self._checkpoints._series()
        series.drop(str(path))
        free_or_warn(series)

    def teardown(self) -> None:
        """Wait for a background save."""
        self._checkpoints.wait()

    def _names(self) -> list[str]:
        self._checkpoints.wait()
        return [saved.name for saved in self._checkpoints._series().update()]
