"""What a case found, and the JSON file that keeps it."""

import json
import operator
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import ROOT
from benchmarks.workloads import WORKLOADS

DEFAULT_PATH = ROOT / "build/benchmarks.json"
TIMES = "\N{MULTIPLICATION SIGN}"
_COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


@dataclass
class Measurement:
    label: str
    contender: str
    unit: str
    samples: list[dict] = field(default_factory=list)
    """Each has a `value` in `unit` and the `seconds` that it took; some tell more."""
    memory: int = 0
    """The peak growth of private memory, in bytes."""

    @property
    def median(self) -> float:
        return self.median_of("value")

    def median_of(self, key: str) -> float | None:
        values = [sample[key] for sample in self.samples if key in sample]
        return statistics.median(values) if values else None

    @property
    def cut_short(self) -> bool:
        """Whether a time is only a lower bound."""
        return any(sample.get("cut_short") for sample in self.samples)

    @property
    def headline(self) -> str:
        return f"{'> ' * self.cut_short}{figure(self.median)} {self.unit}"

    @property
    def spread(self) -> str:
        values = [sample["value"] for sample in self.samples]
        return f"{figure(min(values))} to {figure(max(values))} in {len(values)}" if values[1:] else "one run"

    def speed_over(self, other: "Measurement") -> float:
        return self.median / other.median if self.unit.endswith("/s") else other.median / self.median


@dataclass
class Finding:
    """A figure worked out from measurements, mostly a ratio. With a `bound` it has a target."""

    what: str
    value: float
    unit: str = TIMES
    remark: str = ""
    comparison: str = ""
    bound: float | None = None
    peer: str = ""
    """The peer whose speed `value` is a multiple of, if it is that."""

    @property
    def is_missed(self) -> bool:
        return self.bound is not None and not _COMPARISONS[self.comparison](self.value, self.bound)

    @property
    def measured(self) -> str:
        return " ".join(filter(None, [f"{figure(self.value)}{self.unit}", self.remark, self.peer]))

    @property
    def target(self) -> str:
        return "" if self.bound is None else f"{self.comparison} {self.bound:g}{self.unit}"


@dataclass
class Outcome:
    """One case on one workload. All of its ratios come from one run."""

    case: str
    workload: str
    title: str
    date: str
    seconds: float = 0.0
    measurements: list[Measurement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@dataclass
class Results:
    run: dict
    """The machine, versions and options."""
    outcomes: list[Outcome] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text(encoding="utf-8"))
        outcomes = [Outcome(**outcome) for outcome in stored["outcomes"]]
        for outcome in outcomes:
            outcome.measurements = [Measurement(**item) for item in outcome.measurements]
            outcome.findings = [Finding(**item) for item in outcome.findings]
        return cls(stored["run"], outcomes)

    def add(self, new: Outcome) -> None:
        """It takes the place of an earlier run of the same case and workload."""
        by_key = {(outcome.case, outcome.workload): outcome for outcome in [*self.outcomes, new]}
        self.outcomes = sorted(by_key.values(), key=lambda one: ["", *WORKLOADS].index(one.workload))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1, ensure_ascii=False), encoding="utf-8")
        partial.replace(path)


def targets_met(outcomes: list[Outcome]) -> str:
    targets = [one for outcome in outcomes for one in outcome.findings if one.target]
    return f"{sum(not one.is_missed for one in targets)} of {len(targets)} targets are met"


def figure(value: float) -> str:
    """Three significant digits."""
    value = float(f"{value:.3g}")
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"
