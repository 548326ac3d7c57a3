"""Cases over a link like a cloud bucket's, at an eighth of the scale so that two cores can carry it."""

from collections.abc import Callable

from benchmarks import proxy
from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job
from benchmarks.proxy import Link
from benchmarks.results import Measurement
from benchmarks.workloads import Workload
from tests.support.minio import OwnServer
from tests.support.tls import make_certificates

LINK = Link(delay=0.060, rate=80e6, connection_rate=10e6)
LINK_WITH_STALLS = LINK._replace(slow_share=0.01, slow_delay=1.5)
INDEX_LINKS = {"no slow requests": LINK, "1% slow": LINK_WITH_STALLS}
TOTAL_BYTES = 640e6
SHARD_BYTES = 2 * 2**20
PEER_SHARD_BYTES = 8_000_000
PEER_WORKERS = (2, 4, 8, 16, 32)
FIRST_WORKERS = 16
PEERS = ("litdata", "mosaic", "lance")
PEER_PATIENCE = 2.3
"""A peer's epoch is cut short after this many times the download."""
INDEX_BATCHES = 100


def _workload(bench: Harness) -> Workload:
    return bench.workload.with_rows(TOTAL_BYTES * bench.scale / bench.workload.row_bytes)


def _shard_size(contender: str) -> dict:
    return {"max_object_size": SHARD_BYTES} if contender == "objds" else {"shard_bytes": PEER_SHARD_BYTES}


def _stored(bench: Harness, contender: str = "objds") -> tuple[Workload, str]:
    workload = _workload(bench)
    return workload, bench.dataset(contender, workload, **_shard_size(contender))


def _download_seconds(workload: Workload) -> float:
    return workload.total_bytes / LINK.rate


def _pace(run: Measurement) -> float:
    """Seconds for the whole, also of a run that was cut short."""
    return run.median / (run.median_of("share") if run.cut_short else 1)


