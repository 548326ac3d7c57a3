import pytest
import torch
from safetensors.torch import load_file

from objds import DataSaver, Reader
from objds.errors import ConfigError, ConflictError
from objds.torch.checkpoints import saving
from tests.support.checkpoints import frozen, noise, run_at, stored_bytes, training
from tests.support.command import flip_a_byte, objds, objds_json, stored_keys
from tests.support.released import released


@pytest.fixture
def run(location):
    run, base = run_at(location, keep=2), noise(0, 2**20)
    for step in (1, 2, 3):
        run.save(step, training(0, step) | {"base": base, "own": noise(step, 2**20)})
    return run


def test_ls_and_info(run):
    (listed,) = objds_json("ls", run.config)
    assert (listed["kind"], listed["steps"], listed["size"]) == ("checkpoints", [2, 3], stored_bytes(run))
    assert "2 checkpoints" in objds("ls", run.config).output
    assert objds_json("info", run.config, "--step", "2")["checkpoint"] == run.describe(2)
    assert "Checkpoint 3 was saved by 1 rank, and uploaded 4.0 MiB" in objds("info", run.config).output
    assert "It has 2, 3" in objds("info", run.config, "--step", "1", status=1).output
    assert "--step" in objds("info", run.config, "--version", "1", status=2).output


def test_it_is_no_dataset(run):
    with pytest.raises(ConfigError, match="holds checkpoints"):
        Reader(run.config)
    with pytest.raises(ConflictError, match="checkpoints"):
        DataSaver(run.config.replace(attributes=("x", "int8", ())), refresh=True)
    assert "despite a tag" in objds("tag", run.config, "best", status=1).output


@pytest.mark.slow
def test_cp_verify_gc_and_rm(run, tmp_path):
    copy = run_at({"endpoint": tmp_path / "copies"})
    objds("cp", run.config, copy.config)
    run.save(4, {"base": noise(0, 2**20)})
    assert objds_json("cp", run.config, copy.config)["copied"]["size"] < 50_000
    objds("gc", copy.config, "--yes")
    assert stored_keys(copy.config) == stored_keys(run.config)
    assert frozen([copy.read(step=step) for step in copy.steps]) == frozen([run.read(step=3), run.read()])

    key = max(copy.config.store().objects("files"), key=lambda one: one.size).key
    flip_a_byte(copy.config, key)
    assert [fault["key"] for fault in objds_json("verify", copy.config, status=1)["faults"]] == [key]
    objds("cp", run.config, copy.config, "--repair")
    objds("verify", copy.config)

    run.config.store().put(orphan := f"files/{'a' * 32}-1", [b"of a killed save"])
    found = objds_json("gc", run.config, "--older-than", "0", "--yes")
    assert (found["orphans"]["keys"], found["outdated"]["keys"], run.steps) == ([orphan], [], [3, 4])
    objds("gc", run.config, "--keep-versions", "1", "--yes")
    assert run.steps == [4] and stored_bytes(run) < 1.1 * 2**22
    assert torch.equal(run.read("base"), noise(0, 2**20))
    objds("verify", run.config)
    objds("rm", run.config, "--yes")
    assert stored_keys(run.config) == []


def test_gc_deletes_nothing_while_a_manifest_is_damaged(run):
    flip_a_byte(run.config, run.config.history().commits[-1].change.files[0].key)
    before = stored_keys(run.config)
    assert "is damaged" in objds("gc", run.config, "--older-than", "0", "--yes", status=1).output
    assert stored_keys(run.config) == before


def test_export_writes_safetensors(location, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_CHUNK_BYTES", 24)
    run, state, path = run_at(location), training(0, 2), tmp_path / "model.safetensors"
    dtypes = (torch.bool, torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.float64)
    kinds = {str(dtype): (9 * noise(0, 15)).reshape(3, 5).to(dtype) for dtype in dtypes} | {"no": noise(0, 0)}
    run.save(1, {"kinds": kinds, "odd": torch.ones(1, dtype=torch.complex128)})
    run.save(2, state)
    objds("export", run.config, path, "--only", "model")
    assert frozen(load_file(path)) == frozen(state["model"])
    assert "exists already" in objds("export", run.config, path, status=1).output
    assert objds_json("export", run.config, path, "--overwrite")["tensors"] == len(load_file(path)) == 24
    objds("export", run.config, path, "--step", "1", "--only", "kinds", "--overwrite")
    assert "no complex128" in objds("export", run.config, path, "--step", "1", "--overwrite", status=1).output
    assert frozen(load_file(path)) == frozen(kinds)
    assert ".safetensors" in objds("export", run.config, tmp_path / "model.h5", status=1).output


@pytest.mark.slow
def test_the_last_release_refuses_it(folder_location, tmp_path):
    run = run_at(folder_location)
    run.save(1, {"x": noise(0)})
    before, release = stored_keys(run.config), released(tmp_path)
    for words in (["head"], ["verify"], ["gc", "--older-than", "0", "--yes"], ["rm", "--yes"]):
        ended = release("-m", "objds", *words, run.config.url)
        assert ended.returncode == 1 and "Upgrade objds" in ended.stderr
    assert stored_keys(run.config) == before
