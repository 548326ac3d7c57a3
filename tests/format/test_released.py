"""What earlier releases stored still opens, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import objds.torch
from objds import DataSaver, Reader, SampleLog
from objds.errors import NotFoundError
from tests.format import format_1, order_1
from tests.support.programs import run_python


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released/format-1", tmp_path / "format-1")


@pytest.mark.parametrize("index", [False, True])
def test_the_dataset(folder, index):
    config = format_1.dataset_config(folder)
    reader = Reader(config, index=index)
    assert (reader.attributes, len(reader), reader.version) == (format_1.ATTRIBUTES, 20, 103)
    for number, row in enumerate(reader):
        for name, saved in format_1.row(number).items():
            if isinstance(saved, np.ndarray):
                assert (row[name].dtype, row[name].shape) == (saved.dtype, saved.shape)
            assert np.all(row[name] == saved), (number, name)
    assert {name: tuple(rows) for name, rows in reader.logs.items()} == {"log/1": (4, 8), "log/3": (12, 16)}
    assert (reader.anchors("train").tolist(), reader.anchors("validation").tolist()) == (
        [5, 6, 13, 14],
        [7, 15],
    )
    assert Path(reader.get_filetype_from_key("vocab.txt")).read_bytes() == b"one\ntwo\n"
    assert len(Reader(config, index=index, version=format_1.FIRST_KEPT_VERSION)) == 4
    with pytest.raises(NotFoundError, match="gc"):
        Reader(config, version=format_1.FIRST_KEPT_VERSION - 1)


@pytest.mark.filterwarnings("ignore:write_id .* is already published")
def test_the_dataset_takes_appends_and_remembers_its_write_ids(folder):
    config = format_1.dataset_config(folder)
    for write_id in ("write-1", "new"):
        with DataSaver(config, write_id=write_id) as saver:
            saver(format_1.batch([0]))
    assert config.get_length == 21


@pytest.mark.filterwarnings("ignore:.*under 8 shards")
def test_saved_states(folder):
    states = json.loads((folder / "states.json").read_text())
    loader = objds.torch.DataLoader(format_1.numbered(folder), format_1.BATCH, shuffle=True, seed=3, lanes=2)
    loader.load_state_dict(states["loader"])
    assert [numbers.tolist() for (numbers,) in loader] == states["loader_rest"]
    stream = Reader(format_1.dataset_config(folder)).batches(format_1.BATCH, "epochs", seed=3)
    stream.load_state_dict(states["stream"])
    assert [next(stream)[0]["_v_row 100%"][:, 0].tolist() for _ in range(6)] == states["stream_next"]


@pytest.mark.filterwarnings("ignore:.*under 8 shards")
@pytest.mark.parametrize("kind", order_1.KINDS)
def test_a_state_of_order_version_1_keeps_its_order_in_later_epochs(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    saved, resumed = json.loads(order_1.PATH.read_text())[kind], order_1.made(order_1.dataset(tmp_path), kind)
    own = resumed.state_dict()
    # The same rows, saved anew.
    resumed.load_state_dict(saved["state"] | {"dataset_id": own["dataset_id"], "content": own["content"]})
    assert order_1.three_epochs(resumed) == saved["rows"]
    assert (own["order_version"], resumed.state_dict()["order_version"]) == (3, 1)


def test_the_sample_log(folder):
    log = SampleLog(folder / "log")
    assert (log.batch_size, log.n_samples_per_epoch, log.n_batches_per_epoch) == (4, 12, 3)
    train = log.read_train_tensors(["dataset_sample_index", "loss"], epoch_idx=0, remove_nans=True)
    assert train["dataset_sample_index"].tolist() == [0, 1, 2, 3, 4, 6, 8, 9, 10, 11]
    assert train["loss"].tolist() == [0, 0.25, 0.5, 0.75, -1, -1, 2, 2.25, 2.5, 2.75]
    assert torch.equal(
        log.read_train_tensors(["late"], epoch_idx=0)["late"], torch.ones(4, 3, dtype=torch.bfloat16)
    )
    records = log.read_eval_tensors(step_idx=2)
    assert (records["trajectory_sample_index"].tolist(), records["energy"].tolist()) == (
        [7, 3, 5],
        [0.75, 3, 5],
    )


@pytest.mark.slow
def test_both_verify(folder):
    for url in (format_1.dataset_config(folder).url, folder / "log"):
        assert json.loads(run_python("-m", "objds", "verify", url, "--json"))["faults"] == []
