import re

import pytest

from tests.support.programs import ROOT, run_python


@pytest.mark.slow
def test_the_example_learns_from_linked_simulations(tmp_path):
    output = run_python(ROOT / "examples/simulations.py", cwd=tmp_path)
    learned, unchanged = map(float, re.findall(r"test error.* ([\d.]+)", output))
    assert "480 time steps in 20 trajectories" in output and learned < unchanged / 10


@pytest.mark.slow
def test_the_example_forecasts_from_a_linked_store(tmp_path):
    output = run_python(ROOT / "examples/forecast.py", cwd=tmp_path)
    learned, unchanged = map(float, re.findall(r"([\d.]+) K", output))
    assert learned < unchanged / 3
