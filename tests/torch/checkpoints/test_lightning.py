"""Real trainers, on one rank and on two, against runs that were never stopped."""

import os

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint

from objds import DataConfig
from objds.errors import ConfigError, NotFoundError
from objds.torch import Checkpoints, DataLoader, Dataset
from objds.torch.lightning import CheckpointIO
from tests.support.checkpoints import frozen, run_at
from tests.support.groups import in_group
from tests.support.lightning import QUIET, Model, fit, strategy_named
from tests.support.numbered import save_numbered

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def io_at(location, name, **options):
    return CheckpointIO(DataConfig(**location, dataset_name=name), **options)


def test_a_trainer_saves_prunes_and_resumes(s3_location, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

        def training_step(self, batch):
            return (self.layers(batch[0].float()[:, None]) - 3).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    data = save_numbered(s3_location, 32, 8)

    def fit(name, epochs, seed):
        torch.manual_seed(seed)
        io, model = CheckpointIO(DataConfig(**s3_location, dataset_name=name), blocking=seed == 0), Model()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        callback = ModelCheckpoint(tmp_path / "unused", save_last="link" if seed else True)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, plugins=[io], callbacks=callback, **quiet
        )
        trainer.fit(model, DataLoader(Dataset(data), 8, shuffle=True), ckpt_path=io.latest)
        return model, io

    fit("resumed", 2, seed=0)
    model, io = fit("resumed", 4, seed=1)
    assert frozen(model) == frozen(fit("unbroken", 4, seed=0)[0])
    assert Checkpoints(DataConfig(**s3_location, dataset_name="resumed")).steps == [16, 16]
    last = io.load_checkpoint("last.ckpt", map_location="cpu")
    assert last["hyper_parameters"] == {"rate": 0.01} and frozen(dict(last["state_dict"])) == frozen(model)
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ({"every_n_train_steps": 2}, {"workers": 1}),
        ({"save_on_train_epoch_end": True}, {"workers": 1}),
        ({"save_on_train_epoch_end": False}, {"workers": 1, "val_check_interval": 2}),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}),
    ],
    ids=["steps", "epochs", "validations", "accumulation"],
)
def test_dropout_resumes_from_each_checkpoint(folder_location, tmp_path, saved, options):
    data, io = save_numbered(folder_location, 16, 2), io_at(folder_location, "run")
    callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saved)
    rows, weights = fit(Model(), data, io, None, [callback], **options)
    batches_a_step = options.get("accumulate_grad_batches", 1)
    steps = [step for step in run_at(folder_location).steps if step * batches_a_step <= 8]
    assert len(rows) == 12 and len(steps) > 1
    for step in steps:
        torch.manual_seed(step)
        resumed = fit(Model("cab", seed=9), data, io, f"step={step}.ckpt", **options)
        assert resumed == (rows[step * batches_a_step :], weights), step


def on_ranks(count, folder, work):
    def launched(rank):
        os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(count))
        torch.set_num_threads(1)
        return work(rank)

    folder.mkdir()
    return in_group(folder, count, launched)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "sharded", "gathered", "fsdp-full", "fsdp-sharded"])
def test_two_ranks_are_killed_and_resume(s3_location, tmp_path, strategy):
    if strategy in ("sharded", "gathered"):
        pytest.importorskip("torch", minversion="2.6", reason="fully_shard is not public before")
    data = save_numbered(s3_location, 32, 4)

    def train(name, seed, rank, **model):
        torch.manual_seed(seed + rank)
        io = io_at(s3_location, name, blocking=name != "unbroken")
        callback = ModelCheckpoint(tmp_path / "unused", every_n_train_steps=3)
        model = Model(seed=seed, zero=strategy == "zero", **model)
        return fit(model, data, io, io.latest, [callback], strategy=strategy_named(strategy, 2), devices=2)

    with pytest.raises(EOFError):
        on_ranks(2, tmp_path / "first", lambda rank: train("run", 0, rank, kill_at=8))
    assert run_at(s3_location).steps == [6]
    ranks = on_ranks(
        2, tmp_path / "second", lambda rank: (train("unbroken", 0, rank), train("run", 9, rank, order="cab"))
    )
    for (rows, weights), resumed in ranks:
        assert resumed == (rows[6:], weights)
    assert sorted(row for (rows, _), _ in ranks for batch in rows[:4] for row in batch) == list(range(32))
    assert not (tmp_path / "unused").exists()

    io = io_at(s3_location, "run")
    with io.open(io.latest) as file:
        assert frozen(Model.load_from_checkpoint(file)) == weights
    assert frozen(dict(run_at(s3_location).read("state_dict"))) == weights


def test_validation_with_a_mask_counts_each_row_once(folder_location, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def validation_step(self, batch):
            (numbers, _), mask = batch
            self.mean.update(numbers.float(), weight=mask)
            self.log("mean", self.mean)

    def validate(rank):
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **QUIET)
        return trainer.validate(Model(), DataLoader(Dataset(data), 5, with_mask=True), verbose=False)

    data = save_numbered(folder_location, 21, 4)
    assert on_ranks(2, tmp_path / "ranks", validate) == [[{"mean": 10}]] * 2


def test_the_best_checkpoint_outlives_others_of_its_name(folder_location, tmp_path):
    data, io = save_numbered(folder_location, 16, 2), io_at(folder_location, "run")
    assert io.latest is None
    with pytest.raises(NotFoundError, match="monitor"):
        io.best  # noqa: B018
    callbacks = [
        ModelCheckpoint(tmp_path),
        ModelCheckpoint(tmp_path, monitor="distance", save_weights_only=True),
    ]
    fit(Model(), data, io, None, callbacks)
    assert (io.latest, io.best) == tuple(one.best_model_path for one in callbacks)
    with io.open(io.best) as file:
        model = Model.load_from_checkpoint(file)
    best = io.load_checkpoint(io.best)
    assert best["epoch"] == 1 and frozen(model) == frozen(dict(best["state_dict"]))


def test_a_strategy_that_would_pass_the_plugin_by_is_refused(folder_location):
    class OnDisk(lightning.pytorch.strategies.SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            torch.save(checkpoint, filepath)

    io = io_at(folder_location, "run")
    with pytest.raises(ConfigError, match="OnDisk saves and loads checkpoints in its own way"):
        lightning.Trainer(strategy=OnDisk(), plugins=[io], accelerator="cpu", **QUIET)
    with pytest.raises(ConfigError, match="OnDisk"):
        lightning.Trainer(strategy=OnDisk(checkpoint_io=io), accelerator="cpu", **QUIET)
