"""Every feature with every other: each combination against its plain counterpart, and against earlier revisions."""

from benchmarks.harness import Harness, Job

OF_PLAIN = 70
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


def _compare(bench: Harness, stored: dict, unit: str, *kinds: str) -> None:
    """The target is for the slowest combination of any of the `kinds`."""

    def job(kind: str, features: str = "") -> Job:
        options = stored | {"kind": kind, "features": features.split()}
        return Job(", ".join([kind, *features.split()]), "objds", "combinations:warm", options)

    shares = {}
    for kind in kinds:
        combined = [job(kind, features) for features in _FEATURES[kind]]
        plain, *others = bench.measure(unit, job(kind), *combined, *bench.at_baselines(job(kind)))
        bench.against_baselines(plain, others)
        shares |= {one.label: 100 * one.speed_over(plain) for one in others[: len(combined)]}
    slowest = min(shares, key=shares.get)
    what = f"{' and '.join(kinds)}: the slowest combination, of plain"
    bench.target(what, shares[slowest], "≥", OF_PLAIN, "%", f"({slowest})")


def rows(bench: Harness) -> None:
    stored = _stored(bench, "steps")
    _compare(bench, stored, "rows/s", "rows")
    _compare(bench, stored, "windows/s", "windows")


def tokens(bench: Harness) -> None:
    stored = _stored(bench, "documents")
    _compare(bench, stored, "tokens/s", "concat", "best_fit")
    _compare(bench, stored, "tokens/s", "budget")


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
