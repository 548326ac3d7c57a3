"""Linked values equal h5py's and an import's, however the file holds them."""

import ctypes
import itertools
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

from objds import DataConfig, Reader, import_data, link
from objds.errors import ConfigError, DataError
from tests.importers.helpers import assert_same, noted, write_hdf5
from tests.support.linking import write_images

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    *map(
        dict,
        (
            hdf5plugin.Blosc(),
            hdf5plugin.Zstd(),
            hdf5plugin.LZ4(),
            hdf5plugin.Bitshuffle(),
            hdf5plugin.BZip2(),
        ),
    ),
]
TYPES = ["u1", "<i2", ">i4", ">u8", "<f2", ">f4", "<f8", ">c8", "?", "S5"]


@pytest.fixture
def linked(tmp_path):
    """Links and imports, and returns the rows once both agree, in both modes and in any order."""
    names = itertools.count()

    def run(*sources, size=600, compressor=None, **options):
        ours, theirs = (
            DataConfig(tmp_path, dataset_name=f"d{next(names)}", max_object_size=size, compressor=compressor)
            for _ in range(2)
        )
        run.report, run.config = link(sources, ours, **options), ours
        assert import_data(sources, theirs, **options).attributes == run.report.attributes
        with Reader(theirs) as imported:
            order = np.random.default_rng(0).permutation(len(imported))[:40]
            for index in (False, True):
                with Reader(ours, index=index) as reader:
                    assert_same(reader[order], imported[order])
                    assert_same(rows := reader[:], imported[:])
                    assert reader.logs == imported.logs
        return rows

    return run


def random_values(draw, dtype, shape):
    numbers = draw.integers(0, 100, shape)
    return numbers % 2 == 0 if dtype == "?" else numbers.astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_generated_layouts(tmp_path, linked, seed):
    draw, path = np.random.default_rng(seed), tmp_path / "a.h5"
    rows, libver = int(draw.integers(1, 50)), ("earliest", "latest")[seed % 2]
    with h5py.File(path, "w", libver=libver, userblock_size=(0, 512, 2048)[seed % 3]) as file:
        for number, filters in enumerate([None, None, None, *FILTERS, *FILTERS]):
            shape = (rows, *draw.integers(1, 7, draw.integers(0, 4)).tolist())
            dtype = TYPES[draw.integers(len(TYPES))]
            chunks = None if filters is None else tuple(int(draw.integers(1, size + 1)) for size in shape)
            fill = {"fillvalue": 7} if np.dtype(dtype).kind in "iuf" and number % 2 else {}
            dataset = file.create_dataset(
                f"d{number}", shape, dtype, chunks=chunks, **fill, **(filters or {})
            )
            written = rows if number % 3 else int(draw.integers(0, rows + 1)) * bool(number)
            if written:
                dataset[:written] = random_values(draw, dtype, (written, *shape[1:]))
    with h5py.File(path) as file:
        assert_same(linked(path, size=4000), {name: file[name][()] for name in file})
    assert not noted(linked.report, "copied")


@pytest.mark.slow
def test_lossy_and_packing_filters_and_large_contiguous_arrays(tmp_path, linked):
    draw, path = np.random.default_rng(0), tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        values = draw.random((9, 16, 16), "float32")
        file.create_dataset("zfp", data=values, chunks=(4, 16, 16), **hdf5plugin.Zfp(accuracy=0.01))
        file.create_dataset("blosc2", data=values, chunks=(4, 16, 8), **hdf5plugin.Blosc2())
        file.create_dataset("scaled", data=values, chunks=(2, 8, 16), scaleoffset=2)
        file["wide"], file["deep"] = draw.random((9, 20_001)), draw.random((9, 5, 70, 61))
    with h5py.File(path) as file:
        assert_same(linked(path, size="1MB"), {name: file[name][()] for name in file})


def test_filter_masks_and_unfiltered_edges(tmp_path, linked):
    values, path = np.arange(40, dtype="int32").reshape(10, 4), tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("masked", data=values, chunks=(2, 4), compression="gzip", shuffle=True)
        dataset = file.create_dataset(
            "skips", (10, 4), "int32", chunks=(5, 4), compression="gzip", shuffle=True
        )
        dataset.id.write_direct_chunk((0, 0), values[:5].tobytes(), 0b11)
        dataset.id.write_direct_chunk((5, 0), zlib.compress(values[5:].tobytes()), 0b01)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_chunk((4, 3))
        settings.set_shuffle()
        assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) >= 0
        space = h5py.h5s.create_simple((10, 4))
        h5py.Dataset(h5py.h5d.create(file.id, b"edges", h5py.h5t.STD_I32LE, space, settings))[...] = values
    assert_same(linked(path, size=64), dict.fromkeys(["masked", "skips", "edges"], values))


