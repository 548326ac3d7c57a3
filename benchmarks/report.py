"""Turns a run's JSON into the tables of docs/benchmarks.md and the chart beside it.

Cases that the run lacks keep the tables that they have.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import ROOT, chart
from benchmarks.cases import CASES
from benchmarks.contenders import PEERS
from benchmarks.results import DEFAULT_PATH, TIMES, Measurement, Outcome, Results, figure

START, END = "<!-- results: start -->", "<!-- results: end -->"
DOCS = ROOT / "docs"
CHART = "benchmark.svg"
_WINS = "Where a peer wins"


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
    earlier, ended, after = rest.partition(END)
    if not (started and ended):
        sys.exit(f"docs/benchmarks.md lacks the lines {START} and {END}.")
    options.into.mkdir(parents=True, exist_ok=True)
    has_chart = chart.draw(results, options.into / CHART)
    page = f"{before}{START}\n\n{render(results, earlier)}\n\n{END}{after}"
    (options.into / "benchmarks.md").write_text(page, encoding="utf-8")
    print(f"Wrote benchmarks.md{f' and {CHART}' * has_chart} in {options.into}.")


def render(results: Results, earlier: str) -> str:
    by_case = {name: [one for one in results.outcomes if one.case == name] for name in CASES}
    outcomes = [outcome for some in by_case.values() for outcome in some]
    kept = {section.partition("\n")[0]: f"### {section.strip()}" for section in earlier.split("\n### ")[1:]}
    measured = {name: some for name, some in by_case.items() if any(one.measurements for one in some)}
    sections = {
        name: _section(name, measured[name]) if name in measured else kept.get(case.title, "")
        for name, case in CASES.items()
    }
    tables = "\n".join(sections.values())
    targets = len(re.findall(r"\([≥≤<] [^()]*\)", tables))
    versions = ", ".join(f"{name} {version}" for name, version in results.run["versions"].items())
    dates = " and ".join(sorted({outcome.date for outcome in outcomes}))
    not_run = [f"`{name}`" for name, section in sections.items() if not section] + [
        f"`{name}` {workload}"
        for name, some in measured.items()
        for workload in CASES[name].workloads
        if workload not in {outcome.workload for outcome in some}
    ]
    unchanged = tuple(f"| {case.title} |" for name, case in CASES.items() if name not in measured)
    earlier_wins = [line for line in kept.get(_WINS, "").splitlines() if line.startswith(unchanged)]
    failures = [
        f"- `{outcome.case}` {outcome.workload}".strip() + f": {error.strip().splitlines()[-1]:.200}"
        for outcome in outcomes
        for error in outcome.errors
    ]
    parts = [
        f"![Rows a second in a warm shuffled epoch]({CHART})",
        f"Measured on {dates}, on {results.run['machine']}, with {versions}.",
        f"{targets - tables.count('**missed**')} of {targets} targets are met. The others are marked **missed** below.",
        f"Not run: {', '.join(not_run)}." * bool(not_run),
        "\n".join(["These failed:\n", *failures]) * bool(failures),
        f"### {_WINS}",
        _peer_wins(outcomes, earlier_wins),
        *sections.values(),
    ]
    return "\n\n".join(filter(None, parts))


def _peer_wins(outcomes: list[Outcome], earlier: list[str]) -> str:
    rows = [[line.strip("| ")] for line in earlier]
    for outcome in outcomes:
        ours = [one for one in outcome.measurements if one.contender == "objds"]
        peers = [one for one in outcome.measurements if one.contender in PEERS and not one.cut_short]
        for own in (one for one in ours if one.unit != "%"):
            best = max(peers, key=lambda peer, own=own: peer.speed_over(own), default=None)
            if best and best.speed_over(own) > 1:
                lead = f"{figure(best.speed_over(own))}{TIMES}"
                rows.append([outcome.title, outcome.workload, best.label, lead, own.label])
    if not rows:
        return "No peer that was run was faster in any case."
    return _table(["Case", "Workload", "Peer", "Its speed", "Against"], rows)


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
    return "\n\n".join([f"### {outcomes[0].title}", *tables])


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
