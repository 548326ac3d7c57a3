"""Objects that give a state and take one back: modules, optimizers, loaders, random generators."""

import random
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from objds.errors import DataError

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_GENERATOR = {"class": "generator"}


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    about: dict[str, Any] | None = None
    """What a load must know of the object, and the state doesn't show."""

    @property
    def is_generator(self) -> bool:
        return self.about == _GENERATOR


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, nn.Module):
        return _of_module(value)
    if isinstance(value, torch.optim.Optimizer):
        return _of_optimizer(value)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return Stateful(value.state_dict, value.load_state_dict, {"class": type(value).__name__})
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state, _GENERATOR)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate, _GENERATOR)
    if isinstance(value, np.random.RandomState):
        return Stateful(lambda: value.get_state(legacy=False), value.set_state, _GENERATOR)
    if isinstance(value, np.random.Generator):
        source = value.bit_generator
        return Stateful(lambda: source.state, lambda state: setattr(source, "state", state), _GENERATOR)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type):
        return Stateful(value.state_dict, value.load_state_dict)
    return None


def plain_name(name: str) -> str:
    """A parameter's name without the parts that `torch.compile`, FSDP and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._modules["_orig_mod"] or module) if "_orig_mod" in module._modules else module


def buffer_slots(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Each buffer that is saved, also if it is still None: the submodule that has it, and its name there."""
    return {
        plain_name(f"{prefix}.{name}" if prefix else name): (owner, name)
        for prefix, owner in unwrapped(module).named_modules(remove_duplicate=False)
        for name in owner._buffers
        if name not in owner._non_persistent_buffers_set
    }


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a wrapper of Lightning or Accelerate."""
    return getattr(optimizer, "optimizer", optimizer)


def partitioned(optimizer: Any) -> Any:
    """The `ZeroRedundancyOptimizer` that this is, if it is one. Each rank has the state of some parameters."""
    inner = inner_optimizer(optimizer)
    return inner if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(inner).__mro__) else None


def _of_module(wrapped: nn.Module) -> Stateful:
    """A module's state under the bare model's names, so that it loads with any wrappers or none."""
    module = unwrapped(wrapped)

    def get() -> dict[str, Any]:
        return {plain_name(name): one for name, one in module.state_dict().items()}

    def put(state: dict[str, Any]) -> None:
        own = module.state_dict()
        names = {plain_name(name): name for name in own}
        renamed: Any = OrderedDict((names.get(name, name), one) for name, one in state.items())
        renamed._metadata = getattr(own, "_metadata", None)
        module.load_state_dict(renamed)

    return Stateful(get, put, {"class": "module", "buffers": list(buffer_slots(module))})


def _of_optimizer(optimizer: Any) -> Stateful:
    shapes = [
        [None if nn.parameter.is_lazy(one) else list(one.shape) for one in group["params"]]
        for group in optimizer.param_groups
    ]
    if (zero := partitioned(optimizer)) is None:
        about = {"class": type(inner_optimizer(optimizer)).__name__, "parameters": shapes}
        return Stateful(optimizer.state_dict, optimizer.load_state_dict, about)
    if zero._overlap_with_ddp:
        raise DataError(
            "A ZeroRedundancyOptimizer with overlap_with_ddp has no state to reach. Turn that off."
        )
    parameters = [one for group in zero.param_groups for one in group["params"]]

    def get() -> dict[str, Any]:
        """This rank's part of the state. The optimizer's `state_dict()` would need a collective that pickles it all."""
        own = zero.optim.state
        state = {position: own[one] for position, one in enumerate(parameters) if one in own}
        return {**torch.optim.Optimizer.state_dict(zero), "state": state}

    def put(state: dict[str, Any]) -> None:
        zero.optim.state.clear()
        zero.load_state_dict(state)

    return Stateful(get, put, {"class": type(zero.optim).__name__, "parameters": shapes})


def global_generators() -> dict[str, Any]:
    generators = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False)}
    generators["python"] = random.getstate()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        generators["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        generators["mps"] = torch.mps.get_rng_state()
    return generators


def set_global_generators(generators: dict[str, Any] | None) -> None:
    if generators is None:  # A rank that was added keeps its own.
        return
    torch.set_rng_state(generators["torch"])
    np.random.set_state(generators["numpy"])
    random.setstate(generators["python"])
    if "cuda" in generators and torch.cuda.is_available():
        torch.cuda.set_rng_state(generators["cuda"])
    if "mps" in generators and torch.backends.mps.is_available():
        torch.mps.set_rng_state(generators["mps"])
