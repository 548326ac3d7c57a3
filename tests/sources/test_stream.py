import gc
import json
import pickle
import time
from itertools import islice

import numpy as np
import pytest

from objds import DataConfig, DataSaver, Reader
from objds.errors import ClosedError, ConfigError, IntegrityError
from tests.support.logs import ZLIB
from tests.support.numbered import payload, save_numbered

pytestmark = pytest.mark.filterwarnings("error::objds.ObjdsWarning")
MODES = ["random", "shuffle", "epochs", "ordered"]


def drawn(stream, count):
    """The rows' numbers, checked against their values, with -1 for padding."""
    lines = []
    for batch, mask in islice(stream, count):
        numbers = batch["number"]
        assert (mask.shape, mask.dtype) == (numbers.shape, bool)
        assert (
            batch["payload"].ravel() == payload(numbers.ravel(), batch["payload"].shape[-1]).ravel()
        ).all()
        lines.append(np.where(mask, numbers, -1))
    return np.array(lines)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def reader(folder_location):
    return Reader(save_numbered(folder_location, 50, 7))


def test_ordered_and_epochs_pad_their_last_batch(reader):
    epoch = [*range(50), *[-1] * 6]
    assert drawn(reader.batches(8, "ordered"), 14).ravel().tolist() == epoch * 2
    first, second = drawn(reader.batches(8, "epochs"), 14).reshape(2, -1).tolist()
    assert first != second
    assert sorted(first[:50]) + first[50:] == sorted(second[:50]) + second[50:] == epoch
    assert drawn(reader.select([9, 3]).batches(3, "ordered"), 2).tolist() == [[9, 3, -1]] * 2


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("size", [8, 10, 120])
def test_shuffle_joins_permutations(reader, size, lanes):
    epochs = drawn(reader.batches(size, "shuffle", lanes=lanes), 600 // size).reshape(12, 50)
    assert (np.sort(epochs) == np.arange(50)).all()
    assert len(np.unique(epochs, axis=0)) == 12


@pytest.mark.parametrize("lanes", [None, 4])
def test_random_draws_evenly_with_replacement(reader, lanes):
    rows = drawn(reader.batches(50, "random", lanes=lanes), 200)
    assert ((np.bincount(rows.ravel()) - 200) ** 2 / 200).sum() < 95  # Chi-square, 49 degrees of freedom.
    assert 31 < np.mean([len(set(line)) for line in rows]) < 35
    assert (drawn(reader.batches(50, "random", seed=1, lanes=lanes), 1) != rows[0]).any()


def test_the_draws_never_change(reader):
    found = {mode: drawn(reader.batches(30, mode, seed=3), 2)[1, -14:-10].tolist() for mode in MODES[:3]}
    assert found == {"random": [15, 22, 37, 28], "shuffle": [33, 30, 45, 15], "epochs": [33, 30, 45, 15]}


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("mode", MODES)
def test_superbatches_and_resuming_keep_the_order(reader, mode, lanes):
    stream, states, lines = reader.batches(8, mode, seed=2, lanes=lanes), [], []
    for _ in range(24):
        states.append(json.dumps(stream.state_dict()))
        lines += drawn(stream, 1).tolist()
    assert drawn(reader.batches(8, mode, 12, 2, lanes=lanes), 2).reshape(24, 8).tolist() == lines
    resumed = reader.batches(8, mode, superbatch=3, seed=99)
    for step, state in enumerate(states[:16]):
        resumed.load_state_dict(json.loads(state))
        assert drawn(resumed, 2).reshape(6, 8).tolist() == lines[step : step + 6]
        assert resumed.state_dict() == json.loads(states[step + 6])
    assert max(map(len, states)) < 400


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("mode", MODES)
def test_ranks_share_each_step_and_resume_on_another_number(reader, mode, lanes):
    def together(ranks, per_node, state, count):
        streams = [
            reader.batches(
                12 // ranks, mode, lanes=lanes, rank=rank, world_size=ranks, ranks_per_node=per_node
            )
            for rank in range(ranks)
        ]
        for stream in streams if state else ():
            stream.load_state_dict(state)
        rows = np.sort(np.concatenate([drawn(stream, count) for stream in streams], axis=1))
        assert all(stream.state_dict() == streams[0].state_dict() for stream in streams)
        return rows.tolist(), streams[0].state_dict()

    before, state = together(4, 2, None, 7)
    assert before + together(3, 3, state, 7)[0] == together(1, 1, None, 14)[0]


@pytest.mark.parametrize("mode", MODES)
def test_rows_appended_since_a_state_join_at_the_next_epoch(reader, folder_location, mode):
    stream = reader.batches(8, mode, lanes=2)
    drawn(stream, 2)
    resumed = Reader(save_numbered(folder_location, 20, 7, first=50)).batches(8, mode, lanes=2)
    resumed.load_state_dict(stream.state_dict())
    assert (drawn(resumed, 4) == drawn(stream, 4)).all()
    last = drawn(resumed, 1)[0]
    assert last[:2].tolist() == drawn(stream, 1)[0, :2].tolist()
    following = np.append(last[2:] if mode in MODES[:2] else [], drawn(resumed, 9))[:70]
    assert following.max() >= 50 if mode == "random" else sorted(following) == list(range(70))


def test_ranks_come_from_torchruns_variables(reader, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="rank="):
        reader.batches(2)
    monkeypatch.setenv("RANK", "1")
    assert drawn(reader.batches(2, "ordered"), 2).tolist() == [[2, 3], [6, 7]]
    assert drawn(reader.batches(2, "ordered", world_size=1), 1).tolist() == [[0, 1]]


@pytest.mark.parametrize("compressor", [None, ZLIB])
def test_streams_are_independent_and_alike_in_cached_and_index_mode(s3_location, reader, compressor):
    config = save_numbered(s3_location, 50, 7, compressor=compressor)
    expected = [drawn(reader.batches(8, mode), 9) for mode in MODES]
    for index in (False, True):
        shared = Reader(config, index=index)
        streams = [shared.batches(8, mode) for mode in MODES]
        in_turn = np.array([[drawn(stream, 1)[0] for stream in streams] for _ in range(9)])
        assert (in_turn.swapaxes(0, 1) == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_dataset_larger_than_the_cache_is_fetched_about_once_an_epoch(s3_location, mode):
    config = save_numbered(s3_location, 16_000, 500, width=1016)
    total = int(Reader(config, index=True).view.storage.shards.cached_sizes.sum())
    reader = Reader(config, cache_limit=total // 3)
    with reader.batches(20, mode, superbatch=40, shuffle_shards=4) as stream:
        rows = drawn(stream, 20).ravel()
        assert stream.state_dict()["shuffle"] == ("none" if mode == "ordered" else "lanes")
    assert mode == "random" or sorted(rows) == list(range(16_000))
    assert reader.stats["bytes_downloaded"] < 1.6 * total  # A cacheful of the next epoch was read ahead.


def test_reads_two_superbatches_ahead(reader):
    stream = reader.select([1, 2, 3]).batches(100, "random", superbatch=4)
    assert set(drawn(stream, 1).ravel()) == {1, 2, 3}
    eventually(lambda: reader.stats["cache_hits"] + reader.stats["cache_misses"] >= 1200)
    stream.close()
    assert reader.stats["cache_hits"] + reader.stats["cache_misses"] == 1200
    with pytest.raises(ClosedError):
        next(stream)


def test_a_dropped_stream_lets_its_shards_go(s3_location):
    reader = Reader(save_numbered(s3_location, 4000, 500, width=1016), cache_limit="2MB")
    stream = reader.batches(4, "ordered")
    next(stream)
    cached = reader.view.storage.files()
    assert cached._pins
    del stream
    gc.collect()
    eventually(lambda: not cached._pins)


def test_an_error_reaches_the_loop_and_skips_nothing(s3_location):
    config = save_numbered(s3_location, 12, 4)
    reader, store = Reader(config, index=True), config.store()
    key = reader.view.storage.snapshot.shards[1].key
    contents = store.get(key, 2**20)
    store.delete([key])
    stream = reader.batches(4, "ordered")
    assert drawn(stream, 1).tolist() == [[0, 1, 2, 3]]
    with pytest.raises(IntegrityError, match="missing"):
        next(stream)
    store.put(key, [contents])
    assert drawn(stream, 1).tolist() == [[4, 5, 6, 7]]


def test_a_pickled_stream_goes_on_alone(reader):
    stream = reader.batches(8)
    next(stream)
    assert (drawn(pickle.loads(pickle.dumps(stream)), 9) == drawn(stream, 9)).all()


def test_it_describes_itself_and_lists_what_varies(folder_location):
    attributes = [("text", "str"), ("x", "float16", (1,)), ("y", "uint8", (2, 3))]
    config = DataConfig(**folder_location, dataset_name="mixed", attributes=attributes)
    with DataSaver(config) as saver:
        saver({"text": ["a", "bc", ""], "x": [1, 2, 3], "y": np.ones((3, 2, 3), "u1")})
    stream = Reader(config, squeeze=True).batches(2, "ordered", superbatch=2)
    assert (stream.rows, stream.batch_size, stream.steps_per_epoch) == (3, 2, 2)
    assert stream.shapes == {"text": (), "x": (), "y": (2, 3)}
    batch, mask = next(stream)
    assert (batch["text"], mask.tolist()) == ([["a", "bc"], ["", ""]], [[True, True], [True, False]])
    assert (batch["x"].shape, batch["y"].shape) == ((2, 2), (2, 2, 2, 3))
    assert batch["x"].dtype == stream.dtypes["x"] == np.float16


def test_bad_arguments_and_foreign_states(reader):
    for options in [{"mode": "x"}, {"superbatch": 0}, {"seed": 0.5}, {"lanes": 3}, {"rank": 1}]:
        with pytest.raises(ConfigError, match=next(iter(options))):
            reader.batches(4, **options)
    for other, size in [(reader, 0), (reader.select([]), 1)]:
        with pytest.raises(ConfigError):
            other.batches(size)
    for state, why in [
        (reader.batches(4, "epochs").state_dict(), "mode='epochs'"),
        (reader.select(range(9)).batches(4).state_dict(), "another view"),
        ({}, "not a"),
    ]:
        with pytest.raises(ConfigError, match=why):
            reader.batches(4).load_state_dict(state)
