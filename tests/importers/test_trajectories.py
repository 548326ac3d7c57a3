"""Scientific layouts, imported and linked."""

import numpy as np
import pytest

from objds import DataConfig, Reader, import_data, link
from objds.errors import DataError, UnknownNameError
from tests.importers.helpers import noted, write_hdf5
from tests.support.command import objds
from tests.support.linking import write_simulations

pytestmark = pytest.mark.parametrize("add", [import_data, link])


@pytest.mark.parametrize("chunks", [None, (1, 3, 5, 16), (2, 4, 12, 7)])
def test_each_trajectory_is_a_log_with_its_constants(tmp_path, add, chunks):
    config = DataConfig(tmp_path, dataset_name="d", max_object_size=2304 * 7)
    files = {
        name: write_simulations(tmp_path / f"{name}.hdf5", seed=ord(name), chunks=chunks) for name in "ab"
    }
    add(tmp_path / "a.hdf5", config, logs="axis")
    objds(add.__name__.removesuffix("_data"), tmp_path / "b.hdf5", config, "--logs", "--log-per", "axis")
    objds("cp", config, copy := config.replace(dataset_name="copy"), "--materialize")
    for opened, index in ((config, False), (config, True), (copy, False)):
        with Reader(opened, index=index) as reader:
            assert [one.name for one in reader.attributes] == ["t0_fields/density", "t1_fields/velocity"]
            assert list(reader.logs) == [f"{name}/{run}" for name in "ab" for run in range(3)]
            for log, rows in reader.logs.items():
                arrays, run = files[log[0]], int(log[-1])
                found = {**reader[slice(*rows)], **reader.constants(log)}
                assert found.keys() == arrays.keys()
                for name, values in arrays.items():
                    is_shared = name.startswith(("dimensions", "scalars/gravity"))
                    assert np.array_equal(found[name], values if is_shared else values[run]), name
            with pytest.raises(UnknownNameError):
                reader.constants("a/3")


def test_an_array_that_could_be_a_coordinate_is_kept_whole(tmp_path, add):
    arrays = {
        "u": np.ones((3, 5, 3)),
        "x": np.arange(3.0),
        "start": np.arange(6).reshape(3, 2),
        "name": "heat",
    }
    report = add(
        write_hdf5(tmp_path / "a.h5", arrays), config := DataConfig(tmp_path, dataset_name="d"), logs="axis"
    )
    with Reader(config) as reader:
        found = {name: values.tolist() for name, values in reader.constants("a/1").items()}
    assert found == {"x": [0, 1, 2], "start": [2, 3], "name": "heat"} and noted(report, "'x' may run along")


def test_robomimics_masks_are_sets_of_logs(tmp_path, add):
    config = DataConfig(tmp_path, dataset_name="d")
    for first in (0, 3):
        demos = {f"data/demo_{first + n}/obs/q": [first + n] * (n + 1) for n in range(3)}
        names = np.array([f"demo_{first + n}" for n in range(3)], "S")
        path = write_hdf5(
            tmp_path / f"{first}.hdf5", {**demos, "mask/train": names[::2], "mask/valid": names[1:2]}
        )
        add(path, config, logs=True, group="data")
    with Reader(config) as reader:
        assert reader.log_sets == {
            "train": ["demo_0", "demo_2", "demo_3", "demo_5"],
            "valid": ["demo_1", "demo_4"],
        }
        valid = reader.select_logs(reader.log_sets["valid"])
        assert valid[:]["obs/q"].tolist() == [1, 1, 4, 4] and valid.log_sets["train"] == []


def test_advice_for_files_of_trajectories(tmp_path, add):
    config = DataConfig(tmp_path, dataset_name="d")
    for seed, split in enumerate(("train", "valid")):
        write_simulations(tmp_path / split / "a.hdf5", seed=seed)
    with pytest.raises(DataError, match="--log-per axis"):
        add(tmp_path / "train", config)
    assert noted(add(tmp_path / "train", config, select="t1_fields", dry_run=True), "--log-per axis")
    assert not noted(add(tmp_path / "train", config, logs="axis"), "--log-per axis")
    with pytest.raises(DataError, match="named after their file"):
        add(tmp_path / "valid", config, logs="axis")
