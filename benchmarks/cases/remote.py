"""Cases that wait for the server."""

import math

from benchmarks import bare
from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job
from benchmarks.processes import JobFailed
from tests.support.clouds import azurite
from tests.support.servers import find_program

FIRST_BATCH_BYTES = 2e9


def _bare_job(bench: Harness, label: str, function: str, bucket: str) -> Job:
    return Job(label, "limit", function, {"objects": bench.buckets.downloads(bucket, bench.endpoint)})


def write(bench: Harness) -> None:
    written = {}

    def job_for(contender: str) -> Job:
        written[contender] = bench.buckets.several(bench.repeats)
        options = {"buckets": written[contender], "rehearsal": bench.buckets.new()}
        return Job(label_of(contender), contender, "transfer:write", options)

    workload = bench.workload
    count = math.ceil(workload.rows * workload.row_bytes / bare.OBJECT_BYTES)

    def bare_job(label: str, **options) -> Job:
        buckets = bench.buckets.several(bench.repeats)
        urls = [bench.buckets.uploads(one, bench.endpoint, count) for one in buckets]
        return Job(label, "limit", "transfer:bare_upload", {"url_lists": urls, **options})

    ours, limit, _ = bench.measure(
        "s",
        job_for("objds"),
        bare_job("bare parallel PUTs"),
        bare_job("the same with a CRC32, as ours have", checked=True),
        at_least=2,
    )
    theirs = bench.measure_peers("s", job_for)
    for one in (ours, *theirs):
        bench.adopt(one.contender, written[one.contender][0])
    if workload.name != "small":
        bench.target("objds: of the speed of bare PUTs", 100 * limit.median / ours.median, "≥", 85, "%")
    bench.against_best_peer(ours, theirs, 1)


def cold(bench: Harness) -> None:
    def peer_job(peer: str) -> Job:
        bucket = bench.dataset(peer)
        objects = bench.buckets.downloads(bucket, bench.endpoint)
        return Job(label_of(peer), peer, "epochs:cold", {"bucket": bucket, "objects": objects})

    bucket = bench.dataset("objds")
    *ours, download = bench.measure(
        "s",
        *(
            Job(label, "objds", "epochs:cold", {"bucket": bucket, "loader": loader, "then_warm": True})
            for loader, label in LOADERS.items()
        ),
        _bare_job(bench, "bare parallel download", "transfer:bare_download", bucket),
    )
    theirs = bench.measure_peers("s", peer_job)
    for one in ours:
        limit = download.median + one.median_of("warm")
        bench.target(f"{one.label}: time against a download and a warm epoch", one.median / limit, "≤", 1.3)
        bench.against_best_peer(one, theirs, 2)


def cold_azure(bench: Harness) -> None:
    if not find_program("azurite-blob"):
        raise JobFailed("This case needs Azurite. `make bench` installs it with npm.")
    (folder := bench.scratch / "azurite").mkdir()
    with azurite(folder) as place:
        bench.prepare(Job("", "objds", "transfer:store", {"bucket": place}))
        *ours, download = bench.measure(
            "s",
            *(
                Job(label, "objds", "epochs:cold", {"bucket": place, "loader": loader, "then_warm": True})
                for loader, label in LOADERS.items()
            ),
            Job("the SDK's parallel download", "limit", "azure:sdk_download", {"place": place}),
        )
    for one in ours:
        limit = download.median + one.median_of("warm")
        bench.target(f"{one.label}: time against a download and a warm epoch", one.median / limit, "≤", 1.5)


def _index_job(bench: Harness, function: str):
    return lambda name: Job(label_of(name), name, function, {"bucket": bench.dataset(name)})


def row(bench: Harness) -> None:
    job_for = _index_job(bench, "remote:row")
    limit_job = _bare_job(bench, "one bare ranged GET", "remote:bare_row", bench.dataset("objds"))
    ours, limit = bench.measure("ms", job_for("objds"), limit_job)
    theirs = bench.measure_peers("ms", job_for, among=("litdata", "lance", "matorage"))
    bench.against_best_peer(ours, theirs, 1)
    bound = 1.3 if bench.delayed else 2.5
    bench.target("objds: time against one bare GET", ours.median / limit.median, "≤", bound)


def batch(bench: Harness) -> None:
    job_for = _index_job(bench, "remote:batch")
    (ours,) = bench.measure("ms", job_for("objds"))
    theirs = bench.measure_peers("ms", job_for, among=("lance",))
    bench.against_best_peer(ours, theirs, 1)


def scan(bench: Harness) -> None:
    bucket = bench.dataset("objds")
    ours, limit = bench.measure(
        "MB/s",
        Job(LOADERS["objds"], "objds", "epochs:scan", {"bucket": bucket, "loader": "objds"}),
        _bare_job(bench, "bare parallel download", "transfer:bare_scan", bucket),
        at_least=2,
    )
    bench.target(f"{ours.label}: of a bare download", 100 * ours.median / limit.median, "≥", 90, "%")


def waiting(bench: Harness) -> None:
    job = Job(
        LOADERS["objds"], "objds", "epochs:waiting", {"bucket": bench.dataset("objds"), "loader": "objds"}
    )
    (ours,) = bench.measure("%", job, at_least=2)
    bench.target(f"{ours.label}: time spent waiting after ten steps", ours.median, "<", 2, "%")


def first_batch(bench: Harness) -> None:
    workload = bench.workload.with_rows(FIRST_BATCH_BYTES * bench.scale / bench.workload.row_bytes)
    bucket = bench.write("objds", workload)
    # Not in turns: the downloads that a first batch starts may outlast it.
    limit_job = _bare_job(bench, "bare parallel download", "transfer:bare_download", bucket)
    (download,) = bench.measure("s", limit_job, at_least=1)
    job = Job(
        LOADERS["objds"], "objds", "epochs:first_batch", {"bucket": bucket, "loader": "objds"}, workload
    )
    (ours,) = bench.measure("s", job)
    bench.target(f"{ours.label}: of the download's time", 100 * ours.median / download.median, "<", 25, "%")
