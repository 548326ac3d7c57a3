import numpy as np

from objds import DataConfig, DataSaver, Reader
from objds.format import keys
from objds.samplelog import SampleLog
from tests.support.command import (
    flip_a_byte,
    leave_orphans,
    numbered_rows,
    objds,
    objds_json,
    save,
    stored_keys,
)
from tests.support.numbered import save_numbered


def test_ls_shows_datasets_and_those_that_do_not_open(location):
    plain = save_numbered(location, 3, 2)
    train = save_numbered(location, 1200, 600, additional={"mode": "train"})
    flip_a_byte(save_numbered(location, 1, 2, name="broken"), keys.commit_key(1))
    leave_orphans(plain.replace(dataset_name="unfinished"), range(3))
    plain.root_store().put("photos/cat.jpg", [b"not a dataset"])
    parent = plain.root_store().url()
    listed = objds_json("ls", parent, using=plain)
    assert [(one["dataset_name"], one.get("rows")) for one in listed] == [
        ("broken", None),
        ("numbered", 3),
        ("numbered", 1200),
        ("unfinished", None),
    ]
    printed = objds("ls", parent, using=plain)
    assert '{"mode": "train"}  dataset  1,200' in printed.stdout and train.url in printed.stdout
    assert "is damaged" in printed.stderr and "Nothing is published" in printed.stderr
    plain.root_store().put("photos/2020/dog.jpg", [b"deeper"])
    assert "the folders 2020/" in objds("ls", f"{parent}/photos", using=plain).stderr
    assert [one["url"] for one in objds_json("ls", train)] == [train.url]
    assert objds_json("info", plain, "--additional", '{"mode": "train"}')["url"] == train.url


def test_info_and_log(location, tmp_path):
    config = save_numbered(location, 3, 2, compressor={"complib": "zlib", "complevel": 2})
    (tmp_path / "vocab").write_text("words")
    with DataSaver(config, write_id="day-2") as saver:
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
        saver.append_log("first", numbered_rows([3, 4]), anchors={"turns": [0, 1]})
        saver.append_log("second", numbered_rows([5]), anchors={"turns": [0]})
    info = objds_json("info", config)
    expected = {"rows": 6, "shards": 4, "files": {"vocab": 5}, "logs": 2, "anchors": {"turns": 3}}
    assert {name: info[name] for name in expected} == expected
    assert info["size"] == sum(
        config.store().stat(key).size for key in stored_keys(config, "shards", "files")
    )
    assert objds_json("info", config, "--version", "1")["rows"] == 3
    printed = " ".join(objds("info", config).stdout.split())
    assert all(part in printed for part in ("zlib, level 2", "payload uint8 (8,)", "Logs 2", "turns 3"))
    assert objds_json("log", config) == [{**one, "retired": False} for one in Reader(config).history()]
    _, line = objds("log", config, "-n", "1").stdout.splitlines()
    assert line.split()[2:] == ["append", "3", "6", "day-2"]


def test_head_shows_every_type(folder_location):
    row = {
        ("wide", "int16", (2, 4)): (np.arange(8).reshape(2, 4), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("odd", "float32", (2,)): (np.array([np.nan, -np.inf], "f4"), ["nan", "-inf"]),
        ("half", "bfloat16", ()): (1.5, 1.5),
        ("wave", "complex64", ()): (1 + 2j, [1, 2]),
        ("code", "S3", ()): (b"ab", "ab"),
        ("text", "str", ()): ("é" * 100, "é" * 100),
        ("blob", "bytes", ()): (b"\xff\0", "/wA="),
        ("meta", "json", ()): ({"a": [1]}, {"a": [1]}),
        ("none", "int8", (None,)): (np.zeros(0, "i1"), []),
    }
    config = DataConfig(**folder_location, dataset_name="types", attributes=list(row))
    with DataSaver(config) as saver:
        saver.append({name: saved for (name, *_), (saved, _) in row.items()})
    assert objds_json("head", config) == [{name: shown for (name, *_), (_, shown) in row.items()}]
    assert objds_json("head", config, "-c", "half") == [{"half": 1.5}]
    assert objds_json("head", config, "-n", "0") == []
    printed = objds("head", config).stdout
    assert "[0, 1, 2, 3, 4, 5, ...] (2, 4)" in printed and "é" * 50 not in printed


def test_head_fetches_no_whole_shard(proxy):
    config = save_numbered(proxy.location, 2000, 1000, width=1000)
    assert [row["number"] for row in objds_json("head", config, "-n", "2")] == [0, 1]
    assert proxy.received("GET", "/shards/") < 50_000


def test_stored_text_cannot_steer_the_terminal(folder_location, tmp_path):
    text = "a\x1b[2J\x9b\u202e\rb"
    config = save_numbered(folder_location, 1, 2, name=text, additional={text: text})
    (tmp_path / "file").touch()
    with DataSaver(config, write_id=text) as saver:
        saver({text: tmp_path / "file"}, filetype=True)
    words = DataConfig(**folder_location, dataset_name="words", attributes=[("a", "str"), ("b", "json")])
    with DataSaver(words) as saver:
        saver.append({"a": text, "b": text})
    for command in (("ls", config.endpoint), ("info", config), ("log", config), ("head", words)):
        for extra in ((), ("--json",)):
            printed = objds(*command, *extra).output
            assert "[2J" in printed and printed.replace("\n", "").isprintable()
    assert objds("info", f"{config.endpoint}/{text}", status=1).stderr.rstrip().isprintable()


def test_the_commands_work_on_a_sample_log(location, tmp_path):
    from torch.utils.data import DataLoader

    config, copy = DataConfig(**location, dataset_name="run"), DataConfig(tmp_path, dataset_name="copy")
    with SampleLog(config, DataLoader(range(8), batch_size=4), index_names="at") as log:
        log.save_train_tensors({"at": np.arange(4), "loss": np.ones(4, "f4")}, step_idx=1)
        log.save_eval_tensors({"at": np.arange(3), "score": np.ones((3, 2))}, step_idx=1)
    assert objds_json("ls", config)[0]["kind"] == "sample_log"
    printed = " ".join(objds("info", config).stdout.split())
    assert all(part in printed for part in ("Batch size 4", "loss train float32", "score eval float64 (2,)"))
    assert len(objds_json("log", config)) == 2
    assert "sample log" in objds("head", config, status=1).stderr
    config.store().put(keys.shard_key(keys.new_id(), 0), [b"orphan"])
    collected = objds_json("gc", config, "--older-than", "0", "--keep-versions", "1", "--yes")
    assert (collected["orphans"]["objects"], collected["outdated"]["objects"]) == (1, 0)
    objds("cp", config, copy)
    assert objds_json("verify", copy)["objects"] == 2
    assert objds_json("info", copy)["sample_log"] == objds_json("info", config)["sample_log"]
    flip_a_byte(copy, stored_keys(copy, "shards")[0])
    objds("verify", copy, status=1)
    objds("rm", config, "--yes")
    assert stored_keys(config) == []


def test_a_dataset_without_rows(folder_location):
    config = save_numbered(folder_location, 1, 2)
    save(config, [], refresh=True)
    assert objds_json("head", config) == [] and objds_json("pull", config)["rows"] == 0
    assert "Rows 0" in " ".join(objds("info", config).stdout.split())
