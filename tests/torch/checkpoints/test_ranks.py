"""Real process groups, which save on one number of ranks and load on another."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from objds.errors import ConfigError, DataError, ObjdsWarning, SchemaError
from tests.support.checkpoints import frozen, noise, run_at, train, training
from tests.support.groups import in_group

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _imported_once():
    import torch.distributed.fsdp  # noqa: F401

    import objds.torch.checkpoints.saving  # noqa: F401


def group_of(size, function, tmp_path_factory):
    def on_one_thread(rank):
        torch.set_num_threads(1)
        return function(rank)

    return in_group(tmp_path_factory.mktemp("group"), size, on_one_thread)


def test_ddp_ranks_share_the_upload_and_resume_exactly(proxy, tmp_path_factory):
    def made(seed, rank):
        state = training(seed, width=300)
        state["model"] = nn.parallel.DistributedDataParallel(state["model"])
        torch.manual_seed(100 * seed + rank)
        return state | {"own": rank + seed}

    def save(rank):
        state = made(0, rank)
        train(state, 2, 300)
        saved = frozen(state["model"].module)
        with run_at(proxy.location) as run:
            run.save(2, state, blocking=False)
            train(state, 3, 300)
        return saved, frozen(state)

    def resume(rank):
        state = made(1, rank)
        assert run_at(proxy.location).load(state) == 2
        train(state, 3, 300)
        return frozen(state)

    saved, unbroken = zip(*group_of(2, save, tmp_path_factory), strict=True)
    uploads = [one.sent for one in proxy.requests("PUT", "/files/") if one.sent > 300_000]
    assert len(uploads) == 2 and sum(uploads) < 3 * 4 * 300**2 * 1.1
    assert len(proxy.requests("PUT", "/commits/")) == 1
    assert group_of(2, resume, tmp_path_factory) == list(unbroken)

    alone = training(1, width=300) | {"own": None}
    with pytest.warns(ObjdsWarning, match="differed between the 2 ranks") as caught:
        run_at(proxy.location).load(alone)
    assert [str(one.message).split()[0] for one in caught] == ["'own'"]
    assert (frozen(alone["model"]), alone["own"]) == (saved[0], 0)


def test_sharded_state_loads_on_other_ranks(proxy, tmp_path_factory):
    fully_shard = getattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard", None)
    if fully_shard is None:
        pytest.skip("this torch has no public fully_shard")
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def made(seed, axis=None):
        torch.manual_seed(seed)
        model, table = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 1)), noise(seed, 600_000).reshape(600, -1)
        if axis is not None:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            model, table = fully_shard(model, mesh=mesh), distribute_tensor(table, mesh, [Shard(axis)])
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "table": table}

    def save(rank):
        train(state := made(0, axis=0), 2, 7)
        run_at(proxy.location).save(2, state)
        with pytest.raises(DataError, match="shards don't make up"):
            run_at(proxy.location, distributed=False).save(3, {"table": state["table"]})
        return frozen(state)

    def load(rank, axis):
        run_at(proxy.location).load(state := made(1, axis))
        loaded = frozen(state)
        train(state, 1, 7)
        return loaded

    saved = group_of(3, save, tmp_path_factory)[0]
    assert group_of(2, lambda rank: load(rank, 1), tmp_path_factory) == [saved] * 2
    assert load(0, None) == saved
    before = proxy.received("GET")
    assert group_of(3, lambda rank: load(rank, 0), tmp_path_factory) == [saved] * 3
    assert proxy.received("GET") - before < 1.2 * 4 * 600_000


def test_one_ranks_failure_is_raised_on_all(proxy, tmp_path_factory):
    proxy.status(403, "AccessDenied", method="PUT", path="-1000000001")

    def work(rank):
        run, state = run_at(proxy.location), {"x": noise(rank)}
        with pytest.raises(PermissionError):
            run.save(1, state)
        with pytest.raises(DataError, match="'f' is a builtin"):
            run.save(1, {"f": print if rank else 0})
        with pytest.raises(ConfigError, match="Rank 0 saves step 0, and rank 1 step 1"):
            run.save(rank, state)
        assert run.load(state) is None
        run.save(1, state)
        target = torch.zeros(1000 + rank)
        with pytest.raises(SchemaError, match=r"'x' is \(1001,\) here"):
            run.load({"x": target})
        return bool(target.any()), torch.equal(run.read("x"), noise(rank))

    assert group_of(2, work, tmp_path_factory) == [(False, True)] * 2
