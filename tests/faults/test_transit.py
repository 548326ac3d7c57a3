"""A bit that changes on the way from the store is no damage: the bytes are fetched again."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from objds import DataConfig, DataSaver, Reader, SampleLog
from objds.errors import IntegrityError
from objds.exporters.run import export_data
from objds.format import keys
from objds.format.commit import GC, Change
from objds.format.publish import publish
from objds.format.refetch import FETCHES
from objds.maintain import copy
from objds.maintain.gc import find_garbage
from objds.maintain.verify import verify_dataset
from tests.support.command import numbered_rows, read_numbers
from tests.support.numbered import payload, save_numbered

modes = pytest.mark.parametrize("index", [False, True], ids=["cached", "index"])


def flip_first_replies(proxy):
    """Spoil every GET of an object, or of a range of it, the first time. Gives the set of those spoilt."""
    spoilt = set()

    def spoil(request):
        if (wanted := (request.path, request.headers.get("range"))) not in spoilt:
            spoilt.add(wanted)
            request.flip()

    proxy.hook(spoil, method="GET", path=r"^[^?]*$", times=None)
    return spoilt


def folders_of(spoilt):
    return {path.split("/")[-2] for path, _ in spoilt}


@pytest.fixture
def config(proxy, tmp_path):
    """Rows, a log and a file."""
    config = save_numbered(proxy.location, 20, 10)
    (tmp_path / "vocab").write_text("words")
    with DataSaver(config) as saver:
        saver.append_log("drive", numbered_rows(range(20, 30)))
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
    return config


@modes
def test_commits_rows_files_and_side_tables(proxy, config, index):
    spoilt = flip_first_replies(proxy)
    assert read_numbers(config, index=index) == list(range(30))
    with Reader(config, index=index) as reader, open(reader.get_filetype_from_key("vocab")) as file:
        assert file.read() == "words"
        assert list(reader.logs) == ["drive"]
    assert folders_of(spoilt) == {"commits", "shards", "files"}


@modes
@pytest.mark.parametrize("complevel", [0, 1], ids=["plain", "zlib"])
def test_long_reads_and_scans(proxy, index, complevel):
    config = save_numbered(proxy.location, 900, 300, width=4096, compressor={"complevel": complevel})
    spoilt = flip_first_replies(proxy)
    for step in (900, 50):
        spoilt.clear()
        with Reader(config, index=index) as reader:
            rows = np.concatenate([reader[at : at + step]["payload"] for at in range(0, 900, step)])
        assert (rows == payload(range(900), 4096)).all()
        assert "shards" in folders_of(spoilt)


def test_a_commit_that_seems_to_be_of_a_later_format(proxy, config):
    def claim_format_3(request):
        request.deliver = lambda client, head, body: client.sendall(
            head + body.replace(b'"format":1', b'"format":3')
        )

    rule = proxy.hook(claim_format_3, method="GET", path=keys.commit_key(1) + "$")
    assert len(Reader(config)) == 30
    assert rule.hits == 1


def test_a_writer_that_rereads_the_head(proxy, config):
    with DataSaver(config) as saver:
        saver(numbered_rows([30]))
        rule = proxy.flip(method="GET", path=keys.commit_key(2) + "$")
    assert rule.hits == 1
    assert read_numbers(config) == list(range(31))


@pytest.mark.slow
def test_verify_and_gc_with_a_checkpoint(proxy, config):
    history = config.history()
    for _ in range(98):
        publish(history, lambda _: Change(GC))
    spoilt = flip_first_replies(proxy)
    assert verify_dataset(config.store()).faults == []
    assert folders_of(spoilt) == {"commits", "checkpoints", "shards", "files"}
    proxy.flip(method="GET", path="00.jsonl$", skip=1)
    assert not find_garbage(config.store())


@pytest.mark.parametrize("in_memory", [2**20, 0], ids=["in memory", "spooled"])
def test_cp(proxy, config, folder_location, monkeypatch, in_memory):
    monkeypatch.setattr(copy, "_IN_MEMORY_BYTES", in_memory)
    destination = DataConfig(**folder_location, dataset_name="copy")
    spoilt = flip_first_replies(proxy)
    copy.copy_dataset(config, destination)
    assert folders_of(spoilt) == {"commits", "shards", "files"}
    assert verify_dataset(destination.store()).faults == []
    spoilt.clear()
    assert copy.copy_dataset(destination, config, repair=True).copied.objects == 0


def test_export(proxy, config, tmp_path):
    export_data(config, tmp_path / "clean.npz")
    flip_first_replies(proxy)
    export_data(config, tmp_path / "noisy.npz")
    with np.load(tmp_path / "clean.npz") as clean, np.load(tmp_path / "noisy.npz") as noisy:
        np.testing.assert_equal(dict(noisy), dict(clean))


def test_the_sample_log(proxy):
    config = DataConfig(**proxy.location, dataset_name="run")
    with SampleLog(config, DataLoader(range(10))) as log:
        log.save_eval_tensors({"dataset_sample_index": [7, 3], "energy": [0.5, 0.25]}, step_idx=5)
    spoilt = flip_first_replies(proxy)
    assert SampleLog(config).read_eval_tensors(step_idx=5)["energy"].tolist() == [0.5, 0.25]
    assert folders_of(spoilt) == {"commits", "shards"}


@modes
def test_lasting_damage_is_named_after_a_few_fetches(proxy, index):
    config = save_numbered(proxy.location, 10, 10)
    rule = proxy.flip(method="GET", path=r"\.h5$", times=None)
    with pytest.raises(IntegrityError, match=r"\.h5 is damaged"):
        read_numbers(config, index=index)
    assert FETCHES <= rule.hits <= 3 * FETCHES