def _at_its_best(
    bench: Harness, peer: str, function: str, options_for: Callable[[str], dict]
) -> list[Measurement]:
    """A peer's fastest run, if any. It tries numbers of workers until half and twice the best number were slower."""
    runs: dict[int, Measurement] = {}
    untried = [FIRST_WORKERS]
    while untried:
        options = options_for(peer) | {"workers": (workers := untried[0])}
        if "limit" in options:  # A run that is behind the best one needn't finish.
            options["limit"] = min([options["limit"], *(one.median for one in runs.values())])
        job = Job(f"{label_of(peer)}, {workers} workers", peer, function, options, _workload(bench))
        if not (found := bench.measure_peers("s", lambda _, job=job: job, [peer], at_most=1)):
            return []
        runs[workers] = found[0]
        best = min(runs, key=lambda one: (runs[one].cut_short, _pace(runs[one])))
        untried = [one for one in (best // 2, best * 2) if one in PEER_WORKERS and one not in runs]
    return [runs[best]]


def _peers_at_their_best(
    bench: Harness, function: str, options_for: Callable[[str], dict]
) -> list[Measurement]:
    """For use inside `through_link`."""
    return [
        one
        for peer in PEERS
        if peer in bench.peers
        for one in _at_its_best(bench, peer, function, options_for)
    ]


def _peers_epochs(bench: Harness, function: str, **options: float) -> list[Measurement]:
    copies = {peer: _stored(bench, peer)[1] for peer in PEERS if peer in bench.peers}
    options["limit"] = PEER_PATIENCE * _download_seconds(_workload(bench))

    def options_for(peer: str) -> dict:
        return options | {
            "bucket": copies[peer],
            "objects": bench.buckets.downloads(copies[peer], bench.endpoint),
        }

    return _peers_at_their_best(bench, function, options_for)


def ranges(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    with bench.through_link(LINK):
        options = {"objects": bench.buckets.downloads(bucket, bench.endpoint)}
        job = Job("plain ranged requests", "limit", "cloud:bare_ranges", options, workload)
        (bare,) = bench.measure("MB/s", job, at_least=1)
    bench.show(f"{bare.label}: of the link", 100 * 1e6 * bare.median / LINK.rate, "%")


def cold(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    download = _download_seconds(workload)
    with bench.through_link(LINK):
        jobs = (
            Job(label, "objds", "epochs:cold", {"bucket": bucket, "loader": loader}, workload)
            for loader, label in LOADERS.items()
        )
        own, stock = bench.measure("s", *jobs, at_least=1)
        theirs = _peers_epochs(bench, "epochs:cold")
    bench.target(f"{own.label}: of the link", 100 * download / own.median, "≥", 90, "%")
    bench.show(f"{stock.label}: of the link", 100 * download / stock.median, "%")
    bench.against_best_peer(own, theirs)


def steps(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    download = _download_seconds(workload)
    options, label = {"bucket": bucket, "seconds": download}, LOADERS["objds"]
    with bench.through_link(LINK):
        whole, resumed = bench.measure(
            "s",
            Job(label, "objds", "cloud:steps", options | {"loader": "objds"}, workload),
            Job(
                f"{label}, 5% of the steps after a resume", "objds", "cloud:resumed_steps", options, workload
            ),
            at_least=1,
        )
        theirs = _peers_epochs(bench, "cloud:steps", seconds=download)
    for one in (whole, *theirs):
        bench.show(f"{one.label}: the accelerator is busy for", 100 * one.median_of("busy"), "%")
    bench.target(f"{label}: time against the download", whole.median / download, "≤", 1.15)
    early, after = whole.median_of("early") / download, resumed.median / download
    remark = f"({early:.2f} from the start, {after:.2f} after a resume)"
    bench.target(
        f"{label}: 5% of the steps, against the download", max(early, after), "≤", 0.12, remark=remark
    )
    bench.against_best_peer(whole, theirs)


def write(bench: Harness) -> None:
    workload = _workload(bench)

    def options_for(contender: str) -> dict:
        buckets = {"buckets": bench.buckets.several(bench.repeats), "rehearsal": bench.buckets.new()}
        # Lance writes one file at a time, so it is quickest with a single file in parallel parts.
        return buckets | ({} if contender == "lance" else _shard_size(contender))

    with bench.through_link(LINK):
        job = Job("objds", "objds", "transfer:write", options_for("objds"), workload)
        (ours,) = bench.measure("s", job, at_least=1)
        theirs = _peers_at_their_best(bench, "transfer:write", options_for)
    bench.target("objds: of the link", 100 * _download_seconds(workload) / ours.median, "≥", 85, "%")
    bench.against_best_peer(ours, theirs)


def slow_requests(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    batches = max(2, int(INDEX_BATCHES * bench.scale))
    found = []
    for name, link in INDEX_LINKS.items():
        with bench.through_link(link):
            options = {"bucket": bucket, "loader": "objds", "batches": batches}
            job = Job(f"objds, {name}", "objds", "cloud:index_batches", options, workload)
            found += bench.measure("s", job, at_least=1)
    steady, stalling = found
    bench.target("objds: time against none", stalling.median / steady.median, "≤", 1.4)
    more = 100 * (stalling.median_of("requests") / steady.median_of("requests") - 1)
    bench.target("objds: more requests", more, "≤", 10, "%")
    theirs = _of_lance(bench, "s", "cloud:random_batches", {"batches": batches}, INDEX_LINKS)
    for ours, lance in zip(found, theirs, strict=False):
        bench.against_best_peer(ours, [lance])


def fetched(part: str, most_percent: float, bench: Harness) -> None:
    workload, bucket = _stored(bench)
    with bench.through_link(LINK):
        options = {"bucket": bucket, "part": part}
        jobs = (
            Job(label, "objds", "cloud:fetched", options | {"loader": loader}, workload)
            for loader, label in LOADERS.items()
        )
        own, stock = bench.measure("%", *jobs, at_most=1)
    bench.target(f"{own.label}: bytes fetched", own.median, "<", most_percent, "%")
    for other in (stock, *_of_lance(bench, "%", "cloud:fetched", {"part": part}, {"from the bucket": LINK})):
        bench.show(f"{other.label}: bytes fetched", other.median, "%")


def _of_lance(
    bench: Harness, unit: str, function: str, options: dict, links: dict[str, Link]
) -> list[Measurement]:
    """A measurement for each link, if Lance runs. The other peers fetch only whole shards."""
    found = []
    if "lance" in bench.peers:
        workload, bucket = _stored(bench, "lance")
        for name, link in links.items():
            with bench.through_link(link):
                job = Job(f"Lance, {name}", "lance", function, options | {"bucket": bucket}, workload)
                found += bench.measure(unit, job, at_most=1)
    return found


def small_cache(bench: Harness) -> None:
    workload, bucket = _stored(bench)
    with bench.through_link(LINK):
        options = {"bucket": bucket, "source": "rows", "cache_share": 0.02}
        (one,) = bench.measure(
            "times", Job(LOADERS["objds"], "objds", "nodes:download", options, workload), at_most=1
        )
    bench.target(f"{one.label}: downloaded, against the dataset", one.median, "≤", 1.2)


def beside_python(bench: Harness) -> None:
    workload, folder = _workload(bench), bench.scratch / "tls"
    with OwnServer(folder, make_certificates(folder)) as server:
        direct = server.location() | {"endpoint": server.url, "ca_file": str(server.ca_file)}
        bench.prepare(
            Job("", "objds", "transfer:store", {"bucket": direct, **_shard_size("objds")}, workload)
        )
        with proxy.delayed(server.endpoint, LINK) as endpoint:
            options = {"bucket": direct | {"endpoint": f"https://{endpoint}"}}
            jobs = (
                Job(f"objds, main thread {name}", "objds", "cloud:beside_python", options | busy, workload)
                for name, busy in (("idle", {"busy": False}), ("busy", {"busy": True}))
            )
            idle, busy = bench.measure("s", *jobs, at_least=1)
    bench.target("objds: speed beside a busy main thread", 100 * idle.median / busy.median, "≥", 60, "%")
