"""Rows whose pages are no longer in memory."""

import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from objds import Reader
from tests.support.numbered import payload, save_numbered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts the disk's reads")


@pytest.mark.slow
def test_evicted_rows_cost_little_more_than_their_own_bytes(folder_location):
    config = save_numbered(folder_location, 8000, 2000, width=8184)
    reader, random = Reader(config), np.random.default_rng(0)
    reader.prefetch()
    mapped = reader.view.storage.files().mapped

    def evict():
        mapped.drop_where(lambda _: True)
        for path in Path(config.url).glob("shards/*"):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def disk_bytes(rows):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        assert (reader[rows]["payload"] == payload(rows, 8184)).all()
        return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)

    evict()
    if not disk_bytes(random.permutation(8000)[:256]):
        pytest.skip("the temporary folder is in memory")
    evict()
    reader[::2000]
    rows = random.permutation(8000)[:500]
    assert disk_bytes(rows) <= 2 * 500 * 8192
    for _ in range(10):
        disk_bytes(rows)
    assert not mapped.paging.is_on
