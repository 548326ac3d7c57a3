"""Saving and loading a run's state."""

from benchmarks.harness import Harness, Job

_LAYERS = 7
_OBJECTS_PER_LAYER = 9  # of 16 MiB, which is a layer of `checkpoints:training` to within 0.2%
_WAYS = {"objds": "objds", "torch.save": "torch.save and boto3"}


def run(bench: Harness) -> None:
    layers = max(1, round(_LAYERS * bench.scale))
    buckets = {way: bench.buckets.new() for way in (*_WAYS, "bare")}
    urls = bench.buckets.uploads(buckets["bare"], bench.endpoint, layers * _OBJECTS_PER_LAYER)

    def job(action: str, way: str, **options) -> Job:
        options |= {"way": way, "layers": layers, "bucket": buckets[way]}
        return Job(f"{action}, {_WAYS[way]}", "objds", f"checkpoints:{action}", options)

    saving, puts, theirs = bench.measure(
        "s",
        job("save", "objds"),
        Job(
            "bare parallel PUTs", "limit", "checkpoints:bare_save", {"bucket": buckets["bare"], "urls": urls}
        ),
        job("save", "torch.save"),
    )
    bench.target("saving: of the speed of bare PUTs", 100 * saving.speed_over(puts), "≥", 80, "%")
    bench.target("saving: speed against torch.save and an upload", saving.speed_over(theirs), "≥", 1)
    bench.target("saving: extra memory, of the state's size", 100 * saving.samples[-1]["extra"], "<", 25, "%")

    objects = bench.buckets.downloads(buckets["bare"], bench.endpoint)
    loading, gets, theirs = bench.measure(
        "s",
        job("load", "objds", again=True),
        Job("bare parallel GETs", "limit", "checkpoints:bare_load", {"objects": objects}),
        job("load", "torch.save", again=False),
    )
    for where, seconds in (("in place", loading.median_of("again")), ("a fresh optimizer", loading.median)):
        bench.target(f"loading {where}: of the speed of bare GETs", 100 * gets.median / seconds, "≥", 80, "%")
    bench.target("loading: speed against a download and torch.load", loading.speed_over(theirs), "≥", 1)
