"""Lightning's checkpoints in an objds store."""

import os
import sys
import tempfile
from collections.abc import Collection
from typing import IO, Any

import torch
from lightning.fabric import plugins
from lightning.fabric.utilities.apply_func import move_data_to_device

from objds.config import DataConfig
from objds.errors import NotFoundError
from objds.torch.checkpoints.lightning.hooks import attach
from objds.torch.checkpoints.lightning.run import LightningRun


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
        self._run = LightningRun(location, blocking, options)

    def __bool__(self) -> bool:
        # Lightning shows a plugin neither its trainer nor its strategy, and sharded strategies never call it.
        # This test, which its connector makes once the strategy is chosen, is the only call that comes in time.
        connector = sys._getframe(1).f_locals.get("self")
        if getattr(connector, "checkpoint_io", None) is self and hasattr(connector, "strategy"):
            attach(connector.strategy, self._run)  # type: ignore[union-attr]
        return True

    @property
    def latest(self) -> str | None:
        """The path saved last that training can resume from, for `ckpt_path=`; or `None`."""
        names = self._run.names()[::-1]
        whole = (name for name in names if "optimizer_states" in self._run.entries(name))
        return next(whole, names[0] if names else None)

    @property
    def best(self) -> str:
        """The best path so far, of the first `ModelCheckpoint` that has a `monitor`.

        Example:
            >>> trainer.test(model, loader, ckpt_path=io.best)
        """
        names = self._run.names()
        for name in reversed(names):
            for state in self._run.read(name, only=["callbacks"]).get("callbacks", {}).values():
                if isinstance(state, dict) and state.get("monitor") and state.get("best_model_path") in names:
                    return str(state["best_model_path"])
        raise NotFoundError(
            f"{self._run.url} has no best checkpoint. Train with ModelCheckpoint(monitor=...), or use `latest`."
        )

    def open(self, path: Any) -> IO[bytes]:
        """A temporary file with the checkpoint named `path`, less its optimizers, for `load_from_checkpoint`.

        Example:
            >>> with io.open(io.best) as file:
            ...     model = Model.load_from_checkpoint(file)
        """
        checkpoint = self._read(path, without=["optimizer_states"])
        file = tempfile.TemporaryFile()  # noqa: SIM115
        torch.save(checkpoint, file)
        file.seek(0)
        return file

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Store `checkpoint` under the name `path`, from this process alone. `storage_options` are refused."""
        self._run.save(str(path), checkpoint, storage_options)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The checkpoint named `path`. A bare file name stands for the last path that ends in it.

        Args:
            map_location: a device to move its tensors to.
            weights_only: ignored, since nothing is unpickled.
        """
        checkpoint = self._read(path)
        if isinstance(map_location, str | torch.device):
            checkpoint = move_data_to_device(checkpoint, map_location)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        """Drop the checkpoint named `path`, and free what no other shares."""
        self._run.remove(str(path))

    def teardown(self) -> None:
        """Wait for a background save."""
        self._run.wait()

    def _read(self, path: Any, without: Collection[str] = ()) -> dict[str, Any]:
        return self._run.read(self._run.name_of(path), without=without)
