"""Hosts that share a cache folder, with locks that they can't see or don't have, and offline use."""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
import threading
import warnings
from pathlib import Path

import pytest

from objds import DataSaver, Reader
from objds.cache import network
from objds.cache.folder import CacheFolder
from objds.cache.lease import Item, Lease, Outcome
from objds.errors import NotFoundError, ObjdsWarning
from objds.format.digest import digest_of
from objds.maintain.cache import clear_cache, list_cache
from objds.torch import DataLoader, Dataset
from tests.support.children import FORK, Child, results
from tests.support.numbered import joined, numbers_in, payload, save_numbered

FLOCK = {"x86_64": 73, "aarch64": 32}.get(platform.machine())
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not FLOCK, reason="uses seccomp")

ROWS = 12 * 64


def answer_flock_with(error):
    """From now on, in C libraries too. With 0, every lock is granted, as another host's kernel would."""
    load_number, jump_if_equal, answer, with_errno, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, FLOCK), (answer, 0, 0, with_errno | error)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def is_right(reader, rows=ROWS):
    batch = reader[:]
    return (
        batch["number"].tolist() == list(range(rows))
        and (batch["payload"] == payload(batch["number"], batch["payload"].shape[1])).all()
    )


@pytest.fixture
def config(s3_location, proxy):
    return save_numbered(s3_location, ROWS, 64, width=1016).replace(endpoint=proxy.endpoint)


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """A cache folder that the table of mounts says is on Lustre."""
    folder, mounts = tmp_path / "our home", tmp_path / "mounts"
    mounts.write_text(f"/dev/a / ext4 rw 0 0\nmds:/fs {tmp_path}/our\\040home lustre rw,localflock 0 0\n")
    monkeypatch.setattr(network, "_MOUNTS", str(mounts))
    monkeypatch.setenv("OBJDS_CACHE", str(folder / "cache"))
    return folder / "cache"


def on_host(name, function, *arguments):
    def run():
        socket.gethostname = lambda: name
        warnings.filterwarnings("ignore", ".*network file system")
        return function(*arguments)

    return Child(run)


def pull(config, **options):
    with Reader(config, clear=False, **options) as reader:
        reader.prefetch()


def test_a_later_and_slower_download_that_sees_no_lock_spoils_no_copy(tmp_path):
    pieces = [bytes([number]) * 2**21 for number in (1, 2, 3)]
    item = Item("shard.h5", [(3 * 2**21, digest_of(pieces))])

    def race():
        answer_flock_with(0)
        fast, slow = (Lease(CacheFolder(tmp_path, 10), "0" * 32, None, keep=False) for _ in range(2))
        began, may_end = threading.Event(), threading.Event()

        def slowly():
            began.set()
            assert may_end.wait(20)
            yield from pieces

        later = threading.Thread(target=slow.ensure, args=(item, slowly, True))

        def quickly():
            yield from pieces[:2]
            later.start()
            began.wait(1)
            yield pieces[2]

        assert fast.ensure(item, quickly, True) is Outcome.READY
        mapping = fast.map(item)
        seen = [mapping.tail(item.size)]
        may_end.set()
        later.join(20)
        return [*seen, mapping.tail(item.size)] == [b"".join(pieces)] * 2

    assert Child(race).result()


@pytest.mark.parametrize("error", [0, errno.ENOSYS, errno.ENOLCK])
def test_jobs_that_come_and_go_without_working_locks_all_get_their_rows(config, error):
    def read(times):
        answer_flock_with(error)
        for _ in range(times):
            with Dataset(config, timeout=20) as dataset:
                rows = joined(numbers_in(DataLoader(dataset, 32, True, lanes=4)))
            assert sorted(rows) == list(range(ROWS))

    results([Child(read, times) for times in (4, 5, 6)])


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.ENOLCK])
@pytest.mark.parametrize("compressor", [None, {"complib": "zlib", "complevel": 1}])
def test_a_folder_store_works_without_flock(folder_location, error, compressor):
    def write_and_read():
        answer_flock_with(error)
        config = save_numbered(folder_location, ROWS, 100, compressor=compressor)
        with DataSaver(config, inmemory=False) as saver:
            saver({"number": [ROWS], "payload": payload([ROWS], 8)})
        staying = Reader(config)
        with Reader(config) as leaving:
            assert is_right(leaving, ROWS + 1)
        assert [one.in_use for one in list_cache(CacheFolder(None, 10))] == [True]
        return is_right(staying, ROWS + 1)

    assert Child(write_and_read).result()


