"""What a checkpoint holds, and what it refuses."""

import pickle
import random
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from objds import DataSaver, Reader
from objds.errors import ConfigError, DataError, NotFoundError, SchemaError, UnknownNameError
from objds.torch import Checkpoints, DataLoader, Dataset, Mix
from objds.torch.checkpoints import saving
from tests.support.checkpoints import frozen, noise, run_at, train, training
from tests.support.numbered import save_numbered

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)} - QUANTIZED, key=str)


@pytest.fixture
def run(folder_location):
    return run_at(folder_location)


def test_a_fresh_run_goes_on_exactly_and_nothing_is_unpickled(location, monkeypatch):
    run, state = run_at(location), training(0, steps=3)
    assert (run.load(state), run.steps) == (None, [])
    run.save(3, state)
    train(state, 4)
    draws = random.random(), np.random.rand()

    fresh = training(1)
    for module, name in ((pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(module, name, None)
    assert run_at(location).load(fresh) == 3
    assert list(fresh["optimizer"].state_dict()["state"]) == [0, 1, 2, 3, 4]
    assert fresh["model"][3].weight is fresh["model"][0].weight
    train(fresh, 4)
    assert frozen(fresh) == frozen(state)
    assert (random.random(), np.random.rand()) == draws


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("chunk_bytes", [16, 100, 2**24])
def test_every_dtype_in_any_layout(run, monkeypatch, chunk_bytes):
    monkeypatch.setattr(saving, "MAX_CHUNK_BYTES", chunk_bytes)

    def made(seed):
        state, generator = {}, torch.Generator().manual_seed(seed)
        for dtype in DTYPES:
            most, shape = 2 if dtype == torch.bool else 256, (3, 4, 5 * dtype.itemsize)
            whole = torch.randint(most, shape, dtype=torch.uint8, generator=generator).view(dtype)
            parts = [whole[0].t(), whole[1, :, ::2], whole[2, 0, 0], whole[2, :0], whole[2, 1:]]
            state[str(dtype)] = parts
        state["conjugate"] = torch.randn(3, dtype=torch.complex64, generator=generator).conj()
        return state

    saved, loaded = made(0), made(1)
    run.save(0, saved)
    run.load(loaded)
    assert len(DTYPES) > 20
    assert frozen(loaded) == frozen(run.read()) == frozen(saved)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_and_sparse_tensors(run):
    values = noise(0, 24).reshape(4, 6)
    state = {str(dtype): torch.quantize_per_tensor(values, 0.3, 1, dtype) for dtype in QUANTIZED}
    state["channels"] = torch.quantize_per_channel(values, noise(1, 4), torch.arange(4), 0, torch.qint8)
    state["sparse"] = [values.to_sparse(), values.to_sparse_csr(), values.to_sparse_bsc((2, 2))]
    run.save(0, state)
    loaded = run.read()
    for ours, theirs in zip(loaded.pop("sparse"), state["sparse"], strict=True):
        assert ours.layout == theirs.layout and torch.equal(ours.to_dense(), values)
    for name, tensor in loaded.items():
        assert tensor.dtype == state[name].dtype and torch.equal(tensor.int_repr(), state[name].int_repr())
        assert torch.equal(tensor.dequantize(), state[name].dequantize())


def test_plain_values_keep_their_types(run):
    values = {
        "numbers": [2**100, -0.0, float("inf"), float("nan"), 1j, True, None, np.float32(0.1), np.float64(2)],
        "keys": {1: "a", "1": "b", (2, "x"): "c", None: "d", "tensor": 0, "dict": [], "\ud800\n": ()},
        "boxes": [Counter([3, 3]), OrderedDict(b=1, a=2), {1, "a"}, frozenset([2]), deque([1], 4)],
        "others": [b"\0\xff", Path("a/b"), torch.Size([2]), torch.int8, torch.device("cpu"), Namespace(a=1)],
        "array": np.arange(6).reshape(2, 3).T[::-1],
    }
    run.save(0, values)
    loaded = dict.fromkeys(values)
    run.load(loaded)
    assert frozen(loaded) == frozen(values)


def test_generators_of_the_users_own(run):
    def made():
        return {
            "t": torch.Generator(),
            "n": [np.random.default_rng(), np.random.RandomState()],
            "p": random.Random(),
        }

    def draws(state):
        return torch.rand(1, generator=state["t"]).item(), [one.random() for one in (*state["n"], state["p"])]

    state, fresh = made(), made()
    draws(state)
    run.save(0, state)
    run.load(fresh)
    assert draws(fresh) == draws(state)


def test_equal_tensors_come_back_apart(run):
    run.save(0, {"a": torch.zeros(3), "b": torch.zeros(3)})
    loaded = run.read()
    loaded["a"] += 1
    assert loaded["b"].tolist() == [0, 0, 0]


def test_scalars_that_start_as_one_tensor_load_apart(run):
    def fresh():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), torch.tensor(0.1))
        stages = [LinearLR(optimizer, total_iters=4), CosineAnnealingLR(optimizer, 9)]
        return {"optimizer": optimizer, "scheduler": SequentialLR(optimizer, stages, [4])}

    def rates(state, steps):
        for _ in range(steps):
            state["optimizer"].step()
            state["scheduler"].step()
            yield float(state["optimizer"].param_groups[0]["lr"])

    saved, loaded = fresh(), fresh()
    list(rates(saved, 6))
    run.save(6, saved)
    run.load(loaded)
    assert list(rates(loaded, 4)) == list(rates(saved, 4))


def test_wrappers_lazy_modules_and_other_precisions(run):
    model = nn.Sequential(nn.Linear(3, 2))
    run.save(0, {"model": nn.DataParallel(model)})
    lazy, half = nn.Sequential(nn.LazyLinear(2)), nn.Sequential(nn.Linear(3, 2)).bfloat16()
    run.load({"model": lazy})
    run.load({"model": half})
    assert frozen(lazy) == frozen(model)
    assert frozen(half) == frozen(model.bfloat16())


