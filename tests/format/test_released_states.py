"""Every kind of state that e5f12ec saved resumes with the very batches that it gave."""

import json

import numpy as np
import pytest

from tests.format.e5f12ec.files import recorded, unpacked_store
from tests.format.e5f12ec.states import CASES, DRAWN, ONE, SCENARIOS, runs

pytestmark = pytest.mark.filterwarnings("ignore::objds.ObjdsWarning")
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * (case.through == "jax")) for name, case in CASES.items()
]

# A source that the state doesn't know starts afresh, in today's order. Its rows are numbered from 2000.
WITH_NEWCOMER = "mix, resumed with another source"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return unpacked_store(tmp_path_factory.mktemp("released"))


def assert_same(batches, expected, ignored=(), name=None):
    assert len(batches) == len(expected)
    for step, pair in enumerate(zip(batches, expected, strict=True)):
        ours, theirs = ({key: one[key] for key in one if key not in ignored} for one in pair)
        for one in (ours, theirs) if name == WITH_NEWCOMER else ():
            one["number"] = [min(number, 2000) for number in one["number"]]
        if "photo" in theirs:  # Other versions of OpenCV may round differently.
            np.testing.assert_allclose(ours.pop("photo"), theirs.pop("photo"), atol=2)
        assert ours == theirs, f"step {step} after the resume"


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=[pytest.mark.slow] * (name != "one rank")) for name in SCENARIOS]
)
@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_with_the_same_rows_and_random_draws(store, name, scenario):
    saved = recorded("states")[name][scenario]
    for run, expected in zip(runs(store, CASES[name], SCENARIOS[scenario][1]), saved["batches"], strict=True):
        assert_same(run.load(saved["state"]).take(len(expected)), expected, name=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_without_augmentation_is_saved_and_resumed_again(store, name):
    saved = recorded("states")[name]["one rank"]
    state, (expected,), taken = saved["state"], saved["batches"], []
    for steps in (2, len(expected) - 4, 2):  # The third leg begins in the next epoch.
        (run,) = runs(store, CASES[name], ONE, augmented=False)
        taken += run.load(state).take(steps)
        state = json.loads(json.dumps(run.stateful.state_dict()))
    assert_same(taken, expected, DRAWN, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["windows, cropped", "mix, schedule"])
def test_it_resumes_with_workers(store, name):
    saved = recorded("states")[name]["one rank"]
    (run,), (expected,) = runs(store, CASES[name], ONE, num_workers=2), saved["batches"]
    assert_same(run.load(saved["state"]).take(len(expected)), expected)
