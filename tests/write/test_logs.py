import numpy as np
import pytest

from objds import DataSaver, Reader
from objds.errors import ClosedError, ConflictError, DataError, IntegrityError, UnknownNameError
from objds.write import logs
from tests.support.logs import logs_config, rows_of, save_logs


@pytest.fixture
def config(folder_location):
    return logs_config(folder_location)


@pytest.mark.parametrize("index", [False, True])
def test_logs_and_anchors_are_global_over_commits(location, index):
    config = logs_config(location)
    with DataSaver(config) as saver:
        saver(rows_of(range(5)))
        saver.append_log(
            "train", rows_of(range(5, 45)), {"train": [7, 2], "validation": np.array([[39]], "u1")}
        )
        saver.append_log("", rows_of([]), {"none": []})
    with DataSaver(config) as saver:
        saver.append_log("../a\n\udcff", (rows_of([row]) for row in range(45, 50)), {"train": {4, 0}})
    reader = Reader(config, index=index)
    assert reader.logs == {"train": (5, 45), "": (45, 45), "../a\n\udcff": (45, 50)}
    assert reader.anchor_names == ["train", "validation", "none"]
    assert [reader.anchors(name).tolist() for name in reader.anchor_names] == [[12, 7, 45, 49], [44], []]
    assert reader[:]["number"].tolist() == list(range(1, 51))
    assert list(Reader(config, version=1).logs) == ["train", ""]
    view = reader.select([0, 7, 44])
    assert (view.logs, view.anchors("train").tolist()) == ({"train": (5, 45)}, [7])
    with pytest.raises(UnknownNameError, match="validation"):
        reader.anchors("test")
    with pytest.raises(UnknownNameError):
        reader.logs["test"]


def test_a_used_name_is_refused_until_a_refresh(folder_location):
    config = save_logs(folder_location, [3])
    with DataSaver(config) as saver:
        saver.append_log("new", rows_of([3]))
        for name in ("0", "new"):
            with pytest.raises(ConflictError, match=repr(name)):
                saver.append_log(name, rows_of([9]))
    assert Reader(config).logs == {"0": (0, 3), "new": (3, 4)}
    with DataSaver(config, refresh=True) as saver:
        saver.append_log("0", rows_of([0]))
    with DataSaver(config) as saver:
        saver.append_log("new", rows_of([1]))
    assert (Reader(config).logs, Reader(config).anchor_names) == ({"0": (0, 1), "new": (1, 2)}, [])


def test_racing_writers(location):
    config = logs_config(location)
    first, same, other = savers = [DataSaver(config) for _ in range(3)]
    for saver, name in zip(savers, "aab", strict=True):
        saver.append_log(name, rows_of(range(20)), {"x": [1]})
    same.append_log("innocent", rows_of([0]))
    first.disconnect()
    with pytest.raises(ConflictError, match="'a'"):
        same.disconnect()
    other.disconnect()
    reader = Reader(config)
    assert (len(reader), reader.logs) == (40, {"a": (0, 20), "b": (20, 40)})
    assert reader.anchors("x").tolist() == [1, 21]


@pytest.mark.filterwarnings("ignore:write_id .* is already published")
def test_a_repeated_write_id_is_no_conflict(config):
    for _ in range(2):
        with DataSaver(config, write_id="once") as saver:
            saver.append_log("a", rows_of(range(3)), {"x": [2]})
    assert (len(Reader(config)), Reader(config).logs) == (3, {"a": (0, 3)})


def test_a_refused_log_leaves_nothing(config):
    good = rows_of(range(3))
    bad_anchors = [[3], [-1], [0.5], [True], [[0, 1]], 1, "0", [2**70], np.array([2**63], "u8")]
    refused = [
        (1, good, None),
        ("a", np.zeros(3), None),
        ("a", good | {"ok": [True]}, None),
        ("a", good, [0]),
        ("a", good, {0: [0]}),
        *(("a", good, {"y": rows}) for rows in bad_anchors),
    ]
    with DataSaver(config) as saver:
        for arguments in refused:
            with pytest.raises(DataError):
                saver.append_log(*arguments)
        saver.append_log("a", good)
    reader = Reader(config)
    assert (len(reader), reader.logs, reader.anchor_names) == (3, {"a": (0, 3)}, [])


@pytest.mark.parametrize("fault", ["batch", "anchor", "interleaved"])
def test_a_log_that_breaks_off_ends_the_saver(config, fault):
    saver = DataSaver(config)

    def batches():
        yield rows_of([0])
        if fault == "interleaved":
            saver(rows_of([5]))
        yield {} if fault == "batch" else rows_of([1])

    with pytest.raises(DataError):
        saver.append_log("a", batches(), {"x": [2 if fault == "anchor" else 0]})
    with pytest.raises(ClosedError, match="log 'a' broke off"):
        saver.disconnect()
    assert config.get_length == 0


def test_large_tables_come_in_pieces_and_only_when_asked_for(s3_location, monkeypatch):
    monkeypatch.setattr(logs, "ANCHORS_PER_TABLE", 10)
    monkeypatch.setattr(logs, "_LOG_BYTES_PER_TABLE", 50)
    config = save_logs(s3_location, [3, 90, 6, 6, 6])
    reader, unopened = Reader(config, cache_limit=64), Reader(config, index=True)
    assert list(reader.logs) == list("01234")
    assert reader.anchors("thirds").tolist() == list(range(0, 111, 3))
    tables = [file.key for _, file in reader.view.storage.snapshot.tables]
    assert len(tables) == 8
    config.store().delete(tables)
    assert len(Reader(config)) == 111
    with pytest.raises(IntegrityError, match="missing"):
        unopened.anchors("thirds")
