import os
import sys
from functools import partial

import h5py
import hdf5plugin
import numpy as np
import pytest
import tables

from objds import Reader, import_data, link
from objds.errors import ConfigError, DataError, MissingExtraError, SchemaError
from tests.importers.helpers import assert_same, encoded_image, noted, stored_json, write_hdf5

pytestmark = pytest.mark.usefixtures("small_batches")

X = np.arange(50 * 6, dtype="float32").reshape(50, 2, 3)
Y = np.arange(50)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source.h5"


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        dict(hdf5plugin.Zstd()),
        dict(hdf5plugin.Blosc2()),
    ],
)
def test_nested_groups_and_filters(path, imported, storage):
    data = {"in/deep/x": X, "y": Y}
    assert_same(imported(write_hdf5(path, data, **storage)), data)


@pytest.mark.parametrize("chunks", [(1, 2, 3), (7, 1, 1), (50, 1, 3)])
def test_any_chunk_shape(path, imported, chunks):
    assert_same(imported(write_hdf5(path, {"x": X}, chunks=chunks)), {"x": X})


def test_number_types_in_both_byte_orders(path, imported):
    codes = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
    data = {order + code: Y.astype(order + code) for order in "<>" for code in codes} | {"bool": Y % 2 == 0}
    assert_same(imported(write_hdf5(path, data)), data)


def test_strings_and_ragged_arrays(path, imported):
    texts = ["", "naïve ☃", "a\nb"]
    ragged = [np.array(values, "int32") for values in ([1, 2], [], [300])]
    with h5py.File(path, "w") as file:
        file["fixed"] = np.array([b"ab", b"", b"\xff\xfe\xfd"])
        file["text"] = texts
        file["pairs"] = [[text, "x"] for text in texts]
        for name, element in {"little": "<i4", "big": ">i4"}.items():
            dataset = file.create_dataset(name, (3,), h5py.vlen_dtype(np.dtype(element)))
            for row, values in enumerate(ragged):
                dataset[row] = values
    expected = {
        "fixed": np.array([b"ab", b"", b"\xff\xfe\xfd"]),
        "text": texts,
        "pairs": [b'["","x"]', '["naïve ☃","x"]'.encode(), b'["a\\nb","x"]'],
        "little": ragged,
        "big": ragged,
    }
    assert_same(imported(path), expected)


def test_text_that_is_not_utf8_is_refused_or_kept_as_bytes(path, imported, refused):
    write_hdf5(path, {"name": [b"ok", b"caf\xe9"]})
    refused(DataError, r"source.h5.*row 1.*'name'.*--type name=bytes", path)
    assert imported(path, types={"name": "bytes"})["name"] == [b"ok", b"caf\xe9"]


def test_encoded_images_in_a_ragged_dataset(path, imported):
    with h5py.File(path, "w") as file:
        file.create_dataset("jpeg", (1,), h5py.vlen_dtype("uint8"))[0] = np.frombuffer(encoded_image(9), "u1")
    assert imported(path, types={"jpeg": "image"})["jpeg"] == [encoded_image(9)]
    assert imported.report.attributes[0].type == "image"


def test_compound_fields_become_attributes(path, imported):
    dtype = [("id", ">i4"), ("pos", "f4", (3,)), ("in", [("tag", "S2")]), ("note", h5py.string_dtype())]
    table = np.array([(1, [1, 2, 3], (b"a",), "one"), (2, [4, 5, 6], (b"bc",), "two")], dtype)
    write_hdf5(path, {"t": table})
    expected = {"id": table["id"], "pos": table["pos"], "in/tag": table["in"]["tag"], "note": ["one", "two"]}
    assert_same(imported(path), {f"t/{name}": values for name, values in expected.items()})
    assert_same(imported(path, group="t"), expected)
    assert list(imported(path, select=["t/pos", "t/id"])) == ["t/pos", "t/id"]


def test_the_advice_for_padded_images_gives_images(tmp_path, advised):
    """ALOHA pads each episode's JPEGs to its longest."""
    for episode, width in enumerate((700, 800)):
        padded = [np.frombuffer(encoded_image(shade, "JPEG").ljust(width, b"\0"), "u1") for shade in (0, 250)]
        write_hdf5(tmp_path / "in" / f"episode_{episode}.hdf5", {"images/top": padded})
    images = advised("--type images/top=image", "in", "--log-per", "file")["images/top"]
    assert [image[0][0][0] > 200 for image in images] == [False, True] * 2


