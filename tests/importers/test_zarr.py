"""Stores that zarr and xarray write, imported and linked, against what those libraries read."""

import json
import pickle
import tracemalloc

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr import codecs

from objds import DataConfig, Reader, import_data, link
from objds.errors import AccessError, DataError, IntegrityError
from objds.format.links.zarr import codec_text, decoded_chunk
from objds.maintain.verify import verify_dataset
from tests.importers.netcdf_files import assert_as_xarray, both_ways, weather
from tests.support.programs import run_python

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning"
)

DATA = weather()
VALUES = np.arange(1, 1 + 11 * 5 * 7).reshape(11, 5, 7)
LAYOUTS = {
    2: {
        "blosc": {"compressors": numcodecs.Blosc("lz4", shuffle=2)},
        "fortran": {"order": "F", "compressors": numcodecs.Zlib(), "dtype": ">f4"},
        "nested": {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "compressors": numcodecs.GZip()},
        "delta": {"filters": numcodecs.Delta("i4", "i2"), "compressors": numcodecs.BZ2(), "order": "F"},
        "scaled": {"filters": numcodecs.FixedScaleOffset(5, 2, "f8", "i2"), "dtype": "f8"},
        "rounded": {"filters": [numcodecs.BitRound(3), numcodecs.Shuffle(4)], "dtype": "f4"},
        "bits": {"filters": numcodecs.PackBits(), "dtype": bool, "compressors": numcodecs.LZ4()},
        "lzma": {"compressors": numcodecs.LZMA(), "dtype": "c8"},
        "raw": {"compressors": None, "fill_value": None, "dtype": "f2"},
    },
    3: {
        "zstd": {},
        "raw": {"compressors": None, "dtype": "u2", "chunk_key_encoding": {"name": "v2", "separator": "."}},
        "big": {"serializer": codecs.BytesCodec(endian="big"), "compressors": codecs.GzipCodec()},
        "turned": {"filters": codecs.TransposeCodec(order=(2, 0, 1)), "compressors": codecs.BloscCodec()},
        "checked": {"compressors": [codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()], "dtype": "f8"},
        "sharded": {"shards": (6, 4, 8)},
        "index_first": {
            "shards": {"shape": (3, 6, 8), "index_location": "start"},
            "filters": codecs.TransposeCodec(order=(1, 2, 0)),
        },
        "delta": {
            "filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "i4"}}],
            "compressors": [{"name": "numcodecs.zlib", "configuration": {"level": 1}}],
        },
    },
}


@pytest.fixture
def config(config, tmp_path):
    return config.replace(allow_sources=[tmp_path], max_object_size=6000)


def upload(folder, config):
    store = config.root_store()
    for path in folder.rglob("*"):
        if path.is_file():
            store.put(f"{folder.name}/{path.relative_to(folder).as_posix()}", [path.read_bytes()])
    return store.url(folder.name)


@both_ways
@pytest.mark.parametrize("version", LAYOUTS)
def test_values_are_those_of_zarr(tmp_path, config, take, version):
    group = zarr.open_group(path := tmp_path / "a.zarr", zarr_format=version)
    for name, layout in LAYOUTS[version].items():
        options = {"dtype": "i4", "fill_value": 1, "chunks": (3, 2, 4), **layout}
        array = group.create_array(f"in/{name}", shape=VALUES.shape, **options)
        for rows in (slice(0, 3), slice(9, 11)):  # The others stay unwritten.
            array[rows] = (VALUES[rows] % 3 if name == "bits" else VALUES[rows]).astype(array.dtype)
    report = take(path, config)
    assert not [note for note in report.notes if "copied" in note]
    for index in (False, True):
        found = Reader(config, index=index)[:]
        for name in LAYOUTS[version]:
            np.testing.assert_array_equal(found[f"in/{name}"], group[f"in/{name}"][:], name)
    take(path, config, group="in", logs="axis", refresh=True)
    found = Reader(config)[:]
    for name in LAYOUTS[version]:
        np.testing.assert_array_equal(found[name], group[f"in/{name}"][:].reshape(-1, 7), name)


@both_ways
@pytest.mark.parametrize(("version", "consolidated"), [(2, True), (2, False), (3, True), (3, False)])
def test_values_are_those_of_xarray(tmp_path, config, take, version, consolidated):
    data = DATA.assign(
        wet=DATA["z"].where(DATA["land"]),
        marked=DATA["z"].where(DATA["land"]),
        name=("time", list("abcdefghijké")),
    )
    encoding = {
        "t": {"chunks": (5, 2, 3, 8), **({"shards": (10, 4, 6, 8)} if version == 3 else {})},
        "wet": {"dtype": "i4", "scale_factor": 2**-8, "add_offset": 1.0, "_FillValue": -1},
        "marked": {"_FillValue": -999.0},
    }
    data.to_zarr(
        path := tmp_path / "a.zarr", zarr_format=version, consolidated=consolidated, encoding=encoding
    )
    expected = xr.open_zarr(path, chunks=None, consolidated=consolidated)
    take(path, config)
    assert_as_xarray(config, expected)
    sel = {"level": [1000, 50], "lat": slice(20, -40), "lon": 90, "time": slice("2019-12-30", "2020-01-07")}
    take(path, config, sel=sel, refresh=True)
    assert_as_xarray(config, expected.sel(sel))


