"""`loader.stats` names what the loop waited for."""

import time

import pytest

from objds.torch import DataLoader, Dataset
from tests.support.numbered import save_numbered
from tests.support.photos import save_photos

CAUSES = ("store", "disk", "decoding", "transforms", "workers")


def slow(value):
    time.sleep(0.02)
    return 0


def main_cause(loader):
    assert len(list(loader)) == len(loader)
    stats = loader.stats
    assert 0 < sum(stats[cause] for cause in CAUSES) <= stats["waited"] + 1e-9 <= 1.001
    return max(CAUSES, key=stats.__getitem__)


@pytest.mark.parametrize("index", [False, True])
def test_a_late_store(s3_location, proxy, index):
    dataset = Dataset(save_numbered(s3_location, 64, 32).replace(endpoint=proxy.endpoint), index=index)
    proxy.delay(0.5, path="/shards/")
    assert main_cause(DataLoader(dataset, 16, True)) == "store"


@pytest.mark.parametrize(
    ("cause", "reading", "loading"),
    [
        ("decoding", {"decode": {"image": slow}}, {}),
        ("transforms", {"transform": slow}, {}),
        ("transforms", {}, {"batch_transform": slow}),
        ("workers", {"transform": slow}, {"num_workers": 1}),
    ],
)
def test_slow_code(folder_location, cause, reading, loading):
    dataset = Dataset(save_photos(folder_location, 24), **{"decode": {"image": False}} | reading)
    dataset.prefetch()
    assert main_cause(DataLoader(dataset, 1, **loading)) == cause


def test_the_loops_own_time_is_no_wait(folder_location):
    loader = DataLoader(Dataset(save_numbered(folder_location, 3, 3)), 1)
    assert loader.stats["seconds"] == 0
    for _ in loader:
        time.sleep(0.1)
    assert loader.stats["seconds"] * (1 - loader.stats["waited"]) >= 0.2
