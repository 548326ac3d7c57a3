import re

import numpy as np
import pytest

from tests.support.programs import ROOT, run_python


@pytest.mark.slow
def test_sgld_finds_the_posterior(tmp_path):
    output = run_python(ROOT / "examples/sgld.py", cwd=tmp_path)
    *posterior, error = map(float, re.findall(r"-?\d+\.\d+", output))
    assert np.allclose(posterior[:3], [1.5, -2.0, 0.5], atol=0.05)
    assert np.allclose(posterior[3:], 0.5 / 1602**0.5, rtol=0.6)
    assert abs(error - 0.25) < 0.05
    assert "over 401 of 401 rows" in output
