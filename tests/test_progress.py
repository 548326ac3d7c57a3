import io
import sys

import pytest

from objds import DataSaver, Reader, progress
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
