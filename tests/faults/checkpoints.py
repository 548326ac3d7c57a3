"""The sweep's operations on a run's checkpoints, to which the second writer saves too."""

import torch

import objds.torch.checkpoints.loading
import objds.torch.checkpoints.saving  # noqa: F401  Loaded here once, and not by each forked process.
from objds.maintain.verify import verify_dataset
from tests.faults.sweep import Operation
from tests.support.checkpoints import frozen, noise, run_at

RIVAL = 100
BASE = noise(0, 2**20)  # Large enough for an object of its own, which all steps share.


def state_of(step):
    return {"base": BASE, "own": noise(step), "step": step}


def sound_steps(scene):
    """Each of them reads back exactly, and `verify` passes."""
    run = run_at(scene.location)
    for step in (steps := run.steps):
        assert frozen(run.read(step=step)) == frozen(state_of(step))
    assert not steps or verify_dataset(run.config.store()).faults == []
    return steps


class FirstSave(Operation):
    before = ()

    def prepare(self, scene):
        pass

    def arrange(self, scene, proxy):
        for step in self.before:
            run_at(scene.location, single_writer=True).save(step, state_of(step))

    def contend(self, scene):
        run_at(scene.location, single_writer=True).save(RIVAL, state_of(RIVAL))

    def run(self, scene):
        run_at(scene.location, keep=2).save(3, state_of(3))

    def finished(self, scene, result):
        steps = sound_steps(scene)
        assert [step for step in steps if step != RIVAL][-1] == 3 and 1 not in steps

    def killed(self, scene):
        assert len(sound_steps(scene)) >= len(self.before)
        super().killed(scene)


class Save(FirstSave):
    """It shares an object with the checkpoints before it, and frees the oldest."""

    before = (1, 2)


class Load(Save):
    """The second writer frees the checkpoint that it is loading."""

    def contend(self, scene):
        run_at(scene.location, keep=1, single_writer=True).save(RIVAL, state_of(RIVAL))

    def run(self, scene):
        state = {"base": torch.empty(len(BASE)), "own": None, "step": None}
        return run_at(scene.location).load(state), frozen(state)

    def finished(self, scene, result):
        step, state = result
        assert step in (2, RIVAL) and state == frozen(state_of(step))
        sound_steps(scene)

    def killed(self, scene):
        self.finished(scene, self.run(scene))
