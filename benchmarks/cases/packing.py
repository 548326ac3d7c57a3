"""Documents packed into sequences."""

from functools import partial

from benchmarks.harness import Harness, Job


def warm(bench: Harness) -> None:
    place, count = {"bucket": bench.buckets.new()}, {"count": max(2000, int(50_000 * bench.scale))}
    bench.prepare(Job("", "objds", "packs:write", place | count))
    for method in ("concat", "best_fit"):
        options = count | {"method": method}
        (ours,) = bench.measure("tokens/s", Job(f"objds, {method}", "objds", "packs:warm", place | options))
        job = partial(Job, f"Grain, {method}", function="packs_in_memory:peer", options=options)
        bench.against_best_peer(ours, bench.measure_peers("tokens/s", job, ("grain",), at_most=2))
