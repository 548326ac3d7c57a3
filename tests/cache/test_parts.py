"""A download never removes or publishes another's partial file."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from objds.cache import folder
from objds.cache.folder import CacheFolder
from objds.cache.lease import Item, Lease, Outcome
from objds.errors import ClosedError
from objds.format.digest import digest_of

ITEM = Item("shard.h5", [(4, digest_of([b"rows"]))])


def lease_in(root):
    return Lease(CacheFolder(str(root), 10), "0" * 32, None, keep=False)


def test_a_download_that_outlasts_its_reader_spares_the_next_readers_part(tmp_path):
    old = lease_in(tmp_path)
    part = Path(old.path(ITEM) + ".part")

    def fetch():
        old.release()
        part.parent.mkdir(parents=True)
        part.write_bytes(b"ro")
        yield b"rows"

    with pytest.raises(ClosedError):
        old.ensure(ITEM, fetch, True)
    assert part.read_bytes() == b"ro"


def test_a_part_that_was_replaced_is_not_published(tmp_path):
    lease = lease_in(tmp_path)

    def fetch():
        for part in list(Path(lease.path(ITEM)).parent.glob("*.part")):
            part.unlink()
            part.write_bytes(b"ro\0\0")
        yield b"rows"

    assert lease.ensure(ITEM, fetch, True) is Outcome.BUSY
    assert lease.ensure(ITEM, lambda: [b"rows"], True) is Outcome.READY
    assert Path(lease.path(ITEM)).read_bytes() == b"rows"
    lease.release()


def test_a_download_is_mapped_where_stat_and_fstat_disagree_on_ctime(tmp_path, monkeypatch):
    """As on Windows from Python 3.12, where stat gives the time of creation."""
    real = os.fstat

    def fstat(descriptor):
        status = real(descriptor)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ctime_ns": status.st_ctime_ns + 1})

    monkeypatch.setattr(folder, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "fstat", fstat)
    lease = lease_in(tmp_path)
    assert lease.ensure(ITEM, lambda: [b"rows"], True) is Outcome.READY
    assert lease.map(ITEM).tail(4) == b"rows"
