"""Small runs to save, and a strict comparison of what comes back."""

import numpy as np
import torch
from torch import nn

from objds import DataConfig
from objds.torch import Checkpoints


def run_at(location, name="run", **options):
    return Checkpoints(DataConfig(**location, dataset_name=name), **options)


def stored_bytes(checkpoints):
    return sum(one.size for one in checkpoints.config.store().objects("files"))


def noise(seed, count=1000):
    return torch.from_numpy(np.random.default_rng(seed).random(count, "float32"))


def training(seed, steps=0, width=8):
    """A state with tied weights and buffers, after `steps` steps."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width)
    )
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    train(state, steps, width)
    return state


def train(state, steps, width=8):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, width)).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()


def raw(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), tensor.dtype)
    return tensor.view(as_integers).numpy().tobytes()


def frozen(value):
    """Equal only for the same types and the same bits."""
    if hasattr(value, "state_dict"):
        return frozen(dict(value.state_dict()))
    if isinstance(value, torch.Tensor):
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return "tensor", str(value.dtype), tuple(value.shape), raw(value)
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value).__name__, {key: frozen(one) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value).__name__, list(map(frozen, value))
    return type(value).__name__, value if isinstance(value, set | frozenset) else repr(value)


def layers(names):
    """Layers of one shape, whose weights depend on their names alone."""
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})
    for name, layer in model.items():
        layer.weight.data = noise(ord(name), 4).reshape(2, 2)
    return model


def stepped(state):
    """After a step in which each of `layers` has another gradient."""
    state["optimizer"].zero_grad()
    sum(ord(name) * layer.weight.square().sum() for name, layer in state["model"].items()).backward()
    state["optimizer"].step()
    return state


def moments(state):
    own = getattr(state["optimizer"], "optim", state["optimizer"]).state
    return {name: frozen(own[one]) for name, one in state["model"].named_parameters() if one in own}
