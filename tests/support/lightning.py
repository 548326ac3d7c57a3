"""A Lightning model with dropout that notes its rows, and the ways to train it."""

import os
import signal

import lightning
import torch
from lightning.pytorch import strategies
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from objds.torch import DataLoader, Dataset
from tests.support.checkpoints import frozen, noise

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self, order="abc", seed=0, zero=False, kill_at=None):
        super().__init__()
        self.save_hyperparameters("order")
        self.layers = nn.ModuleDict({name: nn.Linear(7, 7) for name in order})
        for name, layer in self.layers.items():
            layer.weight.data, layer.bias.data = (
                noise(seed + ord(name), 49).reshape(7, 7) - 0.5,
                noise(seed, 7),
            )
        self.zero, self.kill_at, self.seen = zero, kill_at, []

    def configure_model(self):
        if isinstance(self._trainer and self.trainer.strategy, strategies.ModelParallelStrategy):
            for layer in self.layers.values():
                torch.distributed.fsdp.fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        values = batch[1][:, :7] / 255
        for name in "abc":
            values = nn.functional.dropout(self.layers[name](values), 0.3, self.training)
        return (values - 1).square().mean()

    def training_step(self, batch):
        if self.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.seen.append(batch[0].tolist())
        return self.loss(batch)

    def validation_step(self, batch):
        self.loss(batch)
        self.log("distance", float(abs(self.current_epoch - 1)), batch_size=1)

    def configure_optimizers(self):
        if self.zero:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)
        else:
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_end(self):
        self.weights = frozen({name: one.cpu() for name, one in self._whole_weights().items()})

    def _whole_weights(self):
        state = self.trainer.strategy.model.state_dict()
        whole = {
            name: one.full_tensor() if hasattr(one, "placements") else one for name, one in state.items()
        }
        return {name.removeprefix("module."): one for name, one in whole.items()}


class FSDPOnAnyDevice(strategies.FSDPStrategy):
    """Lightning's wants a GPU, which torch's FSDP can do without."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    def lightning_module_state_dict(self):
        if self._state_dict_type == "sharded":
            return super().lightning_module_state_dict()
        return self.model.state_dict()  # torch crashes on offloading what is on the CPU already.


def strategy_named(name, ranks):
    wrapped = {"auto_wrap_policy": {nn.Linear}}
    return {
        "ddp": strategies.DDPStrategy,
        "zero": strategies.DDPStrategy,
        "sharded": lambda: strategies.ModelParallelStrategy(ranks, 1),
        "gathered": lambda: strategies.ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=False),
        "fsdp-full": lambda: FSDPOnAnyDevice(**wrapped),
        "fsdp-sharded": lambda: FSDPOnAnyDevice(state_dict_type="sharded", **wrapped),
    }[name]()


def fit(model, data, io, path, callbacks=(), workers=0, **options):
    """Three epochs, each with a validation. Gives the rows of each step, and the weights at the end."""
    options = {"accelerator": "cpu", "enable_checkpointing": bool(callbacks), **QUIET, **options}
    trainer = lightning.Trainer(plugins=[io], callbacks=list(callbacks), max_epochs=3, **options)
    loading = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    training = DataLoader(Dataset(data), 4, shuffle=True, **loading)
    trainer.fit(model, training, DataLoader(Dataset(data), 16, **loading), ckpt_path=path)
    return model.seen, model.weights
