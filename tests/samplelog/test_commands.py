import json

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from objds import DataConfig, SampleLog
from objds.cli import main
from objds.errors import ConfigError, StoreError
from objds.samplelog import describe_log, export, export_log
from tests.samplelog.helpers import INDEX, evaluated, loader, rows, trained


@pytest.fixture
def saved(folder):
    config = DataConfig.from_url(folder, max_object_size=1)
    for rank in (1, 0):
        with SampleLog(config, loader(rank=rank, ranks=2)) as log:
            log.save_train_tensors(rows(9, 9), 0)
            log.save_train_tensors(rows(rank, rank + 2), 0)
            log.save_train_tensors(rows(rank + 4) | {"cv/x": torch.ones(1, 2, dtype=torch.bfloat16)}, 4)
            log.save_eval_tensors(rows(7, loss=[rank]), 5, update=True)
    return config


def test_a_log_is_described_in_plain_json(saved):
    described = json.loads(json.dumps(describe_log(saved)))
    assert (described["batch_size"], described["n_samples_per_epoch"]) == (4, 10)
    assert described["train"]["columns"][0] == {"name": "cv/x", "type": "bfloat16", "shape": [2]}
    assert [described["train"][key] for key in ("saves", "first_step", "last_step")] == [6, 0, 4]
    assert described["eval"]["world_sizes"] == [2]


@pytest.mark.parametrize(("name", "opened"), [("log.h5", h5py.File), ("log.npz", np.load)])
@pytest.mark.parametrize("at_once", [1, 2**28])
def test_an_export_holds_what_reads_give(saved, tmp_path, monkeypatch, name, opened, at_once):
    monkeypatch.setattr(export, "_SHARDS_AT_ONCE_BYTES", at_once)
    assert export_log(saved, tmp_path / name) == 7
    expected = {
        "batch_size": 4,
        f"train/{INDEX}": [0, 2, 1, 3, 4, 5],
        f"train_step/{INDEX}": [0, 0, 0, 0, 4, 4],
        f"train_rank/{INDEX}": [0, 0, 1, 1, 0, 1],
        "train/cv/x": [[1, 1], [1, 1]],
        "train_step/cv/x": [4, 4],
        "eval/loss": [0],
        "eval_step/loss": [5],
    }
    with opened(tmp_path / name) as file:
        assert {key: file[key][()].tolist() for key in expected} == expected


def test_a_refused_export_leaves_nothing(saved, tmp_path):
    (tmp_path / "taken.h5").write_text("mine")
    for name, error in (("taken.h5", ConfigError), ("log.csv", ConfigError), ("absent/log.h5", StoreError)):
        with pytest.raises(error):
            export_log(saved, tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "taken.h5"]
    assert (tmp_path / "taken.h5").read_text() == "mine"


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_understands_a_log(saved, folder, tmp_path):
    assert json.loads(command("info", folder, "--json"))["sample_log"] == describe_log(saved)
    assert "cv/x" in command("info", folder)
    command("export", folder, tmp_path / "log.npz")
    with np.load(tmp_path / "log.npz") as file:
        assert file[f"train/{INDEX}"].tolist() == [0, 2, 1, 3, 4, 5]
    command("verify", folder)
    command("cp", folder, tmp_path / "copy")
    with SampleLog(tmp_path / "copy") as log:
        log.save_eval_tensors(rows(8), 5)
    assert (trained(log), evaluated(log, 5)) == ([0, 2, 1, 3], [(7, 0), (8, 4)])


def test_the_command_counts_saves_and_not_rows(saved, folder):
    assert "8 saves" in command("ls", folder.parent)
    lines = [line.split() for line in command("info", folder).splitlines()]
    assert ["Saves", "8"] in lines
    assert ["Rows", "8"] not in lines


def test_a_location_is_not_a_config(saved, folder, tmp_path):
    with pytest.raises(ConfigError, match="from_url"):
        describe_log(folder)
    with pytest.raises(ConfigError, match="from_url"):
        export_log(folder, tmp_path / "out.h5")
