"""Which rows follow each other, through everything that copies or moves rows."""

import numpy as np
import pytest

import objds
from objds import DataConfig, DataSaver, Reader
from objds.errors import ConfigError, IngestError, IntegrityError
from objds.format.breaks import Breaks, read_breaks
from objds.format.entries import StoredFile
from objds.maintain.copy import copy_dataset
from objds.maintain.materialize import materialize_dataset
from objds.torch import Dataset, Windows
from tests.support.editing import edited
from tests.support.windows import stretches

EPISODES = [[0, 1, 2, 3], [10, 11, 12, 13], [20, 21, 22, 23]]


@pytest.fixture
def named(tmp_path):
    return lambda name: DataConfig(tmp_path / "store", dataset_name=name)


@pytest.fixture
def episodes(named):
    with DataSaver(named("episodes").replace(attributes=[("t", "int64")])) as saver:
        for name, times in zip("abc", EPISODES, strict=True):
            saver.append_log(name, {"t": times}, anchors={"train": [2, 1]})
    return named("episodes")


def mapped(source, config, fn=lambda batch: batch, **options):
    objds.map(fn, source if isinstance(source, Reader) else Reader(source), config, workers=1, **options)
    return config


@pytest.mark.parametrize("batched", [True, False])
def test_map_keeps_logs_anchors_and_gaps(episodes, named, batched):
    edited(episodes, lambda edit: edit.delete([5]))
    copy = mapped(episodes, named("copy"), batched=batched, batch_size=3)
    assert Reader(copy).logs == Reader(episodes).logs
    assert Reader(copy).anchors("train").tolist() == [2, 1, 5, 9, 8]
    assert stretches(copy, "t") == [EPISODES[0], [10], [12, 13], EPISODES[2]]
    mapped(episodes, copy)
    assert list(Reader(copy).logs) == ["a", "b", "c", "a#2", "b#2", "c#2"]


def test_map_of_a_view(episodes, named):
    reader = Reader(episodes)
    whole = mapped(reader.select([8, 9, 11, 1, 2]), named("whole"))
    assert Reader(whole).logs == {"c": (0, 3), "a": (3, 5)}
    assert Reader(whole).anchors("train").tolist() == [1, 4, 3]
    assert stretches(whole, "t") == [[20, 21], [23], [1, 2]]
    torn = mapped(reader.select([2, 3, 4, 5, 0, 1]), named("torn"))
    assert not Reader(torn).logs and stretches(torn, "t") == [[2, 3], [10, 11], [0, 1]]


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda batch: {"t": batch["t"][::2]}, {}),
        (lambda batch: {"t": batch["t"].repeat(batch["t"][0] // 10)}, {"batch_size": 4}),
        (lambda row: [row] * (2 * int(row["t"] % 2)), {"batched": False}),
    ],
)
def test_windows_are_refused_after_a_map_that_changes_the_rows(episodes, named, fn, options):
    """The last two give as many rows as they took."""
    result = mapped(episodes, named("result"), fn, **options)
    assert not Reader(result).logs
    with pytest.raises(ConfigError, match=r"after a map that changed.*cross_breaks=True"):
        stretches(result, "t")
    assert len(list(result.store().objects("files"))) == 1


def test_a_resumed_map_remembers_that_rows_were_changed(episodes, named):
    def run(last):
        def moved(batch):
            assert batch["t"][0] < last
            return {"t": batch["t"].repeat({0: 2, 10: 0, 20: 1}[batch["t"][0]])}

        return mapped(episodes, named("result"), moved, batch_size=4, write_id="job", retries=0)

    with pytest.raises(IngestError):
        run(20)
    assert len(result := Reader(run(30))) == 12 and not result.logs


def test_breaks_outlast_appends_deletions_copies_and_compaction(episodes, named):
    config = mapped(Reader(episodes).select([2, 3, 4, 5, 6, 7, 0, 1]), named("torn"))
    with DataSaver(config) as saver:
        saver({"t": [2, 3]})
    edited(config, lambda edit: edit.delete([0, 2]))
    expected = [[3], [11, 12, 13], [0, 1, 2, 3]]
    copy_dataset(config, named("copy"))
    materialize_dataset(config, named("materialized"))
    assert stretches(config, "t") == expected
    objds.compact(config)
    for one in (config, named("copy"), named("materialized")):
        assert stretches(one, "t") == expected
    assert "breaks" in config.history().writer_features and not episodes.history().writer_features
    with pytest.raises(ConfigError, match="No 5 of these rows follow each other"):
        Windows(Dataset(config), {"t": (0, 5)})
    with pytest.raises(ConfigError, match="another break unless cross_breaks"):
        Windows(Dataset(config), {"t": (0, 2)}, anchors=[3])
    objds.compact(config, shuffle=True)
    with pytest.raises(ConfigError, match="after a shuffle"):
        stretches(config, "t")


def test_breaks_move_with_their_logs(episodes, named):
    config = mapped(Reader(episodes).select([0, 1, 3, 4, 6, 7, 8, 9, 10]), named("thinned"))
    objds.compact(config, shuffle=True, seed=3)
    assert list(Reader(config).logs) != list("abc")
    assert sorted(stretches(config, "t")) == [[0, 1], [3], [10], [12, 13], [20, 21, 22]]


def test_rows_appended_to_unordered_ones_have_windows(episodes, named):
    config = mapped(episodes, named("mixed"), lambda batch: {"t": batch["t"][:2]})
    with DataSaver(config) as saver:
        saver({"t": [5, 6, 7, 8]})
    assert stretches(config, "t") == [[0], [1], [5, 6, 7, 8]]


@pytest.mark.parametrize("edges", [[3, 2], [-1, 2], [0, 7], [0, 3, 2, 4], [1]])
def test_a_damaged_table_is_refused(named, edges):
    table = [(range(10, 15), StoredFile("breaks", "files/table", 16, ""))]
    ((_, whole),) = Breaks.unordered(5).tables()
    assert np.stack(read_breaks(table, named("d").store(), lambda _: whole), 1).tolist() == [[10, 16]]
    with pytest.raises(IntegrityError, match="ranges"):
        read_breaks(table, named("d").store(), lambda _: np.array(edges, "<i8").tobytes())
