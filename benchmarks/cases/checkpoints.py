"""Saving and loading a run's state."""

from benchmarks.harness import Harness, Job

_LAYERS = 7
_WAYS = {"objds": "objds", "torch.save": "torch.save and boto3"}


def run(bench: Harness) -> None:
    layers = max(1, round(_LAYERS * bench.scale))
    options = {way: {"way": way, "layers": layers, "bucket": bench.buckets.new()} for way in _WAYS}
    for action in ("save", "load"):
        jobs = (
            Job(f"{label}, {action}", "objds", f"checkpoints:{action}", options[way])
            for way, label in _WAYS.items()
        )
        ours, *theirs = bench.measure("s", *jobs, at_least=2)
        bench.against_best_peer(ours, theirs)
