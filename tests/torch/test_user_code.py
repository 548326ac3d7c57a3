"""Transforms and collate functions, as people write them."""

import gc
import multiprocessing
import os
import pickle
import sys
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, default_collate

from objds import DataConfig, DataSaver, Reader
from objds.errors import TransformError
from objds.torch import DataLoader, Dataset, Windows, pad_collate
from tests.support.children import Child, forked
from tests.support.numbered import save_numbered

LOADERS = [DataLoader, torch.utils.data.DataLoader]
Pair = namedtuple("Pair", "meta n")
META = [[1, 2], [3, 4], 1, {"a": None}]
TOKENS = [[5, 6, 7], [8], [9, 5], [6]]


def stop_at_13(row):
    if next(iter(row.values() if isinstance(row, dict) else row)) == 13:
        raise StopIteration
    return row


class Stopping(Dataset):
    def __getitem__(self, index):
        return stop_at_13(super().__getitem__(index))


@pytest.mark.slow
def test_stop_iteration_in_a_users_function_is_an_error(folder_location):
    config = save_numbered(folder_location, 45, 20)
    dataset, reader = Dataset(config, transform=stop_at_13), Reader(config, transform=stop_at_13)
    windows = Windows(Dataset(config), {"number": 0}, transform=stop_at_13)
    reads = [lambda one=one: list(one) for one in (dataset, reader, windows)]
    reads += [lambda one=one: one[10:20] for one in (dataset, reader, windows)]
    for kind in LOADERS:
        reads += [
            lambda one=one, kind=kind: list(kind(one, 10)) for one in (dataset, windows, Stopping(config))
        ]
        reads.append(lambda kind=kind: list(kind(dataset, 10, num_workers=1)))
    for workers in (0, 1):
        loader = DataLoader(
            Dataset(config), 1, collate_fn=lambda rows: stop_at_13(rows[0]), **forked(workers)
        )
        reads.append(lambda loader=loader: list(loader))
    reads += [lambda one=one: list(one) for one in (Stopping(config),)]
    for read in reads:
        with pytest.raises(TransformError, match="StopIteration"):
            read()


@pytest.mark.parametrize("num_threads", [0, 1])
def test_trying_a_failed_batch_again_leaves_no_workers_behind(folder_location, num_threads):
    dataset = Dataset(save_numbered(folder_location, 45, 20), transform=stop_at_13)

    def run():
        gc.disable()
        batches = iter(DataLoader(dataset, 20, num_workers=1, num_threads=num_threads))
        for _ in range(3):
            with suppress(TransformError):
                next(batches)
        return len(multiprocessing.active_children())

    assert Child(run).result() <= 1


@pytest.fixture
def config(folder_location):
    attributes = [("meta", "json"), ("input_ids", "int64", (None,))]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes)
    with DataSaver(config) as saver:
        saver({"meta": META, "input_ids": list(map(np.array, TOKENS))})
    return config


@pytest.mark.parametrize(
    ("transform", "meta_of"),
    [
        (lambda row: row | {"n": 1}, lambda batch: batch["meta"]),
        (lambda row: {"renamed": row.pop("meta"), **row}, lambda batch: batch["renamed"]),
        (lambda row: ({"inner": row["meta"]}, 2), lambda batch: batch[0]["inner"]),
        (lambda row: (row["input_ids"], row["meta"]), lambda batch: batch[1]),
        (lambda row: Pair(row["meta"], 2), lambda batch: batch.meta),
        (OrderedDict, lambda batch: batch.popitem(last=False)[1]),
        (lambda row: defaultdict(list, row), lambda batch: batch["absent"] + batch["meta"]),
        (lambda row: UserDict(row, inner=[row["meta"]]), lambda batch: batch.data["meta"]),
    ],
)
def test_values_that_pass_through_a_transform_are_collated_as_without_one(config, transform, meta_of):
    dataset = Dataset(config, as_dict=True, transform=transform)
    for loader in [*(kind(dataset, 4) for kind in LOADERS), LOADERS[1](ConcatDataset([dataset]), 4)]:
        assert meta_of(next(iter(loader))) == META
    assert meta_of(default_collate(pickle.loads(pickle.dumps(dataset[:2])))) == META[:2]


def test_what_a_transform_makes_is_collated_as_ever(config):
    def first_batch(transform, size=4, **options):
        return next(iter(DataLoader(Dataset(config, as_dict=True, transform=transform), size, **options)))

    batch = first_batch(lambda row: row | {"n": 1, "first": row["input_ids"][:1]})
    assert (type(batch), batch["n"].tolist(), batch["first"].tolist()) == (
        dict,
        [1] * 4,
        [[5], [8], [9], [6]],
    )
    assert [row.tolist() for row in batch["input_ids"]] == TOKENS
    assert first_batch(lambda row: row | {"input_ids": row["input_ids"][:1]})["input_ids"].shape == (4, 1)
    assert first_batch(lambda row: row["meta"], 2) == META[:2]
    padded = first_batch(lambda row: row | {"next": row["input_ids"] + 1}, collate_fn=pad_collate)
    assert (padded["meta"], padded["next"].lengths.tolist()) == (META, [3, 1, 2, 1])


@pytest.mark.parametrize("kind", LOADERS)
def test_the_collators_of_transformers(config, kind):
    pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    vocabulary = {str(number): number for number in range(10)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "1")), pad_token="0"
    )
    dataset = Dataset(config, as_dict=True, columns=["input_ids"])
    (padded,) = kind(dataset, 4, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    assert padded["input_ids"].tolist() == [[5, 6, 7], [8, 0, 0], [9, 5, 0], [6, 0, 0]]
    assert padded["attention_mask"].sum(1).tolist() == [3, 1, 2, 1]
    (batch,) = kind(dataset, 4, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))
    assert batch["labels"][1].tolist() == [8, -100, -100]

    def tokenize(row):
        encoded = tokenizer("5", return_tensors="pt")
        encoded["meta"] = row["meta"]
        return encoded

    (batch,) = kind(Dataset(config, as_dict=True, transform=tokenize), 4)
    assert (type(batch), batch.meta, batch.input_ids.shape) == (transformers.BatchEncoding, META, (4, 1, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_tokenizer_that_has_used_its_threads_works_in_forked_workers(config):
    def run():
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        from tokenizers import Tokenizer, models

        tokenizer, started = Tokenizer(models.WordLevel({"?": 0}, unk_token="?")), []

        def collate(_):
            return len(tokenizer.encode_batch(["?"] * 500)), started

        collate(None)
        options = {"collate_fn": collate, "worker_init_fn": started.append, "multiprocessing_context": "fork"}
        batches = list(DataLoader(Dataset(config), 4, num_workers=1, timeout=20, **options))
        return batches, os.environ["TOKENIZERS_PARALLELISM"]

    assert Child(run).result() == ([(500, [0])], "true")
