"""Hugging Face's saved folders, cards and folders of media, compared with what its library loads."""

import base64
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from objds import Reader
from objds.errors import ConfigError, DataError
from tests.importers.helpers import encoded_image, noted

CARD = """---
configs:
- config_name: all
  data_files:
  - split: train
    path: [rows/b.csv, rows/a.csv]
  - split: held_out
    path: rows/deep/**
  sep: ";"
- config_name: easy
  data_dir: easy
  default: true
- config_name: chat
  data_files: "*.json"
dataset_info:
- config_name: all
  features:
  - name: zip
    dtype: string
  - name: n
    dtype: int16
  - name: label
    dtype:
      class_label:
        names:
          '0': pos
          '1': neg
---
# A card
"""


@pytest.fixture
def repository(write):
    for name, line in {"a": "1;1;pos", "b": "2;2;neg", "deep/er/c": "3;3;neg", "unlisted": "4;4;pos"}.items():
        write(f"repo/rows/{name}.csv", f"zip;n;label\n{line}\n")
    write("repo/easy/train.csv", "x\n1\n"), write("repo/easy/test.csv", "x\n2\n")
    write("repo/chat.json", '{"say": "hi"}\n{"say": "bye"}\n')
    return write("repo/README.md", CARD).parent


@pytest.fixture
def load(datasets, tmp_path):
    return lambda *arguments, **options: datasets.load_dataset(
        *map(str, arguments), cache_dir=str(tmp_path / "hf"), **options
    )


def shades(images):
    return [np.asarray(image)[0][0][0] for image in images]


@pytest.mark.slow
def test_a_folder_that_was_saved_over(datasets, tmp_path, values, refused):
    rows, path = datasets.Dataset.from_dict({"x": list(range(12))}), tmp_path / "saved"
    datasets.DatasetDict(train=rows, gone=rows).save_to_disk(path, num_shards={"train": 3, "gone": 1})
    datasets.DatasetDict(train=rows.select([5, 1]), unsupervised=rows.select([7])).save_to_disk(path)
    refused(ConfigError, "splits 'train', 'unsupervised'", path)
    for split, theirs in datasets.load_from_disk(path).items():
        assert values(path, split=split) == values(sorted((path / split).glob("*.arrow"))) == theirs.to_dict()
    assert values(path, split="all") == {"x": [5, 1, 7]} and noted(values.report, "not listed in their state")
    (path / "train" / "data-00000-of-00001.arrow").unlink()
    refused(DataError, "lacks its files", path / "train")


@pytest.mark.slow
def test_a_card_gives_what_the_library_loads(repository, load, values):
    for subset, split in [("all", "train"), ("all", "held_out"), (None, "test"), ("chat", "train")]:
        alone = repository
        if subset == "chat":  # The library has one reader for all subsets, that of the first.
            (alone / "README.md").write_text(
                '---\nconfigs:\n- config_name: chat\n  data_files: "*.json"\n---\n'
            )
        theirs = load(alone, name=subset, split=split)
        assert values(alone, subset=subset, split=split) == theirs.to_dict()


def test_a_card_decides_files_and_types(repository, values, refused, config, write):
    assert values(repository, subset="all", split="train") == {
        "zip": ["2", "1"],
        "n": [2, 1],
        "label": [1, 0],
    }
    assert values.types["n"] == "int16" and Reader(config).classes == ["pos", "neg"]
    assert values(repository, split="train") == {"x": [1]} and noted(values.report, "default 'easy'")
    refused(ConfigError, "splits 'train', 'held_out'", repository, subset="all")
    refused(ConfigError, "'hard' matches nothing.*'all', 'easy'", repository, subset="hard")
    refused(ConfigError, "--subset is for a folder whose README", repository / "easy", subset="easy")
    for old, new, error, cause in [
        ("  default: true\n", "", ConfigError, "Choose one with --subset"),
        ("data_dir: easy", "data_dir: ../easy", DataError, "there are none"),
        ("data_dir: easy", "skiprows: 1", DataError, "'skiprows'"),
        ("data_dir: easy", "data_dir: [", DataError, "Can't read .*README.md"),
    ]:
        write("repo/README.md", CARD.replace(old, new))
        refused(error, cause, repository)


def test_shards_are_named_after_any_split(tmp_path, write, values, refused):
    for number, split in enumerate(["train", "unsupervised"]):
        pq.write_table(pa.table({"n": [number]}), write(f"in/data/{split}-00000-of-00001.parquet", ""))
    refused(ConfigError, "splits 'train', 'unsupervised'", tmp_path / "in")
    assert values(tmp_path / "in", split="unsupervised") == {"n": [1]}


