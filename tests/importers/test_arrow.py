"""Arrow's files and tables, and the conventions of Hugging Face, Hive and Spark."""

import datetime
import json

import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from objds import DataAttribute, Reader, import_data
from objds.errors import ConfigError, DataError
from tests.importers.helpers import encoded_image, noted, values_of

ROWS = {"n": [1, 2, 3], "s": ["a", "", "☃"], "v": [[1.5], [], [2.5, 3.5]], "j": [["a"], [], ["b"]]}
FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
RED = [[[9, 0, 0]] * 3] * 2


@pytest.fixture
def save(tmp_path):
    def run(name, columns, features=None, **options):
        metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write = pq.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather
        write(pa.table(columns, metadata=metadata), path, **options)
        return path

    return run


def test_files_and_streams(save, tmp_path, values, refused):
    with pa.ipc.new_stream(tmp_path / "b.arrow", pa.table(ROWS).schema) as stream:
        stream.write_table(pa.table(ROWS), max_chunksize=2)
    save("cache-1f.arrow", ROWS)
    path = save("a.feather", ROWS, compression="zstd", chunksize=1)
    with pytest.warns(match="cache-1f"):
        assert values(tmp_path) == {name: column * 2 for name, column in ROWS.items()}
    path.write_bytes(path.read_bytes()[:-20])
    refused(DataError, "Can't read .*a.feather", path)


def test_tables_in_memory(values, config, save):
    table = pa.concat_tables([pa.table(ROWS)] * 2).slice(1, 3)
    once = pa.RecordBatchReader.from_batches(table.schema, table.to_batches())
    on_disk = pyarrow.dataset.dataset(save("a.parquet", table))
    for source in (table, table.combine_chunks().to_batches()[0], once, on_disk):
        assert values(source) == table.to_pydict()
    assert import_data(table, config, dry_run=True).rows == 3
    assert values(table[:0]) == {name: [] for name in ROWS}


def test_text_that_is_not_utf8_is_refused(save, refused):
    refused(DataError, "a.parquet.*UTF8", save("a.parquet", {"s": pa.array([b"\xff"]).view(pa.string())}))


def test_hugging_face_images(save, values, refused):
    def images(name, *files):
        return save(name, {"im": pa.array(files, FILE)}, {"im": {"_type": "Image"}})

    nameless = images("a.parquet", {"bytes": encoded_image(9)})
    named = images("b.parquet", {"bytes": encoded_image(9), "path": "b.png"})
    assert values([named, nameless]) == {"im": [RED, RED]}
    assert values(named) == {"im": [RED]} and noted(values.report, "--raw keeps bytes and path")
    apart = {"im/bytes": [encoded_image(9)], "im/path": ["b.png"]}
    assert values(named, select=list(apart)) == values(named, raw=True) == apart
    assert values(nameless, skip="im/path") == {"im/bytes": [encoded_image(9)]}
    absent = images("c.arrow", {"bytes": encoded_image(9), "path": "b.png"}, None)
    assert values(absent, mask="im") == {"im": [RED, [[[0, 0, 0]]]], "im_valid": [True, False]}
    refused(DataError, "no bytes.*--skip im/bytes", images("d.arrow", {"path": str(named)}), refresh=True)


def test_hugging_face_classes_get_one_numbering(save, values, config):
    def labelled(name, names):
        label = {"_type": "ClassLabel", "names": names}
        features = {"label": label, "tags": {"_type": "List", "feature": label}}
        return save(name, {"label": [0, 1, -1], "tags": [[1, 0], [], [0]]}, features)

    paths = [labelled("a.parquet", ["cat", "dog"]), labelled("b.parquet", ["dog", "ant"])]
    assert values(paths) == {"label": [0, 1, -1, 1, 2, -1], "tags": [[1, 0], [], [0], [2, 1], [], [1]]}
    assert noted(values.report, "renumbered")
    import_data(labelled("c.parquet", ["ant", "bee"]), config)
    assert values_of(config)["label"][6:] == [2, 3, -1] and Reader(config).classes == [
        "cat",
        "dog",
        "ant",
        "bee",
    ]
    assert values(paths, raw=True)["label"] == [0, 1, -1] * 2
    values([labelled("d.parquet", ["crane", "crane"]), labelled("e.parquet", ["crane", "crane"])])
    assert Reader(config).classes == ["crane", "crane"]


def test_hugging_face_arrays_have_their_declared_shape(save, values):
    path = save("a.arrow", {"a": [[[1, 2]], [[3, 4]]]}, {"a": {"_type": "Array2D", "shape": [1, 2]}})
    assert values(path) == {"a": [[[1, 2]], [[3, 4]]]}
    assert values.report.attributes == (DataAttribute("a", "int64", (1, 2)),)


