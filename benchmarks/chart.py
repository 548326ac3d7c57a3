"""The chart of the warm epoch: a panel for each workload, on a linear scale."""

from pathlib import Path

from benchmarks.cases.labels import NUMPY
from benchmarks.results import Results, figure
from benchmarks.workloads import WORKLOADS

_OURS, _IN_MEMORY, _PEER, _TEXT = "#1f6feb", "#d0d7de", "#6e7781", "#1f2328"


def draw(results: Results, path: Path) -> bool:
    """False if the run has no warm epochs to show."""
    import matplotlib
    from matplotlib.figure import Figure

    outcomes = [one for one in results.outcomes if one.case == "warm" and one.measurements]
    if not outcomes:
        return False
    first_seen = {
        one.label: one for outcome in outcomes for one in outcome.measurements if one.label != NUMPY
    }
    labels = sorted(first_seen, key=lambda label: first_seen[label].contender == "limit")

    chart = Figure(figsize=(9.6, 1.3 + 0.3 * len(labels)), layout="constrained")
    chart.suptitle("Rows a second in a warm shuffled epoch, without workers", weight="bold", color=_TEXT)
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
    with matplotlib.rc_context({"svg.hashsalt": "objds"}):
        chart.savefig(path, facecolor="white", metadata={"Date": None})
    return True
