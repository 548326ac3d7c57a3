"""A scan's read-ahead goes back to the system, so epochs in index mode don't pile up memory."""

import sys

import pytest

from tests.support.numbered import save_numbered
from tests.support.programs import run_python

PROGRAM = """
import sys, time, psutil, objds

config = objds.DataConfig(endpoint=sys.argv[1], dataset_name="numbered")
for scan in range(7):
    reader = objds.Reader(config, index=True)
    stops = range(0, len(reader) + 1, 32 if scan else len(reader) + 1)
    for start, stop in zip(stops, stops[1:]):
        assert reader[start:stop]["number"][0] == start
    reader[:32]
    reader.close()
    time.sleep(0.05)
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it is glibc's malloc that would keep the memory")
def test_scans_leave_no_memory_behind(tmp_path):
    save_numbered({"endpoint": str(tmp_path)}, 6 * 1024, 1024, width=8 * 1024)
    before, *_, after = map(int, run_python("-c", PROGRAM, str(tmp_path)).split())
    assert after - before < 24 * 2**20
