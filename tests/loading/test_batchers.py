"""Budgets, groups and weights: what a batch holds, and how often each row comes."""

from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest

import objds.torch
from objds import Mix, Packed, Reader, Windows
from objds.errors import ConfigError, DataError
from objds.torch import DataLoader, Dataset, pad_collate
from tests.support.numbered import joined
from tests.support.saving import epoch_of, one_epoch, save_columns

ROWS = 1200
RANDOM = np.random.default_rng(0)
CHOSEN, REJECTED = RANDOM.integers(1, 60, (2, ROWS))
SECONDS = RANDOM.uniform(0.5, 12, ROWS).astype("float32")
SPEAKERS = RANDOM.choice(["ann", "bo", "cy"], ROWS, p=[0.6, 0.3, 0.1])


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    columns = {
        "number": np.arange(ROWS),
        "chosen": [np.ones(length, "int32") for length in CHOSEN],
        "rejected": [np.ones(length, "int32") for length in REJECTED],
        "frames": CHOSEN.astype("int16"),
        "seconds": SECONDS,
        "speaker": SPEAKERS.tolist(),
    }
    return save_columns({"endpoint": str(tmp_path_factory.mktemp("store"))}, columns, max_object_size=2**14)


def numbers(batches):
    return [batch["number"].tolist() for batch in batches]


@pytest.mark.parametrize(
    ("length", "costs", "budget"),
    [
        ("chosen", CHOSEN, 512),
        ("frames", CHOSEN, 512),
        (["chosen", "rejected"], 2 * np.maximum(CHOSEN, REJECTED), 512),
        ("seconds", SECONDS.astype(float), 90.5),
        (SECONDS / 100, (SECONDS / 100).astype(float), 0.9),
    ],
    ids=["a sequence", "a stored number", "a pair", "a duration", "given fractions"],
)
def test_a_budget_is_kept_and_used(config, length, costs, budget):
    batches = numbers(one_epoch(Reader(config), max_tokens=budget, length=length))
    assert sorted(joined(batches)) == list(range(ROWS))
    padded = [len(one) * costs[one].max() for one in batches]
    assert max(padded) <= budget and np.mean(padded) > 0.8 * budget
    assert costs.sum() > 0.95 * sum(padded)


def test_max_rows_caps_the_batches_of_short_rows(config):
    batches = numbers(one_epoch(Reader(config), max_tokens=512, length="chosen", max_rows=20))
    assert sorted(joined(batches)) == list(range(ROWS))
    assert max(map(len, batches)) == 20
    assert max(map(len, numbers(one_epoch(Reader(config), max_tokens=512, length="chosen")))) > 20


def test_a_row_over_the_budget_is_named_in_its_own_unit(config):
    with pytest.raises(DataError, match=r"Row \d+ has the length 11\.\d+, which is over max_tokens=10.5"):
        Reader(config).batches(max_tokens=10.5, length="seconds")
    with pytest.raises(DataError, match="for 2 columns of that length"):
        Reader(config).batches(max_tokens=100, length=["chosen", "rejected"])


def test_a_budget_over_a_sum_gives_each_row_once(config):
    dataset = Dataset(config, as_dict=True, columns=["number", "chosen"])
    total = dataset.select(slice(700)) + dataset.select(slice(700, None))
    for length in ("chosen", CHOSEN):
        batches = list(DataLoader(total, max_tokens=400, length=length, collate_fn=pad_collate))
        assert sorted(joined(numbers(batches))) == list(range(ROWS))
        assert max(batch["chosen"].values.numel() for batch in batches) <= 400


def test_the_weights_of_a_mix_count_rows_under_a_budget_too(config):
    reader, is_short = Reader(config), CHOSEN < 15
    mix = Mix({"short": reader.select(is_short), "long": reader.select(~is_short)}, {"short": 1, "long": 3})
    with mix.batches(max_tokens=256, length="chosen") as stream:
        drawn = joined(batch["number"].tolist() for batch, _ in islice(stream, 3000))
    assert is_short[drawn].mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 16},
        {"batch_size": 16, "group_by": "speaker"},
        {"max_tokens": 512, "length": "chosen"},
        {"max_tokens": 512, "length": "chosen", "group_by": "speaker"},
    ],
    ids=str,
)
def test_rows_come_by_their_weights_over_the_epochs(config, options):
    weights = np.array([0, 0.5, 1, 2.5])[np.arange(ROWS) % 4]
    with Reader(config, columns=["number"]).batches(mode="epochs", weights=weights, **options) as stream:
        epochs = [numbers(epoch_of(stream)) for _ in range(24)]
    counts = np.bincount(joined(joined(epochs)), minlength=ROWS) / len(epochs)
    assert not counts[weights == 0].any()
    assert counts.reshape(-1, 4).mean(axis=0) == pytest.approx([0, 0.5, 1, 2.5], rel=0.05)
    assert abs(counts - weights).max() < 0.6
    if "max_tokens" in options:
        assert max(len(one) * CHOSEN[one].max() for one in joined(epochs)) <= 512


