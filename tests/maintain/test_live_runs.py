"""What a running job or a `gc` frees meanwhile is no damage."""

import pytest

from objds import DataSaver, Reader
from objds.errors import AccessError
from objds.format.checkpoints import holds
from objds.maintain.gc import collect_garbage
from objds.store.folder import FolderStore
from tests.support.checkpoints import frozen, noise, run_at
from tests.support.command import flip_a_byte, objds, objds_json, stored_keys
from tests.support.numbered import save_numbered


def interrupt(monkeypatch, folder, nth, action):
    """Runs `action` just before the nth read of an object in this folder."""
    stream, reads = FolderStore.stream, []

    def streaming(store, key, *others):
        if key.startswith(folder) and "copies" not in store.url():
            reads.append(key)
            if len(reads) == nth:
                action()
        return stream(store, key, *others)

    monkeypatch.setattr(FolderStore, "stream", streaming)
    return lambda: len(reads) >= nth


@pytest.mark.parametrize("may_hold", [True, False])
@pytest.mark.parametrize(
    ("command", "nth"),
    [("cp", 1), ("cp", 2), ("cp", 3), ("verify", 1), ("verify", 3), ("gc", 1), ("info", 1)],
)
def test_a_save_that_frees_what_is_being_read(folder_location, tmp_path, monkeypatch, command, nth, may_hold):
    run, copy = run_at(folder_location, keep=1), run_at({"endpoint": tmp_path / "copies"})
    run.save(1, {"x": noise(1, 2**20)})
    put = FolderStore.put

    def refusing_holds(store, key, *others):
        if holds.held_version(key) is not None:
            raise AccessError("read-only")
        put(store, key, *others)

    if not may_hold:
        monkeypatch.setattr(FolderStore, "put", refusing_holds)
    happened = interrupt(monkeypatch, "files/", nth, lambda: run.save(2, {"x": noise(2, 2**20)}))
    objds(command, run.config, *{"cp": [copy.config, "--workers", "1"], "gc": ["--yes"]}.get(command, []))
    assert happened()
    if command == "cp":
        assert frozen(copy.read("x")) == frozen(noise(1 if may_hold else 2, 2**20))
        assert not objds_json("gc", copy.config)["outdated"]["keys"]
    assert all(holds.held_version(key) is None for key in stored_keys(run.config))


@pytest.mark.parametrize("command", ["cp", "verify"])
def test_damage_in_a_live_run_is_still_found(folder_location, tmp_path, monkeypatch, command):
    run, base = run_at(folder_location, keep=1), noise(0, 2**20)
    run.save(1, {"base": base})
    key = max(run.config.store().objects("files"), key=lambda one: one.size).key
    flip_a_byte(run.config, key)
    interrupt(monkeypatch, "files/", 1, lambda: run.save(2, {"base": base}))
    failed = objds(command, run.config, *[tmp_path / "copies"] * (command == "cp"), status=1)
    assert f"{key} is damaged" in failed.output


@pytest.mark.parametrize("command", ["cp", "verify"])
def test_a_gc_that_retires_what_is_being_read(folder_location, tmp_path, monkeypatch, command):
    config = save_numbered(folder_location, 20, 10)
    rows = Reader(config, index=True)[:5]
    with DataSaver(config, refresh=True) as saver:
        saver(rows)
    happened = interrupt(monkeypatch, "shards/", 1, lambda: collect_garbage(config.store(), keep_versions=1))
    objds(command, config, *[tmp_path / "copies"] * (command == "cp"))
    assert happened()
    if command == "cp":
        objds("verify", tmp_path / "copies")
