"""Inside other people's trainers."""

from benchmarks.harness import Harness, Job

STEPS, PATIENCE = 100_000, 60


def resume(bench: Harness) -> None:
    steps = max(100, int(STEPS * bench.scale))
    options = {"bucket": bench.buckets.new(), "steps": steps}
    bench.prepare(Job("", "objds", "trainers:store", options))
    (ours,) = bench.measure("s", Job(f"objds, step {steps:,}", "objds", "trainers:ours", options))
    label = "A streaming Hugging Face dataset"
    job = Job(label, "limit", "trainers:streaming", {"steps": steps, "patience": PATIENCE})
    (theirs,) = bench.measure("s", job, at_most=1)
    remark = f"({label} had skipped {theirs.median_of('skipped'):,.0f} batches after {theirs.median:.0f} s)"
    bench.target(f"{ours.label}: to the first batch", ours.median, "<", 2, " s", remark)