@pytest.mark.slow
def test_compiled_models_have_the_plain_names(run):
    model, plain = nn.Sequential(nn.Linear(3, 2)), nn.Sequential(nn.Linear(3, 2))
    compiled = torch.compile(nn.Sequential(torch.compile(model[0], backend="eager")), backend="eager")
    run.save(0, {"model": compiled})
    assert list(run.describe()["tensors"]) == ["model.0.weight", "model.0.bias"]
    run.save(1, {"model": plain})
    run.load({"model": compiled})
    assert frozen(model) == frozen(plain)


def _endless():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"f": [print]}, "'x.f.0' is a builtin_function_or_method"),
        (np.array(["a"]), "'x' is a ndarray"),
        (torch.empty(2, device="meta"), "'x' can't be saved: it has no values"),
        (_endless(), "nested more than 64 deep"),
    ],
)
def test_what_needs_pickle_is_refused_by_name(run, value, message):
    with pytest.raises(DataError, match=message):
        run.save(0, {"x": value}, blocking=False)
    assert run.steps == []


def _untie(state):
    state["model"][1].weight = state["model"][1].bias


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(ema=nn.Linear(1, 1)), "'ema' is not in the checkpoint"),
        (lambda state: state["model"].append(nn.Linear(1, 1)), "'model.4.weight' is not in the checkpoint"),
        (lambda state: state["model"].pop(3), "'model.3.bias' is only in the checkpoint"),
        (
            lambda state: state.update(training(1, width=9)),
            r"'model.0.weight' is \(9, 9\) here, and \(8, 8\)",
        ),
        (
            lambda state: state.update(optimizer=training(1, width=9)["optimizer"]),
            "parameter 0 of 'optimizer'",
        ),
        (lambda state: state.update(optimizer=torch.optim.SGD(state["model"].parameters())), "is SGD here"),
        (lambda state: state.update(optimizer=torch.optim.AdamW([noise(0)])), r"groups of \[1\] parameters"),
        (lambda state: state.update({"model.0.bias": torch.arange(8)}), "int64 here, and float32"),
        (_untie, "'model.1.bias' is tied to 'model.1.weight' here"),
    ],
)
def test_a_mismatch_is_refused_by_name_and_changes_nothing(run, change, message):
    run.save(3, training(0, steps=3) | {"best": 1})
    state = training(1) | {"best": 0}
    change(state)
    before = frozen([state, torch.get_rng_state()])
    with pytest.raises(SchemaError, match=message):
        run.load(state)
    assert frozen([state, torch.get_rng_state()]) == before


def test_dataset_versions_are_recorded_and_other_rows_change_nothing(run, folder_location, tmp_path):
    def loader_at(location):
        return DataLoader(Dataset(save_numbered(location, 20, 10)), 4, shuffle=True)

    loader = loader_at(folder_location)
    run.save(3, training(0, steps=3) | {"loader": loader})
    dataset_id = loader.state_dict()["dataset_id"]
    assert run.describe()["datasets"] == [{"name": "loader", "dataset_id": dataset_id, "version": 1}]

    state = training(1) | {"loader": loader_at({"endpoint": tmp_path / "other"})}
    before = frozen(state)
    with pytest.raises(ConfigError, match="from another dataset"):
        run.load(state)
    assert frozen(state) == before


def test_a_mix_records_the_version_of_each_source(run, tmp_path):
    configs = {name: save_numbered({"endpoint": tmp_path / name}, 20, 10) for name in ("web", "code")}
    with DataSaver(configs["code"]) as saver:
        saver(Reader(configs["web"], index=True)[:5])
    mix = Mix({name: Dataset(config) for name, config in configs.items()}, weights={"web": 3, "code": 1})
    run.save(0, {"loader": DataLoader(mix, 4, shuffle=True), "notes": {"sources": {"web": ["text", 1]}}})
    ids = {name: config.history().commits[0].dataset_id[:8] for name, config in configs.items()}
    assert sorted(map(tuple, map(dict.values, run.describe()["datasets"]))) == [
        ("loader.code", ids["code"], 2),
        ("loader.web", ids["web"], 1),
    ]


def test_a_part_loads_by_name_and_leaves_the_generators(run):
    state = training(0, steps=3)
    run.save(3, state)
    norm, bias, before = nn.BatchNorm1d(8), torch.zeros(8), torch.manual_seed(5).get_state()
    assert run.load({"model.1": norm, "model.3.bias": bias}) == 3
    assert frozen([norm, bias]) == frozen([state["model"][1], state["model"][3].bias])
    assert torch.equal(torch.get_rng_state(), before)
    assert run.read("optimizer.param_groups.0.betas") == (0.9, 0.999)
    with pytest.raises(UnknownNameError, match=r"nothing named 'model\.9'"):
        run.read("model.9")


def test_bad_arguments(run, folder_location, monkeypatch):
    for call, error, message in [
        (lambda: run.save(-1, {"a": 1}), ConfigError, "step is a whole number"),
        (lambda: run.save(1, nn.Linear(1, 1)), ConfigError, "state is a dict"),
        (lambda: run_at(folder_location, keep=0), ConfigError, "keep is a whole number"),
        (lambda: run.load({"a": 1}, step=4), NotFoundError, "no checkpoint 4"),
        (run.read, NotFoundError, "has no checkpoint"),
        (
            lambda: Checkpoints(save_numbered(folder_location, 2, 2)).save(0, {"a": 1}),
            ConfigError,
            "is a dataset",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="no process group"):
        run.save(0, {"a": 1})
