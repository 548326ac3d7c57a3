import io
import re
import sys
import threading

import pytest

from objds import DataSaver, Reader, progress
from objds.torch import DataLoader, Dataset
from tests.support.numbered import save_numbered


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "rank", "asked", "shown"),
    [
        (Terminal, "0", None, True),
        (Terminal, "1", None, False),
        (io.StringIO, "0", None, False),
        (io.StringIO, "1", True, True),
        (Terminal, "0", False, False),
    ],
)
def test_bars_show_on_a_terminal_of_rank_zero(stream, rank, asked, shown, monkeypatch, s3_location):
    config = save_numbered(s3_location, 10, 5)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("RANK", rank)
    with DataSaver(config, progress=asked) as saver:
        saver({"number": [1], "payload": [[0] * 8]})
    Reader(config, progress=asked).prefetch()
    output = sys.stderr.getvalue()
    assert ("Saving numbered" in output, "Fetching numbered" in output) == (shown, shown)


@pytest.mark.parametrize("cold", [True, False])
def test_a_bar_shows_while_a_cold_epoch_waits(cold, monkeypatch, s3_location, proxy):
    dataset = Dataset(save_numbered(s3_location, 100, 10).replace(endpoint=proxy.endpoint))
    if not cold:
        dataset.prefetch()
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    proxy.delay(0.3, path="/shards/")
    assert len(list(DataLoader(dataset, 50, True))) == 2
    for thread in threading.enumerate():
        if thread.name == "objds-progress":
            thread.join(30)
    assert bool(re.search(r"Fetching numbered: [\d.]+kB", sys.stderr.getvalue())) == cold
