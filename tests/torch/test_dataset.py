"""Dataset through PyTorch's own loader and helpers."""

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    default_collate,
    random_split,
)

from objds import DataConfig, DataSaver
from objds.torch import Dataset
from objds.torch import collate as batch_module
from tests.support.children import forked
from tests.support.numbered import joined, numbers_in, save_numbered

ALL = list(range(100))


@pytest.fixture(params=[False, True], ids=["cached", "index"])
def dataset(request, s3_location):
    with Dataset(save_numbered(s3_location, 100, 16), index=request.param) as opened:
        yield opened


def seen(source, **options):
    return joined(numbers_in(DataLoader(source, batch_size=16, **options)))


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_row_is_tensors_of_the_declared_types(folder_location, index, workers):
    attributes = [
        ("z", "bfloat16", (2,)),
        ("label", "uint16", (1,)),
        ("name", "string", (), 4),
        ("wide", "int8", 40_000),
    ]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes)
    with DataSaver(config) as saver:
        saver({"z": [[1.5, 2], [3, 4]], "label": [7, 8], "name": ["a", "bc"], "wide": np.eye(2, 40_000)})
    z, label, name, _ = row = Dataset(config, index=index)[1]
    assert isinstance(row, list)
    assert (z.dtype, z.tolist(), label.dtype, label.shape, name) == (
        torch.bfloat16,
        [3, 4],
        torch.uint16,
        (),
        b"bc",
    )
    assert Dataset(config, index=index, squeeze=False)[0][1].shape == (1,)
    (batch,) = DataLoader(Dataset(config, index=index, as_dict=True), batch_size=2, num_workers=workers)
    assert list(batch) == ["z", "label", "name", "wide"]
    assert (batch["z"].tolist(), batch["label"].tolist(), batch["name"]) == (
        [[1.5, 2], [3, 4]],
        [7, 8],
        [b"a", b"bc"],
    )
    assert batch["wide"].nonzero().tolist() == [[0, 0], [1, 1]]


def test_the_default_collate_makes_no_rows(dataset, monkeypatch):
    made, make_row = [], batch_module.make_row
    monkeypatch.setattr(batch_module, "make_row", lambda *given: made.append(1) or make_row(*given))
    assert sorted(seen(dataset, shuffle=True)) == ALL
    assert len(made) == 7  # One a batch, whose type the collate looks at.


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_after_reading_in_the_parent(s3_location, context):
    config = save_numbered(s3_location, 100, 16)
    modes = [Dataset(config, index=index) for index in (False, True)]
    assert [int(one[40][0]) for one in modes] == [40, 40]
    options = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True}
    loader = DataLoader(ConcatDataset(modes), batch_size=16, shuffle=True, **options)
    for _ in range(2):
        assert sorted(joined(numbers_in(loader))) == sorted(ALL * 2)
    assert [one.stats["cache_hits"] + one.stats["cache_misses"] for one in modes] == [201, 201]


def test_torchs_helpers(dataset):
    assert seen(dataset, num_workers=2) == ALL
    assert seen(Subset(dataset, [9, 3, 99])) == seen(Subset(dataset, torch.tensor([9, 3, 99]))) == [9, 3, 99]
    assert sorted(joined(seen(part) for part in random_split(dataset, [70, 30]))) == ALL
    assert seen(ConcatDataset([dataset, dataset.select([5])])) == [*ALL, 5]
    assert (
        sorted(joined(seen(dataset, sampler=DistributedSampler(dataset, 2, rank)) for rank in (0, 1))) == ALL
    )
    assert [int(number) for number, _ in DataLoader(dataset, batch_size=None)] == ALL
    assert dataset[-2:][0].tolist() == [98, 99]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory(dataset):
    assert seen(dataset, pin_memory=True) == ALL


@pytest.mark.parametrize("workers", [0, 1])
def test_a_custom_collate_sees_an_ordinary_list_of_rows(dataset, workers):
    def first_batch(collate):
        return next(iter(DataLoader(dataset, batch_size=3, collate_fn=collate, **forked(workers))))

    def sort(rows):
        rows.sort(key=lambda row: -row[0])
        return default_collate(rows)

    def replace_first(rows):
        rows[0][0] = torch.tensor(50)
        return default_collate(rows)

    assert first_batch(sort)[0].tolist() == [2, 1, 0]
    assert first_batch(replace_first)[0].tolist() == [50, 1, 2]
    assert first_batch(lambda rows: default_collate(rows[1:]))[0].tolist() == [1, 2]
    assert [int(number) for number, _ in first_batch(lambda rows: rows)] == [0, 1, 2]


def test_transform_and_an_overridden_getitem_are_not_bypassed(folder_location):
    class Doubled(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] * 2

    config = save_numbered(folder_location, 4, 3)
    for dataset in (Doubled(config), Dataset(config, transform=lambda row: row[0] * 2)):
        assert next(iter(DataLoader(dataset, batch_size=4))).tolist() == [0, 2, 4, 6]
        assert next(iter(DataLoader(dataset.select([3, 1]), batch_size=4))).tolist() == [6, 2]