def test_a_card_above_class_folders(tmp_path, write, values, config):
    for shade, name in enumerate(["train/ant", "train/bee", "train/cat", "test/bee", "test/cat"]):
        write(f"in/data/{name}/1.png", encoded_image(shade))
    files = "".join(f"  - split: {name}\n    path: data/{name}/**\n" for name in ("train", "test"))
    write("in/README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")
    found = values(tmp_path / "in", split="test")
    assert (shades(found["image"]), found["label"], Reader(config).classes) == (
        [3, 4],
        [1, 2],
        ["ant", "bee", "cat"],
    )


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def describe(request, write):
    def run(folder, **columns):
        table, path = pa.table(columns).to_pandas(), write(f"{folder}/metadata.{request.param}", "")
        options = {"orient": "records", "lines": True} if request.param == "jsonl" else {"index": False}
        getattr(table, f"to_{request.param.removesuffix('l')}")(path, **options)
        return path.parent

    return run


@pytest.mark.slow
def test_media_folders_give_what_the_library_loads(describe, write, load, values, tmp_path, refused):
    for shade, name in enumerate(["train/a.png", "train/sub/b.png", "train/mask.png", "test/a.png"]):
        write(f"in/{name}", encoded_image(shade))
    describe("in/train", file_name=["sub/b.png", "./a.png"], mask_file_name=["mask.png"] * 2, grade=[7, 3])
    describe("in/test", file_name=["a.png"], mask_file_name=["a.png"], grade=[1])
    refused(ConfigError, "splits 'test', 'train'", tmp_path / "in")
    for split, theirs in load("imagefolder", data_dir=str(tmp_path / "in")).items():
        ours = values(tmp_path / "in", split=split)
        assert ours == {
            name: [np.asarray(one).tolist() for one in column] for name, column in theirs[:].items()
        }
        assert not values.report.skipped


def test_a_table_of_media(describe, write, values, refused, advised, monkeypatch):
    monkeypatch.setattr("objds.importers.formats.media.BATCH_BYTES", 100)
    for shade, name in enumerate(["train/a.png", "test/b.png", "train/c.png", "unlisted.png"]):
        write(f"in/{name}", encoded_image(shade))
    folder = describe("in", file_name=["train/c.png", "test/b.png", "train\\a.png"], grade=[2, 1, 0])
    refused(ConfigError, "splits 'test', 'train'", folder)
    with pytest.warns(match="1 stray files.*unlisted.png"):
        found = values(folder, split="train")
    assert shades(found["image"]) == found["grade"] == [2, 0]
    (folder / "unlisted.png").unlink()
    assert values(folder, split="test", select=["grade", "file_name"]) == {
        "grade": [1],
        "file_name": ["test/b.png"],
    }
    write("outside.png", encoded_image(9))
    for name in ("gone.png", "../outside.png", str(folder.parent / "outside.png")):
        describe("in", file_name=[name, "test/b.png"], grade=[0, 1])
        assert advised("--on-error skip", "in")["grade"] == [1]


def test_other_media_and_lists_of_files(write, values, tmp_path):
    write("in/a.wav", b"sound"), write("in/a.png", encoded_image(1))
    write(
        "in/metadata.jsonl",
        json.dumps({"file_name": "a.wav", "page_file_names": ["a.png"], "box": {"x": [1]}}),
    )
    page = {"bytes": base64.b64encode(encoded_image(1)).decode(), "path": "a.png"}
    with pytest.raises(DataError, match="--type audio=bytes"):
        values(tmp_path / "in")
    found = values(tmp_path / "in", types={"audio": "bytes"})
    assert found == {"audio": [b"sound"], "page": [[page]], "box/x": [[1]]}
    assert values(tmp_path / "in" / "metadata.jsonl", format="jsonl")["file_name"] == ["a.wav"]
    with pytest.warns(match="stray"):
        assert list(values(tmp_path / "in", format="images")) == ["image"]


def test_a_row_without_a_file(write, advised):
    write("in/a.pdf", b"text"), write("in/metadata.csv", "file_name,n\na.pdf,1\n,2\n")
    assert advised("--mask pdf", "in") == {"pdf": [b"text", b""], "pdf_valid": [True, False], "n": [1, 2]}


def test_from_passes_over_a_card_that_declares_other_files(repository, values):
    np.save(repository / "x.npy", [7])
    with pytest.warns(match="stray"):
        assert values(repository, format="npy") == {"x": [7]}
