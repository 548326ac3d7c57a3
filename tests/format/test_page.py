"""docs/format.md is enough to write a reader from: `page_reader` gets back the values that were stored."""

import io
import json
import tarfile

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image
from scipy import sparse

import objds
from tests.format.page_reader import Version, commits_of
from tests.support import videos
from tests.support.megatron import write_corpus
from tests.support.sounds import sound_file

DRAW = np.random.default_rng(0)
MATRIX = (DRAW.integers(9, size=(40, 6)) * (DRAW.random((40, 6)) < 0.3)).astype("float32")
COLUMNS = {
    ("obs/_v_100%", "float32", (70,)): DRAW.random((40, 70), "float32"),
    ("obs-2", "bool", ()): np.arange(40) % 3 == 0,
    ("wave", "complex64", ()): np.arange(40, dtype="complex64") * 1j,
    ("code", "string", (2,), 3): np.array([[b"a", b"xyz"]] * 40),
    ("time", "datetime64[s]", ()): np.arange(40).astype("M8[s]"),
    ("points", "int16", (None, 3)): [np.full((row % 4, 3), row, "int16") for row in range(40)],
    ("text", "str", ()): [("é" * row).encode() for row in range(40)],
    ("genes", "sparse[int16]", (6,)): MATRIX.astype("int16"),
}
VALUES = {attribute[0]: values for attribute, values in COLUMNS.items()}


@pytest.fixture
def config(tmp_path):
    return objds.DataConfig(tmp_path, dataset_name="data", max_object_size=8000)


def save(config, values, **options):
    with objds.DataSaver(config, **options) as saver:
        saver(values)


def assert_holds(config, expected):
    version = Version(config.url)
    np.testing.assert_equal(
        {name: version.columns[name] for name in expected},
        {name: list(one) for name, one in expected.items()},
    )
    return version


@pytest.mark.parametrize("complib", [None, "zlib", "bzip2", "blosc:zstd"])
def test_saved_arrays(config, complib):
    config = config.replace(attributes=list(COLUMNS), compressor=complib and {"complib": complib})
    save(config, VALUES)
    save(config, {name: values[:5] for name, values in VALUES.items()}, refresh=True)
    with objds.DataSaver(config) as saver:
        saver.append_log("rest", {name: values[5:] for name, values in VALUES.items()})
    objds.tag(config, "all")
    assert assert_holds(config, VALUES).logs == {"rest": (5, 40)}


@pytest.mark.parametrize("compressor", [None, {"complib": "zlib", "complevel": 1}])
def test_rows_of_several_blocks(config, compressor):
    volumes = DRAW.integers(9, size=(2, 6, 300, 200), dtype="int16")
    config = config.replace(attributes=[("ct", "int16", volumes.shape[1:])], compressor=compressor)
    save(config, {"ct": volumes})
    assert next(commits_of(config.url))["reader_features"] == ["split_rows"]
    assert_holds(config, {"ct": volumes})


def test_edits_and_compaction(config):
    save(config.replace(attributes=[("a", "int64"), ("b", "str")], max_object_size=200), rows_to(30))
    expected = {"b": list(range(30)), "a": [b"%d" % row for row in range(30)], "c": list(range(30, 60))}
    with objds.DataEditor(config) as edit:
        for old, new in ("ax", "ba", "xb"):
            edit.rename_column(old, new)
        edit.add_column(("c", "int8"), expected["c"])
    for rows, name, value in (([3], "a", b"new"), ([4], "a", b""), ([1], "c", 7), (range(12), "c", 9)):
        with objds.DataEditor(config) as edit:
            edit.update(list(rows), {name: [value] * len(rows)})
        for row in rows:
            expected[name][row] = value
    for row in (20, 2):
        with objds.DataEditor(config) as edit:
            edit.delete([row])
        expected = {name: values[:row] + values[row + 1 :] for name, values in expected.items()}
    assert_holds(config, expected)
    objds.compact(config)
    assert_holds(config, expected)


def rows_to(count):
    return {"a": np.arange(count), "b": list(map(str, range(count)))}


def test_masks_and_sounds(config):
    mask, sound = np.eye(4, dtype="uint8") * 3, sound_file(0.1, 8000, 2)
    save(
        config.replace(attributes=[("mask", "mask"), ("audio", "audio")]), {"mask": [mask], "audio": [sound]}
    )
    (file,) = assert_holds(config, {"audio": [(sound, [800, 2, 8000])]}).columns["mask"]
    np.testing.assert_equal(np.asarray(Image.open(io.BytesIO(file))), mask)


