import re

import pytest

from tests.support.programs import ROOT, run_python


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_policy():
    output = run_python(ROOT / "examples/robots.py", "--demo")
    assert "resumed at step" in output and "bit for bit" in output
    learned, still = map(float, re.search(r"error ([\d.]+), of standing still ([\d.]+)", output).groups())
    assert learned < still / 3
