from pathlib import Path

import numpy as np
import pytest

import objds
from objds import DataAttribute, DataEditor, DataSaver, Reader
from objds.errors import ConfigError, DataError, IngestError
from tests.support.editing import ROWS, column, edited
from tests.support.ingestion import wait_until


@pytest.fixture
def other(config):
    return config.replace(dataset_name="other", attributes=None)


def test_a_function_of_rows_sees_the_edit_so_far(config):
    edited(config, lambda edit: edit.delete([0, 7]))
    with DataEditor(config) as edit:
        edit.update(0, {"number": 500})
        edit.rename_column("number", "n")
        edit.add_column(("text", "str"), lambda row: f"#{row['n']}", columns=["n"], batched=False, workers=2)
    assert column(config, "text") == [f"#{n}" for n in (500, *range(2, 7), *range(8, ROWS))]


SEVERAL = [("negative", "int64"), DataAttribute("digits", "uint8", (None,)), ("text", "str")]


def several(numbers):
    texts = [str(number) for number in numbers]
    return {
        "text": texts,
        "negative": -np.array(numbers),
        "digits": [list(map(int, one)) for one in texts],
        "more": texts,
    }


@pytest.mark.parametrize("way", ["batches", "rows", "dict", "iterator"])
def test_several_columns_are_added_in_one_pass(config, tmp_path, way):
    def noted(numbers):
        with open(tmp_path / "seen", "a") as file:
            file.write("".join(f"{number}\n" for number in numbers))
        return several(numbers)

    def stored_files():
        return {path.name for path in Path(config.url).rglob("*.h5")}

    edited(config, lambda edit: edit.delete([0, 7, ROWS - 1]))
    numbers, before = column(config, "number"), stored_files()
    with DataEditor(config) as edit:
        if way == "batches":
            edit.add_column(SEVERAL, lambda batch: noted(batch["number"]), batch_size=7, workers=2)
        elif way == "rows":
            of_row = lambda row: {key: one[0] for key, one in noted([row["number"]]).items()}  # noqa: E731
            edit.add_column(SEVERAL, of_row, batched=False, workers=1)
        else:
            batches = (noted(numbers[at : at + 7]) for at in range(0, len(numbers), 7))
            edit.add_column(SEVERAL, noted(numbers) if way == "dict" else batches)
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == numbers
    rows = Reader(config)[:]
    assert list(rows)[-3:] == ["negative", "digits", "text"] and rows["text"] == several(numbers)["text"]
    assert [one.tolist() for one in rows["digits"]] == several(numbers)["digits"]
    assert column(config, "negative") == [-one for one in numbers]
    assert stored_files() - before == {
        Path(one.key).name for one in config.history().commits[-1].change.shards
    }


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (lambda batch: batch["number"], "in a dict by name"),
        (lambda batch: several(batch["number"]) | {"text": ["one"]}, "'text' was given .* returned 1 values"),
        ({"negative": np.arange(ROWS)}, "no values for 'digits'"),
        ([several(range(ROWS - 1))], f"given {ROWS - 1:,} values"),
    ],
)
def test_several_columns_are_added_whole_or_not_at_all(config, values, words):
    with DataEditor(config) as edit, pytest.raises((DataError, IngestError), match=words):
        edit.add_column(SEVERAL, values)
    assert config.history().version == 1


@pytest.mark.slow
def test_spawned_workers(config):
    with DataEditor(config) as edit:
        edit.add_column(("x", "int64"), lambda batch: -batch["number"], workers=1, engine="spawn")
    assert column(config, "x") == list(range(0, -ROWS, -1))


@pytest.mark.parametrize(
    ("fn", "words"), [(lambda b: [1], "returned 1 values"), (lambda b: b["number"] / 3, "0.33")]
)
def test_wrong_results_are_refused(config, fn, words):
    with pytest.raises((DataError, IngestError), match=words), DataEditor(config) as edit:
        edit.add_column(("x", "int64"), fn, workers=1)
    assert config.history().version == 1


