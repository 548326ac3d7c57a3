"""A run whose checkpoints are Lightning's dicts, named by paths."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch

from objds.config import DataConfig
from objds.errors import ConfigError
from objds.torch.checkpoints.api import Checkpoints
from objds.torch.checkpoints.loading import Load
from objds.torch.checkpoints.optimizers import Models
from objds.torch.checkpoints.saving import free_or_warn


class LightningRun:
    """A run's checkpoints, named by Lightning's paths. With `together`, every rank of the process group calls."""

    def __init__(
        self, location: str | os.PathLike[str] | DataConfig, blocking: bool, options: dict[str, Any]
    ) -> None:
        self._alone = Checkpoints(location, distributed=False, **options)
        self._together = Checkpoints(location, **options)
        self._blocking = blocking

    @property
    def url(self) -> str:
        return self._alone.config.url

    def names(self) -> list[str]:
        """The checkpoints' names, in the order of saving."""
        self.wait()
        return [saved.name for saved in self._alone._series().update()]

    def name_of(self, path: Any) -> str:
        matches = [name for name in self.names() if str(path) in (name, os.path.basename(name))]
        return matches[-1] if matches else str(path)

    def entries(self, name: str) -> list[str]:
        return self._alone._use(name, lambda load: load.entries, rank=0)

    def save(
        self,
        name: str,
        checkpoint: dict[str, Any],
        storage_options: Any,
        together: bool = False,
        models: Mapping[str, torch.nn.Module] | None = None,
    ) -> None:
        if storage_options is not None:
            raise ConfigError("objds takes no storage_options. Give a DataConfig as the location instead.")
        step = checkpoint.get("global_step")
        self._checkpoints(together)._save(
            name, step if type(step) is int else 0, checkpoint, self._blocking, models
        )

    def read(
        self, name: str, only: Collection[str] | None = None, without: Collection[str] = ()
    ) -> dict[str, Any]:
        """A checkpoint as rank 0 had it, which is what Lightning keeps, with sharded tensors whole."""

        def read(load: Load) -> dict[str, Any]:
            keys = [key for key in load.entries if key not in without and (only is None or key in only)]
            return dict(zip(keys, load.values(keys), strict=True))

        return self._alone._use(name, read, rank=0)

    def load(self, name: str, state: dict[str, Any], models: Models, together: bool) -> None:
        self._checkpoints(together)._use(name, lambda load: load.into(state, models))

    def generators(self, name: str, together: bool) -> dict[str, Any] | None:
        return self._checkpoints(together)._use(name, Load.generators)

    def keys_of(self, name: str, entry: str) -> set[str]:
        return self._alone._use(name, lambda load: load.keys_of(entry))

    def remove(self, name: str) -> None:
        self.wait()  # The one that replaces it must be there first.
        series = self._alone._series()
        series.drop(name)
        free_or_warn(series)

    def wait(self) -> None:
        self._alone.wait()
        self._together.wait()

    def _checkpoints(self, together: bool) -> Checkpoints:
        self.wait()
        return self._together if together else self._alone
