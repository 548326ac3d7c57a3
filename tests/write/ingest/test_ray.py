import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import objds
from objds.errors import MissingExtraError
from tests.support.ingestion import config_for, rows_of

HERE = Path(__file__).parent


@pytest.mark.slow
def test_jobs_on_a_local_ray_survive_a_death_name_a_failure_and_resume(s3_location, tmp_path):
    command = [sys.executable, HERE / "ray_session.py", json.dumps(s3_location), tmp_path]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(HERE.parents[2])}, check=True, timeout=220)


def test_the_extra_is_named(folder_location, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r"\[ray\]"):
        objds.ingest(rows_of, [1], config_for(folder_location), engine="ray")
