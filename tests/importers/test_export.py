import base64
import gzip
import json

import h5py
import numpy as np
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from objds import DataConfig, DataEditor, DataSaver, Reader, Windows, import_data
from objds.errors import ConfigError, DataError, IntegrityError, ObjdsWarning, RowIndexError, StoreError
from objds.importers import export_data
from objds.schema import NUMBER_TYPES, DataAttribute
from tests.importers.helpers import assert_same, encoded_image, stored_file
from tests.support.command import objds

ENDINGS = pytest.mark.parametrize("ending", ["h5", "npz"])
SCHEMA = [
    DataAttribute("z/first", "int8", (1,)),
    *(DataAttribute(f"fixed/{name}", name, (2, 3)) for name in NUMBER_TYPES),
    *(DataAttribute(f"ragged/{name}", name, (None,)) for name in NUMBER_TYPES),
    DataAttribute("grid", "float32", (None, 2, None)),
    DataAttribute("even", "int16", (None,)),
    DataAttribute("word", "string", (2,), 3),
    *(DataAttribute(name, name) for name in ("str", "bytes", "json", "image")),
    DataAttribute("z/nul", "str"),
]


def rows(start, stop):
    numbers = range(start, stop)
    random = np.random.default_rng(start)
    batch = {
        "even": [np.int16([n, n]) for n in numbers],
        "word": [[b"a\0b", str(n)] for n in numbers],
        "str": ["é" * (n % 3) for n in numbers],
        "z/nul": ["x\0" if n == 9 else f"☃{n}" for n in numbers],
        "bytes": [bytes(n % 3) for n in numbers],
        "json": [[None, {"n": n, "big": 2**70}, "", 0.1][n % 4] for n in numbers],
        "image": list(map(encoded_image, numbers)),
    }
    for one in SCHEMA:
        shapes = [[size or n % 3 for size in one.shape] for n in numbers]
        if one.name not in batch:
            batch[one.name] = [
                random.integers(0, 2 if one.type == "bool" else 99, shape).astype(one.dtype)
                for shape in shapes
            ]
    return batch


def everything(config):
    reader = Reader(config)
    return reader.take(range(len(reader)), decode=False)


def saved(config, batch):
    attributes = [(name, values.dtype, values.shape[1:]) for name, values in batch.items()]
    with DataSaver(config.replace(attributes=attributes)) as saver:
        saver(batch)
    return config


@ENDINGS
def test_every_type_files_and_logs_come_back(location, tmp_path, config, ending):
    original = DataConfig(**location, dataset_name="all", attributes=SCHEMA, max_object_size=3000)
    files = {"../odd name": b"\0vocabulary", "empty": b""}
    with DataSaver(original) as saver:
        saver(rows(0, 2))
        saver.append_log("train", rows(2, 8), anchors={"train": [5, 1, 1], "a/b": [0], "none": []})
        saver.append_log("no rows", [])
        saver.append_log("a/b", rows(8, 12), anchors={"train": [0]})
        for name, contents in files.items():
            (tmp_path / "file").write_bytes(contents)
            saver({name: tmp_path / "file"}, filetype=True)
    assert export_data(original, tmp_path / f"out.{ending}") == 12
    assert import_data(tmp_path / f"out.{ending}", config).attributes == tuple(SCHEMA)
    assert_same(everything(config), everything(original))
    reader = Reader(config)
    assert dict(reader.logs) == dict(Reader(original).logs)
    assert [reader.anchors(name).tolist() for name in ("train", "a/b", "none")] == [[7, 3, 3, 8], [2], []]
    assert {name: stored_file(config, name) for name in reader.get_filetype_list} == files


