import gc
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import objds
from objds import DataConfig, DataEditor, DataSaver, ObjdsWarning, Reader
from objds.errors import (
    ClosedError,
    ConfigError,
    ConflictError,
    DataError,
    RowIndexError,
    SchemaError,
    UnavailableError,
    UnknownNameError,
)
from objds.format.snapshot import snapshot_of
from objds.torch import DataLoader, Dataset, Windows
from objds.views.classes import CLASSES_FILE, encode_classes
from tests.support.editing import ROWS, append, column, edited, saved
from tests.support.retries import giving_up_soon

PAIRS = np.arange(2 * ROWS, dtype="float32").reshape(ROWS, 2)


def reused_buffer():
    buffer = np.empty((8, 2), "float32")
    for start in range(0, ROWS, 8):
        buffer[:] = PAIRS[start : start + 8]
        yield buffer


@pytest.mark.parametrize(
    "values",
    [lambda: PAIRS, PAIRS.tolist, lambda: torch.tensor(PAIRS), reused_buffer, lambda: np.split(PAIRS, 4)],
)
def test_a_column_comes_as_an_array_a_list_or_batches(config, values):
    edited(config, lambda edit: edit.add_column(("pair", "float32", (2,)), values()))
    assert column(config, "pair") == PAIRS.tolist()


def test_a_column_comes_from_arrow(config):
    edited(config, lambda edit: edit.add_column(("x", "int8"), pa.chunked_array([range(ROWS)])))
    assert column(config, "x") == list(range(ROWS))


def test_a_column_can_be_added_and_updated_in_one_edit(config):
    with DataEditor(config) as edit:
        edit.add_column(("x", "int8"), [0] * ROWS)
        edit.update(1, {"x": 5})
    assert column(config, "x")[:3] == [0, 5, 0]


