import importlib
import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from objds.errors import ConfigError
from objds.ranks import Cluster, RankFinder
from objds.torch import DataLoader, Dataset
from tests.support.children import Child, results
from tests.support.groups import in_group
from tests.support.numbered import joined, numbers_in, save_numbered


@pytest.mark.parametrize(
    ("arguments", "variables", "cluster"),
    [
        ((None, None), {}, Cluster(0, (1,))),
        ((None, None), {"RANK": 5, "WORLD_SIZE": 6}, Cluster(5, (6,))),
        ((None, None), {"RANK": 5, "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 2}, Cluster(5, (2, 2, 2))),
        ((0, 1), {"RANK": 5, "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 2}, Cluster(0, (1,))),
        ((1, 4), {"RANK": 5, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}, Cluster(1, (2, 2))),
        ((1, 4), {"LOCAL_WORLD_SIZE": 2}, Cluster(1, (2, 2))),
        ((None, None), {"SLURM_NTASKS": 8, "SLURM_PROCID": 0}, Cluster(0, (1,))),
        ((None, None), {"WORLD_SIZE": 2}, "doesn't know its own"),
        ((None, None), {"RANK": "one", "WORLD_SIZE": 2}, "RANK must be"),
        (
            (None, None),
            {"RANK": 5, "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2},
            "differ in size",
        ),
    ],
)
def test_arguments_then_variables(monkeypatch, arguments, variables, cluster):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    if isinstance(cluster, Cluster):
        assert RankFinder(*arguments).alone() == cluster
    else:
        with pytest.raises(ConfigError, match=cluster):
            RankFinder(*arguments).alone()


def test_the_group_outranks_variables_and_may_have_uneven_nodes(s3_location, tmp_path):
    config = save_numbered(s3_location, 1024, 16)
    early = DataLoader(Dataset(config), 8, True, lanes=32)

    def read(rank):
        os.environ.update(RANK="0", WORLD_SIZE="7", LOCAL_WORLD_SIZE="3" if rank < 3 else "1")
        if rank == 0:
            assert len(list(DataLoader(Dataset(config), 512, rank=0, world_size=1))) == 2
        assert len(early) == 32
        return joined(numbers_in(early)), joined(numbers_in(early))

    ranks = in_group(tmp_path, 4, read)
    assert sorted(joined(first for first, _ in ranks)) == list(range(1024))
    # A node keeps its rows from epoch to epoch, and its ranks share them out anew.
    assert [set(first) == set(second) for first, second in ranks] == [False, False, False, True]


def test_ranks_that_differ_all_get_an_error(folder_location, tmp_path):
    config = save_numbered(folder_location, 100, 10)
    save_numbered(folder_location, 10, 10, first=100)
    other = save_numbered(folder_location, 110, 10, name="other")

    def read(rank):
        behind = DataLoader(Dataset(config), 4)
        behind.load_state_dict(behind.state_dict() | {"position": 8 * rank})
        for loader, message in [
            (DataLoader(Dataset(config, version=1 + rank), 4), r"different rows.*version=1 on every rank"),
            (DataLoader(Dataset([config, other][rank]), 4), "different datasets"),
            (DataLoader(Dataset(config).select(range(rank, 100, 2)), 4), r"different rows.*same select"),
            (DataLoader(Dataset(config), 4, True, seed=rank), "seed is 0 and 1"),
            (DataLoader(Dataset(config), 4 + rank), "batch_size is 4 and 5"),
            (behind, "position is 0 and 8"),
        ]:
            with pytest.raises(ConfigError, match=message):
                iter(loader)

    in_group(tmp_path, 2, read)


def test_ranks_agree_without_a_collective_whatever_their_cache_limits(s3_location, tmp_path):
    """The group's backend carries nothing, like NCCL before a GPU is chosen."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    config = save_numbered(s3_location, 3200, 400, width=1016)
    size = int(Dataset(config).view.storage.shards.cached_sizes.max())

    def read(rank):
        dist.init_process_group("fake", store=dist.FileStore(f"{tmp_path}/store", 2), world_size=2, rank=rank)
        limit = [None, 5 * size][rank]
        dataset = Dataset(config, cache_folder_path=tmp_path / str(rank), cache_limit=limit)
        loader = DataLoader(dataset, 16, True, shuffle_shards=1)
        return joined(numbers_in(loader)), loader.state_dict()

    rows, states = zip(*results([Child(read, rank) for rank in range(2)]), strict=True)
    assert sorted(joined(rows)) == list(range(3200))
    assert states[0] == states[1]


@pytest.mark.slow
def test_ranks_agree_after_restarts_that_keep_the_store(folder_location, tmp_path):
    """torchrun counts a restart only on the node that failed, and not at all when a node joins."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    config = save_numbered(folder_location, 120, 10)

    def read(rank, size, restarts, patience):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
        store = dist.FileStore(f"{tmp_path}/keys")
        dist.init_process_group("fake", store=store, world_size=size, rank=rank)
        store.set_timeout(timedelta(seconds=patience))
        time.sleep(0.2 * (rank == 0))
        return joined(numbers_in(DataLoader(Dataset(config), 4 * size, True)))

    for restarts in [(0, 0), (0, 0, 0), (1, 0, 0)]:
        ranks = [Child(read, rank, len(restarts), count, 20) for rank, count in enumerate(restarts)]
        assert sorted(joined(results(ranks))) == list(range(120))
        if restarts == (0, 0, 0):  # A job that ends while it waits for its last rank.
            with pytest.raises(AssertionError, match="Not all 3 ranks began"):
                results([Child(read, rank, 3, 0, 0.5) for rank in range(2)])
