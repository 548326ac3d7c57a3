"""Hugging Face's features and Arrow's extension types, compared with what their own libraries give."""

import base64
import datetime
import decimal
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from objds import DataAttribute, Reader, import_data
from objds.errors import DataError, SchemaError
from tests.importers.helpers import encoded_image, noted, values_of

WRITERS = {"parquet": pq.write_table, "feather": pyarrow.feather.write_feather}


@pytest.fixture(params=["memory", "slice", *WRITERS])
def source(request, tmp_path):
    def run(columns):
        table = pa.table(columns)
        if request.param in WRITERS:
            WRITERS[request.param](table, path := tmp_path / f"a.{request.param}")
            return path
        return (
            table
            if request.param == "memory"
            else pa.concat_tables([table] * 2).combine_chunks()[len(table) :]
        )

    return run


def in_lists(array):
    """Two rows: an empty list, and one of all values."""
    return pa.ListArray.from_arrays([0, 0, len(array)], array)


def in_records(array):
    return in_lists(pa.StructArray.from_arrays([array], ["k"]))


def test_leaves_read_alike_at_every_depth(source, values):
    day, key = datetime.date(1970, 1, 3), uuid.UUID(int=7)
    leaves = {
        "json": (pa.array(['{"a":[1]}', None], pa.json_()), [{"a": [1]}, None]),
        "bool8": (pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 5], pa.int8())), [False, True]),
        "day": (pa.array([day, day]), [2, 2]),
        "time": (pa.array([1, 2], pa.timestamp("ns", "UTC")), [1, 2]),
        "decimal": (pa.array([decimal.Decimal("1.50"), decimal.Decimal("-20")]), ["1.50", "-20.00"]),
        "half": (pa.array(np.float16([0.5, 3])), [0.5, 3]),
        "coded": (pa.array(["x", "y"]).dictionary_encode(), ["x", "y"]),
        "map": (pa.array([[("a", day)], None], pa.map_(pa.string(), pa.date32())), [{"a": 2}, None]),
        "pairs": (pa.array([[(1, "a")], []], pa.map_(pa.int8(), pa.string())), [[[1, "a"]], []]),
    }
    for name, (array, expected) in leaves.items():
        found = values(source({"top": array, "list": in_lists(array), "records": in_records(array)}))
        assert found == {
            "top": expected,
            "list": [[], expected],
            "records": [[], [{"k": one} for one in expected]],
        }, name
        assert values(source({"top": array}), types={"top": "json"}) == {"top": expected}, name
    found = values(source({"u": in_records(pa.array([key.bytes], pa.uuid())), "b": [[b"\xff"], [None]]}))
    assert found == {"u": [[], [{"k": str(key)}]], "b": [["/w=="], [None]]} and noted(values.report, "base64")


@pytest.mark.parametrize("permutation", [None, [0, 2, 1], [2, 1, 0]])
def test_tensors(source, values, permutation):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=permutation)
    tensors = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(np.arange(48, dtype="i2"), 24)
    )
    expected = tensors.to_numpy_ndarray()
    found = values(source({"top": tensors, "list": in_lists(tensors), "records": in_records(tensors)}))
    rows = expected.tolist()
    assert found == {"top": rows, "list": [[], rows], "records": [[], [{"k": one} for one in rows]]}
    assert [one.shape for one in values.report.attributes] == [
        expected.shape[1:],
        (None, *expected.shape[1:]),
        (),
    ]


def test_a_permutation_that_pyarrow_does_not_read_back_is_refused(refused):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, 2, 3, 4)).transpose(0, 3, 1, 2))
    refused(DataError, "permutation.*ascontiguousarray", pa.table({"t": tensors}))


@pytest.mark.parametrize("permutation", [[0, 1], [1, 0]])
def test_tensors_of_varying_shape(source, values, permutation):
    arrays = [np.arange(6).reshape(2, 3), np.arange(4).reshape(4, 1)]
    kind = pa.struct([("data", pa.list_(pa.int64())), ("shape", pa.list_(pa.int32(), 2))])
    metadata = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": json.dumps({"permutation": permutation}),
    }
    rows = [{"t": {"data": one.ravel().tolist(), "shape": one.shape}} for one in arrays]
    table = pa.Table.from_pylist(rows, pa.schema([pa.field("t", kind, metadata=metadata)]))
    assert values(source(table)) == {"t": [one.transpose(permutation).tolist() for one in arrays]}


