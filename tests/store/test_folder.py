import errno
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from objds.errors import AccessError, IntegrityError, StoreError
from objds.store import FolderStore


@pytest.fixture
def folder(tmp_path):
    return FolderStore(tmp_path / "root")


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_links_may_not_lead_outside(folder, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_bytes(b"kept")
    folder.put("real", [b"x"])
    (folder.path / "shards").symlink_to(outside)
    (folder.path / "file").symlink_to(outside / "secret")
    (folder.path / "alias").symlink_to("real")
    for use in (
        lambda: folder.get("file", 9),
        lambda: folder.local_path("shards/secret"),
        lambda: folder.put("shards/new", [b"x"]),
        lambda: folder.delete(["shards/secret"]),
        lambda: list(folder.objects("shards")),
    ):
        with pytest.raises(IntegrityError, match="leads outside"):
            use()
    assert folder.get("alias", 1) == b"x"
    folder.delete(["file"])
    assert [(path.name, path.read_bytes()) for path in outside.iterdir()] == [("secret", b"kept")]


def test_the_root_may_be_a_link(folder, tmp_path):
    folder.put("key", [b"x"])
    (tmp_path / "link").symlink_to(folder.path)
    linked = FolderStore(tmp_path / "link")
    assert linked.get("key", 1) == b"x"
    assert linked.identity == folder.identity


def test_a_pipe_is_refused_without_waiting(folder):
    folder.prepare()
    os.mkfifo(folder.path / "pipe")
    with pytest.raises(IntegrityError, match="not an ordinary file"):
        folder.get("pipe", 1)


def test_a_root_that_is_a_file_is_explained(folder):
    folder.path.write_bytes(b"")
    with pytest.raises(StoreError, match="is a file, not a folder"):
        folder.prepare()


def test_data_is_synced_before_it_is_linked_and_the_folder_after(folder, monkeypatch):
    folder.put("commits/0", [b""])
    steps = []
    link = os.link
    monkeypatch.setattr(os, "fsync", lambda descriptor: steps.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "link", lambda *paths: (steps.append("link"), link(*paths)))
    folder.create("commits/1", b"x")
    path = folder.local_path("commits/1")
    assert steps == [path.stat().st_ino, "link", path.parent.stat().st_ino]


def test_a_link_that_nfs_repeats_still_counts_as_won(folder, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    assert folder.create("key", b"1")
    assert not folder.create("key", b"2")


@pytest.mark.parametrize(
    ("step", "code", "kind", "match"),
    [
        ("fsync", errno.ENOSPC, StoreError, "the disk is full"),
        ("link", errno.EROFS, AccessError, "permissions"),
        ("link", errno.EPERM, StoreError, "no hard links"),
    ],
)
def test_a_failed_write_is_explained_and_leaves_nothing(folder, monkeypatch, step, code, kind, match):
    folder.prepare()
    monkeypatch.setattr(os, step, failing(code))
    with pytest.raises(kind, match=match):
        folder.create("key", b"x")
    assert list(folder.path.iterdir()) == []


def test_a_killed_writer_leaves_a_listed_temporary_file(folder):
    def write():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        folder.put("shards/a.h5", [b"x"])

    writer = multiprocessing.get_context("fork").Process(target=write)
    writer.start()
    writer.join(60)
    [left] = folder.objects("shards")
    assert re.fullmatch(r"shards/a\.h5\.[0-9a-f]+\.tmp", left.key)
    folder.delete([left.key])
    assert list(folder.path.iterdir()) == []


def test_writes_survive_deletes_that_remove_their_folder(folder):
    def churn(name):
        for _ in range(50):
            folder.put(f"set/shards/{name}", [b"x"])
            assert folder.get(f"set/shards/{name}", 1) == b"x"
            folder.delete([f"set/shards/{name}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, "abc"))


def test_minio_is_imported_only_for_s3():
    code = "import sys, objds.store, objds.store.settings; sys.exit('minio' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
