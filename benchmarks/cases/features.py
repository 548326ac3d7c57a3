"""Cases with data of their own."""

from benchmarks.harness import Harness, Job

IMPORT_ROWS = 10**9 // 1024  # Of 1,024 int32 each.


def billion(bench: Harness) -> None:
    options = {"bucket": bench.buckets.new(), "shards": max(100, int(100_000 * bench.scale))}
    bench.prepare(Job("", "objds", "history:make", options))
    job = Job("objds, open and plan a batch", "objds", "history:plan", options, new_process=True)
    (ours,) = bench.measure("s", job, at_most=1)
    bench.target("time to the first batch's plan", ours.median, "<", 0.5, " s")
    bench.target("peak memory of the process, torch included", ours.median_of("peak") / 1e6, "<", 500, " MB")


def ragged(bench: Harness) -> None:
    bucket, rows = bench.buckets.new(), max(256, int(50_000 * bench.scale))
    bench.prepare(Job("", "objds", "ragged:write", {"bucket": bucket, "rows": rows}))
    for padded, ours_label, theirs_label in (
        (True, "objds, pad_collate", "list in memory, pad_sequence"),
        (False, "objds, as lists", "list in memory, as lists"),
    ):
        options = {"rows": rows, "padded": padded}
        ours, theirs = bench.measure(
            "rows/s",
            Job(ours_label, "objds", "ragged:stored", {"bucket": bucket, **options}),
            Job(theirs_label, "limit", "ragged:in_memory", options),
        )
        bench.target(f"{ours.label}: against the list in memory", ours.median / theirs.median, "≥", 1)


def windows(bench: Harness) -> None:
    options = {"log_rows": max(200, int(100_000 * bench.scale))}
    ours, theirs = bench.measure(
        "windows/s",
        Job("objds", "objds", "windows:stored", {"bucket": bench.buckets.new(), **options}),
        Job("h5py, a slice for each item", "limit", "windows:plain_h5py", options),
    )
    bench.target("objds: against h5py", ours.median / theirs.median, "≥", 20)


def sample_log(bench: Harness) -> None:
    options = {"samples": max(4096, int(1_000_000 * bench.scale))}
    ours, theirs = bench.measure(
        "ms",
        Job("objds, one save", "objds", "samplelog:saves", options),
        Job("rewriting a compressed .npz", "limit", "samplelog:rewrite", options),
    )
    bench.target("a save in the epoch's last quarter, against its second", ours.median_of("growth"), "≤", 1.2)
    bench.target("a save, of the time to rewrite the .npz", 100 * ours.median / theirs.median, "≤", 1, "%")


def ingest(bench: Harness) -> None:
    def job_for(workers: int, label: str) -> Job:
        work = {"inputs": 32, "steps": int(3_000_000 * bench.scale), "workers": workers}
        options = {"buckets": bench.buckets.several(bench.repeats), **work}
        return Job(label, "objds", "data_in:ingest", options, new_process=True)

    one, two = bench.measure(
        "s", job_for(1, "objds, one worker"), job_for(2, "objds, two workers"), at_least=1
    )
    bench.target("two workers against one", one.median / two.median, "≥", 1.7)


def import_file(bench: Harness) -> None:
    def job_for(share: float) -> Job:
        path, rows = bench.scratch / f"{share}.h5", max(100, int(IMPORT_ROWS * bench.scale * share))
        bench.prepare(Job("", "objds", "data_in:make_file", {"path": path, "rows": rows}))
        options = {"path": path, "buckets": bench.buckets.several(bench.repeats)}
        label = f"objds, {path.stat().st_size / 1e9:.2g} GB"
        return Job(label, "objds", "data_in:import_file", options, new_process=True)

    (tenth,) = bench.measure("s", job_for(0.1))
    (whole,) = bench.measure("s", job_for(1), at_least=1)
    bench.target("peak memory of the process", whole.samples[-1]["peak"] / 1e6, "<", 600, " MB")
    bench.target("time against a tenth of the input", whole.median / tenth.median, "≤", 12)


def import_table(ending: str, bench: Harness) -> None:
    def job_for(blocks: int) -> Job:
        options = {"path": bench.scratch / f"{blocks}{ending}", "blocks": blocks}
        bench.prepare(Job("", "objds", "tables:make_file", options))
        label = f"objds, {options['path'].stat().st_size / 1e6:,.0f} MB"
        return Job(label, "objds", "tables:imported", options, new_process=True)

    blocks = max(1, int(10 * bench.scale))
    (tenth,) = bench.measure("rows/s", job_for(blocks), at_most=1)
    job = job_for(10 * blocks)
    ways = {
        "table": "pyarrow, into one table",
        "batches": "pyarrow, in batches",
        "written": "pyarrow, and a bare write of the values",
    }
    readers = [
        Job(label, "limit", "tables:read_alone", {"path": job.options["path"], "way": way}, new_process=True)
        for way, label in ways.items()
    ]
    ours, whole, batched, _ = bench.measure("rows/s", job, *readers, at_least=2)
    best = max(whole.median, batched.median)
    bench.target("speed, of pyarrow's faster way to read it", 100 * ours.median / best, "≥", 70, "%")
    growth = ours.samples[0]["peak"] / tenth.samples[0]["peak"]
    bench.target(
        "peak memory against a tenth of the input",
        growth,
        "≤",
        1.2,
        remark=f"({ours.samples[0]['peak'] / 1e6:.0f} MB)",
    )
