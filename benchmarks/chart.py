"""The pictures of a run. A chart is None if the run has nothing for it."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.cases.labels import NUMPY
from benchmarks.results import AGAINST_PEERS, TIMES, Outcome, figure
from benchmarks.workloads import WORKLOADS

_OURS, _IN_MEMORY, _PEER, _TEXT = "#1f6feb", "#d0d7de", "#6e7781", "#1f2328"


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
        one.label: one for outcome in outcomes for one in outcome.measurements if one.label != NUMPY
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


def leads(outcomes: list[Outcome]) -> Figure | None:
    """For each case, a bar from the least to the greatest of its ratios to the best peer."""
    ratios: dict[str, list[float]] = {}
    for outcome in outcomes:
        for target in (one for one in outcome.targets if AGAINST_PEERS in one.what):
            ratios.setdefault(outcome.title, []).append(target.value)
    if not ratios:
        return None
    chart = Figure(figsize=(9.6, 1 + 0.28 * len(ratios)), layout="constrained")
    panel = chart.subplots()
    for place, values in enumerate(ratios.values()):
        panel.plot(values, [place] * len(values), "o-", color=_OURS)
        ends = dict.fromkeys(f"{figure(one)}{TIMES}" for one in (min(values), max(values)))
        panel.annotate(
            " to ".join(ends), (max(values), place), (8, -3), textcoords="offset points", color=_TEXT
        )
    panel.axvline(1, color=_PEER, linewidth=1)
    panel.set(xscale="log", xlim=(0.5, 3 * max(map(max, ratios.values()))), ylim=(len(ratios) - 0.5, -0.5))
    panel.xaxis.set_major_formatter(f"{{x:g}}{TIMES}")
    panel.set_yticks(range(len(ratios)), list(ratios))
    panel.tick_params(axis="y", length=0, colors=_TEXT)
    panel.spines[["top", "right", "left"]].set_visible(False)
    return chart


CHARTS = {
    "benchmark-leads.svg": ("Speed against the best peer, a dot for each workload and loader", leads),
    "benchmark.svg": ("Rows a second in a warm shuffled epoch, without workers", warm_epochs),
}
