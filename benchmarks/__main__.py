"""Runs the benchmarks, and prints each ratio beside its target."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

from benchmarks import peers
from benchmarks.cases import CASES
from benchmarks.contenders import PEERS
from benchmarks.harness import Harness
from benchmarks.results import DEFAULT_PATH, Results, targets_met
from benchmarks.workloads import FASHION_MNIST, WORKLOADS
from tests.support.minio import find_minio


def main() -> int:
    options = _parse_options()
    cases = [CASES[name] for name in options.only if name not in options.skip]
    if options.list:
        print("\n".join(f"{case.name:<18} {case.title}" for case in cases))
        return 0
    if sys.platform != "linux":
        sys.exit("The benchmarks need Linux: they read /proc, and the proxy uses splice.")
    if not find_minio():
        sys.exit("The benchmarks need a minio program on PATH. `make bench` installs one.")

    # So that a kill, like Ctrl-C, stops the server and removes its data.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    results, outcomes = _results_so_far(options), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="objds-", dir=options.scratch)))
        harness = Harness(options, folder.resolve(), stack, any(case.peers for case in cases))
        for case in cases:
            for workload in (name for name in case.workloads if name in ("", *options.workloads)):
                outcomes.append(harness.run(case, workload))
                results.add(outcomes[-1])
                results.save(options.out)

    failed = [f"{outcome.case} {outcome.workload}".strip() for outcome in outcomes if outcome.errors]
    seconds = sum(outcome.seconds for outcome in outcomes)
    print(f"\n{targets_met(outcomes)}, in {seconds:.0f} s. Results: {options.out}")
    if failed:
        print(f"Failed: {', '.join(failed)}.")
    return 1 if failed else 0


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="name the cases and stop")
    add("--only", type=_some_of(CASES), default=list(CASES), help="cases to run, in this order")
    add("--skip", type=_some_of(CASES), default=[], help="cases to leave out")
    add("--workloads", type=_some_of(WORKLOADS), default=list(WORKLOADS), help=",".join(WORKLOADS))
    add(
        "--contenders",
        type=_some_of(["objds", *PEERS]),
        default=list(PEERS),
        help=f"{','.join(PEERS)}; objds and the limits always run, so `objds` means no peers",
    )
    add(
        "--baselines",
        type=lambda text: text.split(","),
        default=[],
        help="git revisions that some cases also run, beside the working tree",
    )
    add("--repeats", type=_positive(int), default=5, help="most samples for a figure (default 5)")
    add("--seconds", type=_positive(float), default=3.0, help="time box for slow contenders (default 3)")
    add("--scale", type=_positive(float), default=1.0, help="share of the full sizes, for a trial run")
    add("--out", type=Path, help="JSON file; cases that it holds and that aren't run again are kept")
    add("--scratch", type=Path, help="where the server's data and the caches go (needs about 20 GB)")
    add("--fashion-mnist", type=Path, default=FASHION_MNIST, help="folder of the train-*.gz files")
    options = parser.parse_args()
    trial_path = DEFAULT_PATH.with_name(f"benchmarks-scale-{options.scale:g}.json")
    options.out = options.out or (DEFAULT_PATH if options.scale == 1 else trial_path)
    return options


def _some_of(known):
    def names(text: str) -> list[str]:
        given = [name.strip() for name in text.split(",")]
        if unknown := [name for name in given if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown {unknown}; choose from {','.join(known)}")
        return given

    return names


def _positive(kind):
    def positive_number(text: str):
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number


def _results_so_far(options: argparse.Namespace) -> Results:
    run = _describe_run(options)
    if not options.out.exists():
        return Results(run)
    earlier = Results.load(options.out)
    if any(earlier.run[key] != run[key] for key in ("machine", "scale")):
        sys.exit(f"{options.out} is from another machine or scale. Remove it, or name another with --out.")
    return Results(run, earlier.outcomes)


def _describe_run(options: argparse.Namespace) -> dict:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = models[0] if models else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    server = subprocess.run([find_minio(), "--version"], capture_output=True, text=True, timeout=60).stdout
    return {
        "machine": f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Linux",
        "scale": options.scale,
        "versions": {
            "Python": platform.python_version(),
            **{name: metadata.version(name) for name in ("objds", "torch", "numpy")},
            "MinIO": server.split()[2],
            **peers.versions(),
        },
    }


if __name__ == "__main__":
    sys.exit(main())
