"""Cases over a link like a cloud bucket's, at an eighth of the scale so that two cores can carry it."""

from benchmarks import proxy
from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job
from benchmarks.proxy import Link
from benchmarks.workloads import Workload
from tests.support.minio import OwnServer
from tests.support.tls import make_certificates

LINK = Link(delay=0.060, rate=80e6, connection_rate=10e6)
LINK_WITH_STALLS = LINK._replace(slow_share=0.01, slow_delay=1.5)
TOTAL_BYTES = 640e6
SHARD_BYTES = 2 * 2**20
PEER_SHARD_BYTES = 8_000_000
PEER_WORKERS = {"litdata": (4, 16), "mosaic": (4, 16), "lance": (0,)}
INDEX_BATCHES = 100


def _workload(bench: Harness) -> Workload:
    return bench.workload.with_rows(TOTAL_BYTES * bench.scale / bench.workload.row_bytes)


def _shard_size(contender: str) -> dict:
    return {"max_object_size": SHARD_BYTES} if contender == "objds" else {"shard_bytes": PEER_SHARD_BYTES}


def _stored(bench: Harness, contender: str = "objds") -> tuple[Workload, str]:
    workload = _workload(bench)
    return workload, bench.write(contender, workload, **_shard_size(contender))


def _download_seconds(workload: Workload) -> float:
    return workload.total_bytes / LINK.rate


def ranges(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    with bench.through_link(LINK):
        options = {"objects": bench.buckets.downloads(bucket, bench.endpoint)}
        job = Job("plain ranged requests", "limit", "cloud:bare_ranges", options, workload)
        (bare,) = bench.measure("MB/s", job, at_least=1)
    bench.target(f"{bare.label}: of the link", 100 * 1e6 * bare.median / LINK.rate, "≥", 95, "%")


def cold(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    download = _download_seconds(workload)
    copies = {peer: _stored(bench, peer)[1] for peer in PEER_WORKERS if peer in bench.peers}
    with bench.through_link(LINK):
        jobs = (
            Job(label, "objds", "epochs:cold", {"bucket": bucket, "loader": loader}, workload)
            for loader, label in LOADERS.items()
        )
        ours, theirs = bench.measure("s", *jobs, at_least=1), []
        for peer, copy in copies.items():
            objects = bench.buckets.downloads(copy, bench.endpoint)
            for workers in PEER_WORKERS[peer]:
                options = {"bucket": copy, "objects": objects, "limit": 2.3 * download}
                options |= {"workers": workers} if workers else {}
                job = Job(
                    label_of(peer) + f", {workers} workers" * bool(workers),
                    peer,
                    "epochs:cold",
                    options,
                    workload,
                )
                theirs += bench.measure_peers("s", lambda _, job=job: job, among=[peer])
    for one in ours:
        bench.target(f"{one.label}: of the link", share := 100 * download / one.median, "≥", 90, "%")
        # At 90% of the link, nobody can be far ahead.
        bench.against_best_peer(one, theirs, 0.9 if share >= 90 else 2)


def steps(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    download = _download_seconds(workload)
    options, label = {"bucket": bucket, "seconds": download}, LOADERS["objds"]
    with bench.through_link(LINK):
        whole, resumed = bench.measure(
            "s",
            Job(label, "objds", "cloud:steps", options, workload),
            Job(
                f"{label}, 5% of the steps after a resume", "objds", "cloud:resumed_steps", options, workload
            ),
            at_least=1,
        )
    bench.target(f"{label}: time against the download", whole.median / download, "≤", 1.15)
    bench.target(
        f"{label}: 5% of the steps, against the download", whole.median_of("early") / download, "≤", 0.12
    )
    bench.target(f"{resumed.label}, against the download", resumed.median / download, "≤", 0.12)


def write(bench: Harness) -> None:
    workload = _workload(bench)

    def job_for(contender: str) -> Job:
        options = {"buckets": bench.buckets.several(bench.repeats), "rehearsal": bench.buckets.new()}
        return Job(
            label_of(contender), contender, "transfer:write", options | _shard_size(contender), workload
        )

    with bench.through_link(LINK):
        (ours,) = bench.measure("s", job_for("objds"), at_least=1)
        bench.measure_peers("s", job_for, among=PEER_WORKERS)
    bench.target("objds: of the link", 100 * _download_seconds(workload) / ours.median, "≥", 85, "%")


def slow_requests(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    batches = max(2, int(INDEX_BATCHES * bench.scale))
    for loader, label in LOADERS.items():
        found = []
        for link, name in ((LINK, "no slow requests"), (LINK_WITH_STALLS, "1% slow")):
            with bench.through_link(link):
                options = {"bucket": bucket, "loader": loader, "batches": batches}
                job = Job(f"{label}, {name}", "objds", "cloud:index_batches", options, workload)
                found += bench.measure("s", job, at_least=1)
        steady, stalling = found
        bench.target(f"{label}: time against none", stalling.median / steady.median, "≤", 1.4)
        more = 100 * (stalling.median_of("requests") / steady.median_of("requests") - 1)
        bench.target(f"{label}: more requests", more, "≤", 10, "%")


def fetched(part: str, most_percent: float, bench: Harness) -> None:
    workload, bucket = _stored(bench)
    for loader, label in LOADERS.items():
        with bench.through_link(LINK):
            options = {"bucket": bucket, "loader": loader, "part": part}
            (one,) = bench.measure("%", Job(label, "objds", "cloud:fetched", options, workload), at_most=1)
        bench.target(f"{label}: bytes fetched", one.median, "<", most_percent, "%")


def beside_python(work: str, bench: Harness) -> None:
    workload, folder = _workload(bench), bench.scratch / "tls"
    with OwnServer(folder, make_certificates(folder)) as server:
        direct = server.location() | {"endpoint": server.url, "ca_file": str(server.ca_file)}
        if work != "write":
            options = {"bucket": direct, **_shard_size("objds")}
            bench.prepare(Job("", "objds", "transfer:store", options, workload))
        with proxy.delayed(server.endpoint, LINK) as endpoint:
            options = {"bucket": direct | {"endpoint": f"https://{endpoint}"}, "work": work}
            jobs = (
                Job(f"objds, main thread {name}", "objds", "cloud:beside_python", options | busy, workload)
                for name, busy in (("idle", {"busy": False}), ("busy", {"busy": True}))
            )
            idle, busy = bench.measure("s", *jobs, at_least=1)
    bench.target("objds: speed beside a busy main thread", 100 * idle.median / busy.median, "≥", 60, "%")
