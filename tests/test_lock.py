"""`constraints.txt` keeps `make test` and `make demo` passing on any day."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import ROOT


def test_every_dependency_is_locked_at_a_version_that_it_allows():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    locked = [Requirement(line) for line in lines if not line.startswith("#")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            name = canonicalize_name(wanted.name)
            pins = [pin for one in locked if one.name == name for pin in one.specifier]
            is_locked = pins and all(pin.operator == "==" and pin.version in wanted.specifier for pin in pins)
            assert is_locked or name in ("objds", "torch"), f"Run `make lock` for {wanted}."
