"""A seeded sample of the fault sweep. `make sweep` sets OBJDS_SWEEP=all, which runs every case."""

import os
import random
import traceback

import pytest

from tests.faults.operations import OPERATIONS
from tests.faults.sweep import Sweep

EVERY_CASE = os.environ.get("OBJDS_SWEEP") == "all"
SAMPLE = 6


@pytest.mark.slow
@pytest.mark.timeout(1200 if EVERY_CASE else 240)
@pytest.mark.filterwarnings("ignore:write_id .* is already published")  # When a killed one is run again.
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_promise_holds(minio, tmp_path, name):
    sweep = Sweep(OPERATIONS[name], minio, tmp_path)
    cases = sorted(sweep.cases())
    if not EVERY_CASE:
        cases = random.Random(name).sample(cases, SAMPLE)
    struck, failures = 0, []
    for fault, point in cases:
        try:
            struck += sweep.run(fault, point)
        except Exception:
            failures.append(f"{fault} at {point}:\n{traceback.format_exc(limit=-2)}")
    print(f"\n{name}: {len(cases)} cases, {struck} struck and held, {len(failures)} failed")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert struck > len(cases) / 2, "its requests differ from run to run, so the faults miss them"