@pytest.mark.parametrize("bring", [objds.import_data, objds.link])
@pytest.mark.parametrize("options", [{"rotation": 90}, {"codec": videos.OPEN_HEVC}], ids=["turned", "open"])
def test_video(config, tmp_path, bring, options):
    videos.write_video(path := tmp_path / "clips" / "one.mp4", **options)
    bring(path, config)
    assert_holds(config, {"video": videos.decoded_from_start(path)})


@pytest.mark.parametrize("quick", [False, True])
def test_linked_hdf5(config, tmp_path, quick):
    field, table = np.full((9, 5, 6), 7, ">i2"), np.zeros(9, [("a", "<f4"), ("b", "<i2", (2,))])
    field[:4], table["b"] = DRAW.integers(99, size=(4, 5, 6)), DRAW.integers(99, size=(9, 2))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (2, 3, 4), "compression": "gzip", "shuffle": True, "fillvalue": 7}
        file.create_dataset("field", field.shape, field.dtype, **options)[:4] = field[:4]
        file["table"], file["text"] = table, np.array(list("abcdefghi"), h5py.string_dtype())
    objds.link(tmp_path / "a.h5", config.replace(max_object_size=300), quick=quick)
    assert_holds(
        config, {"field": field, "table/b": table["b"], "text": list(np.array(list("abcdefghi"), "S"))}
    )


def test_linked_logs_along_an_axis(config, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        runs = file.create_dataset("x", data=DRAW.random((3, 4, 6)), chunks=(2, 3, 4))[...]
    objds.link(tmp_path / "a.h5", config, logs="axis")
    assert assert_holds(config, {"x": runs.reshape(12, 6)}).logs["a/2"] == (8, 12)


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_a_linked_archive_with_its_coordinates(config, tmp_path, name):
    values = np.arange(60.0).reshape(5, 3, 4)
    values[1, 0, 0] = np.nan
    coords = {"time": pd.date_range("2020-01-01", periods=5), "level": [10, 20, 30]}
    archive = xr.Dataset({"t": (("time", "level", "x"), values)}, coords)
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -9}
    if name == "a.nc":
        archive.to_netcdf(tmp_path / name, encoding={"t": {**packing, "chunksizes": (2, 1, 4)}})
    else:
        encoding = {"t": {**packing, "chunks": (2, 1, 2), "shards": (4, 3, 4)}}
        archive.to_zarr(tmp_path / name, encoding=encoding, consolidated=False)
    objds.link(tmp_path / name, config, sel={"level": [30, 10]})
    files = assert_holds(config, {"t": values[:, [2, 0]], "time": range(5)}).files
    assert np.load(io.BytesIO(files["coords/level.npy"])).tolist() == [30, 10]
    meanings = json.loads(files["import.json"])["meanings"]
    assert meanings["time"]["units"].startswith("days since 2020-01-01")
    assert meanings["t"]["dimensions"] == ["time", "level", "x"]


def test_linked_sparse_rows(config, tmp_path):
    for name, rows, step in (("a", MATRIX[:20], 1), ("b", MATRIX[20:], -1)):
        genes = pd.DataFrame(index=list("uvwxyz")[::step])
        anndata.AnnData(sparse.csr_matrix(rows[:, ::step]), var=genes).write_h5ad(tmp_path / f"{name}.h5ad")
    objds.link(f"{tmp_path}/*.h5ad", config)
    assert_holds(config, {"X": MATRIX})


def test_linked_values_of_varying_size(config, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for row, points in enumerate(VALUES["points"]):
            np.save(array := io.BytesIO(), points)
            for ending, data in (("bin", VALUES["text"][row]), ("npy", array.getvalue())):
                member = tarfile.TarInfo(f"{row}.{ending}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    objds.link(tmp_path / "a.tar", config)
    assert_holds(config, {"bin": VALUES["text"], "npy": VALUES["points"]})

    objds.link(write_corpus(tmp_path / "corpus", [[[1, 2, 3]], [[4, 5]]]), config, refresh=True)
    assert_holds(config, {"tokens": [[1, 2, 3], [4, 5]]})