def test_the_files_are_ordinary(tmp_path, config):
    with DataSaver(config.replace(attributes=SCHEMA)) as saver:
        saver(batch := rows(0, 5))
    export_data(config, tmp_path / "out.h5")
    export_data(config, tmp_path / "out.npz")
    with h5py.File(tmp_path / "out.h5") as file, np.load(tmp_path / "out.npz") as archive:
        for either in (file, archive):
            assert np.array_equal(either["fixed/float64"], batch["fixed/float64"])
        assert file["str"].asstr()[:].tolist() == batch["str"]
        assert file["image"][4].tobytes() == batch["image"][4]
        assert file["ragged/int32"][2].tolist() == batch["ragged/int32"][2].tolist()
        start, stop = archive["__objds__/offsets/even"][3:5]
        assert archive["even"][start:stop].tolist() == [3, 3]


@ENDINGS
def test_plain_datasets_need_no_manifest(tmp_path, config, ending):
    batch = {"y": np.arange(3), "x": np.ones((3, 1), "f2")}
    original = saved(config.replace(dataset_name="plain"), batch)
    saved(original, batch)
    export_data(original, path := tmp_path / f"out.{ending}", version=1)
    with (h5py.File if ending == "h5" else np.load)(path) as file:
        # Older h5py lists a File by name, and its root group in the stored order.
        assert list(file["/"] if ending == "h5" else file) == ["y", "x"]
    import_data(path, config)
    assert list(everything(config)) == ["y", "x"]
    assert_same(everything(config), batch)


@ENDINGS
def test_a_dataset_without_rows(tmp_path, config, ending):
    original = config.replace(dataset_name="empty", attributes=SCHEMA)
    DataSaver(original).disconnect()
    export_data(original, tmp_path / f"out.{ending}")
    report = import_data(tmp_path / f"out.{ending}", config)
    assert (report.rows, report.attributes) == (0, tuple(SCHEMA))


