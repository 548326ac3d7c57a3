"""Turns a run's JSON into the summary in docs/benchmarks.md, its charts, and the page of tables."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ROOT, chart
from benchmarks.cases import CASES, SECTIONS
from benchmarks.harness import Case
from benchmarks.results import DEFAULT_PATH, Finding, Measurement, Outcome, Results, targets_met

START, END = "<!-- results: start -->", "<!-- results: end -->"
DOCS = ROOT / "docs"
TABLES = "benchmark-tables.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=DEFAULT_PATH)
    parser.add_argument("--into", type=Path, default=DOCS, help="another folder for the page and the chart")
    options = parser.parse_args()
    if not options.results.is_file():
        sys.exit(f"There is no {options.results}. Run `python -m benchmarks` first.")
    results = Results.load(options.results)
    if results.run["scale"] != 1 and options.into.resolve() == DOCS.resolve():
        sys.exit("That was a trial run at another scale, which doesn't belong in docs/. Use --into FOLDER.")
    before, started, rest = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition(START)
    _, ended, after = rest.partition(END)
    if not (started and ended):
        sys.exit(f"docs/benchmarks.md lacks the lines {START} and {END}.")
    options.into.mkdir(parents=True, exist_ok=True)
    outcomes = [one for name in CASES for one in results.outcomes if one.case == name]
    charts = [
        f"![{title}]({name})"
        for name, (title, draw) in chart.CHARTS.items()
        if chart.save(draw(outcomes), title, options.into / name)
    ]
    summary = "\n\n".join([*charts, _summary(results.run, outcomes), *_findings(outcomes)])
    (options.into / "benchmarks.md").write_text(
        f"{before}{START}\n\n{summary}\n\n{END}{after}", encoding="utf-8"
    )
    (options.into / TABLES).write_text(_tables(outcomes), encoding="utf-8")
    print(f"Wrote benchmarks.md, {TABLES} and {len(charts)} charts in {options.into}.")


def _summary(run: dict, outcomes: list[Outcome]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    dates = " and ".join(sorted({outcome.date for outcome in outcomes}))
    done = {(outcome.case, outcome.workload) for outcome in outcomes if outcome.measurements}
    not_run = [
        f"`{name}` {workload}".strip()
        for name, case in CASES.items()
        for workload in case.workloads
        if (name, workload) not in done
    ]
    failures = [
        f"- `{outcome.case}` {outcome.workload}".strip() + f": {error.strip().splitlines()[-1]:.200}"
        for outcome in outcomes
        for error in outcome.errors
    ]
    parts = [
        f"Measured on {dates}, on {run['machine']}, with {versions}.",
        f"{targets_met(outcomes)}. {_peer_wins(outcomes)}\n[The tables]({TABLES}) have every measurement.",
        f"Not run: {', '.join(not_run)}." * bool(not_run),
        "\n".join(["These failed:\n", *failures]) * bool(failures),
    ]
    return "\n\n".join(filter(None, parts))


def _is_lost(finding: Finding) -> bool:
    return bool(finding.peer) and finding.value < 1


def _findings(outcomes: list[Outcome]) -> Iterator[str]:
    """A table for each section."""
    for heading, cases in SECTIONS.items():
        rows = [
            row for case in cases for row in _rows(case, [one for one in outcomes if one.case == case.name])
        ]
        if rows:
            yield f"### {heading}\n\n{_table(['Case', 'Measure', 'Result (target)'], rows)}"


def _rows(case: Case, outcomes: list[Outcome]) -> Iterator[list[str]]:
    """A row for each measure, with all workloads' results in it."""
    results: dict[str, list[str]] = {}
    for outcome in outcomes:
        for finding in outcome.findings:
            workload = f"{outcome.workload}: " * (len(case.workloads) > 1)
            target = finding.target and f" ({finding.target}{', **missed**' * finding.is_missed})"
            results.setdefault(finding.what, []).append(f"{workload}{finding.measured}{target}")
    for place, (what, found) in enumerate(results.items()):
        yield ["" if place else f"`{case.name}`: {case.title}", what, "<br>".join(found)]


def _peer_wins(outcomes: list[Outcome]) -> str:
    lost = dict.fromkeys(f"`{one.case}`" for one in outcomes if any(map(_is_lost, one.findings)))
    return f"A peer is faster in {', '.join(lost)}." if lost else "No peer that was run was faster."


def _tables(outcomes: list[Outcome]) -> str:
    by_case = {name: [one for one in outcomes if one.case == name and one.measurements] for name in CASES}
    preface = (
        "# Benchmark tables\n\nWritten by `python -m benchmarks.report`; [Benchmarks](benchmarks.md) has the machine "
        "and the method.\nEach cell gives the median. Below it are the lowest and highest sample, their number, and "
        "the peak growth of private memory."
    )
    return "\n\n".join([preface, *(_section(name, some) for name, some in by_case.items() if some)]) + "\n"


def _section(name: str, outcomes: list[Outcome]) -> str:
    columns = [{one.label: _cell(one) for one in outcome.measurements} for outcome in outcomes]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "") for column in columns)] for label in labels]
    header = [outcomes[0].title, *(outcome.workload or "Result" for outcome in outcomes)]
    return f"## `{name}`\n\n{_table(header, rows)}"


def _cell(measurement: Measurement) -> str:
    return f"{measurement.headline}<br><sub>{measurement.spread}; +{measurement.memory / 1e6:.0f} MB</sub>"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
