"""An epoch that began before rows were deleted goes on with those that are left."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import objds
from objds import DataConfig, DataSaver, Reader
from objds.errors import ConfigError
from objds.maintain.gc import collect_garbage
from objds.torch import BatchSampler, DataLoader, Dataset, Mix, Packed, Windows

ROWS, LOG = 3000, 50
DOOMED = np.array([0, 7, 8, 9, 149, 150, *range(400, 500), 1234, 2000, 2999])


def save(location, name="d", first=0, logs=False):
    attributes = [("number", "int64", ()), ("tokens", "int32", (None,))]
    config = DataConfig(**location, dataset_name=name, attributes=attributes, max_object_size=8000)
    with DataSaver(config) as saver:
        for start in range(first, first + ROWS, LOG):
            numbers = np.arange(start, start + LOG)
            rows = {"number": numbers, "tokens": [np.full(1 + one % 13, one + 1) for one in numbers]}
            saver.append_log(f"log {start}", rows) if logs else saver(rows)
    return config


def take_down(config, doomed=DOOMED, compact=True):
    reader = Reader(config, columns=["number"])
    with objds.DataEditor(config) as editor:
        editor.delete(np.flatnonzero(np.isin(reader[:]["number"], doomed)))
    if compact:
        objds.compact(config)
    collect_garbage(config.store(), 0, keep_versions=1)


def opened(config, **options):
    return Dataset(config, as_dict=True, columns=["number"], **options)


def numbers(batches):
    return [one for batch in batches for one in batch["number"].tolist()]


def begun(source, steps=40, **options):
    loader = DataLoader(source, **{"batch_size": 16, "shuffle": True} | options)
    return list(islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))


def finished(source, state, ranks=1, **options):
    batches = []
    for rank in range(ranks):
        loader = DataLoader(
            source,
            **{"batch_size": 10, "shuffle": True} | options,
            with_mask=True,
            rank=rank,
            world_size=ranks,
        )
        loader.load_state_dict(state)
        batches.append(
            [
                {name: column[mask] for name, column in batch.items()} if mask.any() else None
                for batch, mask in loader
            ]
        )
    assert len(set(map(len, batches))) == 1
    return [batch for some in batches for batch in some if batch]


VIEWS = {
    "whole": lambda dataset: dataset,
    "filtered": lambda dataset: dataset.filter(lambda rows: rows["number"] * 7 % 11 < 6),
    "range": lambda dataset: dataset.filter(
        lambda rows: (rows["number"] >= 8) & (rows["number"] < 450 + 2000)
    ),
    "stable split": lambda dataset: dataset.split(0.8, 0.2, stable=True)[0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("shuffle", "nodes"), [(True, 3), (False, 1), ("global", 1)])
def test_each_row_that_is_left_comes_once(folder_location, monkeypatch, view, shuffle, nodes):
    config = save(folder_location)
    everything = VIEWS[view](opened(config))[:]["number"].tolist()
    before, state = begun(VIEWS[view](opened(config)), shuffle=shuffle)
    take_down(config)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    rest = numbers(finished(VIEWS[view](opened(config)), state, nodes, shuffle=shuffle))
    assert sorted(rest) == sorted(set(everything) - set(numbers(before)) - set(DOOMED))


def test_a_run_outlives_several_takedowns_and_an_append_and_then_has_all_rows(s3_location):
    config = save(s3_location)
    take_down(config, [5, 1000])
    before, state = begun(VIEWS["filtered"](opened(config)))
    take_down(config)
    loader = DataLoader(VIEWS["filtered"](opened(config)), 16, True)
    loader.load_state_dict(state)
    before += islice(loader, 20)
    state = loader.state_dict()
    with DataSaver(config) as saver:
        saver({"number": np.arange(ROWS, ROWS + 99), "tokens": [[1]] * 99})
    take_down(config, range(2100, 2900, 3))

    view = VIEWS["filtered"](opened(config))
    loader = DataLoader(view, 32, True, num_workers=1)
    loader.load_state_dict(state)
    left = view[:]["number"].tolist()
    assert sorted(numbers(loader)) == [one for one in left if one < ROWS and one not in numbers(before)]
    assert view.stats["cache_misses"] < len(left) + 200  # The filter's, and next to none of the loader's.
    assert sorted(numbers(loader)) == left


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("options", [{}, {"edges": "pad", "all_rows": True}, {"stride": 3}])
def test_windows(folder_location, logs, options):
    def windows():
        return Windows(opened(config), {"number": (0, 4)}, **options)

    def anchors(batches):
        return [window[0] for window in numbers(batches)]

    config = save(folder_location, logs=logs)
    before, state = begun(windows(), 20)
    take_down(config)
    rest, left = anchors(finished(windows(), state, 2)), set(anchors([windows()[:]]))
    assert len(set(rest)) == len(rest) and set(rest) <= left
    if "stride" in options:  # The windows after a deleted row shift, and stand for those that they replace.
        given = {one + shift for one in anchors(before) for shift in range(3)}
        assert not given & set(rest) and len(left - given - set(rest)) <= 3
    else:
        assert set(rest) == left - set(anchors(before))


@pytest.mark.parametrize("weights", [None, {"a": 1, "b": 3}])
def test_a_mix(folder_location, weights):
    def mix():
        return Mix(
            {"a": VIEWS["filtered"](opened(a)), "b": Mix({"inner": opened(b)})},
            weights,
            9000 if weights else None,
        )

    a, b = save(folder_location, "a"), save(folder_location, "b", ROWS)
    before, state = begun(mix())
    take_down(a)
    take_down(b, DOOMED + ROWS)
    rest = numbers(finished(mix(), state))
    for source in (VIEWS["filtered"](opened(a)), opened(b)):
        left = set(source[:]["number"].tolist())
        due, own = left - set(numbers(before)), [one for one in rest if one in left]
        assert sorted(own if weights is None else own[: len(due)]) == sorted(due)
    assert not set(rest) & {*DOOMED, *(DOOMED + ROWS)}


@pytest.mark.parametrize("mode", ["shuffle", "random"])
def test_a_stream(folder_location, mode):
    def rest(stream):
        return numbers(batch for batch, _ in islice(stream, 100))

    config = save(folder_location)
    stream = Reader(config, columns=["number"]).batches(16, mode)
    next(stream)
    state, unbroken = stream.state_dict(), rest(stream)
    take_down(config)
    resumed = Reader(config, columns=["number"]).batches(16, mode)
    resumed.load_state_dict(state)
    wanted = [one for one in unbroken if one not in DOOMED]
    assert rest(resumed)[: len(wanted)] == wanted


@pytest.mark.parametrize(("method", "workers", "is_mixed"), [("concat", 0, True), ("best_fit", 1, False)])
def test_packs_have_padding_in_a_deleted_documents_place(folder_location, method, workers, is_mixed):
    def packs():
        view = Dataset(config, as_dict=True).filter(lambda rows: rows["number"] % 5 > 0, ["number"])
        packed = Packed(view, "tokens", 32, method)
        return Mix({"a": packed}) if is_mixed else packed

    config = save(folder_location)
    _, state = begun(packs(), 5)
    unbroken = finished(packs(), state)
    take_down(config, compact=False)
    for ours, theirs in zip(finished(packs(), state, num_workers=workers), unbroken, strict=True):
        is_gone = np.isin(theirs["input_ids"] - 1, DOOMED)
        assert (ours["input_ids"].numpy() == np.where(is_gone, 0, theirs["input_ids"])).all()
        assert (ours["labels"].numpy() == np.where(is_gone, -100, theirs["labels"])).all()
    loader = DataLoader(packs(), 10, True)
    loader.load_state_dict(state)
    with pytest.raises(ConfigError, match="Ask for a later epoch"):
        loader.indices_at(9)

    take_down(config, [1])
    with pytest.raises(ConfigError, match="begin another epoch"):
        finished(packs(), state)


class PassingOn(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_wrapped_packs_are_those_of_the_epoch_or_are_refused(folder_location, workers):
    def resumed(dataset, source):
        sampler = BatchSampler(source, 10, True)
        sampler.load_state_dict(state)
        return sampler, torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=workers)

    config = save(folder_location)
    _, state = begun(Packed(Dataset(config), "tokens", 32), 5)
    take_down(config, compact=False)
    packs = Packed(Dataset(config), "tokens", 32)
    expected = [batch["input_ids"].tolist() for batch in finished(packs, state)]
    for dataset in (packs, PassingOn(packs)):
        assert [batch["input_ids"].tolist() for batch in resumed(dataset, packs)[1]] == expected
    for dataset in (
        torch.utils.data.Subset(packs, range(len(packs))),
        torch.utils.data.ConcatDataset([packs]),
    ):
        sampler, loader = resumed(dataset, packs)
        with pytest.raises(ConfigError, match=r"began before a takedown.*set_epoch"):
            next(iter(loader))
        sampler.set_epoch(1)
        assert sum(len(batch["input_ids"]) for batch in loader) == len(packs)


@pytest.mark.parametrize("max_rows", [None, 1])
def test_a_budget_leaves_deleted_rows_out(folder_location, max_rows):
    def loader():
        options = {"max_tokens": 64, "length": "tokens", "max_rows": max_rows}
        return DataLoader(Dataset(config, as_dict=True), collate_fn=objds.torch.pad_collate, **options)

    config = save(folder_location)
    first = loader()
    before = numbers(islice(first, 30))
    take_down(config, compact=False)
    resumed = loader()
    resumed.load_state_dict(first.state_dict())
    assert Counter(numbers(resumed)) == Counter(set(range(ROWS)) - set(before) - set(DOOMED))


def test_what_cannot_go_on_is_refused(folder_location):
    config = save(folder_location)
    _, state = begun(VIEWS["filtered"](opened(config)))
    take_down(config)
    with pytest.raises(ConfigError, match="begin another epoch"):
        finished(VIEWS["range"](opened(config)), state)
    objds.compact(config, shuffle=True)
    with pytest.raises(ConfigError, match="begin another epoch"):
        finished(VIEWS["filtered"](opened(config)), state)