def test_a_dataset_added_to_an_export_is_not_overlooked(tmp_path, config, refused):
    export_data(saved(config, {"a/y": np.arange(3)}), tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5", "a") as file:
        file["extra"] = [1, 2, 3]
    refused(DataError, "'extra' was added after the export", tmp_path / "out.h5")


@pytest.mark.parametrize("ending", ["h5", "npz", "parquet", "jsonl"])
def test_a_failed_export_loses_nothing(tmp_path, config, ending):
    saved(config, {"y": np.full(100, 0x0707070707070707)})
    (folder := tmp_path / "out").mkdir()
    (path := folder / f"a.{ending}").write_bytes(b"old")
    with pytest.raises(ConfigError, match="--overwrite"):
        export_data(config, path)
    with pytest.raises(ConfigError, match="must end in"):
        export_data(config, folder / "a.csv")
    with pytest.raises(StoreError, match="Can't write"):
        export_data(config, folder / "missing" / path.name)
    (shard,) = (tmp_path / "store").rglob("*.h5")
    shard.write_bytes(shard.read_bytes().replace(b"\7" * 8, b"\6" * 8, 1))
    with pytest.raises(IntegrityError):
        export_data(config, path, overwrite=True)
    assert [(one.name, one.read_bytes()) for one in folder.iterdir()] == [(path.name, b"old")]


def test_one_file_never_replaces_another(tmp_path, config, refused):
    for name in ("cat", "dog"):
        (tmp_path / "vocab").write_text(name)
        with DataSaver(one := saved(config.replace(dataset_name=name), {"y": np.arange(2)})) as saver:
            saver({"vocab": tmp_path / "vocab"}, filetype=True)
        export_data(one, tmp_path / f"{name}.h5")
    cat, dog = tmp_path / "cat.h5", tmp_path / "dog.h5"
    refused(DataError, "'vocab' of .*dog.h5 differs", [cat, dog])
    import_data(cat, config)
    import_data(cat, config, again=True)
    refused(DataError, "'vocab' differs.*--skip vocab", dog)
    import_data(dog, config, skip="vocab")
    assert (config.get_length, stored_file(config, "vocab")) == (6, b"cat")


def test_a_location_is_not_a_config(tmp_path):
    with pytest.raises(ConfigError, match="from_url"):
        export_data(str(tmp_path / "dataset"), tmp_path / "out.h5")


def table_rows(path):
    """The file's rows, as other people's readers give them."""
    if path.suffix == ".parquet":
        return pq.read_table(path, page_checksum_verification=True).to_pylist()
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return [json.loads(line.decode(), parse_constant=pytest.fail) for line in file]


def restored(value, attribute, is_parquet):
    """Undoes what the manual says that each type becomes."""
    if attribute.type == "json":
        return json.loads(value) if is_parquet else value
    if attribute.type in ("bytes", "image"):
        return (
            (value["bytes"] if attribute.type == "image" else value)
            if is_parquet
            else base64.b64decode(value)
        )
    if attribute.type == "str":
        return value
    if attribute.dtype.kind == "c":
        return np.array(value, np.finfo(attribute.dtype).dtype).reshape(-1).view(attribute.dtype)
    return np.array(value, attribute.dtype)


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "JSONL.gz"])
def test_tables_hold_every_type(tmp_path, config, ending):
    with DataSaver(config.replace(attributes=SCHEMA, max_object_size=3000)) as saver:
        saver(batch := rows(0, 12))
    export_data(config, path := tmp_path / f"out.{ending}")
    found = table_rows(path)
    assert [list(row) for row in found] == [[one.name for one in SCHEMA]] * 12
    for one in SCHEMA:
        for row, expected in zip(found, batch[one.name], strict=True):
            value = restored(row[one.name], one, ending == "parquet")
            if isinstance(value, np.ndarray):
                expected = np.array(expected, one.dtype)
                assert value.tobytes() == expected.tobytes(), one
                pair = (2,) * (one.dtype.kind == "c")
                assert not expected.size or np.shape(row[one.name]) == (*expected.shape, *pair), one
            else:
                assert value == expected, one


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_tables_keep_extreme_values(tmp_path, config, ending):
    floats = [np.nan, np.inf, -np.inf, -0.0, 0.1]
    batch = {
        **{name: np.array([*floats, np.finfo(name).max], name) for name in ("float16", "float32", "float64")},
        "complex": np.array([complex(x, -1 / 3) for x in [*floats, 5e-324]]),
        "uint64": np.array([0, 1, 2**53 + 1, 2**63, 2**64 - 2, 2**64 - 1], "uint64"),
        "int64": np.array([0, -1, 2**53 + 1, -(2**63), 2**63 - 1, 7]),
    }
    export_data(saved(config, batch), path := tmp_path / f"out.{ending}")
    found = table_rows(path)
    for one in Reader(config).attributes:
        values = restored([row[one.name] for row in found], one, ending == "parquet")
        assert values.tobytes() == batch[one.name].tobytes(), one


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_tables_keep_awkward_text(tmp_path, config, ending):
    attributes = [("text", "string", (), 4), ("raw", "string", (), 2), ('"\\ é', "str"), ("json", "json")]
    batch = {
        "text": ["é", "", "a\0b"],
        "raw": [b"ok", b"\xc3", b"\xa9"],  # The last two are UTF-8 only when joined.
        '"\\ é': ["a\nb\r", '\u2028 NaN \\" Infinity\\', "\U0001f600"],
        "json": [{"a": "\n"}, "null", None],
    }
    with DataSaver(config.replace(attributes=attributes, max_object_size=40)) as saver:
        saver(batch)
    path = tmp_path / f"out.{ending}"
    with pytest.raises(DataError, match=r"'raw' holds b'.xc3'.*--binary raw"):
        export_data(config, path)
    objds("export", config, path, "--binary", "raw")
    found = {name: [row[name] for row in table_rows(path)] for name in batch}
    if ending == "parquet":
        found["json"] = list(map(json.loads, found["json"]))
    else:
        found["raw"] = list(map(base64.b64decode, found["raw"]))
    assert found == batch


