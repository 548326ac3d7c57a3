"""The runs in `released/e5f12ec`: one process's, two sharded ranks', and a Lightning trainer's."""

import argparse
import random
import shutil
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

from objds import DataConfig
from objds.torch import Checkpoints, DataLoader, Dataset, Mix
from tests.format.e5f12ec.files import plain
from tests.support.groups import in_group

VALUES = {
    "numbers": [1, -2.5, float("inf"), 1 + 2j, True, None, "é", b"\x00\xff"],
    "containers": [(1, 2), {3}, frozenset("a"), deque([1], 4), Counter("aab"), OrderedDict(b=1, a=2), {7: 8}],
    "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.arange(3, dtype=torch.bfloat16)],
    "numpy": [np.arange(4, dtype="u2").reshape(2, 2), np.float32(0.5)],
    "arguments": argparse.Namespace(rate=0.1),
    "path": Path("a/b"),
}
SPARSE = torch.eye(3).to_sparse()


def model():
    """It has tied weights and buffers, and two layers of one shape."""
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    layers[3].weight = layers[0].weight
    for number, parameter in enumerate(layers.parameters()):
        parameter.data.copy_(torch.linspace(-1, 1 + number, parameter.numel()).view_as(parameter))
    return layers


def training(layers, steps):
    """The state after `steps` steps, which draw no random numbers."""
    optimizer = torch.optim.AdamW(layers.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(steps):
        for number, parameter in enumerate(layers.parameters()):
            parameter.grad = torch.full_like(parameter, 1 + number + step)
        optimizer.step()
        scheduler.step()
    return {"model": layers, "optimizer": optimizer, "scheduler": scheduler}


def loaders(store):
    a, b = (Dataset(DataConfig(store, dataset_name=name), columns=["number"]) for name in "ab")
    mix = Mix({"a": a, "b": b}, weights={"a": 1, "b": 1})
    return {"loader": DataLoader(a, 8, True, lanes=4), "mix": DataLoader(mix, 8, True, lanes=4)}


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def lightning_fit(store, name, epochs):
    """Goes on from the run's last checkpoint, if it has one."""
    import lightning

    from objds.torch.lightning import CheckpointIO

    class Line(lightning.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.slope = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return (self.slope * batch[0] / 100 - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    io, line = CheckpointIO(DataConfig(store, dataset_name=name)), Line()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callback = lightning.pytorch.callbacks.ModelCheckpoint("/checkpoints")
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, plugins=[io], callbacks=callback, **quiet
    )
    trainer.fit(line, loaders(store)["loader"], ckpt_path=io.latest)
    return line.slope.item()


def write(store, scratch):
    """What unbroken runs give: the loaders' first epochs, and the trainer's weight after its second."""
    in_group(scratch, 2, lambda _: _write_sharded(store))
    running, frozen = loaders(store), torch.arange(1000.0)
    passes = [iter(loader) for loader in running.values()]
    with Checkpoints(store / "run", keep=2) as run:
        for step in (1, 2, 3):
            for batches in passes:
                next(batches)
            state = training(model(), step) | running
            seed_all(step)
            others = {"frozen": frozen, "generator": np.random.default_rng(step), "sparse": SPARSE}
            run.save(step, state | others | {"values": VALUES})
    lightning_fit(store, "run-lightning", 1)
    slope = lightning_fit(store, "unbroken", 2)
    shutil.rmtree(store / "unbroken")
    return {
        "checkpoints": {name: plain(list(one)) for name, one in loaders(store).items()},
        "lightning": slope,
    }


def _write_sharded(store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layers = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    Checkpoints(store / "run-sharded").save(2, training(layers, 2))