def test_draws_with_replacement_follow_the_weights(config):
    weights = np.where(SPEAKERS == "cy", 9.0, 1.0)
    with Reader(config).batches(1000, "random", weights=weights) as stream:
        drawn = joined(batch["number"].tolist() for batch, _ in islice(stream, 20))
    share = weights[SPEAKERS == "cy"].sum() / weights.sum()
    assert (SPEAKERS[drawn] == "cy").mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("group_by", ["speaker", SPEAKERS, SPEAKERS.tolist()], ids=["name", "array", "list"])
def test_a_batch_holds_one_group_and_groups_come_in_their_proportions(config, group_by):
    loader = DataLoader(Dataset(config, as_dict=True, columns=["number"]), 8, group_by=group_by)
    first, second = numbers(loader), numbers(loader)
    assert len(first) == len(second) == len(loader)
    assert sorted(joined(first)) == sorted(joined(second)) == list(range(ROWS))
    assert all(len(set(SPEAKERS[one])) == 1 for one in first)
    assert sum(len(one) < 8 for one in first) <= 3
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
    assert (SPEAKERS[joined(first[: len(first) // 2])] == "ann").mean() == pytest.approx(0.6, abs=0.15)


def test_drop_last_leaves_out_each_groups_short_batch(config):
    dataset = Dataset(config, as_dict=True, columns=["number"])
    batches = numbers(DataLoader(dataset, 50, group_by="speaker", drop_last=True))
    assert set(map(len, batches)) == {50}
    assert Counter(SPEAKERS[joined(batches)]) == {
        name: count // 50 * 50 for name, count in Counter(SPEAKERS).items()
    }
    with pytest.raises(ConfigError, match="No group has 1,000 items"):
        DataLoader(dataset, 1000, group_by="speaker", drop_last=True)


def test_a_superbatch_of_groups_is_their_batches_stacked(config):
    reader = Reader(config, columns=["number"])
    with (
        reader.batches(50, group_by="speaker") as plain,
        reader.batches(50, superbatch=7, group_by="speaker") as big,
    ):
        for batch, mask in islice(big, 9):
            singles = list(islice(plain, 7))
            assert batch["number"].tolist() == [one["number"].tolist() for one, _ in singles]
            assert mask.tolist() == [its.tolist() for _, its in singles]


def test_the_budget_counts_what_the_collate_rounds_up_to(config):
    dataset, collate = Dataset(config, columns=["chosen"]), partial(pad_collate, multiple_of=16)
    loader = DataLoader(
        dataset + dataset, max_tokens=256, length="chosen", group_by="speaker", collate_fn=collate
    )
    assert max(padded.values.numel() for (padded,) in loader) == 256


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda rows: rows.batches(max_tokens=99, length="chosen", superbatch=2), "takes no superbatch"),
        (lambda rows: rows.batches(8, "ordered", weights=np.ones(ROWS)), 'mode="ordered"'),
        (lambda rows: rows.batches(8, max_tokens=99, length="chosen"), "pass max_rows"),
        (lambda rows: rows.batches(8, max_rows=4), "go with max_tokens"),
        (lambda rows: rows.batches(max_tokens=99, length="speakers"), "length names"),
        (lambda rows: rows.batches(max_tokens=99, length=np.full(ROWS, np.nan)), "finite"),
        (lambda rows: rows.batches(8, group_by="chosen"), "one number or text for each row"),
        (lambda rows: rows.batches(8, group_by=[1, 2]), "each of the 1,200 rows"),
        (lambda rows: Mix({"a": rows, "b": rows}).batches(8, group_by=SPEAKERS), "each of the 2,400 items"),
        (lambda rows: Packed(rows, "chosen", 64).batches(8, group_by="speaker"), "a key for each pack"),
        (
            lambda rows: Windows(rows, {"number": 0}, per_log=5).batches(2, group_by="speaker"),
            "constant in each",
        ),
    ],
)
def test_what_makes_no_sense_is_refused_with_its_cause(config, make, cause):
    with pytest.raises(ConfigError, match=cause):
        make(Reader(config))


def test_a_state_resumes_only_with_the_batcher_that_saved_it(config):
    budget = {"max_tokens": 512, "length": "chosen"}
    batchers = [
        {"batch_size": 8},
        {"batch_size": 8, "weights": SECONDS},
        {"batch_size": 8, "weights": SECONDS[::-1]},
        {"batch_size": 8, "group_by": "speaker"},
        {"batch_size": 9, "group_by": "speaker"},
        {"batch_size": 8, "group_by": SPEAKERS[::-1]},
        {"batch_size": 8, "group_by": "speaker", "weights": SECONDS},
        budget,
        budget | {"max_tokens": 513},
        budget | {"length": "rejected"},
        budget | {"length": ["chosen", "rejected"]},
        budget | {"length": CHOSEN[::-1]},
        budget | {"max_rows": 30},
        budget | {"group_by": "speaker"},
        budget | {"weights": SECONDS},
    ]
    dataset = Dataset(config)
    samplers = [objds.torch.BatchSampler(dataset, shuffle=True, **one) for one in batchers]
    for saver in samplers:
        for loader in samplers:
            if loader is saver:
                loader.load_state_dict(saver.state_dict())
                continue
            with pytest.raises(ConfigError, match=r"other weights|another view"):
                loader.load_state_dict(saver.state_dict())
