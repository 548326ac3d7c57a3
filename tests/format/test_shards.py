"""Shards are plain HDF5, and HDF5's own reading is the reference for objds'."""

import shutil
import warnings
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401  (registers the filters)
import numpy as np
import pytest
import tables

from objds import DataAttribute, DataConfig, DataSaver, Reader
from objds.format import hdf5_writer
from objds.format.arrays import stored_arrays
from objds.format.shard_writer import encode_shard
from objds.schema import NUMBER_TYPES
from tests.support.numbered import save_numbered
from tests.support.programs import run

COMPRESSORS = [("zlib", 0), ("zlib", 1), ("bzip2", 9), ("blosc", 5), ("blosc:zstd", 3), ("blosc:lz4", 9)]


def only_shard(config):
    (path,) = Path(config.url).glob("shards/*.h5")
    return path


@pytest.mark.parametrize(("complib", "complevel"), COMPRESSORS)
def test_every_type_reads_the_same_through_hdf5_and_in_both_modes(folder_location, complib, complevel):
    attributes = [DataAttribute(f"by/{kind}", kind, (3, 2)) for kind in NUMBER_TYPES]
    attributes += [DataAttribute("text", "string", (), 5)]
    random, rows = np.random.default_rng(0), 3000
    values = {one.name: random.integers(0, 100, (rows, *one.shape)).astype(one.dtype) for one in attributes}
    compressor = {"complib": complib, "complevel": complevel}
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes, compressor=compressor)
    with DataSaver(config) as saver:
        saver(values)

    order = random.permutation(rows)
    read = [Reader(config, index=index).take(order) for index in (False, True)]
    with h5py.File(only_shard(config)) as file:
        for attribute in attributes:
            expected, dataset = values[attribute.name], file[attribute.name]
            assert (dataset.shape, dataset[:].tobytes()) == (expected.shape, expected.tobytes())
            assert dataset.attrs["objds_type"].decode() == attribute.type
            assert (dataset.chunks is None) == (complevel == 0)
            for batch in read:
                assert batch[attribute.name].dtype == attribute.dtype
                assert batch[attribute.name].tobytes() == expected[order].tobytes()
    with tables.open_file(only_shard(config)) as file:
        for name, expected in values.items():
            assert file.get_node(f"/{name}")[:].tobytes() == expected.tobytes()
    plain_size = sum(array.nbytes for array in values.values())
    assert (only_shard(config).stat().st_size < plain_size) == (complevel > 0)


@pytest.mark.parametrize("complevel", [0, 1])
def test_rows_wider_than_a_block(location, complevel):
    config = save_numbered(location, 7, 3, width=70_001, compressor={"complevel": complevel})
    cached, indexed = (Reader(config, index=index).take([6, 0, 4]) for index in (False, True))
    assert (cached["payload"] == indexed["payload"]).all()
    assert cached["payload"][:, -1].tolist() == [(number * 31 + 70_000 * 7) % 256 for number in (6, 0, 4)]


@pytest.mark.parametrize("inmemory", [False, True])
def test_a_reused_frame_gives_the_bytes_that_pytables_would_write(inmemory):
    arrays = stored_arrays((DataAttribute("a/x", "int16", (3,)), DataAttribute("y", "float64", (500,))))
    plain = {"complib": "zlib", "complevel": 0}
    for seed in range(3):
        data = [np.random.default_rng(seed).integers(0, 256, one.size_for(9), np.uint8) for one in arrays]
        _, (*image, _) = encode_shard("key", 9, arrays, data, plain, inmemory)
        blocked = [
            hdf5_writer.Blocked(one, flat, len(flat), [flat]) for one, flat in zip(arrays, data, strict=True)
        ]
        write = hdf5_writer._write_in_memory if inmemory else hdf5_writer._write_on_disk
        assert b"".join(image) == bytes(write(blocked, plain)[0])


def test_names_that_pytables_dislikes(folder_location):
    names = ["_p_x", "_v_x", "_i_x/_f_y", "%5Fp_x", "class", "1 é", "__members__", "a.b", "_x"]
    config = DataConfig(
        **folder_location, dataset_name="d", attributes=[(name, "int8", ()) for name in names]
    )
    with warnings.catch_warnings(action="error"), DataSaver(config) as saver:
        saver({name: [number] for number, name in enumerate(names)})
    assert {name: int(value) for name, value in Reader(config)[0].items()} == dict(
        zip(names, range(9), strict=True)
    )


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs HDF5's tools")
def test_h5dump_reads_a_shard(folder_location):
    config = save_numbered(folder_location, 3, 3, first=41, compressor={"complib": "zlib", "complevel": 6})
    assert "41, 42, 43" in run("h5dump", "-d", "/number", only_shard(config))


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs HDF5's tools")
def test_h5dump_knows_the_type_of_every_attribute(folder_location):
    attributes = [*((kind, kind, ()) for kind in NUMBER_TYPES), ("flags", "bool", (None,))]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes)
    with DataSaver(config) as saver:
        saver({kind: [1, 0] for kind in NUMBER_TYPES} | {"flags": [[True], [False, True]]})
    assert "undefined" not in run("h5dump", only_shard(config))
    assert "1, 0, 1" in run("h5dump", "-d", "/flags/values", only_shard(config))


def test_a_shard_that_the_user_has_open_still_reads(folder_location):
    config = save_numbered(folder_location, 3, 3)
    with h5py.File(only_shard(config)):
        assert Reader(config)[2]["number"] == 2
