"""Mixes of sources that differ: in their sizes, their classes, their transforms, or in being mixes."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import objds.torch
from objds import DataConfig, DataSaver, Mix, Reader, Windows
from objds.errors import ConfigError, DataError, SchemaError
from objds.torch import DataLoader, Dataset
from tests.support.numbered import joined
from tests.support.saving import one_epoch, save_columns

APART = 1000


@pytest.fixture
def robots(folder_location):
    """By the width of their actions. Every value of an action is its row's number."""

    def save(width):
        numbers = width * APART + np.arange(12)
        columns = {"number": numbers, "action": numbers[:, None].repeat(width, 1).astype("float32")}
        return save_columns(folder_location, columns, f"robot-{width}", logs=[5, 7])

    return {width: save(width) for width in (2, 3, 4)}


def check_padded(batch, width):
    is_real = np.arange(width) < np.asarray(batch["number"])[:, None] // APART
    assert np.asarray(batch["action_mask"]).tolist() == is_real.tolist()
    assert np.asarray(batch["action"]).tolist() == (is_real * np.asarray(batch["number"])[:, None]).tolist()


def test_sizes_that_differ_are_padded_and_masked(robots):
    readers = {str(width): Reader(config) for width, config in robots.items()}
    with pytest.raises(SchemaError, match="Pass pad=True"):
        Mix(readers)
    batches = one_epoch(Mix(readers, pad=True), 8)
    assert len(set(joined(one["number"].tolist() for one in batches))) == 36
    for batch in batches:
        assert list(batch) == ["number", "action", "action_mask"]
        check_padded(batch, 4)


def test_a_padded_mix_is_padded_further_by_the_mix_around_it(robots):
    inner = Mix({"2": Reader(robots[2]), "3": Reader(robots[3])}, pad=True)
    check_padded(Mix({"inner": inner, "4": Reader(robots[4])}, pad=True)[:], 4)


@pytest.mark.parametrize("transform", [None, dict])
def test_one_mask_covers_the_edges_of_windows_and_the_padding(robots, transform):
    spans, options = {"number": 0, "action": (0, 3)}, {"edges": "pad", "all_rows": True, "masks": "each"}
    windows = {
        str(width): Windows(Reader(robots[width]), spans, transform=transform, **options) for width in (2, 4)
    }
    (batch,) = one_epoch(Mix(windows, pad=True), 24)
    assert batch.keys() == {"number", "action", "number_mask", "action_mask"}
    for number, action, mask in zip(batch["number"], batch["action"], batch["action_mask"], strict=True):
        width, row = divmod(number, APART)
        is_real = (row + np.arange(3)[:, None] < (5 if row < 5 else 12)) & (np.arange(4) < width)
        assert mask.tolist() == is_real.tolist()
        assert action.tolist() == (is_real * (number + np.arange(3)[:, None])).tolist()


def test_jax_takes_only_some_columns_of_a_padded_mix(robots):
    import objds.jax

    inner = Mix({"2": Reader(robots[2]), "3": Reader(robots[3])}, pad=True)
    mix = Mix({"inner": inner, "4": Reader(robots[4])}, pad=True)
    with objds.jax.batches(mix, 36, "ordered", like={"action_mask": 0}) as stream:
        assert Counter(next(stream)[0]["action_mask"].sum(axis=1).tolist()) == {2: 12, 3: 12, 4: 12}


@pytest.mark.parametrize("workers", [0, 1])
def test_sources_that_transforms_make_agree_are_taken(robots, workers):
    def widened(row):
        return row | {"action": torch.cat([row["action"], row["action"]])}

    sources = {
        "2": Dataset(robots[2], as_dict=True, transform=widened),
        "4": Dataset(robots[4], as_dict=True),
    }
    mix = objds.torch.Mix(sources, with_source=True)
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if workers else {}
    (batch,) = DataLoader(mix, 24, shuffle=True, **options)
    assert batch["action"].tolist() == [[number] * 4 for number in batch["number"].tolist()]
    assert batch["mix_source"].tolist() == (batch["number"] >= 4 * APART).tolist()


def test_transforms_that_leave_sources_apart_are_refused(robots):
    as_doubles = Reader(robots[4], transform=lambda row: row | {"action": row["action"].astype(float)})
    with pytest.raises(SchemaError, match="After their transforms"):
        one_epoch(Mix({"singles": Reader(robots[4]), "doubles": as_doubles}), 1)


