"""Every feature with every other: each combination against its plain counterpart, and against earlier revisions."""

from functools import partial

from benchmarks.cases.labels import NUMPY
from benchmarks.harness import Harness, Job

OF_PLAIN, OF_BASELINE = 70, 90
_COUNTS = {"steps": 240_000, "documents": 50_000}
_MIXED = ["edited", "mix", "mix edited"]
_FEATURES = {
    "rows": [*_MIXED, "nested edited", "weights", "groups", "groups mix edited"],
    "windows": [*_MIXED, "groups"],
    "concat": _MIXED,
    "best_fit": _MIXED,
    "budget": [*_MIXED, "weights", "groups"],
}


def _stored(bench: Harness, table: str) -> dict:
    options = {"bucket": bench.buckets.new(), "count": max(4000, int(_COUNTS[table] * bench.scale))}
    bench.prepare(Job("", "objds", "combinations:store", options | {"table": table}))
    return options


def _compare(
    bench: Harness, stored: dict, unit: str, kind: str, combinations: list[str], base: str = ""
) -> None:
    def job(features: str) -> Job:
        words = f"{base} {features}".split()
        options = stored | {"kind": kind, "features": words}
        return Job(", ".join([kind, *words]), "objds", "combinations:warm", options)

    earlier = bench.at_baselines(job(""))
    plain, *others = bench.measure(unit, job(""), *earlier, *map(job, combinations))
    for old in others[: len(earlier)]:
        bench.target(f"{plain.label}: of {old.label}", 100 * plain.speed_over(old), "≥", OF_BASELINE, "%")
    for one in others[len(earlier) :]:
        bench.target(f"{one.label}: of {plain.label}", 100 * one.speed_over(plain), "≥", OF_PLAIN, "%")


def rows(bench: Harness) -> None:
    compare = partial(_compare, bench, _stored(bench, "steps"))
    compare("rows/s", "rows", _FEATURES["rows"])
    compare("rows/s", "rows", ["mix edited"], base="stream")
    compare("windows/s", "windows", _FEATURES["windows"])


def tokens(bench: Harness) -> None:
    stored = _stored(bench, "documents")
    for kind in ("concat", "best_fit", "budget"):
        _compare(bench, stored, "tokens/s", kind, _FEATURES[kind])


def plain_rows(bench: Harness) -> None:
    job = Job("objds", "objds", "combinations:plain_rows", {"bucket": bench.dataset("objds")})
    earlier = bench.at_baselines(job)
    limit = Job(NUMPY, "limit", "epochs:warm", {"loader": "take"})
    ours, *others, numpy = bench.measure("rows/s", job, *earlier, limit)
    for old in others:
        remark = f"({100 * ours.speed_over(numpy):.0f}% of NumPy, against {100 * old.speed_over(numpy):.0f}%)"
        bench.target(
            f"{ours.label}: of {old.label}", 100 * ours.speed_over(old), "≥", OF_BASELINE, "%", remark
        )


def crops(bench: Harness) -> None:
    place = {"bucket": bench.buckets.new()}
    bench.prepare(Job("", "objds", "crops:store", place | {"count": max(2, int(12 * bench.scale))}))
    ours, *theirs = bench.measure(
        "ms",
        Job("objds", "objds", "crops:ours", place),
        *(
            Job(f"h5py, {one}", "objds", "crops:from_h5py", {"layout": one})
            for one in ("contiguous", "chunked")
        ),
    )
    best = min(theirs, key=lambda one: one.median)
    bench.target("objds: CPU for a box, against h5py", ours.median / best.median, "≤", 1, remark=best.label)


def opening_packs(bench: Harness) -> None:
    place = {"bucket": bench.buckets.new()}
    sizes = {"count": max(4000, int(20_000 * bench.scale)), "shards": max(20, int(400 * bench.scale))}
    bench.prepare(Job("", "objds", "combinations:store_small_shards", place | sizes))
    for method in ("concat", "best_fit"):
        job = Job(f"objds, {method}", "objds", "combinations:opening_packs", place | {"method": method})
        for one in [job, *bench.at_baselines(job)]:
            (found,) = bench.measure("requests", one, at_most=1)
            if one is job:
                first = f"(the first rank: {found.median_of('first'):,.0f})"
                bench.target(f"{job.label}: a further rank", found.median, "≤", 5, " requests", first)
                after = found.median_of("edited")
                bench.target(f"{job.label}: after an edit of another column", after, "≤", 5, " requests")