def test_a_wide_column_is_cut_to_the_size_of_shards(config):
    wide = np.random.default_rng(0).random((ROWS, 150))
    edited(config, lambda edit: edit.add_column(("wide", "float64", (150,)), wide))
    assert column(config, "wide") == column(config, "wide", index=True) == wide.tolist()
    files = snapshot_of(config.history()).contents.column_files
    assert max(one.values_size for one in files) <= config.max_object_size


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda e: e.add_column(("x", "int8"), range(ROWS - 1)), DataError, "39 values"),
        (lambda e: e.add_column(("x", "int8"), iter([range(30), range(30)])), DataError, "more values"),
        (lambda e: e.add_column(("x", "int8"), [300] * ROWS), DataError, "300"),
        (lambda e: e.add_column(("x", "int8", (3,)), np.zeros((ROWS, 2), "int8")), DataError, "shape"),
        (lambda e: e.add_column(("label", "int8"), [0] * ROWS), SchemaError, "label"),
        (lambda e: e.add_column(("x", "int8"), [0] * ROWS, workers=2), ConfigError, "function"),
        (lambda e: e.update([1, 2], {"label": [1]}), DataError, "2 rows"),
        (lambda e: e.update([1], {"label": [0.5]}), DataError, "0.5"),
        (lambda e: e.update([1], {"label": [1], "lable": [1]}), UnknownNameError, "lable"),
        (lambda e: e.delete([ROWS]), RowIndexError, "40"),
        (lambda e: e.delete([3, -1]), RowIndexError, "negative index"),
        (lambda e: e.delete(np.ones(ROWS - 1, bool)), RowIndexError, "mask of 40"),
        (lambda e: e.delete(np.arange(ROWS) % 2), RowIndexError, "as booleans"),
        (lambda e: e.add_column(("x", "json"), [[1, 2]] * (ROWS // 2)), DataError, "20 values"),
        (lambda e: e.add_column(("x", "int8"), iter(range(ROWS))), DataError, "pass a list"),
        (lambda e: e.rename_column("label", "number"), SchemaError, "number"),
        (lambda e: e.drop_column("x"), UnknownNameError, "'x'"),
    ],
)
def test_a_refused_call_names_the_cause_and_changes_nothing(config, call, error, words):
    with DataEditor(config) as edit, pytest.raises(error, match=words):
        call(edit)
    assert config.history().version == 1


def test_it_is_one_commit_or_nothing(config):
    with pytest.raises(KeyError), DataEditor(config) as edit:
        edit.delete([0])
        raise KeyError
    with pytest.raises(ClosedError):
        edit.commit()
    with pytest.raises(ConfigError):
        pickle.dumps(edit)
    with pytest.warns(ObjdsWarning, match="published nothing"):
        DataEditor(config).delete([0])
        gc.collect()
    assert config.history().version == 1


def test_a_commit_can_be_tried_again_after_an_outage(proxy):
    config = saved(proxy.location)
    proxy.status(503, method="PUT", path="/files/", times=None)
    edit = DataEditor(config)
    edit.rename_column("label", "y")
    with giving_up_soon(), pytest.raises(UnavailableError):
        edit.commit()
    proxy.heal()
    assert edit.commit() == 2


def test_an_edit_with_a_write_id_happens_once(config):
    edited(config, lambda edit: edit.delete([0]), write_id="once")
    with pytest.warns(ObjdsWarning, match="already published"):
        edited(config, lambda edit: edit.delete([0]), write_id="once")
    assert column(config) == list(range(1, ROWS))


def test_the_names_of_classes_follow_their_attribute(config, tmp_path):
    (path := tmp_path / "classes").write_bytes(encode_classes({"label": list("abcdefghij")}))
    with DataSaver(config) as saver:
        saver({CLASSES_FILE: path}, filetype=True)
    edited(config, lambda edit: edit.rename_column("label", "letter"))
    with Reader(config, columns=["letter"]) as reader:
        assert reader.classes == list("abcdefghij")


def test_only_what_changes_is_uploaded_and_only_what_is_named_is_read(proxy, tmp_path):
    config = saved(proxy.location, 8000, 2000)

    def cost(action):
        before = proxy.sent("PUT"), proxy.received("GET", "/shards/")
        action()
        return proxy.sent("PUT") - before[0], proxy.received("GET", "/shards/") - before[1]

    def add(edit):
        edit.add_column(("twice", "int64"), lambda batch: 2 * batch["number"], columns=["number"], workers=1)

    cache = {"cache_folder_path": tmp_path / "cache", "clear": False}
    column(config, "label", **cache)
    uploaded, downloaded = cost(lambda: edited(config, add))
    assert 64_000 < uploaded < 128_000 and 64_000 <= downloaded < 200_000
    for change in (
        lambda e: e.update(range(0, 8000, 160), {"label": [77] * 50}),
        lambda e: e.delete(range(20)),
    ):
        uploaded, downloaded = cost(lambda change=change: edited(config, change))
        assert 0 < uploaded < 10_000 and not downloaded
    assert cost(lambda: column(config, "twice"))[1] < 100_000
    assert cost(lambda: column(config, "label", **cache))[1] < 10_000
    assert column(config, "twice") == list(range(40, 16_000, 2))


def test_a_state_survives_edits_that_move_no_row(config):
    def loader(**options):
        return DataLoader(Dataset(config, columns=["number", "label"], **options), 4, shuffle=True, lanes=2)

    running = loader()
    batches = iter(running)
    next(batches)
    state = running.state_dict()
    with DataEditor(config) as edit:
        edit.add_column(("pair", "float32", (2,)), PAIRS)
        edit.update(slice(None), {"label": [77] * ROWS})
        edit.drop_column("blob")
    objds.tag(config, "fixed")
    (resumed := loader()).load_state_dict(state)
    edited(config, lambda edit: edit.delete([3]))
    rest = []
    for (numbers, labels), (same_numbers, new_labels) in zip(batches, resumed, strict=True):
        assert (numbers == same_numbers).all() and (labels == numbers % 10).all() and (new_labels == 77).all()
        rest += numbers.tolist()
    for _ in range(2):
        (resumed := loader()).load_state_dict(state)
        assert [one for numbers, _ in resumed for one in numbers.tolist()] == [
            one for one in rest if one != 3
        ]
        objds.compact(config)


def test_ids_lead_back_to_rows_and_are_never_used_again(config):
    with Reader(config) as reader:
        ids = reader.row_ids([5, 39, 20])
    edited(config, lambda edit: edit.delete([0, 39]))
    objds.compact(config, shuffle=True)
    append(config, [100])
    with Reader(config) as reader:
        assert reader.take(reader.indices_of(ids[::2]))["number"].tolist() == [5, 20]
        assert reader.indices_of(ids, missing=-1)[1] == -1 and reader.row_ids()[-1] == ROWS
        with pytest.raises(RowIndexError, match="id 39"):
            reader.indices_of(ids)


def test_all_rows_can_go_and_others_follow(config):
    edited(config, lambda edit: edit.delete(slice(None)))
    edited(config, lambda edit: edit.add_column(("x", "str"), []))
    edited(config, lambda edit: edit.drop_column("x"))
    objds.compact(config)
    assert column(config) == []
    append(config, [7])
    assert column(config) == [7]


def test_patches_and_masks_stay_few(config):
    for row in range(12):
        edited(config, lambda edit, row=row: (edit.update(row, {"label": 99}), edit.delete(len(edit) - 1)))
    contents = snapshot_of(config.history()).contents
    assert len(contents.patches) <= 1 and len(contents.tables) == 1
    assert column(config, "label") == [99] * 12 + [n % 10 for n in range(12, 28)]


def test_an_edited_version_opens_offline(s3_location):
    config = saved(s3_location)
    with DataEditor(config) as edit:
        edit.add_column(("pair", "float32", (2,)), PAIRS)
        edit.update(1, {"label": 99})
        edit.delete(0)
    with Reader(config, clear=False) as reader:
        reader.prefetch()
    config.store().delete([one.key for c in config.history().commits for one in c.change.objects])
    with Reader(config, offline=True) as reader:
        assert (reader[0]["label"], reader[0]["pair"].tolist()) == (99, [2, 3])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["azure", "gcs"])
