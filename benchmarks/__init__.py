"""objds beside its peers and the machine's limits. docs/benchmarks.md gives the method."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
