import numpy as np
import pytest
import torch

from objds import DataConfig, ObjdsWarning, Reader, SampleLog
from objds.errors import ClosedError, ConfigError, DataError, UnknownNameError
from tests.samplelog.helpers import INDEX, lists, loader, rows, trained
from tests.support.numbered import save_numbered


def test_reads_are_in_position_order_before_and_after_a_flush(config):
    log = SampleLog(config, loader())
    log.save_train_tensors(rows(8, 9), epoch_idx=1, batch_idx=2)
    log.save_train_tensors(rows(7), step_idx=1)
    log.flush()
    log.save_train_tensors(rows(0, 1, 2, 3), step_idx=torch.tensor(3), epoch_idx=7, batch_idx=1)
    for reader in (log, SampleLog(config), None):
        if reader is None:
            log.close()
            reader = SampleLog(config)
        assert lists(reader.read_train_tensors(epoch_idx=1)) == lists(rows(0, 1, 2, 3, 8, 9))
        assert trained(reader, step_idx=5) == trained(reader, epoch_idx=1, batch_idx=2) == [8, 9]
        assert trained(reader, step_idx=4) == []
        assert reader.read_train_tensors(epoch_idx=2) == {}


def test_an_s3_url_names_a_log(s3_location, monkeypatch):
    config = DataConfig(**s3_location, dataset_name="log")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{config.endpoint}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", config.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", config.secret_key)
    with SampleLog(config.url, loader()) as log:
        log.save_train_tensors(rows(1, 2), 0)
    assert trained(SampleLog(config)) == [1, 2]


def test_ranks_save_whole_epochs_and_reads_go_by_batch_then_rank(folder):
    for rank in (1, 0):
        with SampleLog(folder, loader(rank=rank, ranks=2)) as log:
            log.save_train_tensors(rows(*range(rank, 10, 2)), epoch_idx=0)
    assert trained(log) == [0, 2, 1, 3, 4, 6, 5, 7, 8, 9]
    assert trained(log, step_idx=2) == [8, 9]


@pytest.mark.parametrize("flush", [False, True])
def test_saving_a_column_again_replaces_only_that_column(folder, flush):
    with SampleLog(folder, loader(), index_names=()) as log:
        log.save_train_tensors(rows(0, 1), 0)
        if flush:
            log.flush()
        log.save_train_tensors({"loss": torch.tensor([7.0, 8.0])}, 0)
    assert lists(log.read_train_tensors(step_idx=0)) == {INDEX: [0, 1], "loss": [7, 8]}


def test_another_number_of_ranks_supersedes_the_whole_batch(folder):
    for rank in range(2):
        with SampleLog(folder, loader(rank=rank, ranks=2)) as log:
            for step in range(2):
                log.save_train_tensors(rows(rank, rank + 2) | {"old": [1, 1]}, step)
    with SampleLog(folder, loader(rank=2, ranks=4)) as log:
        log.save_train_tensors(rows(9), 1)
    assert lists(log.read_train_tensors(step_idx=1)) == lists(rows(9))
    with SampleLog(folder, loader(rank=1, ranks=2)) as log:
        log.save_train_tensors(rows(5), 1)
    assert trained(log) == [0, 2, 1, 3, 5], "going back to two ranks must not revive rank 0's old rows"


def test_a_late_flush_does_not_undo_a_later_save(folder):
    old = SampleLog(folder, loader(ranks=2))
    old.save_train_tensors(rows(0, 1), 0)
    with SampleLog(folder, loader()) as resumed:
        resumed.save_train_tensors(rows(4, 5, 6, 7), 0)
    old.close()
    assert trained(SampleLog(folder)) == [4, 5, 6, 7]


def test_a_column_added_later_is_never_filled_in(folder):
    with SampleLog(folder, loader()) as log:
        log.save_train_tensors(rows(0, 1), 0)
        log.flush()
        log.save_train_tensors(rows(4, 5) | {"energy": [0.25, 0.5]}, 1)
    assert trained(log) == [0, 1, 4, 5]
    assert lists(log.read_train_tensors([INDEX, "energy"], epoch_idx=0)) == {
        INDEX: [4, 5],
        "energy": [0.25, 0.5],
    }
    assert trained(log, "energy", step_idx=0) == []
    with pytest.raises(ConfigError, match=r"2 rows lack some of \['energy'\].*names="):
        log.read_train_tensors(epoch_idx=0)


@pytest.mark.parametrize("compressor", [None, {"complib": "zlib"}])
def test_values_keep_their_type_and_shape(folder, compressor):
    types = [
        torch.bool,
        torch.uint8,
        torch.int32,
        torch.float16,
        torch.bfloat16,
        torch.float64,
        torch.complex64,
    ]
    shapes = [(), (1,), (2, 3), (0,), (3, 0, 2)]
    saved = {
        f"{dtype}/{shape}": (torch.rand(4, *shape) * 3).to(dtype) for dtype in types for shape in shapes
    } | {"step": torch.rand(2, 4, requires_grad=True).T, INDEX: torch.arange(4)}
    with SampleLog(DataConfig.from_url(folder, compressor=compressor), loader()) as log:
        log.save_train_tensors(saved, 0)
        log.save_train_tensors({name: values[:0] for name, values in saved.items()}, 1)
    read = SampleLog(folder).read_train_tensors(epoch_idx=0, remove_nans=True)
    assert read.keys() == saved.keys()
    for name, values in saved.items():
        assert read[name].dtype == values.dtype and torch.equal(read[name], values), name


