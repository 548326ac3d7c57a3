"""Two data-parallel ranks of two tensor-parallel processes each, on the CPU."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from objds.errors import ConfigError
from objds.torch import BatchSampler, DataLoader, Dataset
from tests.support.launches import launch
from tests.support.numbered import numbers_in, save_numbered

pytestmark = pytest.mark.slow
pytest.importorskip("torch", minversion="2.6", reason="an older one can't flatten a mesh")


@pytest.fixture
def config(folder_location):
    return save_numbered(folder_location, 48, 10)


@pytest.fixture
def expected(config):
    """Of each process."""
    return [
        numbers_in(DataLoader(Dataset(config), 4, True, rank=rank // 2, world_size=2)) for rank in range(4)
    ]


def test_a_mesh_gives_the_rank(config, expected):
    def run(rank):
        torch.distributed.init_process_group("gloo")
        mesh, dataset = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Dataset(config)
        for options in ({"mesh": mesh}, {"mesh": mesh["dp"], "rank": 0}, {"mesh": "dp"}):
            with pytest.raises(ConfigError, match="mesh"):
                DataLoader(dataset, **options)
        with pytest.raises(ConfigError, match="seed is 0 and 1"):
            iter(DataLoader(dataset, 4, True, seed=rank // 2, mesh=mesh["dp"]))
        if rank % 2:  # As where one process of each replica reads for the others.
            assert list(BatchSampler(dataset, 4, True, mesh=mesh["dp"])) == expected[rank]
        assert len(DataLoader(dataset, 4, mesh=mesh["dp", "tp"]._flatten())) == 3
        return numbers_in(DataLoader(dataset, 4, True, mesh=mesh["dp"]))

    assert launch(4, run) == expected


def test_accelerate_gives_the_rank(config, expected):
    import accelerate

    def run(_):
        accelerator = accelerate.Accelerator(cpu=True)
        # Accelerate takes a parallelism_config only on accelerators. This is what it does with one.
        parallelism = accelerate.ParallelismConfig(dp_shard_size=2, tp_size=2)
        accelerator.state.device_mesh = parallelism.get_device_mesh("cpu")
        ours, theirs = (kind(Dataset(config), 4) for kind in (DataLoader, torch.utils.data.DataLoader))
        assert len(ours) == len(theirs) == 12
        assert numbers_in(accelerator.prepare(ours)) == numbers_in(accelerator.prepare(theirs))
        return numbers_in(accelerator.prepare(DataLoader(Dataset(config), 4, True)))

    assert launch(4, run) == expected


@pytest.mark.filterwarnings("ignore")
def test_lightning_gives_the_rank_also_after_a_resume(config, expected, tmp_path):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.seen = torch.nn.Linear(8, 2), []

        def configure_model(self):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            self.seen += numbers_in([batch])
            return self.layer(batch[1] / 255).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(checkpoint=None):
        loader = DataLoader(Dataset(config), 4, True)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=4,
            strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2),
            plugins=[lightning.fabric.plugins.environments.TorchElasticEnvironment()],
            max_epochs=1,
            callbacks=[
                lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
            ],
            **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
        )
        trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
        assert len(loader) == trainer.num_training_batches == 6
        return model.seen, model.layer.weight.full_tensor().tolist()

    whole = launch(4, lambda _: fit())
    assert [seen for seen, _ in whole] == expected
    assert launch(4, lambda _: fit(tmp_path / "step=4.ckpt")) == [
        (seen[4:], weights) for seen, weights in whole
    ]


def test_fabric_gives_the_rank_and_keeps_a_loaded_state(config, expected):
    import lightning
    from lightning.fabric.strategies import ModelParallelStrategy

    def run(rank):
        strategy = ModelParallelStrategy(lambda model, _: model, data_parallel_size=2, tensor_parallel_size=2)
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=4)
        fabric.launch()
        loader = DataLoader(Dataset(config), 4, True)
        wrapped = fabric.setup_dataloaders(loader)
        first, second = numbers_in(wrapped), iter(wrapped)
        next(second)
        resumed = DataLoader(Dataset(config), 4, True)
        resumed.load_state_dict(loader.state_dict())
        assert numbers_in(fabric.setup_dataloaders(resumed)) == numbers_in(second)
        return first

    assert launch(4, run) == expected
