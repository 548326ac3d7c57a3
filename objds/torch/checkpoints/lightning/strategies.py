"""How each kind of strategy has its weights and optimizers, and so how they are saved and loaded."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.distributed import fsdp
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from objds.errors import SchemaError
from objds.torch.checkpoints.lightning.run import LightningRun
from objds.torch.checkpoints.optimizers import MismatchError, Models, Names, matched
from objds.torch.checkpoints.stateful import inner_optimizer, stateful

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"
_NAMES = "optimizer_parameter_names"
"""Our own entry: for each optimizer, its parameters' names by group."""


class StrategyAdapter(ABC):
    def __init__(self, strategy: Any, run: LightningRun) -> None:
        self._strategy, self._run = strategy, run

    @abstractmethod
    def to_save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of the checkpoint."""

    @abstractmethod
    def load(self, name: str, is_fitting: bool, together: bool) -> dict[str, Any]:
        """Loads what the strategy would load itself, and gives the rest."""

    def optimizer_state(self, optimizer: Any) -> Any:
        return type(self._strategy).optimizer_state(self._strategy, optimizer)

    def load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        type(self._strategy).load_optimizer_state_dict(self._strategy, checkpoint)

    @property
    def _module(self) -> Any:
        return self._strategy.lightning_module

    def _names(self, optimizer: Any) -> Names:
        return Names.of(optimizer, {"": self._module})

    def _with_names(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if _OPTIMIZERS not in checkpoint:
            return checkpoint
        return checkpoint | {_NAMES: [self._names(one).to_save() for one in self._strategy.optimizers]}


class Replicated(StrategyAdapter):
    """One device, or DDP. Other ranks than 0 add only their generators."""

    def to_save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self._strategy.is_global_zero:
            return self._with_names(checkpoint)
        return {"global_step": checkpoint.get("global_step")}

    def load(self, name: str, is_fitting: bool, together: bool) -> dict[str, Any]:
        return self._run.read(name)

    def load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        pairs = zip(self._strategy.optimizers, _optimizers_in(checkpoint), strict=False)
        states = [self._in_our_order(optimizer, *saved) for optimizer, saved in pairs]
        super().load_optimizers(checkpoint | {_OPTIMIZERS: states})

    def _in_our_order(self, optimizer: Any, state: dict[str, Any], names: Any) -> dict[str, Any]:
        if names is None or list(map(len, names)) != [len(one["params"]) for one in optimizer.param_groups]:
            return state  # torch says what doesn't fit.
        try:
            positions = matched(self._names(optimizer), names)
        except MismatchError as error:
            raise SchemaError(
                f"The checkpoint doesn't fit: its {type(optimizer).__name__} {error}."
            ) from None
        keys = [key for group in state["param_groups"] for key in group["params"]]
        return _rekeyed(state, {keys[old]: new for new, old in enumerate(chain(*positions))})


class Sharded(StrategyAdapter):
    """`ModelParallelStrategy`: DTensors, of which each rank moves its own shards."""

    def to_save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return self._with_names(checkpoint)

    def optimizer_state(self, optimizer: Any) -> Any:
        return inner_optimizer(optimizer)  # `Checkpoints` takes the optimizer itself.

    def load(self, name: str, is_fitting: bool, together: bool) -> dict[str, Any]:
        state: dict[str, Any] = {_WEIGHTS: self._module}
        if not self._module.strict_loading:
            holder, saved = stateful(self._module), self._run.keys_of(name, _WEIGHTS)
            assert holder is not None
            state = {f"{_WEIGHTS}.{key}": one for key, one in holder.get().items() if key in saved}
        if is_fitting and _OPTIMIZERS in self._run.entries(name):
            state[_OPTIMIZERS] = list(self._strategy.optimizers)
        self._run.load(name, state, Models({_WEIGHTS: self._module}), together)
        return self._run.read(name, without=(_WEIGHTS, _OPTIMIZERS))


class Flattened(StrategyAdapter):
    """`FSDPStrategy`. Its flat parameters are filled from whole tensors, which each rank reads."""

    def to_save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self._is_sharded:
            parts = {key: checkpoint[key] for key in (_WEIGHTS, _OPTIMIZERS) if key in checkpoint}
            return checkpoint | dict(apply_to_collection(parts, ShardedTensor, _as_dtensor))
        return checkpoint if self._strategy.is_global_zero else {"global_step": checkpoint.get("global_step")}

    def optimizer_state(self, optimizer: Any) -> Any:
        """An optimizer's state, keyed by parameter name where Lightning's own would be by position."""
        if self._is_sharded:
            return super().optimizer_state(optimizer)
        with self._whole_tensors(rank0_only=True):
            return FSDP.optim_state_dict(self._strategy.model, inner_optimizer(optimizer))

    def load(self, name: str, is_fitting: bool, together: bool) -> dict[str, Any]:
        checkpoint = self._run.read(name, without=() if is_fitting else [_OPTIMIZERS])
        model, optimizers, states = (
            self._strategy.model,
            self._strategy.optimizers,
            _optimizers_in(checkpoint),
        )
        if states and len(states) != len(optimizers):
            raise SchemaError(
                f"Checkpoint {name} has {len(states)} optimizers, and the model {len(optimizers)}."
            )
        with self._whole_tensors(rank0_only=False):
            model.load_state_dict(checkpoint.pop(_WEIGHTS), strict=self._module.strict_loading)
            for optimizer, (state, names) in zip(optimizers, states, strict=False):
                if names is None:
                    state = FSDP.rekey_optim_state_dict(state, fsdp.OptimStateKeyType.PARAM_NAME, model)
                else:
                    keys = (key for group in state["param_groups"] for key in group["params"])
                    state = _rekeyed(state, dict(zip(keys, chain(*names), strict=True)))
                optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))
        return checkpoint

    @property
    def _is_sharded(self) -> bool:
        return bool(self._strategy._state_dict_type == "sharded")

    def _whole_tensors(self, rank0_only: bool) -> AbstractContextManager[Any]:
        offloads = self._strategy.root_device.type != "cpu"  # From the CPU, torch would read freed memory.
        return FSDP.state_dict_type(
            self._strategy.model,
            fsdp.StateDictType.FULL_STATE_DICT,
            fsdp.FullStateDictConfig(offload_to_cpu=offloads, rank0_only=rank0_only),
            fsdp.FullOptimStateDictConfig(offload_to_cpu=offloads, rank0_only=rank0_only),
        )


def _optimizers_in(checkpoint: dict[str, Any]) -> list[tuple[dict[str, Any], Any]]:
    """Each saved optimizer's state, and its parameters' names by group (None if they aren't known)."""
    found, stored = [], dict(enumerate(checkpoint.get(_NAMES, ())))
    for place, state in enumerate(checkpoint.get(_OPTIMIZERS, ())):
        keys = [group["params"] for group in state.get("param_groups", ())]
        names = keys if all(isinstance(key, str) for key in chain(*keys)) else stored.get(place, [])
        # `on_load_checkpoint` may have changed the groups.
        found.append((state, names if keys and list(map(len, names)) == list(map(len, keys)) else None))
    return found


def _rekeyed(state: dict[str, Any], new_keys: dict[Any, Any]) -> dict[str, Any]:
    groups = []
    for group in state["param_groups"]:
        keys = [new_keys[key] for key in group["params"]]
        settings = {key: value for key, value in group.items() if key != "param_names"}
        groups.append(settings | {"params": sorted(keys)})
    moments = {new_keys.get(key, key): value for key, value in state["state"].items()}
    return state | {"state": moments, "param_groups": groups}


def _as_dtensor(tensor: Any) -> torch.Tensor:
    """A sharded tensor as a DTensor. FSDP cuts it into even runs of rows, as `Shard(0)` does."""
    # The public module has these only from torch 2.5 on.
    from torch.distributed._tensor import DTensor, Shard  # type: ignore[attr-defined]
    from torch.distributed.device_mesh import DeviceMesh

    shape, shards = tensor.size(), tensor.local_shards()
    local = shards[0].tensor.cpu() if shards else torch.empty(0, *shape[1:], dtype=tensor.dtype)
    mesh = DeviceMesh.from_group(tensor._process_group, "cpu")
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [Shard(0)], run_check=False, shape=shape, stride=stride)
