from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objds.jax
from objds import DataConfig, DataSaver, Mix, ObjdsWarning, Reader
from objds.errors import ClosedError, ConfigError, DataError, SchemaError, UnknownNameError
from tests.support.logs import ZLIB, rows_of, save_logs
from tests.support.mixes import APART, opened, save_sources


class Frame(NamedTuple):
    atoms: Any
    energy: Any


@pytest.fixture
def reader(folder_location):
    return Reader(save_logs(folder_location, [10] * 5))


@pytest.fixture
def config(folder_location):
    return DataConfig(**folder_location, dataset_name="tree")


def test_batches_are_nested_by_name(reader):
    stream = objds.jax.batches(reader, 8, "epochs", superbatch=7)
    batch, mask = next(stream)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((batch, mask)))
    assert sorted(batch["number"][mask].tolist()) == list(range(1, 51))
    assert np.array_equal(batch["obs"]["state"], rows_of(batch["number"] - 1)["obs/state"])
    assert (stream.rows, stream.shapes["obs/state"], stream.dtypes["number"]) == (50, (3,), np.int32)
    state, following = stream.state_dict(), next(stream)[0]["number"]
    stream.load_state_dict(state)
    assert np.array_equal(next(stream)[0]["number"], following)


def test_a_pytree_comes_back_as_it_was_saved(config):
    tree = Frame(
        {"z": jnp.arange(4), "r": [jnp.ones((4, 2, 3), jnp.bfloat16), None]}, np.float32([1, 2, 3, 4])
    )
    objds.jax.save(config, tree)
    objds.jax.save(config, tree)
    reader = Reader(config)
    assert ([one.name for one in reader.attributes], len(reader)) == (["atoms/r/0", "atoms/z", "energy"], 8)
    batch, _ = next(objds.jax.batches(reader, 4, "ordered", like=tree))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and np.array_equal(a, b), batch, tree))
    assert list(next(objds.jax.batches(reader, 4, like={"energy": 0}))[0]) == ["energy"]
    objds.jax.save(config, jnp.arange(3), refresh=True)
    assert next(objds.jax.batches(Reader(config), 3, "ordered", like=0))[0].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_what_jax_cannot_hold(config):
    config = config.replace(attributes=[("big", "int64"), ("fine", "float64"), ("text", "str")])
    with DataSaver(config) as saver:
        saver({"big": [2**40], "fine": [0.1], "text": ["a"]})
    reader = Reader(config)
    with pytest.raises(SchemaError, match="'text'"):
        objds.jax.batches(reader, 1)
    with pytest.raises(ConfigError, match="functional"):
        objds.jax.batches(reader, 1, rng_seed=1)
    with pytest.raises(UnknownNameError, match="'other'"):
        objds.jax.batches(reader, 1, like={"other": 0})
    with pytest.warns(ObjdsWarning, match="'fine'"):
        objds.jax.batches(reader, 1, like={"fine": 0})
    stream = objds.jax.batches(reader, 1, like={"big": 0})
    before = stream.state_dict()
    with pytest.raises(DataError, match="jax_enable_x64"):
        next(stream)
    assert stream.state_dict() == before
    with pytest.raises(DataError, match="one entry a row"):
        objds.jax.save(config, {"a": [1, 2]})
    with pytest.raises(SchemaError, match="'a/b'"):
        objds.jax.flatten({"a/b": 0, "a": {"b": 0}})
    with pytest.raises(ConfigError, match="Reader"):
        objds.jax.batches(config, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "superbatch"), [("random", 4), ("shuffle", None), ("epochs", 3), ("ordered", 5)]
)
def test_the_state_decides_the_next_batch(s3_location, mode, superbatch):
    reader = Reader(save_logs(s3_location, [50], compressor=ZLIB), index=mode in ("random", "ordered"))
    plain = reader.batches(8, mode, superbatch=20)
    batch, mask = next(plain)
    expected = np.where(mask, batch["number"], 0).tolist()
    init, following, release = objds.jax.batches(reader, 8, mode, superbatch=superbatch).functional()

    def step(state, _=None):
        state, (batch, mask) = following(state)
        return state, jnp.where(mask, batch["number"], 0)

    scan = jax.jit(lambda state: jax.lax.scan(step, state, length=10))
    state, first = scan(init())
    assert first.tolist() == expected[:10]
    assert scan(state)[1].tolist() == scan(init(state.step))[1].tolist() == expected[10:]
    chains = jax.tree.map(lambda *leaves: jnp.stack(leaves), init(0), init(7))
    assert jax.vmap(scan)(chains)[1].tolist() == [expected[:10], expected[7:17]]
    for line in expected[10:]:
        again, (state, found) = step(state)[1], step(state)
        assert again.tolist() == found.tolist() == line
    release()
    with pytest.raises(ClosedError):
        init()


def test_compiled_code_reads_once_a_superbatch(reader):
    init, following, release = objds.jax.batches(reader, 5, "ordered", superbatch=10).functional()
    _, (batches, _) = jax.lax.scan(lambda state, _: following(state), init(), length=40)
    assert batches["number"].ravel().tolist() == list(range(1, 51)) * 4
    release()
    assert reader.stats["cache_hits"] + reader.stats["cache_misses"] <= 50 * (4 + 2)  # Two were read ahead.


def test_every_row_gets_its_own_key(reader):
    def keys(size, rng_seed=1, step=0, **options):
        stream = objds.jax.batches(reader, size, **options)
        init, following, _ = stream.functional(rng_seed)
        _, (_, _, found) = following(init(step))
        return list(map(tuple, jax.random.key_data(found).tolist()))

    whole = keys(4)
    assert len({*whole, *keys(4, step=1), *keys(4, rng_seed=2)}) == 12
    assert keys(2, rank=0, world_size=2) + keys(2, rank=1, world_size=2, superbatch=3) == whole


def test_three_streams_from_one_call(reader):
    train, val, test = objds.jax.split_batches(reader, 4, train_ratio=0.6, val_ratio=0.2, by="log")
    assert [(one.rows, one.mode) for one in (train, val, test)] == [
        (30, "shuffle"),
        (10, "ordered"),
        (10, "ordered"),
    ]
    assert [next(one)[0]["number"].tolist() for one in (val, test)] == [[31, 32, 33, 34], [41, 42, 43, 44]]
    init, following, _ = val.functional()
    assert following(init())[1][0]["number"].tolist() == [35, 36, 37, 38]
    assert objds.jax.split_batches(reader, 4, val_ratio=0).val is None


def test_a_mix_comes_with_its_sources(folder_location):
    sources = opened(save_sources(folder_location, {"web": 90, "code": 25}), Reader)
    batch, _ = next(
        objds.jax.batches(Mix(sources, {"web": 7, "code": 3}, with_source=True), 10, superbatch=2)
    )
    assert np.array_equal(batch["mix_source"], batch["number"] // APART)
    assert (batch["payload"].shape, int(batch["mix_source"].sum())) == ((2, 10, 8), 6)
