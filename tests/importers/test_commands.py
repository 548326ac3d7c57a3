import json

import numpy as np
import pytest
from click.testing import CliRunner

from objds import DataConfig, Reader
from objds.cli import main
from objds.samplelog import SampleLog
from tests.importers.helpers import assert_same, write_hdf5
from tests.importers.test_matorage import check, upload_matorage

DATA = {"x": np.ones((4, 3), "float32"), "y": np.arange(4)}


@pytest.fixture
def objds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_dry_run_import_append_and_export(objds, tmp_path):
    write_hdf5(tmp_path / "in" / "a.h5", DATA | {"dt": 0.1})
    (tmp_path / "in" / "notes\x1b[2J.txt").touch()
    assert "--skip dt" in objds("import", "in", "out", status=1)
    printed = objds("import", "in", "out", "--skip", "dt", "--dry-run")
    assert "x  float32  (3,)" in printed and "Would import 4 rows (80 B)" in printed
    assert printed.count("Skipped 1 stray file") == 1 and "\x1b" not in printed
    assert not (tmp_path / "out").exists()
    options = ("--skip", "dt", "--type", "y=uint8", "--compress", "blosc:zstd:3", "--max-object-size", "26")
    report = json.loads(objds("import", "in", "out", *options, "--json"))
    assert (report["rows"], report["published"], report["attributes"][1]["type"]) == (4, True, "uint8")
    assert DataConfig.from_url("out").history().described_by.compressor["complib"] == "blosc:zstd"
    assert len(list((tmp_path / "out" / "shards").iterdir())) == 2
    assert "Appended 4 rows" in objds("import", "in", "out", *options, "--again", "--write-id", "b")
    assert "Nothing was added" in objds("import", "in", "out", *options, "--again", "--write-id", "b")
    assert json.loads(objds("export", "out", "a.npz", "--version", "1", "--json"))["rows"] == 4
    with np.load("a.npz") as archive:
        assert_same(dict(archive), DATA | {"y": np.uint8(DATA["y"])})
    assert "--overwrite" in objds("export", "out", "a.npz", status=1)


def test_logs(objds, tmp_path):
    write_hdf5(tmp_path / "a.h5", {"one/x": DATA["x"], "two/x": DATA["x"]})
    assert "8 rows in 2 logs" in objds("import", "--logs", "a.h5", "groups")
    objds("import", "--log-per", "file", "a.h5", "files")
    assert list(Reader(DataConfig.from_url("files")).logs) == ["a"]


def test_a_forgotten_destination_overwrites_no_source(objds, tmp_path):
    before = [write_hdf5(tmp_path / name, DATA).read_bytes() for name in ("a.h5", "b.h5")][1]
    assert "b.h5 is a file" in objds("import", "a.h5", "b.h5", status=1)
    assert (tmp_path / "b.h5").read_bytes() == before


def test_matorage_from_a_bucket_to_a_folder(objds, minio, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    objds("import", "--from", "matorage", f"s3://{upload_matorage(minio)}", "out", "--endpoint", minio.url)
    check(DataConfig.from_url("out"))


@pytest.mark.slow
def test_a_sample_log_is_exported_too(objds):
    from torch.utils.data import DataLoader

    log = SampleLog("./log", DataLoader(range(4), batch_size=2))
    log.save_train_tensors(
        {"loss": np.float32([1, 2, 3, 4]), "dataset_sample_index": np.arange(4)}, epoch_idx=0
    )
    log.close()
    assert "Exported 4 rows" in objds("export", "log", "log.npz")
    with np.load("log.npz") as archive:
        assert archive["train/loss"].tolist() == [1, 2, 3, 4]
    assert "--version is for datasets" in objds("export", "log", "old.npz", "--version", "1", status=2)
