"""Which imported rows a window may join."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import objds
from objds import Reader, import_data
from objds.cli import main
from objds.errors import ConfigError, ConflictError, DataError, ObjdsWarning
from objds.importers.copying.neighbours import Neighbours
from tests.importers.helpers import encoded_image, noted, write_hdf5
from tests.importers.netcdf_files import both_ways, write_days
from tests.support.windows import stretches

pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.fixture
def config(config, tmp_path):
    return config.replace(allow_sources=[tmp_path])


@pytest.fixture
def table(tmp_path):
    def save(name, **columns):
        pd.DataFrame(columns).to_parquet(tmp_path / name)
        return tmp_path / name

    return save


@both_ways
@pytest.mark.parametrize("options", [{}, {"select": "day"}, {"skip": "time"}])
def test_files_are_ordered_by_time_and_gaps_end_windows(tmp_path, config, take, options, monkeypatch):
    monkeypatch.setattr("objds.importers.variables.time_axis._KEPT_TIMES", 3)
    write_days(tmp_path / "in/jan.nc", [0, 1, 2])
    write_days(tmp_path / "in/feb.nc", [3, 4, 6, 7, 7, 8], "hours since 2020-01-04")
    write_days(tmp_path / "in/apr.nc", [20, 22, 21, 22])
    write_days(tmp_path / "in/empty.nc", np.empty(0, int))
    report = take(tmp_path / "in", config, **options)
    assert stretches(config, "day") == [[0, 1, 2, 3, 4], [6, 7], [7, 8], [20], [22], [21, 22]]
    assert noted(report, "order of their times") and noted(report, "feb.nc at row 2")


@both_ways
def test_time_runs_on_through_appends_and_compaction(tmp_path, config, take):
    for days in ([0, 1], [2], [3, 4], [10, 12]):
        take(write_days(tmp_path / f"{days[0]}.nc", days, f"days since 2020-01-{days[0] + 1}"), config)
        objds.compact(config)
    assert stretches(config, "day") == [[0, 1, 2, 3, 4], [10], [12]]
    with objds.DataSaver(config) as saver:
        saver({"day": [-1], "time": [99]})
    take(write_days(tmp_path / "13.nc", [13, 14]), config)
    assert stretches(config, "day")[-1] == [13, 14]


def test_months_differ_in_length_and_a_file_may_hold_one(tmp_path, config):
    firsts = [0, 31, 60, 91, 152, 182]
    import_data([write_days(tmp_path / f"{day}.nc", [day]) for day in firsts[::-1]], config)
    assert stretches(config, "day") == [firsts[:4], firsts[4:]]


def test_the_runs_of_an_ensemble_are_not_joined(tmp_path, config):
    for run in (0, 1):
        for days in ([0, 1], [2, 3]):
            write_days(tmp_path / f"in/{days[0]}-{run}.nc", days, run=run)
    assert noted(import_data(tmp_path / "in", config), "overlap in time")
    import_data(write_days(tmp_path / "later.nc", [4, 5]), config)
    assert stretches(config, "day") == [[0, 1], [1000, 1001], [2, 3], [1002, 1003], [4, 5]]


def test_an_append_that_loses_a_race_doesnt_claim_to_go_on(tmp_path, config, monkeypatch):
    import_data(write_days(tmp_path / "a.nc", [0, 1]), config)
    finish, rivals = Neighbours.finish, [write_days(tmp_path / "rival.nc", [50, 51])]

    def after_a_rival(self):
        while rivals:
            import_data(rivals.pop(), config)
        finish(self)

    monkeypatch.setattr(Neighbours, "finish", after_a_rival)
    with pytest.raises(ConflictError, match="Run it again"):
        import_data(path := write_days(tmp_path / "b.nc", [2, 3]), config)
    import_data(path, config)
    assert stretches(config, "day") == [[0, 1], [50, 51], [2, 3]]


@both_ways
def test_without_a_time_axis_no_window_spans_two_files(tmp_path, config, take):
    take(
        [
            write_hdf5(tmp_path / f"{n}.h5", {"x": np.arange(n, n + size)})
            for n, size in ((0, 2), (5, 0), (2, 3))
        ],
        config,
    )
    take(write_hdf5(tmp_path / "later.h5", {"x": [5, 6]}), config)
    assert stretches(config, "x") == [[0, 1], [2, 3, 4], [5, 6]]


def test_tables_have_borders_unless_they_are_in_memory(config, table, write):
    import_data([table("a.parquet", x=[0, 1]), table("b.parquet", x=[2, 3])], config)
    import_data([write("c.csv", "x\n4\n5\n"), write("d.csv", "x\n6\n")], config)
    import_data([pd.DataFrame({"x": [7]}), pd.DataFrame({"x": [8]})], config)
    assert stretches(config, "x") == [[0, 1], [2, 3], [4, 5], [6, 7, 8]]


def test_frames_follow_each_other_within_a_folder(tmp_path, config, write):
    for name in ("a/1", "a/2", "a/3", "a/4", "a/5", "b/1", "b/2"):
        write(f"in/{name}.png", b"broken" if name == "a/3" else encoded_image(1))
    with pytest.warns(ObjdsWarning, match="bad images"):
        import_data(tmp_path / "in", config, on_error="skip")
    assert stretches(config, "label") == [[0, 0], [0, 0], [1, 1]]


def test_shuffled_rows_have_no_windows(tmp_path, config):
    import_data(write_days(tmp_path / "a.nc", range(20)), config, shuffle=True)
    with pytest.raises(ConfigError, match="after a shuffle"):
        stretches(config, "day")
    import_data(write_days(tmp_path / "b.nc", [20, 21]), config)
    assert stretches(config, "day")[-1] == [20, 21]


@pytest.mark.parametrize("ids", [[7, 3, 5], ["up", "é", ""], [7.0, 2.5, 5.0]])
def test_a_column_makes_logs(config, table, ids):
    episodes = np.repeat(ids, [40, 30, 2])
    paths = (
        table("a.parquet", episode=episodes[:60], x=range(60)),
        table("b.parquet", episode=episodes[60:], x=range(60, 72)),
    )
    assert import_data(paths, config, log_by="episode", dry_run=True).logs == 3
    assert import_data(paths, config, log_by="episode").logs == 3
    names = [str(one).removesuffix(".0") for one in ids]
    assert Reader(config).logs == dict(zip(names, [(0, 40), (40, 70), (70, 72)], strict=True))
    assert list(map(len, stretches(config, "x"))) == [40, 20, 10, 2]


def test_a_column_makes_logs_of_linked_rows(tmp_path, config):
    path = write_hdf5(tmp_path / "a.h5", {"episode": np.repeat([b"a", b"b"], 150), "x": np.arange(300)})
    result = CliRunner().invoke(
        main, ["link", str(path), config.url, "--log-by", "episode", "--workers", "1"]
    )
    assert "300 rows in 2 logs" in result.output, result.output
    assert Reader(config).logs == {"a": (0, 150), "b": (150, 300)}


def test_files_that_number_their_own_logs(config, table, advised, refused):
    paths = [table(f"{name}.parquet", episode=[0, 0, 1]) for name in "abc"]
    advised("--log-per file", *paths[:2], "--log-by", "episode")
    import_data(paths[2], config, log_by="episode", logs="file")
    assert list(Reader(config).logs) == ["a/0", "a/1", "b/0", "b/1", "c/0", "c/1"]
    import_data(paths[0], config, log_by="episode", refresh=True)
    refused(DataError, "imported already.*--log-per file", paths[1], log_by="episode")


def test_what_makes_no_logs_is_refused(table, refused):
    path = table("a.parquet", episode=[0, 1, 0], score=[1.0, np.nan, np.nan], pair=[[1, 2]] * 3)
    refused(DataError, "Sort the rows by 'episode'", path, log_by="episode")
    refused(DataError, "NaN, which names no log", path, log_by="score")
    for column in ("pair", "missing"):
        refused(ConfigError, "one number or text a row", path, log_by=column)
    refused(ConfigError, "tear the logs apart", path, log_by="episode", shuffle=True)
    refused(ConfigError, "leave out --logs", path, log_by="episode", logs=True)
