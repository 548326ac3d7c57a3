"""Numbers whose meaning lies in HDF5 attributes, and rows that HDF5 would make up."""

import json
import os

import h5py
import numpy as np
import pytest
from scipy.io import netcdf_file

from objds import DataSaver, Reader, import_data
from objds.errors import ConfigError, DataError, SchemaError
from tests.importers.helpers import noted, stored_json, values_of, write_hdf5


@pytest.fixture
def variable(tmp_path):
    def save(name, stored, **attributes):
        with h5py.File(write_hdf5(tmp_path / name, {"t": stored}), "a") as file:
            file["t"].attrs.update(attributes)
        return tmp_path / name

    return save


def test_each_file_is_unpacked_by_its_own_numbers(variable, values, config, refused):
    one = variable(
        "a.nc", np.array([8, -99], ">i2"), scale_factor=0.5, add_offset=276.0, _FillValue=np.int16(-99)
    )
    other = variable(
        "b.nc", np.int8([-4, 7]), scale_factor=np.float32(0.25), add_offset=np.float32(281), missing_value=7
    )
    assert values([one, other]) == {"t": [280, None, 280, None]} and values.types == {"t": "float64"}
    assert noted(values.report, "--raw")
    refused(SchemaError, "--raw to all imports", one, raw=True)
    import_data(other, config, again=True)
    assert values_of(config)["t"][4:] == [280, None]
    assert values(other) == {"t": [280, None]} and values.types == {"t": "float32"}
    assert values([one, other], raw=True) == {"t": [8, -99, -4, 7]}
    refused(SchemaError, "with --raw if", one)


@pytest.mark.parametrize(
    ("stored", "attributes", "expected", "type_name"),
    [
        (np.float32([1, 1e20]), {"missing_value": 1e20}, [1, None], "float32"),
        (np.float64([-1, 5, 11]), {"valid_range": [0.0, 10.0]}, [None, 5, None], "float64"),
        (np.int8([-1, 1]), {"_Unsigned": "true"}, [255, 1], "uint8"),
        (
            np.int8([-2, -1]),
            {"_Unsigned": "true", "scale_factor": 2.0, "_FillValue": np.int8(-1)},
            [508, None],
            "float64",
        ),
        (np.int16([1, 300]), {"scale_factor": 2.0, "valid_max": np.int16(100)}, [2, None], "float64"),
        (np.int16([300]), {"scale_factor": 0.5, "valid_max": 200.0}, [150], "float64"),
        (np.int16([1, 2]), {"scale_factor": 1.0, "add_offset": 0.0, "units": "m"}, [1, 2], "int16"),
        (np.int16([1, -9]), {"_FillValue": np.int16(-9)}, [1, -9], "int16"),
    ],
)
def test_conventions(variable, values, stored, attributes, expected, type_name):
    assert values(variable("a.nc", stored, **attributes)) == {"t": expected}
    assert values.types == {"t": type_name}


def test_missing_integers_become_nan_as_the_note_advises(variable, values):
    values(path := variable("a.nc", np.int16([1, -9]), _FillValue=np.int16(-9)))
    assert noted(values.report, "--type t=float64")
    assert values(path, types={"t": "float64"}) == {"t": [1, None]}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"units": "K"}, {"units": "degC"}),
        ({"units": "m/s"}, {"units": "m s"}),
        ({"units": "mPa"}, {"units": "MPa"}),
        ({"units": np.array(["K"], h5py.string_dtype())}, {"units": np.array([b"degC"])}),
        ({"units": "days since 2000-01-01"}, {"units": "months since 2001-01-01"}),
        ({"units": "days since 2000-01-01"}, {"units": "days since 2000-01-01", "calendar": "360_day"}),
        ({"_FillValue": -1}, {"_FillValue": -2}),
        (
            {"flag_values": [0, 1], "flag_meanings": "sea land"},
            {"flag_values": [0, 1], "flag_meanings": "land sea"},
        ),
    ],
)
def test_meanings_must_agree_across_files_and_appends(variable, values, refused, one, other):
    paths = [variable("a.nc", [0, 1], **one), variable("b.nc", [0, 1], **other)]
    refused(SchemaError, "'t' stand for.*a.nc.*b.nc", paths)
    assert values(paths, raw=True) == {"t": [0, 1, 0, 1]}
    values(paths[0])
    refused(SchemaError, "in the dataset, but", paths[1])


