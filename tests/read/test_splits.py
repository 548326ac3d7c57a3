from fractions import Fraction

import numpy as np
import pytest

from objds import DataSaver, ObjdsWarning, Reader
from objds.errors import ConfigError
from objds.torch import Dataset
from tests.support.logs import save_logs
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
    with pytest.warns(ObjdsWarning, match="4 rows are in no log"):
        assert len(Reader(config).split(1, 0, by="log").train) == 2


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