def test_enum_names_and_hdf5_attributes_are_kept(path, imported, config):
    with h5py.File(path, "w") as file:
        file.attrs["rate"] = np.array([1.5, np.nan])
        colour = file.create_dataset(
            "colour", data=[0, 7], dtype=h5py.enum_dtype({"red": 0, "blue": 7}, "u1")
        )
        colour.attrs["unit"] = np.bytes_(b"\xb5m")
    assert_same(imported(path), {"colour": np.array([0, 7], "u1")})
    assert stored_json(config, "import.json") == {
        "meanings": {"colour": {"enum": {"red": 0, "blue": 7}}},
        "sources": {str(path): {"/": {"rate": [1.5, "nan"]}}},
    }
    assert noted(imported.report, "'unit' of 'colour' was left out")


def test_enums_that_disagree_are_refused(tmp_path, refused):
    for name, names in {"a.h5": {"cat": 0, "dog": 1}, "b.h5": {"dog": 0, "cat": 1}}.items():
        write_hdf5(tmp_path / "in" / name, {"kind": [0, 1]}, dtype=h5py.enum_dtype(names, "u1"))
    refused(SchemaError, "'kind' stand for.*a.h5.*b.h5", tmp_path / "in")


def test_datasets_of_other_lengths_are_named_with_the_flags(path, imported, refused):
    write_hdf5(path, {"x": X, "y": Y, "meta/class names": [1, 2], "dt": 0.1})
    refused(
        DataError,
        "50 rows: 'x', 'y'.*a scalar: 'dt'.*--select.*--skip dt --skip 'meta/class names'",
        path,
    )
    assert_same(imported(path, skip=["dt", "meta"]), {"x": X, "y": Y})
    assert_same(imported(path, select="[xy]"), {"x": X, "y": Y})
    refused(ConfigError, "--skip 'typo' matches nothing.*'x'", path, select="x", skip="typo")
    refused(ConfigError, "--select 'typo' matches nothing.*'x'", path, select="typo")


def test_choice_of_group(path, imported, refused):
    write_hdf5(path, {"train/x": X, "test/x": X[:5]})
    assert_same(imported(path, group="/test/"), {"x": X[:5]})
    refused(ConfigError, "no group 'val'.*'test', 'train'", path, group="val")


def test_unsupported_datasets_are_all_named(path, imported, refused):
    with h5py.File(path, "w") as file:
        file["y"] = Y
        file.create_dataset("refs", (50,), h5py.ref_dtype)
        file["hollow"] = np.zeros((50, 0))
        file["bad\nname"] = Y
    refused(DataError, r"'bad\\nname'.*'hollow'.*'refs' holds references.*--skip refs", path)
    assert_same(imported(path, select="y"), {"y": Y})


def test_links(path, tmp_path, imported, refused):
    write_hdf5(tmp_path / "beside.h5", {"x": X})
    with h5py.File(path, "w") as file:
        file["g/y"] = Y
        file["g/loop"] = file["g"]
        file["alias"] = h5py.SoftLink("/g/y")
        file["x"] = h5py.ExternalLink("beside.h5", "/x")
        file["gone"] = h5py.SoftLink("/nowhere")
    refused(DataError, "'gone' is a link to '/nowhere'", path)
    assert_same(imported(path, skip="gone"), {"g/y": Y, "alias": Y, "x": X})
    assert any("'g/loop' links to a group above" in note for note in imported.report.notes)


def test_nothing_outside_the_files_folder_is_read(tmp_path, refused):
    outside = write_hdf5(tmp_path / "outside.h5", {"y": Y})
    Y.tofile(tmp_path / "raw")
    layout = h5py.VirtualLayout((50,), "int64")
    layout[:] = h5py.VirtualSource(outside, "y", (50,))
    with h5py.File(write_hdf5(tmp_path / "in" / "a.h5", {}), "a") as file:
        file["link"] = h5py.ExternalLink("../outside.h5", "/y")
        file["soft"] = h5py.SoftLink("/link")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (50,), "int64", external=[(tmp_path / "raw", 0, 400)])
    for name in ("link", "soft", "virtual", "raw"):
        refused(DataError, f"'{name}' .*outside", tmp_path / "in", select=name)


