"""The linked, edited and bool datasets and the checkpoints that e5f12ec stored still open, whole."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

import objds
from objds import DataConfig, DataEditor, Reader
from objds.torch import Checkpoints
from tests.format.e5f12ec import checkpoints, datasets
from tests.format.e5f12ec.files import plain, recorded, unpacked_store
from tests.support.checkpoints import frozen
from tests.support.command import objds_json

pytestmark = pytest.mark.filterwarnings("ignore:.*under 8 shards")


@pytest.fixture
def store(tmp_path):
    return unpacked_store(tmp_path / "store")


@pytest.fixture(params=datasets.NATIVE + datasets.LINKED)
def config(request, store):
    is_linked = request.param in datasets.LINKED
    allowed = [datasets.upload_sources(store, request.getfixturevalue("minio"))] if is_linked else None
    return DataConfig(store, dataset_name=request.param, allow_sources=allowed)


@pytest.mark.parametrize("index", [False, True])
def test_every_version_of_a_dataset(config, index):
    for version, expected in recorded("datasets")[config.dataset_name].items():
        assert datasets.contents(Reader(config, index=index, version=int(version))) == expected, version


def test_a_dataset_takes_an_edit_and_a_compaction(config):
    *_, latest = recorded("datasets")[config.dataset_name].values()
    with DataEditor(config) as edit:
        edit.delete([0])
    objds.compact(config)
    after = datasets.contents(Reader(config))
    assert after["columns"] == {name: values[1:] for name, values in latest["columns"].items()}
    assert after["row_ids"] == latest["row_ids"][1:]


def test_a_tag_and_a_file(store):
    tagged = Reader(DataConfig(store, dataset_name="edited"), version="v1")
    assert datasets.contents(tagged) == recorded("datasets")["edited"]["4"]
    assert Path(tagged.get_filetype_from_key("notes.txt")).read_bytes() == b"one\ntwo\n"


def test_bools_that_pytables_3_12_wrote(store):
    rows = Reader(DataConfig(store, dataset_name="bools"))[:]
    assert rows["flag"].dtype == rows["grid"].dtype == rows["flags"][0].dtype == bool
    assert (plain(rows["flag"]), plain(rows["flags"])) == (
        [True, False, True] * 2,
        [[True], [], [False, True]] * 2,
    )


@pytest.mark.parametrize("name", [*datasets.NATIVE, "run", "run-sharded", "run-lightning"])
def test_it_verifies(store, name):
    assert objds_json("verify", DataConfig(store, dataset_name=name))["faults"] == []


def assert_trained(state, steps):
    expected = checkpoints.training(checkpoints.model(), steps)
    torch.testing.assert_close(state["model"].state_dict(), expected["model"].state_dict())
    ours, theirs = state["optimizer"].state_dict(), expected["optimizer"].state_dict()
    torch.testing.assert_close(ours["state"], theirs["state"])
    assert ours["param_groups"][0]["lr"] == theirs["param_groups"][0]["lr"]
    assert state["scheduler"].last_epoch == steps
    assert state["model"][3].weight is state["model"][0].weight


def global_draws():
    return torch.rand(()).item(), np.random.random(), random.random()


@pytest.mark.parametrize("step", [2, 3])
def test_a_checkpoint_of_one_process(store, step):
    run, generator = Checkpoints(store / "run"), np.random.default_rng(0)
    state = checkpoints.training(checkpoints.model(), 0) | checkpoints.loaders(store)
    state |= {"frozen": torch.zeros(1000), "generator": generator, "sparse": None, "values": None}
    assert (run.steps, run.load(state, step)) == ([2, 3], step)
    drawn = global_draws()
    checkpoints.seed_all(step)
    assert drawn == global_draws() and generator.random() == np.random.default_rng(step).random()
    assert_trained(state, step)
    assert frozen(state["values"]) == frozen(checkpoints.VALUES)
    assert torch.equal(state["frozen"], torch.arange(1000.0))
    assert torch.equal(state["sparse"].to_dense(), checkpoints.SPARSE.to_dense())
    assert torch.equal(run.read("model.2.weight", step), state["model"][2].weight)
    for name, expected in recorded("checkpoints").items():
        assert plain(list(state[name])) == expected[step:]


def test_a_checkpoint_of_two_sharded_ranks_loads_on_one(store):
    state = checkpoints.training(checkpoints.model(), 0)
    assert Checkpoints(store / "run-sharded").load(state) == 2
    assert_trained(state, 2)


def test_a_run_takes_another_checkpoint(store):
    run = Checkpoints(store / "run", keep=2)
    run.save(4, {"frozen": torch.arange(1000.0)})
    assert run.steps == [3, 4] and torch.equal(run.read("frozen", 4), run.read("frozen", 3))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_trainer_goes_on(store):
    assert checkpoints.lightning_fit(store, "run-lightning", 2) == pytest.approx(recorded("lightning"))