@both_ways
def test_stores_in_a_folder_or_a_glob_are_joined(tmp_path, config, take):
    for name in ("t", "z"):
        for year in ("2020", "2019"):
            DATA[[name]].sel(time=year).to_zarr(tmp_path / "in" / f"{name}_{year}.zarr", zarr_format=2)
    take(tmp_path / "in" / "*_2019.zarr", config)
    take(tmp_path / "in", config)
    assert_as_xarray(config, DATA[["t", "z"]])


@both_ways
def test_a_store_that_has_grown_is_taken_from_where_it_ended(tmp_path, config, take):
    DATA.sel(time="2019").to_zarr(path := tmp_path / "a.zarr")
    take(path, config)
    assert not take(path, config).published
    DATA.sel(time="2020").drop_vars("land").to_zarr(path, append_dim="time")
    with pytest.raises(DataError, match="changed after"):
        take(path, config)
    take(path, config, sel={"time": slice("2020", None)})
    assert_as_xarray(config, DATA)


@pytest.mark.parametrize(
    "take", [import_data, link, lambda *given: link(*given, quick=True, engine="spawn", workers=1)]
)
def test_a_store_in_a_bucket(tmp_path, proxy, take):
    config = DataConfig(**proxy.location, dataset_name="d")
    data = DATA.assign(z=DATA["z"].where(DATA["time.year"] == 2020))  # Its first chunks aren't written.
    encoding = {"t": {"chunks": (2, 5, 6, 8), "shards": (8, 5, 6, 8)}, "z": {"chunks": (2, 6, 8)}}
    data.to_zarr(tmp_path / "a.zarr", encoding=encoding, consolidated=False)
    take(upload(tmp_path / "a.zarr", config), config)
    assert_as_xarray(config, data)


@pytest.mark.parametrize("quick", [False, True])
def test_a_changed_or_lost_chunk_gives_no_row(tmp_path, config, quick):
    array = zarr.create_array(path := tmp_path / "x.zarr", data=VALUES, chunks=(4, 5, 7), compressors=None)
    link(path, config, quick=quick, workers=1)
    with pytest.raises(AccessError, match="allow_sources"):
        Reader(config.replace(allow_sources=None))
    array[4] = 0
    (path / "c/2/0/0").unlink()
    reader = Reader(config, index=True)
    np.testing.assert_array_equal(reader[0]["x"], VALUES[0])
    for row, cause in ((5, "c/1/0/0 has changed"), (10, "c/2/0/0 is missing")):
        with pytest.raises(IntegrityError, match=cause):
            reader[row]
    assert verify_dataset(config.store(), sources=config.sources()).faults


class Payload:
    def __reduce__(self):
        return pytest.fail, ("A chunk was unpickled.",)


@both_ways
@pytest.mark.parametrize("dtype", ["|O", "<i8"])
def test_pickles_are_never_loaded(tmp_path, config, take, dtype):
    group = zarr.open_group(path := tmp_path / "a.zarr", zarr_format=2)
    for name in ("x", "bad"):
        group.create_array(name, data=np.arange(3), compressors=None)
    described = json.loads((path / "bad/.zarray").read_text())
    (path / "bad/.zarray").write_text(json.dumps(described | {"dtype": dtype, "filters": [{"id": "pickle"}]}))
    (path / "bad/0").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(DataError, match=r"'bad'.*--skip bad"):
        take(path, config)
    take(path, config, skip="bad")
    assert Reader(config)[:]["x"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="not among the safe"):
        codec_text({"id": "pickle"})


@pytest.mark.parametrize("name", ["zstd", "blosc", "lz4", "zlib", "gzip", "bz2", "lzma"])
def test_a_chunk_is_not_inflated_past_its_size(name):
    codec = numcodecs.get_codec({"id": name})
    stored, text = codec.encode(bytes(2**22)), (codec_text(codec.get_config()),)
    assert len(decoded_chunk(stored, text, 2**22)) == 2**22
    for wrong, size in ((stored, 100), (stored[:-9], 2**22)):
        with pytest.raises(ValueError, match=r"inflate|cut short|not valid"):
            decoded_chunk(wrong, text, size)


def test_a_checksum_that_needs_the_extra_is_not_taken_for_damage():
    program = """
import sys
sys.modules["google_crc32c"] = sys.modules["crc32c"] = None
from objds.errors import MissingExtraError
from objds.format.links.zarr import codec_text, decoded_chunk
try:
    decoded_chunk(bytes(4), (codec_text({"id": "crc32c"}),), 0)
except MissingExtraError as error:
    print(error)
"""
    assert run_python("-c", program).strip().endswith('pip install "objds[zarr]"')


@both_ways
@pytest.mark.parametrize(
    ("file", "contents"),
    [("zarr.json", b'{"zarr_format": 3, "node'), ("c/0/0/0", b"junk" * 99)],
)
def test_a_damaged_store_is_refused_by_name(tmp_path, config, take, file, contents):
    zarr.create_array(path := tmp_path / "x.zarr", data=VALUES, chunks=(2, 5, 7), shards=(4, 5, 7))
    (path / file).write_bytes(contents)
    with pytest.raises(DataError, match=r"x\.zarr"):
        take(path, config)


def test_a_survey_takes_no_memory_for_each_chunk(tmp_path, config):
    zarr.create_array(path := tmp_path / "x.zarr", shape=(10**4, 10**3), chunks=(1, 1), dtype="f4")
    tracemalloc.start()
    try:
        assert link(path, config.replace(max_object_size=2**18), dry_run=True).rows == 10**4
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