def test_parquet_is_imported_as_it_was(tmp_path, config):
    changing = ("bfloat16", "complex64", "complex128", "string", "json", "image")
    kept = [one for one in SCHEMA if one.type not in changing]
    original = config.replace(dataset_name="original", attributes=kept)
    with DataSaver(original) as saver:
        saver({name: values for name, values in rows(0, 12).items() if name in {one.name for one in kept}})
    export_data(original, tmp_path / "out.parquet")
    assert import_data(tmp_path / "out.parquet", config).attributes == tuple(kept)
    assert_same(everything(config), everything(original))


@pytest.mark.parametrize("name", ["photo", "obs/photo", "obs.photo"])
def test_images_and_classes_come_back_from_parquet(tmp_path, config, write, name):
    original = config.replace(dataset_name="original", attributes=[(name, "image"), ("label", "uint8")])
    with DataSaver(original) as saver:
        saver({name: [encoded_image(1)], "label": [1]})
        saver({"classes.json": write("names", '["cat", "dög"]')}, filetype=True)
    export_data(original, path := tmp_path / "out.parquet")
    assert import_data(path, config).attributes == tuple(original.attributes)
    assert_same(everything(config), everything(original))
    assert Reader(config).classes == ["cat", "dög"]


def test_bytes_images_and_infinities_come_back_from_json_lines(tmp_path, config, write, refused):
    types = {"photo": "image", "raw": "bytes", "x": "float32"}
    original = config.replace(dataset_name="original", attributes=list(types.items()))
    with DataSaver(original) as saver:
        saver({"photo": [encoded_image(1)] * 3, "raw": [b"\xff", b"", b"a"], "x": [np.inf, -np.inf, 0.5]})
    export_data(original, path := tmp_path / "out.jsonl")
    import_data(path, config, types=types)
    assert_same(everything(config), everything(original))
    text = write("text.jsonl", '{"raw": "YQ=="}\n{"raw": "a b"}')
    refused(DataError, "line 2.*base64.*raw=str", text, types={"raw": "bytes"}, refresh=True)


@pytest.mark.parametrize("ending", ["h5", "npz", "parquet", "jsonl"])
def test_some_columns_of_some_rows(tmp_path, config, values, write, ending):
    attributes = [("obs/a", "int64"), ("text", "str"), ("obs/b", "int64", (None,))]
    original = config.replace(dataset_name="original", attributes=attributes, max_object_size=100)
    with DataSaver(original) as saver:
        saver({"obs/a": range(9), "text": list("abcdefghi"), "obs/b": [[n] * (n % 3 + 1) for n in range(9)]})
    ids = Reader(original).row_ids([7, 2, 5, 0]).tolist()
    with DataEditor(original) as editor:
        editor.delete([0])
    path = tmp_path / f"out.{ending}"
    with pytest.raises(RowIndexError, match=f"no rows with the ids {ids[3]}"):
        export_data(original, path, ids=ids)
    listed = write("ids.txt", "".join(f"{one}\r\n" for one in ids[:3]))
    objds("export", original, path, "-c", "text", "-c", "obs/b", "--ids", listed, "--with-ids")
    assert values(path) == {"text": ["h", "c", "f"], "obs/b": [[7, 7], [2] * 3, [5] * 3], "row_id": ids[:3]}
    assert export_data(original, path, ids=[], overwrite=True) == 0


def test_export_to_a_bucket(s3_location, tmp_path, config, values):
    original = saved(DataConfig(**s3_location, dataset_name="rows"), {"x": np.arange(3)})
    for name in ("out.parquet", "out.h5", "out.jsonl.gz"):
        url = f"{original.url}-exports/{name}"
        assert export_data(original, url) == 3
        assert values(original.beside(url)) == {"x": [0, 1, 2]}
    with pytest.raises(ConfigError, match="exists already"):
        export_data(original, url, ids=[1])
    export_data(
        saved(config.replace(dataset_name="local"), {"y": np.arange(2)}), original.beside(url), overwrite=True
    )
    assert values(original.beside(url)) == {"y": [0, 1]}


