"""A plan's key and a state's digest cover all that the batches depend on, and nothing else."""

from glob import glob
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import objds
from objds import DataEditor, Mix, Packed, Reader, Windows
from objds.errors import ConfigError
from tests.support import command
from tests.support.documents import document
from tests.support.numbered import joined
from tests.support.saving import one_epoch, save_columns

ROWS = 400
LENGTHS = np.random.default_rng(0).integers(5, 60, ROWS)
SWAPPED = [int(LENGTHS[:20].argmin()), int(LENGTHS[:20].argmax())]
BUDGET = {"max_tokens": 256, "length": "tokens"}

STREAMS = {
    "concat": lambda rows: Packed(rows, "tokens", 64).batches(4),
    "best_fit": lambda rows: Packed(rows, "tokens", 64, "best_fit").batches(4),
    "budget": lambda rows: rows.batches(**BUDGET),
    "mix of packs": lambda rows: Mix({"one": Packed(rows, "tokens", 64)}).batches(4),
    "budget over a mix": lambda rows: Mix({"one": rows}).batches(**BUDGET),
    "stored lengths": lambda rows: rows.batches(max_tokens=256, length="key"),
    "groups": lambda rows: rows.batches(8, group_by="key"),
    "filter": lambda rows: rows.filter(lambda some: some["key"] > 1, ["key"]).batches(8),
    "valid windows": lambda rows: Windows(rows, {"key": (0, 2)}, valid="key").batches(8),
}
BY_KEY = ["stored lengths", "groups", "filter", "valid windows"]


def saved(location, name="d"):
    columns = {
        "tokens": [document(row, length) for row, length in enumerate(LENGTHS)],
        "key": np.arange(ROWS) % 4,
        "other": np.zeros(ROWS),
    }
    return save_columns(location, columns, name, max_object_size=2**14)


def update(config, rows, **values):
    with DataEditor(config) as edit:
        edit.update(rows, values)


def stream_of(kind, config, **options):
    return STREAMS[kind](Reader(config, columns=["tokens", "key"], **options))


def state_and_rest(kind, config):
    with stream_of(kind, config) as stream:
        next(stream)
        return stream.state_dict(), taken_from(stream)


def taken_from(stream):
    return [repr(batch) for batch in islice(stream, 5)]


def plans_in(folder):
    """Unlike `Path.glob`, this passes over a folder that a dropped reader removes meanwhile."""
    return {Path(path).name for path in glob("**/plans/*", root_dir=folder, recursive=True)}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_tag_and_unrelated_edits_keep_states_and_plans(folder_location, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("OBJDS_CACHE", str(cache := tmp_path / "cache"))
    config = saved(folder_location)
    (state, rest), plans = state_and_rest(kind, config), plans_in(cache)
    assert bool(plans) == (kind not in BY_KEY[1:])
    objds.tag(config, "before")
    update(config, [3], other=[1.0])
    with DataEditor(config) as edit:
        edit.add_column(("added", "int64", ()), np.arange(ROWS))
        edit.rename_column("other", "renamed")
    with stream_of(kind, config) as stream:
        stream.load_state_dict(state)
        assert taken_from(stream) == rest
    assert plans_in(cache) == plans


@pytest.mark.parametrize("kind", STREAMS)
def test_a_state_is_refused_after_values_moved_between_rows_and_its_advice_works(folder_location, kind):
    config = saved(folder_location)
    state, rest = state_and_rest(kind, config)
    if kind in BY_KEY:
        update(config, [4, 7], key=[3, 0])
    else:
        update(config, SWAPPED, tokens=[document(row, LENGTHS[row]) for row in SWAPPED[::-1]])
    with pytest.raises(ConfigError, match="version=1"):
        stream_of(kind, config).load_state_dict(state)
    with stream_of(kind, config, version=1) as stream:
        stream.load_state_dict(state)
        assert taken_from(stream) == rest


@pytest.mark.parametrize("kind", ["concat", "best_fit", "budget"])
def test_new_tokens_of_the_same_lengths_keep_a_state(folder_location, kind):
    config = saved(folder_location)
    state, _ = state_and_rest(kind, config)
    update(config, SWAPPED, tokens=[document(ROWS, LENGTHS[row]) for row in SWAPPED])
    with stream_of(kind, config) as stream:
        stream.load_state_dict(state)
        assert taken_from(stream) == state_and_rest(kind, config)[1]


def check_plans(reader):
    documents = reader[:]["tokens"]
    for method in ("concat", "best_fit"):
        tokens = Packed(reader, "tokens", 32, method)[:]["input_ids"]
        assert sorted(tokens[tokens > 0].tolist()) == sorted(joined(documents))
    assert (
        max(len(one["tokens"]) * max(map(len, one["tokens"])) for one in one_epoch(reader, **BUDGET)) <= 256
    )


def test_copies_that_are_edited_apart_share_no_plan(folder_location):
    config, long = saved(folder_location), np.flatnonzero(LENGTHS > 50)
    copy = config.replace(dataset_name="copy")
    command.objds("cp", config, copy)
    for one, length in ((config, 8), (copy, 40)):
        update(one, long, tokens=[document(row, length) for row in long])
    for one in (config, copy):
        check_plans(Reader(one, columns=["tokens"]))


def test_a_column_that_takes_anothers_name_takes_none_of_its_plans(folder_location):
    columns = {
        name: [document(row, length) for row, length in enumerate(lengths)]
        for name, lengths in (("tokens", LENGTHS), ("second", LENGTHS[::-1]))
    }
    config = save_columns(folder_location, columns, max_object_size=2**14)
    check_plans(Reader(config, columns=["tokens"]))
    with DataEditor(config) as edit:
        edit.rename_column("tokens", "first")
        edit.rename_column("second", "tokens")
    check_plans(Reader(config, columns=["tokens"]))
    with DataEditor(config) as edit:
        edit.drop_column("tokens")
        edit.add_column(("tokens", "int64", (None,)), [document(row, 1 + row % 50) for row in range(ROWS)])
    check_plans(Reader(config, columns=["tokens"]))


@pytest.mark.parametrize("kind", ["concat", "best_fit", "budget"])
@pytest.mark.parametrize("edited", [None, "other", "tokens"])
def test_a_further_rank_opens_with_a_few_requests(s3_location, kind, edited):
    config = save_columns(
        s3_location,
        {
            "tokens": [document(row, length) for row, length in enumerate(LENGTHS)],
            "key": np.zeros(ROWS),
            "other": LENGTHS,
        },
        max_object_size=2**11,
    )
    if edited == "tokens":
        update(config, SWAPPED, tokens=[document(row, 3) for row in SWAPPED])
    first = Reader(config, columns=["tokens"])
    STREAMS[kind](first)
    if edited == "other":
        update(config, SWAPPED, other=[0, 0])
    further = Reader(config, columns=["tokens"])
    STREAMS[kind](further)
    assert first.stats["requests"] >= 40 and further.stats["requests"] == 0
