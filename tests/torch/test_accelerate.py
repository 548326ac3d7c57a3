"""A script written for torch's loader, run with ours on real ranks."""

import os
import signal

import pytest
import torch

from objds.errors import ConfigError
from objds.torch import BatchSampler, DataLoader, Dataset, Mix
from tests.support.children import forked
from tests.support.launches import launch, start
from tests.support.numbered import joined, numbers_in, save_numbered

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow
ROWS = 41


@pytest.fixture
def config(folder_location):
    return save_numbered(folder_location, ROWS, 10)


def accelerator_with(accumulation=1, **options):
    loading = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=loading
    )


def test_rates_accumulation_and_metrics_are_those_of_torchs_loader(config):
    def script(kind, **options):
        accelerator, seen = accelerator_with(accumulation=3), []
        model, loader = torch.nn.Linear(8, 1), kind(Dataset(config), 4, **options)
        optimizer, steps = torch.optim.SGD(model.parameters(), 1e-6), 2 * len(loader)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
        other = accelerator.prepare(kind(Dataset(config), 4))
        for _ in range(2):
            for numbers, values in loader:
                next(
                    iter(other)
                ) if kind is DataLoader else None  # A pass that is left must not hide this one.
                with accelerator.accumulate(model):
                    accelerator.backward(model(values.float()).sum())
                    optimizer.step()
                    schedule.step()
                gathered = accelerator.gather_for_metrics(numbers).tolist()
                seen.append((schedule.get_last_lr(), accelerator.sync_gradients, len(numbers), gathered))
        return steps, len(loader), loader.total_batch_size, seen

    def run(_):
        for options in ({}, {"drop_last": True}):
            assert script(DataLoader, **options) == script(torch.utils.data.DataLoader, **options)
        accelerator = accelerator_with()
        dataset = Dataset(config)
        for source in (dataset, Mix({"a": dataset.select(range(20)), "b": dataset.select(range(20, ROWS))})):
            loader = accelerator.prepare(DataLoader(source, 4, shuffle=True))
            rows = joined(accelerator.gather_for_metrics(numbers).tolist() for numbers, _ in loader)
            assert sorted(rows) == list(range(ROWS))
        loader = accelerator.prepare(DataLoader(dataset, 4, with_mask=True))
        assert sum(accelerator.gather(mask).sum() for _, mask in loader) == ROWS

    launch(3, run)


def test_what_would_go_wrong_is_refused(config):
    def run(_):
        early = DataLoader(Dataset(config), 4)
        assert len(early) == 6
        accelerator = accelerator_with()
        with pytest.raises(ConfigError, match="2 times too fast"):
            accelerator.prepare(early)
        loader = DataLoader(Dataset(config), 4, drop_last=True)
        assert len(list(loader)) == 5 and len(loader) == 10
        with pytest.raises(ConfigError, match="Prepare this loader"):
            iter(loader)
        with pytest.raises(ConfigError, match="split_batches"):
            accelerator_with(split_batches=True).prepare(loader)
        with pytest.raises(ConfigError, match=r"accelerator\.prepare"):
            accelerate.data_loader.prepare_data_loader(loader)
        assert len(list(accelerator.prepare(loader))) == len(loader) == 5
        assert len(DataLoader(Dataset(config), 4, rank=0, world_size=2)) == 6

        def stock(**options):
            sampler = BatchSampler(dataset := Dataset(config), 4, drop_last=True, **options)
            return accelerator_with(even_batches=False).prepare(
                torch.utils.data.DataLoader(dataset, batch_sampler=sampler)
            )

        with pytest.raises(ConfigError, match="a second time"):
            list(stock())
        return joined(numbers_in(stock(rank=0, world_size=1)))

    assert sorted(joined(launch(2, run))) == list(range(40))


@pytest.mark.parametrize("workers", [0, 1])
def test_skip_first_batches_keeps_every_stage_and_reads_no_skipped_row(config, workers):
    read = []

    def shifted(batch, rng):
        read.append(batch[0].tolist())
        return batch[0] + rng.integers(1000)

    def make():
        return DataLoader(
            Dataset(config), 4, True, batch_transform=shifted, with_mask=True, **forked(workers)
        )

    def run(_):
        whole = [(values.tolist(), mask.tolist()) for values, mask in make()]
        read.clear()
        rest = accelerate.skip_first_batches(loader := make(), 3)
        assert (len(rest), len(rest.dataset)) == (8, ROWS)
        batches = iter(rest)
        first = next(batches)
        assert loader.state_dict()["position"] == 16
        assert [(values.tolist(), mask.tolist()) for values, mask in [first, *batches]] == whole[3:]
        assert len(read) == 8 and loader.state_dict()["epoch"] == 1
        assert not list(accelerate.skip_first_batches(make(), 11))

    launch(1, run)


@pytest.mark.parametrize("killed_at", [8, 12], ids=["mid-epoch", "last step"])
@pytest.mark.parametrize("stateful", [False, True], ids=["skipping", "stateful"])
def test_a_killed_run_resumes_to_the_same_rows_and_weights(config, tmp_path, stateful, killed_at):
    def train(step=0, kill=False):
        accelerator, seen = accelerator_with(use_stateful_dataloader=stateful), []
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1))
        optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(Dataset(config), 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if step:
            accelerator.load_state(tmp_path / "state")
        for _ in range(step // len(loader), 3):
            skipped = 0 if stateful else step % len(loader)
            for numbers, values in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
                accelerator.backward(model(values.float()).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                seen.append(accelerator.gather_for_metrics(numbers).tolist())
                if (step := step + 1) == killed_at and kill:
                    accelerator.save_state(tmp_path / "state")
                    accelerator.wait_for_everyone()
                    os.kill(os.getpid(), signal.SIGKILL)
        return seen, [one.tolist() for one in model.parameters()]

    rows, weights = launch(2, lambda _: train())[0]
    for child in start(2, lambda _: train(kill=True)):
        with child:
            assert child.done(100)
    assert launch(2, lambda _: train(killed_at))[0] == (rows[killed_at:], weights)


def test_batches_arrive_on_the_accelerators_device(config):
    def run(_):
        os.environ["ACCELERATE_TORCH_DEVICE"] = "meta"
        accelerator = accelerate.Accelerator()
        loader = accelerator.prepare(DataLoader(Dataset(config), 4))
        assert (
            next(iter(loader))[0].is_meta and next(iter(accelerator.skip_first_batches(loader, 2)))[0].is_meta
        )
        unmoved = accelerator.prepare(DataLoader(Dataset(config), 4), device_placement=[False])
        assert next(iter(unmoved))[0].is_cpu

    launch(1, run)