def test_a_host_neither_evicts_nor_clears_what_another_is_reading(config, proxy, shared):
    has_all, other_is_done = FORK.Event(), FORK.Event()

    def first():
        reader = Reader(config)
        reader.prefetch()
        before = set(shared.rglob("*.h5"))
        has_all.set()
        assert other_is_done.wait(60)
        return len(before) == 12 and before <= set(shared.rglob("*.h5")) and is_right(reader)

    def second():
        answer_flock_with(0)
        assert has_all.wait(60)
        with Reader(config, cache_limit=300_000) as reader:
            assert [row["number"] for row in reader] == list(range(ROWS))
        cleared = clear_cache(CacheFolder(None, 10))
        other_is_done.set()
        return [one.in_use for one in cleared] == [True]

    assert results([on_host("b", second), on_host("a", first)]) == [True, True]


def test_what_a_killed_host_left_can_be_cleared_from_another(config, shared):
    def die():
        reader = Reader(config)
        reader.prefetch()
        os._exit(0)

    with on_host("a", die) as killed:
        assert killed.done(60)
    for lease in shared.glob("*/hosts/a/*/leases/*"):
        os.utime(lease, (0, 0))
    assert [(one.files, one.in_use) for one in clear_cache(CacheFolder(None, 10))] == [(12, False)]
    assert not list(shared.rglob("*.h5"))


@pytest.mark.parametrize("login_sees_a_local_disk", [False, True])
def test_a_pull_on_the_login_node_serves_other_hosts(config, proxy, shared, login_sees_a_local_disk):
    def on_login():
        if login_sees_a_local_disk:  # As the file server does. It is also how the last release laid it out.
            network._MOUNTS = os.devnull
        pull(config)

    def read(offline, limit):
        with Reader(config, offline=offline, cache_limit=limit) as reader:
            return [row["number"] for row in reader] == list(range(ROWS)) and bool(limit or is_right(reader))

    on_host("login", on_login).result()
    pulled = set(shared.rglob("*.h5"))
    proxy.log.clear()
    assert on_host("online", read, False, None).result() and not proxy.requests("GET", "/shards/")
    proxy.away()
    assert all(results([on_host(f"node-{limit}", read, True, limit) for limit in (None, 400_000, 10**9)]))
    assert set(shared.rglob("*.h5")) == pulled


def test_another_hosts_damaged_copy_is_not_used(config, shared):
    on_host("login", pull, config).result()
    victim = next(shared.rglob("*.h5"))
    victim.write_bytes(bytes(victim.stat().st_size))
    assert on_host("node", lambda: is_right(Reader(config))).result()


def test_a_network_folder_is_warned_of_once_and_a_local_one_beside_it_never(config, shared):
    with warnings.catch_warnings(record=True, action="always", category=ObjdsWarning) as caught:
        for folder in (f"{shared.parent}-local", shared, shared):
            Reader(config, cache_folder_path=folder).close()
    (message,) = [str(one.message) for one in caught if one.category is ObjdsWarning]
    assert f"{shared} is on a network file system (lustre)" in message and "OBJDS_CACHE" in message


@pytest.mark.slow
def test_offline_opens_the_newest_version_that_is_all_there(config, proxy):
    for first in (ROWS, ROWS + 128):
        save_numbered(proxy.location, 128, 64, width=1016, first=first)

    def offline_version():
        with Reader(config, offline=True) as reader:
            assert is_right(reader, len(reader))
            return reader.version

    pull(config, version=1)
    assert offline_version() == 1
    with Reader(config, clear=False) as partly:
        assert partly[0]["number"] == 0
    assert offline_version() == 1
    with pytest.raises(NotFoundError, match="objds pull"), Reader(config, offline=True, version=3) as lacking:
        lacking[-1]
    pull(config, version=2)
    pull(config, version=1)
    assert offline_version() == 2
    clear_cache(CacheFolder(None, 10))
    assert not list(Path(os.environ["OBJDS_CACHE"]).glob("*/offline/*"))