@pytest.mark.parametrize("kind", ["add_column", "map"])
def test_a_job_resumes_by_its_write_id(config, other, tmp_path, kind):
    def run(name, fails):
        def twice(batch):
            first = batch["number"][0]
            if fails and first == ROWS - 2:
                wait_until(lambda: len(list(tmp_path.glob(f"{name}-*"))) == ROWS // 2 - 1)
                raise OSError("no luck")
            (tmp_path / f"{name}-{first}").touch()
            return {"twice": 2 * batch["number"]}

        options = {"batch_size": 2, "workers": 1, "retries": 0}
        if kind == "map":
            return objds.map(twice, Reader(config), other, write_id="job", **options)
        edited(config, lambda edit: edit.add_column(("twice", "int64"), twice, **options), write_id="job")

    with pytest.raises(IngestError, match="no luck"):
        run("first", True)
    objds.tag(config, "meanwhile")
    run("second", False)
    assert 0 < len(list(tmp_path.glob("second-*"))) < ROWS // 4
    assert column(other if kind == "map" else config, "twice") == list(range(0, 2 * ROWS, 2))


def test_work_on_values_that_have_changed_is_not_taken_up(config):
    def run(last):
        def copied(batch):
            assert batch["number"][0] < last
            return batch["number"]

        options = {"batch_size": 2, "workers": 1, "retries": 0}
        edited(config, lambda edit: edit.add_column(("x", "int64"), copied, **options), write_id="job")

    with pytest.raises(IngestError):
        run(ROWS - 2)
    edited(config, lambda edit: edit.update(0, {"number": -1}))
    run(ROWS)
    assert column(config, "x") == [-1, *range(1, ROWS)]


def test_map_infers_drops_multiplies_and_records_its_source(config, other):
    def copies(row):
        number = int(row["number"])
        return [{"n": row["label"], "text": str(number), "tokens": np.arange(number, dtype="int16")}] * (
            number % 3
        )

    edited(config, lambda edit: edit.delete([1]))
    objds.map(copies, Reader(config), other, batched=False, batch_size=16, workers=2)
    assert column(other, "text") == [str(n) for n in range(2, ROWS) for _ in range(n % 3)]
    with Reader(other) as reader:
        wanted = [("n", "uint8"), ("text", "str"), ("tokens", "int16", (None,))]
        assert reader.attributes == [DataAttribute(*one) for one in wanted]
        source = reader.history()[0]["changes"]["source"]
    assert (source["url"], source["version"]) == (config.url, 2)


def test_map_needs_rows_to_infer_from(config, other):
    with pytest.raises(DataError, match="attributes="):
        objds.map(lambda batch: None, Reader(config), other, workers=1)


def test_a_resumed_column_tells_which_attribute_was_updated(config):
    """The two patches have the same bytes."""
    edited(config, lambda edit: [edit.add_column((name, "int64"), np.zeros(ROWS, "int64")) for name in "ab"])

    def run(updated, last):
        def difference(batch):
            assert batch["number"][0] < last
            return batch["a"] - batch["b"]

        with DataEditor(config, write_id="job") as edit:
            edit.update(0, {updated: 1})
            edit.add_column(("d", "int64"), difference, batch_size=2, workers=1, retries=0)

    with pytest.raises(IngestError):
        run("a", ROWS - 2)
    run("b", ROWS)
    assert column(config, "d")[0] == -1


def test_a_resumed_map_goes_by_what_it_reads(config, other, tmp_path):
    def run(last, **options):
        def copied(batch):
            assert batch["number"][0] < last
            (tmp_path / f"{last}-{batch['number'][0]}").touch()
            return {"number": batch["number"]}

        reader = Reader(config, columns=["number"], **options).select(range(ROWS))
        objds.map(copied, reader, other, write_id="job", batch_size=2, workers=1, retries=0)

    with pytest.raises(IngestError):
        run(ROWS - 2)
    with pytest.raises(ConfigError, match="had other inputs"):
        run(ROWS, with_index=True)
    edited(config, lambda edit: edit.update(0, {"label": 7}))
    with DataSaver(config) as saver:
        saver(Reader(config)[:1])
    edited(config, lambda edit: edit.add_column(("x", "int8"), np.zeros(ROWS + 1, "int8")))
    before = config.history().version
    edited(config, lambda edit: edit.update(0, {"number": -1}))
    with pytest.raises(ConfigError, match="had other inputs"):
        run(ROWS)
    run(ROWS, version=before)
    assert len(list(tmp_path.glob(f"{ROWS}-*"))) < ROWS // 4
    assert column(other, "number") == list(range(ROWS))


def test_a_resumed_map_goes_by_its_decoders(config, other):
    edited(config, lambda edit: edit.add_column(("text", "str"), ["a"] * ROWS))

    def run(decoder):
        def failing(batch):
            assert batch["number"][0] < ROWS - 2
            return {"number": batch["number"]}

        reader = Reader(config, decode={"text": decoder})
        objds.map(failing, reader, other, write_id="job", batch_size=2, workers=1, retries=0)

    with pytest.raises(IngestError):
        run(bytes.upper)
    with pytest.raises(ConfigError, match="had other inputs"):
        run(bytes.lower)
