"""Takes over saving and resuming from the one strategy that the plugin was given to.

A strategy calls its plugin on rank 0 or not at all, so the plugin alone can keep neither shards nor each rank's
random generators. The methods are set on that strategy object; no class of Lightning's changes.
"""

from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.strategies.strategy import Strategy as FabricStrategy
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy
from torch.utils.data import DataLoader

from objds.errors import ConfigError
from objds.torch.checkpoints.lightning.run import LightningRun
from objds.torch.checkpoints.lightning.strategies import Flattened, Replicated, Sharded, StrategyAdapter
from objds.torch.checkpoints.stateful import set_global_generators

_ADAPTERS: dict[type, type[StrategyAdapter]] = {
    Strategy: Replicated,
    ModelParallelStrategy: Sharded,
    FSDPStrategy: Flattened,
}
_HOOKS = (
    "save_checkpoint",
    "load_checkpoint",
    "optimizer_state",
    "load_optimizer_state_dict",
    "process_dataloader",
    "on_train_start",
    "teardown",
)


def attach(strategy: Any, run: LightningRun) -> None:
    if _saves_as(strategy, FabricStrategy):
        return  # Fabric's user hands over the whole state.
    adapter = next((adapter for kind, adapter in _ADAPTERS.items() if _saves_as(strategy, kind)), None)
    if adapter is None:
        raise ConfigError(
            f"{type(strategy).__name__} saves and loads checkpoints in its own way, so they would not reach "
            f"{run.url}. Give the Trainer one device, DDP, ModelParallelStrategy or FSDPStrategy, with their own "
            "save_checkpoint and load_checkpoint. Under Fabric, save with objds.torch.Checkpoints."
        )
    hooks = _Hooks(strategy, run, adapter(strategy, run))
    for name in _HOOKS:
        setattr(strategy, name, getattr(hooks, name))


def _saves_as(strategy: Any, kind: Any) -> bool:
    names = ("save_checkpoint", "load_checkpoint")
    return all(getattr(type(strategy), name) is getattr(kind, name) for name in names)


class _Hooks:
    def __init__(self, strategy: Any, run: LightningRun, adapter: StrategyAdapter) -> None:
        self._strategy, self._run, self._adapter = strategy, run, adapter
        self._resumed: tuple[dict[str, Any] | None, list[Any]] | None = None
        """The generators and the loaders' states, from their load until training starts."""

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        # A path may hold a metric that differs between ranks.
        name = self._of_rank_0(str(filepath))
        if "callbacks" not in checkpoint:  # Weights alone may be the best checkpoint.
            checkpoint["callbacks"] = {one.state_key: one.state_dict() for one in self._model_checkpoints}
        models = {"state_dict": self._strategy.lightning_module}
        self._run.save(name, self._adapter.to_save(checkpoint), storage_options, self._together, models)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        name = self._of_rank_0(self._run.name_of(checkpoint_path))
        is_fitting = self._trainer.state.fn == "fit"
        checkpoint = self._adapter.load(name, is_fitting, self._together)
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if is_fitting:
            self._resumed = self._run.generators(name, self._together), loop.get("combined_loader", [])
        return checkpoint

    def optimizer_state(self, optimizer: Any) -> Any:
        return self._adapter.optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self._adapter.load_optimizers(checkpoint)

    def process_dataloader(self, dataloader: Any) -> Any:
        """A resume may skip a validation, so starting one must not draw from the generator that dropout uses."""
        is_validation = self._trainer.state.fn == "fit" and not self._trainer.training
        if is_validation and isinstance(dataloader, DataLoader) and dataloader.generator is None:
            dataloader.generator = torch.Generator().manual_seed(torch.initial_seed())
        return type(self._strategy).process_dataloader(self._strategy, dataloader)

    def on_train_start(self) -> None:
        type(self._strategy).on_train_start(self._strategy)
        for callback in self._model_checkpoints:
            callback.file_exists = _is_taken  # type: ignore[method-assign]
            if (
                callback.save_last == "link"
            ):  # There is no file to link to, and a copy shares all its tensors.
                callback.save_last = True
        if self._resumed is None:
            return
        (generators, loader_states), self._resumed = self._resumed, None
        # Lightning has begun the pass already: with other random numbers, and if anything asked for
        # `estimated_stepping_batches`, without the loaders' states.
        loop = self._trainer.fit_loop
        if loader_states:
            loop._combined_loader._load_state_dicts(loader_states)
        for loader in loop._combined_loader.flattened:  # After an epoch's last step, that is the next one.
            _set_sampler_epoch(loader, loop.epoch_progress.current.processed)
        set_global_generators(generators)
        iter(loop._data_fetcher)

    def teardown(self) -> None:
        self._resumed = None
        type(self._strategy).teardown(self._strategy)
        self._run.wait()

    @property
    def _trainer(self) -> Any:
        return self._strategy.lightning_module.trainer

    @property
    def _model_checkpoints(self) -> list[ModelCheckpoint]:
        return [one for one in self._trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]

    @property
    def _together(self) -> bool:
        return self._strategy.world_size > 1 and dist.is_initialized()

    def _of_rank_0(self, name: str) -> str:
        return str(self._strategy.broadcast(name)) if self._together else name


def _is_taken(filepath: Any, trainer: Any) -> bool:
    """Whether a checkpoint has this name. `ModelCheckpoint` would look on the disk, and replace one that it keeps."""
    kept = (
        (*one.best_k_models, one.best_model_path, one.last_model_path)
        for one in trainer.checkpoint_callbacks
        if isinstance(one, ModelCheckpoint)
    )
    return any(filepath in paths for paths in kept)
