"""What a case works with: the server, the contenders' processes, and the record of what it finds."""

import os
import shutil
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from benchmarks import peers, proxy, workloads
from benchmarks.buckets import Buckets
from benchmarks.contenders import CONTENDERS, PEERS, STORING_PEERS
from benchmarks.processes import JobFailed, RunningJob, Worker, checkout
from benchmarks.results import TIMES, Finding, Measurement, Outcome
from benchmarks.setting import Setting
from benchmarks.workloads import WORKLOADS, Workload
from tests.support.minio import OwnServer

LATENCY = 0.020


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    run: Callable[["Harness"], None]
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    """Those that it takes; `("",)` if it brings its own data."""
    delayed: bool = False
    """Whether requests go through the proxy."""
    peers: bool = False


@dataclass(frozen=True)
class Job:
    """`function`, as `module:name` under benchmarks/jobs, is a generator of samples."""

    label: str
    contender: str
    function: str
    options: dict = field(default_factory=dict)
    workload: Workload | None = None
    """In place of the case's own."""
    revision: str = ""
    """Run it on this one of the baselines, and not on the working tree."""


class Harness:
    def __init__(self, options: Namespace, folder: Path, stack: ExitStack, with_peers: bool) -> None:
        self.scale, self.repeats = options.scale, options.repeats
        self.peers = [name for name in PEERS if with_peers and name in options.contenders]
        self._options, self._folder = options, folder
        self._workloads: dict[str, Workload] = {}
        self._datasets: dict[tuple, str] = {}
        self._server = stack.enter_context(OwnServer(folder / "server"))
        self._delayed_endpoint = stack.enter_context(
            proxy.delayed(self._server.endpoint, proxy.Link(LATENCY))
        )
        self.buckets = Buckets(self._server)
        self._workers: dict[str, Worker] = {}
        for name in ("objds", "limit", *self.peers):
            python = {"python": peers.set_up()} if name in PEERS else {}
            worker = Worker(folder / f"{name}.log", CONTENDERS[name].imports, **python)
            self._workers[name] = stack.enter_context(closing(worker))
        for revision in options.baselines:
            root = checkout(revision, folder / f"baseline-{len(self._workers)}")
            worker = Worker(root / "worker.log", CONTENDERS["objds"].imports, root=root)
            self._workers[f"objds@{revision}"] = stack.enter_context(closing(worker))
        for worker in self._workers.values():
            worker.wait_for_imports()

    def run(self, case: Case, workload: str) -> Outcome:
        """A failure is recorded, and stops nothing else."""
        self._outcome = Outcome(case.name, workload, case.title, date.today().isoformat())
        self.delayed = case.delayed
        self.endpoint = self._delayed_endpoint if case.delayed else self._server.endpoint
        self.scratch = self._folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        print(f"\n{case.name} {workload}: {case.title}", flush=True)
        start = time.perf_counter()
        try:
            self.workload = self.generated(workload) if workload else None
            case.run(self)
        except JobFailed as error:
            self._record_failure(str(error))
        except Exception:
            self._record_failure(traceback.format_exc())
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
        self.buckets.sweep()
        self._outcome.seconds = time.perf_counter() - start
        print(f"  took {self._outcome.seconds:.1f} s", flush=True)
        return self._outcome

    @contextmanager
    def through_link(self, link: proxy.Link) -> Iterator[None]:
        """Jobs that start meanwhile reach the server over this link."""
        with proxy.delayed(self._server.endpoint, link) as self.endpoint:
            yield

    def generated(self, name: str) -> Workload:
        if name not in self._workloads:
            self._workloads[name] = workloads.generate(
                name, self.scale, self._folder, self._options.fashion_mnist
            )
            # Or the kernel would write it out during some measurement.
            with open(self._workloads[name].source, "rb") as file:
                os.fsync(file.fileno())
        return self._workloads[name]

    def dataset(self, contender: str, workload: Workload | None = None, **options) -> str:
        """The bucket that holds the contender's copy of the workload. Cases share it, and must not change it."""
        key = contender, workload or self.workload, *options.items()
        if key not in self._datasets:
            self._datasets[key] = self.write(contender, key[1], **options)
            self.buckets.keep(self._datasets[key])
        return self._datasets[key]

    def write(self, contender: str, workload: Workload, **options) -> str:
        """A bucket that holds `workload`, for this case alone."""
        bucket = self.buckets.new()
        self.prepare(Job("", contender, "transfer:store", {"bucket": bucket, **options}, workload))
        return bucket

    def at_baselines(self, job: Job) -> list[Job]:
        """The same job on each of the revisions that `--baselines` names."""
        return [replace(job, label=f"{job.label} at {one}", revision=one) for one in self._options.baselines]

    def prepare(self, job: Job) -> None:
        """Run a job once, unrecorded and without the proxy."""
        with closing(self._start(job, self._server.endpoint)) as running:
            running.sample()

    def measure(self, unit: str, *jobs: Job, at_least: int = 3, at_most: int = 0) -> list[Measurement]:
        """The jobs take turns, so that a noisy moment falls on all. Slow ones stop after `at_least` turns."""
        found = [Measurement(job.label, job.contender, unit) for job in jobs]
        with ExitStack() as stack:
            running = [stack.enter_context(closing(self._start(job, self.endpoint))) for job in jobs]
            for turn in range(at_most or self.repeats):
                spent = max(sum(sample["seconds"] for sample in item.samples) for item in found)
                if turn >= at_least and spent >= self._options.seconds:
                    break
                for item, job in zip(found, running, strict=True):
                    item.samples.append(job.sample())
                    item.memory = job.memory_growth
        for item in found:
            figures = f"{item.headline:>16}  {item.spread:<24} {item.memory / 1e6:+5.0f} MB"
            print(f"  {item.label:<40} {figures}", flush=True)
        self._outcome.measurements += found
        return found

    def measure_peers(
        self, unit: str, job_for: Callable[[str], Job], among=STORING_PEERS, at_most: int = 0
    ) -> list[Measurement]:
        """One at a time, since their background threads would slow each other."""
        found = []
        for peer in (name for name in self.peers if name in among):
            try:
                found += self.measure(unit, job_for(peer), at_least=1, at_most=at_most)
            except JobFailed as error:
                self._record_failure(f"{error}".rstrip() + f" (in {peer})")
        return found

    def target(self, what: str, value: float, comparison: str, bound: float, unit=TIMES, remark="") -> None:
        self._record(Finding(what, value, unit, remark, comparison, bound))

    def show(self, what: str, value: float, unit=TIMES, remark="") -> None:
        """A figure that has no target."""
        self._record(Finding(what, value, unit, remark))

    def against_best_peer(
        self, ours: Measurement, theirs: list[Measurement], bound: float | None = None
    ) -> None:
        if theirs:
            best = min(theirs, key=ours.speed_over)
            what, remark = f"{ours.label}: speed against the best peer", "or more," * best.cut_short
            self._record(Finding(what, ours.speed_over(best), TIMES, remark, "≥", bound, best.label))

    def against_baselines(self, ours: Measurement, found: list[Measurement]) -> None:
        """`found` includes what the jobs of `at_baselines` measured."""
        by_label = {one.label: one for one in found}
        for revision in self._options.baselines:
            earlier = by_label[f"{ours.label} at {revision}"]
            self.show(f"{ours.label}: of its speed at {revision}", 100 * ours.speed_over(earlier), "%")

    def _record(self, finding: Finding) -> None:
        self._outcome.findings.append(finding)
        verdict = "MISSED" if finding.is_missed else "met" if finding.target else ""
        target = finding.target and f" (target {finding.target})"
        print(f"  {verdict:<6} {finding.what}: {finding.measured}{target}", flush=True)

    def _start(self, job: Job, endpoint: str) -> RunningJob:
        setting = Setting(
            contender=job.contender,
            workload=job.workload or self.workload,
            endpoint=endpoint,
            direct_endpoint=self._server.endpoint,
            access_key=self._server.access_key,
            secret_key=self._server.secret_key,
            folder=Path(tempfile.mkdtemp(dir=self.scratch)) if job.revision else self.scratch,
            seconds=self._options.seconds,
        )
        name = f"objds@{job.revision}" if job.revision else job.contender
        worker = self._workers[name]
        return RunningJob(worker, f"benchmarks.jobs.{job.function}", setting, job.options)

    def _record_failure(self, message: str) -> None:
        self._outcome.errors.append(message)
        print(f"  FAILED\n{message}", flush=True)
