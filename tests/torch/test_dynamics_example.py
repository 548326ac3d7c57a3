import re

import pytest

from tests.support.programs import ROOT, aws_variables, run_python


@pytest.mark.slow
def test_the_model_learns_the_dynamics(minio, s3_location):
    url = f"s3://{s3_location['bucket']}/{s3_location.get('prefix', '').strip('/')}/pendulum"
    output = run_python(ROOT / "examples/dynamics.py", url, **aws_variables(minio))
    learned, unchanged = map(float, re.findall(r"test error\D*([\d.]+)", output))
    assert learned < unchanged / 50
