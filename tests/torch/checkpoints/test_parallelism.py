"""States of which each rank has a part: pipeline stages, ZeRO, float8 shards."""

import base64
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from objds.errors import ConfigError, DataError, SchemaError
from tests.support.checkpoints import frozen, layers, moments, noise, run_at, stepped
from tests.support.children import Child, results
from tests.support.command import objds
from tests.support.groups import in_group

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_imported_once")]


@pytest.fixture
def _imported_once():
    import torch.distributed.fsdp  # noqa: F401

    import objds.torch.checkpoints.saving  # noqa: F401


def stage(names, kind=torch.optim.Adam):
    model = layers(names)
    return {"model": model, "optimizer": kind(model.parameters())}


def both(state):
    return frozen(state["model"]), moments(state)


def test_pipeline_stages_are_one_model(folder_location, tmp_path):
    run = run_at(folder_location)
    run_at(folder_location, "whole").save(1, whole := stepped(stage("abc")))

    def work(rank):
        own = stepped(stage(("ab", "c")[rank]))
        run.save(1, own | {f"only{rank}": noise(rank), "head": noise(5) if rank else None})
        for source in (run, run_at(folder_location, "whole")):
            for split in (("ab", "c"), ("a", "cb")):
                source.load(state := stage(split[rank]))
                assert both(state) == both(stepped(stage(split[rank])))
            with pytest.raises(SchemaError, match=r"'model\.b\.weight' is only in the checkpoint"):
                source.load(stage(("a", "c")[rank]))
        assert frozen(run.read("model")) == frozen(own["model"])
        assert torch.equal(run.read(f"only{1 - rank}"), noise(1 - rank))

    in_group(tmp_path, 2, work)
    run.load(state := stage("cba"))
    assert both(state) == both(whole)
    objds("export", run.config, tmp_path / "model.safetensors", "--only", "model")
    assert frozen(run.read("model")) == frozen(load_file(tmp_path / "model.safetensors")) == both(whole)[0]
    assert frozen(run.read("optimizer")) == frozen(whole["optimizer"])
    assert {"model.c.weight", "only1", "head"} <= run.describe()["tensors"].keys()
    assert list(run.read("model", rank=1)) == ["c.weight"]


def test_one_ranks_values_never_pass_for_those_of_all(folder_location, tmp_path):
    class Position:
        def __init__(self, at):
            self.at = at

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    def made(seed):
        torch.manual_seed(seed)
        shared = layers("a")
        shared.register_buffer("counts", noise(seed))
        generator = torch.Generator().manual_seed(seed)
        return {"stage": nn.Linear(2, 2), "shared": shared, "position": Position(seed), "noise": generator}

    run = run_at(folder_location)
    in_group(tmp_path, 2, lambda rank: run.save(1, made(rank)))
    for name in ("stage", "position"):
        with pytest.raises(SchemaError, match=rf"'{name}\.\w+' differed between the 2 ranks.*rank="):
            run.load({name: made(9)[name]})
        run.load(state := {name: made(9)[name]}, rank=1)
        assert frozen(state[name]) == frozen(made(1)[name])
    with pytest.raises(DataError, match=r"'stage\.weight' differed"):
        run.read()
    with pytest.raises(ConfigError, match="no rank 2"):
        run.read(rank=2)
    assert "differed" in objds("export", run.config, tmp_path / "all.safetensors", status=1).output
    assert frozen(run.read("shared")) == frozen(made(0)["shared"])

    def seed_after_loading(rank):
        run.load({"noise": (generator := made(9)["noise"])})
        return generator.initial_seed()

    (tmp_path / "three").mkdir()
    assert in_group(tmp_path / "three", 3, seed_after_loading) == [0, 1, 9]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_zero_needs_no_consolidation(folder_location, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    run = run_at(folder_location)

    def zero(names):
        return stage(names, lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.Adam))

    def work(rank):
        run.save(1, old := stepped(zero("abc")), blocking=False)
        with pytest.raises(DataError, match="Save it on all of them"):
            run.save(2, old if rank else {"model": old["model"]})
        run.load(new := zero("cab"))
        return moments(new), frozen(stepped(new)["model"])

    plain = stepped(stage("abc"))
    (first, weights), (second, _) = in_group(tmp_path, 2, work)
    assert first and second and not first.keys() & second.keys() and first | second == moments(plain)
    run.load(alone := stage("bca"))
    assert both(alone) == both(plain)
    assert weights == frozen(stepped(plain)["model"])


@pytest.mark.filterwarnings("ignore")
def test_float8_shards_load_as_with_torchs_own_checkpoints(folder_location, tmp_path):
    pytest.importorskip("torch", minversion="2.6", reason="torchao needs a later torch")
    float8 = pytest.importorskip("torchao.float8")
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    run = run_at(folder_location)

    def plain(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))

    def work(rank):
        mesh = init_device_mesh("cpu", (2,))
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)

        def made(seed):
            model = fully_shard(float8.convert_to_float8_training(plain(seed), config=config), mesh=mesh)
            return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

        def step(state):
            for one in state["model"].parameters():
                one.grad = distribute_tensor(noise(0, 1024).reshape(32, 32), mesh, [Shard(0)])
            state["optimizer"].step()

        def shards(state):
            return frozen([one.to_local()._tensor for one in state["model"].parameters()])

        old, ours, theirs = made(0), made(1), made(2)
        run.save(0, old)
        step(old)
        run.save(1, old)
        run.load(ours)
        dcp.save(old["model"].state_dict(), checkpoint_id=tmp_path / "dcp")
        dcp.load(theirs["model"].state_dict(), checkpoint_id=tmp_path / "dcp")
        assert shards(ours) == shards(theirs) == shards(old)
        step(old), step(ours)
        assert shards(ours) == shards(old)

        alike = [distribute_tensor(noise(seed), mesh, [Shard(0)]) for seed in (0, 1)]
        run.save(2, {"a.b": alike[0], "a": {"b": alike[1]}})
        interleaved = DTensor.from_local(noise(rank), mesh, [_StridedShard(0, split_factor=2)])
        with pytest.raises(DataError, match="interleaved"):
            run.save(3, {"x": interleaved})

    in_group(tmp_path, 2, work)
    assert frozen(run.read("model", step=0)) == frozen(plain(0))
    assert frozen(run.read()) == frozen({"a.b": noise(0), "a": {"b": noise(1)}})


def test_a_large_plain_state_passes_through_a_tcp_store(folder_location):
    text, listener = base64.b64encode(os.urandom(9 * 2**20)).decode(), socket.create_server(("127.0.0.1", 0))

    def work(rank):
        server = {} if rank else {"is_master": True, "master_listen_fd": listener.fileno()}
        if torch.__version__ < "2.6":  # Its default backend takes no listening socket.
            server["use_libuv"] = False
        store = dist.TCPStore(*listener.getsockname(), 2, timeout=timedelta(seconds=60), **server)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        run_at(folder_location).save(1, {"text": text[rank:]})
        return run_at(folder_location).read("text") == text[rank:]

    with listener:
        assert results([Child(work, rank) for rank in range(2)]) == [True, True]
