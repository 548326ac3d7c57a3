"""Delta tables that `deltalake` wrote, compared with what it reads."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from objds import StorageConfig, import_data
from objds.errors import DataError
from tests.importers.helpers import noted, values_of
from tests.support.programs import run_python


def by_key(columns):
    return sorted(
        (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)),
        key=lambda row: row["k"],
    )


def theirs(path):
    return by_key(pa.table(DeltaTable(path).scan()).to_pydict())


@pytest.fixture
def edited(tmp_path):
    path = tmp_path / "a table"
    write_deltalake(path, pa.table({"k": [0], "shop": ["gone"]}), partition_by=["shop"])
    write_deltalake(path, pa.table({"k": [1, 2, 3], "shop": ["12", "a b/%=é", "12"]}), mode="overwrite")
    DeltaTable(path).create_checkpoint()
    write_deltalake(
        path, pa.table({"k": [4], "shop": ["7"], "score": [0.5]}), mode="append", schema_mode="merge"
    )
    DeltaTable(path).delete("k = 3")
    DeltaTable(path).update(new_values={"score": 2.0}, predicate="k = 1")
    pq.write_table(pa.table({"k": [9]}), path / "never committed.parquet")
    return path


def test_the_log_decides_the_files_and_the_schema(edited, values):
    for sources in (edited, edited / "*/*.parquet", sorted(edited.glob("shop*/*"))):
        assert by_key(values(sources)) == theirs(edited)
        assert noted(values.report, "are no part of their Delta table")
    assert len(theirs(edited)) == 3
    assert 0 in values(edited / "shop=gone", raw=True)["k"]


def test_a_table_in_a_bucket(edited, s3_location, config):
    place = StorageConfig(**s3_location)
    store = place.root_store(30)
    store.prepare()
    for path in edited.rglob("*"):
        if path.is_file() and not path.name.startswith("0" * 20):
            store.put(f"t/{path.relative_to(edited).as_posix()}", [path.read_bytes()])
    import_data(place.replace(prefix=f"{place.prefix}/t".strip("/")), config)
    assert by_key(values_of(config)) == theirs(edited)


def test_partitions_have_the_schema_s_types(tmp_path, values):
    columns = {
        "k": [1],
        "ok": [False],
        "rate": pa.array([0.5], pa.float32()),
        "small": pa.array([3], pa.int8()),
        "day": [datetime.date(1970, 1, 3)],
        "time": pa.array([5], pa.timestamp("us", "UTC")),
        "price": [decimal.Decimal("1.50")],
    }
    write_deltalake(tmp_path / "t", pa.table(columns), partition_by=list(columns)[1:])
    found, types = values(tmp_path / "t"), values.types
    assert (found, types) == (values(pa.table(columns)), values.types)


@pytest.mark.parametrize(
    "settings", [{}, {"delta.columnMapping.mode": "name"}, {"delta.enableDeletionVectors": "true"}]
)
def test_nested_columns(tmp_path, values, settings):
    columns = {
        "k": [1, 2],
        "a part": ["x", "y"],
        "l": [[{"a": 1}], []],
        "m": pa.array([[("a", {"b": 1})], []], pa.map_(pa.string(), pa.struct([("b", pa.int64())]))),
        "s": [{"a": 1, "in": {"b": "x"}}] * 2,
    }
    write_deltalake(tmp_path / "t", pa.table(columns), partition_by=["a part"], configuration=settings)
    assert by_key(values(tmp_path / "t")) == by_key(values(pa.table(columns)))


def test_fields_that_were_added_later_are_null_before(tmp_path, advised):
    write_deltalake(tmp_path / "t", pa.table({"k": [1], "s": [{"a": 1}]}))
    later = pa.table({"k": [2], "s": [{"a": 2, "b": 0.5}], "tag": ["x"]})
    write_deltalake(tmp_path / "t", later, mode="append", schema_mode="merge")
    assert by_key(advised("--mask tag", "t")) == [
        {"k": 1, "s/a": 1, "s/b": None, "tag": "", "tag_valid": False},
        {"k": 2, "s/a": 2, "s/b": 0.5, "tag": "x", "tag_valid": True},
    ]


def test_tables_that_cant_be_read_exactly_are_refused(tmp_path, refused, write):
    write_deltalake(
        path := tmp_path / "t", pa.table({"k": [1, 2]}), configuration={"delta.enableDeletionVectors": "true"}
    )
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^",
        "offset": 1,
        "sizeInBytes": 34,
        "cardinality": 1,
    }
    for version, file, cause in [
        (1, {"path": "a.parquet", "deletionVector": vector}, "deletion vectors"),
        (1, {"path": "gone.parquet"}, "lacks its files"),
        (1, {"path": "../other.parquet"}, "outside its folder"),
        (3, {"path": "gone.parquet"}, "Can't read .*_delta_log"),
    ]:
        add = {"partitionValues": {}, "size": 1, "modificationTime": 0, "dataChange": True, **file}
        write(f"t/_delta_log/{version:020}.json", json.dumps({"add": add}))
        refused(DataError, cause, path)
    write("ice/metadata/v1.metadata.json", "{}")
    refused(DataError, "Iceberg", write("ice/data/a.parquet", next(path.glob("*.parquet")).read_bytes()))


def test_a_table_again_gives_what_was_appended_and_never_old_rows(tmp_path, config, refused):
    for number in range(2):
        write_deltalake(tmp_path / "t", pa.table({"k": [number]}), mode="append")
        assert import_data(tmp_path / "t", config).rows == 1
    DeltaTable(tmp_path / "t").optimize.compact()
    DeltaTable(tmp_path / "t").vacuum(0, dry_run=False, enforce_retention_duration=False)
    refused(DataError, "was rewritten.*--refresh", tmp_path / "t", again=False)
    import_data(tmp_path / "t", config, refresh=True)
    assert by_key(values_of(config)) == theirs(tmp_path / "t")


def test_without_extras_the_first_error_names_the_one_that_is_enough(tmp_path):
    write_deltalake(tmp_path / "table", pa.table({"x": [1]}))
    program = f"""
import sys
sys.modules.update(pyarrow=None, deltalake=None)
import objds
try:
    objds.import_data({str(tmp_path / "table")!r}, objds.DataConfig({str(tmp_path)!r}, dataset_name="d"))
except objds.errors.MissingExtraError as error:
    print(error)
"""
    assert run_python("-c", program).strip().endswith('pip install "objds[delta]"')
