"""Runs the code of the last release."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support.programs import ROOT

LAST_RELEASE = "4b51780"


def released(folder):
    """A function that runs Python with these arguments, and the release as `objds`."""
    archive = subprocess.run(["git", "archive", LAST_RELEASE, "objds"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as code:
        code.extractall(folder / "released", filter="data")
    options = {"cwd": folder / "released", "env": {**os.environ, "PYTHONPATH": "."}, "timeout": 100}
    return lambda *words: subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
