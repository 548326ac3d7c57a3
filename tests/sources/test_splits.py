from fractions import Fraction

import numpy as np
import pytest

from objds import DataConfig, DataEditor, DataSaver, Reader, compact
from objds.errors import ConfigError
from objds.torch import Dataset
from tests.support.logs import rows_of, save_logs
from tests.support.numbered import save_numbered

LENGTHS = [5, 20, 0, 1, 9, 15, 4, 6, 10, 12, 8]


@pytest.fixture
def reader(folder_location):
    return Reader(save_logs(folder_location, LENGTHS))


def rows(view):
    return [] if view is None else (view[:]["number"] - 1).tolist()


@pytest.mark.parametrize(
    ("count", "ratios", "sizes"),
    [
        (90, (), (63, 9, 18)),
        (90, (np.float32(0.7), Fraction(1, 10)), (63, 9, 18)),
        (90, (1 / 3, 1 / 3), (30, 30, 30)),
        (11, (0.7, 0.3), (8, 3, None)),
        (11, (0.7, 1 - 0.7), (8, 3, None)),
        (9, (), (6, None, 3)),
        (90, (1, 0), (90, None, None)),
        (90, (0, 0), (None, None, 90)),
        (0, (), (None, None, None)),
    ],
)
def test_sizes_are_exact(reader, count, ratios, sizes):
    parts = reader.select(range(count)).split(*ratios)
    assert tuple(None if part is None else len(part) for part in parts) == sizes
    assert rows(parts.train) + rows(parts.val) + rows(parts.test) == list(range(count))


def test_shuffling_is_numpys(reader):
    train, val, test = reader.split(shuffle=True, seed=5)
    assert rows(train) + rows(val) + rows(test) == np.random.default_rng(5).permutation(90).tolist()
    same = Dataset(reader.config).split(shuffle=True, seed=5).val
    assert type(same) is Dataset
    assert (same[:][0] - 1).tolist() == rows(val)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("chosen", [range(90), range(3, 85), np.r_[89:0:-2, 25]])
def test_by_log_keeps_logs_whole(reader, shuffle, chosen):
    parts = reader.select(chosen).split(shuffle=shuffle, by="log")
    names = [name for part in parts for name in part.logs]
    assert [len(part.logs) for part in parts] == [7, 1, 2]
    assert len(set(names)) == 10
    assert (names == sorted(names, key=int)) != shuffle
    assert sorted(row for part in parts for row in rows(part)) == sorted(chosen)


def test_rows_in_no_log(folder_location):
    config = save_numbered(folder_location, 4, 4)
    with pytest.raises(ConfigError, match="needs logs"):
        Reader(config).split(by="log")
    with DataSaver(config) as saver:
        saver.append_log("a", Reader(config)[:2])
    reader = Reader(config)
    with pytest.raises(ConfigError, match=r"4 rows are in no log.*select_logs\(reader.logs\)"):
        reader.split(1, 0, by="log")
    assert len(reader.select_logs(reader.logs).split(1, 0, by="log").train) == 2


def test_bad_arguments(reader):
    for ratios in [
        (-0.1, 0.1),
        (0.7, -1e-20),
        (0.8, 0.3),
        (float("nan"), 0),
        ("0.5", 0),
        (70, 10),
        (True, 0),
    ]:
        with pytest.raises(ConfigError, match="ratio"):
            reader.split(*ratios)
    for options in ({"by": "logs"}, {"shuffle": True, "seed": None}):
        with pytest.raises(ConfigError):
            reader.split(**options)


@pytest.fixture
def labelled(folder_location):
    labels = np.random.default_rng(0).permutation(np.repeat([3, -1, 7, 0, 9], [300, 100, 10, 7, 1]))
    attributes = [("number", "int64", ()), ("label", "int8", (1,)), ("name", "str", ()), ("xy", "int8", (2,))]
    config = DataConfig(**folder_location, dataset_name="labelled", attributes=attributes)
    with DataSaver(config) as saver:
        columns = {"label": labels, "name": list(map(str, labels)), "xy": np.zeros((418, 2), "i1")}
        saver({"number": np.arange(1, 419), **columns})
    return Reader(config, columns=["number"]), labels


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ratios", [(0.7, 0.1), (0.5, 0.5), (1 / 3, 1 / 3), (1, 0), (0, 0.9)])
def test_each_class_is_cut_in_the_ratios(labelled, ratios, shuffle):
    reader, labels = labelled
    for stratify in ("label", "name", labels, labels.astype(str).tolist()):
        parts = list(map(rows, reader.split(*ratios, shuffle, stratify=stratify)))
        assert sorted(row for part in parts for row in part) == list(range(418))
        assert list(map(len, parts)) == [len(rows(one)) for one in reader.split(*ratios)]
        for part, share in zip(parts, (*ratios, 1 - sum(ratios)), strict=True):
            assert (part == sorted(part)) == (not shuffle or not part)
            for label in set(labels):
                assert abs((labels[part] == label).sum() - share * (labels == label).sum()) < 2


def test_logs_are_stratified_whole(reader):
    labels = np.repeat(np.arange(len(LENGTHS)) < 5, LENGTHS)  # Four logs with rows, and six.
    train, val, _ = reader.split(0.5, 0.5, True, by="log", stratify=labels)
    assert not train.logs.keys() & val.logs.keys()
    assert sorted(labels[start] for start, _ in train.logs.values()) == [False] * 3 + [True] * 2
    with pytest.raises(ConfigError, match="has several"):
        reader.split(by="log", stratify="number")


@pytest.mark.parametrize("by", ["row", "log"])
def test_a_stable_split_keeps_its_sides_in_any_view(folder_location, by):
    reader = Reader(save_logs(folder_location, [2] * 600))
    whole = list(map(rows, reader.split(by=by, stable=True)))
    assert [len(one) / 1200 for one in whole] == pytest.approx([0.7, 0.1, 0.2], abs=0.05)
    for chosen in (range(500), range(1199, 0, -3)):
        parts = map(rows, reader.select(chosen).split(shuffle=True, by=by, stable=True))
        assert list(map(set, parts)) == [set(one) & set(chosen) for one in whole]
    assert rows(reader.split(seed=1, by=by, stable=True).val) != whole[1]
    # Held-out sets must stay the same in later releases.
    assert whole[1][:4] == {"row": [10, 29, 35, 44], "log": [14, 15, 30, 31]}[by]


@pytest.mark.parametrize("by", ["row", "log"])
def test_a_stable_split_outlasts_appends_deletions_and_compaction(folder_location, by):
    config = save_logs(folder_location, [3] * 40)
    before = list(map(rows, Reader(config).split(by=by, stable=True)))
    with DataSaver(config) as saver:
        saver.append_log("later", rows_of(range(120, 150)))
    with DataEditor(config) as edit:
        edit.delete(range(7))
    compact(config)
    after = map(rows, Reader(config).split(by=by, stable=True))
    assert [[row for row in one if row < 120] for one in after] == [
        [row for row in one if row >= 7] for one in before
    ]


def test_bad_labels_are_refused(labelled):
    reader, labels = labelled
    for options, cause in [
        ({"stratify": "xy"}, "one number or text"),
        ({"stratify": labels[1:]}, "418 rows"),
        ({"stratify": [None] * 418}, "418 rows"),
        ({"stratify": "label", "stable": True}, "Choose one"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            reader.split(**options)
