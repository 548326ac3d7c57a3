"""Turns a run's JSON into the summary in docs/benchmarks.md, its charts, and the page of tables."""

import argparse
import sys
from pathlib import Path

from benchmarks import ROOT, chart
from benchmarks.cases import CASES
from benchmarks.results import AGAINST_PEERS, DEFAULT_PATH, Measurement, Outcome, Results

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
    summary = "\n\n".join(
        [*charts, _summary(results.run, outcomes), "### Where a peer wins", _peer_wins(outcomes)]
    )
    (options.into / "benchmarks.md").write_text(
        f"{before}{START}\n\n{summary}\n\n{END}{after}", encoding="utf-8"
    )
    (options.into / TABLES).write_text(_tables(outcomes), encoding="utf-8")
    print(f"Wrote benchmarks.md, {TABLES} and {len(charts)} charts in {options.into}.")


def _summary(run: dict, outcomes: list[Outcome]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    dates = " and ".join(sorted({outcome.date for outcome in outcomes}))
    verdicts = [target.met for outcome in outcomes for target in outcome.targets]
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
        f"{sum(verdicts)} of {len(verdicts)} targets are met. [The tables]({TABLES}) have every figure.",
        f"Not run: {', '.join(not_run)}." * bool(not_run),
        "\n".join(["These failed:\n", *failures]) * bool(failures),
    ]
    return "\n\n".join(filter(None, parts))


def _peer_wins(outcomes: list[Outcome]) -> str:
    rows = [
        [outcome.title, outcome.workload, target.what, target.measured]
        for outcome in outcomes
        for target in outcome.targets
        if AGAINST_PEERS in target.what and target.value < 1
    ]
    if not rows:
        return "No peer that was run was faster in any case."
    return _table(["Case", "Workload", "Measure", "Ratio"], rows)


def _tables(outcomes: list[Outcome]) -> str:
    by_case = {name: [one for one in outcomes if one.case == name and one.measurements] for name in CASES}
    preface = (
        "# Benchmark tables\n\nWritten by `python -m benchmarks.report`; [Benchmarks](benchmarks.md) has the machine "
        "and the method.\nEach cell gives the median. Below it are the lowest and highest sample, their number, and "
        "the peak growth of private memory."
    )
    return "\n\n".join([preface, *(_section(name, some) for name, some in by_case.items() if some)]) + "\n"


def _section(name: str, outcomes: list[Outcome]) -> str:
    columns = [outcome.workload or "Result" for outcome in outcomes]
    measured = _by_row(outcomes, lambda outcome: {one.label: _cell(one) for one in outcome.measurements})
    judged = _by_row(
        outcomes,
        lambda outcome: {
            target.what: f"{target.measured} ({target.wanted})" + " **missed**" * (not target.met)
            for target in outcome.targets
        },
    )
    tables = [_table([f"`{name}`", *columns], measured)]
    if judged:
        tables.append(_table(["Measured (target)", *columns], judged))
    return "\n\n".join([f"## {outcomes[0].title}", *tables])


def _by_row(outcomes: list[Outcome], cells_of) -> list[list[str]]:
    cells = [cells_of(outcome) for outcome in outcomes]
    labels = dict.fromkeys(label for column in cells for label in column)
    return [[label, *(column.get(label, "") for column in cells)] for label in labels]


def _cell(measurement: Measurement) -> str:
    details = [
        measurement.spread,
        f"+{measurement.memory / 1e6:.0f} MB",
        measurement.note,
    ]
    return f"{measurement.headline}<br><sub>{'; '.join(filter(None, details))}</sub>"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
