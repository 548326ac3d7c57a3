"""Documents packed into sequences, and batched under a budget of tokens."""

from functools import partial

from benchmarks.harness import Harness, Job

_METHODS = "concat", "best_fit"


def _stored(bench: Harness) -> dict:
    options = {"bucket": bench.buckets.new(), "count": max(2000, int(50_000 * bench.scale))}
    bench.prepare(Job("", "objds", "packs:write", options))
    return options


def warm(bench: Harness) -> None:
    options = _stored(bench)
    count = {"count": options["count"]}
    *packers, budget, limit = bench.measure(
        "tokens/s",
        *(
            Job(f"objds, {one}", "objds", "packs:warm", options | {"method": one})
            for one in (*_METHODS, "max_tokens")
        ),
        Job("NumPy, from ready-packed rows", "limit", "packs_in_memory:ready_packed", count),
    )
    for method, ours in zip(_METHODS, packers, strict=True):
        bench.target(f"{ours.label}: of NumPy's speed", 100 * ours.median / limit.median, "≥", 50, "%")
        job = partial(
            Job, f"Grain, {method}", function="packs_in_memory:peer", options=count | {"method": method}
        )
        bench.against_best_peer(ours, bench.measure_peers("tokens/s", job, ("grain",)), 5)
    bench.target(f"{packers[1].label}: padding", packers[1].median_of("padding"), "<", 1, "%")
    bench.target(f"{budget.label}: padding", budget.median_of("padding"), "<", 5, "%")


def hundred_million(bench: Harness) -> None:
    place = {"bucket": _stored(bench)["bucket"]}
    bench.prepare(Job("", "objds", "packs:repeat_shards", place | {"count": int(10**8 * bench.scale**2)}))
    for method, when in (("concat", ""), ("best_fit", ", planning"), ("best_fit", ", planned")):
        job = Job(
            f"objds, {method}{when}", "objds", "packs:opening", place | {"method": method}, new_process=True
        )
        (ours,) = bench.measure("s", job, at_most=1)
        bench.target(
            f"{ours.label}: peak memory, torch included", ours.median_of("peak") / 1e6, "<", 1000, " MB"
        )
        if when != ", planning":
            bench.target(f"{ours.label}: opening", ours.median, "<", 10, " s")
            bench.target(f"{ours.label}: resuming at step 10^8", ours.median_of("resuming"), "<", 1, " s")