def test_differing_fill_values_become_nan_by_the_advice(variable, advised):
    paths = [variable("a.nc", [-1, -2], _FillValue=-1), variable("b.nc", [-1, -2], _FillValue=-2)]
    assert advised(r"--type \S+", *paths) == {"t": [None, -2, -1, None]}


def test_an_append_heeds_the_units_that_an_earlier_release_kept(variable, config, write, refused):
    kept = {"meanings": {}, "sources": {"a.nc": {"t": {"units": "days since 2000-01-01"}}}}
    with DataSaver(config.replace(attributes=[("t", "int64")])) as saver:
        saver({"t": [0]})
        saver({"import.json": write("kept.json", json.dumps(kept))}, filetype=True)
    refused(SchemaError, "days since 2000.*in the dataset", variable("b.nc", [0], units="K"))
    import_data(variable("c.nc", [0], units="days since 2000-02-01"), config)
    assert values_of(config) == {"t": [0, 31]}


@pytest.mark.parametrize(
    "units",
    [
        ["days since 2000-1-1", "day since 2000-01-01T00:00:00Z"],
        ["kg/m2/s", "kg m**-2 s^-1"],
        ["meters/second", "m.s-1"],
        ["degree_north", "degrees_N"],
    ],
)
def test_one_unit_may_be_spelled_in_several_ways(variable, values, units):
    paths = [variable(f"{number}.nc", [number], units=text) for number, text in enumerate(units)]
    assert values([*paths, variable("none.nc", [2])]) == {"t": [0, 1, 2]}


@pytest.mark.parametrize(("calendar", "days"), [("gregorian", 366), ("365_day", 365), ("360_day", 360)])
def test_times_are_converted_to_the_first_epoch(variable, values, config, calendar, days):
    def times(name, units):
        with h5py.File(
            path := variable(name, [0, 1], units=units, calendar=calendar, bounds="t_bnds"), "a"
        ) as file:
            file["t_bnds"] = [[0, 1], [1, 2]]
        return path

    values([times("a.nc", "hours since 2000-01-01"), times("b.nc", "days since 2001-01-01")])
    import_data(times("c.nc", "hours since 1999-12-30 06:00"), config)
    year, before = 24 * days, -18 if days == 360 else -42
    found = values_of(config)
    assert (
        found["t"] == [0, 1, year, year + 24, before, before + 1] == [start for start, _ in found["t_bnds"]]
    )


def write_grid(path, latitudes, **more):
    """As the netCDF library lays it out. Every dimension has the same length, so only their names tell."""
    with h5py.File(path, "w") as file:
        file.create_dataset("step", (2,), ">f4").make_scale(
            "This is a netCDF dimension but not a netCDF variable.  2"
        )
        file.create_dataset("lat", data=latitudes).make_scale("lat")
        field = file.create_dataset("wind", (2, 2), "f4", fillvalue=9.969209968386869e36, chunks=(1, 2))
        field[0] = [1, 2]
        field.dims[0].attach_scale(file["step"])
        field.dims[1].attach_scale(file["lat"])
        for name, data in more.items():
            file.create_dataset(name, data=data).dims[0].attach_scale(file["lat"])
    return path


def test_dimensions_and_coordinates_are_no_rows(tmp_path, values, config, refused):
    path = write_grid(tmp_path / "a.nc", [10.0, 20.0])
    assert values(path) == {"wind": [[1, 2], [None, None]]}
    assert noted(values.report, "netCDF dimensions") and noted(values.report, "never written")
    assert stored_json(config, "import.json")["sources"][str(path)]["lat"]["values"] == [10, 20]
    refused(
        SchemaError,
        "'lat' stand for.*10.0 to 20.0.*20.0 to 10.0",
        write_grid(tmp_path / "b.nc", [20.0, 10.0]),
    )
    assert list(values(write_grid(tmp_path / "c.nc", [1, 2], area=[5, 6]))) == ["wind"]
    assert Reader(config).constants()["area"].tolist() == [5, 6]
    assert list(values(path, raw=True)) == ["lat", "step", "wind"]


def test_the_advice_keeps_the_fields_rather_than_the_coordinates(tmp_path, advised):
    data = {
        "fields/p": np.ones((2, 5, 64)),
        "dims/x": np.arange(64.0),
        "dims/y": np.arange(64.0),
        "dims/t": range(5),
    }
    assert list(advised("--skip dims.*", write_hdf5(tmp_path / "a.h5", data))) == ["fields/p"]
    many = {"x": np.ones((3, 100)), **{f"settings/{number}": number for number in range(300)}}
    assert list(advised("--skip settings$", write_hdf5(tmp_path / "b.h5", many))) == ["x"]