def test_a_virtual_dataset_is_never_read_as_fill_values(path, tmp_path, imported, refused):
    layout = h5py.VirtualLayout((50,), "int64")
    layout[:] = h5py.VirtualSource(write_hdf5(tmp_path / "piece.h5", {"y": Y}).name, "y", (50,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("y", layout)
    assert_same(imported(path), {"y": Y})
    os.remove(tmp_path / "piece.h5")
    refused(DataError, "'piece.h5', which is missing", path)


def test_a_missing_filter_is_named(path, refused, monkeypatch):
    write_hdf5(path, {"y": Y}, compression=40000, allow_unknown_filter=True)
    refused(DataError, "filter 40000", path)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    refused(MissingExtraError, r"objds\[hdf5plugin\]", path)


def test_damaged_files_are_named(path, refused):
    with h5py.File(write_hdf5(path, {"x": X}, compression="gzip", chunks=(10, 2, 3))) as file:
        offset = file["x"].id.get_chunk_info(4).byte_offset
    whole = path.read_bytes()
    for damaged in (whole[:offset] + bytes(8) + whole[offset + 8 :], whole[:-100], b""):
        path.write_bytes(damaged)
        refused(DataError, "Can't read .*source.h5", path)


def test_pytables_tables_and_arrays(path, imported):
    table = np.array([(1, True, 1 + 2j), (2, False, 3j)], [("id", "i4"), ("ok", "?"), ("z", "c16")])
    ragged = {
        "big": (tables.Int32Atom(), [np.array([1, 300], "i4"), np.array([], "i4")]),
        "points": (tables.Float32Atom(shape=(2,)), [np.ones((3, 2), "f4"), np.zeros((1, 2), "f4")]),
        "flags": (tables.BoolAtom(), [np.array([True, False]), np.array([True])]),
        "raw": (tables.VLStringAtom(), [b"a\0", b""]),
        "text": (tables.VLUnicodeAtom(), ["☃😀", ""]),
    }
    with tables.open_file(path, "w") as file:
        file.create_table("/", "t", table, filters=tables.Filters(1, "blosc")).cols.id.create_index()
        file.create_earray("/", "mask", obj=np.eye(2, dtype=bool), filters=tables.Filters(1, "bzip2"))
        for name, (atom, rows) in ragged.items():
            array = file.create_vlarray("/", name, atom, byteorder="big" if name in ("big", "text") else None)
            for row in rows:
                array.append(row)
    expected = {f"t/{name}": table[name] for name in table.dtype.names} | {"mask": np.eye(2, dtype=bool)}
    assert_same(imported(path), expected | {name: rows for name, (_, rows) in ragged.items()})
    assert imported.report.files == ()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:serializing objects with pickle")
def test_pickles_are_never_loaded(path, tmp_path, imported, refused):
    with tables.open_file(path, "w") as file:
        file.create_array("/", "y", Y[:1]).attrs.extra = MakesAFolder(tmp_path / "loaded")
        file.create_vlarray("/", "objects", tables.ObjectAtom()).append(MakesAFolder(tmp_path / "loaded"))
    refused(DataError, "'objects' holds pickled objects", path)
    assert b"mkdir" in imported(path, types={"objects": "bytes"})["objects"][0]
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(("name", "block"), [("a.csv", 0), ("a.tsv", 512), ("a.json", 0), ("a.tar", 0)])
def test_contents_beat_the_name(tmp_path, values, name, block):
    with h5py.File(tmp_path / name, "w", userblock_size=block) as file:
        file["x"] = [1, 2]
    assert values(tmp_path / name) == values(tmp_path / name, format="hdf5") == {"x": [1, 2]}


@pytest.mark.parametrize("bits", [1, 8])
def test_bools_as_newer_and_older_pytables_declare_them(path, config, bits):
    """h5py can't set a bit field's precision, so it is changed in the encoded type."""
    flag = h5py.h5t.decode(h5py.h5t.STD_B8LE.encode()[:-2] + bytes([bits, 0]))
    record = h5py.h5t.create(h5py.h5t.COMPOUND, 3)
    record.insert(b"n", 0, h5py.h5t.STD_U8LE)
    record.insert(b"pair", 1, h5py.h5t.array_create(flag, (2,)))
    stored = np.uint8([[7, 1, 0], [9, 0, 1]])
    with h5py.File(path, "w") as file:
        for name, kind, values in ((b"t", record, stored), (b"ok", flag, stored[:, 1].copy())):
            dataset = h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple((2,)))
            dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values, kind)
        h5py.h5a.create(dataset, b"checked", flag, h5py.h5s.create_simple(())).write(np.ones((), "u1"), flag)
    expected = {"ok": stored[:, 1] == 1, "t/n": stored[:, 0], "t/pair": stored[:, 1:] == 1}
    config = config.replace(allow_sources=[path])
    for take in (import_data, partial(link, workers=1)):
        take(path, config, refresh=True)
        assert_same(Reader(config)[:], expected)
        assert stored_json(config, "import.json")["sources"][str(path)]["ok"] == {"checked": True}
