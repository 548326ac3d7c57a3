"""Files that pandas writes with `to_hdf`, and its frames in memory."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest

from objds import import_data
from objds.errors import DataError, SchemaError
from objds.importers.formats.hdf5.pickles import Call, plain_values
from tests.importers.helpers import noted, stored_json
from tests.importers.test_hdf5 import MakesAFolder

pytestmark = [
    pytest.mark.usefixtures("small_batches"),
    pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning"),
    pytest.mark.filterwarnings("ignore:serializing objects with pickle"),
]

PLAIN = {
    "a": [1.5, None, 3.0],
    "n": [4, 5, 6],
    "ok": [True, False, True],
    "s": ["x", "é", ""],
    "b": [7.0, 8.0, 9.0],
    "u": ["p", "q", "r"],
}
TIMES = pd.to_datetime([0, 1, 2], unit="s", utc=True).as_unit("ms")


@pytest.fixture
def save(tmp_path):
    def run(frame, name="a.h5", **options):
        frame.to_hdf(tmp_path / name, key="df", mode="w", **options)
        return tmp_path / name

    return run


@pytest.mark.parametrize(
    "options", [{}, {"format": "table"}, {"format": "table", "data_columns": ["n", "s"]}]
)
def test_columns_come_by_name(save, values, config, options):
    frame = pd.DataFrame(PLAIN).astype({"s": object, "u": object}).assign(t=TIMES)
    paths = [save(frame, **options), save(frame[frame.columns[::-1]], "b.h5", **options)]
    found = values(paths, format="pandas" if "format" in options else None)
    assert found == {f"df/{name}": column * 2 for name, column in (PLAIN | {"t": [0, 1000, 2000]}).items()}
    assert list(found) == [f"df/{name}" for name in frame] and values.types["df/ok"] == "bool"
    assert stored_json(config, "import.json")["meanings"] == {"df/t": {"time": "datetime64[ms]"}}
    assert noted(values.report, "unnamed index")


def test_compressed_blocks(save, values):
    """Without times, which pandas fails to compress under PyTables 3.12."""
    assert (
        values(save(pd.DataFrame(PLAIN).astype({"s": object, "u": object}), complevel=1), group="df") == PLAIN
    )


@pytest.mark.parametrize("kind", ["fixed", "table"])
def test_indexes_labels_and_series(save, values, kind):
    def found(frame, **options):
        return values(save(frame, format=kind), format="pandas", group="df", **options)

    frame = pd.DataFrame({"k": ["b", "a"], "j": [2, 1], "v": [0.5, 1.5]})
    assert found(frame.set_index("k")) == found(frame.set_index(["k", "j"])) == frame.to_dict("list")
    assert found(frame[["v"]].set_axis([9, 7]), select=["index", "v"]) == {"index": [9, 7], "v": [0.5, 1.5]}
    assert found(pd.DataFrame([[1, 2], [3, 4]])) == {"0": [1, 3], "1": [2, 4]}
    assert found(pd.DataFrame([[1, 2]], columns=pd.MultiIndex.from_tuples([("p", "x"), ("p", "y")]))) == {
        "p/x": [1],
        "p/y": [2],
    }
    months = pd.period_range("1970-02", periods=2, freq="M")
    assert found(frame[["v"]].set_axis(months)) == {"index": [1, 2], "v": [0.5, 1.5]}
    assert found(frame["k"]) == {"k": ["b", "a"]}


def test_a_series_with_levels_keeps_its_datasets_where_they_are_right(save, values):
    def series(*levels):
        return save(pd.Series([0.5, 1.5], pd.MultiIndex.from_arrays(levels, names=["k", "j"]), name="v"))

    codes = {"index_label0": [0, 1], "index_label1": [0, 1], "values": [0.5, 1.5]}
    assert values(series([3, 4], [7, 8]), group="df") == codes | {
        "index_level0": [3, 4],
        "index_level1": [7, 8],
    }
    for j in ([8, 7], [7, 7]):
        path = series([3, 4], j)
        assert values(path) == {"df/k": [3, 4], "df/j": j, "df/v": [0.5, 1.5]}
        assert values(path, select="df/values") == {"df/values": [0.5, 1.5]}
        assert values(path, select="df/j") == {"df/j": j}
        assert values(path, group="df", skip="index_level*").keys() == codes.keys()


def test_an_empty_frame_among_others(save, values):
    frame = pd.DataFrame({"v": [0.5], "n": [1], "s": ["a"]})
    assert values([save(frame[:0]), save(frame, "b.h5")], group="df") == frame.to_dict("list")


def test_categories_come_as_their_values(save, values):
    paths = [
        save(pd.DataFrame({"c": pd.Categorical(["cat", "dog"], order)}), f"{order[0]}.h5", format="table")
        for order in (["cat", "dog"], ["dog", "cat"])
    ]
    assert values(paths) == {"df/c": ["cat", "dog"] * 2}


@pytest.mark.parametrize("kind", ["fixed", "table"])
def test_missing_text_and_times_need_a_mask(save, advised, kind):
    path = save(pd.DataFrame({"s": ["a", None], "t": pd.to_datetime([1, None]).as_unit("ns")}), format=kind)
    found = advised("--mask s", path, "--from", "pandas", "--group", "df", "--mask", "t")
    assert found == {"s": ["a", ""], "t": [1, 0], "s_valid": [True, False], "t_valid": [True, False]}


def test_a_table_keeps_its_blocks_while_their_columns_agree(save, values, refused, advised):
    frame = pd.DataFrame({"age": [30.0], "pay": [5000.0]})
    paths = [save(frame, format="table"), save(frame[["pay", "age"]], "b.h5", format="table")]
    assert values(paths[0]) == {"df/table/index": [0], "df/table/values_block_0": [[30, 5000]]}
    refused(SchemaError, "'age', 'pay'.*the dataset.*'pay', 'age'", paths[1])
    assert advised("--from pandas", *paths) == {"df/age": [30, 30], "df/pay": [5000, 5000]}


def test_pickles_are_read_without_running(save, tmp_path, advised):
    path = save(pd.DataFrame({"o": [MakesAFolder(tmp_path / "ran")], "s": pd.Series(["a"], dtype=object)}))
    assert advised("--skip df/o", path) == {"df/s": ["a"]}
    plain = [None, True, -(2**70), 1.5, "é", (), (1, 2, 3, 4), {"k": [1]}]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        *same, call = plain_values(pickle.dumps([*plain, MakesAFolder(tmp_path / "ran")], protocol))
        assert same == plain and isinstance(call, Call) and call.name.endswith(".mkdir")
    for malformed in (b"", b"a.", b"(", b"h\x05.", b"N)R."):
        with pytest.raises(ValueError):
            plain_values(malformed)
    assert not (tmp_path / "ran").exists()


def test_a_frame_in_memory(values, refused):
    frame = pd.DataFrame(PLAIN).assign(c=pd.Categorical(["z", "y", "z"]), v=[np.arange(n) for n in range(3)])
    assert values(frame) == PLAIN | {"c": ["z", "y", "z"], "v": [[], [0], [0, 1]]}
    assert values(frame.set_index("u")[["n"]][1:]) == {"u": ["q", "r"], "n": [5, 6]}
    long = pd.DataFrame({0: np.arange(5000)})
    assert values([long, long[:1]]) == {"0": [*range(5000), 0]}
    refused(DataError, "column 'm'.*one type", pd.DataFrame({"m": [1, "a"]}), refresh=True)


def test_periods_must_agree_on_their_frequency(tmp_path, config, refused):
    for unit in "DM":
        pd.DataFrame({"p": pd.period_range("2020", periods=1, freq=unit)}).to_parquet(
            tmp_path / f"{unit}.parquet"
        )
    import_data(tmp_path / "D.parquet", config)
    refused(SchemaError, "'period': 'D'.*'period': 'M'", tmp_path / "M.parquet")


@pytest.mark.parametrize(
    "options",
    [
        {"select": "df/block0_values"},
        {"select": "*_values"},
        {"select": "block0_values", "group": "df"},
        {"group": "df/block0_values"},
        {"skip": ["df/axis*", "df/block0_items"]},
    ],
)
def test_blocks_that_are_asked_for_come_as_blocks(save, values, refused, options):
    frame = pd.DataFrame({"age": [30.0], "pay": [5000.0]})
    name = "block0_values" if "group" in options else "df/block0_values"
    assert values(save(frame), **options) == {name: [[30, 5000]]}
    refused(SchemaError, "'age', 'pay'.*'pay', 'age'", save(frame[["pay", "age"]]), **options)


def test_a_glob_of_columns_is_none_of_blocks(save, values):
    path = save(pd.DataFrame({"a": [1], "b": [2]}), "frame.h5")
    assert values(path, group="df", select="b*") == values(path, group="df", skip="a*") == {"b": [2]}


def test_codes_that_are_asked_for_must_stand_for_the_same(save, values, refused):
    def pets(order):
        return save(pd.DataFrame({"c": pd.Categorical(["dog"], order)}), format="table")

    assert values(pets(["cat", "dog"]), select="df/table")["df/table/values_block_0"] == [[1]]
    refused(SchemaError, "'cat', 'dog'.*'dog', 'cat'.*--from pandas", pets(["dog", "cat"]), select="df/table")


def test_a_frame_that_is_not_selected_is_not_read(save, values, refused):
    path = save(pd.DataFrame({"o": [1], pd.Timestamp(0): [2]}))
    with h5py.File(path, "a") as file:
        file["d"] = [3]
    assert values(path, select="d") == {"d": [3]}
    for select in ("df", "df/o", "*"):
        refused(DataError, "names are pickled", path, select=select)


def test_labels_of_a_frame_in_memory(values, refused):
    frame = pd.DataFrame({"k": ["a", "a"], "v": [1, 3]})
    assert values(frame.groupby("k").agg(["min", "max"])) == {"k": ["a"], "v/min": [1], "v/max": [3]}
    for twice in (frame.set_index("k", drop=False), frame[["k", "k"]]):
        refused(DataError, "named 'k'. Rename", twice)
