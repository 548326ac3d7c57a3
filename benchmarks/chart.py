"""The pictures of a run. A chart is None if the run has nothing for it."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Outcome, figure
from benchmarks.workloads import WORKLOADS

_OURS, _IN_MEMORY, _PEER, _TEXT = "#1f6feb", "#d0d7de", "#6e7781", "#1f2328"
_LINES = {"objds": _OURS, "litdata": "#bc4c00", "mosaic": "#1a7f37", "lance": "#8250df"}


def save(chart: Figure | None, title: str, path: Path) -> bool:
    if chart is not None:
        chart.suptitle(title, weight="bold", color=_TEXT)
        with matplotlib.rc_context({"svg.hashsalt": "objds", "svg.fonttype": "none"}):
            chart.savefig(path, facecolor="white", metadata={"Date": None})
    return chart is not None


def warm_epochs(everything: list[Outcome]) -> Figure | None:
    """A panel for each workload, on a linear scale."""
    outcomes = [one for one in everything if one.case == "warm" and one.measurements]
    if not outcomes:
        return None
    first_seen = {
        one.label: one for outcome in outcomes for one in outcome.measurements if " at " not in one.label
    }
    labels = sorted(first_seen, key=lambda label: first_seen[label].contender == "limit")

    chart = Figure(figsize=(9.6, 1.3 + 0.3 * len(labels)), layout="constrained")
    panels = chart.subplots(1, len(outcomes), sharey=True, squeeze=False)[0]
    for panel, outcome in zip(panels, outcomes, strict=True):
        shown = [one for one in outcome.measurements if one.label in labels]
        colours = [{"objds": _OURS, "limit": _IN_MEMORY}.get(one.contender, _PEER) for one in shown]
        bars = panel.barh(
            [labels.index(one.label) for one in shown], [one.median for one in shown], color=colours
        )
        panel.bar_label(bars, [figure(one.median) for one in shown], padding=3, color=_TEXT)
        row_bytes = WORKLOADS[outcome.workload].row_bytes
        panel.set_title(f"{outcome.workload} ({row_bytes:,} bytes a row)", size=10, color=_TEXT, loc="left")
        panel.set(xticks=[], xlim=(0, 1.25 * max(one.median for one in shown)))
        panel.tick_params(length=0, colors=_TEXT)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].invert_yaxis()
    return chart


def cold_start(outcomes: list[Outcome]) -> Figure | None:
    """Steps done against time: for each contender, its quickest epoch of `cloud-steps`."""
    runs = [
        (one, sample)
        for outcome in outcomes
        if outcome.case == "cloud-steps"
        for one in outcome.measurements
        for sample in one.samples
        if "step_ends" in sample
    ]
    if not runs:
        return None
    best = {one.contender: (one, sample) for one, sample in sorted(runs, key=lambda run: run[1]["busy"])}
    chart = Figure(figsize=(8.4, 4), layout="constrained")
    panel, ours = chart.subplots(), best["objds"][1]
    steps = len(ours["step_ends"])
    panel.plot([0, ours["busy"] * ours["value"]], [0, steps], ":", color=_PEER, label="with no wait for data")
    for one, sample in sorted(best.values(), key=lambda run: -run[1]["busy"]):
        ends, label = [0, *sample["step_ends"]], f"{one.label}: busy {sample['busy']:.0%}"
        style = {"color": _LINES[one.contender], "linewidth": 3 if one.contender == "objds" else 1.5}
        panel.step(ends, range(len(ends)), where="post", label=label, **style)
    panel.set(xlabel="Seconds since opening the dataset", ylabel="Training steps done", xlim=0, ylim=0)
    panel.spines[["top", "right"]].set_visible(False)
    chart.legend(loc="outside right center", frameon=False)
    return chart


CHARTS = {
    "cold-start.svg": ("How busy an accelerator stays in a first epoch, over a cloud-like link", cold_start),
    "benchmark.svg": ("Rows a second in a warm shuffled epoch, without workers", warm_epochs),
}
