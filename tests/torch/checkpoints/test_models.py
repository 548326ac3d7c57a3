"""Weights and moments come back by name, whatever holds them."""

import shutil

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from objds.errors import DataError, SchemaError
from objds.torch import Checkpoints
from tests.support.checkpoints import frozen, layers, moments, noise, run_at, stepped
from tests.support.programs import ROOT


@pytest.fixture
def run(folder_location):
    return run_at(folder_location)


class Scaled(torch.Tensor):
    """A wrapper with no memory of its own, whose values are its inner tensor's times a number."""

    def __new__(cls, inner, scale):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].inner, args[0].scale)
        return function(*tree_map_only(cls, lambda one: one.inner * one.scale, args), **kwargs or {})


class Flattening(Scaled):
    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, *_):
        return Flattening(tensors["inner"], scale)


class Labelled(torch.Tensor):
    pass


def test_subclasses_that_show_their_memory_come_back(run):
    def made(seed):
        nested = Flattening(Flattening(noise(seed + 1), 1), 1)
        return {"a": Flattening(noise(seed), 1), "b": nested, "c": noise(seed + 2).as_subclass(Labelled)}

    run.save(0, made(0), blocking=False)
    run.load(loaded := made(10))
    values = {"a": loaded["a"].inner, "b": loaded["b"].inner.inner, "c": loaded["c"]}
    assert frozen(values) == frozen(run.read()) == frozen({"a": noise(0), "b": noise(1), "c": noise(2)})


@pytest.mark.parametrize("odd", [Scaled(noise(0), 1), Flattening(noise(0), 2)], ids=["opaque", "scaled"])
def test_other_subclasses_are_refused_both_ways(run, odd):
    with pytest.raises(DataError, match=r"'x' can't be saved: it is a \w+ that is made of other tensors"):
        run.save(0, {"x": odd})
    run.save(0, {"x": noise(1)})
    with pytest.raises(SchemaError, match="made of other tensors"):
        run.load({"x": odd})


def built(order, named=False, kind=torch.optim.Adam):
    model = layers(order)
    return {"optimizer": kind(model.named_parameters() if named else model.parameters()), "model": model}


@pytest.mark.parametrize("calls", [[["optimizer", "model"]], [["model"], ["optimizer"]]])
def test_moments_follow_their_parameters(run, calls):
    run.save(1, old := stepped(built("abc")))
    new = built("cab")
    for keys in calls:
        run.load({key: new[key] for key in keys})
    assert moments(new) == moments(old)
    assert frozen(stepped(new)["model"]) == frozen(stepped(old)["model"])


@pytest.mark.skipif(torch.__version__ < "2.6", reason="optimizers take no names")
def test_an_optimizer_alone_goes_by_its_own_names(run):
    old, new = stepped(built("abc", named=True)), built("cab", named=True)
    run.save(1, {"optimizer": old["optimizer"]})
    run.load({"optimizer": new["optimizer"]})
    assert moments(new) == moments(old)
    assert new["optimizer"].param_groups[0]["param_names"] == ["c.weight", "a.weight", "b.weight"]


def test_tied_loose_and_unnamed_parameters_keep_their_moments(run):
    def made(order):
        model, loose, unnamed = layers(order), nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2, 2))
        model["c"].weight = model["a"].weight
        parameters = [loose, *model.parameters(), unnamed][:: 1 if order == "abc" else -1]
        optimizer = torch.optim.Adam(parameters)
        named = {"a": model["a"].weight, "b": model["b"].weight, "loose": loose, "unnamed": unnamed}
        return {"nets": [model], "loose": loose, "optimizer": optimizer}, named

    (old, old_named), (new, new_named) = made("abc"), made("cba")
    sum(place * one.sum() for place, one in enumerate(old_named.values(), 1)).backward()
    old["optimizer"].step()
    run.save(1, old)
    run.load(new)
    for name, one in new_named.items():
        assert frozen(new["optimizer"].state[one]) == frozen(old["optimizer"].state[old_named[name]])


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (["a", "b"], ["b", "a"], "has 'model.b.weight' in another group"),
        (["ab"], ["ac"], "trains 'model.b.weight' in the checkpoint, but not here"),
        (["ab"], ["a"], "parameter 'model.b.weight' of 'optimizer' is only in the checkpoint"),
        (["a"], ["ab"], r"groups of \[2\] parameters here"),
    ],
)
def test_an_optimizer_of_other_parameters_is_refused(run, saved, loaded, message):
    def made(groups):
        model = layers("abc")
        groups = [{"params": [model[name].weight for name in group]} for group in groups]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    run.save(1, stepped(made(saved)))
    with pytest.raises(SchemaError, match=message):
        run.load(made(loaded))


def test_a_state_of_all_parameters_at_once_keeps_its_order(run):
    run.save(1, built("ab", kind=torch.optim.LBFGS))
    assert run.load(built("ab", kind=torch.optim.LBFGS)) == 1
    with pytest.raises(SchemaError, match="in another order"):
        run.load(built("ba", kind=torch.optim.LBFGS))


def test_an_optimizer_with_a_state_of_its_own_form(run):
    class Flat(torch.optim.SGD):
        def state_dict(self):
            return {"a.momentum": self.momentum}

        def load_state_dict(self, state):
            self.momentum = state["a.momentum"]

    old, new = built("a", kind=Flat), built("a", kind=Flat)
    old["optimizer"].momentum, new["optimizer"].momentum = noise(0), noise(1)
    run.save(1, old)
    run.load(new)
    assert frozen(new) == frozen(old)


def test_a_lazy_models_optimizer_loads(run):
    old, model = stepped(built("a")), nn.ModuleDict({"a": nn.LazyLinear(2, bias=False)})
    run.save(1, old)
    run.load(new := {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    assert moments(new) == moments(old)


def test_a_released_checkpoint_loads_and_its_unnamed_moments_are_not_swapped(tmp_path):
    """e5f12ec saved `stepped(built("abc"))`."""
    run = Checkpoints(shutil.copytree(ROOT / "tests/format/released/unnamed-moments", tmp_path / "run"))
    assert run.load(state := built("abc")) == 1
    assert moments(state) == moments(stepped(built("abc")))
    with pytest.raises(SchemaError, match="built in another order"):
        run.load(built("cab"))


class Growing(nn.Module):
    def __init__(self, seen=None):
        super().__init__()
        self.register_buffer("seen", seen)

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *others)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_buffers_that_resize_load_and_others_change_nothing(run):
    from torch.ao.quantization import PerChannelMinMaxObserver

    def made(width, seen):
        observer, norm = PerChannelMinMaxObserver(), nn.BatchNorm1d(width, affine=False)
        return {"model": nn.Sequential(observer, Growing(seen), Growing(seen), nn.Linear(1, 1), norm)}

    old = made(4, noise(0, 7))
    old["model"][0](noise(1, 12).reshape(3, 4))
    run.save(1, old)
    for seen in (None, noise(2, 2)):
        run.load(new := made(4, seen))
        assert frozen(new) == frozen(old)
        before = frozen(wider := made(5, seen))
        with pytest.raises(SchemaError, match=r"'model.4.running_mean' is \(5,\) here, and \(4,\)"):
            run.load(wider)
        assert frozen(wider) == before
