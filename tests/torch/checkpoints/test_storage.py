"""What is uploaded, fetched and freed, also when things go wrong."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from objds.errors import AccessError, ConflictError, DataError, IntegrityError, ObjdsWarning
from objds.format.checkpoints import holds
from objds.format.digest import digest_of
from objds.maintain.gc import collect_garbage
from objds.maintain.verify import verify_dataset
from tests.support.checkpoints import frozen, noise, run_at, stored_bytes
from tests.support.children import Child
from tests.support.command import flip_a_byte
from tests.support.programs import run_python
from tests.support.tampering import contents, forge_commit, overwrite

MB = 2**18  # of float32
OVERHEAD = 40_000  # a manifest, and the generators


def largest_object(run):
    return max(run.config.store().objects("files"), key=lambda one: one.size).key


@pytest.mark.slow
def test_a_lora_run_stores_its_base_once(proxy):
    run, base = run_at(proxy.location, keep=2), {"large": noise(0, 17 * MB), "small": noise(1, MB)}
    for step in range(5):
        run.save(step, {"base": base, "tied": base["large"], "adapter": noise(10 + step)})
        run = run_at(proxy.location, keep=2)
    assert run.steps == [3, 4]
    assert 18 * 2**20 < stored_bytes(run) < proxy.sent("PUT") < 18 * 2**20 + 5 * OVERHEAD
    assert run.describe()["uploaded"] < OVERHEAD
    assert frozen(run.read()) == frozen({"base": base, "tied": base["large"], "adapter": noise(14)})


def test_one_tensor_fetches_only_itself(proxy):
    run = run_at(proxy.location)
    run.save(0, {"model": {f"{n}.weight": noise(n, MB) for n in range(6)} | {"large": noise(9, 5 * MB)}})
    for name, seed, size in (("model.3.weight", 3, MB), ("model.large", 9, 5 * MB)):
        before, target = proxy.received("GET"), torch.zeros(size)
        run.load({name: target})
        assert torch.equal(target, noise(seed, size))
        assert proxy.received("GET") - before < 4 * size + OVERHEAD


def test_keep_goes_by_the_order_of_saving_and_frees(location):
    run = run_at(location, keep=2)
    for place, step in enumerate((10, 20, 30, 15, 15)):
        run.save(step, {"x": noise(place, MB)})
    state = {"x": None}
    assert (run.steps, run.load(state)) == ([30, 15], 15)
    assert torch.equal(state["x"], noise(4, MB))
    assert stored_bytes(run) < 3 * 2**20 + 2 * OVERHEAD  # The first pack still holds the generators.
    assert verify_dataset(run.config.store()).faults == []


def test_a_failed_background_save_is_raised_once_and_keeps_the_last_good_one(proxy):
    run = run_at(proxy.location, keep=1)
    run.save(1, {"x": noise(1)})
    for path, later in (("/files/", run.wait), ("/commits/", lambda: run.save(3, {"x": noise(3)}))):
        proxy.status(403, "AccessDenied", method="PUT", path=path)
        run.save(2, {"x": noise(2)}, blocking=False)
        with pytest.raises(AccessError, match="While saving checkpoint 2"):
            later()
        run.wait()
        assert run.steps == [1] and torch.equal(run.read("x"), noise(1))


def test_a_background_save_has_its_own_copy(proxy):
    gate, state = proxy.block(method="PUT", path="/files/"), {"x": noise(1), "list": [1]}
    with run_at(proxy.location, single_writer=True) as run:
        run.save(1, state, blocking=False)
        state["x"].zero_()
        state["list"].append(2)
        gate.wait()
        assert run.steps == []
        gate.release()
    assert frozen(run.read()) == frozen({"x": noise(1), "list": [1]})


def test_a_tensor_that_changes_under_a_blocking_save_is_noticed(proxy):
    run, tensor = run_at(proxy.location, single_writer=True), noise(0)
    proxy.hook(lambda _: tensor.add_(1), method="PUT", path="/files/")
    with pytest.raises(DataError, match="changed while"):
        run.save(0, {"x": tensor})
    assert run.steps == []


@pytest.mark.slow
def test_a_background_save_outlasts_the_script(tmp_path):
    def save():
        run_at({"endpoint": tmp_path}).save(2, {"x": noise(2)}, blocking=False)

    code = "import sys, objds.torch; objds.torch.Checkpoints(sys.argv[1]).save(1, {'x': 1}, blocking=False)"
    run_python("-c", code, tmp_path / "run")
    if sys.platform == "linux":
        Child(save).result()
    assert run_at({"endpoint": tmp_path}).steps == [1, 2][: 1 + (sys.platform == "linux")]


@pytest.mark.parametrize("size", [1000, 5 * MB])
def test_damage_is_named_and_saving_again_repairs_it(location, size):
    run = run_at(location)
    run.save(1, {"x": noise(1, 20_000 + size)})
    flip_a_byte(run.config, key := largest_object(run))
    with pytest.raises(IntegrityError, match=key):
        run.load({"x": torch.zeros(20_000 + size)})
    assert [fault.key for fault in verify_dataset(run.config.store()).faults] == [key]
    run.save(1, {"x": noise(1, 20_000 + size)})
    assert torch.equal(run.read("x"), noise(1, 20_000 + size))


def test_a_lost_object_is_uploaded_again(location):
    run, state = run_at(location, keep=1), {"x": noise(1, 20_000)}
    run.save(1, state)
    run.config.store().delete([key := largest_object(run)])
    with pytest.raises(IntegrityError, match=f"{key} is missing"):
        run.read()
    run.save(2, state)
    assert frozen(run.read()) == frozen(state)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["tensors"][0].__setitem__(2, [10**12]),
        lambda manifest: manifest["tensors"][0][3].clear(),
        lambda manifest: manifest["objects"][0].__setitem__(0, "../other"),
        lambda manifest: manifest["trees"].__setitem__(0, {"tensor": 99}),
        lambda manifest: manifest["trees"].__setitem__(0, {"dict": 5}),
        lambda manifest: manifest.pop("ranks"),
    ],
)
def test_a_malformed_manifest_is_refused(folder_location, change):
    run = run_at(folder_location)
    run.save(1, {"x": noise(1)})
    key = run.config.history().commits[0].change.files[0].key
    change(manifest := json.loads(contents(run.config, key)))
    overwrite(run.config, key, raw := json.dumps(manifest).encode())
    forge_commit(run.config, lambda commit: commit["files"][0].update(size=len(raw), digest=digest_of([raw])))
    with pytest.raises(IntegrityError, match="no checkpoint's manifest"):
        run.read()
    assert [fault.key for fault in verify_dataset(run.config.store()).faults] == [key]


@pytest.mark.parametrize("by_gc", [False, True])
def test_a_load_under_way_is_not_broken(proxy, s3_location, by_gc):
    writer, state = run_at(s3_location, keep=None if by_gc else 1), {"x": None}
    writer.save(1, {"x": noise(1, 5 * MB)})
    gate = proxy.block(method="GET", path=largest_object(writer))
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(run_at(proxy.location).load, state)
        gate.wait()
        writer.save(2, {"x": noise(2)})
        if by_gc:
            collect_garbage(writer.config.store(), min_age=0, keep_versions=1)
        assert writer.steps == [2]
        gate.release()
        assert loading.result() == 1
    assert torch.equal(state["x"], noise(1, 5 * MB))
    writer.save(3, {"x": noise(3)})
    assert stored_bytes(writer) < 2 * OVERHEAD


def test_a_reader_that_may_not_write_moves_on_to_the_newest(proxy, s3_location):
    writer, state = run_at(s3_location, keep=1), {"x": None}
    writer.save(1, {"x": noise(1, 5 * MB)})
    proxy.status(403, "AccessDenied", method="PUT", times=None)
    proxy.hook(lambda _: writer.save(2, {"x": noise(2)}), method="GET", path=largest_object(writer))
    assert run_at(proxy.location).load(state) == 2
    assert torch.equal(state["x"], noise(2))


def test_the_hold_of_a_dead_reader_expires(folder_location, monkeypatch):
    run = run_at(folder_location, keep=1)
    run.save(1, {"x": noise(1, 5 * MB)})
    with holds.hold(run.config.store(), 1):
        run.save(2, {"x": 2})
        assert stored_bytes(run) > 5 * 2**20
        monkeypatch.setattr(holds, "_EXPIRY_SECONDS", -1)
        run.save(3, {"x": 3})
        assert stored_bytes(run) < OVERHEAD


def test_a_writer_that_may_not_delete_still_saves(proxy):
    run = run_at(proxy.location, keep=1)
    proxy.status(403, "AccessDenied", method="DELETE", times=None)
    run.save(1, {"x": noise(1)})
    with pytest.warns(ObjdsWarning, match="not freed"):
        run.save(2, {"x": noise(2)})
    assert run.steps == [2]


@pytest.mark.parametrize("rival", ["writer", "gc"])
def test_a_save_whose_objects_were_freed_is_not_published(proxy, s3_location, rival):
    other, base = run_at(s3_location, keep=1), noise(0, 5 * MB)
    other.save(1, {"base": base})
    acts = {
        "writer": lambda: other.save(2, {"base": 0}),
        "gc": lambda: collect_garbage(other.config.store(), 0),
    }
    proxy.hook(lambda _: acts[rival](), method="PUT", path="/commits/")
    with pytest.raises(ConflictError, match="nothing was published"):
        run_at(proxy.location).save(3, {"base": base, "new": noise(3)})
    assert 3 not in other.steps and verify_dataset(other.config.store()).faults == []