def test_a_mix_in_a_mix_keeps_its_weights_and_its_sources_their_passes(robots):
    def nested():
        inner = Mix({str(one): Reader(robots[one], columns=["number"]) for one in (2, 3)}, {"2": 3, "3": 1})
        return Mix({"inner": inner, "4": Reader(robots[4], columns=["number"])}, {"inner": 4, "4": 1})

    with nested().batches(10) as stream:
        drawn = joined(batch["number"].tolist() for batch, _ in islice(stream, 31))
        state, rest = json.loads(json.dumps(stream.state_dict())), next(stream)[0]["number"].tolist()
    assert Counter(one // APART for one in drawn) == pytest.approx({2: 186, 3: 62, 4: 62}, abs=2)
    for source in (2, 3, 4):
        own = [one for one in drawn if one // APART == source]
        assert all(len(set(own[at : at + 12])) == len(own[at : at + 12]) for at in range(0, len(own), 12))
    with nested().batches(10) as resumed:
        resumed.load_state_dict(state)
        assert next(resumed)[0]["number"].tolist() == rest


def with_classes(location, name, classes, labels, kind="int64"):
    """Each row has the name of its class beside its label."""
    config = DataConfig(**location, dataset_name=name, attributes=[("label", kind, ()), ("name", "str", ())])
    (file := Path(location["endpoint"]).with_name("classes.json")).write_text(json.dumps(classes))
    with DataSaver(config) as saver:
        saver({"label": labels, "name": [classes[one] if 0 <= one < len(classes) else "" for one in labels]})
        saver({"classes.json": file}, filetype=True)
    return config


def test_classes_are_joined_by_name_at_any_depth(folder_location):
    a, b, c = (
        Reader(with_classes(folder_location, classes[0], classes, [0, 1, -1]))
        for classes in (["cat", "dog"], ["dog", "fox"], ["fox", "cat"])
    )
    mix = Mix({"c": c, "ab": Mix({"a": a, "b": b})})
    assert mix.classes == ["fox", "cat", "dog"]
    for batch in (mix[:], *one_epoch(mix, 4)):
        assert [[*mix.classes, ""][label] for label in batch["label"]] == batch["name"]
    assert b[:]["label"].tolist() == [0, 1, -1]
    assert Mix({"a": a, "b": b}, join_classes=False)[:]["label"].tolist() == [0, 1, -1] * 2


def test_labels_that_cannot_be_renumbered_for_sure_are_refused(folder_location):
    a = Reader(with_classes(folder_location, "a", ["cat", "dog"], [0, 1]))
    b = Reader(with_classes(folder_location, "b", ["dog", "fox"], [0, 1, 2]))
    with pytest.raises(DataError, match=r"the label 2 .* only 2 classes"):
        Mix({"a": a, "b": b})[:]
    transformed = {"a": a, "b": b.select([0, 1]).with_options(transform=dict)}
    with pytest.raises(ConfigError, match="Pass join_classes=True"):
        Mix(transformed)
    assert [int(row["label"]) for row in Mix(transformed, join_classes=True)] == [0, 1, 1, 2]
    many = [
        Reader(with_classes(folder_location, name, [f"{name}{one}" for one in range(200)], [0], "uint8"))
        for name in "xy"
    ]
    with pytest.raises(ConfigError, match="uint8 can't hold"):
        Mix(dict(zip("xy", many, strict=True)))


@pytest.fixture
def scheduled(folder_location):
    sources = {
        name: Dataset(save_columns(folder_location, {"number": first + np.arange(200)}, name), as_dict=True)
        for name, first in (("web", 0), ("anneal", APART))
    }
    return objds.torch.Mix(
        sources, [(0, {"web": 1, "anneal": 0}), (200, {"web": 0, "anneal": 1})], length=250
    )


@pytest.mark.parametrize("steps", [1, 7])
def test_a_schedule_and_a_pass_count_what_the_loop_took(scheduled, steps):
    loader = DataLoader(scheduled, 10, shuffle=True)
    taken = joined(batch["number"].tolist() for batch in [*islice(loader, steps), *loader])
    assert len(taken) == 250 + 10 * steps
    assert sorted(taken[:200]) == list(range(200)) and min(taken[200:]) >= APART


def test_under_torchs_loader_a_mix_is_drawn_rightly_or_refused(scheduled):
    with pytest.raises(ConfigError, match=r"batch_sampler=objds\.torch\.BatchSampler"):
        next(iter(torch.utils.data.DataLoader(scheduled, 10, shuffle=True)))
    around = objds.torch.Mix({"scheduled": scheduled})
    with pytest.raises(ConfigError, match="another sampler"):
        next(iter(torch.utils.data.DataLoader(around, 10)))

    advised = torch.utils.data.DataLoader(
        scheduled, batch_sampler=objds.torch.BatchSampler(scheduled, 10, True)
    )
    taken = joined(batch["number"].tolist() for batch in advised)
    assert sorted(taken[:200]) == list(range(200)) and min(taken[200:]) >= APART

    each_once = torch.utils.data.DataLoader(objds.torch.Mix(scheduled.sources), 10, shuffle=True)
    assert len(set(joined(batch["number"].tolist() for batch in each_once))) == 400
