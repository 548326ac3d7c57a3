"""What all formats share: finding files, one schema, one commit."""

import os
import tracemalloc

import h5py
import numpy as np
import pytest

from objds import DataAttribute, DataConfig, Reader, import_data
from objds.errors import ConfigError, DataError, NotFoundError, ObjdsWarning, SchemaError
from tests.importers.helpers import assert_same, encoded_image, write_hdf5

Y = np.arange(12)


def test_a_folder_is_published_once_in_natural_order(tmp_path, location):
    for number in Y:
        write_hdf5(tmp_path / "in" / f"part{number}.{'h5' if number % 2 else 'HDF5'}", {"y": [number]})
    write_hdf5(tmp_path / "in" / "empty.h5", {"y": Y[:0]})
    write_hdf5(tmp_path / "in" / "part1.h5.bak", {"y": Y})
    (tmp_path / "in" / "._part1.h5").write_bytes(b"\0\5")
    (tmp_path / "in" / "plot.png").write_bytes(encoded_image(0))
    config = DataConfig(**location, dataset_name="parts")
    with pytest.warns(ObjdsWarning, match="Skipped 3 stray files"):
        report = import_data(tmp_path / "in", config)
    reader = Reader(config)
    assert_same(reader[:], {"y": Y})
    assert (reader.version, report.rows, report.published) == (1, 12, True)


def test_a_dry_run_writes_nothing(tmp_path, config):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.ones((12, 3), "f4"), "text": ["abcd"] * 12})
    report = import_data(path, config, dry_run=True)
    assert report.attributes == (DataAttribute("text", "str"), DataAttribute("x", "float32", 3))
    assert (report.rows, report.size, report.size_is_estimate, report.published) == (12, 192, True, False)
    assert not (tmp_path / "store").exists()


def test_types_widen_without_loss(tmp_path, imported):
    one = write_hdf5(tmp_path / "a.h5", {"n": np.uint8([200]), "s": np.array([b"a"]), "f": np.float32([0.1])})
    other = write_hdf5(tmp_path / "b.h5", {"n": np.int8([-1]), "s": np.array([b"abc"]), "f": [0.1]})
    expected = {
        "n": np.int16([200, -1]),
        "s": np.array([b"a", b"abc"]),
        "f": np.array([np.float32(0.1), 0.1]),
    }
    assert_same(imported([one, other]), expected)


def test_other_differences_name_both_files_and_the_way_out(tmp_path, refused, imported):
    def pair(one, other):
        return [write_hdf5(tmp_path / "a.h5", one), write_hdf5(tmp_path / "b.h5", other)]

    refused(SchemaError, "only in .*b.h5: 'z'.*--skip z", pair({"y": Y}, {"y": Y, "z": Y}))
    paths = pair({"y": [1]}, {"y": [1.5]})
    refused(SchemaError, "int64 .*a.h5.* float64 .*b.h5.*--type y=TYPE", paths)
    refused(DataError, "b.h5.*1.5", paths, types={"y": "int64"})
    assert_same(imported(paths, types={"y": "float32"}), {"y": np.float32([1, 1.5])})
    paths = pair({"p": np.ones((1, 2, 3))}, {"p": np.zeros((1, 4, 3))})
    refused(SchemaError, "--vary p", paths)
    assert_same(imported(paths, vary="p"), {"p": [np.ones((2, 3)), np.zeros((4, 3))]})


def test_appending_refreshing_and_write_ids(tmp_path, config, refused):
    path = write_hdf5(tmp_path / "a.h5", {"y": Y})
    import_data(path, config)
    assert import_data(write_hdf5(tmp_path / "b.h5", {"y": np.int8([5])}), config).rows_before == 12
    assert [import_data(path, config, write_id="once", again=True).published for _ in range(2)] == [
        True,
        False,
    ]
    assert Reader(config)[:]["y"].tolist() == [*Y, 5, *Y]
    other = write_hdf5(tmp_path / "c.h5", {"y": [0.5]})
    refused(SchemaError, "can't be appended.*--refresh", other)
    import_data(other, config, refresh=True)
    assert Reader(config)[:]["y"].tolist() == [0.5]


def test_declared_attributes_are_used(tmp_path, config):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.ones((2, 4))})
    import_data(path, config.replace(attributes=[("x", "uint8", (2, 2))]))
    assert_same(Reader(config)[:], {"x": np.ones((2, 2, 2), "uint8")})
    with pytest.raises(SchemaError, match="declares 'y'"):
        import_data(path, config.replace(attributes=[("y", "uint8")]), again=True)


def test_sources_that_cant_be_used(tmp_path, refused, config):
    path = write_hdf5(tmp_path / "in" / "a.h5", {"y": Y})
    (tmp_path / "a.txt").write_text("y\n1\n")
    (tmp_path / "empty").mkdir()
    refused(NotFoundError, "typo.h5 does not exist", tmp_path / "typo.h5")
    refused(ConfigError, "no sources", [])
    refused(DataError, "a.txt tell its format.*--from", tmp_path / "a.txt")
    refused(DataError, "nothing to import", tmp_path / "empty")
    refused(ConfigError, "more than once", [path, path.parent])
    refused(ConfigError, "--join is for npy", path, join="rows")
    refused(ConfigError, "format is one of", path, format="xml")
    refused(ConfigError, "--type 'z' matches nothing", path, types={"z": "int8"})
    np.save(tmp_path / "in" / "b.npy", Y)
    refused(ConfigError, "several formats.*--from", path.parent)
    import_data(path, config)
    refused(ConfigError, "objds cp", config.url)
    refused(DataError, "dataset among the sources.*--skip store/imported", tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "in" / "pipe.h5")
        refused(DataError, "pipe.h5.*ordinary file", path.parent, format="hdf5")


def test_memory_does_not_grow_with_the_file(tmp_path, config, monkeypatch):
    monkeypatch.setattr("objds.importers.surveying.batches.BATCH_BYTES", 2**18)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4096, 2048), "float32", chunks=(16, 2048), fillvalue=1)
    config = config.replace(max_object_size=2**20)
    import_data(write_hdf5(tmp_path / "loads-modules.h5", {"y": Y}), config)
    tracemalloc.start()
    try:
        size = import_data(tmp_path / "a.h5", config, refresh=True, num_worker_threads=1).size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 2**25 and peak < size / 4


def test_progress_bar(tmp_path, config, capsys):
    import_data(write_hdf5(tmp_path / "a.h5", {"y": Y}), config, progress=True)
    assert "Importing: 100%" in capsys.readouterr().err


def test_a_file_that_skip_matches_is_not_left_out_without_a_word(tmp_path, values):
    for name in ("labelled.h5", "other.h5"):
        write_hdf5(tmp_path / "in" / name, {"x": [1], "label": [2]})
    assert values(tmp_path / "in", skip="label*") == {"x": [1]}
    assert any("'labelled.h5'" in note for note in values.report.notes)
