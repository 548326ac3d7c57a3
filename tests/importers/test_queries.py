"""A Reader as an Arrow stream, through the tools that query one."""

import json

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from objds import DataConfig, DataEditor, DataSaver, Reader, import_data
from objds.errors import ConfigError
from objds.importers import export_data
from tests.importers.test_export import SCHEMA, restored, rows, saved


def sql(query, **tables):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 2}) as connection:
        for name, table in tables.items():
            connection.register(name, table)
        return connection.sql(query).to_arrow_table()


TOOLS = {
    "pyarrow": lambda reader: pa.table(reader).to_pylist(),
    "polars": lambda reader: pl.DataFrame(reader).to_dicts(),
    "duckdb": lambda reader: sql("SELECT * FROM t", t=reader).to_pylist(),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_every_type_of_a_view(config, tool):
    with DataSaver(config.replace(attributes=SCHEMA, max_object_size=3000)) as saver:
        saver(batch := rows(0, 12))
    chosen = [9, 2, 2, 11, 0, 1]
    found = TOOLS[tool](Reader(config, as_dict=False, squeeze=True).select(chosen))
    assert [list(row) for row in found] == [[one.name for one in SCHEMA]] * len(chosen)
    for one in SCHEMA:
        for row, index in zip(found, chosen, strict=True):
            value, expected = restored(row[one.name], one, True), batch[one.name][index]
            if isinstance(value, np.ndarray):
                value, expected = value.tobytes(), np.array(expected, one.dtype).tobytes()
            assert value == expected, one


def test_the_stream_and_parquet_agree(tmp_path, config):
    with DataSaver(config.replace(attributes=SCHEMA)) as saver:
        saver(rows(0, 5))
    export_data(config, tmp_path / "out.parquet")
    assert pa.table(Reader(config)).to_pylist() == pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert pa.table(Reader(config).select([])).schema == pa.table(Reader(config)).schema


def test_edits_are_seen_and_duplicates_can_be_deleted(config):
    with DataSaver(
        config.replace(attributes=[("text", "str"), ("meta", "json")], max_object_size=60)
    ) as saver:
        saver({"text": list("abcabda"), "meta": [{"n": n} for n in range(7)]})
    with DataEditor(config) as editor:
        editor.delete([1])
        editor.update([5], {"text": ["c"]})
    reader = Reader(config, with_index=True)
    later = "SELECT * FROM t QUALIFY row_number() OVER (PARTITION BY text ORDER BY dataset_sample_index) > 1"
    found = sql(later, t=reader)
    assert sorted(json.loads(text)["n"] for text in found["meta"].to_pylist()) == [3, 5, 6]
    with DataEditor(config) as editor:
        editor.delete(found["dataset_sample_index"].to_numpy())
    assert Reader(config)[:]["text"] == ["a", "c", "b"]


def test_only_the_columns_are_fetched_and_only_when_asked(s3_location, tmp_path):
    batch = {"wide": np.ones((400, 2**14), "uint8"), "y": np.arange(400)}
    reader = Reader(saved(DataConfig(**s3_location, dataset_name="wide"), batch), columns=["y"])
    before = reader.stats["bytes_downloaded"]
    stream = pa.RecordBatchReader.from_stream(reader)
    assert reader.stats["bytes_downloaded"] == before
    assert stream.read_all().to_pydict() == {"y": list(range(400))}
    assert 0 < reader.stats["bytes_downloaded"] - before < batch["wide"].nbytes / 50


def test_batches_stay_small_where_rows_grow(config, monkeypatch):
    monkeypatch.setattr("objds.views.view._SCAN_BYTES", 2**16)
    with DataSaver(config.replace(attributes=[("data", "bytes")])) as saver:
        saver({"data": [b""] * 2000 + [bytes(2**13)] * 200})
    batches = list(pa.RecordBatchReader.from_stream(Reader(config)))
    assert sum(map(len, batches)) == 2200
    assert max(batch.nbytes for batch in batches) < 2**17


def test_a_transform_is_not_passed_over(config):
    reader = Reader(saved(config, {"x": np.arange(2)}), transform=lambda row: row["x"] + 1)
    with pytest.raises(ConfigError, match="transform=None"):
        pa.table(reader)
    assert pa.table(reader.with_options(transform=None)).to_pydict() == {"x": [0, 1]}


def test_a_view_is_a_source_of_an_import(config):
    reader = Reader(saved(config.replace(dataset_name="first"), {"x": np.arange(5)}))
    import_data(reader.select([4, 1]), config)
    assert Reader(config)[:]["x"].tolist() == [4, 1]