@pytest.mark.slow
def test_a_hugging_face_dataset_in_memory(values, config, write, refused, datasets):
    features = datasets.Features(
        im=datasets.Image(),
        label=datasets.ClassLabel(names=["a", "b", "c"]),
        m=datasets.Array2D((1, 2), "int8"),
    )
    path = str(write("a.png", encoded_image(9)))
    whole = datasets.Dataset.from_dict(
        {"im": [path] * 3, "label": [0, 1, 2], "m": [[[n, n]] for n in range(3)]}, features
    )
    expected = {"im": [RED, RED], "label": [2, 0], "m": [[[2, 2]], [[0, 0]]]}
    both = datasets.DatasetDict(train=whole, validation=whole.select([2, 0]))
    refused(ConfigError, "splits 'train', 'validation'", both)
    assert values(both, split="val") == values(both["validation"].to_iterable_dataset()) == expected
    assert Reader(config).classes == ["a", "b", "c"]
    assert values(whole.with_transform(dict))["label"] == [0, 1, 2] and noted(values.report, "transform")


def test_splits_are_never_merged_unasked(save, tmp_path, values, refused):
    names = ["train-0-of-2", "train-1-of-2", "validation-0-of-1", "extra-0-of-1"]
    paths = [save(f"repo/data/{name}.parquet", {"n": [number]}) for number, name in enumerate(names)]
    refused(ConfigError, "splits 'train', 'validation'.*--split all", tmp_path / "repo")
    refused(ConfigError, "'test' matches nothing.*'train'", tmp_path / "repo", split="test")
    for split, rows in {"train": [0, 1], "val": [2], "extra": [3], "all": [3, 0, 1, 2]}.items():
        assert values(tmp_path / "repo", split=split) == {"n": rows}
    assert values(paths) == {"n": [0, 1, 2, 3]} and noted(values.report, "are merged")


@pytest.mark.parametrize("name", ["dev/{}.parquet", "eval_{}.parquet", "train/dev0-{}.parquet"])
def test_a_word_that_all_files_have_is_not_their_split(save, tmp_path, values, refused, name):
    splits = ["test", "val"] if name.startswith("train") else ["test", "train"]
    for number, split in enumerate(splits):
        save(f"in/{name.format(split)}", {"n": [number]})
    assert values(tmp_path / "in", split="test") == {"n": [0]}
    if "train" in splits:
        refused(ConfigError, "splits 'test', 'train'", tmp_path / "in")


def test_a_split_with_an_unusual_name_is_not_merged_without_a_word(save, tmp_path, values):
    save("in/train-0.parquet", {"n": [0]}), save("in/unsupervised-0.parquet", {"n": [1]})
    assert values(tmp_path / "in") == {"n": [0, 1]} and noted(values.report, "merged with 'unsupervised")


def test_partitions_above_the_files_add_nothing_to_a_dataset(save, values, config):
    paths = [save(f"in/day={day}/a.parquet", {"x": [day]}) for day in range(3)]
    values(paths[0])
    assert noted(import_data(paths[1:], config), "'day=1', 'day=2'")
    assert values_of(config) == {"x": [0, 1, 2]}


def test_columns_that_are_all_null_in_one_file(save, values, config):
    typed = {"n": [7], "f": [0.5], "v": [[1]], "in": [{"s": "a"}]}
    nulls = save("a.parquet", {"n": [None], "f": [None], "v": [[]], "in": [{"s": None}]})
    found = values([nulls, save("b.parquet", typed)], mask=["n", "in"])
    assert found == {
        "n": [0, 7],
        "n_valid": [False, True],
        "f": [None, 0.5],
        "v": [[], [1]],
        "in/s": ["", "a"],
        "in/s_valid": [False, True],
    }
    import_data(nulls, config, mask=["n", "in"], again=True)
    assert values_of(config) == {name: [*column, column[0]] for name, column in found.items()}


def test_partitions_however_the_files_are_named(tmp_path, values, advised):
    pq.write_to_dataset(pa.table({"x": [1, 2, 3], "k": [0, 1, None]}), tmp_path / "in", partition_cols=["k"])
    expected = {"x": [1, 2, 3], "k": [0, 1, 0], "k_valid": [True, True, False]}
    assert advised("--mask k", "in") == expected
    for pattern in ("*", "*/*"):
        assert values(sorted((tmp_path / "in").glob(pattern)), mask="k") == expected
        assert values(tmp_path / "in" / pattern, mask="k") == expected
    assert values(tmp_path / "in" / "k=1") == {"x": [2]} and noted(values.report, "k=1")


def test_int96_times_past_2262(save, values, config):
    def times(name, year):
        column = pa.array([datetime.datetime(year, 1, 1)], pa.timestamp("us"))
        return save(name, {"t": column}, use_deprecated_int96_timestamps=True, store_schema=False)

    near, far = times("a.parquet", 1971), times("b.parquet", 9999)
    assert values(near) == {"t": [365 * 86400 * 10**9]}
    values([near, far])
    import_data(near, config, again=True)
    assert Reader(config)[:]["t"].astype("M8[us]").astype("M8[Y]").astype(str).tolist() == [
        "1971",
        "9999",
        "1971",
    ]
