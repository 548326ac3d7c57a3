import pytest

from tests.support.programs import ROOT, run_python


@pytest.mark.slow
def test_the_example_finds_plots_and_fixes_the_planted_errors(tmp_path):
    output = run_python(ROOT / "examples/mislabelled.py", cwd=tmp_path)
    assert int(output.partition(" of the 90 rows")[0].split()[-1]) >= 80
    assert int(output.partition("90 in version 1, and ")[2].split()[0]) <= 20
    assert (tmp_path / "mislabelled.png").read_bytes().startswith(b"\x89PNG")