def test_the_advice_for_a_lossy_type_is_a_flag_of_import(tmp_path, refused):
    refused(
        DataError,
        r"300 can't be stored as int8 unchanged. Choose .* --type\.$",
        write_hdf5(tmp_path / "a.h5", {"x": [300]}),
        types={"x": "int8"},
    )


def test_other_formats_are_named_rather_than_called_damaged(tmp_path, write, refused):
    with netcdf_file(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 1)
    refused(DataError, "a.nc is netCDF-3.*nccopy", tmp_path / "a.nc")
    for name in ("a.h5", "a.parquet", "a.csv", "a.jsonl", "a.tar", "a.arrow", "a.npy", "a.npz"):
        refused(
            DataError, "Git LFS pointer", write(name, "version https://git-lfs.github.com/spec/v1\noid 1\n")
        )


def write_virtual(path, rows, pieces):
    layout = h5py.VirtualLayout((rows, 2), "int64")
    for place, source in pieces:
        layout[place] = source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return path


def test_virtual_rows_without_a_source(tmp_path, values, refused, advised):
    write_hdf5(tmp_path / "piece.h5", {"x": [[1, 2]]})
    source = h5py.VirtualSource("piece.h5", "x", (1, 2))
    holed = write_virtual(tmp_path / "a.h5", 3, [(np.s_[:1], source), (np.s_[2:], source)])
    refused(DataError, "row 1 has no source", holed)
    assert advised("--raw", holed) == {"x": [[1, 2], [-1, -1], [1, 2]]}
    assert values(write_virtual(tmp_path / "b.h5", 1, [(np.s_[:, :1], source[:, :1])])) == {"x": [[1, -1]]}
    assert noted(values.report, "never written")
    longer = h5py.VirtualSource("piece.h5", "x", (2, 2))
    refused(DataError, "smaller than", write_virtual(tmp_path / "c.h5", 2, [(np.s_[:], longer)]))


def test_rows_come_once_however_they_are_reached(tmp_path, values, refused, advised):
    write_hdf5(tmp_path / "in" / "piece.h5", {"x": [[1, 2]]})
    write_virtual(tmp_path / "in" / "all.h5", 1, [(np.s_[:], h5py.VirtualSource("piece.h5", "x", (1, 2)))])
    assert advised("--skip piece.h5", "in") == {"x": [[1, 2]]}
    assert advised("--skip piece.h5", "in/all.h5", "in/piece.h5") == {"x": [[1, 2]]}
    write_hdf5(tmp_path / "runs" / "3" / "a.h5", {"x": [1]})
    os.symlink("3", tmp_path / "runs" / "latest")
    assert advised("--skip latest/a.h5", "runs") == {"x": [1]}
    os.symlink("runs/3/a.h5", tmp_path / "best.h5")
    refused(ConfigError, "through a link", [tmp_path / "best.h5", tmp_path / "runs" / "3"])


def test_files_that_are_links_into_a_cache(tmp_path, values):
    write_hdf5(tmp_path / "in" / "piece.h5", {"x": [[1, 2]]})
    path = write_virtual(
        tmp_path / "in" / "all.h5", 1, [(np.s_[:], h5py.VirtualSource("piece.h5", "x", (1, 2)))]
    )
    with h5py.File(path, "a") as file:
        file["y"] = h5py.ExternalLink("piece.h5", "x")
    for number, name in enumerate(["all.h5", "piece.h5"]):
        os.renames(tmp_path / "in" / name, blob := tmp_path / "blobs" / str(number) / "data")
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / name).symlink_to(blob)
    assert values(path) == {"x": [[1, 2]], "y": [[1, 2]]}


def test_robomimic_is_imported_by_the_advice_and_its_masks_are_mentioned(tmp_path, advised, values):
    data = {"data/demo_0/q": [1, 2], "data/demo_1/q": [3, 4, 5], "mask/train": [b"demo_0"]}
    path = write_hdf5(tmp_path / "a.h5", data)
    assert advised("--group data", path, "--logs") == {"q": [1, 2, 3, 4, 5]}
    values(path, logs=True, group="data")
    assert noted(values.report, "log_sets: 'train'") and not noted(values.report, "left out")
