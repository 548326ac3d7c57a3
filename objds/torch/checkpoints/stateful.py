"""Objects that give a state and take one back: modules, optimizers, loaders, random generators."""

import random
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

_COMPILED = "_orig_mod."


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    about: dict[str, Any] | None = None
    """What must be the same in the object that loads the state, and which the state doesn't show."""


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, nn.Module):
        return _of_module(value)
    if isinstance(value, torch.optim.Optimizer):
        inner = getattr(value, "optimizer", value)  # Lightning and Accelerate wrap it.
        shapes = [[list(one.shape) for one in group["params"]] for group in value.param_groups]
        about = {"class": type(inner).__name__, "parameters": shapes}
        return Stateful(value.state_dict, value.load_state_dict, about)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return Stateful(value.state_dict, value.load_state_dict, {"class": type(value).__name__})
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Stateful(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        source = value.bit_generator
        return Stateful(lambda: source.state, lambda state: setattr(source, "state", state))
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type):
        return Stateful(value.state_dict, value.load_state_dict)
    return None


def plain_name(name: str) -> str:
    """Without what `torch.compile` puts into it."""
    return name.replace(_COMPILED, "")


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._modules["_orig_mod"] or module) if "_orig_mod" in module._modules else module


def _of_module(wrapped: nn.Module) -> Stateful:
    """Names are those of the bare model, so that it loads with any wrappers or none."""
    module = unwrapped(wrapped)

    def put(state: dict[str, Any]) -> None:
        own = module.state_dict()
        renamed: Any = OrderedDict((name, state[plain_name(name)]) for name in own)
        renamed._metadata = getattr(own, "_metadata", None)
        module.load_state_dict(renamed)

    return Stateful(lambda: {plain_name(name): one for name, one in module.state_dict().items()}, put)


def global_generators() -> dict[str, Any]:
    generators = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False)}
    generators["python"] = random.getstate()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        generators["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        generators["mps"] = torch.mps.get_rng_state()
    return generators


def set_global_generators(generators: dict[str, Any]) -> None:
    torch.set_rng_state(generators["torch"])
    np.random.set_state(generators["numpy"])
    random.setstate(generators["python"])
    if "cuda" in generators and torch.cuda.is_available():
        torch.cuda.set_rng_state(generators["cuda"])
    if "mps" in generators and torch.backends.mps.is_available():
        torch.mps.set_rng_state(generators["mps"])
