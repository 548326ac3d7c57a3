import re

import pytest

from tests.support.programs import ROOT, run_python


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights():
    output = run_python(ROOT / "examples/photos.py", "--demo")
    (_, whole), (accuracy, resumed) = re.findall(r"accuracy ([\d.]+), weights (\w+)", output)
    assert whole == resumed and float(accuracy) > 0.9
    assert 25 <= int(re.search(r"resumed at step (\d+)", output)[1]) < 80