def test_pyarrow_reads_json_lines_with_nans(tmp_path, config):
    export_data(saved(config, {"NaN": np.array([[0.5, np.nan]])}), path := tmp_path / "out.jsonl")
    assert pyarrow.json.read_json(path).to_pylist() == [{"NaN": [0.5, None]}]


def test_tables_without_rows(tmp_path, config):
    DataSaver(config.replace(attributes=SCHEMA)).disconnect()
    for name in ("out.parquet", "out.jsonl"):
        assert export_data(config, tmp_path / name) == 0
        assert table_rows(tmp_path / name) == []
    assert pq.read_schema(tmp_path / "out.parquet").names == [one.name for one in SCHEMA]


def test_a_table_says_what_it_leaves_out(tmp_path, config):
    (tmp_path / "vocab").write_text("a")
    with DataSaver(config.replace(attributes=[("y", "int64")])) as saver:
        saver.append_log("flight", {"y": [1, 2]}, anchors={"train": [0]})
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
    with pytest.warns(ObjdsWarning, match="files .*vocab.*logs .*flight.*anchors .*train"):
        export_data(config, tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == '{"y":1}\n{"y":2}\n'
    assert "Exported 2 rows" in objds("export", config, tmp_path / "out.parquet").stdout


def test_parquet_marks_images_and_classes(tmp_path, config, recwarn):
    (tmp_path / "names").write_text('["cat", "dög"]', "utf-8")
    with DataSaver(config.replace(attributes=[("photo", "image"), ("label", "int64")])) as saver:
        saver({"photo": [encoded_image(1)], "label": [1]})
        saver({"classes.json": tmp_path / "names"}, filetype=True)
    export_data(config, path := tmp_path / "out.parquet")
    assert json.loads(pq.read_schema(path).metadata[b"huggingface"])["info"]["features"] == {
        "photo": {"_type": "Image"},
        "label": {"_type": "ClassLabel", "names": ["cat", "dög"]},
    }
    assert not [one for one in recwarn if one.category is ObjdsWarning]


def test_row_groups_follow_size_and_not_shards(tmp_path, config, monkeypatch):
    monkeypatch.setattr("objds.exporters.parquet._ROW_GROUP_BYTES", 3200)
    monkeypatch.setattr("objds.views.view._SCAN_BYTES", 7200)
    saved(config.replace(max_object_size=800), {"y": np.arange(1000)})
    export_data(config, path := tmp_path / "out.parquet")
    metadata = pq.read_metadata(path)
    assert [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)] == [400, 400, 200]
    assert pq.read_table(path)["y"].to_pylist() == list(range(1000))


@pytest.mark.parametrize("ending", ["h5", "npz", "parquet"])
def test_windows_span_no_more_after_an_export(tmp_path, config, ending):
    def windows(config):
        return Windows(Reader(config), {"x": (0, 2)}, edges="drop")[:]["x"].tolist()

    for start in (0, 10):
        np.savez(tmp_path / f"{start}.npz", x=np.arange(start, start + 5))
    import_data(sorted(tmp_path.glob("*.npz")), config)
    with DataEditor(config) as editor:
        editor.delete([2])
    copy = config.replace(dataset_name="copy")
    for ids, expected in ((None, windows(config)), ([5, 6, 0, 1, 3], [[10, 11], [0, 1]])):
        export_data(config, path := tmp_path / f"out.{ending}", ids=ids, overwrite=True)
        import_data(path, copy, refresh=True)
        assert windows(copy) == expected
    assert [1, 3] not in windows(config) and [4, 10] not in windows(config)
    with pytest.warns(match="breaks.*rows 2, 4"):
        export_data(config, tmp_path / "out.jsonl")
