import threading
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from objds.torch import DataLoader, Dataset
from tests.support.numbered import save_numbered

Pair = namedtuple("Pair", "number rest")


@pytest.fixture
def config(folder_location):
    return save_numbered(folder_location, 100, 30)


def test_nested_batches_and_masks_reach_the_device(config):
    dataset = Dataset(config, transform=lambda row: Pair(row[0], {"payload": [row[1]], "name": "text"}))
    batch, mask = next(iter(DataLoader(dataset, 4, device="meta", with_mask=True)))
    assert batch.number.is_meta and batch.rest["payload"][0].is_meta and mask.is_meta
    assert list(batch.rest["name"]) == ["text"] * 4


def test_it_reads_a_little_ahead_and_its_thread_ends_with_the_pass(config):
    read, third = [], threading.Event()

    def note(row):
        read.append(threading.current_thread())
        if len(read) == 3:
            third.set()
        return row

    batches = iter(DataLoader(Dataset(config, transform=note), 1, device="cpu"))
    next(batches)
    assert third.wait(60)
    del batches
    read[0].join(60)
    assert len(read) == 3 and not read[0].is_alive()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="Transformers refuses an older torch")
def test_whatever_has_a_to_method_moves_by_it(config):
    from transformers import BatchEncoding

    class InPlace:
        def to(self, device):
            self.device = device

    def wrap(batch):
        packed = pack_sequence(list(batch[1].float()))
        return {"packed": packed, "encoding": BatchEncoding({"input_ids": batch[0]}), "own": [InPlace()]}

    batch = next(iter(DataLoader(Dataset(config), 4, device="meta", batch_transform=wrap)))
    assert batch["packed"].data.is_meta and batch["packed"].batch_sizes.tolist() == [4] * 8
    assert type(batch["encoding"]) is BatchEncoding and batch["encoding"].input_ids.is_meta
    assert batch["own"][0].device == torch.device("meta")


def test_the_fields_of_a_dataclass_move(config):
    @dataclass(frozen=True, slots=True)
    class Batch:
        columns: list
        name: str = "train"

    batch = next(iter(DataLoader(Dataset(config), 4, device="meta", batch_transform=Batch)))
    assert type(batch) is Batch and batch.name == "train" and all(one.is_meta for one in batch.columns)