def test_encodings_that_parquet_lacks(values):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array([b"a", b"b"])])
    table = pa.table(
        {
            "runs": pa.RunEndEncodedArray.from_arrays([2], ["a"]),
            "view": pa.ListViewArray.from_arrays([1, 0], [2, 1], [5, 6, 7]),
            "union": union,
            "span": pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
            "opaque": pa.ExtensionArray.from_storage(
                pa.opaque(pa.binary(), "shape", "db"), pa.array([b"a", b""])
            ),
        }
    )
    assert values(table) == {
        "runs": ["a", "a"],
        "view": [[6, 7], [5]],
        "union": [1, "Yg=="],
        "span": [[1, 2, 3], None],
        "opaque": [b"a", b""],
    }
    assert noted(values.report, "'arrow.opaque'")


def test_numbers_inside_json_must_mean_the_same(refused):
    tables = [pa.table({"r": in_records(pa.array([1], pa.timestamp(unit)))}) for unit in ("s", "ms")]
    refused(SchemaError, r"timestamp\[s\].*timestamp\[ms\]", tables)

    def labelled(names):
        features = {"r": [{"k": {"_type": "ClassLabel", "names": names}}]}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        return pa.table({"r": in_records(pa.array([0]))}, metadata=metadata)

    refused(SchemaError, "cat.*dog", [labelled(["cat"]), labelled(["dog"])])


def test_json_stays_text_where_that_is_asked_for(source, values, config, refused):
    table = source({"j": pa.array(['{"a": 1}'], pa.json_())})
    assert values(table, types={"j": "str"}) == {"j": ['{"a": 1}']}
    import_data(pa.table({"j": pa.array(["[]"], pa.json_())}), config)
    assert values_of(config) == {"j": ['{"a": 1}', "[]"]}
    refused(DataError, "'j' is marked as JSON", source({"j": pa.array(["{"], pa.json_())}), refresh=True)


@pytest.mark.slow
def test_every_feature_of_hugging_face(datasets, values, config, tmp_path, write):
    d, picture = datasets, encoded_image(9)
    if not hasattr(d, "Nifti"):
        pytest.skip("this release of datasets lacks some of the features")
    files = {name: getattr(d, name)(decode=False) for name in ("Pdf", "Nifti", "Video")}
    features = d.Features(
        image=d.Image(),
        images=d.List(d.Image()),
        chat=d.List({"role": d.Value("string"), "args": d.Json(), "seen": d.List(d.Image())}),
        meta={"json": d.Json(), "label": d.ClassLabel(names=["a", "b"]), "image": d.Image()},
        grid=d.Array2D((2, 1), "float32"),
        grids=d.LargeList(d.Array2D((None, 2), "int8")),
        three=d.List(d.Value("uint8"), length=3),
        pair=d.Translation(["de", "en"]),
        many=d.TranslationVariableLanguages(["de", "en"]),
        **files,
    )
    path = str(write("a.png", picture))
    row = {
        "image": path,
        "images": [path, {"bytes": picture}],
        "chat": [
            {"role": "tool", "args": {"city": "Oslo"}, "seen": [path]},
            {"role": "user", "args": None, "seen": []},
        ],
        "meta": {"json": [1, {"a": None}], "label": 1, "image": path},
        "grid": [[1.5], [2.5]],
        "grids": [[[1, 2]], [[3, 4]]],
        "three": [1, 2, 3],
        "pair": {"de": "Katze", "en": "cat"},
        "many": {"de": ["Katze", "Kater"], "en": "cat"},
        **{name: {"bytes": b"file"} for name in files},
    }
    made = d.Dataset.from_dict({name: [value] * 2 for name, value in row.items()}, features)
    # The library can't save translations beside files.
    words = made.select_columns(["pair", "many"])
    made = made.remove_columns(words.column_names)
    assert values(words) == {
        f"{top}/{child}": [value] * 2 for top, record in words[0].items() for child, value in record.items()
    }
    made.save_to_disk(tmp_path / "saved")
    d.load_from_disk(tmp_path / "saved").to_parquet(tmp_path / "a.parquet")
    theirs = made.remove_columns(list(files))[1]
    for source in (made, next((tmp_path / "saved").glob("*.arrow")), tmp_path / "a.parquet"):
        ours = {name: column[1] for name, column in values(source).items()}
        assert ours.pop("image") == ours.pop("meta/image") == np.asarray(theirs["image"]).tolist()
        inside = [*ours.pop("images"), *ours["chat"][0]["seen"]]
        assert [base64.b64decode(one["bytes"]) for one in inside] == [picture] * 3
        assert [one["args"] for one in ours.pop("chat")] == [one["args"] for one in theirs["chat"]]
        assert [ours.pop(name) for name in files] == [b"file"] * len(files)
        for name, value in ours.items():
            top, _, child = name.partition("/")
            assert value == (theirs[top][child] if child else theirs[top]), name
        assert DataAttribute("grid", "float32", (2, 1)) in values.report.attributes
        assert DataAttribute("grids", "int8", (None, None, 2)) in values.report.attributes
        assert Reader(config).classes == ["a", "b"]