def test_the_log_and_its_caller_share_no_memory(folder):
    with SampleLog(folder, loader()) as log:
        given = {INDEX: np.array([1, 2], ">i4")}
        log.save_train_tensors(given, 0)
        given[INDEX] += 5
        log.read_train_tensors(step_idx=0)[INDEX] += 5
    assert trained(log) == [1, 2]


def test_remove_nans_looks_at_columns_that_were_not_asked_for(folder):
    with SampleLog(folder, loader()) as log:
        forces = torch.zeros(4, 2, dtype=torch.bfloat16)
        forces[2, 1] = torch.nan
        log.save_train_tensors(rows(0, 1, 2, 3, loss=[np.nan, np.inf, 0, 0]) | {"forces": forces}, 0)
        log.save_train_tensors(rows(4), 1)
    assert trained(log, epoch_idx=0, remove_nans=True) == [1, 3, 4]
    assert trained(log, epoch_idx=0, remove_nans="forces") == [0, 1, 3, 4]
    assert trained(log, epoch_idx=0, remove_nans="loss") == [1, 2, 3, 4]


def test_saving_without_an_index_warns_and_names_the_index_columns(folder):
    with SampleLog(folder, loader()) as log:
        for save in (log.save_train_tensors, log.save_eval_tensors):
            with pytest.warns(ObjdsWarning, match="trajectory_sample_index.*dataset_sample_index") as caught:
                save({"loss": [1.0]}, 0)
            assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("tensors", "where", "message"),
    [
        (rows(*range(5)), {"step_idx": 1}, "at most 4 rows, and 5"),
        (rows(*range(3)), {"step_idx": 2}, "at most 2 rows, and 3"),
        (rows(*range(9)), {"epoch_idx": 0}, "An epoch has 10 rows, and 9"),
        (rows(*range(11)), {"epoch_idx": 0}, "An epoch has 10 rows, and 11"),
        (rows(1, 2, loss=[1]), {"step_idx": 1}, "differ in length"),
        ({INDEX: [1, 2, 3]}, {"step_idx": 0}, r"has 2 rows of \['loss'\], and 3"),
        ({INDEX: [1], "loss": [0.5]}, {"step_idx": 1}, "holds float32.*float64"),
        ({INDEX: [[1]]}, {"step_idx": 1}, r"shape \(\).*shape \(1,\)"),
        (rows(1) | {"loss/a": [1]}, {"step_idx": 1}, "both an attribute and the group"),
        (rows(1) | {"a//b": [1]}, {"step_idx": 1}, "Column 'a//b': a part between slashes"),
        (rows(1) | {3: [1]}, {"step_idx": 1}, "a name is text"),
        (rows(1) | {"file": ["a.png"]}, {"step_idx": 1}, "numbers and booleans"),
        (rows(1) | {"tiny": torch.ones(1).to(torch.float8_e5m2)}, {"step_idx": 1}, "wider type"),
        ({"loss": torch.tensor(1.0)}, {"step_idx": 1}, "reduction='none'"),
        ({}, {"step_idx": 1}, "Expected a dict"),
        (torch.ones(2), {"step_idx": 1}, "Expected a dict"),
    ],
)
def test_a_refused_save_changes_nothing(folder, tensors, where, message):
    with SampleLog(folder, loader()) as log:
        log.save_train_tensors(rows(0, 1), 0)
    with SampleLog(folder) as log, pytest.raises(DataError, match=message):
        log.save_train_tensors(tensors, **where)
    assert lists(log.read_train_tensors(epoch_idx=0)) == lists(rows(0, 1))


def test_a_rank_cannot_save_more_than_its_part(folder):
    with pytest.raises(DataError, match="at most 2 rows for rank 1 of 2"):
        SampleLog(folder, loader(rank=1, ranks=2)).save_train_tensors(rows(1, 2, 3), 0)


def test_bad_arguments_are_named(folder, folder_location):
    with SampleLog(folder, loader()) as log:
        log.save_train_tensors(rows(0), 0)
        with pytest.raises(ConfigError, match="_idx"):
            log.save_train_tensors(rows(0))
    for where in (
        {"batch_idx": 0},
        {"step_idx": -1},
        {"step_idx": 1.0},
        {"epoch_idx": 0, "batch_idx": 3},
    ):
        with pytest.raises(ConfigError, match="_idx"):
            log.read_train_tensors(**where)
    with pytest.raises(ConfigError, match="names is"):
        log.read_train_tensors(torch.tensor(3))
    for options in ({"names": ["los"]}, {"remove_nans": "los"}):
        with pytest.raises(UnknownNameError, match=r"no train column 'los'.*'loss'"):
            log.read_train_tensors(step_idx=0, **options)
    with pytest.raises(ClosedError):
        log.save_train_tensors(rows(0), 1)
    with pytest.raises(ConfigError, match="is a dataset"):
        SampleLog(save_numbered(folder_location, 4, 4), loader())
    with pytest.raises(ConfigError, match="is a sample log"):
        Reader(log.config)


def test_a_read_that_names_no_step_gives_everything(folder):
    with SampleLog(folder, loader()) as log:
        assert log.read_train_tensors() == log.read_eval_tensors() == {}
        for step in (2**62, 0, 7):
            log.flush()
            log.save_train_tensors(rows(step), step)
            log.save_eval_tensors(rows(step), step)
        for read in (log.read_train_tensors, log.read_eval_tensors):
            assert read()[INDEX].tolist() == [0, 7, 2**62]
            with pytest.raises(ConfigError, match="epoch_idx"):
                read(batch_idx=0)
