import random

import numpy as np
import pytest

from objds import SampleLog
from objds.errors import ConfigError, DataError
from tests.samplelog.helpers import INDEX, evaluated, lists, loader, rows
from tests.support.children import Child


def test_records_are_appended_and_updated_in_place(config):
    with SampleLog(config, loader()) as log:
        log.save_eval_tensors(rows(6, 2, 4, 0, 8), epoch_idx=1, batch_idx=0)
        log.save_eval_tensors(rows(10), step_idx=3)
    with SampleLog(config) as log:
        log.save_eval_tensors(rows(1, 4, 6, loss=[7, 8, 9]), step_idx=3, update=True)
        log.save_eval_tensors(rows(2), step_idx=4, update=True)
    expected = [(6, 9), (2, 1), (4, 8), (0, 0), (8, 4), (10, 5), (1, 7)]
    assert evaluated(log, 3, sort_by=INDEX) == sorted(expected)
    assert evaluated(log, 3) == expected
    assert evaluated(log, None, epoch_idx=1) == [*expected, (2, 1)]
    assert lists(log.read_eval_tensors(INDEX, 3, sort_by="loss")) == {INDEX: [0, 2, 8, 10, 1, 4, 6]}
    assert log.read_train_tensors(step_idx=3) == {}


@pytest.mark.parametrize("seed", range(8))
def test_ranks_appending_and_updating_agree_with_a_plain_list(folder, seed):
    choose = random.Random(seed)
    logs = [SampleLog(folder, loader(rank=rank, ranks=2)) for rank in range(2)]
    model = []
    for turn in range(25):
        rank, update = choose.randrange(2), choose.random() < 0.5
        given = [(choose.randrange(12), 10 * turn + row) for row in range(choose.randrange(4))]
        logs[rank].save_eval_tensors(
            rows(*(i for i, _ in given), loss=[x for _, x in given]), 0, update=update
        )
        for index, loss in given:
            there = [row for row in model if update and row[1] == index]
            model += [] if there else [[rank, index, loss]]
            for row in there:
                row[2] = loss
        if choose.random() < 0.2:
            choose.choice(logs).flush()
        expected = [(index, loss) for _, index, loss in sorted(model, key=lambda row: row[0])]
        assert evaluated(choose.choice(logs)) == expected
    for log in logs:
        log.close()
    assert evaluated(SampleLog(folder)) == expected


def test_the_trajectory_index_comes_first_and_index_names_changes_it(folder):
    def record(frame, index, loss):
        return rows(index, loss=[loss]) | {"trajectory_sample_index": [[frame]]}

    with SampleLog(folder, loader()) as log:
        log.save_eval_tensors(record(100, 0, 1), 0)
        log.save_eval_tensors(record(101, 0, 2), 0, update=True)
        log.save_eval_tensors(record(100, 5, 3), 0, update=True)
        assert evaluated(log) == [(5, 3), (0, 2)]
    with SampleLog(folder, index_names=[INDEX]) as log:
        log.save_eval_tensors(record(100, 0, 4), 0, update=True)
    assert evaluated(SampleLog(folder)) == [(5, 3), (0, 4)]


def test_an_update_can_mend_a_nan(folder):
    with SampleLog(folder, loader()) as log:
        log.save_eval_tensors(rows(0, 1, 2, loss=[np.nan, np.nan, 2]), 0)
        log.save_eval_tensors(rows(0), 0, update=True)
    assert evaluated(log, remove_nans=True) == [(0, 0), (2, 2)]


def test_columns_must_match_those_that_another_process_gave_the_step(folder):
    def first():
        with SampleLog(folder) as other:
            other.save_eval_tensors(rows(0), 0)

    with SampleLog(folder, loader()) as log:
        Child(first).result()
        with pytest.raises(DataError, match=r"missing \['loss'\]"):
            log.save_eval_tensors({INDEX: [1]}, 0)
        with pytest.raises(DataError, match=r"extra \['more'\]"):
            log.save_eval_tensors(rows(1) | {"more": [1]}, 0)
        log.save_eval_tensors({INDEX: [1]}, 1)
    assert evaluated(log) == [(0, 0)]


def test_racing_writers_that_disagree_never_misalign_rows(folder):
    def other():
        with SampleLog(folder) as racing:
            racing.save_eval_tensors({INDEX: [5], "more": [1], "loss": np.float64([3])}, 0)

    with SampleLog(folder, loader()) as log:
        log.save_eval_tensors(rows(0), 0)
        Child(other).result()
    assert lists(log.read_eval_tensors([INDEX, "more"], 0)) == {INDEX: [5], "more": [1]}
    with pytest.raises(DataError, match="disagreed on column 'loss'"):
        log.read_eval_tensors([INDEX, "loss"], 0)


def test_what_cannot_be_done_is_refused(folder):
    with SampleLog(folder, loader()) as log:
        with pytest.raises(ConfigError, match="belong to one step"):
            log.save_eval_tensors(rows(0), epoch_idx=0)
        with pytest.raises(DataError, match="update=True needs"):
            log.save_eval_tensors({"loss": [1.0]}, 0, update=True)
        log.save_eval_tensors(rows(0) | {"pair": [[1, 2]]}, 0)
        with pytest.raises(ConfigError, match="sort_by needs one number"):
            log.read_eval_tensors(step_idx=0, sort_by="pair")
