import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
)

import objds.torch
from objds import SampleLog
from objds.errors import ConfigError, DataError
from tests.samplelog.helpers import INDEX, loader, rows, trained
from tests.support.children import Child, results
from tests.support.numbered import save_numbered


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(9))


class SizedStream(Stream):
    def __len__(self):
        return 9


class Buckets:
    """Keeps an epoch, and draws from every generator there is."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 3

    def __iter__(self):
        self.epoch += 1
        random.random(), np.random.random(), torch.rand(1)
        return iter([[0, 1], [2, 3, 4], [5]])


def sizes(log):
    return log.batch_size, log.n_samples_per_epoch, log.n_batches_per_epoch


@pytest.mark.parametrize(
    ("data_loader", "expected"),
    [
        (loader(9), (4, 9, 3)),
        (loader(9, drop_last=True), (4, 8, 2)),
        (loader(3), (4, 3, 1)),
        (DataLoader(range(9), batch_sampler=BatchSampler(range(9), 4, drop_last=True)), (4, 8, 2)),
        (DataLoader(range(9), None, sampler=BatchSampler(range(9), 4, drop_last=False)), (4, 9, 3)),
        (DataLoader(range(9), None), (1, 9, 9)),
        (DataLoader(range(9), None, sampler=SubsetRandomSampler([1, 2])), (1, 2, 2)),
        (DataLoader(range(99), 2, sampler=SubsetRandomSampler(range(5))), (2, 5, 3)),
        (DataLoader(range(9), batch_sampler=[[0, 1], [2, 3], [4]]), (2, 5, 3)),
        (DataLoader(range(9), batch_sampler=Buckets()), (3, 6, 3)),
        (DataLoader(SizedStream(), 4), (4, 9, 3)),
        (loader(9, rank=1, ranks=2), (4, 10, 3)),
        (loader(9, ranks=2, drop_last=True), (4, 8, 2)),
        (DataLoader(range(9), 2, sampler=DistributedSampler(range(9), 2, 0, drop_last=True)), (4, 8, 2)),
        (
            DataLoader(range(9), batch_sampler=BatchSampler(DistributedSampler(range(9), 3, 2), 2, False)),
            (6, 9, 2),
        ),
    ],
)
def test_sizes_are_global_and_are_kept(folder, data_loader, expected):
    assert sizes(SampleLog(folder, data_loader)) == sizes(SampleLog(folder)) == expected


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_log_every_row_of_our_loader_by_its_index(folder, folder_location, drop_last):
    dataset = objds.torch.Dataset(save_numbered(folder_location, 21, 4), with_index=True, as_dict=True)
    for rank in range(2):
        batches = objds.torch.DataLoader(dataset, 4, True, rank=rank, world_size=2, drop_last=drop_last)
        with SampleLog(folder, batches) as log:
            for step, batch in enumerate(batches):
                log.save_train_tensors({name: batch[name] for name in ("number", INDEX)}, step)
    assert sizes(log) == ((8, 16, 2) if drop_last else (8, 21, 3))
    assert trained(log) == trained(log, "number")
    assert len(set(trained(log))) == len(trained(log)) == log.n_samples_per_epoch


@pytest.mark.parametrize("index", [False, True])
def test_with_index_gives_the_global_row_last(folder_location, index):
    dataset = objds.torch.Dataset(save_numbered(folder_location, 21, 4), with_index=True, index=index)
    assert dataset[-1][-1].item() == 20
    numbers, _, indices = next(iter(DataLoader(dataset.select([17, 3, 9]), 3)))
    assert numbers.tolist() == indices.tolist() == [17, 3, 9]
    assert indices.dtype == torch.int64


def test_other_ranks_are_accepted_though_their_sampler_pads(folder):
    SampleLog(folder, loader(9))
    assert sizes(SampleLog(folder, loader(9, rank=3, ranks=4))) == (4, 9, 3)


@pytest.mark.parametrize(
    "other", [loader(9, 3), loader(10), loader(9, drop_last=True), loader(9, 8, ranks=2)]
)
def test_a_loader_that_disagrees_is_refused(folder, other):
    SampleLog(folder, loader(9))
    with pytest.raises(ConfigError, match=r"log has batch_size=4, n_samples_per_epoch=9.*loader has"):
        SampleLog(folder, other)


@pytest.mark.parametrize(
    ("data_loader", "message"),
    [
        (None, "pass data_loader"),
        ([1, 2], "not a list"),
        (DataLoader(Stream(), 4), "__len__"),
        (loader(3, drop_last=True), "no batch"),
    ],
)
def test_no_log_is_made_without_a_usable_loader(folder, data_loader, message):
    with pytest.raises(ConfigError, match=message):
        SampleLog(folder, data_loader)
    assert not folder.exists()


def test_measuring_leaves_the_order_of_training_alone(folder):
    def states():
        return random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist()

    buckets, before = Buckets(), states()
    SampleLog(folder, DataLoader(range(6), batch_sampler=buckets))
    assert (buckets.epoch, states()) == (0, before)


def test_an_epoch_is_cut_where_uneven_batches_end(folder):
    with SampleLog(folder, DataLoader(range(6), batch_sampler=Buckets())) as log:
        log.save_train_tensors(rows(*range(6)), epoch_idx=0)
    assert trained(log, step_idx=1) == [2, 3, 4]
    with pytest.raises(DataError, match="Without its loader"):
        SampleLog(folder).save_train_tensors(rows(*range(6)), epoch_idx=1)


def test_without_a_distributed_sampler_the_rank_is_the_jobs(folder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="doesn't know its own"):
        SampleLog(folder, loader(4, 2))
    for rank, data_loader in ((1, loader(4, 2)), (0, None)):
        monkeypatch.setenv("RANK", str(rank))
        with SampleLog(folder, data_loader) as log:
            log.save_train_tensors(rows(rank, rank + 10), 0)
    assert (sizes(log), trained(log)) == ((4, 8, 2), [0, 10, 1, 11])


def test_a_log_opened_before_the_job_started_refuses_to_save_as_rank_0(folder, monkeypatch):
    log = SampleLog(folder, loader())
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ConfigError, match="now rank 1 of 2"):
        log.save_train_tensors(rows(1), 0)


def test_one_rank_may_save_gathered_batches(folder):
    with SampleLog(folder, loader(ranks=2), rank=0, world_size=1) as log:
        log.save_train_tensors(rows(0, 1, 2, 3), 0)
    assert trained(log) == [0, 1, 2, 3]


def test_the_process_group_gives_the_rank(folder, tmp_path, monkeypatch):
    def work(rank):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        SampleLog(folder, DataLoader(range(8), 2, sampler=DistributedSampler(range(8))))
        with SampleLog(folder) as log:
            log.save_train_tensors(rows(rank, rank + 2), 0)
        torch.distributed.barrier()
        return trained(log)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    assert results([Child(work, rank) for rank in range(2)]) == [[0, 2, 1, 3]] * 2
