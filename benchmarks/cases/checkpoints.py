"""Saving and loading a run's state."""

from benchmarks.harness import Harness, Job

_LAYERS = 7
_OBJECTS_PER_LAYER = 9  # of 16 MiB, which is a layer of `checkpoints:training` to within 0.2%
_WAYS = {"objds": "objds", "torch.save": "torch.save and boto3"}


def run(bench: Harness) -> None:
    layers, turns = max(1, round(_LAYERS * bench.scale)), min(3, bench.repeats)
    buckets = {way: bench.buckets.several(turns) for way in (*_WAYS, "bare")}
    urls = [
        bench.buckets.uploads(one, bench.endpoint, layers * _OBJECTS_PER_LAYER) for one in buckets["bare"]
    ]

    def job(action: str, way: str, **options) -> Job:
        options |= {"way": way, "layers": layers}
        return Job(f"{action}, {_WAYS[way]}", "objds", f"checkpoints:{action}", options)

    saving, theirs, puts = bench.measure(
        "s",
        *(job("save", way, buckets=buckets[way]) for way in _WAYS),
        Job("bare parallel PUTs", "limit", "checkpoints:bare_save", {"url_lists": urls}),
        at_most=turns,
    )
    bench.target("saving: of the speed of bare PUTs", 100 * saving.speed_over(puts), "≥", 80, "%")
    bench.target("saving: speed against torch.save and an upload", saving.speed_over(theirs), "≥", 1)
    bench.target("saving: extra memory, of the state's size", 100 * saving.samples[-1]["extra"], "<", 25, "%")

    objects = bench.buckets.downloads(buckets["bare"][0], bench.endpoint)
    loading, theirs, gets = bench.measure(
        "s",
        *(job("load", way, bucket=buckets[way][0]) for way in _WAYS),
        Job("bare parallel GETs", "limit", "checkpoints:bare_load", {"objects": objects}),
    )
    bench.target("loading: of the speed of bare GETs", 100 * loading.speed_over(gets), "≥", 80, "%")
    bench.target("loading: speed against a download and torch.load", loading.speed_over(theirs), "≥", 1)
