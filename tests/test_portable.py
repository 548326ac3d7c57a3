"""The main job, with nothing that only Linux has. This is what runs on macOS and Windows."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from objds import DataConfig, Reader
from objds.torch import Dataset
from tests.support.command import leave_orphans, objds, read_numbers, save, stored_keys
from tests.support.numbered import joined, numbers_in, save_numbered


@pytest.mark.parametrize(
    "options", [{}, {"compressor": {"complib": "blosc:zstd"}}], ids=["plain", "compressed"]
)
def test_rows_read_back_cached_and_ranged(location, options):
    config = save_numbered(location, 40, 8, **options)
    save(config, range(40, 50))
    assert read_numbers(config) == read_numbers(config, index=True) == list(range(50))
    with Reader(config) as reader:
        reader.prefetch()
        requests = reader.stats["requests"]
        assert reader[np.arange(50)[::-1]]["number"].tolist() == list(range(50))[::-1]
        assert reader.stats["requests"] == requests


@pytest.mark.slow
def test_a_spawned_worker_reads_an_epoch(s3_location):
    with Dataset(save_numbered(s3_location, 40, 8)) as dataset:
        loader = DataLoader(dataset, 8, shuffle=True, num_workers=1, multiprocessing_context="spawn")
        assert sorted(joined(numbers_in(loader))) == list(range(40))


def test_the_command_keeps_a_dataset_from_start_to_end(location, tmp_path):
    config, copy = save_numbered(location, 20, 8), tmp_path / "naïve copy"
    leave_orphans(config, range(20))
    objds("gc", config, "--older-than", "0", "--yes")
    objds("cp", config, copy)
    objds("verify", copy)
    objds("export", copy, tmp_path / "rows.h5")
    objds("import", tmp_path / "rows.h5", tmp_path / "imported")
    assert read_numbers(DataConfig.from_url((tmp_path / "imported").as_uri())) == list(range(20))
    objds("pull", config)
    objds("cache", "clear", "--yes")
    objds("rm", config, "--yes")
    assert stored_keys(config) == []
