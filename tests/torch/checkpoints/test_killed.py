"""A run that is killed again and again ends with the weights of one that never was."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn

from objds.maintain.verify import verify_dataset
from objds.torch import DataLoader, Dataset, Mix
from tests.support.checkpoints import frozen, run_at
from tests.support.children import Child
from tests.support.numbered import save_numbered

EPOCHS = 4
SEEDS = range(int(os.environ.get("OBJDS_KILL_SEEDS", "1")))


def augment(row, rng):
    return (row[1].float() / 255 + torch.from_numpy(rng.normal(size=8)).float()), row[0] % 3


def train(sources, location, workers, dies_at=None):
    """Nothing in here knows whether it is a first start. `dies_at` counts this process's steps."""
    torch.set_num_threads(1)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    a, b = (Dataset(source, transform=augment) for source in sources)
    loader = DataLoader(
        Mix({"a": a, "b": b}, weights={"a": 0.6, "b": 0.4}, length=64), 8, shuffle=True, **workers
    )
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with run_at(location, keep=2) as checkpoints:
        step = first = checkpoints.load(state) or 0
        for _ in range(loader.state_dict()["epoch"], EPOCHS):
            for values, labels in loader:
                optimizer.zero_grad()
                scaled = values * random.uniform(0.9, 1.1) + np.random.normal(scale=0.1)
                nn.functional.cross_entropy(model(scaled), labels).backward()
                optimizer.step()
                scheduler.step()
                if (step := step + 1) - first == dies_at:
                    os.killpg(0, signal.SIGKILL)
                if step % 4 == 0:  # Also at an epoch's last batch.
                    checkpoints.save(step, state, blocking=step % 8 == 0)
    return step, frozen([model, optimizer])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_killed_at_random_it_ends_bit_for_bit_the_same(proxy, s3_location, tmp_path, workers, seed):
    import objds.torch.checkpoints.loading  # noqa: F401  Once, and not in each process.

    torch.optim.AdamW([torch.zeros(1)])  # Likewise for what this imports.
    sources = [
        save_numbered({"endpoint": tmp_path / name}, rows, 16) for name, rows in (("a", 64), ("b", 24))
    ]
    unbroken = Child(train, sources, {"endpoint": tmp_path / "unbroken"}, workers).result()

    chance, killed = random.Random(f"{seed}{workers}"), {"in a step": 0, "in a save": 0}
    writes_left, child, resumed_from = None, None, set()

    def strike(request):
        """The server still gets the request."""
        nonlocal writes_left
        is_hold = f"/files/{'f' * 32}" in request.path
        if writes_left is not None and request.method != "GET" and not is_hold:
            writes_left -= 1
            if writes_left == 0:
                os.killpg(child.pid, signal.SIGKILL)

    proxy.hook(strike, times=None)
    for life in range(200):
        way = list(killed)[life % 2]
        dies_at, writes_left = (
            (chance.randint(1, 9), None) if way == "in a step" else (None, chance.randint(4, 9))
        )
        resumed_from.update(run_at(s3_location).steps[-1:])
        child = Child(train, sources, proxy.location, workers, dies_at)
        try:
            result = child.result()
            break
        except EOFError:
            killed[way] += 1
            proxy.wait_until_idle()
    assert result == unbroken
    assert min(killed.values()) >= 2 and len(resumed_from) >= 3
    assert verify_dataset(run_at(s3_location).config.store()).faults == []
