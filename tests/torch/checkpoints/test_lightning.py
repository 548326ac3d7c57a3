import pytest
import torch

from objds import DataConfig
from objds.torch import Checkpoints, DataLoader, Dataset
from tests.support.checkpoints import frozen
from tests.support.numbered import save_numbered


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_trainer_saves_prunes_and_resumes(s3_location, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from objds.torch.lightning import CheckpointIO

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
        callback = ModelCheckpoint(tmp_path / "unused", save_last=True)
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
