import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from objds import DataConfig, DataEditor, DataSaver, Packed, Reader
from objds.cache.folder import CacheFolder
from objds.cache.locks import LockedFile
from objds.errors import ConfigError, DataError, RowIndexError, UnknownNameError
from objds.maintain.cache import clear_cache
from objds.sources.packs.best_fit import _fitted
from tests.support.documents import EOS, PLACES, document, long_tailed, save_documents

METHODS = ["concat", "best_fit"]
LENGTHS = np.r_[0, 0, long_tailed(300, 9), 0, 16, 32, 15, 0, 400, 0]
quick = settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_documents({"endpoint": tmp_path_factory.mktemp("store")}, LENGTHS, 900)


def plans():
    return list(Path(os.environ["OBJDS_CACHE"]).glob("*/plans/*"))


def pieces_of(packs):
    """For each pack, its pieces as lists of tokens. Checks the labels, the positions and the padding on the way."""
    found = []
    for tokens, labels, positions, rows in zip(*packs.values(), strict=True):
        cuts = np.flatnonzero(positions == 0)
        assert cuts[0] == 0
        found.append([])
        for some in np.split(np.arange(len(tokens)), cuts[1:]):
            assert positions[some].tolist() == list(range(len(some)))
            assert len(set(rows[some])) == 1
            if rows[some[0]] < 0:
                assert some[-1] == len(tokens) - 1
                assert set(labels[some]) == {-100}
            else:
                assert labels[some].tolist() == [-100, *tokens[some[1:]]]
                found[-1].append((rows[some[0]], tokens[some].tolist()))
    return found


@pytest.mark.slow
@quick
@given(
    method=st.sampled_from(METHODS),
    length=st.sampled_from([1, 2, 7, 16, 100, 9000]),
    eos=st.sampled_from([None, EOS]),
    index=st.booleans(),
    rows=st.just(range(len(LENGTHS))) | st.just(range(20, 222)) | st.lists(st.integers(0, len(LENGTHS) - 1)),
)
def test_packs_are_those_of_a_plain_model(config, method, length, eos, index, rows):
    documents = [(row, document(row, LENGTHS[row]).tolist() + [EOS] * bool(eos)) for row in sorted(rows)]
    reader = Reader(config, with_index=True, index=index).select(rows)
    if not any(tokens for _, tokens in documents):
        with pytest.raises(ConfigError, match="no tokens"):
            Packed(reader, "input_ids", length, method, eos)
        return
    packed = Packed(reader, "input_ids", length, method, eos)
    order = np.random.default_rng(0).permutation(len(packed))
    some = [packed[part] for part in np.array_split(order, 3)]
    found = pieces_of(
        {name: np.concatenate([one[name] for one in some])[order.argsort()] for name in some[0]}
    )
    if method == "concat":
        wanted, filled = [], 0
        for row, tokens in documents:
            while tokens:
                wanted += [[]] * (filled == 0)
                room = length - filled
                wanted[-1] = [*wanted[-1], (row, tokens[:room])]
                tokens, filled = tokens[room:], (filled + len(tokens[:room])) % length
        assert found == wanted
    else:
        wanted = [(row, one[at : at + length]) for row, one in documents for at in range(0, len(one), length)]
        assert sorted(piece for pack in found for piece in pack) == sorted(wanted)
    assert packed.rows(-1).tolist() == [row for row, _ in found[-1]]
    assert packed.padding == pytest.approx(1 - sum(len(one) for _, one in documents) / len(packed) / length)


@quick
@given(sizes=st.lists(st.integers(0, 12), max_size=60))
def test_best_fit_fills_as_one_piece_at_a_time_does(sizes):
    rooms = []
    for size in sorted(filter(None, sizes), reverse=True):
        room = min((one for one in rooms if one >= size), default=12)
        rooms.remove(room) if room < 12 else None
        rooms.append(room - size)
    fitted = _fitted(sizes := np.array(sizes, np.int64), 12)
    assert sorted(12 - np.bincount(fitted.packs, sizes[fitted.fragments])) == sorted(rooms)
    assert fitted.padding == sum(rooms)


