import numpy as np
import pytest

from objds import Reader, import_data
from objds.errors import ConfigError, DataError, ObjdsError
from tests.importers.helpers import assert_same, write_hdf5

pytestmark = pytest.mark.usefixtures("small_batches")

STATE = np.arange(120.0).reshape(60, 2)
ROWS = {"data/state": STATE, "data/in/u": np.arange(60)}


def logs_of(config):
    return {name: tuple(rows) for name, rows in Reader(config).logs.items()}


def test_one_file_a_log(tmp_path, imported, config):
    for name, rows in {"run2.h5": STATE[:25], "run10.h5": STATE[25:59], "z/run2.h5": STATE[59:]}.items():
        write_hdf5(tmp_path / "in" / name, {"obs/state": rows, "act/u": rows[:, 0]})
    assert_same(imported(tmp_path / "in", logs=True), {"obs/state": STATE, "act/u": STATE[:, 0]})
    assert logs_of(config) == {"run2": (0, 25), "run10": (25, 59), "z/run2": (59, 60)}


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path, imported, config):
    imported([write_hdf5(tmp_path / name / "log.h5", {"state": STATE}) for name in "ab"], logs=True)
    assert list(logs_of(config)) == ["a/log", "b/log"]


def test_one_group_a_log(tmp_path, imported, config, refused):
    groups = {
        "data/demo_10/state": STATE[20:],
        "data/demo_9/state": STATE[:20],
        "data/dt": 0.1,
        "mask/a": [1],
    }
    path = write_hdf5(tmp_path / "a.h5", groups)
    refused(DataError, "'dt' lies beside the logs.*--skip dt", path, logs=True, group="data")
    assert_same(imported(path, logs=True, group="data", skip="dt", select="state"), {"state": STATE})
    assert logs_of(config) == {"demo_9": (0, 20), "demo_10": (20, 60)}


def test_groups_that_could_be_logs_or_parts_of_one(tmp_path, imported, config, refused):
    paths = [write_hdf5(tmp_path / name, {"left/q": STATE, "right/q": STATE}) for name in ("a.h5", "b.h5")]
    refused(ConfigError, "--log-per", paths, logs=True)
    assert list(imported(paths, logs="file")) == ["left/q", "right/q"]
    assert list(imported(paths, logs="group")) == ["q"]
    assert list(logs_of(config)) == ["a/left", "a/right", "b/left", "b/right"]


@pytest.mark.parametrize("last", [0, 1], ids=["half-open", "inclusive"])
def test_the_single_file_form(tmp_path, imported, config, last):
    beside = {
        "b": [0, 25 - last],
        "a": [25.0, 60.0 - last],
        "train": [[3], [24], [25]],
        "validation": [[59], [2], [30]],
    }
    path = write_hdf5(tmp_path / "a.h5", ROWS | beside, compression="lzf")
    assert_same(imported(path, logs=True), {"state": STATE, "in/u": np.arange(60)})
    assert logs_of(config) == {"b": (0, 25), "a": (25, 60)}
    assert Reader(config).anchors("train").tolist() == [3, 24, 25]
    assert Reader(config).anchors("validation").tolist() == [2, 59, 30]


def test_several_such_files_and_rows_in_no_log(tmp_path, imported, config):
    paths = [write_hdf5(tmp_path / f"{name}.h5", ROWS | {"run": [10, 50], "train": [[11]]}) for name in "ab"]
    assert_same(imported(paths, logs=True, select="state"), {"state": np.concatenate([STATE, STATE])})
    assert logs_of(config) == {"a/run": (10, 50), "b/run": (70, 110)}
    assert Reader(config).anchors("train").tolist() == [11, 71]
    assert any("20 rows" in note for note in imported.report.notes)


@pytest.mark.parametrize(
    ("beside", "pattern"),
    [
        ({"b": [20, 60]}, "'a' .* 'b' .* overlap"),
        ({"b": [30, 61]}, "'b' is rows 30 to 61"),
        ({"b": [30.5, 60]}, "'b' holds numbers that can't be rows"),
        ({"train": [[5], [30]]}, "'train' .* row 30, which is in no log"),
        ({"train": [[-1]]}, "row -1"),
        ({"notes": np.ones((3, 3))}, "'notes' is neither"),
    ],
)
def test_bad_ranges_and_anchors(tmp_path, refused, beside, pattern):
    refused(DataError, pattern, write_hdf5(tmp_path / "a.h5", ROWS | {"a": [0, 30]} | beside), logs=True)


def test_ranges_saved_as_columns(tmp_path, imported, config, refused):
    beside = {"a": [[0], [25]], "b": [[25], [60]], "train": [[3], [24], [25]]}
    imported(write_hdf5(tmp_path / "a.h5", ROWS | beside), logs=True)
    assert logs_of(config) == {"a": (0, 25), "b": (25, 60)}
    assert Reader(config).anchors("train").tolist() == [3, 24, 25]
    unclear = write_hdf5(tmp_path / "b.h5", ROWS | beside | {"validation": [[30], [40]]})
    refused(DataError, "'validation' .* or two anchors", unclear, logs=True)


def test_a_log_is_not_imported_twice(tmp_path, config, refused):
    import_data(path := write_hdf5(tmp_path / "run.h5", {"state": STATE}), config, logs=True)
    refused(ObjdsError, "'run'", path, logs=True)


def test_slashes_in_the_names_of_logs_and_anchors(tmp_path, imported, config):
    beside = {"2024/may/a": [0, 25], "2024/b": [25, 60], "sets/train": [[3], [30], [31]]}
    imported(write_hdf5(tmp_path / "a.h5", ROWS | beside), logs=True)
    assert logs_of(config) == {"2024/may/a": (0, 25), "2024/b": (25, 60)}
    assert Reader(config).anchors("sets/train").tolist() == [3, 30, 31]
