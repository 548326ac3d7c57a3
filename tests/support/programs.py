"""Runs the project's programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, **environment):
    """The output of a command that must succeed."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def aws_variables(minio):
    return {
        "AWS_ENDPOINT_URL": f"http://{minio.endpoint}",
        "AWS_ACCESS_KEY_ID": minio.access_key,
        "AWS_SECRET_ACCESS_KEY": minio.secret_key,
    }