@pytest.mark.parametrize("median", [30, 100, 300])
def test_best_fit_pads_little_from_nearby_small_shards(folder_location, median):
    config = save_documents(folder_location, long_tailed(3000, median), 400 * median)
    packed = Packed(reader := Reader(config), "input_ids", 256, "best_fit")
    assert packed.padding < 0.01
    grouped, locate = packed.view.grouped(), reader.view.storage.shards.locate
    assert len(grouped.shards) > 1
    for run, packs in enumerate(np.split(np.arange(len(packed)), grouped.ends[:-1])):
        assert set(locate(packed.rows(packs))) == set(grouped.members([run]))


@pytest.mark.parametrize("method", METHODS)
def test_parallel_attributes_are_packed_alongside(folder_location, method):
    sequences = [("tokens", "uint16"), ("labels", "int32"), ("weight", "float32"), ("attention_mask", "int8")]
    attributes = [*((*one, (None,)) for one in sequences), ("text", "str", ()), ("id", "int64", ())]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes)
    with DataSaver(config) as saver:
        saver(
            {
                "tokens": [[1, 2, 3], [4, 5], []],
                "labels": [[-100, -100, 3], [4, -100], []],
                "weight": [[0, 0, 0.5], [2, 0], []],
                "attention_mask": [[1, 1, 1], [1, 1], []],
                "text": ["a", "b", ""],
                "id": [1, 2, 3],
            }
        )
    (item,) = Packed(Reader(config), "tokens", 10, method, eos=70_000, overflow="split")
    assert {name: (one.dtype.name, one.tolist()) for name, one in item.items()} == {
        "input_ids": ("int64", [1, 2, 3, 70_000, 4, 5, 70_000, 70_000, 70_000, 70_000]),
        "labels": ("int64", [-100, -100, 3, 70_000, -100, -100, -100, -100, -100, -100]),
        "position_ids": ("int64", [0, 1, 2, 3, 0, 1, 2, 0, 0, 1]),
        "weight": ("float32", [0, 0, 0.5, 0.5, 2, 0, 0, 0, 0, 0]),
    }


