"""Both ways to c-blosc read each other's blocks and python-blosc's, and refuse damaged ones."""

import blosc as python_blosc
import numpy as np
import pytest

from objds.format import blosc
from objds.format.codecs import BLOSC_LIBRARIES

BLOCK = np.arange(40_000, dtype="<i4").view(np.uint8)


@pytest.fixture(params=["ctypes", "numcodecs"], autouse=True)
def _way(request, monkeypatch):
    if request.param == "numcodecs":
        monkeypatch.setattr(blosc, "c_library", lambda: None)


@pytest.mark.parametrize("compressor", BLOSC_LIBRARIES)
@pytest.mark.parametrize("block", [BLOCK, np.random.default_rng(0).integers(0, 256, 64, np.uint8)])
def test_a_round_trip(compressor, block):
    assert python_blosc.decompress(blosc.compress(block, 4, 5, compressor)) == block.tobytes()
    theirs = python_blosc.compress(block.data, 4, 5, cname=compressor)
    assert bytes(blosc.decompress(theirs, len(block))) == block.tobytes()


def test_a_damaged_block_is_refused():
    stored = blosc.compress(BLOCK, 4, 5, "zstd")
    for damaged in (b"", stored[:9], stored[:-1], stored[:16] + b"\xff" * (len(stored) - 16)):
        with pytest.raises(ValueError, match=r"blosc data|stated"):
            blosc.decompress(damaged, len(BLOCK))