def test_compound_types_enums_and_opaque_bytes(tmp_path, linked):
    inner = np.dtype([("x", ">f4"), ("on", "?")])
    dtype = np.dtype([("id", "u1"), ("pose", ">f8", (2, 3)), ("inner", inner), ("name", "S3")], align=True)
    table = np.zeros(30, dtype)
    table["id"], table["pose"], table["name"] = range(30), np.arange(180).reshape(30, 2, 3), b"ab"
    table["inner"]["x"], table["inner"]["on"] = np.arange(30) / 4, np.arange(30) % 2
    path = write_hdf5(tmp_path / "a.h5", {"plain": table, "blob": np.frombuffer(bytes(range(90)), "V3")})
    with h5py.File(path, "a") as file:
        file.create_dataset("packed", data=table, chunks=(7,), compression="gzip", shuffle=True)
        file.create_dataset("kind", data=np.arange(30) % 2, dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i2"))
    rows = linked(path)
    assert (rows["packed/pose"] == table["pose"]).all() and (
        rows["plain/inner/x"] == table["inner"]["x"]
    ).all()
    assert rows["blob"][1] == bytes([3, 4, 5]) and not noted(linked.report, "copied")


@pytest.mark.parametrize("compressor", [None, {"complib": "blosc", "complevel": 3}])
def test_what_has_no_address_is_copied_with_a_note(tmp_path, linked, compressor):
    path = tmp_path / "a.h5"
    write_images(path)
    with h5py.File(path, "a") as file:
        file["text"] = [f"row {row}" * (row % 4) * 400 for row in range(60)]
        ragged = file.create_dataset("ragged", (60,), h5py.vlen_dtype("float32"))
        for row in range(60):
            ragged[row] = np.arange(row % 5)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_layout(h5py.h5d.COMPACT)
        space = h5py.h5s.create_simple((60,))
        h5py.Dataset(h5py.h5d.create(file.id, b"small", h5py.h5t.STD_I16BE, space, settings))[:] = range(60)
        (spaced := h5py.h5t.C_S1.copy()).set_size(4)
        spaced.set_strpad(h5py.h5t.STR_SPACEPAD)
        h5py.Dataset(h5py.h5d.create(file.id, b"spaced", spaced, space))[:] = b"ab"
    rows = linked(path, size="60kB", compressor=compressor)
    assert rows["small"].tolist() == list(range(60)) and rows["spaced"][0] == b"ab"
    assert noted(linked.report, "'small' has no address to link to (compact), so 120 B")
    assert noted(linked.report, "'text' has no address to link to (variable-length)")
    assert not noted(linked.report, "'image'")


def test_decoding_and_conversions_are_those_of_an_import(tmp_path, linked):
    for name, width, scale, epoch in (("a", 3, 0.5, 2000), ("b", 5, 0.25, 2001)):
        with h5py.File(tmp_path / f"{name}.nc", "w") as file:
            packed = file.create_dataset(
                "t", data=np.arange(-8, 32, dtype=">i2").reshape(10, 4), chunks=(3, 2)
            )
            packed.attrs.update(
                scale_factor=np.float32(scale), add_offset=np.float32(1), _FillValue=np.int16(3)
            )
            packed.attrs["valid_max"] = np.int16(29)
            file.create_dataset("u", data=np.arange(-5, 5, dtype="i1")).attrs["_Unsigned"] = "true"
            file.create_dataset("time", data=np.arange(10)).attrs["units"] = f"days since {epoch}-01-01"
            file["varies"], file["wider"] = np.ones((10, width, 2)), np.arange(10, dtype=f"i{width // 2}")
            file["label"], file["jpeg"] = ["cat", "dog"] * 5, np.ones((10, width), "u1")
    sources = tmp_path / "a.nc", tmp_path / "b.nc"
    rows = linked(
        *sources, vary="varies", types={"varies": "float32", "jpeg": "bytes"}, classes=["dog", "cat"]
    )
    assert np.isnan(rows["t"]).sum() == 6 and rows["t"][10, 0] == -1 and rows["u"][0] == 251
    assert (
        rows["time"][10] == 366
        and rows["label"][:2].tolist() == [1, 0]
        and rows["varies"][19].shape == (5, 2)
    )
    assert not any(noted(linked.report, f"'{name}' has no") for name in ("t", "varies", "wider", "jpeg"))
    assert linked(sources[0], raw=True)["t"].dtype == "int16"
    with pytest.raises(DataError, match=r"'/u' in .*a\.nc: 251 can't be stored as int8"):
        link(sources[0], DataConfig(tmp_path, dataset_name="narrow"), types={"u": "int8"})


@pytest.mark.parametrize("row_axis", ["first", "last"])
def test_matlab_arrays_are_transposed(tmp_path, linked, row_axis):
    values = np.arange(6 * 4 * 6.0).reshape(6, 4, 6)
    pairs = np.rec.fromarrays([values, -values], names="real,imag")
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name, data, chunks in (
            ("plain", values, None),
            ("z", pairs, (4, 3, 2)),
            ("v", values[:1, 0], None),
        ):
            file.create_dataset(name, data=data, chunks=chunks).attrs["MATLAB_class"] = np.bytes_("double")
    rows = linked(tmp_path / "a.mat", row_axis=row_axis)
    assert (rows["plain"][1] == (values.T[1] if row_axis == "first" else values.T[..., 1])).all()
    assert not noted(linked.report, "copied")


def test_anything_else_is_refused_by_name(tmp_path):
    write_images(other := tmp_path / "in" / "other.h5")
    with h5py.File(path := tmp_path / "in" / "a.h5", "w") as file:
        layout = h5py.VirtualLayout((60,), "int64")
        layout[:] = h5py.VirtualSource(other, "number", (60,))
        file.create_virtual_dataset("virtual", layout)
        file["outside"], file["fine"] = h5py.ExternalLink("other.h5", "number"), range(60)
        (odd := h5py.h5t.STD_I16LE.copy()).set_precision(12)
        h5py.h5d.create(file.id, b"odd", odd, h5py.h5s.create_simple((60,)))
    config = DataConfig(tmp_path, dataset_name="d")
    with pytest.raises(
        DataError, match=r"'odd' has numbers of an unusual.*'outside' is a link.*'virtual' is virt"
    ):
        link(path, config)
    assert link(path, config, skip=["odd", "outside", "virtual"]).rows == 60
    np.savez(tmp_path / "a.npz", np.arange(3))
    with pytest.raises(ConfigError, match=r"Only hdf5, .* can be linked"):
        link(tmp_path / "a.npz", config)
    with h5py.File(path, "w") as file:
        file.create_dataset("columns", (2**20, 2**10), "float32", chunks=(2**20, 1))
    with pytest.raises(DataError, match=r"chunks of 'columns' .* span 1,048,576 rows"):
        link(path, config, refresh=True)


def test_shards_are_even_and_end_at_chunk_borders(tmp_path, linked):
    write_images(tmp_path / "big" / "a.h5", 400, chunks=(7, 4, 8))
    linked(tmp_path / "big", size=136 * 30)
    assert [shard.rows for shard in linked.config.history().commits[0].change.shards] == [28] * 14 + [8]
    for number in range(25):
        write_images(tmp_path / "tiny" / f"{number}.h5", 4, 4 * number)
    assert linked(tmp_path / "tiny", size=136 * 40)["number"].tolist() == list(range(100))
    assert [shard.rows for shard in linked.config.history().commits[0].change.shards] == [40, 40, 20]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_kind_of_chunk_index(tmp_path, linked, libver):
    """HDF5 chooses the index by the axes that can grow, and lists one kind's chunks at the wrong places."""
    draw, path, shape = np.random.default_rng(0), tmp_path / "a.h5", (5, 7, 4)
    boxes = [np.s_[:], np.s_[:1], np.s_[2:4, :3, :1], np.s_[:2, :3, 2:], np.s_[:4, :3, :2], np.s_[:0]]
    with h5py.File(path, "w", libver=libver) as file:
        for number, limits in enumerate(itertools.product(*[(size, size + 5, None) for size in shape])):
            for kind, box in enumerate(boxes if limits.count(None) == 1 else boxes[:1]):
                settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                if None not in limits and number % 3:  # These have no index at all.
                    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                options = {"maxshape": limits, "dcpl": settings, "shuffle": bool(kind % 2), "fillvalue": -1}
                dataset = file.create_dataset(f"d{number}_{kind}", shape, "i2", chunks=(2, 3, 2), **options)
                dataset[box] = draw.integers(0, 999, shape)[box]
    with h5py.File(path) as file:
        assert_same(linked(path, size="1MB"), {name: file[name][()] for name in file})
    assert not noted(linked.report, "copied")