def test_bad_input_is_refused_by_name(folder_location):
    attributes = [
        ("a", "int32", (None,)),
        ("b", "int8", (None,)),
        ("f", "float32", (None,)),
        ("n", "int32", (4,)),
    ]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes)
    with DataSaver(config) as saver:
        saver({"a": [[1], [2, 3]], "b": [[1], [2]], "f": [[1], [2, 3]], "n": np.zeros((2, 4), "i4")})
    reader = Reader(config)
    with pytest.raises(DataError, match="Row 1 has 2 of 'a' and 1 of 'b'"):
        Packed(reader, "a", 4)[0]
    with pytest.raises(UnknownNameError, match="'z'"):
        Packed(reader, "z", 4)
    with pytest.raises(RowIndexError):
        Packed(reader, "a", 4)[1]
    for arguments, cause in [
        ((reader, "f", 4), "integers"),
        ((reader, "n", 4), "integers"),
        ((reader, "a", 0), "length"),
        ((reader, "a", 4, "first_fit"), "method"),
        ((reader, "a", 4, "concat", -1), "eos"),
        ((reader.with_options(transform=dict), "a", 4), "transform"),
        ((reader.select([]), "a", 4, "best_fit"), "no tokens"),
        (([[1, 2]], "a", 4), "list"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Packed(*arguments)


@pytest.mark.parametrize("method", METHODS)
def test_a_stream_resumes_from_every_step_on_other_ranks(config, method):
    packed = Packed(Reader(config), "input_ids", 64, method)

    def step(streams):
        return sorted(row for one in streams for row in next(one)[0]["input_ids"].tolist())

    first = [packed.batches(6, lanes=2, rank=rank, world_size=2) for rank in range(2)]
    seen = []
    for _ in range(len(packed) // 12 + 2):
        others = [packed.batches(4, lanes=2, rank=rank, world_size=3) for rank in range(3)]
        for one in others:
            one.load_state_dict(first[0].state_dict())
        seen += (taken := step(first))
        assert step(others) == taken
    assert {tuple(row) for row in seen} == {tuple(row) for row in packed[:]["input_ids"].tolist()}
    assert first[0].shapes == dict.fromkeys(["input_ids", "labels", "position_ids"], (64,))
    with pytest.raises(ConfigError, match=r"another view.*same arguments of Packed"):
        Packed(Reader(config), "input_ids", 64, method, EOS).batches(4).load_state_dict(first[0].state_dict())


@pytest.mark.parametrize("method", METHODS)
def test_after_an_update_of_lengths_a_state_names_its_version(folder_location, method):
    config = DataConfig(**folder_location, dataset_name="edited", attributes=[("tokens", "int32", (None,))])
    with DataSaver(config) as saver:
        saver({"tokens": [[1, 2, 3]] * 20})
    state = Packed(Reader(config), "tokens", 8, method).batches(2).state_dict()
    with DataEditor(config) as edit:
        edit.update([5], {"tokens": [[4]]})
    with pytest.raises(ConfigError, match="changed lengths since, open version=1"):
        Packed(Reader(config), "tokens", 8, method).batches(2).load_state_dict(state)
    Packed(Reader(config, version=1), "tokens", 8, method).batches(2).load_state_dict(state)


@pytest.mark.parametrize("method", METHODS)
def test_after_an_append_a_state_resumes_or_names_its_version(folder_location, method):
    config = save_documents(folder_location, [8] * 10, 200)
    stream = Packed(Reader(config), "input_ids", 16, method).batches(1, "epochs")
    next(stream)
    state, wanted = stream.state_dict(), [next(stream)[0]["input_ids"].tolist() for _ in range(4)]
    save_documents(folder_location, [8] * 10, 200, first=10)
    stream = Packed(Reader(config), "input_ids", 16, method).batches(1, "epochs")
    if method == "best_fit":  # Its last run of shards has grown.
        with pytest.raises(ConfigError, match="version=1"):
            stream.load_state_dict(state)
        stream = Packed(Reader(config).select(range(10)), "input_ids", 16, method).batches(1, "epochs")
    stream.load_state_dict(state)
    assert [next(stream)[0]["input_ids"].tolist() for _ in range(4)] == wanted


@pytest.mark.parametrize("method", METHODS)
def test_an_edited_version_is_packed_as_it_reads(folder_location, method):
    config = save_documents(folder_location, [5, 40, 9, 3, 12, 7], 100)
    Packed(Reader(config), "input_ids", 16, method)
    with DataEditor(config) as edit:
        edit.update([1, 3], {"input_ids": [document(1, 2), document(3, 37)]})
        edit.delete([2])
    tokens = Packed(reader := Reader(config), "input_ids", 16, method)[:]["input_ids"]
    assert sorted(tokens[tokens > 0]) == sorted(np.concatenate(reader[:]["input_ids"]))


def test_a_long_document_is_not_fetched_whole_for_one_pack(s3_location):
    config = DataConfig(**s3_location, dataset_name="d", attributes=[("t", "int32", (None,))])
    with DataSaver(config) as saver:
        saver({"t": [np.arange(1_000_000)]})
    reader = Reader(config, index=True)
    assert Packed(reader, "t", 100)[5000]["input_ids"].tolist() == list(range(500_000, 500_100))
    assert reader.stats["bytes_downloaded"] < 60_000


def test_a_plan_is_made_once_and_again_if_it_is_damaged(s3_location):
    config = save_documents(s3_location, LENGTHS, 4000)

    def opened(rows=slice(None), length=32):
        reader = Reader(config, index=True).select(rows)
        packed = Packed(reader, "input_ids", length, "best_fit")
        return reader.stats["requests"] > 0, pickle.loads(pickle.dumps(packed))[:]["input_ids"].tolist()

    planned, wanted = opened()
    assert planned
    assert opened() == (False, wanted)
    (plan,) = plans()
    for damage in (plan.read_bytes()[:-9], b"\1" + plan.read_bytes()[1:], b""):
        plan.write_bytes(damage)
        assert opened() == (True, wanted)
    assert opened(slice(100))[0] and opened(length=31)[0]
    assert len(plans()) == 3
    clear_cache(CacheFolder(None, 10))
    assert plans() == []


def test_a_suspended_planner_is_not_waited_for_beyond_the_timeout(config):
    wanted = len(Packed(Reader(config), "input_ids", 32, "best_fit"))
    (plan,) = plans()
    plan.unlink()
    held = LockedFile.try_open(f"{plan}.part")
    assert len(Packed(Reader(config, timeout=0.3), "input_ids", 32, "best_fit")) == wanted
    held.remove()
    assert plans() == [plan]


def test_tokens_tell_the_rows_that_a_pack_names(config):
    packed = Packed(Reader(config), "input_ids", 50, "best_fit")
    tokens = packed[3]["input_ids"]
    assert list(dict.fromkeys(tokens[tokens > 0] // PLACES - 1)) == packed.rows(3).tolist()
    assert packed[[]]["labels"].shape == (0, 50)