def test_other_clouds(request, kind):
    config = saved(request.getfixturevalue(f"{kind}_location"))
    with DataEditor(config) as first, DataEditor(config) as second:
        first.add_column(("twice", "int64"), lambda batch: 2 * batch["number"], columns="number", workers=1)
        first.update(5, {"label": 99})
        second.delete(range(5))
    objds.tag(config, "v1")
    objds.compact(config, shuffle=True)
    assert column(config, "twice", version="v1") == sorted(column(config, "twice")) == list(range(10, 80, 2))
    assert column(config, "label", version="v1", index=True)[:2] == [99, 6]
    other = DataConfig(**request.getfixturevalue(f"{kind}_location"), dataset_name="other")
    objds.map(lambda batch: batch, Reader(config, index=True), other, workers=1)
    assert column(other) == column(config)


def test_errors_about_logs_name_a_delete_as_their_cause(folder_location):
    config = DataConfig(**folder_location, dataset_name="logs", attributes=[("x", "int64")])

    def save(*names):
        with DataSaver(config) as saver:
            for name in names:
                saver.append_log(name, {"x": range(5)}, anchors={"train": [1]})

    save("a", "b")
    edited(config, lambda edit: edit.delete([0, 1, 2, 3, 4, 7]))
    with pytest.raises(ConfigError, match="no window spans a deleted"), Dataset(config) as dataset:
        Windows(dataset, {"x": (0, 2)}, anchors="train")
    with pytest.raises(ConflictError, match="until `compact`"):
        save("a")
    objds.compact(config)
    save("a")
