"""The linked, the edited and the bool datasets of `released/e5f12ec`."""

import os
from unittest import mock

import h5py
import numpy as np

import objds
from objds import DataConfig, DataEditor, DataSaver, Reader, StorageConfig
from tests.format.e5f12ec.files import plain
from tests.support.programs import aws_variables

LINKED = ("linked", "linked-quick", "linked-edited")
NATIVE = ("edited", "bools")
# An index names its sources by URL, and only a bucket's URL is the same on every machine.
SOURCES = "released-e5f12ec"


def contents(reader):
    """All that a version holds."""
    return plain(
        {
            "attributes": [(one.name, one.type, one.shape) for one in reader.attributes],
            "columns": reader[:],
            "row_ids": reader.row_ids(),
            "logs": dict(reader.logs),
            "anchors": {name: reader.anchors(name) for name in reader.anchor_names},
            "files": list(reader.get_filetype_list),
        }
    )


def upload_sources(store, minio):
    """Puts the linked files where the indexes expect them, and gives what `allow_sources` needs."""
    for path in sorted((store / "sources").iterdir()):
        minio.client.fput_object(
            bucket_name=minio.bucket, object_name=f"{SOURCES}/{path.name}", file_path=str(path)
        )
    return StorageConfig(**minio.location() | {"prefix": SOURCES})


def write(store, minio):
    """The contents of each dataset's versions, by name and version."""
    _write_bools(store)
    _write_edited(store)
    allowed = _write_linked(store, minio)
    recorded = {}
    for name in LINKED + NATIVE:
        config = DataConfig(store, dataset_name=name, allow_sources=[allowed])
        versions = [one["version"] for one in Reader(config).history()]
        recorded[name] = {version: contents(Reader(config, version=version)) for version in versions}
    return recorded


def _write_bools(store):
    attributes = [("flag", "bool", ()), ("grid", "bool", (2, 2)), ("flags", "bool", (None,))]
    for compressor in (None, {"complib": "zlib"}):
        config = DataConfig(store, dataset_name="bools", attributes=attributes, compressor=compressor)
        with DataSaver(config) as saver:
            grids = np.arange(12).reshape(3, 2, 2) % 3 == 0
            saver({"flag": [True, False, True], "grid": grids, "flags": [[True], [], [False, True]]})


def _write_edited(store):
    attributes = [("number", "int64", ()), ("y", "int8", ()), ("text", "str", ()), ("spare", "float32", (2,))]
    first = DataConfig(store, dataset_name="edited", attributes=attributes, max_object_size=200)
    with DataSaver(first) as saver:
        for log in range(4):
            numbers = np.arange(6 * log, 6 * log + 6)
            rows = {"number": numbers, "y": numbers % 3, "text": [f"é{number}" for number in numbers]}
            saver.append_log(f"log-{log}", rows | {"spare": np.ones((6, 2))}, anchors={"train": [1, 4]})
        (store / "notes.txt").write_text("one\ntwo\n")
        saver({"notes.txt": store / "notes.txt"}, filetype=True)
    config = DataConfig(store, dataset_name="edited", max_object_size=200)
    with DataEditor(config) as edit:
        edit.add_column(("tokens", "int16", (None,)), [list(range(row % 4)) for row in range(24)])
        edit.rename_column("y", "label")
        edit.drop_column("spare")
    with DataEditor(config) as edit:
        edit.update([1, 20], {"text": ["patched", ""], "tokens": [[7, 8], []]})
        edit.update(slice(6, 18), {"label": [9] * 12})  # Enough rows for a column file.
    with DataEditor(config) as edit:
        edit.delete([0, 8, 9, 23])
    objds.tag(config, "v1")
    with DataSaver(config) as saver:
        saver.append_log(
            "late", {"number": [24, 25], "label": [1, 2], "text": ["a", "b"], "tokens": [[1], []]}
        )
    objds.compact(config)
    with DataEditor(config) as edit:
        edit.update([2], {"label": [-1]})
        edit.delete([4])
    objds.compact(config, shuffle=True, seed=1)
    with DataEditor(config) as edit:
        edit.delete([1])


def _write_linked(store, minio):
    (store / "sources").mkdir()
    for number in range(2):
        with h5py.File(store / f"sources/run-{number}.h5", "w") as file:
            values = np.arange(10 * 4 * 3).reshape(10, 4, 3) + 200 * number
            options = {"data": values.astype("f4"), "chunks": (3, 2, 3)}
            file.create_dataset("gzip", **options, compression="gzip", shuffle=True)
            file.create_dataset("lzf", **options, compression="lzf", fletcher32=True)
            file.create_dataset("unwritten", (10, 2), "i2", chunks=(4, 2), fillvalue=-7)[:4] = number
            file["big_endian"] = values[:, 0].astype(">i4")
            file["flag"] = values[:, 0, 0] % 5 == 0
            file["table"] = np.array([(row, row / 2) for row in range(10)], [("a", "u1"), ("b", "f8")])
            file["copied"] = [f"row {row}" * (row % 3) for row in range(10)]
            file["packed"] = values[:, 1, 1].astype("i2")
            file["packed"].attrs.update(scale_factor=0.5, add_offset=10.0)
    minio.make_bucket()
    allowed = upload_sources(store, minio)
    with mock.patch.dict(os.environ, aws_variables(minio)):
        for name in LINKED:
            config = DataConfig(store, dataset_name=name, max_object_size=800, allow_sources=[allowed])
            url = f"s3://{minio.bucket}/{SOURCES}"
            objds.link(url, config, logs="file", quick=name == "linked-quick", workers=1)
    with DataEditor(config) as edit:
        edit.add_column(("label", "int64", ()), np.arange(20))
        edit.update([3], {"big_endian": [[1, 2, 3]]})
        edit.delete([11])
    return allowed
